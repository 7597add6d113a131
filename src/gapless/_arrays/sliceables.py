"""What counts as an array: anything with a shape, a dtype of numbers and slicing."""

from typing import Any

import numpy as np

from gapless._core import nests
from gapless._core.checks import show
from gapless._core.dtypes import Array, DType, Shape, travels
from gapless._formats.stored import package_of
from gapless._frameworks import leaves, tensors


def is_sliceable(value: Any) -> bool:
    has_all = all(hasattr(value, wanted) for wanted in ("shape", "dtype", "__getitem__"))
    return has_all and not _is_sparse(value)


def _is_sparse(value: Any) -> bool:
    """Such a matrix or tensor slices, but not into arrays."""
    return not tensors.is_plain(value) if tensors.is_tensor(value) else hasattr(value, "nnz")


def slice_values(part: Any, name: str) -> Array:
    """Return a slice of any sliceable as NumPy's, unless that would lose a mask."""
    # A wrapper such as Pint's has the method, whatever it holds.
    if hasattr(part, "__dask_graph__") and part.__dask_graph__() is not None:
        part = part.compute()  # Dask's own conversion drops the mask
    if not tensors.is_tensor(part):
        part = np.asanyarray(part)
    # netCDF4 gives masked arrays even where nothing is masked.
    # guard: masked-slice-is-refused
    if np.any(getattr(part, "_mask", False)):
        leaves.refuse_masked(part, name)
    return tensors.as_array(part) if tensors.is_host_tensor(part) else np.asarray(part)


def in_memory(array: Any, name: str) -> Array | None:
    """Return an array as NumPy's, or None if only its own slicing can reach its values."""
    # guard: masked-arrays-are-refused
    leaves.refuse_masked(array, name)
    if leaves.on_gpu(array) or hasattr(array, "__cuda_array_interface__"):
        raise TypeError(
            f"{name} is already on the GPU. Call fn on it directly, pass it as "
            "gapless.whole(array) if it should not be cut, or copy it to the host."
        )
    if isinstance(array, np.ndarray | np.generic):
        return np.asarray(array)
    if tensors.is_host_tensor(array):
        return tensors.as_array(array)
    if not is_sliceable(array):
        raise _no_array(array, name)
    return None


def _no_array(value: Any, name: str) -> TypeError:
    kind = type(value).__name__
    if _is_sparse(value):
        return TypeError(
            f"{name} is a {kind} that is not stored as a dense array of numbers. Convert it, as "
            "with toarray(), to_dense() or dequantize(), or give its parts to gapless.stream."
        )
    if hasattr(value, "columns") or nests.is_dataset(type(value)):
        return TypeError(
            f"{name} is a {kind}, which holds several arrays. Pass each column or variable that "
            "fn needs as an argument of its own."
        )
    return TypeError(
        f"{name} is {show.repr(value)}, which is not an array. Pass something with shape, "
        "dtype and slicing, or a path; numpy.asarray converts a list. Give fn other values "
        "through a closure, and use gapless.stream for a sequence of arrays."
    )


def shape_of(array: Any, name: str) -> Shape:
    try:
        return tuple(int(length) for length in array.shape)
    except (TypeError, ValueError):
        raise ValueError(
            f"{name} has shape {array.shape!r}. Pass an array of known size."
        ) from None


def dtype_of(array: Any, name: str) -> DType:
    dtype = array.dtype
    try:
        dtype = tensors.numpy_dtype(dtype) if package_of(dtype) == "torch" else np.dtype(dtype)
    except TypeError as error:
        raise TypeError(
            f"{name} has dtype {dtype}, which is not one of NumPy's. Convert it to a NumPy array; "
            "for a pandas column, with to_numpy(dtype, na_value=...)."
        ) from error
    # guard: objects-and-strings-are-refused
    if not travels(dtype):
        kind = {"O": "an object", "U": "a string", "S": "a string", "T": "a string"}.get(
            dtype.kind, "an"
        )
        raise TypeError(
            f"{name} is {kind} array of dtype {dtype}, and only numbers and booleans can go to a "
            "device. Convert it with astype, or pass a numeric view or field of it."
        )
    return dtype
