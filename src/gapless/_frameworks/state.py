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
            theirs=self._theirs,
        )  # fmt: skip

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

    def named(self) -> set[int]:
        """Return the ids of the holders to which the names in its code lead."""
        return self._in_use

    def rebound(self) -> set[int]:
        """Return the ids of the holders that have an entry to which its code assigns."""
        keys = self._in_use & self._entries.keys() if self._assigned else ()
        names = {name for name in self._assigned if isinstance(name, str)}
        return {k for k in keys if k in self._assigned or not names.isdisjoint(self._entries[k][1])}

    def apart_from(self, other: "Snapshot") -> set[int]:
        """Return the ids of the holders that the other does not reach, even through a view."""
        keys = {*self._entries, *self._contents} - {*other._seen, *other._entries}
        # Of a module, each has noted only the names that it uses.
        for key in self._named.keys() & other._named.keys():
            if self._entries[key][1].keys().isdisjoint(other._entries[key][1]):
                keys.add(key)
        return keys - {
            id(array) for array in self._arrays for one in other._arrays if _may_overlap(array, one)
        }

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
