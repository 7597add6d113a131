"""Finding and sampling the buffers inside objects, without running any code of the objects."""

import collections
import ctypes
import functools
import gc
import itertools
import sys
import types
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import numpy as np

from gapless._core import nests
from gapless._frameworks import leaves, tensors

MOST_PARTS = 32  # that are listed of one object
_MOST_LEVELS = 3  # of objects around a buffer, as a DataFrame, its manager and a block are
_SAMPLED = 256  # values of a buffer that are compared, so that a large constant costs little
_WIDEST = 16  # bytes of a value. A record may be a whole image, and then counts as many.

_WRAPPERS: tuple[str | None, ...] = ("object", "dataset")
_CONTAINERS = (tuple, list, dict)
# To list what one of these refers to is to list all its entries.
_LARGE = (*_CONTAINERS, set, frozenset, collections.deque, np.ndarray)
# These lead to the whole program.
_CLOSED = (types.ModuleType, types.FrameType, types.GeneratorType, Callable)
_DEVICE_PROTOCOLS = ("__dlpack__", "__cuda_array_interface__")

# By id, what each living Dataset shares with the shallow copies that stand for it in later stages.
_lineages: dict[int, tuple[weakref.ref[Any], object]] = {}


def is_wrapper(leaf: Any) -> bool:
    return role_of(type(leaf)) in _WRAPPERS  # type: ignore[arg-type]


def search(
    wrappers: Iterable[Any], is_new: Callable[[Hashable], bool], objects: list[Any] | None = None
) -> Iterator[Any]:
    """Go through new objects alone, nearest first. Yield each buffer, and None for other parts.

    The objects that it goes through are added to `objects`.
    """
    waiting = collections.deque((each, 0) for each in wrappers)
    while waiting:
        part, level = waiting.popleft()
        if (role := role_of(type(part))) == "buffer":  # type: ignore[arg-type]
            yield part
            continue
        level += role in _WRAPPERS
        if level <= _MOST_LEVELS and is_new(_lineage(part) if role == "dataset" else id(part)):
            waiting.extend((each, level) for each in _parts_of(part))
            if objects is not None and role in _WRAPPERS:
                objects.append(part)
        yield None


def standing_for(leaf: Any, copy: Any) -> Any:
    """Return a leaf's copy. That of a Dataset is shallow, and must not pass for a new wrapper."""
    # guard: datasets-copy-is-no-new-wrapper
    if copy is not leaf and role_of(type(leaf)) == "dataset":  # type: ignore[arg-type]
        _lineage(copy, _lineage(leaf))
    return copy


def _lineage(dataset: Any, inherited: object = None) -> object:
    if id(dataset) not in _lineages:
        # A callback in Python would swallow a Ctrl-C.
        reference = weakref.ref(dataset, functools.partial(_lineages.pop, id(dataset)))
        _lineages[id(dataset)] = reference, inherited or object()
    return _lineages[id(dataset)][1]


@functools.lru_cache(maxsize=512)
def role_of(kind: type) -> str | None:
    """Return "buffer", "container", "dataset", "object", or None for what is not looked at."""
    # Not their subclasses, whose own code would run.
    tensor = getattr(sys.modules.get("torch"), "Tensor", None)
    if kind in (np.ndarray, bytearray, memoryview, tensor) or issubclass(kind, ctypes.Array):
        return "buffer"
    if kind in _CONTAINERS:
        return "container"
    # guard: large-container-is-not-listed
    if kind in leaves.INERT or issubclass(kind, (*_LARGE, *_CLOSED, np.generic)):  # type: ignore[arg-type]
        return None
    if nests.is_dataset(kind) and kind.__weakrefoffset__:
        return "dataset"
    is_ours = str(kind.__module__).startswith("gapless.")
    return None if is_ours or any(hasattr(kind, name) for name in _DEVICE_PROTOCOLS) else "object"


def _parts_of(holder: Any) -> list[Any]:
    """List some of what an object refers to. None of its code runs, so nothing lazy is loaded."""
    if (kind := type(holder)) in _CONTAINERS:
        try:
            parts = list(itertools.islice(holder.values() if kind is dict else holder, MOST_PARTS))
        except RuntimeError:
            return []  # another thread is changing it
    elif role_of(kind) == "dataset":  # type: ignore[arg-type]
        # Past its variables, which are freed as it is copied, so that their ids say nothing.
        parts = gc.get_referents(*_parts_of(getattr(holder, "_variables", {})))
    else:
        parts = gc.get_referents(holder)[:MOST_PARTS]
    return [part for part in parts if role_of(type(part))]  # type: ignore[arg-type]


