"""How a saved group may differ from the same group computed by itself.

Its tiles may have stood in other batches, for which a GPU picks other kernels, and a blend may have
summed them in another order. What that does to a result is measured, not assumed.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from gapless._arrays.geometry import Plan
from gapless._arrays.tiles.groups import GroupPlan, neighbours
from gapless._core.dtypes import Array
from gapless._frameworks import agreement

_UNSEEN_FLIPS = 8  # values: so few may flip in one run and none in the next
_RARE = 0.01  # of the values that are not background
_NEAR = 3  # times as many values, and as far, as other batches are seen to move
_DEVIATIONS = 3  # standard ones, of a fair coin


def other_ways(plan: Plan, index: int) -> Iterator[tuple[int, int]]:
    """Yield where else a run to this group may have started, and with what batch."""
    if not isinstance(plan, GroupPlan):
        return
    if plan.blend:
        sweep = plan.sweep
        reached = -(-sum(neighbours(plan.tiles.cuts[sweep])) // plan.counts[sweep])
        # Any earlier start gives the same batches as the first of these.
        lead = min(reached + 1, index % plan.cuts[sweep].count)
        yield from ((start, plan.batch) for start in range(index - lead, index))
    if plan.batch > 1:
        yield index, 1


def with_batch(plan: Plan, batch: int | None) -> Plan:
    return replace(plan, batch=batch) if batch and isinstance(plan, GroupPlan) else plan


def are_few_flips(result: Array, saved: Array, marks: Array) -> bool:
    return int(np.count_nonzero(marks)) <= _UNSEEN_FLIPS and _are_flips(result, saved, marks)


def are_even_flips(result: Array, saved: Array, marks: Array) -> bool:
    """Rounding goes both ways, unlike a new threshold or limit."""
    rises = (agreement.numbers(result).real > agreement.numbers(saved).real)[marks]
    lean = abs(2 * np.count_nonzero(rises) - rises.size)
    # guard: flips-of-rounding-do-not-lean
    return bool(lean <= _DEVIATIONS * math.sqrt(rises.size)) and _are_flips(result, saved, marks)


def explains(result: Array, saved: Array, marks: Array, others: Sequence[Array]) -> bool:
    """Tell whether the marked values differ about as much as `others` do by rounding."""
    count, gap = 0, 0.0
    for other in others:
        moved = agreement.unequal(result, other)
        # guard: batch-statistics-are-no-rounding
        if _are_rare(agreement.apart(result, other, agreement.REDUCED_PRECISION), result):
            count = max(count, int(np.count_nonzero(moved)))
            gap = max(gap, agreement.magnitude(agreement.distance(result, other)))
    far = marks & ~(agreement.distance(result, saved) <= _NEAR * gap)
    is_as_common = count > 0 and np.count_nonzero(marks) <= _NEAR * count + _UNSEEN_FLIPS
    # guard: other-batches-excuse-no-more-than-they-move
    return bool(is_as_common) and are_few_flips(result, saved, far)


def _are_flips(result: Array, saved: Array, marks: Array) -> bool:
    """Tell whether the marks are close calls between labels, which may be floats."""
    new, old = agreement.numbers(result), agreement.numbers(saved)
    exchanged = np.isin(new[marks], old).all() and np.isin(old[marks], new).all()
    return bool(exchanged or not agreement.epsilon(saved.dtype)) and _are_rare(marks, saved)


def _are_rare(marks: Array, values: Array) -> bool:
    return bool(np.count_nonzero(marks) <= _RARE * np.count_nonzero(agreement.foreground(values)))
