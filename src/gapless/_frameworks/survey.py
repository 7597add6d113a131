"""A walk over all that a function can reach, which notes the values that it finds.

Installed libraries count as stateless, but for their global generators.
"""

import collections
import enum
import functools
import gc
import os
import random
import sys
import types
import typing
import weakref
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

import numpy as np

from gapless._core.sizes import MIB
from gapless._frameworks import code, holders, libraries, tensors
from gapless._frameworks.notes import MOST_OBJECTS, TOO_MANY, VALUES, Notes
from gapless._frameworks.paths import FIELDS, WHOLE, Path, Paths, follow, paths_in

MOST_BYTES = 32 * MIB
_OBJECT_COST = 4096

_FIXED = (
    enum.Enum, np.dtype, types.CodeType, type(...), type(NotImplemented),
    types.UnionType, typing.TypeVar,
)  # fmt: skip
_WRAPPERS = (
    tuple, frozenset, slice, types.MethodType, types.MethodWrapperType, types.MappingProxyType,
    property, staticmethod, classmethod,
)  # fmt: skip
_DESCRIPTORS = (
    types.GetSetDescriptorType, types.MethodDescriptorType, types.WrapperDescriptorType, *FIELDS,
)  # fmt: skip
_PYTHONS_GENERATOR = random.random.__self__  # type: ignore[attr-defined]
_CONTAINERS = frozenset({dict, collections.OrderedDict, list, set, tuple})
# Their code calls no method of the user's objects but those that it defines itself.
_NO_CALLERS = (
    "builtins.", "abc.", "typing.", "types.", "argparse.", "collections.", "functools.",
    "enum.", "torch.nn.",
)  # fmt: skip
# Their wrappers call more of the user's code than what they wrap, as `singledispatch` does.
_GLUE = ("builtins", "contextlib", "functools", "operator")
_FILLING = {
    "__setitem__",
    "append",
    "appendleft",
    "extend",
    "insert",
    "add",
    "update",
    "setdefault",
}
_CONSTRUCTORS = ("__init__", "__post_init__")
_NEVER_CALLED = (*_CONSTRUCTORS, "__repr__", "__str__")
# Since Python 3.14 they are a function, which reaches all of its class, and a cache that fills.
_ANNOTATIONS = (
    "__annotations__", "__annotate__", "__annotate_func__", "__annotations_cache__",
    "__classdictcell__",
)  # fmt: skip


