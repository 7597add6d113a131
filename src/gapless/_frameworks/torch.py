"""PyTorch: on a GPU, and as a face of NumPy on `cpu` and `sim`."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch

from gapless._core.dtypes import Array, DType, Layout, Shape
from gapless._core.errors import DeviceError
from gapless._core.packing import Packing
from gapless._devices.gpu import Gpu
from gapless._frameworks import tensors
from gapless._frameworks.adapter import NO_SCOPE, Adapter, Borrowed
from gapless._frameworks.arithmetic import Arithmetic, TorchArithmetic
from gapless._frameworks.numpy import NumpyAdapter
from gapless._frameworks.sim import SimAdapter


def _is_compact(tensor: Any) -> bool:
    return tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def unpack(stored: Any, packing: Packing, zeros: Sequence[tuple[slice, ...]]) -> Any:
    """Do `Packing.unpack`. Each operation is a kernel of its own, so none is fused with another."""
    result = torch.empty(
        stored.shape, dtype=tensors.torch_dtype(packing.dtype), device=stored.device
    )
    result.copy_(stored.view(tensors.torch_dtype(packing.stored)))
    # PyTorch can only convert its wider unsigned types. The signed ones give the same bits.
    values = result.view(_signed(packing.dtype))
    view, marks = packing.marks()
    found = [values.view(_signed(view)) == mark.item() for mark in marks]
    for operation, operand in (
        (torch.Tensor.mul_, packing.scale),
        (torch.Tensor.add_, packing.offset),
    ):
        if operand is not None:
            values.copy_(operation(values.to(_signed(operand.dtype)), operand.item()))
    for absent in found:
        values.masked_fill_(absent, packing.nan)
    for part in zeros:
        values[part] = 0
    return result


def _signed(dtype: DType) -> Any:
    return getattr(torch, dtype.name.removeprefix("u"))


class _Tensors(Adapter):
    xp = torch
    arithmetic: Arithmetic = TorchArithmetic(torch)
    converts_results = True

    def tracks_gradient(self, leaf: Any) -> bool:
        return isinstance(leaf, torch.Tensor) and bool(leaf.requires_grad)

    def present(self, array: Array) -> Any:
        return tensors.as_tensor(array)

    def dtype(self, dtype: Any) -> DType:
        return (
            tensors.numpy_dtype(dtype) if isinstance(dtype, torch.dtype) else super().dtype(dtype)
        )


class TorchCpuAdapter(_Tensors, NumpyAdapter):
    def expose(self, block: Array) -> Any:
        return tensors.as_tensor(block)


class TorchSimAdapter(_Tensors, SimAdapter):
    def expose(self, block: Array) -> Any:
        self._launch(block)
        return tensors.as_tensor(block)


class TorchAdapter(_Tensors):
    def __init__(self, device: Gpu) -> None:
        if not torch.cuda.is_available():
            raise DeviceError(
                f"PyTorch {torch.__version__} cannot use {device.name}. Install a CUDA build of "
                'it that suits the driver, or pass device="cpu".'
            )
        self._ordinal = device.ordinal
        self._device = torch.device("cuda", device.ordinal)

    def scope(self) -> contextlib.AbstractContextManager[Any]:
        current = torch.cuda.current_device() == self._ordinal
        return NO_SCOPE if current else torch.cuda.device(self._ordinal)

    def stream(self) -> tuple[int, Any]:
        stream = torch.cuda.current_stream(self._ordinal)
        # guard: pytorchs-stream-is-followed
        return stream.cuda_stream, stream

    def empty(self, shape: Shape, dtype: DType) -> Any:
        return torch.empty(shape, dtype=tensors.torch_dtype(dtype), device=self._device)

    def address(self, block: Any) -> int:
        return int(block.data_ptr())

    def layout(self, block: Any) -> Layout:
        return Layout(tuple(block.shape), tensors.numpy_dtype(block.dtype))

    def adopt(self, leaf: Any) -> Any | None:
        if not isinstance(leaf, torch.Tensor) or not leaf.is_cuda or not tensors.is_plain(leaf):
            return None
        return leaf.detach().to(self._device)

    def view(self, borrowed: Borrowed) -> Any:
        array, _, strides = borrowed
        if min(strides, default=0) < 0:
            # PyTorch would abort the process.
            raise ValueError(
                f"fn returned an array with strides {strides}, and PyTorch takes no negative "
                "ones. Return a copy of it."
            )
        if hasattr(array, "__dlpack__"):
            return torch.from_dlpack(array)
        return torch.as_tensor(array, device=self._device)

    def describe_contiguous(self, leaf: Any) -> tuple[int, Shape, DType] | None:
        if type(leaf) is not torch.Tensor or leaf.device != self._device:
            return None
        # guard: strided-or-lazy-tensor-is-not-read-as-it-lies
        if not tensors.is_plain(leaf) or not leaf.numel() or not _is_compact(leaf):
            return None
        return leaf.data_ptr(), tuple(leaf.shape), tensors.numpy_dtype(leaf.dtype)

    def snapshot(self, block: Any) -> Any:
        # guard: large-strided-or-lazy-tensor-is-copied
        return torch.empty(block.shape, dtype=block.dtype, device=self._device).copy_(block)

    def unpack(self, block: Any, packing: Packing, zeros: Sequence[tuple[slice, ...]]) -> Any:
        return unpack(block, packing, zeros)

    def compact(self, block: Any) -> Any:
        # guard: small-strided-or-lazy-tensor-is-copied
        return block if _is_compact(block) else self.snapshot(block)

    def permute(self, block: Any, order: Shape) -> Any:
        return block.permute(order)
