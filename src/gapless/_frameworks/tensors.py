"""PyTorch's host tensors as NumPy arrays, and back, without a copy and without importing it."""

import contextlib
import functools
import sys
from typing import Any

import numpy as np

from gapless._core.dtypes import Array, DType, opaque, opaque_name


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, getattr(torch, "Tensor", ()))


def is_module(value: object) -> bool:
    nn = sys.modules.get("torch.nn")
    return nn is not None and isinstance(value, getattr(nn, "Module", ()))


def modes() -> contextlib.AbstractContextManager[Any]:
    """Return a context that gives another thread this one's grad and inference modes."""
    torch = sys.modules.get("torch")
    mode: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()
    if torch is not None and hasattr(torch, "no_grad") and not torch.is_grad_enabled():
        mode = torch.inference_mode() if torch.is_inference_mode_enabled() else torch.no_grad()
    return mode


def is_plain(tensor: Any) -> bool:
    """Tell whether the tensor is a strided array of numbers, as opposed to a sparse one, say."""
    strided = sys.modules["torch"].strided
    return tensor.layout == strided and not tensor.is_quantized and not tensor.is_nested


def is_host_tensor(value: Any) -> bool:
    return is_tensor(value) and value.is_cpu and is_plain(value)


@functools.cache
def numpy_dtype(dtype: Any) -> DType:
    name = str(dtype).removeprefix("torch.")
    # By the type, not the name: ml_dtypes teaches NumPy the name "bfloat16".
    kind = getattr(np, "bool_" if name == "bool" else name, None)
    return opaque(name, dtype.itemsize) if kind is None else np.dtype(kind)


@functools.cache
def torch_dtype(dtype: DType) -> Any:
    found = getattr(sys.modules["torch"], opaque_name(dtype) or dtype.name, None)
    if found is None:
        raise TypeError(f"PyTorch has no dtype {dtype}. Convert the array, or change `using`.")
    return found


def as_array(tensor: Any) -> Array:
    tensor = tensor.detach().resolve_conj().resolve_neg()
    dtype = numpy_dtype(tensor.dtype)
    if dtype.names:
        tensor = tensor.view(torch_dtype(np.dtype(f"i{dtype.itemsize}")))
    array: Array = tensor.numpy()
    return array.view(dtype) if dtype.names else array


def as_tensor(array: Array) -> Any:
    torch = sys.modules["torch"]
    if array.dtype.kind != "V":
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(torch_dtype(array.dtype))
