"""Whether a buffer's memory is still allocated, told without a reference that would keep it so."""

import functools
import itertools
import mmap
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from gapless._frameworks import tensors
from gapless._frameworks.buffers import MOST_PARTS, as_array, has_allocated, owner_of

_PROBES, _OBJECT_PROBES = 4, 256  # that are allocated to see whether a buffer has been freed


def weakly(value: Any) -> Callable[[], Any] | None:
    return weakref.ref(value) if type(value).__weakrefoffset__ else None


def private_lifetimes(holder: Any) -> dict[int, Callable[[], bool]]:
    """By address, the lifetimes of the arrays among its attributes that nothing else refers to."""
    if (reference := weakly(holder)) is None:
        return {}

    def holds(address: int) -> bool:
        return address in _references(reference())

    (alone,) = _references(types.SimpleNamespace(array=np.empty(1))).values()
    return {a: functools.partial(holds, a) for a, n in _references(holder).items() if n == alone}


def _references(holder: Any) -> dict[int, int]:
    """Count, by address, the references to the arrays that are its attributes."""
    try:
        attributes = object.__getattribute__(holder, "__dict__")
    except AttributeError:
        return {}
    return {
        value.__array_interface__["data"][0]: sys.getrefcount(value)
        for value in list(itertools.islice(attributes.values(), MOST_PARTS))
        if type(value) is np.ndarray and value.flags.owndata
    }


def lifetime_of(buffer: Any) -> Callable[[], bool]:
    """Return what tells whether a buffer's memory may still be allocated, without holding it."""
    try:
        return _lifetime_of(buffer)
    except (RuntimeError, ValueError):
        return lambda: False  # such as a memoryview just released


def _lifetime_of(buffer: Any) -> Callable[[], bool]:
    owner = owner_of(buffer)
    if tensors.is_tensor(owner):
        owner = owner.untyped_storage()
        # A tensor's `numpy()` pins its storage, which then looks as borrowed as `from_numpy`'s.
        owns = owner.resizable() or owner.is_shared() or not tensors.is_tensor(buffer)
    else:
        owns = has_allocated(owner) or isinstance(owner, mmap.mmap)
    # guard: freed-buffer-is-forgotten
    if owns and (reference := weakly(owner)):
        return lambda: reference() is not None
    # Arrow's arrays and capsules hold memory of its own allocator's.
    if "arrow" in repr(owner if type(owner).__name__ == "PyCapsule" else type(owner)):
        return lambda: False
    if tensors.is_tensor(buffer):
        return functools.partial(_may_be_allocated, buffer.data_ptr(), buffer.nbytes)
    array, name = as_array(buffer), id(owner)
    place = array.__array_interface__["data"][0], array.nbytes
    if type(owner) is bytearray:
        return lambda: _may_be_a_bytearray(name) and _may_be_allocated(*place)
    return functools.partial(_may_be_allocated, *place)


def _may_be_a_bytearray(name: int) -> bool:
    """It takes no weak reference, but once it is freed a new one can get its id."""
    # guard: id-that-python-offers-is-forgotten
    return name not in map(id, [bytearray() for _ in range(_OBJECT_PROBES)])


def _may_be_allocated(start: int, nbytes: int) -> bool:
    """Ask for as much, untouched. Memory that `malloc` hands out was no driver's, but free."""
    try:
        blocks = [np.empty(nbytes, np.uint8) for _ in range(_PROBES)]
    except MemoryError:
        return True
    # guard: memory-that-malloc-offers-is-forgotten
    return not any(0 <= start - each.__array_interface__["data"][0] < nbytes for each in blocks)
