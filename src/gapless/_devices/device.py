"""The CPU device, and the host side of every other: a pool of buffers and a team that copies."""

import math
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from gapless._core.dtypes import Array, DType, Shape, native
from gapless._core.sizes import GIB, KIB, MIB
from gapless._devices import machine, waiting
from gapless._devices.pool import Pool
from gapless._devices.views import Host, view_of
from gapless._native import Context, Mover, Transfer

T = TypeVar("T")

SMALL = 256 * KIB
"""Up to this size, a copy on the calling thread is over before another thread has woken."""

# A piece should fit a core's own cache. The link needs 1 MiB to near its speed, and gains little
# past 2 MiB. A small job is cut finer, until the driver's time for each copy would dominate.
_PIECES = (MIB, 2 * MIB)
_LEAST_PIECE = 256 * KIB
_SLOTS = 3  # one being filled or emptied, one on the link each way
_MOST_THREADS = 13  # enough for PCIe 5 x16 at 5 GB/s a thread
_IDLE_SPIN = 600e-6  # about the gap between two jobs of a busy line


class Device:
    kind = "cpu"
    name = "cpu"
    context: Context | None = None

    def __init__(self) -> None:
        self.memory = machine.memory()
        self._cpus = self._preferred_cores()
        cores = min(machine.cores(), len(self._cpus) or machine.cores())
        # Some cores stay free: a thread that is preempted inside the driver stalls all the others.
        self.threads = min(_MOST_THREADS, cores - cores // 5)
        self._slot = _PIECES[machine.core_cache() >= _PIECES[1]]
        self.pool = Pool(self.context, min(3 * GIB, machine.memory() // 8), self.threads)
        self.mover = self._new_mover()
        """The team of native threads. It starts on first use."""
        self._kept: dict[Callable[[], Any], Any] = {}
        self._starting = threading.Lock()

    @property
    def description(self) -> str:
        return f"CPU, {machine.cores()} cores"

    def kept(self, make: Callable[[], T]) -> T:
        """Return what `make` gave when this was first asked, since the last release."""
        with self._starting:
            kept = self._kept
            found: T = kept[make] if make in kept else kept.setdefault(make, make())
        return found

    def take(self, shape: Shape, dtype: DType) -> Array:
        """Return an uninitialised host array that travels to this device as fast as any can."""
        if dtype.itemsize * math.prod(shape) <= SMALL:
            return np.empty(shape, dtype)
        return self.pool.take(shape, dtype)

    def start_copy(self, target: Host, source: Host) -> Transfer | None:
        """Start to copy between two host arrays of one shape and dtype. None: it is done."""
        if source.nbytes <= SMALL and type(target) is type(source) is np.ndarray:
            if target.flags.c_contiguous and target.dtype.isnative:
                # Unlike NumPy's copy this keeps the GIL, which another thread would hold for long.
                view_of(source).copy_to(target)
            else:
                target[...] = source
            return None
        return self.mover.copy(view_of(target), view_of(source), self.piece(source.nbytes))

    def copy(self, target: Host, source: Host) -> None:
        transfer = self.start_copy(target, source)
        if transfer is None:
            return
        try:
            # guard: host-copy-is-waited-for
            waiting.finish(transfer)
        except KeyboardInterrupt:  # which may have come before the wait began
            waiting.cancel([transfer])
            raise

    def stage(self, source: Host) -> Array:
        """Return a C-contiguous copy in native byte order, in a buffer from the pool."""
        staged = self.take(source.shape, native(source.dtype))
        self.copy(staged, source)
        return staged

    def piece(self, nbytes: int) -> int:
        """Return the size of piece that spreads a job over the team."""
        return min(self._slot, max(1, nbytes // self.threads // _LEAST_PIECE) * _LEAST_PIECE)

    def pinned_empty(self, shape: Shape, dtype: DType) -> Array:
        return np.empty(shape, dtype)

    def release(self) -> None:
        """Give back buffers and threads. A transfer under way keeps what it uses until it ends."""
        self.mover, self._kept = self._new_mover(), {}
        self.pool.clear()

    def _new_mover(self) -> Mover:
        spin = _IDLE_SPIN if self.threads > 4 else 0.0
        return Mover(self.context, self.threads, _SLOTS, self._slot, spin, self._cpus)

    def _preferred_cores(self) -> list[int]:
        return []
