"""A result of `fn` that belongs to another framework than the one that allocates.

Left to themselves, the frameworks each order such an exchange differently: CuPy stops the host,
PyTorch ignores the stream or refuses it, and JAX takes no hold. So an array is handed over with no
ordering at all, and the link orders the two streams itself.
"""

import functools
import sys
from typing import Any

import numpy as np

from gapless._frameworks import leaves, tensors
from gapless._frameworks.adapter import LEGACY_STREAM, Borrowed

_LEGACY_BY_NAME = 1  # both protocols forbid 0
_DLPACK_CUDA, _DLPACK_UNORDERED = 2, -1


class _ByDlpack:
    def __init__(self, array: Any) -> None:
        self._array, self.__dlpack_device__ = array, array.__dlpack_device__

    def __dlpack__(self, **options: Any) -> Any:
        return self._array.__dlpack__(**{**options, "stream": _DLPACK_UNORDERED})


class _ByInterface:
    def __init__(self, owner: Any, interface: dict[str, Any]) -> None:
        self._owner, self.__cuda_array_interface__ = owner, interface


def borrow(leaf: Any, ordinal: int) -> Borrowed | None:
    """Return a leaf as the card `ordinal` can read it, or None if it is no device array."""
    if tensors.is_tensor(leaf):
        return _tensor(leaf, ordinal) if leaves.is_block(leaf) else None
    if leaves.is_cupy(leaf):
        leaf = leaf if leaf.data.device_id == ordinal else _cupy_on(leaf, ordinal)
        return Borrowed(_ByDlpack(leaf), leaves.stream_of(leaf), leaf.strides)
    if leaves.is_jax(leaf):
        return _jax(leaf, ordinal)
    if hasattr(leaf, "__cuda_array_interface__"):
        return _described(leaf)
    on_card = hasattr(leaf, "__dlpack_device__") and leaf.__dlpack_device__()[0] == _DLPACK_CUDA
    return Borrowed(leaf) if on_card else None


def _tensor(tensor: Any, ordinal: int) -> Borrowed:
    # DLPack would drop a lazy negation without a word.
    # guard: lazy-tensor-is-resolved-for-cupy
    tensor = tensors.resolved(tensor)
    tensor = tensor.to(sys.modules["torch"].device("cuda", ordinal))
    return Borrowed(_ByDlpack(tensor), leaves.stream_of(tensor))


def _cupy_on(array: Any, ordinal: int) -> Any:
    with sys.modules["cupy"].cuda.Device(ordinal):
        return array.copy()


def _jax(array: Any, ordinal: int) -> Borrowed | None:
    if not isinstance(array.dtype, np.dtype):
        return None  # a random key, which has no numbers to download
    places = [(place.platform, place.local_hardware_id) for place in array.devices()]
    if places != [("gpu", ordinal)] or not array.size:
        return Borrowed(np.array(array))
    # `fn` may donate what it returned, and JAX would overwrite it before it has been read.
    # guard: jaxs-result-is-copied-before-it-is-donated
    return Borrowed(jax_copy(sys.modules["jax"])(array))


@functools.lru_cache(maxsize=1)
def jax_copy(jax: Any) -> Any:
    """Compiled, it takes an eighth of the time on the host."""
    return jax.jit(jax.numpy.copy)


def _described(array: Any) -> Borrowed:
    interface = dict(array.__cuda_array_interface__)
    if interface.get("mask") is not None:
        raise TypeError(
            "fn returned a device array with a mask, which would be lost. "
            "Return its values and its mask as two arrays."
        )
    if leaves.is_numba(array):
        # Numba describes a broadcast array as contiguous.
        # guard: broadcast-numba-array-keeps-its-strides
        interface["strides"] = tuple(array.strides)
    named, interface["stream"] = interface.get("stream"), None
    # It is only read, and PyTorch refuses one that says so.
    interface["data"] = interface["data"][0], False
    stream = LEGACY_STREAM if named == _LEGACY_BY_NAME else named
    return Borrowed(_ByInterface(array, interface), stream, interface.get("strides") or ())
