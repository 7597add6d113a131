"""What lies behind an array that only its own slicing can read: the arrays and files it refers to.

Nothing is read, so the answer comes from references. An object may hold more than it reads. Where
a wrong guess would refuse a call, only the attributes that its slicing code names are followed.
"""

import collections
import contextlib
import functools
import gc
import os
import sys
import types
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np

from gapless._formats import libraries, table
from gapless._formats.file_objects import FileObjects, parts_of
from gapless._formats.held import HeldFile
from gapless._formats.locations import Location
from gapless._formats.stored import StoredArray, package_of
from gapless._frameworks import tensors
from gapless._frameworks.code import names_in
from gapless._frameworks.holders import slots_of

_MOST_OBJECTS = 200_000
_OBJECTS_A_TASK = 100  # a Dask graph is walked whole, as each slice of it is
_MANY_TASKS = 1000
_LONG, _SAMPLE = 1000, 32  # members of a list
_ATOMS = {int, float, complex, bool, bytes, slice, range, type(None)}
_DEAD_ENDS = (type, types.ModuleType, types.FrameType, types.CodeType, np.dtype, np.generic)
_CONTAINERS = {list, tuple, dict, set, frozenset, collections.deque, types.CellType}
_SUFFIXES = tuple(suffix for kind in table.FORMATS for suffix in kind.suffixes)
_GROUP_PACKAGES = ("h5py", "h5netcdf", "netCDF4", "xarray", "zarr")
_ENTRIES = frozenset({"__getitem__", "__getattr__", "__call__"})
_SAVING = {"save", "savez", "savez_compressed", "tofile", "imwrite", "create_dataset", "to_netcdf"}


class _Mentions(NamedTuple):
    """What the code that leads to an object may ask of it."""

    names: frozenset[str] = _ENTRIES
    texts: frozenset[str] = frozenset()


_UNNAMED = _Mentions(frozenset())  # in a task's argument, where no code is seen to look
_Step = tuple[Any, _Mentions | None]


def behind(wrapper: Any, *, all_held: bool = False) -> list[Any]:
    """Return what it may be read from: arrays that gapless knows, `Location`s and `HeldFile`s.

    With `all_held`, also those that it holds for no purpose that its code shows.
    """
    return [one for one in _Walk(all_held).found((wrapper, None)) if one is not wrapper]


