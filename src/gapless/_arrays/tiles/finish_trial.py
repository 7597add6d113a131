"""Tries `finish` on a few positions of the first result, before any group is finished.

gapless chooses the parts that `finish` gets, so one that looks beyond a position would give a
result that depends on `memory`. The trial also shows how large finished results are.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gapless._arrays.cropping import Cropping
from gapless._arrays.download import Download
from gapless._arrays.geometry import Chunk, index_along, lengths_along
from gapless._arrays.targets import parts_of
from gapless._arrays.tiles.sizing import TRIAL_SIDE
from gapless._core import nests
from gapless._core.current import Current, running
from gapless._core.dtypes import Array, Layout
from gapless._core.errors import CutError, DeviceError
from gapless._core.spelling import option
from gapless._engine.link import Link
from gapless._frameworks import agreement
from gapless._frameworks.muting import muted
from gapless._frameworks.state import Snapshot

TOLERATED = 1 / 8  # of the values, since rounding may turn a close call between two labels


def try_finish(
    link: Link, cropping: Cropping, finish: Any, tile: Chunk, result: Any, with_state: bool
) -> float | None:
    """Return the bytes that `finish` leaves for a position, or None if it cannot be asked.

    `result` is a nest of blocks whose first axis counts tiles.
    """
    if finish is None:
        return 0
    # guard: finish-with-state-is-not-tried
    if not (with_state or Snapshot(finish, shared=False, most_bytes=0, muted=True).inert):
        return None
    outer = running.item
    assert outer is not None
    running.item = current = Current(outer._index, tile, "compute", link)
    try:
        positions, whole, again, part, swaps = _calls(link, cropping, finish, tile, result)
    except (DeviceError, MemoryError):
        raise
    except Exception:
        return None  # If it is a mistake, the real call will name it.
    finally:
        running.item = outer
    if not current._asked and not any(map(_disagreement, whole, again)):
        # guard: finish-must-treat-each-position-by-itself
        for difference in filter(None, map(_disagreement, whole, part)):
            raise CutError(looks_beyond(difference))
    # guard: finish-may-not-swap-the-cut-axes
    if swaps:
        raise ValueError(
            f"{option('finish')} swaps the cut axes, so each part would be turned where it lies. "
            f"Pass the axes that they become as {option('out_axis')}, or keep their order."
        )
    return sum(array.nbytes for array in whole) / positions


def call_aside(link: Link, finish: Any, blocks: Any) -> Any:
    """Make a call that is not for the result. It may change the blocks."""
    with muted(), np.errstate(all="ignore"):
        return link.compute(finish, nests.map_leaves(link.adapter.operand, blocks))


def _calls(
    link: Link, cropping: Cropping, finish: Any, tile: Chunk, result: Any
) -> tuple[int, list[Array], list[Array], list[Array], bool]:
    """Return a window's positions, and what is made of it, of it again, and of its corner.

    Last comes whether the cut axes change places. A table has no positions to compare, so its
    window is the whole tile.
    """

    def made_of(blocks: Sequence[Any]) -> Any:
        return call_aside(link, finish, nests.refill(result, map(link.adapter.snapshot, blocks)))

    def arrays(made: Any) -> list[Array]:
        return [np.array(leaf) for leaf in Download(link, nests.leaves(made)).wait()]

    parts, found = parts_of(result), []
    for key, block in parts.items():
        shape, dtype = link.adapter.layout(block)
        axes = cropping.axes(key, list(parts), Layout(tuple(shape[1:]), dtype), tile)
        if cropping.is_table(axes):
            made = arrays(made_of([block[0] for block in parts.values()]))
            return max(1, math.prod(tile.scaled_sides)), made, made, made, False
        found.append((block[0], axes))
    lengths = [found[0][0].shape[axis] for axis in found[0][1]]
    sides = [min(TRIAL_SIDE, length) for length in lengths]
    starts = [(length - side) // 2 for length, side in zip(lengths, sides, strict=True)]

    def finished(sides: Sequence[int]) -> Any:
        slices = [slice(start, start + side) for start, side in zip(starts, sides, strict=True)]
        return made_of(
            [block[index_along(len(block.shape), axes, slices)] for block, axes in found]
        )

    corner = [-(-side // 2) for side in sides]
    whole, again, part = (arrays(finished(each)) for each in (sides, sides, corner))
    swaps = len(sides) > 1 and _swaps(cropping, finished, sides, whole)
    return max(1, math.prod(sides)), whole, again, part, swaps


def _swaps(
    cropping: Cropping, finished: Callable[[list[int]], Any], sides: list[int], whole: list[Array]
) -> bool:
    """Square parts, as most are, would not show it. `whole` is what was made of these `sides`."""
    oblong = [max(min(side, 2), side - number) for number, side in enumerate(sides)]
    parts = parts_of(finished(oblong))
    out_axes = cropping.out_axes.of(list(parts), strict=False)
    for (key, part), array in zip(parts.items(), whole, strict=False):
        lengths = lengths_along(getattr(part, "shape", ()), out_axes[key])
        if lengths != oblong and Counter(lengths) == Counter(oblong):
            return lengths_along(array.shape, out_axes[key]) == sides
    return False


def _disagreement(whole: Array, corner: Array) -> str | None:
    if whole is corner or whole.ndim != corner.ndim or whole.dtype != corner.dtype:
        return None
    common = tuple(slice(min(pair)) for pair in zip(whole.shape, corner.shape, strict=True))
    first, second = np.asarray(whole[common]), np.asarray(corner[common])
    marks = differences(first, second)
    many = np.count_nonzero(marks) > TOLERATED * marks.size
    return agreement.describe(first, second, marks) if many else None


def differences(first: Array, second: Array) -> Array:
    """Mark where two finished results differ by more than rounding."""
    # A product on the GPU may work in half precision, whatever its dtype.
    coarse = agreement.rounding([first.dtype, np.dtype("f2")])
    relative = coarse if agreement.epsilon(first.dtype) else 0
    marks = agreement.apart(first, second, relative)
    if relative:
        small = agreement.tamed(first, second)
        # guard: dead-pixel-hides-no-fault-of-finish
        marks |= agreement.apart(small[0], small[1], relative)
    return marks


def looks_beyond(difference: str) -> str:
    return (
        f"The result of {option('finish')} depends on the part that it gets: the same positions, "
        f"in a larger part and in a smaller one, gave {difference}. It must treat each position by "
        "itself, and gets no batch axis, so check the axis that it works along. Do what needs "
        "neighbours in fn, or in a second gapless.map."
    )
