"""What a nest holds beside its children. A batch starts with those of its first item."""

import contextlib
import dataclasses
import pickle
from collections import UserDict
from collections.abc import Sequence
from typing import Any

import numpy as np

from gapless._engine import branches
from gapless._frameworks import tensors


class _ForEachItem(list[Any]):
    """The values of an attribute, which go back to their items if the nest is in a result."""


def gather(batch: Any, nests: Sequence[Any], dealt: bool) -> None:
    """Make a list of each attribute in which the items' nests differ."""
    for name in _names(nests[0]):
        values = [vars(nest).get(name) for nest in nests]
        # guard: batch-holds-each-items-attributes
        if not all(value is values[0] or _are_equal(value, values[0]) for value in values):
            vars(batch)[name] = _ForEachItem(values) if dealt else values


def deal(batch: Any, nests: Sequence[Any]) -> None:
    """Give each item's nest its own entry of the lists that `gather` made."""
    for name in _names(batch):
        if type(values := vars(batch)[name]) is _ForEachItem:
            for nest, value in zip(nests, values, strict=True):
                vars(nest)[name] = value


def _names(nest: Any) -> list[str]:
    if not (names := getattr(nest, "__dict__", None)):
        return []
    children = branches.names(nest)
    if isinstance(nest, dict | UserDict | list):
        # The private ones may be how it stores its entries, as `data` is for a UserDict.
        children += ("data",) * isinstance(nest, UserDict)
        return [name for name in names if name not in children and not name.startswith("_")]
    return [name for name in names if name not in children and dataclasses.is_dataclass(nest)]


def _are_equal(one: Any, other: Any) -> bool:
    if isinstance(one, np.ndarray) or tensors.is_host_tensor(one):
        with contextlib.suppress(Exception):  # only numbers can be NaN
            return np.array_equal(one, other, equal_nan=True)
    with contextlib.suppress(Exception):  # tuples of arrays have no single truth
        if one == other:
            return True
    try:
        # This way NaN equals NaN, and objects without `__eq__` count by what they hold.
        return pickle.dumps(one) == pickle.dumps(other)
    except Exception:
        return False
