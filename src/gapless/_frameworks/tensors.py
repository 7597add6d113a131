"""PyTorch's host tensors as NumPy arrays, and back, without a copy and without importing it."""

import contextlib
import functools
import importlib.util
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from gapless._core.dtypes import NARROW_FLOATS, Array, DType, opaque, opaque_name

# By number: `ulonglong` equals `uint64`, and some of ml_dtypes' types have the kind of a float.
_TAKEN_FROM_NUMPY = frozenset(np.dtype(code).num for code in "?bBhHiIlLqefdFD")


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, getattr(torch, "Tensor", ()))


def is_module(value: object) -> bool:
    nn = sys.modules.get("torch.nn")
    return nn is not None and isinstance(value, getattr(nn, "Module", ()))


def imported() -> Any:
    """Return PyTorch if the program has imported it, else None."""
    torch = sys.modules.get("torch")
    # Another thread may be halfway through importing it, and this name is among the last.
    return torch if hasattr(torch, "compile") else None


def modes() -> contextlib.AbstractContextManager[Any]:
    """Return a context that gives another thread the settings that PyTorch keeps for this one."""
    if (torch := imported()) is None:
        return contextlib.nullcontext()
    settings = [torch.inference_mode] if torch.is_inference_mode_enabled() else []
    if not torch.is_grad_enabled():
        settings.append(torch.no_grad)
    if torch.cuda.is_initialized() and (ordinal := torch.cuda.current_device()):
        settings.append(functools.partial(torch.cuda.device, ordinal))
    # Not `get_default_device`, which in PyTorch 2.4 fails once a default has been unset.
    if (default := torch.empty(0).device).type != "cpu":
        settings.append(functools.partial(torch.device, default))
    for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
        # The thread never leaves the context, so cached casts of weights would go stale.
        dtype = torch.get_autocast_dtype(kind)
        settings.append(functools.partial(torch.autocast, kind, dtype, cache_enabled=False))
    return _applied(settings)


def uncompiled() -> contextlib.AbstractContextManager[Any]:
    """Return a context without `torch.compile`, whose kernels for any shape would stay in use."""
    torch = imported() if "torch._dynamo" in sys.modules else None
    return contextlib.nullcontext() if torch is None else torch.compiler.set_stance("force_eager")


@contextlib.contextmanager
def _applied(settings: Iterable[Callable[[], Any]]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for setting in settings:
            stack.enter_context(setting())
        yield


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


def resolved(tensor: Any) -> Any:
    """Return a tensor whose memory holds its values, which a lazy conjugate or negative lacks."""
    return tensor.detach().resolve_conj().resolve_neg()


def as_array(tensor: Any) -> Array:
    tensor = resolved(tensor)
    dtype = numpy_dtype(tensor.dtype)
    if dtype.names:
        tensor = tensor.view(torch_dtype(np.dtype(f"i{dtype.itemsize}")))
    array: Array = tensor.numpy()
    return array.view(dtype) if dtype.names else array


def as_array_if_simple(value: Any) -> Any:
    """Return a host tensor as an array where that takes one call, and anything else as it is."""
    if type(value) is not getattr(sys.modules.get("torch"), "Tensor", None) or not value.is_cpu:
        return value
    try:
        return value.numpy()
    except (TypeError, RuntimeError):
        return value  # it is sparse, lazy, tracked, or of a dtype that NumPy lacks


def by_value(array: Array) -> Any:
    """Return an array of a dtype that NumPy lacks as one of ml_dtypes', or else as a tensor."""
    twin = _twin(array.dtype)
    return as_tensor(array) if twin is None else array.view(twin)


@functools.cache
def _twin(dtype: DType) -> Any:
    name = opaque_name(dtype) or ""
    if not name.startswith(NARROW_FLOATS) or importlib.util.find_spec("ml_dtypes") is None:
        return None
    return getattr(importlib.import_module("ml_dtypes"), name, None)


def as_tensor(array: Array) -> Any:
    torch = sys.modules["torch"]
    if array.dtype.num in _TAKEN_FROM_NUMPY:
        return torch.from_numpy(array)
    dtype = torch_dtype(array.dtype)
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(dtype)
