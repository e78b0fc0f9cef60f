"""Tasks for somebody else's executor, whose workers may be on other machines.

Such an executor cannot address one worker. So a task names its pass, each worker keeps the passes
that it has been told of, and one that has not been told answers None and is asked again in full.
"""

import collections
import contextlib
import functools
import hashlib
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

from ladle._dataset.dataset import Dataset
from ladle._fork import ForkSafeLock
from ladle._loader.fetching import BatchGroup, Fetcher
from ladle._loader.workers import messages
from ladle._wrapping import generators

_KEPT_PASSES = 4  # a worker may serve training and validation, for more than one program

Dumps = Callable[[Any], bytes]


class SerializedFetcher:
    """What a worker needs for one pass. It is pickled once, if ever."""

    def __init__(self, fetcher: Fetcher, dumps: Dumps) -> None:
        self.fetcher, self._dumps = fetcher, dumps
        self._pickled: tuple[bytes, bytes] | None = None

    @property
    def pickled(self) -> tuple[bytes, bytes]:
        """The dataset apart, since it outlasts the pass and the transforms may not."""
        if self._pickled is None:
            rest = self.fetcher._asdict()
            self._pickled = self._dumps(rest.pop("dataset")), self._dumps(rest)
        return self._pickled


class FetchTask:
    """Runs as it is in this process, and pickles as little more than its steps."""

    def __init__(self, serialized: SerializedFetcher, steps: range, in_full: bool) -> None:
        self._serialized, self._steps, self._in_full = serialized, steps, in_full
        self.__name__ = "ladle"  # by which Dask groups tasks

    def __call__(self) -> BatchGroup | None:
        return _fetch(self._serialized.fetcher, self._steps)

    def __reduce__(self) -> tuple[Any, ...]:
        pickled = self._serialized.pickled if self._in_full else None
        return functools.partial, (_run, self._serialized.fetcher.name, pickled, self._steps)


class _Pass(NamedTuple):
    digest: bytes  # of the dataset
    fetcher: Fetcher


_passes: collections.OrderedDict[str, _Pass] = collections.OrderedDict()
_lock = ForkSafeLock()


def _run(name: str, pickled: tuple[bytes, bytes] | None, steps: range) -> BatchGroup | None:
    with _lock:
        if name not in _passes:
            if pickled is None:
                return None
            _passes[name] = _joined(*pickled)
            if len(_passes) > _KEPT_PASSES:
                _passes.popitem(last=False)
        _passes.move_to_end(name)
        fetcher = _passes[name].fetcher
    chunk = _fetch(fetcher, steps)
    if chunk.error is not None:
        try:
            pickle.loads(pickle.dumps(chunk.error))
        except Exception:
            chunk = chunk._replace(error=messages.portable(chunk.error))
    return chunk


def _joined(dataset_bytes: bytes, rest: bytes) -> _Pass:
    digest = hashlib.sha256(dataset_bytes).digest()
    known = [one.fetcher.dataset for one in _passes.values() if one.digest == digest]
    dataset: Dataset = known[0] if known else pickle.loads(dataset_bytes)
    if dataset._source.traits.is_wrapped:
        generators.keep_dask_off()
    if known:  # its files are still mapped from an earlier pass
        dataset._check()
    return _Pass(digest, Fetcher(dataset=dataset, **pickle.loads(rest)))


def _fetch(fetcher: Fetcher, steps: range) -> BatchGroup:
    # Transforms included: one on another thread might draw from a generator seeded for a row.
    is_wrapped = fetcher.dataset._source.traits.is_wrapped
    with generators.lock if is_wrapped else contextlib.nullcontext():
        return fetcher.fetch(steps)
