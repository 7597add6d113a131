"""Telling what a leaf of an item is: a host array, a device array, or something that stays."""

import array
import collections
import ctypes
import sys
from typing import Any

import numpy as np

from gapless._core import nests
from gapless._core.dtypes import Array, travels
from gapless._frameworks import tensors

INERT = frozenset({int, float, complex, bool, str, bytes, type(None)})
"""Leaves of these types are no arrays and cannot change, so they pass through as they are."""


def host_array(leaf: Any) -> Array | None:
    """Return a plain NumPy view of a leaf that can travel from the host, or None."""
    if type(leaf) is np.ndarray:
        return leaf if travels(leaf.dtype) else None
    if type(leaf) in INERT:
        return None
    if isinstance(leaf, np.ndarray | np.generic):
        refuse_masked(leaf)
        return np.asarray(leaf) if travels(leaf.dtype) else None
    return tensors.as_array(leaf) if tensors.is_host_tensor(leaf) else None


def refuse_masked(value: Any, name: str = "An item or a result") -> None:
    # NumPy's and Astropy's have no class in common.
    if isinstance(value, np.ndarray) and hasattr(value, "_mask"):
        raise TypeError(
            f"{name} is a masked array, and its mask would be lost. "
            "Pass array.filled(value), or array.data and array.mask as two arrays."
        )


def is_cupy(leaf: Any) -> bool:
    cupy = sys.modules.get("cupy")
    return cupy is not None and isinstance(leaf, getattr(cupy, "ndarray", ()))


def on_gpu(leaf: Any) -> bool:
    return is_cupy(leaf) or (tensors.is_tensor(leaf) and leaf.is_cuda)


def is_block(leaf: Any) -> bool:
    """Tell whether a leaf is on a GPU and can travel, as a sparse tensor cannot."""
    return is_cupy(leaf) or (tensors.is_tensor(leaf) and leaf.is_cuda and tensors.is_plain(leaf))


def is_numba(leaf: Any) -> bool:
    arrays = sys.modules.get("numba.cuda.cudadrv.devicearray")
    return arrays is not None and isinstance(leaf, getattr(arrays, "DeviceNDArray", ()))


def is_jax(leaf: Any) -> bool:
    jax = sys.modules.get("jax")
    return jax is not None and isinstance(leaf, getattr(jax, "Array", ()))


def stream_of(leaf: Any) -> int:
    """Return the stream on which this thread works on a CuPy array or a tensor."""
    if is_cupy(leaf):
        return int(sys.modules["cupy"].cuda.get_current_stream(leaf.data.device_id).ptr)
    return int(sys.modules["torch"].cuda.current_stream(leaf.device).cuda_stream)


def current_streams(ordinal: int) -> set[int]:
    """Return the streams on which this thread's CuPy and PyTorch would write a card's arrays."""
    cupy: Any = sys.modules.get("cupy")
    streams = set()
    if hasattr(cupy, "ndarray") and hasattr(cupy, "cuda"):
        streams.add(cupy.cuda.get_current_stream(ordinal).ptr)
    if (torch := tensors.imported()) is not None and torch.cuda.is_initialized():
        streams.add(torch.cuda.current_stream(ordinal).cuda_stream)
    return streams


def keep(leaf: Any) -> Any:
    """Copy a leaf that is no host array out of its maker's reach, for use on another thread."""
    if on_gpu(leaf):
        return _copy_on_gpu(leaf)
    if is_jax(leaf):
        # guard: sources-jax-array-is-copied
        return leaf.copy()  # its maker may donate it
    # guard: sources-numba-array-is-copied
    return _copy_numba(leaf) if is_numba(leaf) else copy_other(leaf)


def _copy_on_gpu(leaf: Any) -> Any:
    """Copy a GPU array on this thread's current stream, and wait for the copy."""
    if is_cupy(leaf):
        with leaf.device:
            # guard: sources-cupy-array-is-copied
            copy = leaf.copy()
            # guard: copy-on-readers-stream-is-waited-for
            sys.modules["cupy"].cuda.get_current_stream().synchronize()
    else:
        # guard: sources-tensor-is-copied
        copy = leaf.clone()
        # guard: tensors-copy-on-readers-stream-is-waited-for
        sys.modules["torch"].cuda.current_stream(leaf.device).synchronize()
    return copy


def _copy_numba(leaf: Any) -> Any:
    # Numba frees memory only once the whole device is idle, so any stream may use the copy.
    cuda = sys.modules["numba.cuda"]
    with cuda.gpus[leaf.gpu_data.context.device.id]:
        if leaf.stream:
            # guard: sources-numba-array-is-read-behind-its-stream
            leaf.stream.synchronize()
        copy = cuda.device_array(leaf.shape, leaf.dtype)
        # Its own test of contiguity passes a broadcast array.
        # guard: sources-strided-numba-array-is-gathered
        if leaf.size and leaf.strides != copy.strides:
            copy.setitem(slice(None), leaf, cuda.default_stream())
        else:
            copy.copy_to_device(leaf, cuda.default_stream())
        # guard: numbas-copy-on-reader-is-waited-for
        cuda.default_stream().synchronize()
    return copy


def copy_other(leaf: Any) -> Any:
    """Copy a leaf that does not travel, if it is a buffer that its maker could refill."""
    if type(leaf) in INERT:
        return leaf
    if isinstance(leaf, np.ndarray | np.void | bytearray | collections.deque | set):
        return leaf.copy()
    if isinstance(leaf, array.array):
        return leaf[:]
    if isinstance(leaf, ctypes.Array | ctypes.Structure):
        return type(leaf).from_buffer_copy(leaf)
    if isinstance(leaf, memoryview) and not isinstance(leaf.obj, bytes):
        return np.array(leaf).data
    # guard: dataset-gets-its-own-entries
    if nests.is_dataset(type(leaf)):
        return leaf.copy(deep=False)
    # guard: sparse-tensor-is-copied
    return leaf.clone() if tensors.is_tensor(leaf) and not tensors.is_plain(leaf) else leaf


def is_labelled(leaf: Any) -> bool:
    """Tell whether it is an array of xarray's or pandas' whose values are in memory."""
    xarray, pandas = sys.modules.get("xarray"), sys.modules.get("pandas")
    data_array: Any = getattr(xarray, "DataArray", ())
    if isinstance(leaf, data_array):
        return type(leaf.variable._data) is np.ndarray
    return isinstance(leaf, (getattr(pandas, "DataFrame", ()), getattr(pandas, "Series", ())))


def copy_labelled(leaf: Any) -> Any:
    """Copy its values. A deep copy of a DataArray would fail on a lock or a file in `attrs`."""
    data_array: Any = getattr(sys.modules.get("xarray"), "DataArray", ())
    if not isinstance(leaf, data_array):
        return leaf.copy(deep=True)
    copy = leaf.copy(deep=False)
    for variable in (copy.variable, *copy.coords.variables.values()):
        if type(variable._data) is np.ndarray:
            variable.data = variable._data.copy(order="K")
    return copy
