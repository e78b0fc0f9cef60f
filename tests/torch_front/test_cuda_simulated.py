"""The CUDA path on a simulated GPU, whose streams run late and whose work holds only addresses."""

import collections
import contextlib
import ctypes
import gc
import io
import itertools
import threading
import weakref

import numpy as np
import pytest
import torch
from making import assert_same, column, numbered

import ladle
import ladle.torch
from ladle._threads import ThreadPool

ROWS = numbered(8000, 512)


class Stream:
    def __init__(self, device=None):
        self.waiting, self.done = collections.deque(), 0

    def run(self, until):
        while self.done < until:
            self.done += 1
            self.waiting.popleft()()

    @property
    def end(self):
        return self.done + len(self.waiting)

    def wait_event(self, event):
        self.waiting.append(event.synchronize)


class Event:
    def record(self, stream):
        self.stream, self.place = stream, stream.end

    def query(self):
        return self.stream.done >= self.place

    def synchronize(self):
        self.stream.run(self.place)


class Gpu:
    """Like PyTorch's allocator, it reuses freed memory at once, but for streams on record."""

    def __init__(self):
        self.consumer = self.current = Stream()
        self.pinned, self.most_pinned, self.copies, self.threads = {}, 0, 0, set()
        self._free, self._users, self._memory = [], {}, []

    def cudaHostRegister(self, address, size, flags):
        assert address not in self.pinned
        self.pinned[address] = size
        self.most_pinned = max(self.most_pinned, sum(self.pinned.values()))
        return 0

    def cudaHostUnregister(self, address):
        del self.pinned[address]

    @contextlib.contextmanager
    def stream(self, stream):
        self.current = stream
        yield
        self.current = self.consumer

    def to(self, tensor, device, non_blocking=False):
        if not non_blocking:
            self._memory.append(tensor)  # allocated on the consumer's stream, so never reused early
            return tensor
        source, size = tensor.data_ptr(), tensor.nbytes
        assert not size or any(0 <= source - at <= n - size for at, n in self.pinned.items())
        target = torch.from_numpy(self._allocate(size)).view(tensor.dtype) if size else tensor
        address, self.copies = target.data_ptr(), self.copies + 1
        self.current.waiting.append(lambda: ctypes.memmove(address, source, size))
        return target

    def _allocate(self, size):
        ready = [
            one for one in self._free if len(one[0]) == size and all(e.query() for e in one[1])
        ]
        self._free = [one for one in self._free if not ready or one is not ready[0]]
        self._memory.append(memory := ready[0][0] if ready else np.zeros(size, np.uint8))
        users = self._users[memory.ctypes.data] = []
        weakref.finalize(loan := memory[:], self._release, memory, users)
        return loan

    def _release(self, memory, users):
        events = [Event() for _ in users]
        for event, stream in zip(events, users, strict=True):
            event.record(stream)
        self._free.append((memory, events))

    def record_stream(self, tensor, stream):
        self._users.get(tensor.untyped_storage().data_ptr(), []).append(stream)

    def read_later(self, batch, lag):
        """As a model would: on the consumer's stream, which is `lag` pieces of work behind."""
        read = {}
        for name, values in batch.items():
            read[name] = values
            if torch.is_tensor(values):
                read[name] = out = torch.zeros_like(values)
                copying = out.data_ptr(), values.data_ptr(), values.nbytes
                self.consumer.waiting.append(lambda copying=copying: ctypes.memmove(*copying))
        self.consumer.run(self.consumer.end - lag)
        return read

    def read_all(self, batches, lag=40):
        read = [self.read_later(batch, lag) for batch in batches]
        self.consumer.run(self.consumer.end)
        return read


@pytest.fixture
def gpu(monkeypatch):
    gpu = Gpu()

    def noting_thread(function):
        return lambda *a, **k: gpu.threads.add(threading.current_thread()) or function(*a, **k)

    for name, stand_in in {
        "device_count": lambda: 1,
        "Event": Event,
        "Stream": Stream,
        "current_stream": lambda device: gpu.current,
        "device": contextlib.nullcontext,
        "stream": gpu.stream,
        "cudart": lambda: gpu,
    }.items():
        monkeypatch.setattr(torch.cuda, name, noting_thread(stand_in))
    monkeypatch.setattr(torch.Tensor, "to", noting_thread(gpu.to))
    monkeypatch.setattr(torch.Tensor, "record_stream", noting_thread(gpu.record_stream))
    yield gpu
    gc.collect()
    assert not gpu.pinned


def on_gpu(dataset, size, **options):
    return ladle.torch.Loader(dataset, size, device="cuda:0", **options)


