"""What the check of the cut takes a call of `fn` to be, under `batch`, `blend` and `finish`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from gapless._arrays.call import ChunkedCall
from gapless._arrays.cropping import OutAxes
from gapless._arrays.cut.trials import Result
from gapless._arrays.geometry import Chunk, Extent, Plan, lengths_along
from gapless._arrays.harmless import NoTrial
from gapless._arrays.targets import parts_of
from gapless._core import nests
from gapless._engine.link import Link
from gapless._frameworks.state import Snapshot

Compute = Callable[[Any], Any]


@dataclass(frozen=True)
class Subject:
    """A batch is one chunk with a further axis. A blended tile is all core, as all of it counts."""

    link: Link
    plan: Plan
    tiles: Plan
    """As the user knows them."""
    out_axes: OutAxes
    call: Compute
    blends: bool
    stacks: bool = False
    finish: Compute | None = None
    """It counts as a part of `fn`."""
    after: Compute | None = None

    @classmethod
    def of_tiles(cls, call: ChunkedCall) -> Self:
        """For calls on one tile at a time."""
        options, tiles, out_axes = call.options, call.tiles, call.out_axes
        plan = tiles
        # guard: blended-halos-are-checked-too
        if options.blend is not None:
            plan = replace(plan, cuts=tuple(replace(cut, low=0, high=0) for cut in plan.cuts))
        elif out_axes.only_tables:
            cuts = tuple(replace(cut, padded=False) for cut in plan.cuts)
            plan = replace(plan, cuts=cuts, crop=False)

        def alone(chunks: Any) -> Any:
            blocks: list[Any] = [call.link.adopt(chunk) for chunk in chunks]
            stacks = tuple(call.link.adapter.expose(block[None]) for block in blocks)
            return nests.map_leaves(lambda y: y[0], call.apply(stacks))

        apply, blends = alone if options.batch else call.apply, options.blend is not None
        return cls(call.link, plan, tiles, out_axes, apply, blends, finish=options.finish)

    @classmethod
    def of_batches(cls, call: ChunkedCall, after: Compute | None) -> Self:
        """For the real calls. `finish` is called again only if it has nothing to change."""
        subject = replace(cls.of_tiles(call), call=call.apply, after=after)
        if subject.finish and not Snapshot(subject.finish, shared=False, muted=True).inert:
            # It stands between `fn` and `out_axis` as `after` does, and cannot be asked.
            subject = replace(subject, finish=None).followed()
        if call.options.batch is None:
            return subject
        cuts = tuple(replace(cut, axis=cut.axis + (cut.axis >= 0)) for cut in subject.plan.cuts)
        each = subject.after
        return replace(
            subject, plan=replace(subject.plan, cuts=cuts, ndim=None), stacks=True,
            out_axes=subject.out_axes.shifted(),
            after=each and (lambda result: _by_rows(np.stack, each, result)),
        )  # fmt: skip

    def followed(self) -> Self:
        """Return it for results that go through something more before `out_axis` applies."""
        return replace(self, after=_unchanged)

    def apply(self, chunks: Any) -> Any:
        return self.call(chunks) if self.finish is None else self._finished(self.call(chunks))

    def chunk(self, place: Chunk) -> Chunk:
        whole = (Extent(0, extent.length, 0, 0, 0) for extent in place.extents)
        return Chunk(self.plan, tuple(whole) if self.blends else place.extents)

    def arguments(self, arrays: Any) -> Any:
        """Return one chunk of each input as `fn` takes them."""
        return tuple(array[None] for array in arrays) if self.stacks else arrays

    def axes(self, chunk: Chunk, result: Result, cut: int) -> list[int]:
        """Return the axis along which each leaf of a result of `map` is joined."""
        keys = list(parts_of(result.form))
        by_key = self.out_axes.of(keys, strict=self.after is None)
        axes = [by_key[key][cut % len(by_key[key])] for key in keys]  # a table has one
        if self.after is None:
            return axes
        # `out_axis` is for what `after` returns, and only `after` knows what other lengths mean.
        own = self.plan.cuts[cut]
        length = own.trim(chunk.extents[cut], self.plan.crop).length
        for number, (leaf, axis) in enumerate(zip(result.leaves, axes, strict=True)):
            ndim = len(leaf.shape)
            fits = {
                a % ndim for a in (axis, own.axis) if lengths_along(leaf.shape, [a]) == [length]
            }
            if len(fits) != 1:
                raise NoTrial
            axes[number] = fits.pop()
        return axes

    def observed(self, observe: Callable[[Compute], Any], compute: Compute) -> Any:
        """Let `observe` see `compute` with `finish`, and return the result without it."""
        if self.finish is None:
            return observe(compute)
        results = []

        def both(chunks: Any) -> Any:
            results.append(self.link.private(compute(chunks)))
            return self._finished(results[0])

        observe(both)
        return results[0]

    def _finished(self, result: Any) -> Any:
        copy, finish = self.link.private(result), self.finish
        assert finish is not None
        return _by_rows(self.link.xp.stack, finish, copy) if self.stacks else finish(copy)


def _unchanged(result: Any) -> Any:
    return result


def _by_rows(stack: Any, function: Callable[[Any], Any], result: Any) -> Any:
    rows = [function(nests.refill(result, row)) for row in zip(*nests.leaves(result), strict=True)]
    columns = zip(*map(nests.leaves, rows), strict=True)
    return nests.refill(rows[0], [stack(column) for column in columns])
