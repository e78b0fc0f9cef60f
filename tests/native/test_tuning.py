import collections

import numpy as np
import pytest
from making import column, numbered

import ladle
from ladle._native import kernel, tuning


def run(tuner, cost_of, reads):
    used = collections.Counter()
    for read in range(reads):
        method, is_timed = tuner.next_read()
        used[method] += 1
        if is_timed:
            tuner.record(method, cost_of(method, read))
    return used


@pytest.mark.parametrize("fastest", range(4))
def test_the_fastest_method_is_found_and_the_others_are_seldom_tried(fastest):
    used = run(tuning.Tuner(4), lambda method, read: 1 if method == fastest else 1.2, 20_000)
    assert used[fastest] > 0.98 * 20_000


def test_slow_first_reads_and_a_change_of_load_do_not_fix_a_wrong_choice():
    tuner = tuning.Tuner(4)
    run(tuner, lambda method, read: 100 / (1 + read) + (method != 3), 600)
    assert tuner.best == 3
    run(tuner, lambda method, read: 1 + (method != 0), 5000)
    assert tuner.best == 0


def test_a_tie_or_one_lucky_read_changes_nothing():
    tuner = tuning.Tuner(4)
    before = tuner.best
    run(tuner, lambda method, read: 0.1 if read == 4 else 1 + 0.005 * method, 1000)
    assert tuner.best == before


def test_a_loader_tries_every_method_with_the_same_rows_and_ends_with_the_fastest(monkeypatch):
    clock, used, gather = [0.0], [], kernel.gather

    def slow_but_for_plain_stores(files, index, columns, detect_cold, method=None):
        used.append(method)
        clock[0] += len(index) * (2 if method else 1)
        return gather(files, index, columns, detect_cold, method or 0)

    monkeypatch.setattr(tuning, "_tuners", {})
    monkeypatch.setattr(tuning, "copy_clock", lambda: clock[0])
    monkeypatch.setattr(kernel, "gather", slow_but_for_plain_stores)
    rows = numbered(600, 1024)
    loader = ladle.Loader(ladle.open(rows), 600, shuffle=True, workers=0)
    for _ in range(9 * kernel.copy_methods() + 16):
        batches = list(loader)
        np.testing.assert_array_equal(column(batches, "data"), rows[column(batches)])
    assert set(used) == set(range(kernel.copy_methods()))
    assert used[-10:] == [0] * 10
    assert tuning.chosen_methods() == ["plain stores"]
