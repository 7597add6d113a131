"""Arrays are combined by position, which is wrong where they hold one grid in two orders."""

from collections.abc import Mapping, Sequence

import numpy as np

from gapless._arrays.operands import Operand
from gapless._core.dtypes import Array
from gapless._core.spelling import in_python
from gapless._formats.metadata import Coordinate

_SHORT = {"latitude": "lat", "longitude": "lon"}


def require_one_order(operands: Sequence[Operand]) -> None:
    """Coordinates that differ in other ways, as those of two years do, may well be meant."""
    labelled = [one for one in operands if not isinstance(one.array, np.ndarray)]
    if len(labelled) < 2:
        return
    from gapless._formats import joined_grids  # slow to import

    seen: dict[tuple[str, int], list[tuple[Operand, Coordinate]]] = {}
    for operand in labelled:
        for name, label in _coordinates(operand).items():
            meant = _SHORT.get(name.casefold(), name.casefold())
            earlier = seen.setdefault((meant, len(label.values)), [])
            for other, wanted in earlier:
                values, expected = joined_grids.comparable(label, wanted)
                # guard: inputs-in-two-orders-are-refused
                if joined_grids.is_reordered(name, values, expected):
                    is_flipped = not joined_grids.is_reordered(name, values[::-1], expected)
                    raise _refusal(operand, other, name, values, expected, is_flipped)
            earlier.append((operand, label))


def _coordinates(operand: Operand) -> Mapping[str, Coordinate]:
    """Labels that cannot be read are no reason to refuse the numbers."""
    try:
        return operand.metadata.coordinates
    except (ValueError, TypeError, OverflowError, OSError):
        return {}


def _refusal(
    operand: Operand, other: Operand, name: str, values: Array, expected: Array, is_flipped: bool
) -> ValueError:
    index = ":, " * (operand.metadata.axes or ()).index(name) + "::-1"
    flipped = f"gapless.open(path).view[{index}]" if operand.stored else f"array[{index}]"
    way_on = f"Pass it as {flipped}." if is_flipped else "Reorder it with xarray's roll or sel."
    plain = (
        "To combine them as they are, pass one as a plain array: a DataArray's .data, or "
        "dask.array.from_array(gapless.open(path))."
    )
    return ValueError(
        f"{operand.name} has the {name!r} of {other.name} in another order, from {values[0]} and "
        f"not from {expected[0]}, so fn would combine values of different places. "
        + (in_python(f"{way_on} {plain}") or "Write it anew in the same order.")
    )
