"""Tells a program's set-up from its steady loop."""

import collections
from collections.abc import Hashable, Sequence

from gapless._diagnosis.profile import Work

_ONE_OFF = 5  # times the longest pause that follows
_LONG = 0.2  # of the time that follows


def loop_start(work: Sequence[Work]) -> int:
    """Return the index of the loop's first piece of work; 0 where no loop shows."""
    first = _first_round(work)
    return first + _after_warm_up(work[first:])


def _shape(work: Work) -> Hashable:
    return work.kind, work.name, work.nbytes


def _first_round(work: Sequence[Work]) -> int:
    """Find the first kernel that recurs, and the uploads that feed it."""
    times = collections.Counter(map(_shape, work))
    kernel = next((i for i, w in enumerate(work) if w.kind == "kernel" and times[_shape(w)] > 1), 0)
    later = {_shape(each) for each in work[kernel:]}
    rounds = max(3, times[_shape(work[kernel])])
    for index, each in enumerate(work[: len(work) // 2 + 1]):
        count = times[_shape(each)]
        feeds = (count > 1 and _shape(each) in later) or count >= rounds
        if (
            each.kind in ("upload", "memset")
            and feeds
            and (index < kernel or count > index - kernel + 2)
        ):
            return index
    return kernel


def _after_warm_up(work: Sequence[Work]) -> int:
    """Find the last pause in the first half that nothing later comes near: compiling, say."""
    pauses, until = [], work[0].start
    for each in work:
        pauses.append(each.start - until)
        until = max(until, each.end)
    longest = 0.0
    for index in reversed(range(len(work))):
        pause, left = pauses[index], until - work[index].start
        early = index <= len(work) // 2 and len(work) - index >= 8
        if early and pause > max(_ONE_OFF * longest, _LONG * left):
            return index
        longest = max(longest, pause)
    return 0
