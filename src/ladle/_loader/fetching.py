"""Makes batches: the work that is done ahead of the consumer."""

import time
from typing import NamedTuple

from ladle._dataset.dataset import Dataset
from ladle._loader import transforming
from ladle._order.epoch import INDEX, EpochOrder
from ladle._order.schedule import Schedule
from ladle._types import Allocate, Batch


class Chunk(NamedTuple):
    """The batches of consecutive steps, up to the first whose transform failed."""

    batches: list[Batch]
    error: Exception | None = None
    transform_seconds: float = 0.0


class Fetcher(NamedTuple):
    """A pure function of the steps. It pickles if the transforms do."""

    dataset: Dataset
    transforms: tuple[transforming.Transform, ...]
    order: EpochOrder
    schedule: Schedule
    allocate: Allocate

    def fetch(self, steps: range) -> Chunk:
        """One read serves all the steps, so small batches share the cost of getting to the C."""
        keys, ends = self.order.deal(map(self.schedule.spans, steps))
        rows = self.dataset._read(keys[INDEX], self.allocate) | keys
        batches = [rows]
        if len(ends) > 1:
            parts = list(map(slice, [0, *ends], ends))
            batches = [{name: values[part] for name, values in rows.items()} for part in parts]
        if not self.transforms:
            return Chunk(batches)
        done: list[Batch] = []
        began = time.perf_counter()
        for batch in batches:
            try:
                done.append(transforming.apply(self.transforms, batch))
            except Exception as error:
                if not done:
                    raise
                return Chunk(done, error)
        return Chunk(done, None, time.perf_counter() - began)
