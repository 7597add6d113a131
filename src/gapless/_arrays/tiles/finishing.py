"""The `finish` option."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from gapless._arrays.cropping import Cropping, no_array
from gapless._arrays.geometry import Chunk, Extent, index_along, lengths_along, resized
from gapless._arrays.targets import label, parts_of
from gapless._arrays.tiles import canvases, groups
from gapless._arrays.tiles.finish_check import FinishCheck, Seam
from gapless._arrays.tiles.first_results import FirstResults
from gapless._arrays.tiles.sizing import TooHeavy
from gapless._core import nests
from gapless._core.current import Current, running, working_on
from gapless._core.dtypes import Shape
from gapless._core.markers import SKIP
from gapless._core.spelling import option
from gapless._engine.link import Link


class Finishing:
    """Runs `finish` on a part of the result. What no tile covers stays 0."""

    def __init__(
        self, link: Link, cropping: Cropping, finish: Any, has_after: bool, first: FirstResults,
        check: FinishCheck,
    ) -> None:  # fmt: skip
        self._link, self._cropping, self._finish = link, cropping, finish
        self._has_after, self._first, self._check = has_after, first, check

    def __call__(
        self, result: Any, place: Chunk, axes: Mapping[Any, Shape],
        uncovered: Callable[[], Any] | None, seam: Seam | None = None,
    ) -> Any:  # fmt: skip
        """`axes` are the cut axes of each part of the result."""
        if self._finish is None:
            return result
        first = self._first
        # guard: first-part-is-not-finished-again
        if first.finished is not None and _holds(place, first.finished[0]):
            (tile, kept), first.finished = first.finished, None
            made = self._around(result, place, axes, tile, kept)
        else:
            made = self._call(result, place, seam)
        if (weight := first.unfinished) is not None:
            first.unfinished, first.finished = None, (place, kept := self._kept(made))
            nbytes = sum(self._link.adapter.layout(block).nbytes for block in nests.leaves(kept))
            raise TooHeavy(weight._replace(finished=nbytes / max(1, math.prod(place.scaled_sides))))
        if uncovered is None and not self._has_after:
            return made
        blocks = parts_of(made := self._kept(made))
        if uncovered is not None:
            for key, block in blocks.items():
                self._zero(key, list(blocks), block, uncovered())
        return made

    def _call(self, result: Any, place: Chunk, seam: Seam | None = None) -> Any:
        adapter = self._link.adapter
        given = nests.map_leaves(lambda block: adapter.operand(adapter.compact(block)), result)
        cores = Chunk(place.plan, tuple(e._replace(low=0, high=0, pad=0) for e in place.extents))
        assert running.item is not None
        call = functools.partial(self._link.compute, self._finish, given)
        with working_on(Current(running.item._index, cores, "compute", self._link)) as current:
            made = self._check.observe(call, result, place.scaled_sides, current, seam)
        if made is SKIP:
            raise ValueError("finish returned gapless.SKIP. Skip a tile in before.")
        if made is not None and not self._has_after:
            self._require_cut_axes(parts_of(made), place.scaled_sides)
        return made

    def _require_cut_axes(self, parts: Mapping[Any, Any], sides: list[int]) -> None:
        for key, axes in self._cropping.out_axes.of(list(parts)).items():
            # It may be of any framework, and need not be a block yet.
            if (shape := getattr(parts[key], "shape", None)) is None:
                raise no_array("finish", key, parts[key])
            if not self._cropping.is_table(axes) and lengths_along(shape, axes) != sides:
                raise _moved(key, tuple(shape), tuple(sides))

    def _blocks(self, made: Any) -> dict[Any, Any]:
        blocks = {}
        for key, part in parts_of(made).items():
            if (block := self._link.adopt(part)) is None:
                raise no_array("finish", key, part)
            blocks[key] = block
        return blocks

    def _kept(self, made: Any) -> Any:
        # `finish` may refill what it returned, and may return a view that repeats elements.
        return nests.refill(made, map(self._link.adapter.snapshot, self._blocks(made).values()))

    def _around(
        self, result: Any, place: Chunk, axes: Mapping[Any, Shape], tile: Chunk, kept: Any
    ) -> Any:
        """Finish all but a tile, which has been finished into `kept`, and join the parts."""
        if not (rest := list(_outside(place, tile))):
            return kept
        link, blocks, wholes = self._link, parts_of(kept), {}
        out_axes = self._cropping.out_axes.of(list(blocks))
        for key, block in blocks.items():
            shape, dtype = link.adapter.layout(block)
            if lengths_along(shape, out_axes[key]) != tile.scaled_sides:
                raise _moved(key, shape, tuple(tile.scaled_sides))
            wholes[key] = link.allocate(resized(shape, out_axes[key], place.scaled_sides), dtype)

        def fill(part: Chunk, made: Any) -> None:
            views, blocks = _views(wholes, out_axes, place, part), self._blocks(made)
            wanted, found = (nests.map_leaves(self._described, one) for one in (views, blocks))
            # Broadcasting or a cast would hide the difference.
            if found != wanted:
                raise ValueError(
                    f"finish returned {', '.join(found.values())} where its first result led to "
                    f"expect {', '.join(wanted.values())}. Make it return one form and dtype, and "
                    "keep the cut axes."
                )
            for key, view in views.items():
                link.adapter.workable(view)[...] = link.adapter.workable(blocks[key])

        fill(tile, kept)
        for part in rest:
            views = _views(parts_of(result), axes, place, part)
            fill(part, self._call(nests.refill(result, views.values()), part))
        return nests.refill(kept, wholes.values())

    def _described(self, block: Any) -> str:
        shape, dtype = self._link.adapter.layout(block)
        return f"{dtype} {shape}"

    def _zero(self, key: Any, keys: list[Any], block: Any, marks: Any) -> None:
        link, shape = self._link, tuple(block.shape)
        for axes in self._cropping.candidates(key, keys):
            if self._cropping.is_table(axes):
                return None
            if lengths_along(shape, axes) == list(marks.shape):
                where = canvases.spread(
                    link, marks, tuple(a % len(shape) for a in axes), len(shape)
                )
                # guard: what-no-tile-covers-stays-zero
                return link.adapter.arithmetic.zero(link.adapter.workable(block), where)
        raise _moved(key, shape, tuple(marks.shape))


def _moved(key: Any, shape: Shape, sides: Shape) -> ValueError:
    return ValueError(
        f"finish returned {label('a result', key)} of shape {shape} for a part of {sides} along "
        f"the cut axes. Keep those, and pass {option('out_axis')} if it moves them."
    )


def _holds(place: Chunk, tile: Chunk) -> bool:
    pairs = zip(place.extents, tile.extents, strict=True)
    return all(outer.start <= inner.start and inner.stop <= outer.stop for outer, inner in pairs)


def _outside(place: Chunk, tile: Chunk) -> Iterator[Chunk]:
    """Cover what a tile leaves of a place with boxes."""
    for number, (outer, inner) in enumerate(zip(place.extents, tile.extents, strict=True)):
        for start, stop in ((outer.start, inner.start), (inner.stop, outer.stop)):
            if start < stop:
                own = Extent(start, stop, 0, 0, 0)
                yield Chunk(place.plan, (*tile.extents[:number], own, *place.extents[number + 1 :]))


def _views(
    blocks: Mapping[Any, Any], axes: Mapping[Any, Shape], place: Chunk, part: Chunk
) -> dict[Any, Any]:
    within = groups.part_within(place, part)
    return {key: one[index_along(one.ndim, axes[key], within)] for key, one in blocks.items()}
