"""Checks the real cuts and far rows where the run itself cannot be watched for that.

Callbacks work on other threads, `batch`, `blend` and `finish` work on groups of tiles, and in place
a fault must be found before the first write. So the rows are read a second time.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from gapless._arrays.cut import choice
from gapless._arrays.cut.border_check import BorderCheck
from gapless._arrays.cut.chain import Chain
from gapless._arrays.cut.gap_check import Lasting
from gapless._arrays.cut.one_shape import OneShape
from gapless._arrays.cut.overview import Overview
from gapless._arrays.cut.refusals import refusal
from gapless._arrays.cut.rereading import Offence, Rereading
from gapless._arrays.fold import Fold
from gapless._arrays.harmless import NoTrial, harmless
from gapless._arrays.keeper import Call, Keeper, Rivals
from gapless._core.errors import CutError
from gapless._engine.sinks import Sink


class Review(Lasting):
    """Of the `chains`, it takes the first that has kept no state. It raises its own refusal.

    `cuts` are the numbers of the plan's cuts to check. With `early`, its turn is at the first call.
    """

    def __init__(
        self, chains: Sequence[Chain], cuts: Sequence[int], rivals: Rivals, *,
        is_local: bool, early: bool,
    ) -> None:  # fmt: skip
        self._chains, self._call, self._cuts = chains, chains[0].call, cuts
        self._rivals = rivals._replace(code=())  # none of it runs meanwhile
        self._is_local, self._early, self._calls = is_local, early, 0
        self._items, self._has_the_end = range(self._call.tiles.count), True
        self._fold: Fold | None = None
        self.active = early or not self._call.overwritten

    def begin(self, run: range, sink: Sink) -> None:
        call = self._call
        self._fold = sink if isinstance(sink, Fold) else None
        self._has_the_end = run.stop == call.plan.count
        # A cluster's tasks share the work. Elsewhere it is done at once, so `resume` skips none.
        is_shared = not self._is_local and call.plan is call.tiles
        self._items = run if is_shared else range(call.tiles.count * self._has_the_end)

    def observe(self, compute: Callable[[Any], Any], chunks: Any, copies: Any = None) -> Any:
        self._calls += 1
        return compute(chunks)

    @property
    def has_work(self) -> bool:
        return self._early

    def proceed(self, keeper: Keeper, settle: Call, ended: bool) -> None:
        # guard: review-in-place-reads-no-results
        is_late = self._early and self._calls > 1
        if self._items and not is_late:
            settle()
            # guard: review-needs-an-fn-without-state
            if keeper.look():
                raise NoTrial
            if chain := next((one for one in self._chains if one.has_kept_no_state), None):
                self.run_on(chain)
        if self._early:
            self.stop()

    def run_on(self, chain: Chain) -> None:
        with harmless():
            keeper = Keeper(chain.state(), self._rivals)
            for number in self._cuts:
                if offence := self._along(chain, number, keeper):
                    sample, _, fault, rows = offence
                    subject = chain.inner, chain.combine, chain.name
                    raise CutError(refusal(*subject, sample, number, *fault, rows))

    def _along(self, chain: Chain, number: int, keeper: Keeper) -> Offence | None:
        call, fold = self._call, self._fold
        shape = OneShape(chain.inner, number, chain.combine is not None)
        shape.compiled = keeper.state.compiled
        trials = chain.trials(shape)
        kit = choice.kit_for(call, chain.subject(chain.plan), number, trials, shape, chain.combine)
        rereading = Rereading(call.read, True, trials, kit.borders, kit.examiner)
        at_cuts = None
        if choice.may_read_each_cut(call, kit.borders):
            at_cuts = BorderCheck(kit, rereading, None)
            total = functools.partial(chain.download, fold.total) if fold else None
            if offence := at_cuts.review(keeper, self._items, total):
                return offence
        picks, near = choice.picks_to_read(call, kit.borders, shape.fills)
        if not (picks and self._has_the_end):
            return None
        return Overview(kit, rereading, picks, near, at_cuts).review(keeper)
