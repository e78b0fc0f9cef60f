"""Pinned host memory, which a GPU can copy from asynchronously.

PyTorch's own pinned allocator rounds each size up to a power of two, and calls CUDA on the thread
that allocates. Here workers get ordinary pages, which the iterating thread pins before first use.
"""

import mmap
import weakref

import numpy as np
import torch

from ladle._arrays import Array

_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every device


class Block:
    def __init__(self, pages: mmap.mmap, user: Array) -> None:
        self.pages, self.address = pages, user.ctypes.data
        self.user = weakref.ref(user)  # the pages outlast it, until they have been unpinned
        self.is_pinned = False

    def pin(self) -> None:
        if self.is_pinned:
            return
        cudart = torch.cuda.cudart()  # type: ignore[no-untyped-call]
        if code := int(cudart.cudaHostRegister(self.address, len(self.pages), _PORTABLE)):
            raise RuntimeError(
                f"CUDA could not pin {len(self.pages):,} bytes for a batch (error {code}). Use "
                "fewer workers, or leave out device= and move each batch yourself."
            )
        self.is_pinned = True

    def unpin(self) -> None:
        if self.is_pinned:
            self.is_pinned = False
            torch.cuda.cudart().cudaHostUnregister(self.address)  # type: ignore[no-untyped-call]


class PinnedMemory:
    """`obtain` and `holding` make no CUDA call, and may run on any thread."""

    def __init__(self) -> None:
        self._blocks: set[Block] = set()

    def obtain(self, size: int) -> Array:
        # Shared pages: after a fork, copy-on-write would move private ones while they are pinned.
        pages = mmap.mmap(-1, -(-size // mmap.PAGESIZE) * mmap.PAGESIZE)
        memory = np.frombuffer(pages, np.uint8, size)
        self._blocks.add(Block(pages, memory))
        return memory

    def holding(self, address: int) -> Block | None:
        blocks = self._blocks.copy()
        return next((one for one in blocks if 0 <= address - one.address < len(one.pages)), None)

    def release(self, everything: bool = False) -> None:
        """Frees the blocks that are no longer used."""
        for block in self._blocks.copy():
            if everything or block.user() is None:
                block.unpin()
                self._blocks.discard(block)
