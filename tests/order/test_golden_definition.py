"""The definition of ladle's orders and random draws, in plain Python. See docs/formats.md.

A loader's state is a position in one of these orders, so they are a stored format, and must not
change. Each part has the rule in words and, for most, as code that ladle is tested against. An
order has version 1 unless its title has another.
"""

import itertools
import re
import struct
import zlib
from fractions import Fraction

import h5py
import numpy as np
from making_videos import all_frames, write_video

import ladle

# THE SHUFFLE
#
# An epoch is shuffled with the key `derive(1, seed, epoch)`. Its `_seed` values come from `stream`
# too.


def mix(x):  # SplitMix64's finaliser
    x %= 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def stream(key, position):
    return mix(key + 0x9E3779B97F4A7C15 * (position + 1))


def derive(key, *numbers):
    for number in numbers:
        key = mix(stream(key, 0) + number)
    return key


def scramble(x, key):
    x = (x ^ key) * 0x9E3779B1 % 2**32
    return ((x ^ x >> 15) + (key >> 32)) * 0x85EBCA6B % 2**32


def row_at(position, length, key):
    if length <= 1024:
        return sorted(range(length), key=lambda row: stream(key, row))[position]
    bits = (length - 1).bit_length() // 2
    limit = ((length - 1) >> bits) + 1
    high, low = divmod(position, 2**bits)
    while True:  # a Feistel network, repeated until its result is in range
        for turn in range(0, 8, 2):
            high = (high + (scramble(low, stream(key, turn)) * limit >> 32)) % limit
            low ^= scramble(high, stream(key, turn + 1)) >> (32 - bits)
        if (row := high << bits | low) < length:
            return row


def test_the_shuffle_and_the_seeds():
    for length in (1000, 5000):
        batch = ladle.Loader(ladle.open(np.arange(length)), 1, shuffle=True, seed=7).batch(
            17, epoch=3
        )
        assert batch["_index"][0] == row_at(17, length, derive(1, 7, 3))
        assert batch["_seed"][0] == stream(derive(2, 7, 3), 17) >> 1


# THE BLOCK SHUFFLE
#
# docs/reference/storage.md explains blocks and shuffle windows.


