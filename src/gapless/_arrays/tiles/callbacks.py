"""`before` and `after` for a group: the user's still see one tile at a time."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from gapless._arrays.cropping import Cropping, described, form
from gapless._arrays.geometry import Chunk, index_along, resized
from gapless._arrays.targets import label, parts_of
from gapless._arrays.tiles import groups
from gapless._arrays.tiles.first_results import FirstResults
from gapless._arrays.tiles.groups import Box, Group
from gapless._core import nests
from gapless._core.current import Current, running
from gapless._core.dtypes import Array, Layout, native
from gapless._core.markers import SKIP
from gapless._core.spelling import option
from gapless._frameworks import leaves, tensors


def _group() -> Group:
    assert running.item is not None
    assert isinstance(running.item._place, Group)
    return running.item._place


@contextlib.contextmanager
def _at(group: Group, box: Box, number: int) -> Iterator[Chunk]:
    """Make a tile the one that `gl.current()` describes, and that an error names."""
    outer, tiles, focus = running.item, group.plan.tiles, group.focus
    assert outer is not None
    index = groups.index_of(tiles, box, number)
    group.focus, tile = (box, [number]), tiles.chunk(index)
    running.item = Current(index, tile, outer._stage, outer._site)
    yield tile
    running.item, group.focus = outer, focus


class Before:
    """Returns the batches of a group, each a tuple of stacks, and notes their tiles in it."""

    def __init__(self, prepare: Callable[[tuple[Any, ...]], Any], first: FirstResults) -> None:
        self._prepare, self._first = prepare, first
        self._skipped = -1  # the last group that was left out altogether

    def __call__(self, slabs: tuple[Any, ...]) -> Any:
        group, batches = _group(), []
        for _, alike in itertools.groupby(
            self._tiles(group, slabs), lambda tile: _layouts(tile[1])
        ):
            while some := list(itertools.islice(alike, group.plan.batch)):
                numbers, tiles = zip(*some, strict=True)
                group.kept.append(list(numbers))
                batches.append(tuple(map(_stack, zip(*tiles, strict=True))))
                # guard: before-stops-at-the-batch-that-is-weighed
                if group.plan.probes and self._first.suits is not None:
                    return tuple(batches)
        # Otherwise the sums that it takes over may still cover some of it.
        # guard: skipped-group-delivers-what-it-carries
        if not batches and (not group.carried or self._skipped == group.index - 1):
            self._skipped = group.index
            return SKIP
        return tuple(batches)

    def _tiles(self, group: Group, slabs: tuple[Any, ...]) -> Iterator[tuple[int, Any]]:
        """A tile whose result is waiting to be placed has no arrays."""
        plan, first = group.plan, self._first
        for number in range(groups.count(group.computed)):
            if (index := groups.index_of(plan.tiles, group.computed, number)) in first.skipped:
                continue
            # A blend may need the tile again, after that result has been placed.
            if index in first.unplaced and not plan.blend:
                yield number, []
                continue
            with _at(group, group.computed, number) as tile:
                pairs = zip(tile.extents, group.extents, strict=True)
                parts = [slice(a.first - b.first, a.first - b.first + a.length) for a, b in pairs]
                # `before` may change its tile, which overlaps others.
                # guard: before-gets-copy-of-tile
                given = [_copy(s[index_along(s.ndim, tile.plan.axes, parts)]) for s in slabs]
                made = self._prepare(tuple(given))
            if made is not SKIP:
                # It may also refill what it returned.
                yield number, [x if any(x is y for y in given) else _copy(x) for x in made]
            elif plan.probes:
                first.skipped.add(index)


def _copy(array: Any) -> Any:
    copy = np.array(leaves.host_array(array), order="C")
    return tensors.as_tensor(copy) if tensors.is_tensor(array) else copy


def _layouts(arrays: Sequence[Any]) -> list[Any]:
    return [(tuple(array.shape), array.dtype) for array in arrays]


def _stack(arrays: Sequence[Any]) -> Any:
    hosts: list[Any] = [leaves.host_array(array) for array in arrays]
    stack = np.stack(hosts)
    return tensors.as_tensor(stack) if tensors.is_tensor(arrays[0]) else stack


class After:
    """Takes the results of a group's tiles by their indexes, and joins what `after` returns."""

    def __init__(self, after: Callable[[Any], Any], cropping: Cropping, exact: bool) -> None:
        """With `exact`, each result must have the length of its tile, unless it is a table."""
        self._after, self._cropping, self._exact = after, cropping, exact

    def __call__(self, results: Mapping[int, Any]) -> Any:
        group, made = _group(), list[dict[Any, Array] | None]()
        like, first = None, None
        for number in range(groups.count(group.own)):
            index = groups.index_of(group.plan.tiles, group.own, number)
            if index not in results:
                made.append(None)
                continue
            with _at(group, group.own, number) as tile:
                result, uncovered = results[index]
                like = self._after(result)
                made.append(parts := self._parts(like, tile, uncovered))
                self._require_alike(parts, first := parts if first is None else first)
        if like is None:
            return None
        axes = self._cropping.out_axes.of(keys := list(parts_of(like)))
        joined = [self._join(group, [m and m[key] for m in made], axes[key]) for key in keys]
        return nests.refill(like, joined)

    def _require_alike(self, parts: Mapping[Any, Array], first: Mapping[Any, Array]) -> None:
        if parts.keys() != first.keys():
            raise ValueError(
                f"after returned {form(list(parts))}, but the chunks before it gave "
                f"{form(list(first))}. Return one form."
            )
        for key, axes in self._cropping.out_axes.of(list(parts)).items() if parts else ():
            now, then = parts[key].shape, first[key].shape
            if resized(now, axes, [0] * len(axes)) != resized(then, axes, [0] * len(axes)):
                raise ValueError(
                    f"after returned {label('a result', key)} of shape {now}, which cannot be "
                    f"joined to an earlier one of shape {then}. Keep the axes that are not joined, "
                    "also where there are no rows."
                )

    def _parts(self, result: Any, tile: Chunk, uncovered: Any) -> dict[Any, Array]:
        parts, arrays = {} if result is None else parts_of(result), {}
        for key, part in parts.items():
            if leaves.on_gpu(part):
                raise TypeError("after returned an array on the GPU. Return a host array.")
            host = leaves.host_array(part)
            layout = None if host is None else Layout(host.shape, native(host.dtype))
            wanted = self._cropping.out_axes.of(list(parts))[key]
            shape, axes = described("after", key, part, layout, wanted)
            lengths = [shape[axis] for axis in axes]
            if self._exact and len(axes) == len(tile.extents) and lengths != tile.scaled_sides:
                raise ValueError(
                    f"after returned {label('a result', key)} of shape {shape} for a tile of "
                    f"{tuple(tile.scaled_sides)}. Keep those lengths, and pass "
                    f"{option('out_axis')} if it moves the axes, or a single one to make a table."
                )
            # `after` may refill what it returned.
            arrays[key] = np.array(host)
            # guard: after-leaves-what-no-tile-covers-zero
            if uncovered is not None and lengths == tile.scaled_sides:
                cuts_first = np.moveaxis(arrays[key], axes, range(len(axes)))
                cuts_first[leaves.host_array(uncovered)] = np.zeros((), arrays[key].dtype)
        return arrays

    def _join(self, group: Group, arrays: list[Any], axes: Sequence[int]) -> Array:
        found = [array for array in arrays if array is not None]
        if len(axes) < len(group.own):
            return np.concatenate(found, axes[0])
        tiles, like = group.plan.tiles, found[0]
        for number in [number for number, array in enumerate(arrays) if array is None]:
            tile = tiles.chunk(groups.index_of(tiles, group.own, number))
            arrays[number] = np.zeros(resized(like.shape, axes, tile.scaled_sides), like.dtype)
        for axis, along in zip(reversed(axes), reversed(group.own), strict=True):
            starts = range(0, len(arrays), len(along))
            arrays = [np.concatenate(arrays[at : at + len(along)], axis) for at in starts]
        return np.asarray(arrays[0])
