import re
import runpy
import sys

import numpy as np
from making import ON_LOOPBACK, ROOT, run


def test_the_squad_example_points_at_each_archives_own_answers(tmp_path, capsys):
    example = runpy.run_path(str(ROOT / "examples/squad.py"))
    for seed, (name, rows) in enumerate({"train": 400, "dev": 90}.items()):
        example["make_up"](tmp_path / f"{name}.npz", rows, seed)
    example["main"](tmp_path)
    for name, line in zip(("train", "dev"), capsys.readouterr().out.splitlines(), strict=True):
        with np.load(tmp_path / f"{name}.npz") as archive:
            rows = np.flatnonzero(archive["y1s"] >= 0)
            total = archive["context_idxs"][rows, archive["y1s"][rows]].sum()
        found = re.fullmatch(rf"{name}: {len(rows)} answerable rows, (\d+) of .* {total}", line)
        assert int(found[1]) < 380


def test_the_language_model_learns_from_an_exact_mix():
    said = run([sys.executable, ROOT / "examples/language_model.py"], **ON_LOOPBACK).stdout
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+), 3072 of 4096", said)]
    assert len(losses) == 3
    assert losses[2] < min(losses[0] - 0.3, 2)  # guessing gives 5.5
