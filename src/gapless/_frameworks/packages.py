"""The variables that an installed package's code reaches. A lab's own package may keep state there.

Such code can be vast, and uses much that would be a doubt in the user's. So this goes by names.
"""

import collections
import contextlib
import functools
import gc
import inspect
from collections.abc import Iterable, Set
from types import FunctionType, ModuleType
from typing import Any

from gapless._frameworks import code

_MOST_PIECES = 200  # functions, classes and modules, the nearest first
_CODE = (
    FunctionType, ModuleType, type, property, staticmethod, classmethod,
    type(functools.cache(len)),
)  # fmt: skip


class Packages:
    """`roots` are functions, classes and modules, of which other code names these `attributes`."""

    def __init__(self, roots: Iterable[Any], attributes: Set[str]) -> None:
        self.functions: list[FunctionType] = []
        self.variables: list[tuple[Any, dict[str, Any]]] = []
        """Globals, classes and cells, each with those of its entries that are not code."""
        self._names = {*attributes, "forward", "__call__", "__getitem__", "__enter__", "__exit__"}
        self._seen: dict[int, Any] = {}
        self._waiting = collections.deque(roots)
        self._unnamed: list[tuple[Any, set[str]]] = []  # of modules and classes
        while self._has_more:
            while self._has_more:
                with contextlib.suppress(Exception):  # as of a module that fails to load lazily
                    self._visit(self._waiting.popleft())
            for holder, left in self._unnamed:
                self._look_up(holder, named := left & self._names)
                left -= named

    @property
    def is_vast(self) -> bool:
        """Whether there was more. Most of so much is reached only by names that match by chance."""
        return len(self._seen) >= _MOST_PIECES

    @property
    def _has_more(self) -> bool:
        return bool(self._waiting) and not self.is_vast

    def _visit(self, piece: Any) -> None:
        owner = (
            piece.__name__ if isinstance(piece, ModuleType) else getattr(piece, "__module__", None)
        )
        is_space = isinstance(piece, ModuleType | type)
        if id(piece) in self._seen or (is_space and not code.may_keep_state(owner)):
            return
        self._seen[id(piece)] = piece
        if isinstance(piece, FunctionType):
            self._function(piece)
        elif isinstance(piece, ModuleType):
            self._unnamed.append((vars(piece), set(vars(piece))))
        elif isinstance(piece, type):
            self._unnamed.append((piece, set(vars(piece))))
            self._waiting += piece.__bases__
        else:
            self._follow(getattr(piece, name, None) for name in ("fget", "__wrapped__"))

    def _function(self, function: FunctionType) -> None:
        scope = function.__globals__
        self._follow([vars(function).get("__wrapped__")])
        if not code.may_keep_state(scope.get("__name__")):
            return
        names = code.names_in(function.__code__)
        self.functions.append(function)
        self._names |= names.attributes
        self._waiting += code.imported(names, scope)
        self._look_up(scope, names.globals)
        self._note(vars(function), dict(vars(function)))
        for cell in function.__closure__ or ():
            for held in gc.get_referents(cell):  # an empty cell has none
                self._note(cell, {"cell_contents": held})

    def _look_up(self, holder: Any, names: Set[str]) -> None:
        entries = vars(holder) if isinstance(holder, type) else holder
        self._note(holder, {name: entries[name] for name in names & entries.keys()})

    def _note(self, holder: Any, entries: dict[str, Any]) -> None:
        self._follow(entries.values())
        data = {n: v for n, v in entries.items() if _is_data(v) and not n.startswith("__")}
        self._waiting += map(type, data.values())
        self.variables += [(holder, data)] * bool(data)

    def _follow(self, values: Iterable[Any]) -> None:
        for value in filter(_is_code, values):
            # A class that code names may be called, unlike one of which there is just an object.
            constructors = [vars(value).get("__init__")] if isinstance(value, type) else []
            self._waiting += [value, *filter(_is_code, constructors)]


def _is_data(value: Any) -> bool:
    return not (_is_code(value) or inspect.ismethoddescriptor(value))  # as Cython's functions are


def _is_code(value: Any) -> bool:
    """Not by `isinstance`, which would ask a lazy stand-in for its class."""
    return issubclass(type(value), _CODE)
