"""Arrays are combined by position, which their own labels may show is wrong."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from gapless._arrays.operands import Operand
from gapless._core.dtypes import Array
from gapless._core.spelling import in_python
from gapless._formats.metadata import Coordinate, Metadata
from gapless._frameworks.libraries import is_a

_SHORT = {"latitude": "lat", "longitude": "lon"}
_AS_THEY_ARE = (
    "To combine them as they are, pass one as a plain array: a DataArray's .data, or "
    "dask.array.from_array(gapless.open(path))."
)


def require_one_order(operands: Sequence[Operand]) -> None:
    labelled = [one for one in operands if not isinstance(one.array, np.ndarray)]
    if len(labelled) > 1:
        _require_one_index(labelled)
        _require_one_order_of_axes(labelled)
        _require_one_grid(labelled)


def _require_one_index(operands: Sequence[Operand]) -> None:
    columns = [one for one in operands if is_a(one.array, "pandas", "Series")]
    for other, operand in itertools.combinations(columns, 2):
        # guard: series-in-two-orders-are-refused
        if _is_shuffled(operand.array.index, other.array.index):
            raise ValueError(
                f"{operand.name} has the index of {other.name} in another order, so fn would "
                "combine values of different rows. Pass it as series.reindex(other.index). To "
                "combine them as they are, pass one as series.to_numpy()."
            )


def _is_shuffled(index: Any, expected: Any) -> bool:
    if (len(index), index.nlevels) != (len(expected), expected.nlevels) or index.equals(expected):
        return False
    return bool(index.is_unique and index.isin(expected).all())


def _require_one_order_of_axes(operands: Sequence[Operand]) -> None:
    """Where the swapped axes differ in length, `fn` has to expect that, or fails by itself."""
    named = [(one, axes) for one in operands if (axes := _labels(one).axes)]
    for (other, wanted), (operand, axes) in itertools.combinations(named, 2):
        shared = {name for name in axes if axes.count(name) == wanted.count(name) == 1}
        mine = {name: n for name, n in zip(axes, operand.shape, strict=True) if name in shared}
        theirs = {name: n for name, n in zip(wanted, other.shape, strict=True) if name in shared}
        # guard: transposed-inputs-are-refused
        if list(mine) != list(theirs) and list(mine.values()) == list(theirs.values()):
            raise ValueError(
                f"{operand.name} has the axes {axes} and {other.name} has {wanted}, so fn would "
                "combine values of different places. "
                + (
                    in_python(f"Reorder one with xarray's transpose. {_AS_THEY_ARE}")
                    or "Write one anew in the other's order."
                )
            )


def _require_one_grid(labelled: Sequence[Operand]) -> None:
    """Coordinates that differ in other ways, as those of two years do, may well be meant."""
    from gapless._formats import joined_grids  # slow to import

    seen: dict[tuple[str, int], list[tuple[Operand, Coordinate]]] = {}
    for operand in labelled:
        for name, label in _labels(operand).coordinates.items():
            meant = _SHORT.get(name.casefold(), name.casefold())
            earlier = seen.setdefault((meant, len(label.values)), [])
            for other, wanted in earlier:
                values, expected = joined_grids.comparable(label, wanted)
                # guard: inputs-in-two-orders-are-refused
                if joined_grids.is_reordered(name, values, expected):
                    is_flipped = not joined_grids.is_reordered(name, values[::-1], expected)
                    raise _refusal(operand, other, name, values, expected, is_flipped)
            earlier.append((operand, label))


def _labels(operand: Operand) -> Metadata:
    """Labels that cannot be read are no reason to refuse the numbers."""
    try:
        return operand.metadata
    except (ValueError, TypeError, OverflowError, OSError):
        return Metadata()


def _refusal(
    operand: Operand, other: Operand, name: str, values: Array, expected: Array, is_flipped: bool
) -> ValueError:
    index = ":, " * (operand.metadata.axes or ()).index(name) + "::-1"
    flipped = f"gapless.open(path).view[{index}]" if operand.stored else f"array[{index}]"
    way_on = f"Pass it as {flipped}." if is_flipped else "Reorder it with xarray's roll or sel."
    return ValueError(
        f"{operand.name} has the {name!r} of {other.name} in another order, from {values[0]} and "
        f"not from {expected[0]}, so fn would combine values of different places. "
        + (in_python(f"{way_on} {_AS_THEY_ARE}") or "Write it anew in the same order.")
    )
