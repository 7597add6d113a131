"""Telling a series of files that lacks one from a series whose numbers are simply uneven."""

import itertools
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from typing import Any, NamedTuple

YEAR = r"(?:1[89]\d\d|20\d\d|2100)"
_MONTH, _DAY, _SIXTY = "(0[1-9]|1[0-2])", r"(0[1-9]|[12]\d|3[01])", r"[0-5]\d"
# After a date, 0001 is more likely a count than a minute past midnight.
_CLOCK = rf"(?!00\d)[0-2]\d[-_.:h]?{_SIXTY}([-_.:m]?{_SIXTY}(\.?\d+)?)?"
_HOUR = rf"[t_ -]?{_CLOCK}|[0-2]\d({_SIXTY}){{0,2}}"
_DATE = rf"{YEAR}([-/]{_MONTH}|[-_./]?{_MONTH}[-_./]?{_DAY}({_HOUR})?)"
_EPOCH = r"1\d{9}(\d{3})*(\.\d+)?"
_TIME = re.compile(rf"(?<!\d)({_DATE}|{_EPOCH}|[0-2]\d[-:.]{_SIXTY}[-:.]{_SIXTY})$")
_TIME_OF_DAY = re.compile(rf"([01]\d|2[0-3])[-_.:h]?({_SIXTY})(?:[-_.:m]?({_SIXTY}))?(?!\d)")


class Column(NamedTuple):
    """One number of each name."""

    values: list[Any]
    heads: list[str]  # each name, up to the end of that number
    is_date: bool = False  # or a part of one

    def take(self, rows: Sequence[int]) -> "Column":
        return Column([self.values[row] for row in rows], [self.heads[row] for row in rows])

    @property
    def is_time(self) -> bool:
        return self.is_date or all(map(_TIME.search, self.heads))


def is_even(values: Sequence[Any]) -> bool:
    steps = set(_steps(values))
    return len(steps) == 1 and 0 not in steps


