"""Learning from a source's first items whether it refills the buffers inside their objects.

What changes in an item between `resume` and `see` is the source's doing, if no stage had the item
meanwhile. Each of the first items is compared with the one before, which shows a ring of one
buffer. The very first is kept for longer: in a larger ring, its buffer comes back before any other.
"""

import copy
import itertools
import math
import operator
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from gapless._frameworks import buffers, refills, tensors

# Items that are looked at. A shared buffer that has not changed may be a constant, or a blank
# frame, which is likelier where the items have no other array.
_FEW_LOOKS, _MOST_LOOKS = 3, 8
_LONGEST_RING = 256  # that is looked for, unless more items can be in flight
_MOST_PARTS = 128  # of one item
_SAMPLED = 2**17  # values of one item


class Look:
    """One item's buffers. It holds the objects, as a loop's variable does, and not the buffers.

    A further reference to an array would keep it from being resized.
    """

    def __init__(self, index: int, number: int, parts: list[Any], found: dict[int, Any]) -> None:
        self.index, self.parts = index, parts
        self.number = number  # among the items that have buffers
        self.ids = {address: id(buffer) for address, buffer in found.items()}
        self.exposed = set(found)
        """The addresses that the item may still read once the source is resumed."""
        self.loose: dict[int, Any] = {}  # buffers that a stage may take out of their objects
        self.samples: dict[int, bytes | None] = {}  # as they were then
        self.names = {*found, *map(id, _wrappers(parts))}
        """The addresses of its buffers and its objects, but for those that are `ignored`."""
        self.ignored: set[int] = set()
        self.ring: float = 1  # after how many items its buffers are expected back
        self.ends = 0

    def sample(self) -> dict[int, bytes | None]:
        """Borrowed memory has None."""
        found, count = find(self.parts) | self.loose, _SAMPLED // len(self.ids)
        return {a: buffers.sample_of(found[a], count) for a in found.keys() - self.ignored}

    def kept(self, ignored: set[int], ring: float, ends: int) -> "Look":
        """Return a look to keep while other items pass, until the study has seen `ends` in all."""
        kept = copy.copy(self)
        kept.ring, kept.ends = ring, ends
        kept.parts = [None if _is_array(part) else part for part in self.parts]
        wrappers = [part for part in _wrappers(self.parts) if find([part])]
        # guard: pool-gets-its-object-back
        if any(map(_has_finalizer, wrappers)):
            kept.parts, kept.loose, wrappers = [], find(self.parts) | self.loose, []
        kept.names = {*self.ids, *map(id, wrappers)}
        kept.ignore(ignored)
        return kept

    def ignore(self, names: set[int]) -> None:
        """Leave out what other items have too, since a stage may change it through those."""
        self.ignored = self.ignored | (self.names & names)
        self.names = self.names - names
        self.samples = {a: sample for a, sample in self.samples.items() if a not in self.ignored}


class _Step:
    """How an item follows an earlier one. Its sets are of addresses."""

    def __init__(self, last: Look, look: Look, found: dict[int, Any]) -> None:
        self.ring, parts = look.number - last.number, look.parts
        self._exposed, self._parts, self._found = last.exposed, parts, found
        now, self._in_new_objects = last.sample(), find(parts, but=last.parts).keys()
        self.shared = (found.keys() & last.ids.keys()) - last.ignored
        fresh = self._in_new_objects - last.ids.keys()
        self.has_own = any(map(_is_array, parts)) or bool(fresh)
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

    def _seems_refilled(self, buffer: Any, address: int, last: Look) -> bool:
        """Guess, for memory that cannot be read."""
        if id(buffer) != last.ids[address]:
            return True
        if self.has_own or not buffers.is_writable(buffer):
            return False
        # A tensor in an object that goes with every item is a mean, a mask or a data set.
        # guard: configurations-tensor-is-a-constant
        return self.is_same or address in self._in_new_objects or not buffers.is_torchs(buffer)

    def refuse_if_spoilt(self, alone: bool) -> None:
        # guard: refill-that-cannot-wait-is-refused
        if spoilt := self._certain(alone) & self._exposed:
            address = next(iter(spoilt & self._found.keys() or self._found))
            wrapper = next(part for part in self._parts if address in find([part]))
            raise refills.refusal(self._found[address], wrapper)

    def _certain(self, alone: bool) -> set[int]:
        if self.has_own:
            return self.rewrapped
        # guard: one-object-in-a-batch-is-refused
        changed = self.changed if alone else self.rewrapped
        again = (a for a in self.borrowed_again if self.ring > 1 or a in self._in_new_objects)
        # guard: drivers-memory-that-cannot-wait-is-refused
        return changed | {a for a in again if _may_be_a_drivers(self._found[a])}