class Survey(Notes):
    """What `roots` reach through closures, defaults, named globals, attributes and containers.

    Without `shared`, the libraries' global generators are left out. `muted` is for a caller that
    will drop what is printed or logged, so that neither counts as acting outside the program.
    `theirs` are attributes that other code uses meanwhile, and that count only if this names them.
    The `fixed` arrays are ones that nothing may change.
    """

    def __init__(
        self, *roots: Any, shared: bool = True, most_bytes: int = MOST_BYTES, muted: bool = False,
        theirs: Container[str] = (), room: int = 0, fixed: Sequence[Any] = (),
    ) -> None:  # fmt: skip
        super().__init__(most_bytes, room)
        self.compiled = False
        """Whether it reaches a function that is compiled anew for each shape."""
        self.packages: set[str] = set()
        """The installed ones that it reaches."""
        self.speaks = False
        """Whether it prints or logs. Only a `muted` snapshot tells."""
        self._muted, self._theirs, self._room, self._fixed = muted, theirs, room, fixed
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
        self._roots, self._shared, self._most_bytes = roots, shared, most_bytes
        self._generators: set[int] = set()
        self._named: dict[int, set[str]] = {}  # of globals, where only some entries count
        generators = list(holders.global_generators())
        self._libraries = {id(generator): generator for generator in generators}
        self._seen |= {} if shared else self._libraries
        # guard: inputs-are-no-state
        self._seen |= {id(array): array for array in fixed}
        # Servers' threads draw from Python's own, so that counts only where it is within reach.
        # guard: random-counts-only-within-reach
        self._waiting += [*roots, *(one for one in generators if one is not _PYTHONS_GENERATOR)]
        self._walk()
        if self._uses_random:
            self._waiting.append(_PYTHONS_GENERATOR)
            self._drain()
            self._in_use |= self._contents.keys() & {id(_PYTHONS_GENERATOR)}

    @property
    def inert(self) -> bool:
        """Whether a call has nothing to change, so that no earlier snapshot is needed to tell."""
        return not (self.unknown or self._mutable or self._contents)

    @property
    def only_computes(self) -> bool:
        """Whether it has no state of its own, whatever data it gets."""
        own = self._contents.keys() - self._libraries.keys()
        return not (self.unknown or self._mutable or own or self.insists_on_warning)

    @property
    def insists_on_warning(self) -> bool:
        """Whether it may warn under a filter of its own, which nothing else can overrule."""
        return "warn" in self._called and bool(self._called & {"simplefilter", "filterwarnings"})

    @property
    def may_fill(self) -> bool:
        """Whether its code assigns to items, calls a method that adds some, or draws numbers."""
        return self._draws or not _FILLING.isdisjoint(self._called)

    @property
    def cost(self) -> int:
        """How long the walk takes, in bytes that could be copied meanwhile."""
        return self._most_bytes - self._left + _OBJECT_COST * len(self._seen)

    @property
    def holds_arrays(self) -> bool:
        return bool(self._contents.keys() - self._generators)

    def _walk(self) -> None:
        while self._waiting:
            self._drain()
            unnamed, self._unnamed = self._unnamed, []
            for key, name, value in unnamed:
                # guard: what-is-named-later-is-followed
                if not self._follow(value, WHOLE if self._indirect else self._paths.get(name, ())):
                    self._unnamed.append((key, name, value))
        for reason, attributes in self._risks.items():
            if not attributes.isdisjoint(self.attributes):
                self._doubt(reason)
        # PyTorch does not count a write through `data`.
        # guard: writes-through-data-are-seen
        if "data" in self.attributes:
            paths, names = self._paths["data"], self.attributes
            surely = "data" in self._assigned or any(map(_may_write, (p[:1] for p in paths)))
            if surely or "__setitem__" in names or _may_write(tuple(names)):
                self._read_weights(all_of_them=surely)
        # A model's `save` raises no doubt if nothing calls it. But a change there still counts.
        self._aside, self._in_use = True, {*self._entries, *self._contents}
        for key, name, value in self._unnamed:
            # guard: callbacks-attributes-are-no-state
            if name in self._theirs and name not in self._paths:
                self._entries[key][1].pop(name, None)
            else:
                self._waiting.append(value)
        self._drain()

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

    def _drain(self) -> None:
        while self._waiting and len(self._seen) < MOST_OBJECTS:
            value = self._waiting.popleft()
            if id(value) in self._seen or _is_plain(type(value)):
                continue
            self._seen[id(value)] = value
            try:
                self._visit(value)
            except Exception as error:
                # Objects may do anything when they are looked at, and other threads change them.
                self._doubt(f"a {type(value).__name__} that cannot be read ({error!r})")
        if self._waiting:
            self._doubt(TOO_MANY)
            self._waiting.clear()

    def _visit(self, value: Any) -> None:
        if type(value) in _CONTAINERS and not getattr(value, "__dict__", None):
            self._mutable |= self._members(value) and type(value) is not tuple
        elif isinstance(value, types.FunctionType):
            self._function(value)
        elif isinstance(value, types.ModuleType):
            self._module(value, [name for name in vars(value) if not name.startswith("__")])
        elif isinstance(value, type):
            self._class(value)
        elif (contents := holders.generator_contents(value)) is not None:
            self._generators.add(id(value))
            self._read(value, contents)
        elif isinstance(value, types.BuiltinFunctionType):
            self._library(value.__module__, value.__name__)
            if value.__module__ and not code.is_library(value.__module__):
                self._doubt(f"{value.__name__}, which is native code of the user's")
            self._waiting.append(value.__self__)
        elif isinstance(value, enum.Enum):
            self._member(value)
        elif isinstance(value, np.ufunc):
            self._waiting += filter(callable, gc.get_referents(value))  # as of `frompyfunc`
        elif libraries.is_a(value, "pathlib", "PurePath"):
            self._library("pathlib", "Path")
        elif value is os.environ:
            self._note(None, value.items(), key=value)
        elif self._muted and type(value).__module__ == "logging" and hasattr(value, "isEnabledFor"):
            self.speaks = True
        elif not (self._array(value) or self._table(value) or libraries.is_read_only(value)):
            self._object(value)

    def _note_variables(self, holder: Any, entries: dict[str, Any], paths: Paths) -> None:
        for name, value in self._record(holder, entries.items()).items():
            self._follow(value, paths.get(name, WHOLE))

    def _member(self, member: enum.Enum) -> None:
        kind, own = type(member), (types.FunctionType, property)
        methods = {name: one for name, one in vars(kind).items() if isinstance(one, own)}
        self._note_attributes(kind, methods, kind)
        self._waiting.append(member.value)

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

    def _function(self, function: types.FunctionType) -> None:
        # Not its `__module__`, which a decorator copies from the function that it wraps.
        module, names = function.__globals__.get("__name__"), None
        paths: Paths = {}
        if code.is_library(module):
            self._library(module, function.__name__)
            self.compiled |= module.startswith("torch._dynamo.")  # type: ignore[union-attr]
            if "__wrapped__" in vars(function) and code.package_of(module) not in _GLUE:
                return self._waiting.append(vars(function)["__wrapped__"])
        else:
            names, paths = code.names_in(function.__code__), paths_in(function.__code__)
            self._note(vars(function), vars(function).items())
            self._waiting += [function.__defaults__, *(function.__kwdefaults__ or {}).values()]
            self._code(names, paths, function.__globals__)
            self._note_assignments(function, names.assigned)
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
        for name in names.imports & sys.modules.keys():
            self._module(sys.modules[name], names.attributes)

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
        else:
            self._scope(vars(module), attributes, attributes, {})

    def _class(self, kind: type) -> None:
        if code.is_library(kind.__module__):
            return self._library(kind.__module__, kind.__name__)
        entries = vars(kind).items()
        skipped = ("__dataclass_", "_abc_", "__orig_", "__slotnames__", "__dict__", "__weakref__")
        kept = {name: v for name, v in entries if not name.startswith(skipped + _NEVER_CALLED)}
        self._note_attributes(kind, kept, kind)
        # Its constructor runs only if the code calls the class, which an instance does not tell.
        # Not by `isinstance`, which a Protocol or a TypedDict refuses.
        if not any(kind in type(value).__mro__ for value in self._seen.values()):
            self._waiting.extend(map(vars(kind).get, _CONSTRUCTORS))
        return self._waiting.extend(kind.__bases__)

    def _object(self, value: Any) -> None:
        kind = type(value)
        module = f"{kind.__module__}."
        self._waiting.append(kind)
        if libraries.is_compilers(value):
            return self._compiled(value, module)
        if code.is_library(kind.__module__) and code.acts_outward(kind.__module__, kind.__name__):
            return None  # its class raises the doubt, and what it holds is not the function's
        opened = self._members(value)
        # guard: numpys-function-is-no-state
        self._mutable |= not isinstance(value, (*_WRAPPERS, functools.partial, type(np.unique)))
        if tensors.is_module(value):
            self._layer(value, module)
        if isinstance(attributes := getattr(value, "__dict__", None), dict):
            scratch = libraries.scratch_of(value)
            entries = {name: held for name, held in list(attributes.items()) if name not in scratch}
            self._note_attributes(attributes, entries, kind)
        slots = [] if opened else holders.slots_of(kind)
        if slots:
            self._note(value, [(n, getattr(value, n)) for n in slots if hasattr(value, n)])
        if hasattr(kind, "__next__") and not hasattr(kind.__next__, "__code__"):
            self._iterator(value)
        elif not (opened or slots or attributes is not None):
            self._native(value, kind)
        # guard: subclass-hides-no-native-state
        elif not opened and (base := libraries.native_base(kind)):
            self._native(value, base)
        return None

    def _native(self, value: Any, native: type) -> None:
        if libraries.may_hide_state(native):
            self._doubt(f"a {type(value).__name__}, whose insides are hidden")
        elif code.package_of(native.__module__) in _GLUE:
            self._waiting += libraries.held_by(value)

    def _compiled(self, value: Any, module: str) -> None:
        wrapped = libraries.compiled_from(value)
        self._waiting.append(wrapped)
        self.compiled |= module.startswith(libraries.COMPILE_EACH_SHAPE) and callable(value)
        # guard: compilers-containers-are-state
        if module.startswith("numba.experimental.") or libraries.hides_memory(type(value)):
            self._doubt(f"a {type(value).__name__}, whose insides are hidden")
        elif module.startswith("numba.") and isinstance(wrapped, types.FunctionType):
            names = code.names_in(wrapped.__code__)
            if "random" in names.attributes | names.globals:
                self._doubt("Numba's own generator")
            if "print" in names.globals:
                self._doubt("print, in native code")

    def _members(self, value: Any) -> bool:
        """Follow what a container or a wrapper holds. Return whether it was one."""
        if isinstance(value, dict):
            self._note(value, dict.items(value))
            if isinstance(value, collections.defaultdict):
                self._waiting.append(value.default_factory)
        elif isinstance(value, list | collections.deque):
            self._note(value, enumerate(value))
        elif isinstance(value, set):
            self._note(value, ((member, member) for member in value))
        elif isinstance(value, (*_WRAPPERS, functools.partial)):
            self._waiting += gc.get_referents(value)
        elif isinstance(value, weakref.ref):
            self._waiting.append(value())
        elif libraries.is_a(value, "numpy.random", "Generator"):
            self._waiting.append(value.bit_generator)
        else:
            return False
        return True

    def _iterator(self, iterator: Any) -> None:
        """Its place can often be seen, but never be put back."""
        self._doubt("an iterator")
        frame = getattr(iterator, "gi_frame", None)
        left: Callable[[], Any] = getattr(iterator, "__length_hint__", iterator.__repr__)
        marks = {None: left()} if frame is None else {None: frame.f_lasti, **frame.f_locals}
        self._note(None, marks.items(), key=iterator)


