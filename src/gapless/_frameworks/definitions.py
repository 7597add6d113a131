"""Where functions, classes and modules lead: the variables and attributes that their code names."""

import builtins
import enum
import gc
import os
import sys
import types
from collections.abc import Iterable
from typing import Any

from gapless._frameworks import code, planted
from gapless._frameworks.notes import Notes
from gapless._frameworks.packages import Packages
from gapless._frameworks.paths import WHOLE, Path, Paths, follow, paths_in

# Their code calls no method of the user's objects but those that it defines itself.
_NO_CALLERS = (
    "builtins.", "abc.", "typing.", "types.", "argparse.", "collections.", "functools.",
    "enum.", "torch.nn.",
)  # fmt: skip
# Their wrappers call more of the user's code than what they wrap, as `singledispatch` does.
GLUE = ("builtins", "contextlib", "functools", "operator")
_CONSTRUCTORS = ("__init__", "__post_init__")
_NEVER_CALLED = (*_CONSTRUCTORS, "__repr__", "__str__")
# Since Python 3.14 they are a function, which reaches all of its class, and a cache that fills.
_ANNOTATIONS = (
    "__annotations__", "__annotate__", "__annotate_func__", "__annotations_cache__",
    "__classdictcell__",
)  # fmt: skip


class Definitions(Notes):
    """`muted` is for a caller that will drop what is printed or logged."""

    def __init__(self, most_bytes: int, room: int, muted: bool) -> None:
        super().__init__(most_bytes, room)
        self.compiled = False
        """Whether it reaches a function that is compiled anew for each shape."""
        self.packages: set[str] = set()
        """The installed ones that it reaches."""
        self.speaks = False
        """Whether it prints or logs. Only a `muted` snapshot tells."""
        self._muted = muted
        self.attributes: set[str] = set()
        """All that the user's code names."""
        self._called: set[str] = set()  # those, and the globals that it names
        self._assigned: set[str | int] = set()  # the names that it rebinds, and the ids of cells
        self._initialised: set[str | int] = set()  # those that constructors bind
        self._unnamed: list[tuple[int, str, Any]] = []  # of the user's objects and classes
        self._paths: dict[str, frozenset[Path]] = {}  # by the attribute at which they begin
        self._followed: set[tuple[int, Path]] = set()  # each with the id of its start
        self._looked_up: dict[tuple[int, Any], Any] = {}  # entries on those, by the holder's id
        self._indirect = self._draws = self._uses_random = False
        self._installed: list[Any] = []  # the functions, classes and modules of other packages
        self._named: dict[int, set[str]] = {}  # of globals, where only some entries count

    def _function(self, function: types.FunctionType) -> None:
        # Not its `__module__`, which a decorator copies from the function that it wraps.
        module, names = function.__globals__.get("__name__"), None
        paths: Paths = {}
        if code.is_library(module):
            self._library(module, function.__name__)
            self._installed += [function] * code.may_keep_state(module)
            self.compiled |= module.startswith("torch._dynamo.")  # type: ignore[union-attr]
            if "__wrapped__" in vars(function) and code.package_of(module) not in GLUE:
                return self._waiting.append(vars(function)["__wrapped__"])
        else:
            names, paths = code.names_in(function.__code__), paths_in(function.__code__)
            self._note(vars(function), vars(function).items())
            self._waiting += [function.__defaults__, *(function.__kwdefaults__ or {}).values()]
            self._note_assignments(function, names.assigned)
            self._code(names, paths, function.__globals__)
        for name, cell in _cells_of(function):
            held = gc.get_referents(cell)  # an empty cell has none
            if names and held and isinstance(held[0], types.ModuleType):
                self._module(held[0], names.attributes)
            else:
                entries = {"cell_contents": held[0]} if held else {}
                self._note_variables(cell, entries, {"cell_contents": paths.get(name, WHOLE)})
        return None

    def _note_assignments(self, function: types.FunctionType, names: frozenset[str]) -> None:
        if names and not self._aside:
            noted = self._initialised if function.__name__ in _CONSTRUCTORS else self._assigned
            noted.update(names, (id(cell) for name, cell in _cells_of(function) if name in names))

    def _code(self, names: code.Names, paths: Paths, scope: dict[str, Any]) -> None:
        if outward := names.outward(but=["print"] * self._muted):
            self._doubt(outward)
        self.speaks |= self._muted and "print" in names.globals
        self.attributes |= names.attributes
        for name in names.attributes:
            self._paths[name] = paths.get(name, WHOLE).union(self._paths.get(name, ()))
        self._called |= names.attributes | names.globals
        self._indirect |= names.indirect
        self._draws |= any(name.startswith("rand") for name in names.attributes | names.globals)
        self._mutable |= bool(names.assigned) or self._draws
        self._uses_random |= bool(names.imports)
        if "random" in names.attributes and _may_be_cupys(paths, scope):
            self._library("cupy.random")
        if "distributed" in names.attributes and "torch.distributed" in sys.modules:
            self._library("torch.distributed")
        self._scope(scope, names.globals, names.attributes, paths)
        self._note_named(vars(builtins), planted.variables(builtins, names.globals - scope.keys()))
        for module in code.imported(names, scope) if names.imports else ():
            self._module(module, names.attributes)

    def _scope(
        self, scope: dict[str, Any], names: Iterable[str], attributes: Any, paths: Paths
    ) -> None:
        """Follow these names in a module, and only `attributes` in the modules that they name."""
        followed = self._named.setdefault(id(scope), set())
        entries = {name: scope[name] for name in names if name in scope}
        for name, value in list(entries.items()):
            if isinstance(value, types.ModuleType):
                del entries[name]
                if (mark := f"{name} {id(attributes)}") not in followed:
                    followed.add(mark)
                    self._module(value, attributes)
        self._note_variables(scope, entries, paths)

    def _module(self, module: types.ModuleType, attributes: Any) -> None:
        if code.is_library(module.__name__):
            named = vars(module).keys() & attributes if code.acts_outward(module.__name__) else ()
            for name in named or [None]:
                self._library(module.__name__, name)
            self._waiting += [os.environ] * (module is os and "environ" in named)
            self._installed += [module] * code.may_keep_state(module.__name__)
            variables = planted.variables(module, self._assigned.intersection(attributes))
            # guard: variable-in-a-library-is-state
            self._note_named(vars(module), variables)
        else:
            self._scope(vars(module), attributes, attributes, {})

    def _class(self, kind: type) -> None:
        if code.is_library(kind.__module__):
            self._installed += [kind] * code.may_keep_state(kind.__module__)
            return self._library(kind.__module__, kind.__name__)
        entries = vars(kind).items()
        skipped = ("__dataclass_", "_abc_", "__orig_", "__slotnames__", "__dict__", "__weakref__")
        kept = {name: v for name, v in entries if not name.startswith(skipped + _NEVER_CALLED)}
        self._note_attributes(kind, kept, kind)
        # Its constructor runs only if the code calls the class, which an instance does not tell.
        # Not by `isinstance`, which a Protocol or a TypedDict refuses.
        constructors = list(map(vars(kind).get, _CONSTRUCTORS))
        if not any(kind in type(value).__mro__ for value in self._seen.values()):
            self._waiting += constructors
        # guard: object-may-make-another
        for name in ["__class__", *(n for n, v in kept.items() if isinstance(v, classmethod))]:
            self._behind[name] += constructors
        self._behind["__subclasses__"] += type.__subclasses__(kind)
        return self._waiting.extend(kind.__bases__)

    def _member(self, member: enum.Enum) -> None:
        kind, own = type(member), (types.FunctionType, property)
        methods = {name: one for name, one in vars(kind).items() if isinstance(one, own)}
        self._note_attributes(kind, methods, kind)
        self._waiting.append(member.value)

    def _library(self, module: Any, name: Any = None) -> None:
        self.packages.add(package := code.package_of(module))
        if package == "pathlib":
            self._risks["a path"] = code.PATH_WRITERS
        self._uses_random |= code.may_use_random(module)
        if self._muted and code.only_logs(module, name):
            self.speaks = True
        elif code.acts_outward(module, name):
            self._doubt(f"{module}.{name}" if name else module)
        elif f"{module}.".startswith("cupy.random."):
            self._doubt("a generator of CuPy's")

    def _packages(self, packages: Packages) -> None:
        """Note their variables, and any code of theirs that writes files."""
        for function in packages.functions:
            names = code.names_in(function.__code__)
            outward = names.outward(but=["print", "eval", "exec", "globals", "__import__"])
            # guard: installed-function-may-write-files
            if outward and not packages.is_vast:
                self._doubt(outward)
            self.speaks |= self._muted and "print" in names.globals
            self._note_assignments(function, names.assigned)
            self._waiting += [
                *(function.__defaults__ or ()),
                *(function.__kwdefaults__ or {}).values(),
            ]
        for holder, variables in packages.variables:
            self._note_named(holder, variables)
            self._mutable |= id(holder) in self._assigned or bool(self._assigned & variables.keys())

    def _note_named(self, holder: Any, variables: dict[str, Any]) -> None:
        """For a holder whose other entries do not count."""
        if variables:
            self._named.setdefault(id(holder), set())
            self._note(holder, variables.items())

    def _note_variables(self, holder: Any, entries: dict[str, Any], paths: Paths) -> None:
        for name, value in self._record(holder, entries.items()).items():
            self._follow(value, paths.get(name, WHOLE))

    def _note_attributes(self, holder: Any, entries: dict[str, Any], kind: type) -> None:
        """Follow only what the code names, unless a library may use it."""
        # guard: annotations-are-no-state
        entries = {name: value for name, value in entries.items() if name not in _ANNOTATIONS}
        bases = [base for base in kind.__mro__ if code.is_library(base.__module__)]
        plain = all(f"{base.__module__}.".startswith(_NO_CALLERS) for base in bases)
        self._indirect |= not plain
        if self._aside or kind in bases:
            return self._note(holder, entries.items())
        for name in reversed(self._record(holder, entries.items())):
            if name.startswith("__") or _is_for_library(name, bases):
                self.attributes.add(name)
                self._paths[name] = WHOLE
            self._unnamed.append((id(holder), name, entries[name]))
        return None

    def _follow(self, value: Any, paths: Iterable[Path]) -> bool:
        """Go on with what the code gets hold of by these paths. Tell whether that is all of it."""
        if () in paths or (self._aside and paths):
            self._waiting.append(value)
            return True
        for path in paths:
            if (id(value), path) not in self._followed:
                self._followed.add((id(value), path))
                end = follow(value, path)
                self._looked_up |= {(id(holder), key): found for holder, key, found in end.passed}
                self._waiting += [end.value] * (not end.is_described)
        return False


def _is_for_library(name: str, bases: list[type]) -> bool:
    """Tell whether the library's base classes may use it: `forward`, or a module's `_buffers`."""
    is_private = name.startswith("_") and any(base is not object for base in bases)
    return is_private or any(hasattr(base, name) for base in bases)


def _cells_of(function: types.FunctionType) -> Iterable[tuple[str, types.CellType]]:
    return zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)


def _may_be_cupys(paths: Paths, scope: dict[str, Any]) -> bool:
    """Tell whether an attribute `random` may be CuPy's, as opposed to that of another module."""
    modules = (name for name in paths if isinstance(scope.get(name), types.ModuleType))
    others = (name for name in modules if code.package_of(scope[name].__name__) in ("jax", "numpy"))
    theirs = {path[1:] for name in others for path in paths[name] if path[:1] == ("random",)}
    return "cupy" in sys.modules and not paths["random"] <= theirs
