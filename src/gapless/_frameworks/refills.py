"""Noticing a buffer that is refilled inside objects which pass through a stream uncopied.

Such an object cannot simply be copied. Nothing tells a wrapper made for one item from a model, an
accumulator or a table of gigabytes that every item will name. Later items do tell: other objects
around the same memory, whose values have changed.

To miss a refill is better than to harm a program that is right. So the search is short, and a
buffer is read only once it has come back in a new object while the earlier item is in flight.
"""

import collections
import itertools
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from gapless._frameworks.buffers import is_wrapper, place_of, sample_of, search

_MOST_PARTS = 32  # that are looked at in one item


class RefillError(ValueError):
    """Unlike other errors, it is about the items before the one on which it is raised."""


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
        if self._passed is None or not is_wrapper(leaf):
            return
        if index != self._index:
            self._begin(index, self._passed())
        for buffer in itertools.islice(search([leaf], self._is_new), self._left):
            self._left -= 1
            if buffer is None or (place := place_of(buffer)) is None:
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

    def _is_new(self, holder: Hashable) -> bool:
        known = self._holders.pop(holder, None)
        self._holders[holder] = self._index
        # guard: same-object-may-change
        return known is None


UNWATCHED = Watch()


def _sight(buffer: Any, index: int) -> _Sighting:
    # A bytearray has no weak reference. A plain one is no export, so it can still be resized.
    reference = (lambda: buffer) if type(buffer) is bytearray else weakref.ref(buffer)
    return _Sighting(index, reference, sample_of(buffer))


def _compare(earlier: _Sighting, now: _Sighting, leaf: Any) -> _Sighting:
    # Once the earlier buffer is gone, its place may be that of a new one.
    if (buffer := earlier.buffer()) is None or earlier.sample is None:
        return now
    sample = now.sample if buffer is now.buffer() else sample_of(buffer)
    # guard: refill-inside-object-is-refused
    if sample not in (None, earlier.sample):
        raise refusal(buffer, leaf)
    return now


def refusal(buffer: Any, wrapper: Any) -> RefillError:
    name = type(wrapper).__name__
    doubt = "" if place_of(buffer) else " It is borrowed memory, so that is a guess."
    return RefillError(
        f"A buffer ({type(buffer).__name__}) inside a {name} has changed while an earlier item "
        f"held it too, so earlier items may have had the wrong values.{doubt} What is in a "
        f"{name} is not copied, and the stream runs ahead. Give each one a copy of the buffer, or "
        "pass the buffer itself, bare or in a tuple, a dict or a dataclass's field. If the items "
        "are meant to share it, give them all the same object around it."
    )
