"""The groups of an `itertools.groupby`, each of which is emptied when the next is made."""

import gc
import itertools
import types
from collections.abc import Iterator
from typing import Any

from gapless._frameworks import buffers

GROUP = type(next(itertools.groupby([0]))[1])
_MOST_LEVELS, _MOST_PARTS = 4, 32


def hides_group(parts: list[Any]) -> bool:
    """Tell whether there is a group inside another iterator or object, as in `map(f, group)`."""
    for _ in range(_MOST_LEVELS):
        holders = [part for part in parts if _may_hold(part)][:_MOST_PARTS]
        parts = gc.get_referents(*holders)
        if GROUP in map(type, parts):
            return True
    return False


def _may_hold(part: Any) -> bool:
    if (kind := type(part)) in (tuple, list, dict):
        return len(part) <= _MOST_PARTS
    # A `groupby` that the item holds is the item's own to move on.
    if kind is itertools.groupby:
        return False
    return kind is types.CellType or issubclass(kind, Iterator) or buffers.is_wrapper(part)


def refusal() -> ValueError:
    return ValueError(
        "An item holds a group of an itertools.groupby inside another iterator or object, and "
        "to fill the batch would empty that group. Wrap list(group), or pass the group itself."
    )