class _Walk:
    def __init__(self, all_held: bool, is_probe: bool = False) -> None:
        self._all_held, self._is_probe, self._budget = all_held, is_probe, _MOST_OBJECTS
        self._code: Any = functools.cache(_code_of)
        self._file_objects = FileObjects()
        self._sorts_settings = False
        self._tasks = _Mentions()  # of all the functions in a graph
        self._arguments: set[str] = set()  # the texts that those are given
        self._settings: list[Any] = []  # their other arguments, which wait until all code is read

    def found(self, *starts: _Step) -> Iterator[Any]:
        # An object's id is its own only while it is kept. With None, no code is known to lead here.
        seen = {id(value): value for value, _ in starts}
        waiting, paths = collections.deque(starts), []
        while (waiting or self._settings) and self._budget:
            self._budget -= 1
            steps: list[_Step] = []
            # It may be closed, half made, or a proxy for something that is gone.
            with contextlib.suppress(Exception):
                if not waiting:
                    steps = self._entries(self._settings.pop())
                else:
                    value, mentions = waiting.popleft()
                    if isinstance(value, str | PurePath):
                        paths.append((str(value), mentions))
                        continue
                    if type(value) not in _CONTAINERS and _is_known(value):
                        yield libraries.without_fsspec(value)
                    children, mentions = self._step(value, mentions)
                    steps = [(child, mentions) for child in children if type(child) not in _ATOMS]
            for child, mentions in steps:
                # guard: path-that-a-task-only-holds-is-not-read
                is_idle = mentions is _UNNAMED and isinstance(child, str | PurePath)
                if is_idle or id(child) in seen:
                    continue
                seen[id(child)] = child
                waiting.append((child, mentions))
                if mentions is None and isinstance(child, str):
                    self._arguments.add(child)
        # With no names, any array of the file may be read.
        # guard: tasks-argument-may-name-a-dataset
        given = frozenset() if self._all_held else self._tasks.texts | self._arguments
        joined = functools.cache(given.union)
        for path, mentions in paths:
            if path.lower().endswith(_SUFFIXES) and os.path.isfile(path):
                code = mentions or self._tasks
                names = joined(mentions.texts) if mentions else given
                yield libraries.named_in_code(path, names, _SAVING.isdisjoint(code.names))

    def _step(self, value: Any, mentions: _Mentions | None) -> tuple[list[Any], _Mentions | None]:
        if type(value) is dict and mentions is not _UNNAMED and not self._all_held:
            if mentions is None and self._sorts_settings:
                self._settings.append(value)
                return [], None
            if mentions and (picked := [value[key] for key in mentions.texts if key in value]):
                return picked, mentions
        if type(value) in _CONTAINERS:
            return self._thinned(gc.get_referents(value), mentions), mentions
        if mentions is None and type(value).__module__ == "dask._task_spec":  # by far the most
            return _task_parts(value), None
        if isinstance(value, _DEAD_ENDS):
            return [], None
        if (inner := libraries.within(value, self._file_objects)) is not None:
            return inner, None
        package = package_of(value)
        if package == "dask" and hasattr(value, "__dask_keys__"):
            graph, self._sorts_settings = _needed_tasks(value), not self._all_held
            self._budget += _OBJECTS_A_TASK * len(graph)
            return [graph], None
        if _is_known(value):
            return [], None
        if isinstance(value, types.FunctionType | types.MethodType):
            owner = getattr(value, "__self__", None)
            code, used = _read_code([getattr(value, "__func__", value)], _Mentions(), None)
            if mentions is None:
                self._tasks = _Mentions(*map(frozenset.union, self._tasks, code))
            return [owner, *used], code
        if mentions is _UNNAMED or mentions is None:
            if _is_array(value):
                return self._attributes(value, _Mentions())
            if mentions is _UNNAMED or not self._sorts_settings:
                return gc.get_referents(value), mentions
            if package != "dask" and not isinstance(value, functools.partial):
                self._settings.append(value)
                return [], None
            return _task_parts(value), None
        return self._attributes(value, mentions)

    def _entries(self, settings: Any) -> list[_Step]:
        """What the tasks' code names in an argument is as good as an argument."""
        (names, texts), used = self._code(type(settings), self._tasks)
        entries = settings if isinstance(settings, dict) else _state(settings)
        asked = (texts, self._arguments, () if type(settings) is dict else names)
        named = [
            one
            for key, one in entries.items()
            if not isinstance(key, str) or any(key in some for some in asked)
        ]
        rest = [(one, _UNNAMED) for one in gc.get_referents(settings)]
        return [*((one, None) for one in (*named, *used)), *rest]

    def _thinned(self, members: list[Any], mentions: _Mentions | None) -> list[Any]:
        """A sample stands for a long list of one kind, unless it leads to files."""
        if len(members) < _LONG or mentions is None or len(set(map(type, members))) > 1:
            return members
        sample = members[:: len(members) // _SAMPLE]
        probe = _Walk(self._all_held, is_probe=True).found(*((one, mentions) for one in sample))
        # guard: long-list-of-files-is-not-sampled
        return sample if self._is_probe or all(map(_is_in_memory, probe)) else members

    def _attributes(self, value: Any, mentions: _Mentions) -> tuple[list[Any], _Mentions]:
        (names, texts), used = self._code(type(value), mentions)
        asked = names | texts  # a text may be for `getattr`
        # guard: attribute-that-no-code-names-is-not-read
        named = [one for name, one in _state(value).items() if name in asked]
        texts |= {one for one in named if isinstance(one, str)}
        children = [member for one in (*named, *used) for member in _members(one, texts, names)]
        if self._all_held or isinstance(value, functools.partial | list | tuple | dict):
            children += gc.get_referents(value)
        return [*children, *texts], _Mentions(names, texts)


def _is_known(value: Any) -> bool:
    own = np.ndarray | StoredArray | HeldFile | Location
    if isinstance(value, own) or tensors.is_host_tensor(value):
        return True
    kinds = {"h5py": "Dataset", "zarr": "Array", "netCDF4": "Variable"}.items()
    return any(isinstance(value, getattr(sys.modules.get(at), kind, ())) for at, kind in kinds)


def _is_in_memory(value: Any) -> bool:
    while type(value) is np.ndarray and isinstance(value.base, np.ndarray):
        value = value.base
    return type(value) is np.ndarray or tensors.is_host_tensor(value)


def _is_array(value: Any) -> bool:
    kind = type(value)
    return hasattr(kind, "__getitem__") and (hasattr(kind, "shape") or "shape" in _state(value))


def _is_group(value: Any) -> bool:
    has_members = package_of(value) in _GROUP_PACKAGES and hasattr(type(value), "__getitem__")
    return has_members and not _is_array(value)


def _needed_tasks(array: Any) -> Any:
    """A slice's graph still has the tasks of all that was sliced away."""
    graph, keys = array.__dask_graph__(), [*sys.modules["dask.core"].flatten(array.__dask_keys__())]
    # By layers, no task is made only to be dropped. But each layer looks at every key.
    if hasattr(graph, "layers") and len(graph) > max(
        _MANY_TASKS, len(graph.layers) * len(keys) / 100
    ):
        # Dask keeps all further layers once no key is left, and a layer of one task if one is.
        graph = graph.cull({*keys, ("", 0), ("", 1)})
        if len(graph) > _MANY_TASKS:
            return graph
    return [*sys.modules["dask.optimization"].cull(dict(graph), keys)[0].values()]


def _task_parts(value: Any) -> list[Any]:
    """The dicts of Dask's own objects hold layers, tasks and keyword arguments, not settings."""
    parts = parts_of(value)
    return [one for part in parts for one in (part.values() if type(part) is dict else [part])]


def _members(value: Any, texts: frozenset[str], names: frozenset[str]) -> list[Any]:
    """Return the members of a dict or a group that code picks by name, or else the value itself."""
    is_group = _is_group(value)
    if is_group or isinstance(value, dict):
        with contextlib.suppress(Exception):
            members = getattr(value, "variables", value)
            # xarray offers a dataset's variables as attributes too.
            keys = texts | names if package_of(value) == "xarray" else texts
            if picked := [members[key] for key in keys if key and key in members]:
                return picked
    return [] if is_group else [value]


def _state(value: Any) -> dict[str, Any]:
    """Return its attributes, without running any code of its class."""
    found = {}
    for name in ("__dict__", *slots_of(type(value))):
        with contextlib.suppress(AttributeError):
            found[name] = object.__getattribute__(value, name)
    return {**found.pop("__dict__", {}), **found}


def _code_of(kind: type, mentions: _Mentions) -> tuple[_Mentions, list[Any]]:
    return _read_code([], mentions, kind)


def _read_code(
    functions: list[Any], mentions: _Mentions, kind: type | None
) -> tuple[_Mentions, list[Any]]:
    """Return what these and the methods that are named mention, and the other values they use."""
    names, texts = set(mentions.names), set(mentions.texts)
    bases = [vars(base) for base in kind.__mro__[:-1]] if kind else []
    waiting = [*functions, *(base[name] for base in bases for name in names & base.keys())]
    seen, used = set(), []
    while waiting:
        one = waiting.pop()
        if id(one) in seen:
            continue
        seen.add(id(one))
        if isinstance(one, property | functools.cached_property | staticmethod | classmethod):
            waiting += [getattr(one, name, None) for name in ("fget", "func", "__func__")]
        elif not isinstance(one, types.FunctionType):
            used.append(one)
        else:
            named = names_in(one.__code__)
            names |= named.attributes
            texts.update(text for text in one.__code__.co_consts if isinstance(text, str))
            waiting += [base[name] for base in bases for name in named.attributes & base.keys()]
            loaded = map(one.__globals__.get, named.globals)
            waiting += [value for value in loaded if _may_lead_to_values(value, one)]
            waiting += [*gc.get_referents(*one.__closure__ or ()), *(one.__defaults__ or ())]
    texts.update(one for one in used if isinstance(one, str))
    return _Mentions(frozenset(names), frozenset(texts)), used


def _may_lead_to_values(value: Any, user: types.FunctionType) -> bool:
    """A module's other globals would lead on to the whole program."""
    if isinstance(value, types.FunctionType):
        return value.__globals__ is user.__globals__
    return isinstance(value, str | PurePath) or _is_group(value) or _is_array(value)
