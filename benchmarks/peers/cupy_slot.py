"""A chunk's way through pinned memory and the card, in CuPy."""

import cupy
import cupyx
import numpy as np

from benchmarks.peers import length
from gapless._core.dtypes import Array


class Slot:
    """A pinned buffer, its twin on the card, and a stream of their own."""

    def __init__(self, mib: int) -> None:
        self._host = cupyx.empty_pinned(length(mib), "f4")
        self._card = cupy.empty(length(mib), "f4")
        self._stream = cupy.cuda.Stream(non_blocking=True)
        self._target: Array | None = None

    def launch(self, chunk: Array, target: Array) -> None:
        np.copyto(self._host, chunk)
        with self._stream:
            self._card.set(self._host, stream=self._stream)
            cupy.multiply(self._card, 2, out=self._card)
            self._card.get(stream=self._stream, out=self._host, blocking=False)
        self._target = target

    def land(self) -> None:
        """Wait for the chunk in flight, if there is one, and copy its result to its target."""
        if self._target is not None:
            self._stream.synchronize()
            np.copyto(self._target, self._host)
            self._target = None
