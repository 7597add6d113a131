"""Noticing a buffer that is refilled inside objects which pass through a stream uncopied.

Such an object cannot simply be copied. When it is first seen, nothing tells a wrapper made for one
item from a model, an accumulator or a table of gigabytes that every item will name. The next item
does tell: another object around the same memory, whose values have changed.
"""

import collections
import functools
import gc
import itertools
import threading
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from gapless._core.dtypes import Array
from gapless._frameworks import leaves, tensors

_MOST_PARTS = 512  # that are looked at in one object, nearest first
_MOST_ENTRIES = 64  # of one container among them
_SAMPLED = 4096  # values of an array that are compared, so that a large constant costs little

_CONTAINERS = (tuple, list, dict, set, frozenset, collections.deque, np.ndarray)
# These lead to the whole program.
_CLOSED = (types.ModuleType, types.FrameType, types.GeneratorType, Callable)
_DEVICE_PROTOCOLS = ("__dlpack__", "__cuda_array_interface__")


class _Sighting(NamedTuple):
    number: int
    holders: frozenset[int]
    """The ids of the objects on the way to the array. An id keeps nothing of the user's alive."""
    token: object
    array: weakref.ref[Any]
    sample: bytes


class Watch(threading.local):
    """Over what one stage makes on one thread."""

    def __init__(self, in_flight: Callable[[], int] | None = None) -> None:
        self._in_flight = in_flight  # the most items now, or None where nothing runs ahead
        self._count = 0
        self._seen: collections.OrderedDict[int, _Sighting] = collections.OrderedDict()

    def see(self, holder: Any, parts: Iterable[Any] | None = None) -> None:
        """Raise if an object, or these parts of it, hold an earlier one's array with new values."""
        if self._in_flight is None or not _opens(holder):
            return
        # A dataclass is rebuilt and dropped, and the next may take its id. A weak reference to
        # an object is the same one for as long as both live.
        # guard: dataclass-is-not-taken-for-the-last
        token = None if parts is None else weakref.ref(holder)
        holders = _with(frozenset(), token or holder)
        if not (found := list(_arrays_in(_parts_of(holder) if parts is None else parts, holders))):
            return
        self._count, seen = self._count + 1, self._seen
        oldest = self._count - self._in_flight()
        # guard: ring-of-enough-buffers-is-allowed
        while seen and next(iter(seen.values())).number < oldest:
            seen.popitem(last=False)
        for array, holders in found:
            values = _values(array)
            earlier = seen.pop(address := values.__array_interface__["data"][0], None)
            # guard: same-object-may-change
            if earlier is not None and earlier.holders.isdisjoint(holders):
                _require_unchanged(earlier, holder, values)
            seen[address] = _Sighting(
                self._count, holders, token, weakref.ref(array), _sample(values)
            )


UNWATCHED = Watch()


def _require_unchanged(earlier: _Sighting, holder: Any, values: Array) -> None:
    # Once the array is gone, its address may be that of a new one.
    array = earlier.array()
    # guard: refill-inside-object-is-refused
    if array is not None and _sample(_values(array)) != earlier.sample:
        name = type(holder).__name__
        raise ValueError(
            f"An array of shape {values.shape} inside a {name} has changed while an earlier item "
            f"held it too, so that item may have had the wrong values. What is in a {name} is not "
            "copied, and the stream runs ahead. Give each one a copy of the array, or pass the "
            "array itself, bare or in a tuple, a dict or a dataclass's field. If the items are "
            "meant to share it, give them all the same object around it."
        )


def _opens(value: Any) -> bool:
    """Tell whether to look for arrays inside a value."""
    kind: Any = type(value)
    return value.dtype.hasobject if issubclass(kind, np.ndarray) else _may_hold(kind)


def _is_array(value: Any) -> bool:
    if issubclass(type(value), np.ndarray):
        # guard: memmap-inside-object-is-not-read
        return not isinstance(value, np.memmap)
    return tensors.is_host_tensor(value)


@functools.lru_cache(maxsize=512)
def _may_hold(kind: type) -> bool:
    if kind in leaves.INERT or issubclass(kind, _CLOSED):  # type: ignore[arg-type]
        return False
    is_ours = str(kind.__module__).startswith("gapless.")
    return not is_ours and not any(hasattr(kind, name) for name in _DEVICE_PROTOCOLS)


def _arrays_in(
    parts: Iterable[Any], holders: frozenset[int]
) -> Iterator[tuple[Any, frozenset[int]]]:
    """Yield the host arrays and tensors among the parts, to any depth, each with its holders."""
    waiting = collections.deque([(parts, holders)])
    met: set[int] = set()
    while waiting and len(met) < _MOST_PARTS:
        parts, holders = waiting.popleft()
        for part in parts:
            if type(part) in leaves.INERT or id(part) in met:
                continue
            met.add(id(part))
            if _opens(part):
                waiting.append((_parts_of(part), _with(holders, part)))
            elif _is_array(part) and part.nbytes:
                yield part, holders


def _with(holders: frozenset[int], part: Any) -> frozenset[int]:
    # One list of buffers may be put into each new object, so it shows nothing by being the same.
    return holders if issubclass(type(part), _CONTAINERS) else holders | {id(part)}


def _parts_of(value: Any) -> list[Any]:
    """List what an object refers to. None of its code runs, so nothing lazy is loaded."""
    kind: Any = type(value)
    if issubclass(kind, np.ndarray):
        return list(np.asarray(value).flat[:_MOST_ENTRIES])
    if kind in _CONTAINERS:
        try:
            return list(itertools.islice(value.values() if kind is dict else value, _MOST_ENTRIES))
        except RuntimeError:
            return []  # another thread is changing it
    return gc.get_referents(value)[:_MOST_ENTRIES]


def _values(array: Any) -> Array:
    return np.asarray(array) if isinstance(array, np.ndarray) else tensors.as_array(array)


def _sample(values: Array) -> bytes:
    # As raw bytes, since a copy of records leaves their padding unset.
    raw = values.view(f"V{values.itemsize}")
    # An odd step does not keep to a few columns.
    return (raw if raw.size <= _SAMPLED else raw.flat[:: raw.size // _SAMPLED | 1]).tobytes()
