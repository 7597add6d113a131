"""Noticing a buffer that is refilled inside objects which pass through a stream uncopied.

Such an object cannot simply be copied. Nothing tells a wrapper made for one item from a model, an
accumulator or a table of gigabytes that every item will name. Later items do tell: other objects
around the same memory, whose values have changed.

To miss a refill is better than to harm a program that is right. So the search is short, and a
buffer is read only once it has come back in a new object while the earlier item is in flight.
"""

import collections
import ctypes
import functools
import gc
import itertools
import sys
import threading
import types
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np

from gapless._core import nests
from gapless._frameworks import leaves, tensors

_MOST_PARTS = 32  # that are looked at in one item
_MOST_LEVELS = 3  # of objects around a buffer, as a DataFrame, its manager and a block are
_SAMPLED = 256  # values of a buffer that are compared, so that a large constant costs little

_WRAPPERS: tuple[str | None, ...] = ("object", "dataset")
_CONTAINERS = (tuple, list, dict)
# To list what one of these refers to is to list all its entries.
_LARGE = (*_CONTAINERS, set, frozenset, collections.deque, np.ndarray)
# These lead to the whole program.
_CLOSED = (types.ModuleType, types.FrameType, types.GeneratorType, Callable)
_DEVICE_PROTOCOLS = ("__dlpack__", "__cuda_array_interface__")

# By id, what each living Dataset shares with the shallow copies that stand for it in later stages.
_lineages: dict[int, tuple[weakref.ref[Any], object]] = {}


class _Sighting(NamedTuple):
    number: int
    """The index of the item."""
    buffer: Callable[[], Any] = lambda: None
    sample: bytes | None = None


class Watch(threading.local):
    """Over what one stage makes on one thread."""

    def __init__(self, passed: Callable[[], int] | None = None) -> None:
        self._passed = passed  # the index of the first item in flight, or None if none runs ahead
        self._index, self._left = -1, 0
        # An id keeps nothing of the user's alive. One that is used again can only hide a refill.
        self._holders: collections.OrderedDict[Hashable, int] = collections.OrderedDict()
        self._seen: collections.OrderedDict[Hashable, _Sighting] = collections.OrderedDict()

    def see(self, leaf: Any, index: int) -> None:
        """Raise if a leaf of an item holds a buffer of an item in flight, with other values."""
        if self._passed is None or _role(type(leaf)) not in _WRAPPERS:  # type: ignore[arg-type]
            return
        if index != self._index:
            self._begin(index, self._passed())
        for buffer in self._buffers_in(leaf):
            if (place := _place(buffer)) is None:
                continue
            earlier = self._seen.get(place)
            # guard: first-sighting-reads-nothing
            if earlier is None:
                self._seen[place] = _Sighting(index)
            elif earlier.number != index:
                self._seen[place] = _compare(earlier, _sight(buffer, index), leaf)
                self._seen.move_to_end(place)

    def _begin(self, index: int, passed: int) -> None:
        holders, seen = self._holders, self._seen
        # guard: delivered-items-buffer-is-free
        while seen and next(iter(seen.values())).number < passed:
            seen.popitem(last=False)
        # Those of the last item stay, so that what all items share is searched once.
        while holders and next(iter(holders.values())) < min(passed, self._index):
            holders.popitem(last=False)
        self._index, self._left = index, _MOST_PARTS

    def _buffers_in(self, leaf: Any) -> Iterator[Any]:
        """Yield the buffers that are reached through new objects alone, nearest first."""
        waiting = collections.deque([(leaf, 0)])
        while waiting and self._left:
            part, level = waiting.popleft()
            self._left -= 1
            if (role := _role(type(part))) == "buffer":  # type: ignore[arg-type]
                yield part
                continue
            level += role in _WRAPPERS
            name = _lineage(part) if role == "dataset" else id(part)
            if level <= _MOST_LEVELS and self._is_new(name):
                waiting.extend((each, level) for each in _parts_of(part))

    def _is_new(self, holder: Hashable) -> bool:
        known = self._holders.pop(holder, None)
        self._holders[holder] = self._index
        # guard: same-object-may-change
        return known is None


UNWATCHED = Watch()


def standing_for(leaf: Any, copy: Any) -> Any:
    """Return a leaf's copy. That of a Dataset is shallow, and must not pass for a new wrapper."""
    # guard: datasets-copy-is-no-new-wrapper
    if copy is not leaf and _role(type(leaf)) == "dataset":  # type: ignore[arg-type]
        _lineage(copy, _lineage(leaf))
    return copy


