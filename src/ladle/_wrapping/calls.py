"""Calls a wrapped dataset, with the random generators that it uses seeded for each row."""

from collections.abc import Callable, Iterator
from typing import Any

from ladle import _generators as generators
from ladle._arrays import Index
from ladle._user_code import seeding

_LIVE_ITEMS = 256  # more would overflow the CPU cache, and trigger garbage collection

Take = Callable[[list[Any], slice], object]


class SeededCalls:
    def __init__(self, dataset: Any, used: frozenset[int]) -> None:
        """`used` has the generators that the dataset is known to draw from."""
        self._dataset, self._used, self._seeder = dataset, used, seeding.Seeder(dataset)

    def begin_pass(self) -> None:
        self._seeder.own.forget()

    def fetch(self, index: Index, seeds: Index, take: Take) -> None:
        """`take` gets the items of some rows. If it gets a part twice, the second counts."""
        if seeding.is_on_threads.get():
            for part in _parts(len(index)):
                take(self._unseeded(index[part].tolist()), part)
            return
        seeder, is_done = self._seeder, not len(index)
        while not is_done:
            with seeder.exclusive():
                # Seeding can cost more than a row, so the generators that have never been used are
                # only watched. If one turns out to be, the rows are fetched again.
                watched = seeder.watch(generators.seeds_of(int(seeds[0])), seeding.ALL - self._used)
                for part in _parts(len(index)):
                    rows = index[part].tolist()
                    take(
                        self._seeded(rows, seeds[part]) if self._used else self._unseeded(rows),
                        part,
                    )
                self._used |= (more := watched())
                is_done = not (seeder.own.have_changed() or more)

    def _unseeded(self, rows: list[int]) -> list[Any]:
        if get_many := getattr(type(self._dataset), "__getitems__", None):
            found = get_many(self._dataset, rows)
            if isinstance(found, list) and len(found) == len(rows):  # and not collated already
                return found
        return [self._dataset[row] for row in rows]  # map would end at a user's StopIteration

    def _seeded(self, rows: list[int], seeds: Index) -> list[Any]:
        found = []
        for row, row_seeds in zip(rows, generators.seeds_for(seeds), strict=True):
            self._seeder.seed(row_seeds, self._used)
            found.append(self._dataset[row])
        return found


def _parts(rows: int) -> Iterator[slice]:
    return (slice(first, first + _LIVE_ITEMS) for first in range(0, rows, _LIVE_ITEMS))
