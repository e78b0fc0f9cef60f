"""Runs whose weights, sources and data change at a resume."""

import copy
import hashlib
import json
import pickle
import warnings
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from making import column, ten_billion_rows

import ladle
from ladle.batches import Budget, Grouped, PerClass

SPACING = 10**6  # between the first values of two sources
NAMES = ["web", "code", "books", "math"]


def source(name, length):
    return ladle.open({"n": NAMES.index(name) * SPACING + np.arange(length)})


def mixture(lengths, weights, length=None, make=source):
    sources = {name: make(name, rows) for name, rows in lengths.items()}
    return ladle.mix(sources, dict(zip(lengths, weights, strict=True)), length)


def stored(loader):
    return json.loads(json.dumps(loader.state_dict()))


def take(loader, steps):
    """The values of its next batches, through as many epochs as that takes."""
    found = []
    while len(found) < steps:
        for batch in loader:
            found.append(batch["n"])
            if len(found) == steps:
                break
    return np.concatenate([np.empty(0, np.int64), *found])


def resumed(data, before, allow_changes=True, size=10, **options):
    loader = ladle.Loader(data, size, **options)
    loader.load_state_dict(before if isinstance(before, dict) else stored(before), allow_changes)
    return loader


def stopped(data, steps, size=10, **options):
    loader = ladle.Loader(data, size, **options)
    return loader, take(loader, steps)


class Model:
    """Each source owes the rows that its current cycle has not given yet."""

    def __init__(self):
        self.lengths, self.owed = {}, {}

    def resize(self, lengths):
        for name, length in lengths.items():
            owed = self.owed.setdefault(name, set())
            if owed and len(owed) < self.lengths[name]:
                owed |= set(range(self.lengths[name], length))
            else:
                owed.clear()
            self.lengths[name] = length

    def check(self, values, is_in_order):
        for number, row in zip(*np.divmod(values, SPACING), strict=True):
            owed = self.owed[name := NAMES[number]]
            if not owed:
                owed |= set(range(self.lengths[name]))
            assert row == min(owed) if is_in_order else row in owed
            owed.remove(row)


@pytest.fixture(scope="module")
def compressed(tmp_path_factory):
    """Makes sources from shards of 20 rows, or a part of one. The last source is not compressed."""
    folder = tmp_path_factory.mktemp("shards")
    shards = {}
    for number, name in enumerate(NAMES[:-1]):
        for shard in range(12):
            with h5py.File(folder / f"{name}{shard:02}.h5", "w") as file:
                values = number * SPACING + 20 * shard + np.arange(20)
                file.create_dataset("n", data=values, chunks=(3 + number,), compression="gzip")
        shards[name] = ladle.open(f"{folder}/{name}*.h5")

    def make(name, length):
        return shards[name].select(slice(length)) if name in shards else source(name, length)

    return make


SHUFFLES = {
    "in order": {"shuffle": False},
    "shuffled": {"shuffle": True},
    "blocks": {"shuffle": "block", "block_size": 2, "window_size": 8},
    "chunks": {"shuffle": "block", "block_size": 3, "window_size": 24},
}


def random_change(random, lengths, known):
    """The new lengths by name, in any order. `known` has the latest of all that were ever there."""
    names = [name for name in NAMES if random.random() < (0.8 if name in lengths else 0.35)]
    for name in names or [NAMES[0]]:
        grows = name not in known or random.random() < 0.4
        known[name] = known.get(name, 0) + (int(random.integers(1, 40)) if grows else 0)
    return {str(name): known[name] for name in random.permutation(names or [NAMES[0]])}


def ranks_of(random, data, options):
    own = {"global_batch_size": int(random.integers(1, 12)), "workers": int(random.random() < 0.2)}
    ranks = int(random.integers(1, 4))
    return [ladle.Loader(data, rank=n, world_size=ranks, **own, **options) for n in range(ranks)]


def run(ranks, steps, positions):
    """Notes each value's epoch and position, which its seed tells, and returns them in order."""
    found = []
    while steps:
        for batches in zip(*ranks, strict=True):
            is_real = column(batches, "_weight") > 0
            values, seeds = (column(batches, key)[is_real].tolist() for key in ("n", "_seed"))
            found += sorted(zip(map(positions.get, seeds), values, strict=True))
            if not (steps := steps - 1):
                break
    return found


