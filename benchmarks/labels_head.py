"""SampledSoftmax against a full softmax: memory, the time of a step, and accuracy."""

import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional

from benchmarks.effort import IS_FULL, choose, repeats, sized
from benchmarks.processes import in_fresh_process, in_preloaded_process
from benchmarks.report import Targets, table
from ladle.torch import SampledSoftmax

FAR_ID = 112_378_570
SEEDS = range(repeats(1, 3))
TIMED_CLASSES = sized(choose(200_000, 10**6))

Step = Callable[[torch.Tensor, torch.Tensor], None]


def head_step(head: SampledSoftmax) -> Step:
    def step(features: torch.Tensor, ids: torch.Tensor) -> None:
        head(features, ids).backward()
        head.step()

    return step


def dense_step(layer: torch.nn.Linear, optimiser: torch.optim.Optimizer) -> Step:
    def step(features: torch.Tensor, ids: torch.Tensor) -> None:
        optimiser.zero_grad()
        functional.cross_entropy(layer(features), ids).backward()
        optimiser.step()

    return step


def _peak_on_far_ids() -> float:
    """Megabytes of the whole process, PyTorch included, for 20,000 classes of width 512."""
    torch.manual_seed(0)
    centres, head = functional.normalize(torch.randn(20_000, 512)), SampledSoftmax(512)
    for classes in torch.randperm(len(centres)).split(256):
        head_step(head)(centres[classes].requires_grad_(), FAR_ID - 7 * classes)
    if (head.predict(centres[:512]) == FAR_ID - 7 * torch.arange(512)).float().mean() < 0.9:
        raise AssertionError("the head did not learn")
    # Not getrusage, whose peak a new process inherits from its parent.
    peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(peak[1]) * 1024 / 1e6


def _step_seconds(
    classes: int = TIMED_CLASSES, dim: int = 128, batch: int = 256
) -> dict[str, float]:
    torch.manual_seed(0)
    source, head = SampledSoftmax(dim, negatives=0), SampledSoftmax(dim)
    with torch.no_grad():
        for ids in torch.arange(classes).split(512):
            source(torch.zeros(len(ids), dim), ids)
    head.load_state_dict(source.state_dict())
    layer = torch.nn.Linear(dim, classes, bias=False)
    # Plain SGD is the cheapest step that the full softmax can take.
    full = dense_step(layer, torch.optim.SGD(layer.parameters(), 0.1))
    steps = {"full": full, "sampled": head_step(head)}
    seconds: dict[str, list[float]] = {name: [] for name in steps}
    for name in ["full", *["sampled"] * 8] * repeats(5, 5):
        features = torch.randn(batch, dim, requires_grad=True)
        ids = torch.randint(classes, (batch,))
        began = time.perf_counter()
        steps[name](features, ids)
        seconds[name].append(time.perf_counter() - began)
    return {name: statistics.median(times) for name, times in seconds.items()}


class Clusters:
    """Noisy points around a centre for each class, so close that they overlap."""

    CLASSES, DIM, NOISE, BATCH, STEPS = 5000, 32, 0.9, 128, sized(2000)

    def __init__(self, seed: int, skew: float) -> None:
        self._random = np.random.default_rng(seed)
        self._centres = self._random.standard_normal((self.CLASSES, self.DIM), np.float32)
        shares = np.arange(1, self.CLASSES + 1) ** -skew
        self._shares = shares / shares.sum()

    def draw(self, rows: int) -> tuple[torch.Tensor, torch.Tensor]:
        ids = self._random.choice(self.CLASSES, rows, p=self._shares)
        noise = self._random.standard_normal((rows, self.DIM), np.float32)
        return torch.from_numpy(self._centres[ids] + self.NOISE * noise), torch.from_numpy(ids)


def _accuracies(seed: int, skew: float) -> dict[str, float]:
    """All learn from the same batches, and are tested on 20,000 fresh rows."""
    torch.manual_seed(seed)
    task, classes = Clusters(seed, skew), Clusters.CLASSES
    layer = torch.nn.Linear(task.DIM, classes, bias=False)
    negatives = {
        "all classes": classes,
        "10% sampled": classes // 10 - task.BATCH,  # the batch's own classes count too
        "batch alone": 0,
    }
    heads = {name: SampledSoftmax(task.DIM, n, seed=seed) for name, n in negatives.items()}
    dense = dense_step(layer, torch.optim.Adagrad(layer.parameters(), 0.1))
    for _ in range(task.STEPS):
        batch = task.draw(task.BATCH)
        for step in (dense, *map(head_step, heads.values())):
            step(*batch)
    features, ids = task.draw(20_000)
    with torch.no_grad():
        predicted = {"nn.Linear": layer(features).argmax(1)}
    predicted |= {name: head.predict(features) for name, head in heads.items()}
    return {name: 100 * (guess == ids).double().mean().item() for name, guess in predicted.items()}


def cost(targets: Targets) -> None:
    peak = in_fresh_process(_peak_on_far_ids)
    targets.under("head: peak memory on ids near 112 million", peak, 1000, " MB")
    seconds = in_preloaded_process(_step_seconds)
    rows = [[name, f"{1000 * value:,.1f}"] for name, value in seconds.items()]
    table(f"A step of 256 rows, {TIMED_CLASSES:,} classes of width 128", ["softmax", "ms"], rows)
    targets.at_least(
        "head: a step, against a full softmax", seconds["full"] / seconds["sampled"], 20
    )


def accuracy(targets: Targets) -> None:
    rows = []
    for classes, skew in (("equally common", 0.0), ("Zipf", 1.0)):
        runs = [_accuracies(seed, skew) for seed in SEEDS]
        for seed, run in zip(SEEDS, runs, strict=True):
            rows.append([f"{classes}, seed {seed}", *(f"{value:.2f}" for value in run.values())])
        gaps = [max(run["nn.Linear"], run["all classes"]) - run["10% sampled"] for run in runs]
        what = f"head: accuracy lost by 10% sampling, {classes} classes, worst seed"
        targets.under(what, max(gaps), 1, " points")
    table("Accuracy, %", ["classes", *runs[0]], rows)


def run(root: Path, targets: Targets) -> None:
    cost(targets)
    if IS_FULL:
        accuracy(targets)