def block_row_at(position, length, block_size, window_size, key):
    block = min(block_size, length)
    lanes = min(window_size // block_size, length // block, 2**31)
    rounds, spare = divmod(length, lanes)
    last = rounds // block - 1  # the last shuffle window, whose blocks take the remaining rows
    lane_key, block_key, round_key, shift_key, spare_key, turn = (stream(key, n) for n in range(6))
    round_, lane = divmod(position, lanes)
    if round_ == rounds:
        stratum, offset = ((row_at(lane, spare, spare_key) + 1) * lanes - 1) // spare, rounds
    else:
        window = min(round_ // block, last)
        stratum = row_at(lane, lanes, stream(lane_key, window))
        slot, size = last, rounds - last * block
        if window < last:
            slot, size = row_at((stratum + window) % last, last, block_key), block
        within = row_at((round_ + lane) % size, size, round_key)
        offset = (stream(shift_key, stratum) + slot * block + within) % rounds
    return (turn + stratum * rounds + stratum * spare // lanes + offset) % length


def test_the_block_shuffle():
    ds = ladle.open(np.arange(1003))
    loader = ladle.Loader(ds, 1003, shuffle="block", block_size=30, window_size=240, seed=7)
    expected = [block_row_at(at, 1003, 30, 240, derive(1, 7, 3)) for at in range(1003)]
    assert loader.batch(0, epoch=3)["_index"].tolist() == expected


# CHUNKS
#
# Over compressed chunks, `shuffle="block"` has this order instead. `starts` lists each chunk's
# first row, then the length. Data is small if it decodes to at most 8 MiB.
# - The chunks are those of the field with the most bytes per row. If all fields' chunks end
#   together at most four of its longest chunks apart, only those ends count.
# - A Parquet column that is read in place has no chunks, nor have the small ones beside it. In a
#   state from before that was so, its row groups are its chunks.
# - A view that is not made of slices is first sorted into its stored order.
# - Unless the data is small, the positions of each global batch are sorted by the reversed bits of
#   `position % 1024` before the ranks divide them. That changes no batch's set of rows, and so no
#   state.


def chunk_order(starts, block_size, window_size, is_small, key, pieces=1, min_lanes=1):
    length, (deal_key, order_key, turn, row_key) = starts[-1], (stream(key, n) for n in range(4))
    firsts = {row // block_size: row for row in reversed(starts[:-1])}
    edges = [*sorted(firsts.values()), length]
    pairs = itertools.pairwise(edges)
    edges = sorted({a + (b - a) * n // pieces for a, b in pairs for n in range(pieces + 1)})
    count = len(edges) - 1  # of blocks
    windows = min(-(-length // window_size), count)
    lanes = min(2 ** (max(count // windows, min_lanes).bit_length() - 1), 1024)
    places = sorted(range(lanes), key=lambda lane: lane if is_small else f"{lane:010b}"[::-1])
    groups = [range(first, first + windows) for first in range(0, count, windows)]
    order: list[int] = []
    for window in range(windows):
        slots = [sorted(group, key=lambda slot: stream(deal_key, slot))[window] for group in groups]
        slots.sort(key=lambda slot: stream(order_key, slot))
        blocks = [(slot + turn) % count for slot in slots if slot < count]
        rows = [row for block in blocks for row in range(edges[block], edges[block + 1])]
        positions, own_key = range(len(order), len(order) + len(rows)), stream(row_key, window)
        rounds, found, taken = len(rows) // lanes, {}, 0
        for lane in places:
            own = [position for position in positions if position % lanes == lane]
            for round_, position in enumerate(own):
                shifted = (round_ + stream(own_key, lane)) % rounds
                within = row_at(shifted, rounds, own_key) if round_ < rounds else rounds
                found[position] = rows[taken + within]
            taken += len(own)
        order += [found[position] for position in positions]
    return order


def test_the_shuffle_over_chunks(tmp_path):
    with h5py.File(tmp_path / "chunks.h5", "w") as file:
        file.create_dataset("x", data=np.arange(1003), chunks=(7,), compression="gzip")
    ds = ladle.open(tmp_path / "chunks.h5")
    loader = ladle.Loader(ds, 1003, shuffle="block", block_size=10, window_size=400, seed=7)
    expected = chunk_order([*range(0, 1003, 7), 1003], 10, 400, True, derive(1, 7, 3))
    assert loader.batch(0, epoch=3)["_index"].tolist() == expected


# MIXTURES
#
# A source's count is the number of rows that it contributes per epoch. Counts are rounded by the
# largest remainder method, and ties go to the earlier source.
#
# With `shuffle="block"`, the row within the source is `block_row_at(draw, length, ..., key)` or, if
# any source has compressed chunks, `chunk_order(..., key)[draw]`. With `shuffle=False` it is `draw`
# itself, and 0 replaces `derive(5, seed, epoch)`.


def mixed_row_at(position, lengths, counts, seed, epoch):
    low, high = 0, len(counts)
    while high - low > 1:  # interleave the two halves as evenly as possible
        middle = (low + high) // 2
        both, lower = sum(counts[low:high]), sum(counts[low:middle])
        line = position * lower + stream(derive(5, seed, epoch), middle) % both
        if (line + lower) // both > line // both:
            high, position = middle, line // both
        else:
            low, position = middle, position - line // both
    first, length = sum(lengths[:low]), lengths[low]
    cycle, draw = divmod(epoch * counts[low] + position, length)
    key = stream(stream(derive(6, seed), low), cycle)
    if length > 1024:
        return first + row_at(draw, length, key)
    deck = list(range(length))
    for at in range(draw + 1):
        pick = at + ((stream(key, at) >> 32) * (length - at) >> 32)
        deck[at], deck[pick] = deck[pick], deck[at]
    return first + deck[draw]


def test_a_mixture():
    mixture = ladle.mix([ladle.open(np.arange(n)) for n in (9, 2000, 40)], [2, 5, 3], length=100)
    expected = [mixed_row_at(at, [9, 2000, 40], [20, 50, 30], 7, 3) for at in range(100)]
    assert (
        ladle.Loader(mixture, 100, shuffle=True, seed=7).batch(0, 3)["_index"].tolist() == expected
    )


# CHANGES
#
# In each phase of a run, a position has the source that it has in a mixture of the phase's counts.
# That source gives its next row, counting on from the phases before. A source that began as a plain
# dataset keeps the keys of its epochs, as those of its cycles.
#
# Rows that are appended within a cycle are shuffled by themselves, with the key
# `derive(13, cycle_key, first_new_row)`. The same key interleaves them with the rest of that cycle
# or, without a shuffle, they follow it. Later cycles are over all rows.
# - Over chunks, a named source or one that changes goes by its own chunks, and not by those of the
#   whole mixture. One that has none is cut every `max(block_size, length // 2**20)` rows. Appended
#   rows are in version 2.
# - With `bucket_by`, each phase's part of an epoch has pools of its own, from its first whole
#   global batch on. If it begins at a position `p` above 0, `derive(13, key, p)` replaces the
#   epoch's key.


def with_appended(rest, first, end, cycle_key):
    key, new = derive(13, cycle_key, first), end - first
    both = len(rest) + new
    for position in range(both):
        line = position * len(rest) + stream(key, 1) % both
        if (line + len(rest)) // both > line // both:
            yield rest[line // both]
        else:
            yield first + row_at(position - line // both, new, key)


def test_appended_rows():
    before = ladle.Loader(ladle.open(np.arange(50)), 20, shuffle=True, seed=7)
    next(iter(before))
    loader = ladle.Loader(ladle.open(np.arange(80)), 80, shuffle=True, seed=7)
    loader.load_state_dict(before.state_dict(), allow_changes=True)
    rest = [row_at(at, 50, derive(1, 7, 0)) for at in range(20, 50)]
    assert next(iter(loader))["_index"].tolist() == list(
        with_appended(rest, 50, 80, derive(1, 7, 0))
    )


# BUCKETS
#
# The order is divided into pools of 128 global batches, and the last pool also takes the remaining
# rows. Each pool is sorted by length with a stable sort.
#
# With shuffling, pool `p` has the key `derive(7, derive(7, seed, epoch), p)`. Let `n` be its number
# of full batches. If it also has a short batch, that batch consists of the rows after the first
# `key % (n + 1)` full batches, and is moved to the end. Batch `b` of the pool is then full batch
# `row_at(b, n, key)`.

# CHUNKS, VERSION 2
#
# A new loader uses it over more than 8 MiB of chunks, for a mixture or for `bucket_by` with several
# partitions; and for sorted rows whose blocks are split. It differs from version 1 in this:
# - `chunk_order` gets the state's `pieces`. `min_lanes` is the number of rows in the shortest
#   shuffle window, divided by 64 and rounded down. No data is small.
# - A position's place is `draw % 1024` with its ten bits reversed. Outside a mixture, `draw` is the
#   position. Each global batch is sorted by place, with a stable sort, before the ranks divide it.
#   Without `bucket_by`, a row keeps the `_seed` of its position before that sort.
# - With `bucket_by`, those sorted batches are rearranged as below. A short last batch stays as it
#   is. If that gives one partition, buckets are as in version 1.


def partitioned(batches, lengths, length, window_size, max_partitions, key):
    size = batches.shape[1]
    per_pool = max(min(2**15, window_size // 2) // size, 128)
    rows = min(per_pool * size, length)
    count = min(max(rows // 4096, min(rows // 1024, 8), 1), size, max_partitions)
    count = 2 ** (count.bit_length() - 1)
    pools = np.split(batches, range(per_pool, len(batches) - per_pool + 1, per_pool))
    for number, pool in enumerate(pools):
        for part in np.hsplit(pool, [n * size // count for n in range(1, count)]):
            part[:] = np.reshape(sorted(part.flat, key=lambda row: lengths[row]), part.shape)
        yield from (pool[row_at(b, len(pool), derive(7, key, number))] for b in range(len(pool)))


def test_buckets_over_chunks(tmp_path):
    with h5py.File(tmp_path / "large.h5", "w") as file:
        file.create_dataset("x", (8192, 256), "i8", chunks=(64, 256), compression="gzip")
    sizes = np.arange(8192) * 7919 % 101
    ds = ladle.open({"x": tmp_path / "large.h5", "n": sizes})
    loader = ladle.Loader(ds, 16, shuffle="block", window_size=4096, bucket_by="n", seed=7)
    state = loader.state_dict()
    order = chunk_order(
        [*range(0, 8193, 64)], state["block_size"], 4096, False, derive(1, 7, 0), 1, 64
    )
    by_place = sorted(range(8192), key=lambda at: (at // 16, f"{at % 1024:010b}"[::-1]))
    batches = np.array(order)[by_place].reshape(-1, 16)
    expected = partitioned(batches, sizes, 8192, 4096, state["max_partitions"], derive(7, 7, 0))
    assert [batch["_index"].tolist() for batch in loader] == [one.tolist() for one in expected]


# WEIGHTED ORDERS
#
# The loader's shuffle orders the epoch's draws, as it would a dataset's rows. Draws are evenly
# spaced points on a line, on which each row is as wide as its weight. Under a shuffle, rows are
# first mixed with their neighbours. All arithmetic is in float64.


def point(draw, width, length, seed, epoch):
    bits = (derive(8, seed) + epoch * 0x9E3779B97F4A7C15) % 2**64
    return (draw + ((bits >> 32) + 0.5) / 2**32) * (width / length)


def locally_shuffled(rows):
    return rows[sorted(range(len(rows)), key=lambda at: (at // 1024, stream(0, at)))]


def weighted_row(draw, weights, length, seed, epoch):
    rows = [row for row in locally_shuffled(np.arange(len(weights))) if weights[row]]
    starts = np.append(0, np.cumsum(weights[rows] / weights.max()))
    return rows[(starts[1:-1] <= point(draw, starts[-1], length, seed, epoch)).sum()]


def balanced_row(draw, labels, length, seed, epoch):
    classes = np.unique(labels)
    number, fraction = divmod(point(draw, len(classes), length, seed, epoch), 1)
    rows = locally_shuffled(np.argsort(labels, kind="stable"))
    rows = rows[labels[rows] == classes[int(number)]]
    return rows[int(fraction * len(rows))]


def test_weighted_and_balanced_epochs():
    values = np.arange(1300) ** 2 % 17
    for kind, row_of in (("weighted", weighted_row), ("balanced", balanced_row)):
        loader = ladle.Loader(
            getattr(ladle.open(values), kind)("data", 99), 99, shuffle=True, seed=7
        )
        expected = [row_of(row_at(at, 99, derive(1, 7, 3)), values, 99, 7, 3) for at in range(99)]
        assert loader.batch(0, epoch=3)["_index"].tolist() == expected


# BATCHES
#
# With `batches=`, the order is the epoch's batches end to end. They are made from the rows that the
# epoch would have with a batch size, in that order, and from the key `derive(10, seed, epoch)`.
# Sorts are stable. A function's `rng` is `Generator(PCG64(key))`.
# - `Grouped`: The rows are sorted by value, or by source, and each group is cut into batches from
#   its start. `"drop"` removes the short ones. With shuffling, batch `b` of `n` is then batch
#   `row_at(b, n, key)`.
# - `Budget`: Rows that fit no batch are removed. The rest are sorted by bucket and cut as below,
#   and the batches are shuffled as for `Grouped`.
# - `PerClass`: Its `count` classes are numbered in ascending order of their values.
#
# With several fields, a row's bucket is the tuple of its levels, each shifted right. Let `s` be the
# smallest shift, up to 10, at which there are at most as many distinct tuples as `sum(int(cost /
# limit * 2**20)) >> 20`, over all rows and fields. The last field is shifted by `max(s - 2, 0)`,
# and the others by `max(s - 1, 0)`. A batch takes the next row if it is empty, or if its rows then
# times the sum of each field's highest cost in their buckets is within the limit. That sum counts
# as at least `least`: the lowest, but for 0, of each bucket's highest cost in any field.


def level(cost, limit):  # 32 for each halving of the cost
    top, own = ((int(np.float64(x).view(np.int64)) - 1) >> 47 for x in (limit, cost))
    return min(top - own, 768)


def budget_batches(rows, costs, limit):
    def bucket(row):
        return level(costs[row], limit) + int(min(limit / costs[row], 32) if costs[row] else 32)

    highest = {bucket(row): costs[row] for row in sorted(rows, key=lambda row: costs[row])}
    least = min((cost for cost in highest.values() if cost), default=1)
    batches, room = [], 0
    for row in sorted(rows, key=bucket):
        if not room:
            batches.append([row])
            room = limit // max(highest[bucket(row)], least) - 1
        else:
            batches[-1].append(row)
            room -= 1
    return batches


def per_class_batches(rows, labels, classes, each, key):
    members = [[row for row in rows if labels[row] == one] for one in sorted(set(labels))]
    count, taken = len(members), [0] * len(members)
    round_steps = -(-count // classes)
    for step in range(max(-(-len(rows) // (classes * each)), round_steps)):
        turn, place = divmod(step, round_steps)
        order = sorted(range(count), key=lambda one: stream(key, turn * count + one))  # if shuffled
        batch = []
        for one in (order[(place * classes + at) % count] for at in range(classes)):
            batch += [members[one][(taken[one] + at) % len(members[one])] for at in range(each)]
            taken[one] += each
        yield batch


def test_budgets_and_classes():
    numbers = [row * row % 331 for row in range(500)]
    shuffled_rows, batch_key = (
        [row_at(at, 500, derive(1, 7, 0)) for at in range(500)],
        derive(10, 7, 0),
    )
    cut = budget_batches(shuffled_rows, numbers, 2000)

    def planned(batches):
        loader = ladle.Loader(ladle.open({"n": np.array(numbers)}), batches=batches, seed=7)
        return [one["_index"].tolist() for one in loader]

    shuffled_cut = [cut[row_at(b, len(cut), batch_key)] for b in range(len(cut))]
    assert planned(ladle.batches.Budget("n", 2000)) == shuffled_cut
    by_class = list(per_class_batches(shuffled_rows, numbers, 7, 2, batch_key))
    assert planned(ladle.batches.PerClass("n", 7, 2)) == by_class


# PACKS
#
# Each document's last piece goes to the fullest pack that it fits, longest first. Its other pieces
# are packs by themselves. A piece is written here as its document, its start and its end. Under
# `overflow="truncate"` a longer document's length counts as `size`, and under `"drop"` as 0.


def packs(lengths, size, seed):
    key, count = derive(9, seed), len(lengths)
    shuffled = [row_at(at, count, key) for at in range(count)]
    lasts = [(d, (lengths[d] - 1) // size * size, lengths[d]) for d in shuffled if lengths[d]]
    found: list[list] = []
    room: list[int] = []
    for document, start, end in sorted(lasts, key=lambda piece: piece[1] - piece[2]):
        fitting = [(left, pack) for pack, left in enumerate(room) if left >= end - start]
        if (pack := min(fitting, default=(0, len(room)))[1]) == len(room):
            found, room = [*found, []], [*room, size]
        found[pack].append((document, start, end))
        room[pack] -= end - start
    found += [
        [(d, at, at + size)] for d in range(count) for at in range(0, lengths[d] - size, size)
    ]
    return [found[row_at(at, len(found), derive(9, key))] for at in range(len(found))]


def test_packs():
    lengths = [number**2 % 71 for number in range(400)]
    offsets = np.cumsum([0, *lengths])
    packed = ladle.open(np.arange(offsets[-1]), offsets=offsets, pad_value=-1).pack(50, seed=7)
    for tokens, pieces in zip(packed["data"], packs(lengths, 50, 7), strict=True):
        assert tokens[tokens >= 0].tolist() == [
            offsets[d] + n for d, *ends in pieces for n in range(*ends)
        ]


# VIEWS
#
# Seeded views are part of this format, because they decide which row a row number refers to.
# `split` permutes the rows or the files with the key `derive(3, seed)`. `sample_per_file` takes the
# first `n` rows of a permutation with the key `derive(4, seed, file)`, where `file` is the file's
# index among the opened files.
#
# If the view has a row several times, the first of them brings the others into its part, and each
# cut moves to the nearest place between such groups.
#
# Under `key=`, a key is turned into a 64-bit number, which decides its part. The fractions are
# first rounded to ratios of integers below 10^12, and scaled to add up to 1.


def number_of(key):
    if isinstance(key, str | bytes):
        data = key.encode() if isinstance(key, str) else key
        return int(data) % 2**64 if re.fullmatch(rb"-?[0-9]{1,20}", data) else zlib.crc32(data)
    if isinstance(key, np.datetime64 | np.timedelta64):  # here, only those that ns can hold
        seconds, rest = divmod(int(key.astype(f"{key.dtype.char}8[ns]").astype("i8")), 10**9)
        return stream(seconds, rest * 10**9)  # in attoseconds
    if -(2**63) <= key < 2**64 and key == int(key):
        return int(key) % 2**64
    return int.from_bytes(struct.pack("<d", key), "little")


def part_of(key, fractions, seed):
    draw = stream(derive(3, seed), number_of(key)) >> 11
    return sum(draw >= int(end * 2**53 + Fraction(1, 2)) for end in np.cumsum(fractions))


def test_a_split_by_key():
    fractions = [Fraction(1, 2), Fraction(3, 10), Fraction(1, 5)]
    quarters = np.arange(-50, 50) / 4
    for keys in (quarters, np.char.mod("%g", quarters), np.arange(-50, 50).astype("M8[ms]")):
        for number, part in enumerate(ladle.open(keys).split(fractions, seed=7, key="data")):
            assert {part_of(key, fractions, 7) for key in part["data"]} == {number}


# RANDOM TRANSFORMS
#
# A built-in transform draws numbers in [0, 1) from a row's `_seed`, and from `use`: how many
# transforms of its kind the row has been through. Crops of any number of axes are one kind.
# - `RandomCrop`, two axes: `uniform(seed, 4 * use + n)` for `n` of 0 and 1. Top and left.
# - `RandomCrop`, one or three axes: `uniform(stream(seed ^ 0x43524F50, use), n)`. The start on axis
#   `n`.
# - `RandomFlip`: `uniform(seed, 4 * use + 2)`. It flips if this is below `p`.
# - `RandomResizedCrop`: `uniform(stream(seed ^ 0x525343524F50, use), n)`. For ten attempts: the
#   areas from `n` = 0, and the logarithms of the ratios from 10. Top and left are 20 and 21.


def uniform(key, number):
    return (stream(key, number) >> 11) / 2**53


def test_the_draw_of_a_crop():
    line = ladle.open(np.arange(100)[None])
    batch = ladle.Loader(line, 1, transform=ladle.transforms.RandomCrop((8,)))[0]
    drawn = uniform(stream(int(batch["_seed"][0]) ^ 0x43524F50, 0), 0)
    assert batch["data"][0, 0] == int(drawn * (100 - 8 + 1))


# CLIPS OF VIDEOS
#
# A clip can start at any of `starts` frames. Under a shuffle its row's `_seed` picks one.


def clip_frames(count, frames, stride, seed=None):  # of a video with `count` frames
    starts = max(count - (frames - 1) * stride, 1)
    start = (starts - 1) // 2 if seed is None else derive(11, seed) % starts
    return [min(start + stride * n, count - 1) for n in range(frames)]


def test_the_frames_of_a_clip(tmp_path):
    write_video(tmp_path / "clip.mp4", count=20)
    video = all_frames(tmp_path / "clip.mp4")
    for frames, stride in ((3, 2), (4, 8)):
        ds = ladle.open_videos([tmp_path / "clip.mp4"] * 4, frames, stride)
        np.testing.assert_array_equal(ds[0]["video"], video[clip_frames(20, frames, stride)])
        batch = ladle.Loader(ds, 4, shuffle=True, seed=7)[0]
        for clip, seed in zip(batch["video"], batch["_seed"].tolist(), strict=True):
            np.testing.assert_array_equal(clip, video[clip_frames(20, frames, stride, seed)])
