"""Numbers in names that may be one value in several parts: dates, 0p25 and 1e3.

Such a reading never sorts the names. It casts doubt on their order, or tells what is a gap.
"""

import contextlib
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from decimal import Decimal
from typing import Any, NamedTuple

from gapless._formats.slice_gaps import YEAR, is_even

Field = Sequence[re.Match[str]]  # the same part of each name

_STARTS = r"(?<![^/_ =,(\[-])"  # where a hyphen is a sign
# Y is a year in full, and j a day of the year.
_FORMS = (("Ymd", "dmY", "mdY"), ("Ym", "mY", "Yj"), ("ymd", "dmy", "mdy"), ("my",))
_MARKS = "-", "_", r"\.", " ", ""
_SIZES = [1920], [2000], [2048]
_LEAP_YEAR = timedelta(366)
_WEEK = timedelta(8)  # with a 29 February that the names' own year may lack


class Reading(NamedTuple):
    field: Field
    values: list[Any]

    @property
    def falls(self) -> list[int]:
        """The rows that it would put before the one above."""
        heads = (match.string[: match.start(1)] for match in self.field)
        rows = itertools.pairwise(zip(heads, self.values, strict=True))
        return [row for row, (a, b) in enumerate(rows, 1) if a[0] == b[0] and a[1] > b[1]]

    def covers(self, head: str) -> bool:
        """Tell whether this beginning of the first name ends within the value."""
        return self.field[0].start(1) < len(head) <= self.field[0].end(1)


def date_readings(stems: list[str]) -> list[Reading]:
    """Return those that are plausible, with the shortest span of time first."""
    return sorted(_with_years(stems) or _yearless(stems), key=_days)


def _with_years(stems: list[str]) -> list[Reading]:
    has_year = False
    for forms in _FORMS:
        is_short = forms[0].islower()
        found = [] if has_year and is_short else list(_dated(stems, forms))
        has_year |= bool(found) and not is_short
        if found := [(form, one) for form, one in found if len(set(one.values)) > 1]:
            usual = next((_days(one) for form, one in found if form == "ymd"), None)
            return [one for form, one in found if _is_date(form, one, usual)]
    return []


def _dated(stems: list[str], forms: Sequence[str]) -> Iterator[tuple[str, Reading]]:
    for form, mark in itertools.product(forms, _MARKS):
        digits = r"\d\d?" if mark == "-" or (mark and "Y" in form) else r"\d\d"
        year = YEAR if form[0] == "Y" else r"(?:19|20)\d\d"
        parts = {"Y": year, "y": r"\d\d", "m": digits, "d": digits, "j": r"\d{3}"}
        date = mark.join(f"(?P<{part.lower()}>{parts[part]})" for part in form)
        has_clock = not mark and {"Y", "d"} <= set(form)
        hour, rest = (r"(?P<h>\d\d)?", r"(?:\d\d){0,2}") if has_clock else ("", "")
        for field in _fields(stems, date + hour, rest) if not mark or form != "Yj" else ():
            with contextlib.suppress(ValueError):  # there is no such day
                yield form, Reading(field, list(map(_date, field)))


def _date(match: re.Match[str]) -> datetime:
    parts = {key: int(text) for key, text in match.groupdict().items() if text}
    year = parts["y"] + (0 if parts["y"] > 99 else 1900 if parts["y"] > 68 else 2000)  # as in POSIX
    if "j" in parts:
        return datetime.strptime(match[1], "%Y%j")
    return datetime(year, parts["m"], parts.get("d", 1)) + timedelta(hours=parts.get("h", 0))


def _days(reading: Reading) -> int:
    return int((max(reading.values) - min(reading.values)).days)


