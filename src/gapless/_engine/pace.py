"""Whether a source may be read ahead, when its items hold buffers inside objects.

Those pass uncopied, so the source could refill them under an item in flight. It is therefore not
resumed until its first such item is through, as in the plain loop. What changes in that item while
the source then runs is the source's doing, and not that of an `fn` which accumulates. A source that
changes nothing is read ahead from there on, and any other goes on waiting for each item.
"""

import itertools
import math
import operator
import time
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from gapless._core import nests
from gapless._core.markers import SKIP
from gapless._engine.item import Counts
from gapless._engine.settings import Settings
from gapless._frameworks import buffers, leaves, refills, tensors

# Items that are looked at. A shared buffer that has not changed may be a constant, or a blank
# frame, which is likelier where the items have no other array.
_FEW_LOOKS, _MOST_LOOKS = 3, 8
_MOST_PARTS = 128  # of one item
_SAMPLED = 2**17  # values of one item
_LONGEST_PAUSE = 1.0  # seconds, in all, for a source that should be read without one


class _Look:
    """One item's buffers. It holds the objects, as a loop's variable does, and not the buffers.

    A further reference to an array would keep it from being resized.
    """

    def __init__(self, index: int, parts: list[Any], found: dict[int, Any]) -> None:
        self.index, self.parts = index, parts
        self.ids = {address: id(buffer) for address, buffer in found.items()}
        self.exposed = set(found)  # what the item may still read once the source is resumed
        self.loose: dict[int, Any] = {}  # buffers that a stage may take out of their objects
        self.samples: dict[int, bytes | None] = {}  # as they were then

    def sample(self) -> dict[int, bytes | None]:
        """Borrowed memory has None."""
        found, count = _find(self.parts) | self.loose, _SAMPLED // len(self.ids)
        return {address: buffers.sample_of(buffer, count) for address, buffer in found.items()}


class _Step:
    """How an item follows the last one. Its sets are of addresses."""

    def __init__(self, last: _Look, parts: list[Any], found: dict[int, Any]) -> None:
        now, self._in_new_objects = last.sample(), _find(parts, but=last.parts).keys()
        self.shared = found.keys() & last.ids.keys()
        self.has_own = any(map(_is_array, parts)) or bool(self._in_new_objects - self.shared)
        """Whether it has an array of its own, beside which a shared one is seldom the data."""
        self.is_same = not self.has_own and all(map(operator.is_, parts, last.parts))
        self.changed = {a for a, then in last.samples.items() if now.get(a, b"") != then}
        # An object that every item names may be changed by a stage, or be the camera itself. And
        # a buffer that a stage has let go leaves its address to a new one.
        # guard: address-of-a-freed-buffer-is-no-refill
        self.rewrapped = self.changed & self._in_new_objects & now.keys()
        # Only if it is kept does such a buffer differ from a new one that takes its address.
        self.loose = {a: found[a] for a in self.shared - now.keys() if buffers.place_of(found[a])}
        unread = (a for a in self.shared & now.keys() if now[a] is None)
        # guard: borrowed-memory-that-returns-is-waited-for
        self.borrowed_again = {a for a in unread if self._seems_refilled(found[a], a, last)}

    def _seems_refilled(self, buffer: Any, address: int, last: _Look) -> bool:
        """Guess, for memory that cannot be read."""
        if id(buffer) != last.ids[address]:
            return True
        if self.has_own or not buffers.is_writable(buffer):
            return False
        # A tensor in an object that goes with every item is a mean, a mask or a data set.
        # guard: configurations-tensor-is-a-constant
        return self.is_same or address in self._in_new_objects or not buffers.is_torchs(buffer)


