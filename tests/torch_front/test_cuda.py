"""Needs a GPU. `make gpu-check` runs this file, which must need no package but PyTorch."""

import time

import numpy as np
import pytest
import torch
from making import assert_same, column, numbered

import ladle
import ladle.torch

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
ROWS = numbered(8000, 512)


@pytest.fixture(params=[1, 128], ids=["a batch a chunk", "many"])
def chunk_steps(request, monkeypatch):
    monkeypatch.setattr("ladle._loader.prefetch._MAX_GROUP_STEPS", request.param)


def on_cpu(batch):
    return {name: one.cpu() if torch.is_tensor(one) else one for name, one in batch.items()}


@pytest.mark.usefixtures("chunk_steps")
@pytest.mark.parametrize("options", [{"workers": 0}, {"workers": 3}, {"executor": "process"}])
def test_batches_are_right_while_the_consumers_stream_lags(options):
    loader = ladle.torch.Loader(ladle.open(ROWS), 40, shuffle=True, device="cuda", **options)
    copies = []
    for batch in loader:
        assert all(values.is_cuda for values in batch.values())
        torch.cuda._sleep(10**6)
        copies.append({name: values.clone() for name, values in batch.items()})
    copies = list(map(on_cpu, copies))
    np.testing.assert_array_equal(column(copies, "data"), ROWS[column(copies)])
    assert torch.equal(loader[3]["data"].cpu(), copies[3]["data"])


@pytest.mark.parametrize("size", [3, 700])
def test_every_dtype_padded_rows_and_a_transforms_arrays_equal_those_on_the_cpu(size):
    fields = {code: numbered(2000, dtype=code) for code in [*"?BHlqLQeFD", "U3"]}
    lengths = np.arange(2000) % 90
    fields |= {"data": numbered(lengths.sum()), "starts": np.cumsum([0, *lengths])}
    ds = ladle.open(fields, offsets={"data": "starts"}, pad_value=0)
    options = {"shuffle": True, "transform": lambda batch: batch | {"new": batch["data"] * 2}}
    loaders = (ladle.torch.Loader(ds, size, device=one, **options) for one in ("cuda", None))
    for batch, expected in zip(*loaders, strict=True):
        assert_same(on_cpu(batch), expected)


@pytest.mark.parametrize("transform", [None, lambda batch: {"new": -batch["data"]}])
def test_every_copy_is_from_pinned_memory(monkeypatch, transform):
    pinned, to = [], torch.Tensor.to

    def noting(tensor, *arguments, **options):
        pinned.append(tensor.is_pinned())
        return to(tensor, *arguments, **options)

    monkeypatch.setattr(torch.Tensor, "to", noting)
    list(ladle.torch.Loader(ladle.open(ROWS), 40, device="cuda", transform=transform))
    assert set(pinned) == {True}


@pytest.mark.usefixtures("chunk_steps")
def test_a_graph_can_be_captured_while_workers_are_busy():
    slow = lambda batch: time.sleep(0.002) or batch  # noqa: E731
    batches = iter(ladle.torch.Loader(ladle.open(ROWS), 40, device="cuda", transform=slow))
    static, graph = next(batches)["data"].clone(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(20):  # so that there is fresh work for them
            next(batches)
        graph.capture_begin()
        doubled = static * 2
        time.sleep(0.1)
        graph.capture_end()
    for batch in batches:
        static.copy_(batch["data"])
        graph.replay()
        np.testing.assert_array_equal(doubled.cpu(), 2 * ROWS[batch["_index"].cpu().numpy()])


def test_split_and_load_moves_pieces_to_a_gpu():
    pieces = ladle.torch.split_and_load(ladle.Loader(ladle.open(ROWS), 3)[0], ["cuda:0", "cpu"])
    assert [piece["data"].device.type for piece in pieces] == ["cuda", "cpu"]


@pytest.mark.parametrize("kind", [{}, {"margin": 0.3, "scale": 8}], ids=["dot", "cosine"])
def test_a_sampled_softmax_trains_on_a_gpu_as_on_the_cpu(kind):
    generator = torch.Generator().manual_seed(0)
    features = torch.randn(5, 6, 4, generator=generator)
    ids = 112_378_570 + torch.randint(9, (5, 6), generator=generator)
    results = []
    for device in ("cuda", "cpu"):
        head = ladle.torch.SampledSoftmax(4, negatives=3, **kind).to(device)
        for step in range(5):
            head(features[step].to(device), ids[step].to(device)).backward()
            head.step()
        results.append((head.state_dict(), head.predict(features[-1].to(device))))
    torch.testing.assert_close(*results, check_device=False, rtol=1e-4, atol=1e-4)
