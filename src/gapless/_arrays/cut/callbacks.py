"""Checks the cut of `before`, `fn` and `after` in a few chunks, while none of them is running."""

import dataclasses
import math
from collections.abc import Iterable, Sequence

from gapless._arrays.cut.chain import Chain
from gapless._arrays.cut.check import CutCheck
from gapless._arrays.cut.comparisons import GLANCE, LONGEST_GLANCE
from gapless._arrays.cut.review import Review
from gapless._arrays.cut.windows import Span
from gapless._arrays.geometry import Plan
from gapless._arrays.harmless import NoTrial, harmless
from gapless._arrays.keeper import Keeper, undone
from gapless._core.errors import DeviceError
from gapless._core.sizes import round_up
from gapless._engine.item import Item
from gapless._frameworks import agreement
from gapless._frameworks.state import Snapshot

_MOST_READS, _MOST_TRIES = 32, 4


class CallbackCheck:
    """`cuts` are the numbers of the plan's cuts to check."""

    def __init__(self, chain: Chain, cuts: Sequence[int]) -> None:
        self._chain, self._call, self._cuts = chain, chain.call, cuts
        self._fault_at = 0.0  # as a fraction of the chunks

    def run_first(self, review: Review | None) -> bool:
        """Check now if nothing can change, or if it would be too late afterwards. Say whether."""
        call, chain, first = self._call, self._chain, self._chain.inner.plan.chunk(0)
        urgent = call.overwritten or call.options.resume
        if not urgent and (call.wholes or not chain.is_inert):
            return False
        with harmless():
            if not call.link.decided:
                with undone(chain.initial), chain.at(0, first):
                    call.link.decide(Item(0, chain.prepare(call.read(first))))
            with call.link.scope():
                with undone(chain.state()) as state:
                    self._check(state)
                # guard: callbacks-in-place-are-reviewed-first
                if review is not None and call.overwritten:
                    review.run_on(chain)
        return True

    def run_last(self) -> bool:
        """Check once the real calls have been made, if they have changed nothing. Say whether."""
        if not self._chain.has_kept_no_state:
            return False
        # guard: last-calls-are-undone
        with harmless(), self._call.link.scope(), Keeper(self._chain.state()).undoing() as state:
            self._check(state)
        return True

    def _check(self, state: Snapshot) -> None:
        """Short chunks are cheap, but only the call's own can refuse it."""
        plan = self._chain.plan
        short = plan if state.compiled else self._shortened(plan)
        if short != plan:
            try:
                if self._passes(short, _spread(short.count), state) or not self._call.overwritten:
                    return
            except (NoTrial, DeviceError):
                raise
            except Exception:
                pass  # a fault to confirm, or a function that takes only some lengths
        first = [int(self._fault_at * plan.count)]
        others = range(plan.count) if self._call.overwritten else _spread(plan.count)
        self._passes(plan, dict.fromkeys([*first, *others]), state)

    def _shortened(self, plan: Plan) -> Plan:
        cuts, size = list(plan.cuts), max(1, math.prod(self._call.inputs[0].shape))
        for number in self._cuts:
            cut = cuts[number]
            rows = min(LONGEST_GLANCE, 4 * GLANCE * cut.length // size)
            least = round_up(max(4 * cut.unit, 2 * (cut.low + cut.high)), cut.unit)
            step = max(least, Span(cut, cut.extent(0), plan.crop).width(max(rows, least)))
            if not cut.padded and step <= cut.step // 2:
                cuts[number] = dataclasses.replace(cut, step=step)
        return dataclasses.replace(plan, cuts=tuple(cuts))

    def _passes(self, plan: Plan, indexes: Iterable[int], state: Snapshot) -> bool:
        """Try the chunks that vary. Return whether one of them was telling."""
        chain = self._chain
        check = CutCheck(
            chain.trials(), chain.subject(plan), self._cuts,
            combine=chain.combine, in_place=False, ahead=None, prompt=True, maker=chain.name,
        )  # fmt: skip
        tries = 0
        for index in indexes:
            arrays = self._call.read(chunk := plan.chunk(index))
            if not any(agreement.varies_along(a, x) for a in arrays for x in plan.axes):
                continue
            self._fault_at, tries = index / plan.count, tries + 1
            with chain.at(index, chunk):
                check.observe(chain.apply, arrays, state)
                check.finish()
            if state.change_to(state.again()):
                raise NoTrial
            if not check.active or tries == _MOST_TRIES:
                break
        return not check.active


def _spread(count: int) -> list[int]:
    """Return some indexes from all over, the middle first, where data is least often blank."""
    golden = (math.sqrt(5) - 1) / 2
    full = max(1, count - 1)  # the last chunk may be short
    return list(dict.fromkeys(int((0.5 + n * golden) % 1 * full) for n in range(_MOST_READS)))
