"""Does a function carry state? A snapshot of all that it can reach, to compare with a later one."""

import collections
import enum
import itertools
from collections.abc import Container
from typing import Any

import numpy as np

from gapless._core.dtypes import Array
from gapless._frameworks import holders, leaves, tensors
from gapless._frameworks.holders import ABSENT
from gapless._frameworks.notes import VALUES
from gapless._frameworks.survey import MOST_BYTES, Survey

Place = int | tuple[int, Any]
"""A holder, by its id, or one entry of it."""


class Change(enum.IntEnum):
    NONE = 0
    GROWN = 1
    """There are further entries, or values in the place of None, as when a cache fills."""
    DRAWN = 2
    """Generators of random numbers have moved on, and nothing else has."""
    CHANGED = 3


class Snapshot(Survey):
    """A survey that can be compared with a later one, and put back."""

    def again(self) -> "Snapshot":
        return Snapshot(
            *self._roots, shared=self._shared, most_bytes=self._most_bytes, muted=self._muted,
            theirs=self._theirs, room=self._room, fixed=self._fixed,
        )  # fmt: skip

    def is_unchanged(self) -> bool:
        """Tell whether it is certain that nothing has changed since."""
        later = self.again()
        return not (self.unknown or later.unknown) and self.change_to(later) is Change.NONE

    def change_to(self, later: "Snapshot") -> Change:
        moved = {key for key in self._contents if self._has_moved(key, later)}
        changes = {self._change_in(key, later) for key in self._entries} - {Change.NONE}
        looked_up = (item for item in self._looked_up.items() if item[0] in later._looked_up)
        replaced = [old for place, old in looked_up if not is_same(old, later._looked_up[place])]
        # guard: entry-that-is-looked-up-counts
        changes |= {Change.GROWN if old is None else Change.CHANGED for old in replaced}
        if moved:
            return Change.DRAWN if not changes and moved <= self._generators else Change.CHANGED
        return max(changes, default=Change.NONE)

    def unused_generators(self) -> set[int]:
        """Return the libraries' global generators, unless its code may draw from them."""
        return set() if self._draws else set(self._libraries)

    def rebound(self, constructors: bool = True) -> set[tuple[int, Any]]:
        """Return the attributes, globals and cells to which its code assigns, by their names."""
        assigned = self._assigned | self._initialised if constructors else self._assigned
        keys = self._in_use & self._entries.keys() if assigned else ()
        places = ((k, name) for k in keys if not self._is_container(k) for name in self._names(k))
        return {(key, name) for key, name in places if name in assigned or key in assigned}

    def fillable(self) -> set[int]:
        """Return the holders that its code names and that change with no such assignment."""
        return {
            key
            for key in self._in_use
            if key in self._contents or self._is_container(key) or self._is_open(key)
        }

    def uses(self, places: set[tuple[int, Any]]) -> set[tuple[int, Any]]:
        """Return those of another's `rebound` that its own code names."""
        attributes = {*self.attributes, "cell_contents"}
        return places & self._looked_up.keys() | {
            (key, name)
            for key, name in places
            if key in self._in_use and name in self._names(key)
            if key in self._named or name in attributes or self._indirect
        }

    def shared_with(self, other: "Snapshot") -> set[int]:
        """Return the holders that the other reaches too, if only through a view."""
        passed = (key for key, _ in other._looked_up)
        keys = {*self._entries, *self._contents} & {*other._seen, *other._entries, *passed}
        # guard: generators-that-no-rival-reaches-are-put-back
        keys -= set() if other._shared else other._libraries.keys()
        pairs = itertools.product(self._arrays, other._arrays)
        return keys | {id(ours) for ours, theirs in pairs if _may_overlap(ours, theirs)}

    def restore(self, later: "Snapshot", only: Container[Place] | None = None) -> None:
        """Undo what has changed between the two, everywhere or `only` in these places."""

        def wanted(place: Place) -> bool:
            return only is None or place in only

        for key, (contents, saved) in self._contents.items():
            if wanted(key) and (key not in later._contents or self._has_moved(key, later)):
                contents.write(saved)
        for key, (holder, entries) in self._entries.items():
            if holder is None or (key in later._entries and not self._change_in(key, later)):
                continue
            if not isinstance(holder, list | set | collections.deque):
                now = later._names(key)
                for name in entries.keys() | now.keys():
                    value = entries.get(name, ABSENT)
                    if value is not now.get(name, ABSENT) and (wanted(key) or wanted((key, name))):
                        holders.put(holder, name, value)
            elif wanted(key):
                holders.refill(holder, list(entries.values()))

    def _names(self, key: int) -> dict[Any, Any]:
        return self._entries.get(key, (None, {}))[1]

    def _is_container(self, key: int) -> bool:
        return isinstance(self._seen.get(key), dict | list | set | collections.deque)

    def _is_open(self, key: int) -> bool:
        """Tell whether code that it does not see may assign to any attribute of this holder."""
        return self._indirect and key not in self._named

    def _has_moved(self, key: int, later: "Snapshot") -> bool:
        return key in later._contents and later._contents[key][1] != self._contents[key][1]

    def _change_in(self, key: int, later: "Snapshot") -> Change:
        if key not in later._entries:
            return Change.NONE  # whatever held it has changed
        old, new = self._entries[key][1], later._entries[key][1]
        replaced = [
            value for name, value in old.items() if not is_same(value, new.get(name, ABSENT))
        ]
        if any(value is not None for value in replaced):
            return Change.CHANGED
        return Change.GROWN if replaced or len(new) > len(old) else Change.NONE


def affordable(nbytes: int) -> int:
    """Return how many bytes of a function's state are worth a look, for an input of this size."""
    return min(MOST_BYTES, max(nbytes // 8, 1 << 16))


def _on_host(array: Any) -> Array | None:
    if tensors.is_host_tensor(array):
        return tensors.as_array(array.detach())
    return None if leaves.on_gpu(array) or leaves.is_numba(array) else np.asarray(array)


def _may_overlap(first: Any, second: Any) -> bool:
    a, b = _on_host(first), _on_host(second)
    return a is b if a is None or b is None else np.may_share_memory(a, b)


def is_same(old: Any, new: Any) -> bool:
    """Numbers and text count by value. Anything else that was replaced has changed."""
    if old is new:
        return True
    if type(old) is not type(new):
        return False
    if isinstance(old, tuple):
        return len(old) == len(new) and all(map(is_same, old, new))
    return isinstance(old, VALUES) and bool(old == new)
