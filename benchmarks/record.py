"""The ratios that were recorded on each processor, and whether a run has fallen from them."""

import json
from pathlib import Path

from benchmarks.report import Figure, figure, table

# The share of a recorded ratio that a run must keep. Ratios vary by a quarter between runs, and
# by up to 2.5 times between processors.
SAME_PROCESSOR, OTHER_PROCESSOR = 0.7, 1 / 3


class Record:
    """A JSON file of {effort: {processor: {what: ratio}}}, as it applies to one run."""

    def __init__(self, path: Path, effort: str, processor: str) -> None:
        self._path, self._processor = path, processor
        self._contents = json.loads(path.read_text()) if path.exists() else {}
        self._by_processor = self._contents.setdefault(effort, {})

    def describe(self) -> str:
        if self._processor in self._by_processor:
            return f"A ratio fails below {SAME_PROCESSOR:.0%} of its record on {self._processor}."
        if self._by_processor:
            return (
                f"Nothing is recorded on {self._processor}, so a ratio fails below "
                f"{OTHER_PROCESSOR:.0%} of its worst record on another processor."
            )
        return "Nothing is recorded, so no ratio can fail. Record them with --record."

    def _reference(self, one: Figure) -> tuple[float, float] | None:
        """The ratio to compare with, and the share of it that must be kept."""
        if one.what in self._by_processor.get(self._processor, {}):
            return self._by_processor[self._processor][one.what], SAME_PROCESSOR
        others = [ratios[one.what] for ratios in self._by_processor.values() if one.what in ratios]
        if not others:
            return None
        return min(others) if one.higher_is_better else max(others), OTHER_PROCESSOR

    def has_fallen(self, one: Figure) -> bool:
        reference = self._reference(one)
        if reference is None:
            return False
        recorded, share = reference
        if one.higher_is_better:
            return one.value < recorded * share
        return one.value * share > recorded

    def print(self, figures: list[Figure]) -> None:
        rows = []
        for one in figures:
            reference = self._reference(one)
            recorded = figure(reference[0]) + one.unit if reference else ""
            verdict = "FELL" if self.has_fallen(one) else ""
            rows.append([*one.cells(), recorded, verdict])
        table("Results", ["", "measured", "target", "", "recorded", ""], rows)

    def save(self, figures: list[Figure]) -> None:
        """Keeps the ratios that this run did not measure."""
        ratios = self._by_processor.setdefault(self._processor, {})
        ratios.update({one.what: float(f"{one.value:.3g}") for one in figures if one.is_ratio})
        self._path.write_text(json.dumps(self._contents, indent=1, sort_keys=True) + "\n")
