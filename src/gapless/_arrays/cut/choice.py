"""Which of the checks that last to the end of a run a call can have, and afford."""

import sys
from collections.abc import Iterator

from gapless._arrays import planning
from gapless._arrays.call import ChunkedCall
from gapless._arrays.cut.border_check import MOST_UNJUDGED, BorderCheck
from gapless._arrays.cut.borders import (
    MOST_IN_A_CALL,
    MOST_PICKS,
    Borders,
    are_affordable,
    picks_for,
    width_for,
)
from gapless._arrays.cut.examiner import Examiner
from gapless._arrays.cut.gap_check import GapCheck, Kit
from gapless._arrays.cut.one_shape import OneShape
from gapless._arrays.cut.overview import Overview
from gapless._arrays.cut.rereading import Rereading
from gapless._arrays.cut.subject import Subject
from gapless._arrays.cut.trials import Trials
from gapless._arrays.fold import Combine
from gapless._arrays.geometry import Cut

_FEWEST_PICKS = 3
_CHUNKS_FOR_A_DEAR_PICK = 16


def gap_checks(
    call: ChunkedCall, subject: Subject, of_chunks: Trials, number: int, combine: Combine | None,
    is_local: bool,
) -> Iterator[GapCheck]:  # fmt: skip
    """Yield those that watch the real calls, for the plan's cut of this `number`."""
    shape = OneShape(subject, number, combine is not None)
    trials = Trials(call.link, shape, combine.merge if combine else None, sys.maxsize)
    kit = kit_for(call, subject, number, trials, shape, combine)
    borders, row = kit.borders, _row_bytes(call, kit.borders.cut)
    rereading = at_cuts = None
    if not call.overwritten and call.settings.before is None:
        stable, whole = all(operand.stable for operand in call.inputs), of_chunks.applying(shape)
        rereading = Rereading(call.read, stable, whole, borders, Examiner(whole, subject, combine))
    if _may_try_each_cut(borders, row):
        # A cluster's task counts once it has ended. Here each chunk that is written does.
        # guard: resumed-run-looks-back
        back = MOST_UNJUDGED if is_local else 0
        may_read = borders.stride == 1 or may_read_each_cut(call, borders)
        at_cuts = BorderCheck(kit, rereading, back if may_read else None)
        yield at_cuts
    if rereading and (picks := picks_for(borders, row, borders.cut.count)):
        yield Overview(kit, rereading, picks, picks_for(borders, row, MOST_IN_A_CALL), at_cuts)


def kit_for(
    call: ChunkedCall, subject: Subject, number: int, trials: Trials, shape: OneShape,
    combine: Combine | None,
) -> Kit:  # fmt: skip
    cut = subject.plan.cuts[number]
    borders = Borders(trials, subject.plan, number, width_for(cut, _row_bytes(call, cut)))
    examiner = Examiner(trials, subject, combine)
    return Kit(trials, borders, examiner, combine, shape, call.settings.memory or 0)


def may_read_each_cut(call: ChunkedCall, borders: Borders) -> bool:
    """With `blend`, the tiles end elsewhere than at the cuts, unless they have no halo."""
    cut, options = borders.cut, call.options
    decoded = [operand for operand in call.inputs if operand.is_decoded]
    # One thread would hold up what the device decodes.
    is_slow = decoded and call.link.asynchronous and not (options.before or call.overwritten)
    depth = max((2 * one.storage[cut.axis] for one in decoded if one.storage), default=0)
    # guard: blended-tiles-do-not-end-at-their-cuts
    overlaps = options.blend is not None and call.tiles.has_halo
    return not (is_slow or overlaps) and _may_try_each_cut(borders, _row_bytes(call, cut), depth)


def picks_to_read(call: ChunkedCall, borders: Borders, fills: bool) -> list[list[int]]:
    """Return those from all over, and those that are near each other.

    They are fewer where each must be decoded, or `fills` a call of the usual shape.
    """
    cut, most = borders.cut, MOST_PICKS
    if fills or any(operand.is_decoded for operand in call.inputs):
        most = min(most, max(_FEWEST_PICKS, borders.plan.count // _CHUNKS_FOR_A_DEAR_PICK))
    return [picks_for(borders, _row_bytes(call, cut), n, most) for n in (cut.count, MOST_IN_A_CALL)]


def _may_try_each_cut(borders: Borders, row: int, depth: int = 0) -> bool:
    """A chunk of the user's own may be so small that this would take most of the time."""
    # guard: given-chunk-gets-no-borders
    return borders.cut.auto and are_affordable(borders, row, depth)


def _row_bytes(call: ChunkedCall, cut: Cut) -> int:
    tile = planning.chunk_bytes(call.inputs, call.tiles.cuts, [one.step for one in call.tiles.cuts])
    return max(1, tile // (cut.low + cut.step + cut.high))