@pytest.mark.parametrize("lag", [0, 40])
@pytest.mark.parametrize("options", [{"workers": 0}, {"workers": 3}, {"executor": "process"}])
def test_no_memory_is_read_early_or_reused_early_and_only_the_consumer_calls_cuda(
    gpu, monkeypatch, options, lag
):
    monkeypatch.setattr("ladle._loader.prefetch._MAX_GROUP_STEPS", 1)
    batches = gpu.read_all(on_gpu(ladle.open(ROWS), 40, shuffle=True, **options), lag)
    assert sorted(column(batches)) == list(range(len(ROWS)))
    np.testing.assert_array_equal(column(batches, "data"), ROWS[column(batches)])
    assert gpu.threads == {threading.current_thread()}
    assert 0 < gpu.most_pinned < 30 * ROWS[:40].nbytes


def of_every_kind(batch):
    return batch | {
        "new": batch["data"] * 2,
        "none": batch["data"][:, :0],
        "list": batch["_index"].tolist(),
        "tensor": torch.tensor(batch["_index"]),
    }


@pytest.mark.parametrize("size", [3, 700])
@pytest.mark.parametrize("transform", [None, of_every_kind])
def test_batches_equal_those_on_the_cpu(gpu, size, transform):
    fields = {code: numbered(2000, dtype=code) for code in [*"?BHlqLQeFD", "U3"]}
    lengths = np.arange(2000) % 90
    fields |= {"data": numbered(lengths.sum()), "starts": np.cumsum([0, *lengths])}
    ds = ladle.open(fields, offsets={"data": "starts"}, pad_value=0)
    options = {"shuffle": True, "transform": transform}
    loader = on_gpu(ds, size, **options)
    batches = gpu.read_all(itertools.chain([loader[1]], loader))
    expected = list(ladle.torch.Loader(ds, size, **options))
    for batch, theirs in zip(batches, [expected[1], *expected], strict=True):
        assert_same(batch, theirs)


def test_small_batches_share_their_copies(gpu):
    ds = ladle.open({f"f{n}": numbered(8000) + n for n in range(20)})
    assert len(gpu.read_all(on_gpu(ds, 4, workers=0))) == 2000
    assert gpu.copies <= 2 * (2000 // 128 + 3)  # one of floats and one of integers for each chunk


def test_a_buffer_pins_little_more_than_its_size_and_is_not_copied_on_the_host(gpu, monkeypatch):
    rows = numbered(1025, 1024)  # just over a power of two
    monkeypatch.setattr("ladle.torch._cuda.np.concatenate", refusing_large(np.concatenate))
    loader = on_gpu(ladle.open(rows), 1025)
    np.testing.assert_array_equal(gpu.read_all([loader[0]])[0]["data"], rows)
    assert rows.nbytes < gpu.most_pinned < 1.15 * rows.nbytes


def refusing_large(concatenate):
    def checked(arrays, *more, **options):
        assert sum(np.asarray(one).nbytes for one in arrays) < 2**20
        return concatenate(arrays, *more, **options)

    return checked


def test_labels_do_not_keep_images_alive_and_tensors_are_independent(gpu):
    batch = on_gpu(ladle.open({"x": ROWS, "y": np.ones(8000, "f4")}), 100)[0]
    assert batch["y"].untyped_storage().nbytes() < 2000
    loss = (torch.ones(100, requires_grad=True) * batch["y"]).sum()
    batch["_weight"] *= 2
    loss.backward()
    torch.save(batch, io.BytesIO())


def test_the_next_chunks_copy_starts_before_the_step_on_this_one(gpu, monkeypatch):
    monkeypatch.setattr("ladle._loader.prefetch._MAX_GROUP_STEPS", 1)
    monkeypatch.setattr(ThreadPool, "submit", submit_and_wait)
    next(iter(on_gpu(ladle.open(ROWS), 40, workers=1)))
    assert gpu.copies == 2 * 3


def submit_and_wait(pool, *task, submit=ThreadPool.submit):
    (future := submit(pool, *task)).wait()
    return future


def test_on_mps_float64_is_rounded_with_a_warning_that_names_the_field(monkeypatch):
    def to(tensor, device):
        assert tensor.dtype not in (torch.float64, torch.complex128), "MPS refuses these"
        return tensor

    monkeypatch.setattr(torch.Tensor, "to", to)
    ds = ladle.open({"x": np.arange(4) / 3, "z": np.ones(4, complex)})
    with pytest.warns(UserWarning, match="MPS has no.*'[xz]' is rounded"):
        batch, (piece,) = (
            ladle.torch.Loader(ds, 4, device="mps")[0],
            ladle.torch.split_and_load(ds[:], ["mps"]),
        )
    for got in (batch, piece):
        np.testing.assert_array_equal(
            got["x"].numpy(), (np.arange(4) / 3).astype("f4"), strict=True
        )
        assert got["z"].dtype == torch.complex64
