import collections
import contextlib
import dataclasses
import os
import random
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
import torch
from making import counting

import ladle
import ladle.torch
from ladle.transforms import Cast

Pair = collections.namedtuple("Pair", ["boxes", "count"])


@dataclasses.dataclass(frozen=True)
class Box:
    corners: torch.Tensor


class Detection:
    def __len__(self):
        return 10

    def __getitem__(self, row):
        return torch.rand(3, 4 + row, random.randint(2, 9)), {
            "boxes": torch.ones(row, 4),
            "row": row,
        }


def as_lists(items):
    images, targets = zip(*items, strict=True)
    return list(images), list(targets), random.random()


def stacked(rows):
    return {"x": np.stack([row["data"] for row in rows])[::-1], "process": os.getpid()}


def first_values(batch):
    return batch["data"][0], type(batch["data"])


@pytest.fixture(params=["inline", "thread", "process", "pool"])
def options(request):
    with contextlib.ExitStack() as stack:
        if request.param == "pool":
            yield {"executor": stack.enter_context(ProcessPoolExecutor(2))}
        else:
            yield {"workers": 0} if request.param == "inline" else {"executor": request.param}


def test_output_makes_tuples_or_anything(options):
    ds = ladle.open({"data": np.arange(6), "y": -np.arange(6)})
    loader = ladle.torch.Loader(ds, 4, output=("y", "data", "_weight"), **options)
    assert [[part.tolist() for part in batch] for batch in loader] == [
        [[0, -1, -2, -3], [0, 1, 2, 3], [0.25] * 4],
        [[-4, -5], [4, 5], [0.5] * 2],
    ]
    assert type(loader.batch(0)) is tuple
    assert list(ladle.torch.Loader(ds, 4, output=first_values, **options)) == [
        (0, torch.Tensor),
        (4, torch.Tensor),
    ]


def test_a_collated_dict_gets_the_three_keys(options):
    loader = ladle.torch.Loader(
        counting(6), 4, transform=Cast("f4"), collate_fn=stacked, weight_by="data", **options
    )
    first, last = loader
    assert list(first) == ["x", "process", "_index", "_weight", "_seed"]
    assert (first["x"].tolist(), first["x"].dtype) == ([3, 2, 1, 0], torch.float32)
    assert last["_weight"].tolist() == pytest.approx([1 / 9] * 2)
    assert (first["process"] == os.getpid()) == (options.get("executor", "thread") == "thread")


def test_a_wrapped_datasets_own_items_are_collated_reproducibly(options):
    if options.get("executor") == "thread":
        options = {}
    ds = ladle.concat([ladle.wrap(Detection()).select([9, 2, 0])] * 2)
    loader = ladle.Loader(ds, 4, collate_fn=as_lists, **options)
    (images, targets, drawn), (_, rest, other) = loader
    assert [one["row"] for one in targets + rest] == [9, 2, 0] * 2
    assert [one["boxes"].shape for one in targets] == [(9, 4), (2, 4), (0, 4), (9, 4)]
    again = loader.batch(0, epoch=0)
    assert all(map(torch.equal, images, again[0]))
    assert drawn == again[2] != other


def test_items_of_several_wrapped_datasets_can_be_mixed():
    parts = [ladle.wrap([f"{letter}{n}" for n in range(3)]) for letter in "ab"]
    loader = ladle.Loader(ladle.mix(parts, [1, 1]), 6, collate_fn=sorted)
    assert loader[0] == ["a0", "a1", "a2", "b0", "b1", "b2"]


def test_variable_length_rows_are_collated_without_padding():
    ds = ladle.open(np.arange(6), offsets=np.array([0, 1, 6]), pad_value=-1)
    rows = ladle.Loader(ds, 2, collate_fn=list)[0]
    assert [row["data"].tolist() for row in rows] == [[0], [1, 2, 3, 4, 5]]


def test_tensors_anywhere_in_the_result_go_to_the_device():
    def nested(rows):
        return [Pair({"a": torch.ones(2)}, len(rows)), (Box(torch.ones(1)), "text")]

    (pair, (box, text)) = ladle.torch.Loader(counting(3), 3, device="meta", collate_fn=nested)[0]
    assert (pair.boxes["a"].is_meta, pair.count, box.corners.is_meta, text) == (
        True,
        3,
        True,
        "text",
    )


