import contextlib
import ctypes
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from making import column, numbered

import ladle
import ladle.torch

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
ROWS = numbered(8000, 512)


@pytest.fixture(autouse=True)
def many_small_chunks(monkeypatch):
    monkeypatch.setattr("ladle._loader.prefetch._CHUNK_STEPS", 1)


@needs_gpu
@pytest.mark.parametrize("workers", [0, 3])
def test_batches_are_right_while_the_consumers_stream_lags(workers):
    loader = ladle.torch.Loader(ladle.open(ROWS), 40, shuffle=True, device="cuda", workers=workers)
    copies = []
    for batch in loader:
        assert all(values.is_cuda for values in batch.values())
        torch.cuda._sleep(10**6)
        copies.append({name: values.clone() for name, values in batch.items()})
    copies = [{name: values.cpu() for name, values in batch.items()} for batch in copies]
    np.testing.assert_array_equal(column(copies, "data"), ROWS[column(copies)])
    assert torch.equal(loader[3]["data"].cpu(), copies[3]["data"])


@needs_gpu
def test_rows_are_gathered_into_pinned_memory():
    def is_pinned(batch):
        return {"pinned": np.full(40, torch.from_numpy(batch["data"]).is_pinned())}

    assert ladle.torch.Loader(ladle.open(ROWS), 40, device="cuda", transform=is_pinned)[0][
        "pinned"
    ].all()


@needs_gpu
def test_split_and_load_moves_pieces_to_a_gpu():
    pieces = ladle.torch.split_and_load(ladle.Loader(ladle.open(ROWS), 3)[0], ["cuda:0", "cpu"])
    assert [piece["data"].device.type for piece in pieces] == ["cuda", "cpu"]


def test_with_cuda_simulated_no_buffer_is_reused_before_its_copy_ends(monkeypatch):
    """Like a real copy, the simulated one holds only an address, and reads it late."""
    queued, pinned = threading.local(), []

    def to(tensor, device, non_blocking):
        target = torch.zeros_like(tensor)
        vars(queued).setdefault("copies", []).append((target, tensor.data_ptr()))
        return target

    def synchronize():
        threading.Event().wait(0.001)
        for target, address in vars(queued).pop("copies"):
            ctypes.memmove(target.data_ptr(), address, target.nbytes)

    def pinned_memory(device, size):
        pinned.append(np.empty(size, np.uint8))
        return pinned[-1]

    event = SimpleNamespace(record=lambda stream: None, synchronize=synchronize)
    for name, stand_in in {
        "device_count": lambda: 1,
        "Event": lambda blocking: event,
        "Stream": str,
        "current_stream": str,
        "device": contextlib.nullcontext,
        "stream": contextlib.nullcontext,
    }.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(torch.Tensor, "to", to)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: None)
    monkeypatch.setattr("ladle.torch._loader.pinned_memory", pinned_memory)
    batches = list(ladle.torch.Loader(ladle.open(ROWS), 40, device="cuda:0", workers=3))
    np.testing.assert_array_equal(column(batches, "data"), ROWS)
    assert 0 < len(pinned) <= 7