def _lineage(dataset: Any, inherited: object = None) -> object:
    if id(dataset) not in _lineages:
        # A callback in Python would swallow a Ctrl-C.
        reference = weakref.ref(dataset, functools.partial(_lineages.pop, id(dataset)))
        _lineages[id(dataset)] = reference, inherited or object()
    return _lineages[id(dataset)][1]


def _sight(buffer: Any, index: int) -> _Sighting:
    # A bytearray has no weak reference. A plain one is no export, so it can still be resized.
    reference = (lambda: buffer) if type(buffer) is bytearray else weakref.ref(buffer)
    return _Sighting(index, reference, _sample(buffer))


def _compare(earlier: _Sighting, now: _Sighting, leaf: Any) -> _Sighting:
    # Once the earlier buffer is gone, its place may be that of a new one.
    if (buffer := earlier.buffer()) is None or earlier.sample is None:
        return now
    sample = now.sample if buffer is now.buffer() else _sample(buffer)
    # guard: refill-inside-object-is-refused
    if sample not in (None, earlier.sample):
        name = type(leaf).__name__
        raise ValueError(
            f"A buffer ({type(buffer).__name__}) inside a {name} has changed while an earlier item "
            f"held it too, so earlier items may have had the wrong values. What is in a {name} is "
            "not copied, and the stream runs ahead. Give each one a copy of the buffer, or pass "
            "the buffer itself, bare or in a tuple, a dict or a dataclass's field. If the items "
            "are meant to share it, give them all the same object around it."
        )
    return now


@functools.lru_cache(maxsize=512)
def _role(kind: type) -> str | None:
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
            parts = list(itertools.islice(holder.values() if kind is dict else holder, _MOST_PARTS))
        except RuntimeError:
            return []  # another thread is changing it
    elif _role(kind) == "dataset":  # type: ignore[arg-type]
        # Past its variables, which are freed as it is copied, so that their ids say nothing.
        parts = gc.get_referents(*_parts_of(getattr(holder, "_variables", {})))
    else:
        parts = gc.get_referents(holder)[:_MOST_PARTS]
    return [part for part in parts if _role(type(part))]  # type: ignore[arg-type]


def _place(buffer: Any) -> Hashable | None:
    """Name a buffer's memory without reading it. Return None if it may not be safe to read."""
    if type(buffer) is bytearray:
        return id(buffer)
    try:
        if tensors.is_tensor(buffer):
            plain = tensors.is_host_tensor(buffer) and buffer.is_contiguous()
            owns = plain and buffer.untyped_storage().resizable()
            return (buffer.data_ptr() or None) if owns else None
        # guard: borrowed-memory-is-not-read
        if (owner := _owner(buffer)) is None:
            return None
        array = _as_array(buffer)
    except (BufferError, RuntimeError, ValueError):
        return None  # such as a memoryview that is released, or a tensor with no storage
    readable = array.nbytes and not array.dtype.hasobject
    return (id(owner), array.__array_interface__["data"][0]) if readable else None


def _owner(buffer: Any) -> Any:
    """Return what allocated the memory, or None: that of a mapping or a driver may be gone."""
    while type(buffer) is np.ndarray and type(buffer.base) in (np.ndarray, memoryview):
        buffer = buffer.base
    if type(buffer) is memoryview:
        return buffer.obj if type(buffer.obj) is bytearray else _owner(buffer.obj)
    if issubclass(type(buffer), ctypes.Array):
        return buffer if buffer._b_needsfree_ else None
    return buffer if type(buffer) is np.ndarray and buffer.flags.owndata else None


def _as_array(buffer: Any) -> Any:
    return buffer if type(buffer) is np.ndarray else np.frombuffer(buffer, np.uint8)


def _sample(buffer: Any) -> bytes | None:
    try:
        return None if _place(buffer) is None else _read(buffer)
    except (RuntimeError, ValueError):
        return None  # such as a dtype that PyTorch cannot copy, or a memoryview just released


def _read(buffer: Any) -> bytes:
    if type(buffer) is bytearray:
        return bytes(buffer[:: _step(len(buffer))])
    if tensors.is_tensor(buffer):
        # Of a copy, since a tensor that NumPy has viewed can never be resized again.
        return tensors.as_array(
            buffer.detach().view(-1)[:: _step(buffer.numel())].clone()
        ).tobytes()
    array = _as_array(buffer)
    # As raw bytes, since a copy of records leaves their padding unset.
    return bytes(array.view(f"V{array.itemsize}").flat[:: _step(array.size)].tobytes())


def _step(size: int) -> int:
    # An odd step does not keep to a few columns.
    return size // _SAMPLED | 1