@pytest.mark.parametrize("leaving", [{"skip_errors": 1}, {"exclude": [5]}])
def test_rows_are_left_out_only_if_the_collated_batch_can_mark_their_filler(leaving):
    ds, options = ladle.wrap(list(range(6))), {"workers": 0, **leaving}
    with pytest.raises(TypeError, match=r"the tuple that collate_fn returned.*Return a dict"):
        next(iter(ladle.Loader(ds, 4, collate_fn=tuple, **options)))
    options |= {"collate_fn": lambda rows: {"x": rows}, "output": ("x", "_weight")}
    rows, weights = ladle.Loader(ds, 4, **options)[1]
    real = [row for row, weight in zip(rows, weights, strict=True) if weight]
    assert real == ([4] if "exclude" in leaving else [4, 5])


@pytest.mark.parametrize(
    ("padding", "last"),
    [({"last_batch": "pad"}, (4,) * 4), ({"rank": 1, "world_size": 2}, (4,))],
)
def test_padding_that_a_collated_tuple_cannot_mark_is_warned_of(padding, last):
    ds = ladle.wrap(list(range(5)))
    batches = iter(ladle.torch.Loader(ds, global_batch_size=4, collate_fn=tuple, **padding))
    next(batches)
    with pytest.warns(UserWarning, match="ends in filler") as caught:
        assert next(batches) == last
    assert caught[0].filename == __file__


def test_mistakes_are_refused():
    with pytest.raises(ValueError, match="output names 'y'"):
        ladle.Loader(counting(3), 3, output=("data", "y"))
    with pytest.raises(ValueError, match="returned no dict"):
        ladle.Loader(counting(3), 3, output=("data",), collate_fn=list)[0]
    with pytest.raises(TypeError, match="tuple of names"):
        ladle.Loader(counting(3), 3, output="data")
    with pytest.raises(ValueError, match="inside collate_fn"):
        ladle.Loader(ladle.wrap([1]), 3, transform=Cast("f4"), collate_fn=list)


class Encoding(collections.UserDict):
    def to(self, device):
        return self["x"].to(device)


def encoding(rows):
    return Encoding(x=torch.tensor([int(row["data"]) for row in rows]))


def test_a_class_like_dict_keeps_its_type_and_gets_the_keys(options):
    ds = ladle.open(np.arange(4))
    for step, batch in enumerate(
        ladle.torch.Loader(ds, 2, collate_fn=encoding, device="cpu", **options)
    ):
        assert type(batch) is Encoding
        assert list(batch) == ["x", "_index", "_weight", "_seed"]
        assert batch["x"].tolist() == batch["_index"].tolist() == [2 * step, 2 * step + 1]


def test_a_stop_iteration_in_a_users_code_does_not_end_the_epoch_in_silence():
    class Exhausted(list):
        def __getitem__(self, row):
            return next(iter([] if row == 3 else [row]))

    for loader in (
        ladle.Loader(counting(4), 2, output=lambda batch: next(iter([]))),
        ladle.Loader(ladle.wrap(Exhausted(range(4))), 4, workers=0, collate_fn=list),
        ladle.Loader(ladle.wrap(Exhausted(range(4))), 4, workers=0),
    ):
        with pytest.raises(RuntimeError, match="StopIteration"):
            list(loader)


class Labelled(torch.Tensor):
    pass


def tensors_of_every_kind(rows):
    image = torch.arange(4 * 3 * 64 * 64.0).reshape(4, 3, 64, 64)
    (labelled := image[0].as_subclass(Labelled)).names_of_axes = "CHW"
    return [
        image.contiguous(memory_format=torch.channels_last),
        image[1, :, ::2],
        image[0, 0, 0].expand(5, -1),
        labelled,
        torch.tensor(3),
        torch.empty(0, 4),
        image.bfloat16(),
        torch.eye(3).to_sparse(),
        torch.ones(2, requires_grad=True),
    ]


def test_tensors_leave_a_worker_with_their_values_type_and_layout():
    (got,) = ladle.Loader(counting(1), 1, collate_fn=tensors_of_every_kind)
    expected = tensors_of_every_kind(None)
    for ours, theirs in zip(got, expected, strict=True):
        assert (type(ours), vars(ours)) == (type(theirs), vars(theirs))
        assert ours.requires_grad == theirs.requires_grad
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert got[0].is_contiguous(memory_format=torch.channels_last)