@pytest.fixture(scope="module")
def positions():
    """The epoch and position of each `_seed`."""
    loader = ladle.Loader(source("web", 700), 700, seed=5, workers=0)
    each = (enumerate(loader.batch(0, epoch)["_seed"].tolist()) for epoch in range(70))
    return {one: (epoch, at) for epoch, seeds in enumerate(each) for at, one in seeds}


@pytest.mark.parametrize("shuffle", SHUFFLES)
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.filterwarnings('ignore:shuffle="block"', "ignore:.*never seen")
def test_random_changes_keep_each_sources_cycles(compressed, positions, shuffle, seed):
    random, options = np.random.default_rng(seed), SHUFFLES[shuffle] | {"seed": 5}
    make = compressed if shuffle == "chunks" else source
    model, known, lengths, state, seen = Model(), {}, {}, None, []
    plain_stages = [0, 2, 5][seed % 3]
    for stage in range(5):
        if stage < plain_stages:
            known["web"] = known.get("web", 0) + int(random.integers(1, 40))
            lengths = dict(known)
            data = make("web", known["web"])
        else:
            lengths = random_change(random, lengths, known)
            if stage == plain_stages > 0:
                lengths |= {"web": known["web"]}
            weights = random.integers(4, size=len(lengths)) + (np.arange(len(lengths)) == 0)
            length = int(random.integers(5, 80)) if random.random() < 0.5 else None
            data = mixture(lengths, weights.tolist(), length, make)
        model.resize(lengths)
        for is_change in (True, False):
            ranks = ranks_of(random, data, options)
            for loader in ranks if state else ():
                loader.load_state_dict(state, allow_changes=is_change)
            seen += (found := run(ranks, int(random.integers(7)), positions))
            model.check(np.array([value for _, value in found], int), shuffle == "in order")
            state = stored(ranks[-1])
            assert state == stored(ranks[0])
    # With all sources back, one process fetches every row of the run where it was.
    if plain_stages < 5:
        data = mixture(known, [1] * len(known), make=make)
    alone = resumed(data, state, size=1000, workers=0, **options)
    fetched = {}
    for epoch in {epoch for (epoch, _), _ in seen}:
        batch = alone.batch(0, epoch)
        places = map(positions.get, batch["_seed"].tolist())
        fetched |= dict(zip(places, batch["n"].tolist(), strict=True))
    assert [place for place, _ in seen] == sorted(fetched)[: len(seen)]
    assert seen == [(place, fetched[place]) for place, _ in seen]


def assert_refused(data, state, match, allow_changes=True, **options):
    loader = ladle.Loader(data, **{"batch_size": 10} | options)
    before = loader.state_dict()
    with pytest.raises(ValueError, match=match) as raised:
        loader.load_state_dict(state, allow_changes)
    assert "set_epoch" not in str(raised.value)
    assert loader.state_dict() == before


