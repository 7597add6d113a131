"""What a function can reach, split as a graph needs it: a replay repeats only the card's part."""

import collections
import enum
import itertools
import operator
import types
from collections.abc import Callable, Container, Iterable, Sized
from typing import Any

import numpy as np

from gapless._core.sizes import GIB, KIB, MIB
from gapless._frameworks import code, holders, leaves, tensors
from gapless._frameworks.paths import Paths
from gapless._frameworks.state import Snapshot

_MOST_ON_THE_HOST, _MOST_TO_SAVE = 256 * MIB, GIB
# The walk goes by breadth, so these are the values nearest to the function.
_MOST_WATCHED, _LARGEST_WATCHED = 8192, 4 * KIB
_CHANNELS = frozenset({"queue", "socket", "zmq"})
_NAMED = (type(None), bool, enum.Enum, type, types.FunctionType, types.BuiltinFunctionType)


def is_nameable(leaf: Any, reached: Container[int]) -> bool:
    """Tell whether a function may know this very object, as `is` would show without a trace."""
    return isinstance(leaf, _NAMED) or id(leaf) in reached


class Reach(Snapshot):
    """A snapshot of the host's part. The arrays on the card are only listed."""

    def __init__(self, fn: Any, shared: bool) -> None:
        self.outward: str | None = None
        """A way in which the function may act outside the program."""
        self._on_card: dict[int, tuple[Any, int | None]] = {}  # each with its count of writes
        self._links: list[tuple[Callable[[Any, Any], Any], Any, Any, Any]] = []
        self._small: list[Any] = []
        self._growing: dict[int, Sized] = {}
        self._sets: list[set[Any]] = []
        super().__init__(fn, shared=shared, most_bytes=_MOST_ON_THE_HOST)

    @property
    def reached(self) -> dict[int, Any]:
        """The objects by their ids, but for numbers, text and other plain values."""
        return self._seen

    def watch(self) -> Callable[[], bool]:
        """Return a quick test of whether the function would still find the same values."""
        by_getter = collections.defaultdict(list)
        for getter, *link in self._links[:_MOST_WATCHED]:
            by_getter[getter].append(link)
        columns: list[Any] = [(get, *zip(*links, strict=True)) for get, links in by_getter.items()]
        growing, sets, small = list(self._growing.values()), self._sets, self._small
        lengths, members = list(map(len, growing)), list(map(set, sets))
        contents = [array.tobytes() for array in small]

        def unchanged() -> bool:
            try:
                for getter, owners, names, values in columns:
                    if not all(map(operator.is_, map(getter, owners, names), values)):
                        return False
            except (LookupError, AttributeError, ValueError):
                return False
            # guard: added-entries-are-noticed
            if list(map(len, growing)) != lengths or sets != members:
                return False
            return [array.tobytes() for array in small] == contents

        return unchanged

    def save_card(self) -> Callable[[], None] | None:
        """Return what undoes later writes to the card's arrays, or None if they are too large."""
        # Weights are many, and PyTorch has counted any write to one that was captured.
        arrays = [a for a, seen in self._on_card.values() if seen is None or seen != _writes(a)]
        if sum(array.nbytes for array in arrays) > _MOST_TO_SAVE:
            return None
        saved = [(each, each.read()) for each in map(holders.array_contents, arrays) if each]

        def undo() -> None:
            for contents, before in saved:
                if contents.read() != before:
                    contents.write(before)

        return undo

    def _array(self, value: Any) -> bool:
        if leaves.on_gpu(value) or leaves.is_numba(value):
            self._list(value)
            return True
        if tensors.is_host_tensor(value) and value.nbytes <= _LARGEST_WATCHED:
            self._small.append(tensors.as_array(value))
        elif isinstance(value, np.ndarray) and value.nbytes <= _LARGEST_WATCHED:
            self._small.append(value)
        return super()._array(value)

    def _count_writes(self, tensor: Any) -> None:
        return self._list(tensor) if tensor.is_cuda else super()._count_writes(tensor)

    def _list(self, array: Any) -> None:
        weight = tensors.is_tensor(array) and array.requires_grad and array.is_leaf
        self._on_card[id(array)] = array, _writes(array) if weight else None
        if weight:
            self._note(array, [("grad", array.grad)])
        if tensors.is_tensor(array) and tensors.is_plain(array):
            # `module.half()` gives the same parameters other memory.
            self._links.append((_lies_at, array, array.data_ptr(), True))

    def _note(self, holder: Any, entries: Iterable[tuple[Any, Any]], key: Any = None) -> None:
        entries, watched = itertools.tee(entries)
        if holder is not None and (room := _MOST_WATCHED - len(self._links)) > 0:
            self._watch(holder, watched, room)
        super()._note(holder, entries, key)

    def _watch(self, holder: Any, entries: Iterable[tuple[Any, Any]], room: int) -> None:
        if isinstance(holder, set):
            return self._sets.extend([holder] if len(holder) <= room else [])
        if isinstance(holder, type):
            self._growing[id(holder)] = vars(holder)
        # A module gains variables all the time, and a function reads only those that it names.
        elif isinstance(holder, dict | list | collections.deque) and id(holder) not in self._named:
            self._growing[id(holder)] = holder
        getter = _getter(holder)
        return self._links.extend((getter, holder, *e) for e in itertools.islice(entries, room))

    def _code(self, names: code.Names, paths: Paths, scope: dict[str, Any]) -> None:
        self.outward = self.outward or (None if self._aside else names.outward())
        super()._code(names, paths, scope)

    def _library(self, module: Any, name: Any = None) -> None:
        if name is not None and not self._aside and code.package_of(module) in _CHANNELS:
            self.outward = self.outward or f"{module}.{name}"
        super()._library(module, name)


def _getter(holder: Any) -> Callable[[Any, Any], Any]:
    if type(holder) is dict or isinstance(holder, list | collections.deque):
        return operator.getitem
    if isinstance(holder, dict):
        return dict.__getitem__  # a subclass may do anything in its own
    return _own_attribute if isinstance(holder, type) else getattr


def _writes(tensor: Any) -> int | None:
    return None if tensor.is_inference() else int(tensor._version)


def _lies_at(tensor: Any, address: int) -> bool:
    return bool(tensor.data_ptr() == address)


def _own_attribute(kind: type, name: str) -> Any:
    return vars(kind)[name]
