"""Host buffers that circulate: pinning memory, and even touching it, costs more than a copy."""

import functools
import math
import threading
import weakref

import numpy as np

from gapless._core.dtypes import Array, DType, Shape
from gapless._core.sizes import MIB
from gapless._native import Context, Lease, Pages

Token = tuple[Pages, int]  # a buffer: its pages, and its offset in them

_SMALLEST = 256
_SLAB = 2 * MIB  # small buffers are cut from pages of this size


@functools.lru_cache(maxsize=256)
def size_class(nbytes: int) -> int:
    """Round up to one of eight sizes per power of two, which wastes at most an eighth."""
    if nbytes <= _SMALLEST:
        return _SMALLEST
    step = max(64, 1 << ((nbytes - 1).bit_length() - 4))
    return -(-nbytes // step) * step


def array_on(pages: Pages, shape: Shape, dtype: DType) -> Array:
    """Return an array on pages of its own, which are freed when its last view is gone."""
    return np.ndarray(shape, dtype, Lease((pages, 0), pages.size, None))  # type: ignore[arg-type]


class Pool:
    """At most `cap` bytes of buffers, pinned if there is a context. Nothing ever waits on it.

    Users get these buffers, and may upload one asynchronously and drop it. So they are lent by an
    alias (native/driver/alias.h), which is pinned only for gapless's own copies.
    """

    def __init__(self, context: Context | None, cap: int, threads: int) -> None:
        self.cap = cap
        self._context, self._threads = context, threads
        # A lease returns its buffer with `list.append`, and `list.pop` takes it: neither needs
        # the lock. The dictionary's order is that of last growth.
        self._free_lists: dict[int, list[Token]] = {}
        self._pages: list[weakref.ref[Pages]] = []
        self._growing = threading.RLock()

    def take(self, shape: Shape, dtype: DType) -> Array:
        """Return an uninitialised array: a pooled one, or past the cap an ordinary one."""
        size = size_class(math.prod(shape) * dtype.itemsize)
        try:
            idle = self._free_lists[size]
            # guard: buffers-circulate
            token = idle.pop()
        except (KeyError, IndexError):
            with self._growing:
                if (grown := self._grow(size)) is None:
                    return np.empty(shape, dtype)
            token, idle = grown
        # The buffer goes back to `idle` when its last view is gone.
        # guard: view-keeps-buffer-out-of-pool
        return np.ndarray(shape, dtype, Lease(token, size, idle))  # type: ignore[arg-type]

    @property
    def held(self) -> int:
        """Bytes that are idle or on loan."""
        alive = [pages for reference in self._pages if (pages := reference()) is not None]
        self._pages = [weakref.ref(pages) for pages in alive]
        return sum(pages.size for pages in alive)

    def clear(self) -> None:
        """Free the idle buffers now, and those on loan when they come back."""
        with self._growing:
            free_lists, self._free_lists = self._free_lists, {}
            for idle in free_lists.values():
                idle.clear()

    def _grow(self, size: int) -> tuple[Token, list[Token]] | None:
        """Return a new buffer and its free list, if there is room."""
        count = max(1, min(_SLAB // size, 256))
        # guard: pool-has-cap
        if not self._make_room(size * count):
            return None
        try:
            pages = Pages(size * count, self._context, self._threads, aliased=True)
        except MemoryError:
            return None
        self._pages.append(weakref.ref(pages))
        idle = self._free_lists[size] = self._free_lists.pop(size, [])
        idle.extend((pages, size * i) for i in range(1, count))
        return (pages, 0), idle

    def _make_room(self, nbytes: int) -> bool:
        if nbytes > self.cap:
            return False
        excess = self.held + nbytes - self.cap
        for idle in list(self._free_lists.values()):
            if excess > 0 and idle:
                idle.clear()
                excess = self.held + nbytes - self.cap
        return excess <= 0
