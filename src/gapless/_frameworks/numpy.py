"""NumPy on the CPU."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gapless._core.dtypes import Array, DType, Shape, native, opaque_name
from gapless._core.packing import Packing
from gapless._devices.device import Device
from gapless._frameworks.adapter import Adapter
from gapless._frameworks.arithmetic import Arithmetic


class NumpyAdapter(Adapter):
    xp = np
    arithmetic = Arithmetic(np)

    def __init__(self, device: Device) -> None:
        self._device = device

    def stream(self) -> tuple[int, Any]:
        return 0, None

    def empty(self, shape: Shape, dtype: DType) -> Array:
        return self._device.take(shape, dtype)

    def address(self, block: Array) -> int:
        return block.ctypes.data

    def adopt(self, leaf: Any) -> Array | None:
        return self.adopt_host(leaf)

    def snapshot(self, block: Array) -> Array:
        copy = self.empty(block.shape, native(block.dtype))
        self._device.copy(copy, block)
        return copy

    def unpack(self, block: Array, packing: Packing, zeros: Sequence[tuple[slice, ...]]) -> Array:
        values: Array = packing.unpack(block, self.empty(block.shape, packing.dtype), zeros)
        return values

    def expose(self, block: Array) -> Any:
        if opaque_name(block.dtype):
            raise TypeError(f'NumPy has no {opaque_name(block.dtype)}. Pass using="torch".')
        return block

    def side_stream(self, stream: int) -> None:
        return None
