"""The arrays of a store in one block of memory, which other processes of the same machine may map too."""

import math
import mmap
import os
import weakref
from collections.abc import Mapping
from contextlib import suppress

import numpy as np
from numpy.typing import DTypeLike

CAN_SHARE = hasattr(os, "memfd_create")  # unlike /dev/shm, such a file is not limited in a container
Layout = Mapping[str, tuple[DTypeLike, tuple[int, ...]]]


class Memory:
    """All zero at first. Each array starts on a page, and a page takes no memory until it is touched."""

    def __init__(self, layout: Layout, shared: bool = False, descriptor: int | None = None) -> None:
        """With a `descriptor`, it is another process's memory, and this object closes the descriptor."""
        starts, size = {}, 0
        for name, (kind, shape) in layout.items():
            starts[name] = size
            size += -(-np.dtype(kind).itemsize * math.prod(shape) // mmap.PAGESIZE) * mmap.PAGESIZE
        if shared and descriptor is None:
            os.ftruncate(descriptor := os.memfd_create("psembed"), size)
        self.descriptor = descriptor
        if descriptor is not None:
            weakref.finalize(self, os.close, descriptor)
        try:
            block = mmap.mmap(-1, size, mmap.MAP_PRIVATE) if descriptor is None else mmap.mmap(descriptor, size)
        except OSError:
            raise MemoryError from None
        with suppress(AttributeError, OSError):  # rows are read at random, which large pages make faster
            block.madvise(mmap.MADV_HUGEPAGE)
        self.arrays = {name: np.ndarray(shape, kind, block, starts[name]) for name, (kind, shape) in layout.items()}
