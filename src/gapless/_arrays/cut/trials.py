"""Extra calls of `fn`, on parts of a chunk that is still on the device."""

import contextlib
import copy
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any, NamedTuple, Self

import numpy as np

from gapless._arrays.cut.windows import Pieces, Span, Window
from gapless._arrays.download import Download, as_array
from gapless._arrays.geometry import Chunk, index_along, resized
from gapless._arrays.harmless import NoTrial
from gapless._core import nests
from gapless._core.current import Current, working_on
from gapless._core.dtypes import Shape
from gapless._engine.item import Item
from gapless._engine.link import DeviceLeaf, Link
from gapless._frameworks import leaves
from gapless._frameworks.muting import unwarned

_SHARES = 12  # of `memory`: the check has half, for three chunks' inputs and results


class Result(NamedTuple):
    """A copy of what `fn` returned, out of its reach."""

    form: Any
    leaves: list[Any]
    """Blocks, host arrays, and Python's numbers."""


class Sample(NamedTuple):
    """A chunk as it was before `fn` got it, and the result."""

    item: int
    chunk: Chunk
    inputs: list[Any]
    result: Result

    def span(self, number: int) -> Span:
        plan = self.chunk.plan
        return Span(plan.cuts[number], self.chunk.extents[number], plan.crop)


