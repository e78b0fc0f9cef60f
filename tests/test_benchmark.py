"""The benchmark's runner, on measurements whose results are known."""

import json
import os
import subprocess
import sys
import textwrap

import pytest
from making import ROOT

pytestmark = pytest.mark.linux

MEASUREMENTS = {
    # Each run takes the next pair of ratios from a file.
    "ratios": """
        from pathlib import Path

        def run(root, targets):
            path = Path("ratios.txt")
            first, *rest = path.read_text().splitlines()
            path.write_text("\\n".join(rest))
            rate, cost = map(float, first.split())
            targets.at_least("rate", rate, 1000)
            targets.under("cost", cost, 0.001)
            targets.under("time", 1 / rate, 0.001, " s")
    """,
    "wrong": """
        def run(root, targets):
            raise AssertionError("a row is wrong")
    """,
    "crash": """
        import os

        def run(root, targets):
            (root / "data").touch()
            os._exit(3)
    """,
    "greedy": """
        import time

        def run(root, targets):
            held = []
            for _ in range(100):
                held.append(b"x" * 2**24)
                time.sleep(0.005)
    """,
}
RUNNER = """
import sys
from benchmarks.__main__ import main
from benchmarks.parts import Measurement

parts = {"good": ["ratios"], "bad": ["wrong", "ratios", "crash"], "large": ["greedy"]}
sys.exit(main({
    part: [Measurement(name, package="known") for name in names] for part, names in parts.items()
}))
"""


@pytest.fixture
def bench(tmp_path):
    (tmp_path / "known").mkdir()
    for name, source in MEASUREMENTS.items():
        (tmp_path / "known" / f"{name}.py").write_text(textwrap.dedent(source))
    path = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])

    def run(arguments, *ratios):
        (tmp_path / "ratios.txt").write_text("\n".join(ratios))
        options = f"{arguments} --record-file record.json --dir data".split()
        done = subprocess.run(
            [sys.executable, "-c", RUNNER, *options],
            cwd=tmp_path,
            env=os.environ | {"PYTHONPATH": path},
            stdout=subprocess.PIPE,
            text=True,
        )
        failures = [line for line in done.stdout.splitlines() if line.startswith("FAILED")]
        assert done.returncode == (1 if failures else 0)
        return failures

    return run


def test_a_fall_from_the_record_fails_but_noise_and_missed_targets_do_not(bench, tmp_path):
    assert bench("good --record", "2 1") == []
    (recorded,) = json.loads((tmp_path / "record.json").read_text())["default"].values()
    assert recorded == {"rate": 2, "cost": 1}
    assert bench("good", "1.5 1.3") == []
    assert bench("good", "1 1", "2 2") == []  # each fell only once
    assert bench("good", "1.3 1.5", "1.3 1.5") == [
        "FAILED good: rate fell",
        "FAILED good: cost fell",
    ]


def test_a_new_processor_is_held_loosely_to_the_worst_record(bench, tmp_path):
    others = {"one": {"rate": 3, "cost": 1}, "another": {"rate": 30, "cost": 2}}
    (tmp_path / "record.json").write_text(json.dumps({"default": others}))
    assert bench("good", "0.9 5", "0.9 5") == ["FAILED good: rate fell"]


def test_a_part_that_fails_loses_no_other_result_and_leaves_no_data(bench, tmp_path):
    (failure,) = bench("large --memory-gb 0.2")
    assert "it needed over 0.2 GB of memory" in failure
    wrong, crash = bench("bad --record", "2 1")
    assert "a row is wrong" in wrong
    assert "ended with 3. Not finished: crash" in crash
    assert '"rate": 2' in (tmp_path / "record.json").read_text()
    assert not list((tmp_path / "data").iterdir())
