"""Nests: tuples, lists, mappings and dataclasses, to any depth. Everything else is a leaf."""

import copy
import dataclasses
import functools
import operator
from collections import UserDict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

Visit = Callable[[Any], Any]
Rebuild = Callable[[Visit, Any], Any]

HANDLE_PACKAGES = frozenset({"h5py"})
"""Their mappings are open files, and no nests."""


def map_leaves(visit: Visit, nest: Any) -> Any:
    """Return a new nest of the same types, with `visit(leaf)` in the place of each leaf."""
    rebuild = _rebuilder(type(nest))  # type: ignore[arg-type]
    if rebuild is None:
        return visit(nest)
    try:
        return rebuild(visit, nest)
    except RecursionError:
        raise ValueError(
            f"A {type(nest).__name__} contains itself, or is nested hundreds deep, so its arrays "
            "cannot be listed. Keep such a link in a plain object, which passes through unopened."
        ) from None


def leaves(nest: Any) -> list[Any]:
    found: list[Any] = []

    def note(leaf: Any) -> Any:
        found.append(leaf)
        return leaf

    map_leaves(note, nest)
    return found


def refill(nest: Any, new_leaves: Iterable[Any]) -> Any:
    """Return a nest like `nest` that holds `new_leaves`."""
    supply = iter(new_leaves)
    return map_leaves(lambda _: next(supply), nest)


@functools.lru_cache(maxsize=512)
def _rebuilder(kind: type) -> Rebuild | None:
    if issubclass(kind, tuple) and hasattr(kind, "_make"):
        return _named_tuple
    # A record such as `os.stat_result` is more than its entries.
    # guard: record-with-hidden-fields-is-no-nest
    if issubclass(kind, tuple) and _has_hidden_fields(kind):
        return None
    if issubclass(kind, tuple | list):
        return _sequence
    if issubclass(kind, dict | UserDict):
        return _dictionary
    # Zarr's array is a dataclass, and no nest.
    if dataclasses.is_dataclass(kind) and not hasattr(kind, "__array__"):
        return _dataclass
    # guard: dataset-is-no-nest
    if is_dataset(kind):
        return None
    is_handle = kind.__module__.partition(".")[0] in HANDLE_PACKAGES
    return _mapping if issubclass(kind, Mapping) and not is_handle else None


def _has_hidden_fields(kind: Any) -> bool:
    return hasattr(kind, "n_sequence_fields") and kind.n_fields > kind.n_sequence_fields


def is_dataset(kind: type) -> bool:
    """Tell whether it is xarray's Dataset, which is more than its entries, and so no nest."""
    return issubclass(kind, Mapping) and hasattr(kind, "data_vars") and hasattr(kind, "coords")


is_leaf: Callable[[type], bool] = functools.lru_cache(512)(lambda kind: _rebuilder(kind) is None)
"""Tells this of a type. It is quick, so a caller in a hurry can skip `map_leaves`."""


def _named_tuple(visit: Visit, nest: Any) -> Any:
    return nest._make([map_leaves(visit, child) for child in nest])


def _sequence(visit: Visit, nest: Any) -> Any:
    children = []
    for child in nest:
        children.append(visit(child) if is_leaf(type(child)) else map_leaves(visit, child))
    if isinstance(nest, list):
        return children if type(nest) is list else _with_children(nest, enumerate(children))
    # A tuple of plain values may be of a type that cannot be made again, as `sys.version_info` is.
    if all(map(operator.is_, children, nest)):
        return nest
    try:
        return type(nest)(children)
    except TypeError:
        return tuple.__new__(type(nest), children)


def _dictionary(visit: Visit, nest: Any) -> Any:
    children = {}
    for key, child in nest.items():
        children[key] = visit(child) if is_leaf(type(child)) else map_leaves(visit, child)
    return children if type(nest) is dict else _with_children(nest, children.items())


def _with_children(nest: Any, children: Iterable[tuple[Any, Any]]) -> Any:
    # A copy keeps what a constructor would lose, such as a defaultdict's factory.
    rebuilt = copy.copy(nest)
    if getattr(nest, "__dict__", None) is nest:  # its attributes are its entries
        rebuilt.__dict__ = rebuilt
    for key, child in children:
        rebuilt[key] = child
    return rebuilt


def _mapping(visit: Visit, nest: Any) -> Any:
    children = {key: map_leaves(visit, child) for key, child in nest.items()}
    try:
        return type(nest)(children)
    except (TypeError, ValueError):
        return children


def _dataclass(visit: Visit, nest: Any) -> Any:
    # Not through the constructor: `__post_init__` must not see device arrays, or run twice.
    rebuilt = copy.copy(nest)
    for field in dataclasses.fields(nest):
        if hasattr(nest, field.name):
            object.__setattr__(rebuilt, field.name, map_leaves(visit, getattr(nest, field.name)))
    return rebuilt
