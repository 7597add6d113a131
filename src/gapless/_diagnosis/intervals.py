"""Stretches of time, as pairs of seconds."""

from collections.abc import Iterable

Interval = tuple[float, float]


def merged(intervals: Iterable[Interval]) -> list[Interval]:
    """Return the same moments as sorted intervals that do not touch."""
    result: list[Interval] = []
    for start, end in sorted(intervals):
        if not result or start > result[-1][1]:
            result.append((start, end))
        elif end > result[-1][1]:
            result[-1] = (result[-1][0], end)
    return result


def covered(intervals: Iterable[Interval]) -> float:
    return sum((end - start for start, end in merged(intervals)), 0.0)