def _is_date(form: str, reading: Reading, usual: int | None) -> bool:
    """Any small numbers could be one. `usual` is the days that they span with the year first."""
    field, dates = reading
    years = sorted({int(match["y"]) for match in field})
    if form[0] == "Y" or not reading.falls:
        return form != "my" and years[0] > 9
    if _are_counts(field) and not _is_too_like_a_date(form, dates, years):
        return False
    most = 183 * len(dates) if usual is None else usual
    # A last part that begins at 0 or 1 is a count, unless the dates leave little room between them.
    if form == "my":
        most = 0 if years[0] < 2 and is_even(years) else 62 * len(dates)
    elif years[-1] < 2:
        most = 2 * len(dates)
    months = sorted(12 * date.year + date.month for date in dates)
    is_monthly = len(months) > 2 and is_even(months) and months[1] == months[0] + 1
    return "Y" in form or is_monthly or _days(reading) <= most


def _is_too_like_a_date(form: str, dates: list[datetime], years: list[int]) -> bool:
    """Counts in front of a year begin at 1 and hardly ever end at 12. Nor are there two.

    But 2048 behind a row and a column is a size.
    """
    months = {date.month for date in dates}
    if "Y" in form and years not in _SIZES and ("d" in form or min(months) > 1):
        return True
    return len(months) == 12 and years[0] > 12


def _yearless(stems: list[str]) -> Iterator[Reading]:
    """Yield days of several months that follow each other within a week, also into a new year."""
    for form, mark in itertools.product(("dm", "md"), _MARKS):
        for field in _fields(stems, mark.join(rf"(?P<{part}>\d\d)" for part in form)):
            try:
                days = [datetime(2000, int(match["m"]), int(match["d"])) for match in field]
            except ValueError:
                continue  # there is no such day, even in a leap year
            pairs = itertools.pairwise([max(days) - _LEAP_YEAR, *sorted(set(days))])
            first, *others = [day for last, day in pairs if day - last > _WEEK] or [min(days)]
            if min(days).month < max(days).month and not (others or _are_counts(field)):
                yield Reading(field, [first + (day - first) % _LEAP_YEAR for day in days])


def _are_counts(field: Field) -> bool:
    """Tell whether the parts form a full grid that begins with a count, or are one even number."""
    rows = {tuple(filter(None, match.groups()[1:])) for match in field}
    parts = [sorted(set(map(Decimal, part))) for part in zip(*rows, strict=False)]
    first = next((part for part in parts if len(part) > 1), parts[0])
    is_grid = math.prod(map(len, parts)) == len(rows) and first[-1] - first[0] < len(first)
    return is_grid or _is_series([Decimal("".join(row)) for row in rows])


def decimal_readings(stems: list[str]) -> Iterator[Reading]:
    for mark in "p,_":
        for field in _fields(stems, rf"((?:{_STARTS}-|(?<!{_STARTS}-))\d+){mark}(\d+)"):
            tails = {match[3] for match in field}
            # Decimals of several lengths have no zeros at their ends.
            if len(set(map(len, tails))) > 1 and any(re.search(".0$", tail) for tail in tails):
                continue
            values = [Decimal(f"{match[2]}.{match[3]}") for match in field]
            # Far more often, an underscore is between two numbers.
            if _is_series(values) or not (mark == "_" or _is_series(list(map(int, tails)))):
                yield Reading(field, values)
    for field in _fields(stems, r"(\d+(?:\.\d+)?)e([12]?\d)"):
        if not _are_counts(field):
            yield Reading(field, [Decimal(match[1]) for match in field])


def _is_series(values: Sequence[Any]) -> bool:
    """Any two values are evenly spaced."""
    return len(set(values)) > 2 and is_even(sorted(set(values)))


def _fields(stems: list[str], pattern: str, trailing: str = "") -> Iterator[Field]:
    """Yield the first match in each name, then the second. Group 1 is all of a match."""
    finder = re.compile(rf"(?<!\d)(?=({pattern}){trailing}(?!\d))", re.ASCII)
    return zip(*map(finder.finditer, stems), strict=False) if finder.search(stems[0]) else iter(())