def missing_date(dates: Sequence[datetime]) -> int | None:
    """Do `first_gap` for dates. Only a nearly complete series with short holes has any."""
    known = sorted(set(dates))
    ends = all((date + timedelta(1)).day == 1 for date in known)
    numbers = [12 * date.year + date.month for date in known]
    is_monthly = (ends or len({date.day for date in known}) == 1) and 0 not in _steps(numbers)
    if not is_monthly:
        numbers = _periods(known) or [24 * date.toordinal() + date.hour for date in known]
    steps = _steps(numbers)
    step = min(steps)
    holes = [place for place, one in enumerate(steps, 1) if one > step]
    if not is_monthly and min(_steps(known)) <= timedelta(1):
        if step == 24 and all(date.weekday() < 6 for date in known):
            return None  # work rests on Sundays
        holes = [place for place in holes if not _is_left_out(known[place - 1], known)]
    if any(one % step or one > 4 * step for one in steps) or (len(holes) > 2 and is_even(holes)):
        return None
    missing = sum(steps[place - 1] // step - 1 for place in holes)
    is_complete = missing * (3 if is_monthly else 10) <= len(known)
    return dates.index(known[holes[0]]) if holes and is_complete else None


def _periods(known: Sequence[datetime]) -> list[int] | None:
    """Number periods of several days that begin anew each year, as MODIS's composites do."""
    length = Counter(_steps(known)).most_common(1)[0][0].days
    if length < 2:
        return None
    days = [date.timetuple().tm_yday - 1 for date in known]
    starts = range(days[0] % length, 365, length)
    if any(day not in starts for day in days) or len({date.hour for date in known}) > 1:
        return None
    return [date.year * len(starts) + day // length for date, day in zip(known, days, strict=True)]


def _is_left_out(before: datetime, known: Sequence[datetime]) -> bool:
    """Tell whether the next day is one that a climate model's year of 365 or 360 days lacks."""
    day = before + timedelta(1)
    return (day.month, day.day) == (2, 29) or (day.day == 31 and all(d.day < 31 for d in known))


def starts_again(stems: Sequence[str]) -> bool:
    """Tell whether the first number that varies may have passed 9999, or midnight."""
    start = len(os.path.commonprefix(stems).rstrip("0123456789"))  # noqa: RUF071
    clocks = [found for stem in stems if (found := _TIME_OF_DAY.match(stem, start))]
    if len(clocks) == len(stems):
        seconds = {3600 * int(one[1]) + 60 * int(one[2]) + int(one[3] or 0) for one in clocks}
        return _lie_across_the_end(sorted(seconds), 24 * 3600)
    counts = [re.split("[^0-9]", stem[start:], maxsplit=1)[0] for stem in stems]
    width, *others = set(map(len, counts))
    return (
        width > 2 and not others and _lie_across_the_end(sorted(set(map(int, counts))), 10**width)
    )


def _lie_across_the_end(values: Sequence[int], period: int) -> bool:
    if len(values) < 3:
        return False
    *steps, hole = sorted(map(int, _steps(values)))
    goes_on = steps[0] / 2 <= values[0] + period - values[-1] <= 2 * steps[-1]
    return goes_on and hole > 10 * steps[-1] and 3 * hole > period


def first_gap(columns: Sequence[Column]) -> int | None:
    """Return the first row before which one is missing. The rows are sorted and distinct."""
    if any(len(values) > 2 and set(_steps(sorted(values))) == {1} for values, *_ in columns):
        return None  # one number counts all the files, whatever the others do
    return min(_gaps(columns), default=None)


def _gaps(columns: Sequence[Column]) -> Iterator[int]:
    groups = [list(range(len(columns[0].values)))]
    for column in columns:
        values = column.values
        split = [
            [list(rows) for _, rows in itertools.groupby(group, values.__getitem__)]
            for group in groups
        ]
        runs = [[rows[0] for rows in group] for group in split]
        groups = list(itertools.chain.from_iterable(split))
        if column.is_time:
            continue
        # A count may go on from one folder to the next, or start again in each.
        if min(_steps(values)) > 0:
            runs = [list(range(len(values)))]
        yield from _short_runs(runs, values)
        for run in runs:
            yield from (run[place] for place in _holes([values[row] for row in run]))
        if len(runs[0]) == len(values) > 2 and is_even(values):
            return


def _short_runs(runs: list[list[int]], values: list[Any]) -> Iterator[int]:
    """Find where a run lacks a number that most have. The series may begin and end within one."""
    held = [tuple(values[row] for row in run) for run in runs]
    usual, count = Counter(held).most_common(1)[0]
    for run, own in zip(runs, held, strict=True):
        begins_late = run[0] == 0 and own == usual[-len(own) :]
        if 2 * count > len(runs) and set(own) < set(usual) and not begins_late:
            wrong = (row for row, value in zip(run, usual, strict=False) if values[row] != value)
            row = next(wrong, run[-1] + 1)
            if row < len(values):
                yield max(row, 1)


def _holes(values: list[Any]) -> list[int]:
    steps = _steps(values)
    if len(steps) < 2 or _is_even_clock(values):
        return []
    step = sorted(steps)[(len(steps) - 1) // 2]
    multiples = [round(one / step) for one in steps]
    # Decimals were rounded to be printed: thirds go 0.33, 0.67, 1.00.
    digit = min(getattr(value, "as_tuple", lambda: (0,))()[-1] for value in values)
    slack = min(10.0**digit, float(step) / 20) if digit < 0 else 0
    for one, multiple in zip(steps, multiples, strict=True):
        if multiple == 0 or abs(one - multiple * step) > 1.001 * slack * multiple:
            return []
    holes = [place for place, multiple in enumerate(multiples, 1) if multiple > 1]
    few_missing = 2 * (sum(multiples) - len(steps)) <= len(values)
    return holes if few_missing or 4 * len(holes) <= len(steps) else []


def _is_even_clock(values: list[Any]) -> bool:
    """1250, 1300, 1310 may be hours and minutes."""
    if not all(value >= 100 and value % 100 < 60 for value in values):
        return False
    return is_even([n // 10000 * 3600 + n // 100 % 100 * 60 + n % 100 for n in values])


def _steps(values: Sequence[Any]) -> list[Any]:
    return [b - a for a, b in itertools.pairwise(values)]
