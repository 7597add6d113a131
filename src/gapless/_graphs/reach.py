"""What a function can reach, split as a graph needs it: a replay repeats only the card's part."""

import collections
import ctypes
import enum
import functools
import operator
import os
import sys
import types
from collections.abc import Callable, Container, Iterable, Sized
from typing import Any

import numpy as np

from gapless._core.sizes import GIB, KIB, MIB
from gapless._frameworks import code, holders, leaves, libraries, tensors
from gapless._frameworks.holders import Contents
from gapless._frameworks.notes import TOO_MANY, version_of
from gapless._frameworks.paths import Path, Paths, follow
from gapless._frameworks.state import Snapshot, is_same

_MOST_ON_THE_HOST, _MOST_TO_SAVE = 256 * MIB, GIB
_MOST_WATCHED = MIB  # of the host's arrays, which are compared for each item
_CHANNELS = frozenset({"h5py", "mmap", "multiprocessing", "queue", "socket", "zarr", "zmq"})
_SIGNALS = (("threading", "Event"), ("asyncio", "Event"), ("contextvars", "ContextVar"))
_CTYPES = (ctypes._SimpleCData, ctypes.Array, ctypes.Structure)
_SMALL = 4 * KIB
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
        self._tests: list[Callable[[], bool]] = []
        self._watched_bytes = 0
        self._growing: dict[int, Sized] = {}
        self._sets: list[set[Any]] = []
        super().__init__(fn, shared=shared, most_bytes=_MOST_ON_THE_HOST)

    @property
    def reached(self) -> dict[int, Any]:
        """The objects by their ids, but for numbers, text and other plain values."""
        return self._seen

    @property
    def is_too_large(self) -> bool:
        """Whether the function uses more on the host than could be watched."""
        return self._watched_bytes > _MOST_WATCHED

    def watch(self) -> Callable[[], bool]:
        """Return a quick test of whether the function would still find the same values."""
        by_getter = collections.defaultdict(list)
        for getter, *link in self._links:
            by_getter[getter].append(link)
        columns: list[Any] = [(get, *zip(*links, strict=True)) for get, links in by_getter.items()]
        growing, sets, tests = list(self._growing.values()), self._sets, self._tests
        lengths, members = list(map(len, growing)), list(map(set, sets))

        def unchanged() -> bool:
            try:
                for getter, owners, names, values in columns:
                    if not all(map(operator.is_, map(getter, owners, names), values)):
                        return False
                if not all(map(operator.call, tests)):
                    return False
            except (LookupError, AttributeError, ValueError):
                return False
            # guard: added-entries-are-noticed
            return list(map(len, growing)) == lengths and sets == members

        return unchanged

    def save_card(self) -> Callable[[], None] | None:
        """Return what undoes later writes to the card's arrays, or None if they are too large."""
        # Weights are many, and PyTorch has counted any write to one that was captured.
        arrays = [a for a, seen in self._on_card.values() if seen is None or seen != version_of(a)]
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
        # A replay reads pinned memory anew. What is read-only may be a view of what is not.
        is_staging = tensors.is_host_tensor(value) and value.nbytes > _SMALL and value.is_pinned()
        if isinstance(value, np.ndarray) and not value.flags.writeable and value.nbytes <= _SMALL:
            self._watch_contents(holders.array_contents(value))
        return is_staging or super()._array(value)

    def _read(self, value: Any, contents: Contents) -> None:
        if id(value) not in self._generators:
            self._watch_contents(contents)
        super()._read(value, contents)

    def _watch_contents(self, contents: Contents | None) -> None:
        if contents and not self._aside:
            self._watched_bytes += contents.cost
            # guard: hosts-contents-are-watched
            if not self.is_too_large:
                self._watch_reading(contents.read)

    def _watch_reading(
        self, read: Callable[[], Any], same: Callable[[Any, Any], bool] = operator.eq
    ) -> None:
        first = read()
        self._tests.append(lambda: same(first, read()))

    def _follow(self, value: Any, paths: Iterable[Path]) -> bool:
        for path in () if self._aside or () in paths else paths:
            # guard: look-ups-are-watched
            if (id(value), path) not in self._followed:
                self._watch_path(value, path)
        return super()._follow(value, paths)

    def _watch_path(self, start: Any, path: Path) -> None:
        end = follow(start, path)
        for holder, key, found in end.passed:
            getter = operator.getitem if type(holder) in (dict, list, tuple) else getattr
            self._links.append((getter, holder, key, found))
        # A description, or what a library's property has given.
        if end.is_described or end.value is not (end.passed[-1][-1] if end.passed else start):
            self._watch_reading(functools.partial(_found, start, path), is_same)

    def _visit(self, value: Any) -> None:
        if value is os.environ and not self._aside:
            self._watch_reading(os.environ.copy)
        elif isinstance(value, _CTYPES):
            self._watch_contents(holders.array_contents(memoryview(value)))
        super()._visit(value)

    def _layer(self, layer: Any, module: str) -> None:
        if not self._aside:
            self._links.append((getattr, layer, "__class__", type(layer)))
            if libraries.is_a(layer, "torch.jit", "RecursiveScriptModule"):
                for entry in libraries.script_attributes(layer).items():
                    self._links.append((_script_has, layer._c, entry, True))
        super()._layer(layer, module)

    def _doubt(self, reason: str) -> None:
        if reason == TOO_MANY and not self._aside:
            self._watched_bytes += 2 * _MOST_WATCHED
        super()._doubt(reason)

    def _count_writes(self, tensor: Any) -> None:
        return self._list(tensor) if tensor.is_cuda else super()._count_writes(tensor)

    def _list(self, array: Any) -> None:
        weight = tensors.is_tensor(array) and array.requires_grad and array.is_leaf
        self._on_card[id(array)] = array, version_of(array) if weight else None
        if weight:
            self._note(array, [("grad", array.grad)])
        if tensors.is_tensor(array) and tensors.is_plain(array):
            # `module.half()` gives the same parameters other memory.
            self._links.append((_lies_at, array, array.data_ptr(), True))
            if not isinstance(array, sys.modules["torch"].nn.Parameter):
                self._links.append((_has_form, array, (array.shape, array.stride()), True))

    def _record(
        self, holder: Any, entries: Iterable[tuple[Any, Any]], key: Any = None
    ) -> dict[Any, Any]:
        noted = super()._record(holder, entries, key)
        if holder is not None and not self._aside:
            self._watch(holder, noted.items())
        return noted

    def _watch(self, holder: Any, entries: Iterable[tuple[Any, Any]]) -> None:
        if isinstance(holder, set):
            return self._sets.append(holder)
        if isinstance(holder, type):
            self._growing[id(holder)] = vars(holder)
        # A module gains variables all the time, and a function reads only those that it names.
        elif isinstance(holder, dict | list | collections.deque) and id(holder) not in self._named:
            self._growing[id(holder)] = holder
        getter = _getter(holder)
        return self._links.extend((getter, holder, *e) for e in entries)

    def _code(self, names: code.Names, paths: Paths, scope: dict[str, Any]) -> None:
        self.outward = self.outward or (None if self._aside else names.outward())
        super()._code(names, paths, scope)

    def _library(self, module: Any, name: Any = None) -> None:
        package = code.package_of(module)
        # guard: signal-is-refused
        if name and not self._aside and (package in _CHANNELS or (package, name) in _SIGNALS):
            self.outward = self.outward or f"{module}.{name}"
        super()._library(module, name)


def _getter(holder: Any) -> Callable[[Any, Any], Any]:
    if type(holder) is dict or isinstance(holder, list | collections.deque):
        return operator.getitem
    if isinstance(holder, dict):
        return dict.__getitem__  # a subclass may do anything in its own
    return _own_attribute if isinstance(holder, type) else getattr


def _lies_at(tensor: Any, address: int) -> bool:
    return bool(tensor.data_ptr() == address)


def _has_form(tensor: Any, form: Any) -> bool:
    return bool((tensor.shape, tensor.stride()) == form)


def _script_has(native: Any, entry: tuple[str, Any]) -> bool:
    return is_same(libraries.frozen(native.getattr(entry[0])), entry[1])


def _found(start: Any, path: Path) -> Any:
    end = follow(start, path)
    return (end.value, end.value.shape) if end.is_described else end.value


def _own_attribute(kind: type, name: str) -> Any:
    return vars(kind)[name]
