"""NumPy as the framework of a simulated card.

The host plays the kernels. Before it touches a block it declares a launch, which runs the work
that the stream was told to wait for and no other, so a missing wait shows as poison and as a race.
"""

import contextlib
import math
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from gapless._core.dtypes import Array, DType, Shape, native
from gapless._core.packing import Packing
from gapless._devices.gpu import Gpu
from gapless._devices.views import byte_range
from gapless._frameworks.numpy import NumpyAdapter
from gapless._native import Sim, SimMemory, Stream


class _Current(threading.local):
    stream: Stream | None = None


_current = _Current()


@contextlib.contextmanager
def use_stream(stream: Stream | None) -> Iterator[None]:
    """Make `stream` this thread's current one, as `with cupy.cuda.Stream():` does."""
    previous, _current.stream = _current.stream, stream
    try:
        yield
    finally:
        _current.stream = previous


class SimAdapter(NumpyAdapter):
    def __init__(self, device: Gpu) -> None:
        super().__init__(device)
        self._context = device.context

    def stream(self) -> tuple[int, Any]:
        stream = _current.stream
        return 0 if stream is None else stream.handle, stream

    def empty(self, shape: Shape, dtype: DType) -> Array:
        memory = SimMemory(self._context, math.prod(shape) * dtype.itemsize, self.stream()[0])
        return np.ndarray(shape, dtype, memory)  # type: ignore[arg-type]

    def snapshot(self, block: Array) -> Array:
        self._launch(block)
        copy = self.empty(block.shape, native(block.dtype))
        values = np.asarray(block, copy.dtype, order="C")
        Sim.store(self._context, self.stream()[0], self.address(copy), values)
        return copy

    def unpack(self, block: Array, packing: Packing, zeros: Sequence[tuple[slice, ...]]) -> Array:
        self._launch(block)
        return self.snapshot(packing.unpack(block, np.empty(block.shape, packing.dtype), zeros))

    def compact(self, block: Array) -> Array:
        # What NumPy computed is not yet in the card's memory.
        return self.snapshot(block)

    def expose(self, block: Array) -> Any:
        self._launch(block)
        return super().expose(block)

    def _launch(self, block: Array) -> None:
        start, stop = byte_range(block, self.address(block))
        Sim.launch(self._context, self.stream()[0], start, stop - start if block.size else 0)
