"""The buffers inside one item's objects, and how they follow those of an earlier item."""

import itertools
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from gapless._frameworks import buffers, lifetimes, refills, tensors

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
        """The addresses of its buffers and its objects."""

    def sample(self) -> dict[int, bytes | None]:
        """Borrowed memory has None."""
        return _sample(find(self.parts) | self.loose, len(self.ids))

    def resume(self) -> None:
        self.samples = self.samples or self.sample()

    def narrow(self, exposed: set[int]) -> None:
        self.exposed, self.samples = self.exposed & exposed, {}


class Memo:
    """What is remembered of a look, to know its buffers and objects again. It holds neither."""

    def __init__(self, look: Look, ignored: set[int], ring: float, ends: int) -> None:
        self.index, self.number, self.exposed = look.index, look.number, look.exposed
        self.ring = ring  # after how many items its buffers are expected back
        self.ends = ends  # how many items the study has seen when it gives that up
        self.ignored = look.names & ignored
        # A stage may yet resize these, which NumPy refuses once they have a weak reference.
        # guard: array-in-flight-can-be-resized
        private = _private(look.parts) if look.exposed else {}
        objects: list[Any] = []
        inside = {id(each): find([each], objects=objects) for each in _wrappers(look.parts)}
        found = {a: b for own in (*inside.values(), look.loose) for a, b in own.items()}
        found = {a: found[a] for a in (found.keys() & look.ids.keys()) - ignored}
        self._ids, self._is_stale = look.ids, False
        self._samples = look.samples or _sample(found, len(look.ids))
        self._memory = {a: private.get(a) or lifetimes.lifetime_of(b) for a, b in found.items()}
        self._views = {a: lifetimes.weakly(b) for a, b in found.items() if a not in private}
        self._inside = {
            name: addresses
            for name, own in inside.items()
            if name not in ignored and (addresses := own.keys() & found.keys())
        }
        self._objects = {id(each): weak for each in objects if (weak := lifetimes.weakly(each))}
        self._unseen = self._inside.keys() - self._objects.keys()  # they take no weak reference

    @property
    def names(self) -> set[int]:
        """The addresses of its buffers and its objects, but for those that are gone or ignored."""
        living = (n for n in self._inside if n in self._unseen or self._objects[n]() is not None)
        return {*self._memory, *living}

    def ignore(self, names: set[int]) -> None:
        """Leave out what other items have too, since a stage may change it through those."""
        self.ignored = self.ignored | (self.names & names)
        self._memory = {a: lives for a, lives in self._memory.items() if a not in names}
        self._views = {a: view for a, view in self._views.items() if a not in names}
        self._inside = {n: own for n, own in self._inside.items() if n not in names}

    def narrow(self, exposed: set[int]) -> None:
        self.exposed, self._is_stale = self.exposed & exposed, True

    def resume(self) -> None:
        self._forget_freed()
        # Such an object shows its end only by that of its buffers.
        names = self.names
        # guard: id-of-a-freed-object-is-no-ring
        self.ignore({n for n, own in self._inside.items() if n in self._unseen and own - names})
        if self._is_stale:
            self._is_stale = False
            views = {a: b for a, view in self._views.items() if view and (b := view()) is not None}
            views |= find([weak() for weak in self._objects.values()])
            self._samples = self._samples | _sample(views, len(self._ids))

    def recall(self, look: Look, found: dict[int, Any], loses: bool) -> Look | None:
        """Return as much of the earlier look as is back in this one, if anything is."""
        if self._memory.keys() & look.names:
            self._forget_freed()
        if not (back := self.names & look.names):
            return None
        parts = [each for weak in self._objects.values() if (each := weak()) is not None]
        parts += [part for part in look.parts if id(part) in back & self._unseen]
        earlier = Look(self.index, self.number, parts, {})
        addresses = (back & found.keys()).union(*(self._inside.get(n, ()) for n in back))
        addresses -= self.ignored
        earlier.loose = {address: found[address] for address in back & found.keys()}
        earlier.samples = {a: then for a, then in self._samples.items() if a in addresses}
        # A view that is gone leaves its id to the next.
        gone = {a for a, view in self._views.items() if view and view() is None}
        earlier.ids = {a: 0 if a in gone else name for a, name in self._ids.items()}
        holders = (self.names & self._inside.keys()) - (self._unseen if loses else set())
        # guard: slot-that-was-given-back-is-not-refused
        earlier.exposed = self.exposed if holders or not self._inside else set()
        return earlier

    def _forget_freed(self) -> None:
        self._memory = {address: lives for address, lives in self._memory.items() if lives()}


class Step:
    """How an item follows an earlier one. Its sets are of addresses."""

    def __init__(self, last: Look, look: Look, found: dict[int, Any], ignored: set[int]) -> None:
        self.ring, parts = look.number - last.number, look.parts
        self._exposed, self._parts, self._found = last.exposed, parts, found
        now, self._in_new_objects = last.sample(), find(parts, but=last.parts).keys()
        self.shared = (found.keys() & last.ids.keys()) - ignored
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


def find(
    parts: Sequence[Any], but: Sequence[Any] = (), objects: list[Any] | None = None
) -> dict[int, Any]:
    """Return by address the buffers inside objects, `but` for the objects that those parts have."""
    names: set[Hashable] = set()

    def is_new(name: Hashable) -> bool:
        count = len(names)
        names.add(name)
        return len(names) > count

    def search(among: Sequence[Any]) -> list[Any]:
        return list(
            itertools.islice(buffers.search(_wrappers(among), is_new, objects), _MOST_PARTS)
        )

    search(but)
    return {a: b for b in search(parts) if b is not None and (a := buffers.address_of(b))}


def _private(parts: Sequence[Any]) -> dict[int, Callable[[], bool]]:
    each = map(lifetimes.private_lifetimes, _wrappers(parts))
    return {address: lives for found in each for address, lives in found.items()}


def _sample(found: dict[int, Any], among: int) -> dict[int, bytes | None]:
    return {address: buffers.sample_of(b, _SAMPLED // among) for address, b in found.items()}


def _wrappers(parts: Sequence[Any]) -> Iterator[Any]:
    return itertools.islice(filter(buffers.is_wrapper, parts), _MOST_PARTS // 4)


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, np.ndarray) or tensors.is_tensor(leaf)


def _may_be_a_drivers(buffer: Any) -> bool:
    is_borrowed = buffers.place_of(buffer) is None
    return is_borrowed and buffers.is_writable(buffer) and not buffers.is_torchs(buffer)
