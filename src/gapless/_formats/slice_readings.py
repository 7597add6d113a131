"""Numbers in names that may be one value in several parts: dates, 0p25 and 1e3.

Each way to read them is a `Reading`, in which the names sort by their numbers from left to right.
"""

import contextlib
import datetime
import enum
import math
import re
from collections.abc import Iterator, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

from gapless._formats.slice_gaps import date_numbers, is_even, is_nearly_even

Field = Sequence[re.Match[str]]  # the same part of each name


class Fit(enum.IntEnum):
    """How well the values make a series."""

    LOOSE = 0
    NEARLY_EVEN = 1
    EVEN = 2


class Reading(NamedTuple):
    stems: list[str]
    fit: Fit
    dates: Sequence[datetime.date] = ()
    """One for each name, if the names differ in nothing else."""

    @property
    def order(self) -> list[int]:
        keys = [list(map(int, re.findall("[0-9]+", stem))) for stem in self.stems]
        words = [re.split("[0-9]+", stem) for stem in self.stems]
        return sorted(range(len(keys)), key=lambda row: list(zip(words[row], keys[row])))  # noqa: B905


def date_readings(stems: list[str]) -> list[Reading]:
    return _ranked(stems, _as_dates(stems))


def decimal_readings(stems: list[str]) -> list[Reading]:
    """Each respells one number of the names."""
    return _ranked(stems, _as_decimals(stems))


def _ranked(stems: list[str], found: Iterator[tuple[Reading, Fit]]) -> list[Reading]:
    """Add the reading that takes the names as they are, and put the best fit first."""
    plain, rivals, fits = Reading(stems, Fit.EVEN), [], []
    for one, fit_of_parts in found:
        if one.order != plain.order:
            rivals.append(one)
            fits.append(fit_of_parts)
        elif one.fit >= max(fit_of_parts, Fit.NEARLY_EVEN):  # it tells better what is a gap
            rivals.append(one)
    plain = plain._replace(fit=min(fits, default=Fit.LOOSE))
    return sorted([*rivals, plain], key=lambda one: -one.fit)


def _as_dates(stems: list[str]) -> Iterator[tuple[Reading, Fit]]:
    """Yield each reading, and how well its parts fit as separate numbers. Y is a year in full."""
    has_year = False
    for forms in (("Ymd", "dmY", "mdY"), ("Ym", "mY"), ("ymd", "dmy", "mdy"), ("my",)):
        is_short = forms[0].islower()
        found = [] if has_year and is_short else list(_dated(stems, forms))
        has_year |= bool(found) and not is_short
        found = [(field, dates) for field, dates in found if len(set(dates)) > 1]
        for field, dates in found:
            is_sparse = (max(dates) - min(dates)).days > 366 * len(dates)
            fit = Fit.LOOSE if is_sparse else _fit(date_numbers(sorted(set(dates))))
            # Any two small numbers could be a month and a year.
            if forms != ("my",) or (fit is Fit.EVEN and len({date.month for date in dates}) > 1):
                texts = [f"{date:%Y%m%d}" for date in dates]
                alone = len(set(_respelled(field, [""] * len(field)))) == 1
                reading = Reading(_respelled(field, texts), fit, dates if alone else ())
                yield reading, _fit_as_counts(field) if is_short else Fit.LOOSE
        if found:
            return


def _dated(stems: list[str], forms: Sequence[str]) -> Iterator[tuple[Field, list[datetime.date]]]:
    for form in forms:
        for mark in ("-", "_", r"\.", " ", ""):
            digits = "[0-9]{1,2}" if mark == "-" or (mark and "Y" in form) else "[0-9]{2}"
            parts = {"Y": "(?:19|20)[0-9]{2}", "y": "[0-9]{2}", "m": digits, "d": digits}
            date = mark.join(f"(?P<{part.lower()}>{parts[part]})" for part in form)
            clock = "(?:[0-9]{2}){0,3}" if not mark and {"Y", "d"} <= set(form) else ""
            for field in _fields(stems, date, clock):
                with contextlib.suppress(ValueError):  # there is no such day
                    yield field, list(map(_date, field))


def _date(match: re.Match[str]) -> datetime.date:
    year = int(match["y"])
    century = 0 if year > 99 else 1900 if year > 68 else 2000  # as in POSIX
    return datetime.date(century + year, int(match["m"]), int(match.groupdict().get("d", 1)))


def _fit_as_counts(field: Field) -> Fit:
    """01_02_03 may be three counts, or a time of day, whose first part changes least."""
    parts = [sorted({int(match[n]) for match in field}) for n in range(2, field[0].re.groups + 1)]
    spreads = [part[-1] - part[0] + 1 for part in parts]
    is_grid = len(parts) > 2 and min(spreads) > 1 and math.prod(spreads) == len(_digits(field))
    if is_grid or (parts[-1][0] <= 1 and spreads == list(map(len, parts))):
        return Fit.EVEN
    is_clock = 5 * spreads[0] < spreads[-1] and parts[-1][-1] < 60
    return Fit.NEARLY_EVEN if is_clock or is_even(sorted(_digits(field))) else Fit.LOOSE


def _digits(field: Field) -> set[int]:
    return {int("".join(match.groups()[1:])) for match in field}


def _as_decimals(stems: list[str]) -> Iterator[tuple[Reading, Fit]]:
    for mark in "p,_":
        for field in _fields(stems, f"([0-9]+){mark}([0-9]+)"):
            tails = {match[3] for match in field}
            is_padded = len(set(map(len, tails))) == 1
            if is_padded and len({match[2] for match in field}) == 1 and mark == "_":
                continue  # a count, which needs no other reading
            # Decimals of several lengths have no zeros at their ends.
            if not is_padded and any(re.search(".0$", tail) for tail in tails):
                continue
            reading = _valued(field, [Decimal(f"{match[2]}.{match[3]}") for match in field])
            counts = sorted(set(map(int, tails)))
            # Far more often, an underscore is between two numbers.
            if reading.fit is Fit.EVEN or mark != "_":
                yield reading, Fit.EVEN if _fit(counts) is Fit.EVEN else Fit.LOOSE
    for field in _fields(stems, r"[0-9]+(?:\.[0-9]+)?e(?:[0-9]|[12][0-9])"):
        yield _valued(field, [Decimal(match[1]) for match in field]), Fit.LOOSE


def _valued(field: Field, values: list[Decimal]) -> Reading:
    places = max(len(f"{value:f}".partition(".")[2]) for value in values)
    texts = [f"{value:.{places}f}" for value in values]
    return Reading(_respelled(field, texts), _fit(sorted(set(values))))


def _fit(values: Sequence[Any]) -> Fit:
    """A few values may fit by chance."""
    if len(values) > 2 and is_even(values):
        return Fit.EVEN
    return Fit.NEARLY_EVEN if len(values) > 3 and is_nearly_even(values) else Fit.LOOSE


def _fields(stems: list[str], pattern: str, trailing: str = "") -> Iterator[Field]:
    """Yield the first match in each name, then the second. Group 1 is all of a match."""
    finder = re.compile(f"(?<![0-9])(?=({pattern}){trailing}(?![0-9]))")
    return zip(*map(finder.finditer, stems), strict=False) if finder.search(stems[0]) else iter(())


def _respelled(field: Field, texts: Sequence[str]) -> list[str]:
    pairs = zip(field, texts, strict=True)
    return [one.string[: one.start(1)] + text + one.string[one.end(1) :] for one, text in pairs]