def assert_appended(old, new, **options):
    """Also with a state that has already been amended, which knows its data in another way."""
    options |= {"shuffle": options.get("shuffle", True), "workers": 0}
    for data in (old, ladle.mix({"a": old}, {"a": 1})):
        first = ladle.Loader(data, len(old) // 3, **options)
        seen = next(iter(first))["_index"]
        grown = new if data is old else ladle.mix({"a": new}, {"a": 1})
        rest = column(resumed(grown, first, size=len(new), **options))
        assert sorted([*seen, *rest]) == list(range(len(new)))


def assert_not_appended(old, new, match):
    assert_refused(new, stored(ladle.Loader(old, 10)), match)
    old, new = (ladle.mix({"a": one}, {"a": 1}) for one in (old, new))
    assert_refused(new, stored(ladle.Loader(old, 10)), f"source 'a'.*{match}")


TWO = {"web": 300, "code": 200}


def test_names_change_no_row_and_the_order_of_the_keys_does_not_matter_at_a_resume():
    def listed():
        return ladle.mix([source("web", 300), source("code", 200)], [1, 1], 45)

    whole = stopped(listed(), 12, shuffle=True)[1]
    for first in (listed(), mixture(TWO, [1, 1], 45)):
        loader, seen = stopped(first, 3, shuffle=True)
        named = resumed(mixture(TWO, [1, 1], 45), loader, False, shuffle=True)
        turned = mixture({"code": 200, "web": 300}, [1, 1], 45)  # the odd row is a tie
        rest = take(again := resumed(turned, named, False, shuffle=True), 9)
        assert [*seen, *rest] == whole.tolist()
        batch = again[0]
        assert (
            batch["_index"]
            == np.where(batch["n"] < SPACING, batch["n"] + 200, batch["n"] - SPACING)
        ).all()


@pytest.mark.parametrize(
    ("datasets", "weights", "match"),
    [
        ({"a": 0}, [1], "must be one with the same keys"),
        ({"a": 0, "b": 0}, {"a": 1}, "'b' has no weight"),
        ({"a": 0}, {"a": 1, "c": 1}, "'c' has a weight"),
        ({1: 0}, {1: 1}, "must be a string"),
        ({}, {}, "at least one"),
    ],
)
def test_names_and_weights_must_agree(datasets, weights, match):
    with pytest.raises((TypeError, ValueError), match=match):
        ladle.mix(dict.fromkeys(datasets, source("web", 3)), weights)


def test_new_weights_hold_from_the_next_batch():
    loader, _ = stopped(mixture(TWO, [4, 1]), 7, shuffle=True)
    after = resumed(mixture(TWO, [3, 7]), loader, shuffle=True)
    assert (after.step, len(after)) == (7, 50)
    assert [(batch["n"] >= SPACING).sum() for batch in after] == [7] * 43


def test_each_change_needs_the_flag_once():
    state = stored(stopped(mixture(TWO, [4, 1]), 7)[0])
    for lengths, weights, cause in [
        (TWO, [1, 1], "the weights"),
        ({"web": 300}, [1], "source 'code' was removed"),
        (TWO | {"math": 5}, [4, 1, 0], "source 'math' was added"),
        (TWO | {"web": 301}, [4, 1], "source 'web' grew by 1 row"),
    ]:
        data = mixture(lengths, weights, 500)
        assert_refused(data, state, f"{cause}.*allow_changes=True", allow_changes=False)
        loader = ladle.Loader(data, 10, allow_changes=True)
        loader.load_state_dict(state)
        assert stored(resumed(data, loader, False)) == stored(loader)
    assert_refused(mixture(TWO, [1, 1]), state, "Use the same seed.$", seed=1)
    assert_refused(mixture(TWO, [1, 1]), state, "Use the same shuffle.$", shuffle=True)
    assert_refused(mixture(TWO | {"web": 299}, [4, 1]), state, "had 300 rows.*exclude=")
    assert_refused(source("web", 300), state, "a dict of them")
    other = ladle.mix(
        {"web": source("math", 300), "code": source("code", 200)}, {"web": 4, "code": 1}
    )
    assert_refused(other, state, "source 'web'.*'n' has other values")


def test_a_source_under_another_name_goes_on():
    loader, _ = stopped(mixture(TWO, [1, 1]), 7)
    renamed = ladle.mix(
        {"net": source("web", 310), "code": source("code", 200)}, {"net": 1, "code": 0}
    )
    assert take(resumed(renamed, loader), 1).tolist() == list(range(35, 45))


def test_a_list_of_datasets_can_change_too():
    def listed(lengths, weights):
        return ladle.mix([*map(source, NAMES, lengths)], weights)

    loader, _ = stopped(listed([2000, 1500], [1, 1]), 4)
    state = stored(loader)
    assert state["version"] == 1
    after = resumed(listed([2100, 1500, 9], [1, 0, 1]), state)
    assert sorted(take(after, 1)) == [*range(20, 25), *range(2 * SPACING, 2 * SPACING + 5)]
    assert_refused(listed([2000], [1]), state, "weight of 0")
    swapped = ladle.mix([source("code", 2000), source("web", 1500)], [1, 2])
    assert_refused(swapped, state, "other values")
    del state["sources"], state["data"]  # as an earlier release saved it
    assert_refused(listed([2000, 1500], [1, 0]), state, "earlier release.*state_dict")
    same = resumed(listed([2000, 1500], [1, 1]), state)
    assert take(resumed(listed([2000, 1500], [1, 0]), same), 1).tolist() == list(range(20, 30))


def test_len_and_indexing_follow_each_epochs_length():
    loader, _ = stopped(source("web", 35), 4, shuffle=True)
    after = resumed(source("web", 62), loader, shuffle=True)
    assert len(after) == 7
    assert after.batch(-1, epoch=0)["n"].tolist() == loader[-1]["n"].tolist()
    assert sorted(column(after)) == list(range(62))
    again = resumed(source("web", 62), loader, shuffle=True)
    again.set_epoch(0)
    assert list(again) == []
    # An epoch that has already had more rows than its new length ends at once.
    shorter = resumed(mixture(TWO, [1, 1], 20), stopped(mixture(TWO, [1, 1]), 7)[0])
    assert sorted(column(shorter, "n") % SPACING) == sorted([*range(35, 45)] * 2)
    assert shorter.epoch == 1


def test_a_step_of_a_source_that_has_left_cannot_be_fetched():
    loader, _ = stopped(mixture(TWO, [1, 1]), 7, shuffle=True)
    after = resumed(mixture({"web": 300}, [1]), loader, shuffle=True)
    with pytest.raises(ValueError, match=r"source 'code'.*weight of 0"):
        after[6]
    assert (after[7]["n"] < SPACING).all()
    back = resumed(mixture(TWO, [1, 0]), after, shuffle=True)
    assert back[6]["n"].tolist() == loader[6]["n"].tolist()


@pytest.mark.filterwarnings('ignore:shuffle="block"')
def test_an_amended_loader_can_be_copied_and_sent_to_processes(compressed):
    options = SHUFFLES["chunks"]
    loader, _ = stopped(mixture({"web": 90, "code": 60}, [1, 1], make=compressed), 7, **options)
    data = mixture({"code": 80, "web": 130}, [1, 2], make=compressed)
    after = resumed(data, loader, **options)
    others = pickle.loads(pickle.dumps(after)), copy.copy(after)
    in_processes = resumed(data, after, False, executor="process", workers=1, **options)
    expected = column(after, "n").tolist()
    assert [column(one, "n").tolist() for one in (*others, in_processes)] == [expected] * 3


def test_only_files_that_come_last_are_an_append(tmp_path):
    def opened(*numbers):
        return ladle.open([tmp_path / f"{number}.npy" for number in numbers])

    for number in range(5):
        np.save(tmp_path / f"{number}.npy", 600 * number + np.arange(600))
    old, new = opened(0, 1, 3), opened(0, 1, 3, 2, 4)
    assert_appended(old, new)
    assert_not_appended(old, opened(0, 1, 2, 3), "New files must come last")
    assert_not_appended(*(one.split([0.9, 0.1])[0] for one in (old, new)), "random split")
    assert_appended(*(one.split([0.9, 0.1], key="data")[0] for one in (old, new)))
    assert_appended(*(one.windows(4, 3) for one in (old, new)))
    mapped = old.map(dict), opened(0, 1, 2, 3).map(dict)
    assert_not_appended(*mapped, "New files must come last")
    assert len(resumed(new.map(dict), ladle.Loader(mapped[0], 10))) == 300
    half = old.split([0.5, 0.5])[0]
    assert_appended(half, ladle.concat([half, opened(2).split([0.5, 0.5])[0]]))


def test_a_file_just_before_the_last_of_very_many_is_noticed(tmp_path):
    for number in range(3):
        np.save(tmp_path / f"{number}.npy", [number])
    many = [tmp_path / "0.npy"] * 4200
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about a file that is listed twice
        old = ladle.open([*many, tmp_path / "2.npy"])
        new = ladle.open([*many, tmp_path / "1.npy", tmp_path / "2.npy"])
    assert_not_appended(old, new, "other values")


def test_packs_are_appended_by_themselves():
    def documents(first, end):
        offsets = np.cumsum([0, *(np.arange(first, end) * 7919 % 23 + 1)])
        return ladle.open(100 * first + np.arange(offsets[-1]), offsets=offsets, pad_value=-1)

    old, new = documents(0, 200), documents(200, 260)
    assert_appended(old.pack(32), ladle.concat([old.pack(32), new.pack(32)]))
    assert_not_appended(old.pack(32), ladle.concat([old, new]).pack(32), r"old\.pack\(n\)")


def test_rows_of_which_nothing_is_stored_are_appended_only_by_concat():
    class Counting:
        def __init__(self, rows):
            self.rows = rows

        def __len__(self):
            return self.rows

        def __getitem__(self, row):
            return {"n": row}

    old = ladle.wrap(Counting(30))
    assert_not_appended(old, ladle.wrap(Counting(40)), "cannot tell")
    assert len(resumed(ladle.concat([old, ladle.wrap(Counting(10))]), ladle.Loader(old, 10))) == 4
    loader, _ = stopped(ladle.mix({"a": old}, {"a": 1}), 1, workers=0)
    other = ladle.mix({"b": ladle.wrap(Counting(30))}, {"b": 1})
    assert resumed(other, loader, workers=0)[1]["n"].tolist() == list(range(10))


def test_a_change_that_would_renumber_classes_is_refused(tmp_path):
    def images(*names):
        for name in names:
            (tmp_path / name).mkdir(exist_ok=True)
            (tmp_path / name / "0.ppm").write_bytes(b"P6 1 1 255\n" + name.encode())
        return ladle.open_images(tmp_path, classes=names)

    state = stored(ladle.Loader(images("cat", "dog"), 10))
    assert len(resumed(images("cat", "dog", "owl"), state, size=1)) == 3
    assert_refused(images("owl", "cat", "dog"), state, "numbered otherwise")

    def labelled(*names):
        label = {"label": {"_type": "ClassLabel", "names": names}}
        metadata = {"huggingface": json.dumps({"info": {"features": label}})}
        pq.write_table(pa.table({"label": [0, 1]}, metadata=metadata), tmp_path / f"{names[0]}.pq")
        return ladle.open(tmp_path / f"{names[0]}.pq")

    sources, weights = {"a": labelled("x", "y"), "b": labelled("y", "z")}, {"a": 1, "b": 1}
    state = stored(ladle.Loader(ladle.mix(sources, weights), 10))
    assert_refused(ladle.mix(dict(reversed(sources.items())), weights), state, "of 'label'")


def test_a_state_without_data_is_amended_with_a_warning():
    state = stored(stopped(source("web", 35), 2)[0])
    del state["data"]
    with pytest.warns(UserWarning, match="cannot check"):
        assert column(resumed(source("web", 40), state)).tolist() == list(range(20, 40))
    mixed = resumed(mixture({"code": 50, "web": 35}, [0, 1]), state)
    assert take(mixed, 1).tolist() == list(range(20, 30))


@pytest.mark.parametrize("shuffle", SHUFFLES)
@pytest.mark.filterwarnings('ignore:shuffle="block"')
def test_a_source_may_begin_empty(compressed, shuffle):
    def make(name, rows):
        return (compressed if shuffle == "chunks" else source)(name, 40).select(slice(rows))

    options = SHUFFLES[shuffle]
    named = mixture({"web": 0, "code": 40}, [0, 1], make=make)
    for data in (named, ladle.mix([make("web", 0), make("code", 40)], [0, 1])):
        loader, seen = stopped(data, 2, **options)
        after = resumed(mixture({"web": 20, "code": 40}, [1, 1], make=make), loader, **options)
        assert len({*seen, *column(after, "n")}) == 60


@pytest.mark.parametrize("shuffle", [True, "block"])
def test_compressed_rows_can_grow_past_the_size_up_to_which_they_are_decoded_for_a_state(
    tmp_path, monkeypatch, shuffle
):
    monkeypatch.setattr("ladle._columns.chunked._DECODED_SAMPLE_BYTES", 25_000)
    for number in range(3):
        table = pa.table({"n": 1000 * number + np.arange(1000)})
        pq.write_table(table, tmp_path / f"{number}.parquet", row_group_size=50)
    old = ladle.open([tmp_path / "0.parquet", tmp_path / "1.parquet"])
    new = ladle.concat([old, ladle.open(tmp_path / "2.parquet"), old])
    assert_appended(old, new, shuffle=shuffle)


@pytest.mark.filterwarnings('ignore:shuffle="block"')
def test_other_chunks_are_refused_under_the_block_shuffle(tmp_path):
    def written(rows, group):
        pq.write_table(pa.table({"n": np.arange(rows)}), tmp_path / f"{rows}.pq", group)
        return ladle.open(tmp_path / f"{rows}.pq")

    options, old, new = SHUFFLES["chunks"], written(100, 7), written(150, 9)
    for make in (lambda one: one, lambda one: ladle.mix({"a": one}, {"a": 1})):
        state = stored(stopped(make(old), 2, **options)[0])
        assert_refused(make(new), state, "compressed chunks", **options)


def test_a_weighted_dataset_changes_only_between_epochs():
    def weighted(rows, power):
        return source("web", rows).weighted(np.arange(rows) ** power, 30)

    assert_refused(weighted(50, 2), stored(stopped(weighted(50, 1), 2)[0]), "between epochs")
    for data in (weighted(50, 2), weighted(60, 1)):
        state = stored(stopped(weighted(50, 1), 3)[0])
        assert_refused(data, state, "allow_changes", allow_changes=False)
        after = resumed(data, resumed(data, state), False)
        assert column(after).tolist() == ladle.Loader(data, 30).batch(0, 1)["_index"].tolist()
        with pytest.raises(ValueError, match="other weights"):
            after.batch(0, 0)


@pytest.mark.parametrize("steps", [5, 128, 300])
def test_buckets_finish_the_pool_that_has_begun(steps):
    options = {"size": 2, "shuffle": True, "bucket_by": "n", "workers": 0}
    loader, seen = stopped(source("web", 701), steps, **options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        after = resumed(source("web", 1000), loader, **options)
    ends = {5: ["step 128"], 128: [], 300: ["step 351"]}[steps]
    assert [end in str(one.message) for one, end in zip(caught, ends, strict=True)] == [True] * len(
        ends
    )
    seen = [*seen, *take(after, 60)]
    rest = list(resumed(source("web", 1000), after, False, **options))
    assert sorted([*seen, *column(rest)]) == list(range(1000))
    assert np.median([np.ptp(batch["n"]) for batch in rest]) < 5
    assert after[3]["n"].tolist() == loader[3]["n"].tolist()


def test_buckets_need_a_source_until_its_pool_is_finished():
    options = {"shuffle": True, "bucket_by": "n"}
    state = stored(stopped(mixture(TWO, [1, 1]), 5, size=1, **options)[0])
    assert_refused(mixture({"web": 300}, [1]), state, "weight of 0", batch_size=1, **options)
    with pytest.warns(UserWarning, match="step 128"):
        after = resumed(mixture(TWO, [1, 0]), state, size=1, **options)
    take(after, 123)
    last = resumed(mixture({"web": 300}, [1]), after, size=1, **options)
    values = [*column((after[n] for n in range(128)), "n"), *column(last, "n")]
    assert len(set(values)) == len(values) == 300
    assert max(values[128:]) < SPACING


def test_a_change_within_an_accumulation_window_must_keep_its_weights():
    state = stored(stopped(source("web", 55), 1, accumulate=2)[0])
    assert resumed(source("web", 70), state, accumulate=2)[1]["_weight"][0] == np.float32(0.1)
    assert_refused(source("web", 70), state, "optimiser step", accumulate=2, weight_by="n")
    state = stored(stopped(source("web", 55), 5, accumulate=2)[0])
    assert_refused(source("web", 70), state, "optimiser step", accumulate=2)


def real_values(loader):
    batches = list(loader)
    return set(column(batches, "n")[column(batches, "_weight") > 0].tolist())


def test_exclude_stays_on_its_rows_when_their_index_moves():
    state = stored(ladle.Loader(mixture({"web": 30, "code": 20}, [3, 2]), 10, exclude=[4, 31]))
    grown = mixture({"web": 40, "code": 20}, [2, 1])
    every = real_values(ladle.Loader(grown, 10))
    for exclude in ([4, 31], [4, 41], {"web": [4], "code": [1]}):
        after = resumed(grown, state, exclude=exclude)
        later = resumed(grown, after, False, exclude=exclude)
        assert every - real_values(after) == every - real_values(later) == {4, SPACING + 1}
    assert every - real_values(resumed(grown, state, exclude=[4, 9])) == {4, 9}
    advice = r"before the change, that is exclude=\{'code': \[1, 2\], 'web': \[4\]\}"
    assert_refused(grown, state, advice, exclude=[4, 31, 32])
    moved = stored(resumed(grown, state, exclude=[4, 31]))
    assert_refused(grown, moved, "unclear which rows", exclude=[4, 31, 45])
    for exclude, match in [({"math": [0]}, "the sources are"), ({"code": [20]}, "has 20 rows")]:
        with pytest.raises(ValueError, match=match):
            ladle.Loader(grown, 10, exclude=exclude)


def test_worker_processes_of_an_earlier_pass_do_not_keep_the_old_index_of_excluded_rows():
    state = stored(ladle.Loader(mixture({"web": 30, "code": 20}, [3, 2]), 10, exclude=[31]))
    grown = mixture({"web": 40, "code": 20}, [2, 1])
    every = real_values(ladle.Loader(grown, 10))
    loader = ladle.Loader(grown, 10, exclude=[31], executor="process", workers=1)
    assert every - real_values(loader) == {31}
    loader.load_state_dict(state, allow_changes=True)
    assert every - real_values(loader) == {SPACING + 1}


@pytest.mark.parametrize("batches", [Budget("n", 3 * SPACING), Grouped(None, 4)])
def test_planned_batches_change_between_epochs(batches):
    options = {"size": None, "batches": batches}
    loader, seen = stopped(mixture(TWO, [1, 1], 40), 2, **options)
    state, only_web = stored(loader), mixture({"web": 300}, [1], 50)
    assert_refused(only_web, state, "between epochs", batch_size=None, batches=batches)
    rest = column(resumed(mixture(TWO, [1, 1], 40), state, False, **options), "n")
    turned = resumed(mixture({"code": 200, "web": 300}, [1, 1], 40), state, False, **options)
    assert column(turned, "n").tolist() == rest.tolist()
    after = resumed(only_web, resumed(only_web, turned, **options), False, **options)
    steps, batches = len(after), list(after)
    assert len(batches) == steps
    assert len({*seen, *rest, *column(batches, "n")}) == 90
    with pytest.raises(ValueError, match="has left the mixture"):
        after.batch(0, 0)


def test_earlier_planned_batches_have_only_the_rows_that_were_there():
    def labelled(rows):
        return ladle.open({"n": np.arange(rows), "kind": np.arange(rows) // 4})

    options = {"size": None, "batches": PerClass("kind", 2, 2)}
    seen = column(loader := ladle.Loader(labelled(16), batches=options["batches"]))
    after = resumed(labelled(32), loader, **options)
    assert column(after.batch(n, 0) for n in range(len(loader))).tolist() == seen.tolist()
    assert column(after).max() >= 16


@pytest.mark.parametrize(
    "damage",
    [
        {"history": "{}"},
        {"history": '{"names":["web","code"],"layout":[0,1],"phases":[[0,0,1,[9,9],[[0,5]],[]]]}'},
        {"history": 7},
        {"data": "2 x|y"},
        {"rows": 501},
    ],
)
def test_a_damaged_state_is_refused(damage):
    data = mixture(TWO, [1, 1])
    assert_refused(data, stored(ladle.Loader(data, 10)) | damage, "damaged")


def test_ten_changes_to_a_dozen_huge_sources_take_little_room():
    huge, state = ten_billion_rows(), None
    for change in range(11):
        parts = {
            f"source-{n}": huge.select(slice(n, 10**9 + n + change * 10**6)) for n in range(12)
        }
        data = ladle.mix(parts, {name: 1 + (n + change) % 5 for n, name in enumerate(parts)})
        loader = ladle.Loader(data, 1000, shuffle=True, workers=0)
        if state:
            loader.load_state_dict(state, allow_changes=True)
        state = stored(loader) | {"rows": (change + 1) * 10**8}
    assert len(json.dumps(state)) < 10_000
    assert len(set(loader[len(loader) // 2]["_index"].tolist())) == 1000


def test_tokenized_files_can_be_appended_and_packed(tmp_path):
    import tokenizers

    words = {"<end>": 0, **{f"w{number}": number + 1 for number in range(97)}}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "<end>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(["<end>"])
    for part in range(3):
        rows = (range(part + row, part + row + row % 7 + 1) for row in range(40))
        lines = (json.dumps({"text": " ".join(f"w{n}" for n in row)}) for row in rows)
        (tmp_path / f"{part}.jsonl").write_text("\n".join(lines))

    def opened(*parts):
        return ladle.open([tmp_path / f"{part}.jsonl" for part in parts])

    assert_appended(opened(0, 1), opened(0, 1, 2))
    old, new, middle, added = (
        opened(*parts).tokenize(tokenizer) for parts in ((0, 2), (0, 2, 1), (0, 1, 2), (1,))
    )
    assert_appended(old, new)
    assert_not_appended(old, middle, "must come last")
    assert_appended(old.pack(16), ladle.concat([old.pack(16), added.pack(16)]))


# The data at each of three stages, and the loader's options.
GOLDEN_RUNS = {
    f"{kind}, {name}": (kind, name == "chunks", options)
    for kind in ("dataset", "mixture")
    for name, options in (SHUFFLES | {"buckets": {"shuffle": True, "bucket_by": "n"}}).items()
}


def golden_loader(name, stage, compressed):
    kind, is_compressed, options = GOLDEN_RUNS[name]
    make, unit = (compressed, 1) if is_compressed else (source, 20)
    if kind == "dataset":
        data = make("web", [100, 170, 230][stage] * unit)
    else:
        stages = [
            {"web": 100, "code": 30},
            {"code": 45, "web": 170},
            {"math": 9, "web": 170, "code": 45},
        ]
        lengths = {key: rows * unit for key, rows in stages[stage].items()}
        data = mixture(lengths, [[4, 1], [1, 1], [1, 2, 0]][stage], make=make)
    return ladle.Loader(
        data, global_batch_size=6, rank=1, world_size=2, seed=7, workers=0, **options
    )


def golden_rows(loader):
    """The rest of the epoch, then a step from before the changes, and one of a later epoch."""
    rows = column([*loader, loader.batch(1, 0), loader.batch(5, 3)], "n")
    return [rows[:4].tolist(), hashlib.sha256(rows.astype("<i8").tobytes()).hexdigest()[:16]]


def golden_state(name, compressed):
    state = None
    for stage in range(3):
        loader = golden_loader(name, stage, compressed)
        if state:
            loader.load_state_dict(state, allow_changes=True)
        take(loader, 7)
        state = stored(loader)
    return state


@pytest.mark.parametrize("name", GOLDEN_RUNS)
@pytest.mark.filterwarnings('ignore:shuffle="block"', "ignore:With bucket_by")
def test_golden_states_of_version_2_are_written_and_resumed(compressed, name):
    golden = json.loads((Path(__file__).parent / "golden" / "v2-changes.json").read_text())[name]
    assert golden_state(name, compressed) == golden["state"]
    loader = golden_loader(name, 2, compressed)
    loader.load_state_dict(golden["state"])
    assert golden_rows(loader) == golden["rows"]


def test_a_new_loaders_state_has_every_key_that_a_resume_needs():
    """torch.distributed.checkpoint loads only those, and raises for one that was not saved."""
    sources = {"a": ladle.open(np.arange(30)), "b": ladle.open(np.arange(20))}
    for sizes in ({"batch_size": 4}, {"batches": ladle.batches.Budget("data", 60)}):
        before = ladle.Loader(ladle.mix(sources, {"a": 1, "b": 1}), **sizes)
        next(iter(before))
        after = ladle.Loader(ladle.mix(sources, {"a": 1, "b": 2}), exclude=[3], **sizes)
        assert after.state_dict().keys() == before.state_dict().keys()