class Pace:
    """The reader holds an item, and only then may another thread release it, so it has no lock."""

    def __init__(self, settings: Settings, counts: Counts) -> None:
        self.held: int | None = None
        """The index of the item that the source waits for."""
        self.refills = False
        self._settings, self._counts = settings, counts
        # A batch needs the next item before this one can go on, so only `before` is waited for.
        self._batched = settings.batch is not None
        self._waits = not self._batched or (settings.before is not None and not settings.drops)
        self._deadline = math.inf
        self._looks = 0
        self._last: _Look | None = None

    @property
    def protects(self) -> bool:
        """Whether the last item was out of the source's reach when that was resumed."""
        return self.refills or (self._last is not None and not self._last.exposed)

    def time_to_wait(self) -> float:
        """Return for how long the source must not be resumed, unless the item is released."""
        if self.held is None:
            return 0.0
        if (left := self._deadline - time.monotonic()) <= 0:
            self.held, self._waits = None, False
        return max(0.0, left)

    def resume(self) -> None:
        """Call this just before the source is read."""
        if (last := self._last) is not None and not last.samples:
            last.samples = last.sample()

    def see(self, value: Any, index: int) -> bool:
        """Take the item that was read, and maybe hold it. Return whether to show the next too."""
        parts = nests.leaves(value)
        if self.refills:
            suspect = any(map(buffers.is_wrapper, parts))
        else:
            self._looks += value is not SKIP
            suspect = bool(found := _find(parts))
            # guard: source-that-refills-nothing-is-read-ahead
            if not (self._study(parts, found, index) if found else self._looks < _MOST_LOOKS):
                return False
        # guard: source-waits-for-its-objects
        if suspect and self._waits:
            # guard: dropping-source-pauses-briefly
            brief = self._settings.drops and not self.refills
            limit = min(self._deadline, time.monotonic() + _LONGEST_PAUSE)
            self._deadline, self.held = limit if brief else math.inf, index
        return True

    def prepared(self, value: Any, index: int) -> bool:
        """Take the copy of what `before` made of an item. Return whether that releases it."""
        if index != self.held:
            return False
        parts = nests.leaves(value)
        if self._batched:
            self.release(set(_find(parts)))
        # guard: object-that-before-passes-on-is-waited-for
        elif all(map(_is_copied, parts)):
            self.release(set())
        else:
            return False
        return True

    def release(self, exposed: set[int]) -> None:
        if (last := self._last) is not None and last.index == self.held:
            last.exposed &= exposed
        self.held = None

    def _study(self, parts: list[Any], found: dict[int, Any], index: int) -> bool:
        """Compare the item with the last one. Return False once the source may be read ahead."""
        last, look = self._last, _Look(index, parts, found)
        self._last = look
        if last is None:
            return True
        step = _Step(last, parts, found)
        self._refuse_if_spoilt(last, step, parts, found)
        # To wait for each item is to drop none, so that takes more evidence.
        # guard: camera-in-each-item-keeps-dropping
        changed = step.rewrapped if self._settings.drops and step.has_own else step.changed
        if self._waits and (changed | step.borrowed_again) - last.exposed:
            self.refills = self._settings.facts["refills"] = True
            self._last = None
            return True
        # guard: buffer-taken-out-of-its-object-is-followed
        look.loose = step.loose
        # guard: blank-frames-are-waited-out
        return bool(step.shared) and self._looks <= (_FEW_LOOKS if step.has_own else _MOST_LOOKS)

    def _refuse_if_spoilt(
        self, last: _Look, step: _Step, parts: list[Any], found: dict[int, Any]
    ) -> None:
        # guard: one-object-in-a-batch-is-refused
        certain = step.changed if step.is_same and self._is_alone(last) else step.rewrapped
        # guard: refill-that-cannot-wait-is-refused
        if (spoilt := certain & last.exposed) and self._counts.first_in_flight() <= last.index:
            address = next(iter(spoilt & found.keys() or found))
            raise refills.refusal(found[address], next(p for p in parts if address in _find([p])))

    def _is_alone(self, last: _Look) -> bool:
        """Tell whether no stage can have been at work on the last item while the source ran."""
        settings = self._settings
        idle = settings.wait is None and (self._waits or settings.before is None)
        return idle and last.index + 1 < (settings.batch or 0)


def _find(parts: Sequence[Any], but: Sequence[Any] = ()) -> dict[int, Any]:
    """Return by address the buffers inside objects, `but` for the objects that those parts have."""
    names: set[Hashable] = set()

    def is_new(name: Hashable) -> bool:
        count = len(names)
        names.add(name)
        return len(names) > count

    def search(among: Sequence[Any]) -> list[Any]:
        wrappers = itertools.islice(filter(buffers.is_wrapper, among), _MOST_PARTS // 4)
        return list(itertools.islice(buffers.search(wrappers, is_new), _MOST_PARTS))

    search(but)
    return {a: b for b in search(parts) if b is not None and (a := buffers.address_of(b))}


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, np.ndarray) or tensors.is_tensor(leaf)


def _is_copied(leaf: Any) -> bool:
    return leaf is SKIP or type(leaf) in leaves.INERT or leaves.host_array(leaf) is not None