def address_of(buffer: Any) -> int | None:
    """Name a buffer's memory, borrowed or not. Return None if it has no values to refill."""
    if type(buffer) is bytearray:
        return id(buffer)
    try:
        if tensors.is_tensor(buffer):
            return (buffer.data_ptr() or None) if tensors.is_host_tensor(buffer) else None
        array = as_array(buffer)
        if not array.nbytes or array.dtype.hasobject or type(owner_of(buffer)) is bytes:
            return None
    except (BufferError, RuntimeError, ValueError):
        return None  # such as a memoryview that is released, or a tensor with no storage
    return int(array.__array_interface__["data"][0])


def is_writable(buffer: Any) -> bool:
    return tensors.is_tensor(buffer) or bool(as_array(buffer).flags.writeable)


def is_torchs(buffer: Any) -> bool:
    return tensors.is_tensor(owner_of(buffer))


def place_of(buffer: Any) -> Hashable | None:
    """Name a buffer's memory without reading it. Return None if it may not be safe to read."""
    if (address := address_of(buffer)) is None:
        return None
    try:
        if tensors.is_tensor(buffer):
            owns = buffer.is_contiguous() and buffer.untyped_storage().resizable()
            return address if owns else None
        owner = owner_of(buffer)
        # guard: borrowed-memory-is-not-read
        if not has_allocated(owner):
            return None
        # guard: view-that-a-resize-left-behind-is-not-read
        return (id(owner), address) if buffer is owner or _lies_in(buffer, owner) else None
    except (RuntimeError, ValueError):
        return None  # such as a memoryview just released


def owner_of(buffer: Any) -> Any:
    while True:
        if type(buffer) is memoryview:
            buffer = buffer.obj
        elif type(buffer) is np.ndarray and buffer.base is not None:
            buffer = buffer.base
        else:
            return buffer


def has_allocated(owner: Any) -> bool:
    """The memory of anything else, such as a mapping or a driver, may be gone."""
    if issubclass(type(owner), ctypes.Array):
        return bool(owner._b_needsfree_)
    return type(owner) is bytearray or (type(owner) is np.ndarray and owner.flags.owndata)


def _lies_in(view: Any, owner: Any) -> bool:
    """`resize(refcheck=False)` frees memory that views still point to."""
    view, owner = as_array(view), as_array(owner)
    start = view.__array_interface__["data"][0] - owner.__array_interface__["data"][0]
    spans = [(length - 1) * stride for length, stride in zip(view.shape, view.strides, strict=True)]
    low, high = sum(min(0, span) for span in spans), sum(max(0, span) for span in spans)
    return bool(start + low >= 0 and start + high + view.itemsize <= owner.nbytes)


def as_array(buffer: Any) -> Any:
    return buffer if type(buffer) is np.ndarray else np.frombuffer(buffer, np.uint8)


def sample_of(buffer: Any, count: int = _SAMPLED) -> bytes | None:
    try:
        return None if place_of(buffer) is None else _read(buffer, count)
    except (RuntimeError, ValueError):
        return None  # such as a dtype that PyTorch cannot copy, or a memoryview just released


def _read(buffer: Any, count: int) -> bytes:
    if type(buffer) is bytearray:
        return bytes(buffer[:: _step(len(buffer), count)])
    if tensors.is_tensor(buffer):
        # Of a copy, since a tensor that NumPy has viewed can never be resized again.
        return tensors.as_array(
            buffer.detach().view(-1)[:: _step(buffer.numel(), count)].clone()
        ).tobytes()
    array = as_array(buffer)
    count = min(count, count * _WIDEST // array.itemsize + 1)
    # As raw bytes, since a copy of records leaves their padding unset.
    return bytes(array.view(f"V{array.itemsize}").flat[:: _step(array.size, count)].tobytes())


def _step(size: int, count: int) -> int:
    # An odd step does not keep to a few columns.
    return size // count | 1
