"""A walk over all that a function can reach, which notes the values that it finds.

Well-known libraries count as stateless, but for their global generators and what users put there.
"""

import collections
import enum
import functools
import gc
import os
import random
import threading
import types
import typing
import weakref
from collections.abc import Callable, Container, Sequence
from typing import Any

import numpy as np

from gapless._core.sizes import MIB
from gapless._frameworks import code, holders, libraries, planted, tensors
from gapless._frameworks.definitions import GLUE, Definitions
from gapless._frameworks.notes import MOST_OBJECTS, TOO_MANY, VALUES
from gapless._frameworks.packages import Packages
from gapless._frameworks.paths import FIELDS, WHOLE, Path

MOST_BYTES = 32 * MIB
_OBJECT_COST = 4096
_MOST_IN_PACKAGES = 500  # objects, the nearest first, since a handle may lead anywhere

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
_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_PYTHONS_GENERATOR = random.random.__self__  # type: ignore[attr-defined]
_CONTAINERS = frozenset({dict, collections.OrderedDict, list, set, tuple})
_FILLING = {
    "__setitem__", "add", "append", "appendleft", "extend", "insert", "setdefault", "update",
}  # fmt: skip


class Survey(Definitions):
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
        super().__init__(most_bytes, room, muted)
        self._theirs, self._room, self._fixed = theirs, room, fixed
        self._runs_numba = False
        self._roots, self._shared, self._most_bytes = roots, shared, most_bytes
        self._generators: set[int] = set()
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
        asked: set[str] = set()
        while self._waiting:
            self._drain()
            # guard: users-accessors-are-followed
            self._waiting += planted.members(self.attributes - asked)
            asked |= self.attributes
            # guard: what-an-attribute-leads-to-is-followed
            for name in self._behind.keys() & self.attributes:
                self._waiting += self._behind.pop(name)
            unnamed, self._unnamed = self._unnamed, []
            for key, name, value in unnamed:
                # guard: what-is-named-later-is-followed
                if not self._follow(value, WHOLE if self._indirect else self._paths.get(name, ())):
                    self._unnamed.append((key, name, value))
        for reason, attributes in self._risks.items():
            if not attributes.isdisjoint(self.attributes):
                self._doubt(reason)
        # guard: numbas-generator-is-state
        if self._runs_numba and self._draws:
            self._doubt("Numba's own generator")
        # guard: named-weights-are-read
        self._read_weights(self._named_weights(self.attributes), all_of_them=False)
        # PyTorch does not count a write through `data`.
        # guard: writes-through-data-are-seen
        if "data" in self.attributes:
            paths, names = self._paths["data"], self.attributes
            surely = "data" in self._assigned or any(map(_may_write, (p[:1] for p in paths)))
            if surely or "__setitem__" in names or _may_write(tuple(names)):
                self._read_weights(self._weights, all_of_them=surely)
        # guard: installed-packages-may-keep-state
        if self._installed:
            self._packages(Packages(self._installed, self.attributes))
            self._aside = True  # their variables hold tables and handles, which are no doubt
            self._drain(len(self._seen) + _MOST_IN_PACKAGES)
        # A model's `save` raises no doubt if nothing calls it. But a change there still counts.
        self._aside, self._in_use = True, {*self._entries, *self._contents}
        for key, name, value in self._unnamed:
            # guard: callbacks-attributes-are-no-state
            if name in self._theirs and name not in self._paths:
                self._entries[key][1].pop(name, None)
            else:
                self._waiting.append(value)
        self._drain()

    def _drain(self, most: int = MOST_OBJECTS) -> None:
        while self._waiting and len(self._seen) < most:
            value = self._waiting.popleft()
            if id(value) in self._seen or _is_plain(type(value)):
                continue
            self._seen[id(value)] = value
            try:
                self._draws |= self._is_a_draw(value)
                self._visit(value)
            except Exception as error:
                # Objects may do anything when they are looked at, and other threads change them.
                self._doubt(f"a {type(value).__name__} that cannot be read ({error!r})")
        if self._waiting:
            self._doubt(TOO_MANY)
            self._waiting.clear()

    def _is_a_draw(self, value: Any) -> bool:
        """Tell whether it is a method of a global generator, as `numpy.random.normal` is."""
        is_method = type(value) in (types.MethodType, types.BuiltinFunctionType)
        return is_method and id(value.__self__) in self._libraries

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
            self._waiting.append(getattr(value, "seed_seq", None))
        # guard: spawning-is-state
        elif libraries.is_a(value, "numpy.random", "SeedSequence"):
            self._note(None, [("spawned", value.n_children_spawned)], key=value)
            self._risks["a seed that spawns"] = frozenset({"spawn"})
        # guard: lock-that-is-handed-over-is-state
        elif isinstance(value, _LOCKS):
            self._risks["a lock"] = frozenset({"acquire", "release"})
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
        elif code.package_of(native.__module__) in GLUE:
            self._waiting += libraries.held_by(value)

    def _compiled(self, value: Any, module: str) -> None:
        wrapped = libraries.compiled_from(value)
        self._waiting.append(wrapped)
        self.compiled |= module.startswith(libraries.COMPILE_EACH_SHAPE) and callable(value)
        # guard: compilers-containers-are-state
        if module.startswith("numba.experimental.") or libraries.hides_memory(type(value)):
            self._doubt(f"a {type(value).__name__}, whose insides are hidden")
        elif module.startswith("numba.") and isinstance(wrapped, types.FunctionType):
            self._runs_numba = True
            if "print" in code.names_in(wrapped.__code__).globals:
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


def _is_plain(kind: type) -> bool:
    """Tell whether it is a mere value. The user's enum or subclass of `int` may have methods."""
    is_value = issubclass(kind, VALUES + _FIXED + _DESCRIPTORS)
    return is_value and (kind.__module__ == "builtins" or code.is_library(kind.__module__))


def _may_write(steps: Path) -> bool:
    """Tell whether any is named as PyTorch names what works in place."""
    return any(str(step).endswith("_") and not str(step).endswith("__") for step in steps)
