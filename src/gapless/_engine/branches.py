"""One level of a nest, for walks that go through several nests in step, or stop at a list."""

import copy
import dataclasses
from collections import UserDict
from collections.abc import Mapping, Sequence
from typing import Any

from gapless._core import nests

_is_nest: dict[type, bool] = {}


def is_nest(value: Any) -> bool:
    kind = type(value)
    if kind not in _is_nest:
        _is_nest[kind] = not nests.is_leaf(kind)
    return _is_nest[kind]


def names(nest: Any) -> tuple[Any, ...]:
    """Return the keys or the fields, in the order of the children. A sequence has none."""
    if isinstance(nest, tuple | list):
        return ()
    if _is_keyed(nest):
        return tuple(nest)
    return tuple(field.name for field in dataclasses.fields(nest) if hasattr(nest, field.name))


def children(nest: Any) -> Sequence[Any]:
    if isinstance(nest, tuple | list):
        return nest
    return list(nest.values()) if _is_keyed(nest) else [getattr(nest, n) for n in names(nest)]


def rebuild(nest: Any, new: Sequence[Any]) -> Any:
    """Return a nest like this one with other children."""
    if type(nest) is tuple:
        return tuple(new)
    if type(nest) is dict:
        return dict(zip(nest, new, strict=True))
    try:
        # `refill` knows each kind of nest, and takes for a leaf whatever stands in a flat one.
        return nests.refill(_flattened(nest), new)
    except TypeError:
        if not isinstance(nest, tuple):
            raise
        return tuple(new)  # such as a `torch.Size`, which holds only integers


def _is_keyed(nest: Any) -> bool:
    return isinstance(nest, dict) or (
        isinstance(nest, Mapping) and not dataclasses.is_dataclass(nest)
    )


def _flattened(nest: Any) -> Any:
    """Return a nest like this one in which no child is a nest."""
    old = children(nest)
    if not any(map(is_nest, old)):
        return nest
    blanks = [None] * len(old)
    if isinstance(nest, tuple):
        return getattr(nest, "_make", type(nest))(blanks)
    # A shallow copy of any other mapping might share its entries with the user's.
    if _is_keyed(nest) and not isinstance(nest, dict | UserDict):
        return dict.fromkeys(nest)
    flat = copy.copy(nest)
    for name in names(nest) or range(len(old)):
        if isinstance(nest, list) or _is_keyed(nest):
            flat[name] = None
        else:
            object.__setattr__(flat, str(name), None)
    return flat