class Trials:
    """Uses only slices, `reshape`, `concatenate` and bytes, which work for every dtype."""

    def __init__(
        self, link: Link, apply: Callable[[Any], Any], merge: Callable[[Any, Any], Any] | None,
        memory: int,
    ) -> None:  # fmt: skip
        self.link, self._apply, self._merge, self._memory = link, apply, merge, memory
        self._on_host: list[bool] = []  # whether results are kept there, once one has been seen

    def applying(self, apply: Callable[[Any], Any]) -> Self:
        """Return trials of another function, whose results are kept where these are."""
        other = copy.copy(self)
        other._apply = apply
        return other

    def keep_result(self, value: Any) -> Result:
        """Like `keep`. But results of `map` that would crowd the device wait on the host."""
        if not self._on_host:
            crowds = nbytes_of(value) * _SHARES > self._memory and self._merge is None
            self._on_host.append(crowds and self.link.asynchronous)
        return (
            self._result(value, self.download(nests.leaves(value)))
            if self._on_host[0]
            else self.keep(value)
        )

    def keep(self, value: Any) -> Result:
        link = self.link
        found = [
            leaf.detach() if link.adapter.tracks_gradient(leaf) else leaf
            for leaf in nests.leaves(value)
        ]
        # guard: trial-gets-data-that-fn-has-not-changed
        copies = link.retain(Item(0, None, link=link), found)
        return self._result(value, [x.block if type(x) is DeviceLeaf else x for x in copies])

    def put(self, arrays: Any) -> list[Any]:
        """Upload host arrays, as a sample's inputs."""
        return self.keep(self.link.put(arrays)).leaves

    def _result(self, value: Any, kept: list[Any]) -> Result:
        if not kept or any(self.link.layout_of(as_array(leaf)) is None for leaf in kept):
            raise NoTrial
        return Result(nests.map_leaves(lambda _: 0, value), kept)

    def present(self, result: Result) -> Any:
        """Return a result as `fn` might have, without a copy."""
        operand = self.link.adapter.operand
        found = (leaf if self._is_plain(leaf) else operand(leaf) for leaf in result.leaves)
        return nests.refill(result.form, found)

    def call(self, inputs: Sequence[Any]) -> Result:
        """Run `fn` on copies of these blocks."""
        return self.keep_result(self._run(inputs))

    def _run(self, inputs: Sequence[Any]) -> Any:
        copies = tuple(map(self.link.adapter.expose, self.keep(list(inputs)).leaves))
        return self.link.compute(self._apply, copies)

    def on(self, sample: Sample, number: int, window: Window) -> Result:
        return self.call(self.windowed(sample, number, window))

    def windowed(self, sample: Sample, number: int, window: Window) -> list[Any]:
        axis = sample.chunk.plan.axes[number]
        return [self._window(block, axis, window) for block in sample.inputs]

    def block(self, leaf: Any) -> Any:
        """Return a real call's argument or result in a form that can be sliced, with no copy."""
        adapter = self.link.adapter
        if adapter.describe_contiguous(leaf) and not adapter.tracks_gradient(leaf):
            return leaf
        host = leaves.host_array(as_array(leaf))
        return self.link.adopt(leaf) if host is None else host

    def empty_like(self, block: Any, shape: Shape) -> Any:
        if self._stays_on_host(block):
            return np.empty(shape, block.dtype)
        return self.link.allocate(shape, self.link.adapter.layout(block).dtype)

    def workable(self, block: Any) -> Any:
        return block if self._is_plain(block) else self.link.adapter.workable(block)

    def is_count(self, block: Any) -> bool:
        return self.kind_of(block) in ("i", "u")

    def kind_of(self, block: Any) -> str | None:
        layout = self.link.layout_of(as_array(block))
        return None if layout is None else layout.dtype.kind

    def join(self, axis: int, *blocks: Any) -> Any:
        arrays = list(map(self.workable, blocks))
        return self.block(self._xp(arrays[0]).concatenate(arrays, axis=axis))

    def stretched(self, block: Any, axis: int, length: int) -> Any:
        """Return so many rows that end as the block does, with its repeats in front."""
        rest, repeats = length - block.shape[axis], block
        while repeats.shape[axis] < rest:
            repeats = self.join(axis, repeats, repeats)
        both = self.join(axis, take(repeats, axis, slice(max(0, rest))), block)
        return take(both, axis, slice(max(0, -rest), None))

    def filled(self, block: Any, axis: int, back: int, front: int = 0) -> Any:
        """Return the rows with so many repeats of the last behind, and of the first in front."""
        rows = self.workable(block)

        def repeated(edge: slice, count: int) -> Any:
            shape = resized(rows.shape, [axis], [count])
            return self._xp(rows).broadcast_to(take(rows, axis, edge), shape)

        parts = repeated(slice(1), front), rows, repeated(slice(-1, None), back)
        return self.block(self._xp(rows).concatenate(parts, axis=axis))

    def picked(self, block: Any, axis: int, pieces: Pieces) -> Any:
        shape, axis = tuple(block.shape), axis % len(block.shape)
        before, behind = shape[:axis], shape[axis + 1 :]
        apart = self.workable(block).reshape((*before, pieces.periods, pieces.period, *behind))
        kept = take(apart, axis + 1, slice(pieces.rows))
        return kept.reshape((*before, pieces.periods * pieces.rows, *behind))

    def combine(self, first: Result, second: Result) -> Result:
        merge = self._merge
        assert merge is not None
        pair = [self.present(Result(r.form, self.keep(r.leaves).leaves)) for r in (first, second)]
        return self.keep(self.link.compute(lambda pair: merge(*pair), pair))

    def total(self, sample: Sample, number: int, places: Sequence[int]) -> Result:
        """Combine the results of a chunk's parts, with no more copies than `reduce` makes."""
        link, merge, windows = self.link, self._merge, sample.span(number).parts(places)
        assert merge is not None
        parts = (link.private(self._run(self.windowed(sample, number, w))) for w in windows)
        total = next(parts)
        for part in parts:
            total = link.compute(functools.partial(merge, total), part)
        return self.keep(total)

    def differs(self, first: Any, second: Any) -> Any:
        """Return a number, on the device, that is 0 if one leaf begins with the other's bytes."""
        if not hasattr(first, "shape") or not hasattr(second, "shape"):
            return int(repr(first) != repr(second))
        if 0 in first.shape or 0 in second.shape:
            return int(tuple(first.shape) != tuple(second.shape))
        a, b = self._bytes(first), self._bytes(second)
        common = min(len(a), len(b))
        return (a[:common] ^ b[:common]).max()

    def start_download(self, arrays: Any) -> Download:
        return Download(self.link, arrays)

    def download(self, arrays: Any) -> Any:
        return Download(self.link, arrays).wait()

    @contextlib.contextmanager
    def at(self, item: int, chunk: Chunk) -> Iterator[Current]:
        """Let `fn` use `empty` and `current`, and give no warning about data that is made up."""
        current = Current(item, chunk, "compute", self.link)
        with working_on(current), np.errstate(all="ignore"), unwarned():
            yield current

    def _window(self, block: Any, axis: int, window: Window) -> Any:
        rows = take(block, axis, window.rows)
        if window.pieces:
            rows = self.picked(rows, axis, window.pieces)
        is_whole = not (window.front or window.back)
        return rows if is_whole else self.filled(rows, axis, window.back, window.front)

    def _bytes(self, leaf: Any) -> Any:
        flat = self.workable(leaf).ravel()
        return flat.view(self._xp(flat).uint8)

    def _xp(self, array: Any) -> ModuleType:
        """Never JAX's, which would copy each block, and compile for each shape."""
        return np if isinstance(array, np.ndarray) else self.link.adapter.arithmetic.xp

    def _is_plain(self, leaf: Any) -> bool:
        return self._stays_on_host(leaf) or not hasattr(leaf, "shape")

    def _stays_on_host(self, leaf: Any) -> bool:
        return isinstance(leaf, np.ndarray) and self.link.device.kind == "cuda"


def nbytes_of(value: Any) -> int:
    return sum(getattr(leaf, "nbytes", 0) for leaf in nests.leaves(value))


def take(array: Any, axis: int, part: slice) -> Any:
    return array[index_along(len(array.shape), [axis], [part])]


def thinned(array: Any, most: int, spared: int | None = None) -> Any:
    """Return about `most` elements for each position along `spared`, or in all, evenly spread."""
    shape = getattr(array, "shape", ())
    others = [axis for axis in range(len(shape)) if spared is None or axis != spared % len(shape)]
    size = math.prod(shape[axis] for axis in others)
    if size <= most:
        return array
    longest = max(others, key=lambda axis: shape[axis])
    # An odd stride meets every phase of a mosaic.
    return take(array, longest, slice(None, None, size // most | 1))
