"""For user code that cannot get to a worker process: threads read, and the caller transforms."""

from ladle._loader.transforming import BatchGroup
from ladle._loader.workers.threads import ThreadWorkers


class CallingThreadWorkers(ThreadWorkers):
    takes_groups = False  # so that each batch is transformed only when the loop asks for it

    def fetch(self, steps: range) -> BatchGroup:
        return self.fetcher.read(steps, self.fetcher.allocate)

    def collected(self, group: BatchGroup) -> BatchGroup:
        return self._prepared(self.fetcher.transform(group.batches))
