"""One result as many: takes a batch's result apart, and gives each item its rows."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from gapless._core import checks
from gapless._core.markers import SKIP, HostOnly
from gapless._core.sizes import MIB
from gapless._engine import attributes, branches
from gapless._engine.item import Item
from gapless._engine.link import DeviceLeaf
from gapless._engine.sinks import Sink
from gapless._engine.stacking import IMMUTABLE, Batch, ListItem
from gapless._frameworks import leaves, tensors

MOST_SHARED = 128 * MIB
"""Bytes of batches that results which the user keeps may hold on to."""
_LEAST_WEIGHT = 2 * MIB  # of a batch in that count, so that few are watched

_ADVICE = (
    "With batch, fn gets the items along a new first axis, and each array or list that it "
    "returns must have one entry for each."
)


def require_batch_axis(shape: Sequence[int], count: int) -> None:
    if tuple(shape[:1]) != (count,):
        raise ValueError(
            f"fn returned an array of shape {tuple(shape)} for a batch of {count}. {_ADVICE} "
            "Reduce over the other axes only, and do not squeeze."
        )


def require_entry_for_each(result: list[Any], count: int) -> None:
    if len(result) != count:
        raise ValueError(
            f"fn returned a list of {len(result)} for a batch of {count}. {_ADVICE} "
            "Return several arrays as a tuple or a dict."
        )


class _Branch(NamedTuple):
    """A nest of a result, without its leaves. A column stands as None among the `children`."""

    nest: Any
    children: list["_Branch | None"]


class Columns(Sink):
    """Hands another sink the columns of a result: its arrays, and the lists to deal out."""

    def __init__(self, sink: Sink) -> None:
        self._sink, self.lends = sink, sink.lends

    def receive(self, item: Item, result: Any) -> None:
        assert isinstance(item, Batch)
        columns: list[Any] = []
        item.outline, item.needs = _take_apart(result, item, columns), []
        self._sink.receive(item, columns[0] if item.outline is None else tuple(columns))
        # Only now has every framework's array a shape to ask for.
        for column in _columns(item):
            if not isinstance(column, list | HostOnly):
                # guard: lost-batch-axis-is-error
                _check(column.block if type(column) is DeviceLeaf else column, len(item.indices))


def _take_apart(result: Any, batch: Batch, columns: list[Any]) -> _Branch | None:
    count = len(batch.indices)
    if isinstance(result, list) and type(result) not in batch.lists:
        require_entry_for_each(result, count)
        # Boxed, its entries are spared the search for arrays.
        plain = IMMUTABLE.issuperset(map(type, result))
        columns.append(HostOnly(list(result)) if plain else list(result))
    elif branches.is_nest(result):
        children = [_take_apart(child, batch, columns) for child in branches.children(result)]
        return _Branch(branches.rebuild(result, [None] * len(children)), children)
    elif result is None or isinstance(result, str | bytes):
        columns.append(HostOnly([result] * count))
    else:
        columns.append(result)
    return None


def _check(column: Any, count: int) -> None:
    if not hasattr(column, "shape"):
        raise ValueError(
            f"fn returned {checks.show.repr(column)} for a batch of {count}. {_ADVICE} "
            "Return it in a list, once for each item."
        )
    if hasattr(column, "iloc"):
        raise ValueError(
            f"fn returned a {type(column).__name__}, whose rows are not dealt out to the items of "
            'a batch. Return a list, as from its to_dict("records") or tolist().'
        )
    require_batch_axis(column.shape, count)


def _columns(batch: Batch) -> Sequence[Any]:
    columns: Sequence[Any] = (batch.value,) if batch.outline is None else batch.value
    return columns


def deal(batch: Batch, rows_of: Callable[[Any], Sequence[Any]]) -> Sequence[Any]:
    """Return each item's result. `rows_of` deals out an array, or a list that holds some."""
    supply = (c.value if type(c) is HostOnly else rows_of(c) for c in _columns(batch))
    return _assemble(batch.outline, supply, len(batch.indices))


def _assemble(branch: _Branch | None, supply: Iterator[Sequence[Any]], count: int) -> Sequence[Any]:
    if branch is None:
        return next(supply)
    parts = [_assemble(child, supply, count) for child in branch.children]
    rows = list(zip(*parts, strict=True)) if parts else [()] * count
    if type(branch.nest) is tuple:
        return rows
    if type(branch.nest) is ListItem:
        return list(map(list, rows))
    nests = [branches.rebuild(branch.nest, row) for row in rows]
    attributes.deal(branch.nest, nests)
    return nests


def may_skip(batch: Batch) -> bool:
    """Tell whether `fn` has left out single items, in the list that it returned."""
    return type(batch.value) is list and any(entry is SKIP for entry in batch.value)


def views(column: Any) -> Sequence[Any]:
    """Return the rows of a column, without a copy, and without reading it."""
    if isinstance(column, list):
        return column
    if type(column) is DeviceLeaf:
        return list(map(DeviceLeaf, views(column.block)))
    if type(column) is np.ndarray and column.ndim > 1:
        return list(column)
    # A number in a row stays an array, as it is without `batch`.
    return [column[row, ...] for row in range(column.shape[0])]


class Sharing:
    """Whether results may be views of their batch, which is quick, but one keeps all of it alive.

    They may until the batches that the user still holds that way come to `MOST_SHARED`.
    """

    def __init__(self) -> None:
        self._lent: list[tuple[weakref.ref[Any], int]] = []

    def allows(self, batch: Batch) -> bool:
        columns = [column for column in _columns(batch) if not isinstance(column, list)]
        blocks = [c.block if type(c) is DeviceLeaf else c for c in columns]
        arrays = [each for each in blocks if isinstance(each, np.ndarray) or leaves.is_block(each)]
        least = _LEAST_WEIGHT // max(1, len(arrays))
        lent = [(owner, size) for owner, size in self._lent if owner() is not None]
        more = [(weakref.ref(_owner(array)), max(array.nbytes, least)) for array in arrays]
        # guard: kept-results-hold-little
        allowed = sum(size for _, size in lent + more) <= MOST_SHARED
        self._lent = lent + more * allowed
        return allowed


def _owner(array: Any) -> Any:
    """Return an object that lives as long as any view of the array."""
    if tensors.is_tensor(array):
        return array.untyped_storage()
    base = getattr(array, "base", None)
    return base if isinstance(base, type(array)) else array