class Study:
    def __init__(self, most_in_flight: int, drops: bool = False) -> None:
        self._drops, self._longest = drops, max(_LONGEST_RING, 2 * most_in_flight)
        self._seen = self._numbered = self._rounds = 0
        self._last: Look | None = None
        self._kept: list[Look] = []
        self._found: int | None = None  # the ring

    @property
    def refills(self) -> bool:
        return self._found is not None

    @property
    def ring(self) -> float:
        """How many buffers the source takes in turn. Until it `refills`, the fewest it may."""
        return self._found or min((look.ring for look in self.looks), default=math.inf)

    @property
    def looks(self) -> list[Look]:
        """The items that the next will be compared with."""
        return self._kept if self._last is None else [self._last, *self._kept]

    @property
    def ended(self) -> bool:
        """Whether the source passes for one that refills nothing."""
        begun = self._numbered > 0 or self._seen >= _MOST_LOOKS
        return begun and not self.refills and not self.looks

    def narrow(self, index: int, exposed: set[int]) -> None:
        """Note that an item can now read no other addresses than these."""
        for look in self.looks:
            if look.index == index and not look.exposed <= exposed:
                look.exposed, look.samples = look.exposed & exposed, {}

    def resume(self) -> None:
        """Call this just before the source goes on."""
        for look in self.looks:
            look.samples = look.samples or look.sample()

    def see(
        self, parts: list[Any], index: int, first_in_flight: int, is_alone: Callable[[], bool]
    ) -> bool:
        """Take an item's leaves, and tell whether they hold buffers. Raise if it spoilt another.

        `is_alone` tells whether no stage can have been at work since `resume`.
        """
        if self.refills:
            return any(map(buffers.is_wrapper, parts))
        self._seen += 1
        if found := find(parts):
            self._numbered += 1
            look, last = Look(index, self._numbered, parts, found), self._last
            # guard: first-buffer-that-returns-shows-a-ring
            back = [kept for kept in self._kept if kept.names & look.names]
            for earlier in [last, *back] if last else back:
                step = _Step(earlier, look, found)
                if first_in_flight <= earlier.index:
                    step.refuse_if_spoilt(is_alone())
                self._learn(earlier, look, step)
            if look.number == 1:
                self._last = look
        if self.refills or self._seen > self._longest:
            self._last = None
        self._kept = [k for k in self._kept if k.names and self._seen < k.ends and not self.refills]
        return bool(found)

    def _learn(self, earlier: Look, look: Look, step: _Step) -> None:
        # To wait for each item is to drop none, so that takes more evidence.
        # guard: camera-in-each-item-keeps-dropping
        changed = step.rewrapped if self._drops and step.has_own else step.changed
        if (changed | step.borrowed_again) - earlier.exposed:
            self._found = min(step.ring, self._found or step.ring)
        # guard: buffer-taken-out-of-its-object-is-followed
        look.loose |= step.loose
        if earlier is self._last:
            self._go_on(earlier, look, step)
        else:
            self._go_round(earlier, look, step.ring)

    def _go_on(self, last: Look, look: Look, step: _Step) -> None:
        if last.number == 1:
            self._kept.append(last.kept(last.names & look.names, math.inf, self._longest))
        # guard: blank-frames-are-waited-out
        most = _MOST_LOOKS if step.shared and not step.has_own else _FEW_LOOKS
        # A stage may compare a frame with the one before, which is what a second buffer is for.
        # guard: double-buffer-is-found-in-step
        # guard: source-that-refills-nothing-is-read-ahead
        self._last = look if self._seen <= most else None

    def _go_round(self, kept: Look, look: Look, ring: int) -> None:
        """Something of a kept item is back, perhaps blank. See what the next round does to it."""
        self._rounds += 1
        # guard: blank-rounds-are-waited-out
        if self._rounds <= _MOST_LOOKS:
            self._kept.append(look.kept(kept.ignored, ring, self._seen + 2 * ring + _MOST_LOOKS))
        # guard: constant-that-returns-hides-no-ring
        kept.ignore(look.names)


def find(parts: Sequence[Any], but: Sequence[Any] = ()) -> dict[int, Any]:
    """Return by address the buffers inside objects, `but` for the objects that those parts have."""
    names: set[Hashable] = set()

    def is_new(name: Hashable) -> bool:
        count = len(names)
        names.add(name)
        return len(names) > count

    def search(among: Sequence[Any]) -> list[Any]:
        return list(itertools.islice(buffers.search(_wrappers(among), is_new), _MOST_PARTS))

    search(but)
    return {a: b for b in search(parts) if b is not None and (a := buffers.address_of(b))}


def _wrappers(parts: Sequence[Any]) -> Iterator[Any]:
    return itertools.islice(filter(buffers.is_wrapper, parts), _MOST_PARTS // 4)


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, np.ndarray) or tensors.is_tensor(leaf)


def _has_finalizer(wrapper: Any) -> bool:
    """Its end may be what returns its buffer to a pool, for which the source waits."""
    return hasattr(type(wrapper), "__del__") or weakref.getweakrefcount(wrapper) > 0


def _may_be_a_drivers(buffer: Any) -> bool:
    is_borrowed = buffers.place_of(buffer) is None
    return is_borrowed and buffers.is_writable(buffer) and not buffers.is_torchs(buffer)
