"""Which of the checks that last to the end of a run a call can have, and afford."""

import sys
from collections.abc import Iterator

from gapless._arrays.call import ChunkedCall
from gapless._arrays.cut.border_check import MOST_UNJUDGED, BorderCheck
from gapless._arrays.cut.borders import Borders, are_affordable, picks_for, width_for
from gapless._arrays.cut.examiner import Examiner
from gapless._arrays.cut.gap_check import GapCheck
from gapless._arrays.cut.overview import Overview
from gapless._arrays.cut.rereading import Rereading
from gapless._arrays.cut.shelves import MOST_ON_A_SHELF
from gapless._arrays.cut.subject import Subject
from gapless._arrays.cut.trials import Trials
from gapless._arrays.fold import Combine


def gap_checks(
    call: ChunkedCall, subject: Subject, of_chunks: Trials, cuts: list[int],
    combine: Combine | None, is_local: bool,
) -> Iterator[GapCheck]:  # fmt: skip
    """Yield them for the axis along which chunks follow each other."""
    plan, memory = subject.plan, call.settings.memory or 0
    number = max(number for number, cut in enumerate(plan.cuts) if cut.count > 1)
    cut = plan.cuts[number]
    is_plain = call.plan is call.tiles and not (cut.padded or subject.finish)
    if not (number in cuts and cut.auto and is_plain):
        return
    row = max(1, call.settings.facts["chunk_bytes"] // (cut.low + cut.step + cut.high))
    trials = Trials(call.link, subject.apply, combine.merge if combine else None, sys.maxsize)
    borders = Borders(trials, plan, number, width_for(cut, row))
    common = trials, borders, Examiner(trials, subject, combine), combine
    rereading = at_cuts = None
    if not call.overwritten and call.settings.before is None:
        stable = all(operand.stable for operand in call.inputs)
        examiner = Examiner(of_chunks, subject, combine)
        rereading = Rereading(call.read, stable, of_chunks, borders, examiner)
    if are_affordable(borders, row):
        # A cluster's task counts once it has ended. Here each chunk that is written does.
        # guard: resumed-run-looks-back
        at_cuts = BorderCheck(*common, rereading, memory, MOST_UNJUDGED if is_local else 0)
        yield at_cuts
    if rereading and cut.count == plan.count and (picks := picks_for(borders, row, cut.count)):
        near = picks_for(borders, row, MOST_ON_A_SHELF)
        yield Overview(*common, rereading, memory, picks, near, at_cuts)