def _is_for_library(name: str, bases: list[type]) -> bool:
    """Tell whether the library's base classes may use it: `forward`, or a module's `_buffers`."""
    is_private = name.startswith("_") and any(base is not object for base in bases)
    return is_private or any(hasattr(base, name) for base in bases)


def _is_plain(kind: type) -> bool:
    """Tell whether it is a mere value. The user's enum or subclass of `int` may have methods."""
    is_value = issubclass(kind, VALUES + _FIXED + _DESCRIPTORS)
    return is_value and (kind.__module__ == "builtins" or code.is_library(kind.__module__))


def _cells_of(function: types.FunctionType) -> Iterable[tuple[str, types.CellType]]:
    return zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)


def _may_be_cupys(paths: Paths, scope: dict[str, Any]) -> bool:
    """Tell whether an attribute `random` may be CuPy's, as opposed to that of another module."""
    modules = (name for name in paths if isinstance(scope.get(name), types.ModuleType))
    others = (name for name in modules if code.package_of(scope[name].__name__) in ("jax", "numpy"))
    theirs = {path[1:] for name in others for path in paths[name] if path[:1] == ("random",)}
    return "cupy" in sys.modules and not paths["random"] <= theirs


def _may_write(steps: Path) -> bool:
    """Tell whether any is named as PyTorch names what works in place."""
    return any(str(step).endswith("_") and not str(step).endswith("__") for step in steps)
