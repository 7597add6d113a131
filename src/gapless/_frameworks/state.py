"""Does a function carry state? A snapshot of all that it can reach, to compare with a later one."""

import collections
import enum
from collections.abc import Container
from typing import Any

import numpy as np

from gapless._core.dtypes import Array
from gapless._frameworks import holders, leaves, tensors
from gapless._frameworks.holders import ABSENT
from gapless._frameworks.survey import MOST_BYTES, VALUES, Survey

_CONTAINERS = (dict, list, set, collections.deque)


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
            *self._roots, shared=self._shared, most_bytes=self._most_bytes, muted=self._muted
        )

    def is_unchanged(self) -> bool:
        """Tell whether it is certain that nothing has changed since."""
        later = self.again()
        return not (self.unknown or later.unknown) and self.change_to(later) is Change.NONE

    def change_to(self, later: "Snapshot") -> Change:
        moved = {key for key in self._contents if self._has_moved(key, later)}
        changes = {self._change_in(key, later) for key in self._entries} - {Change.NONE}
        if moved:
            return Change.DRAWN if not changes and moved <= self._generators else Change.CHANGED
        return max(changes, default=Change.NONE)

    def writable(self) -> set[int]:
        """Return the ids of the holders that its own code may change, to judge by that code."""
        keys = self._generators - (set() if self._draws else self._libraries.keys())
        # A kernel may write to any array that it is given.
        arrays = self._contents.keys() - self._generators
        keys |= {key for key in arrays if self._edits or _on_host(self._seen[key]) is None}
        rebinds = self._assigns or (self._edits and self._indirect)
        for key, (holder, _) in self._entries.items():
            is_container = key in self._seen and isinstance(holder, _CONTAINERS)
            if self._edits if is_container else rebinds:
                keys.add(key)
        return keys

    def within(self, other: "Snapshot") -> set[int]:
        """Return the ids of its holders that the other reaches too, if only through a view."""
        keys = (self._entries.keys() | self._contents.keys()) & {*other._seen, *other._entries}
        # Of a module, each has noted only the names that it uses.
        for key in keys & self._named.keys() & other._named.keys():
            if self._entries[key][1].keys().isdisjoint(other._entries[key][1]):
                keys.remove(key)
        arrays, theirs = self._contents.keys() - self._generators, other._arrays
        return keys | {k for k in arrays if any(_may_overlap(self._seen[k], a) for a in theirs)}

    def restore(self, later: "Snapshot", only: Container[int] | None = None) -> None:
        """Undo what has changed between the two, in all holders or `only` in those of these ids."""
        for key, (contents, saved) in self._contents.items():
            moved = key not in later._contents or self._has_moved(key, later)
            if moved and (only is None or key in only):
                contents.write(saved)
        for key, (holder, entries) in self._entries.items():
            changed = key not in later._entries or self._change_in(key, later)
            if not changed or (only is not None and key not in only):
                continue
            if isinstance(holder, list | set | collections.deque):
                holders.refill(holder, list(entries.values()))
            elif holder is not None:
                now = later._entries.get(key, (None, {}))[1]
                for name in entries.keys() | now.keys():
                    if (value := entries.get(name, ABSENT)) is not now.get(name, ABSENT):
                        holders.put(holder, name, value)

    def _has_moved(self, key: int, later: "Snapshot") -> bool:
        return key in later._contents and later._contents[key][1] != self._contents[key][1]

    def _change_in(self, key: int, later: "Snapshot") -> Change:
        if key not in later._entries:
            return Change.NONE  # whatever held it has changed
        old, new = self._entries[key][1], later._entries[key][1]
        replaced = [value for name, value in old.items() if not _same(value, new.get(name, ABSENT))]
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


def _same(old: Any, new: Any) -> bool:
    """Numbers and text count by value. Anything else that was replaced has changed."""
    if old is new:
        return True
    if type(old) is not type(new):
        return False
    if isinstance(old, tuple):
        return len(old) == len(new) and all(map(_same, old, new))
    return isinstance(old, VALUES) and bool(old == new)
