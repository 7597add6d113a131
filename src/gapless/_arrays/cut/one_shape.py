"""Lets an `fn` that takes one shape, or is compiled for each, be tried on a few rows."""

from typing import Any

from gapless._arrays.cut.subject import Subject
from gapless._arrays.cut.trials import Result, Trials, take
from gapless._arrays.geometry import Chunk, Extent
from gapless._arrays.harmless import NoTrial
from gapless._core import nests


class OneShape:
    """Stands for `fn`. It repeats the last row up to the usual length, and crops the result.

    That depends on the cut of this `number` only where `fn` does. A result that has no row for each
    position cannot be cropped, so a compiled `fn` then gets the rows as they are.
    """

    def __init__(self, subject: Subject, number: int, folds: bool) -> None:
        self._subject, self._number = subject, number
        self._cut = cut = subject.plan.cuts[number]
        self._usual = Extent(cut.low, cut.low + cut.step, cut.low, cut.high, 0)
        self._tools = Trials(subject.link, subject.apply, None, 0)
        self._can_crop = not folds
        self.compiled = False

    @property
    def fills(self) -> bool:
        return self._can_crop and (self._cut.padded or self.compiled)

    def __call__(self, chunks: Any) -> Any:
        apply, tools, axis = self._subject.apply, self._tools, self._cut.axis
        length = chunks[0].shape[axis]
        # guard: few-rows-keep-the-usual-shape
        if not self.fills or length >= self._usual.length:
            return apply(chunks)
        filled = (tools.filled(tools.block(x), axis, self._usual.length - length) for x in chunks)
        result = tools.link.compute(apply, tuple(map(tools.link.adapter.expose, filled)))
        if (cropped := self._cropped(result, length)) is not None:
            return cropped
        self._can_crop = False
        return apply(chunks)

    def _cropped(self, result: Any, length: int) -> Any:
        cut, plan = self._cut, self._subject.plan
        blocks = list(map(self._tools.block, nests.leaves(result)))
        chunk = Chunk(plan, (self._usual,) * len(plan.cuts))
        try:
            axes = self._subject.axes(chunk, Result(result, blocks), self._number)
        except NoTrial:
            return None
        if not chunk.trim(self._number).fits(blocks, axes):
            return None
        kept = slice(cut.scaled(length if plan.crop else length - cut.low - cut.high))
        return nests.refill(result, map(take, blocks, axes, [kept] * len(axes)))
