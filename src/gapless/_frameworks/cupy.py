"""CuPy."""

import contextlib
from collections.abc import Sequence
from typing import Any

import cupy

from gapless._core.dtypes import DType, Shape, opaque_name
from gapless._core.packing import Packing
from gapless._devices.gpu import Gpu
from gapless._frameworks.adapter import NO_SCOPE, Adapter, Borrowed
from gapless._frameworks.arithmetic import Arithmetic


class CupyAdapter(Adapter):
    xp = cupy
    arithmetic = Arithmetic(cupy)

    def __init__(self, device: Gpu) -> None:
        self._ordinal = device.ordinal

    def scope(self) -> contextlib.AbstractContextManager[Any]:
        current = cupy.cuda.runtime.getDevice() == self._ordinal
        return NO_SCOPE if current else cupy.cuda.Device(self._ordinal)

    def stream(self) -> tuple[int, Any]:
        stream = cupy.cuda.get_current_stream(self._ordinal)
        return stream.ptr, stream

    def empty(self, shape: Shape, dtype: DType) -> Any:
        if dtype.names:
            raise TypeError(
                f'CuPy cannot take PyTorch\'s {opaque_name(dtype)}. Pass using="torch".'
            )
        return cupy.ndarray(shape, dtype)

    def address(self, block: Any) -> int:
        return int(block.data.ptr)

    def adopt(self, leaf: Any) -> Any | None:
        if not isinstance(leaf, cupy.ndarray):
            return None
        return leaf if leaf.data.device_id == self._ordinal else leaf.copy()

    def workable(self, block: Any) -> Any:
        return block

    def view(self, borrowed: Borrowed) -> Any:
        array = borrowed.array
        return cupy.from_dlpack(array) if hasattr(array, "__dlpack__") else cupy.asarray(array)

    def describe_contiguous(self, leaf: Any) -> tuple[int, Shape, DType] | None:
        if type(leaf) is not cupy.ndarray or not leaf.size:
            return None
        data = leaf.data
        here = leaf.flags.c_contiguous and data.device_id == self._ordinal
        return (data.ptr, leaf.shape, leaf.dtype) if here else None

    def unpack(self, block: Any, packing: Packing, zeros: Sequence[tuple[slice, ...]]) -> Any:
        # Each operation is a kernel of its own, so none is fused with the next.
        return packing.unpack(block, self.empty(block.shape, packing.dtype), zeros, cupy)

    def snapshot(self, block: Any) -> Any:
        return block.copy(order="C")
