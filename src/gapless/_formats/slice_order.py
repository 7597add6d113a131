"""The order of a series of files, from their names alone.

The names must be alike but for their numbers, which are compared from left to right.
"""

import itertools
import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Any, NoReturn

from gapless._formats.slice_gaps import Column, first_gap, is_even, missing_date, starts_again
from gapless._formats.slice_readings import date_readings, decimal_readings

_SUFFIX = re.compile(r"(\.ome)?\.[a-z]\w*$")
# A hyphen is a sign only where it could not be joining the number to a word.
_NUMBER = re.compile(r"((?:(?<![^/_ =,(\[-])[-+])?[0-9]+(?:\.[0-9]+)*(?:e[-+][0-9]{1,3})?)")
_COUNTED = re.compile(r"(.*?)([ _.-]*\(?)([0-9]+)(\)?)", re.DOTALL)
_BARE_POINT = re.compile(r"(?<![^/_ =,(\[+-])\.(?=[0-9])")
_WAY_ON = "Pass a list of the paths in the order that you want, or a narrower pattern."


def in_order(names: Sequence[str]) -> list[str]:
    """Sort the names. Raise if their order is open to doubt, or one seems to be missing."""
    names = sorted(names)
    if len(names) < 2:
        return names
    stems = _number_the_first(list(map(_stem, names)))
    columns = _columns(names, stems)
    keys = [tuple(column.values[row] for column in columns) for row in range(len(names))]
    rows = sorted(range(len(names)), key=keys.__getitem__)
    for a, b in itertools.pairwise(rows):
        if keys[a] == keys[b]:
            _ambiguous(names[a], names[b], "have the same number")
    names, columns = [names[row] for row in rows], [column.take(rows) for column in columns]
    stems = [stems[row] for row in rows]
    dates = date_readings(stems)
    for reading in (*dates, *decimal_readings(stems)):
        # guard: names-with-two-readings-are-refused
        for row in reading.falls:
            _ambiguous(names[row - 1], names[row], "may hold dates or decimals in another order")
    if dates:
        columns = [one._replace(is_date=dates[0].covers(one.heads[0])) for one in columns]
    _require_one_order(names, columns)
    if starts_again(stems):
        _ambiguous(names[-1], names[0], "may follow one another, if the count or day began again")
    gap = (missing_date(dates[0].values) if dates else None) or first_gap(columns)
    # guard: gap-in-slices-is-refused
    if gap is not None:
        raise ValueError(
            f"A slice is missing between {names[gap - 1]!r} and {names[gap]!r}: the other numbers "
            "are evenly spaced. Restore it, or pass a list of the paths to stack them as they are."
        )
    return names


def numbering(name: str) -> tuple[tuple[str, ...], tuple[Decimal | str, ...]]:
    """Return the words of a name without its suffix, and the numbers between them."""
    parts = _NUMBER.split(_stem(name))
    numbers = (text if text.count(".") > 1 else Decimal(text) for text in parts[1::2])
    return tuple(parts[::2]), tuple(numbers)


def _ambiguous(one: str, other: str, cause: str) -> NoReturn:
    raise ValueError(
        f"The order of the slices is ambiguous: {one!r} and {other!r} {cause}. {_WAY_ON}"
    )


def _stem(name: str) -> str:
    stem = _SUFFIX.sub("", name.casefold()).replace("\N{MINUS SIGN}", "-")
    return _BARE_POINT.sub("0.", stem)


def _number_the_first(stems: list[str]) -> list[str]:
    """Give "scan" the number that it has in front of "scan_1", or of "scan (2)"."""
    if len({len(_NUMBER.findall(stem)) for stem in stems}) == 1:
        return stems
    counted = [match for match in map(_COUNTED.fullmatch, stems) if match]
    numbered = {}
    for match in sorted(counted, key=lambda match: int(match[3]), reverse=True):
        bare, opening, number, closing = match.groups()
        # File managers call the second of a name 2.
        first = int(number == "2" and opening.endswith((" ", "(")))
        numbered[bare] = f"{bare}{opening}{first}{closing}"
    return [numbered.get(stem, stem) for stem in stems]


def _columns(names: list[str], stems: list[str]) -> list[Column]:
    """Return the parts in which the names differ."""
    rows = [_NUMBER.split(stem) for stem in stems]
    for name, row in zip(names, rows, strict=True):
        if len(row) != len(rows[0]):
            _ambiguous(names[0], name, "are not numbered in the same way")
    columns = []
    for place, texts in enumerate(zip(*rows, strict=True)):
        if len(set(texts)) > 1:
            heads = ["".join(row[: place + 1]) for row in rows]
            parts = _numbers(names, texts) if place % 2 else [_letters(names, texts)]
            columns += [Column(values, heads) for values in parts if len(set(values)) > 1]
    return columns


def _letters(names: list[str], texts: Sequence[str]) -> list[Any]:
    """Letters count as numbers if they follow one another, as the rows of a plate do."""
    start = next(n for n in itertools.count() if len({text[n : n + 1] for text in texts}) > 1)
    codes = [ord(text[start : start + 1] or "\0") for text in texts]
    alike = len({text[start + 1 :] for text in texts}) == 1
    if not alike or max(codes) - min(codes) >= len(set(codes)):
        other = next(name for name, text in zip(names, texts, strict=True) if text != texts[0])
        _ambiguous(names[0], other, "differ in more than their numbers")
    return codes


def _numbers(names: list[str], texts: Sequence[str]) -> list[list[Any]]:
    """Return one list of values, or one for each part of a number such as 1.2.10."""
    if all(text[0] == "-" for text in texts) and any(not text.strip("-0") for text in texts):
        _ambiguous(names[0], names[-1], "have a hyphen that may or may not be a sign")
    parts = [text.split(".") for text in texts]
    width = max(map(len, parts))
    if width == 1 or (width == 2 and not _counts_after_the_point(names, texts)):
        return [[Decimal(text) for text in texts]]
    filled = [part + ["0"] * (width - len(part)) for part in parts]
    return [list(map(Decimal, column)) for column in zip(*filled, strict=True)]


def _counts_after_the_point(names: list[str], texts: Sequence[str]) -> bool:
    """Tell 1.9, 1.10, 1.11 from 0.25, 0.5, 0.75."""
    if not all(re.fullmatch(r"[0-9]+\.[0-9]+", text) for text in texts):
        return False
    pairs = {text: tuple(map(int, text.split("."))) for text in sorted(texts)}
    counted = sorted(pairs, key=pairs.__getitem__)
    neighbours = list(itertools.pairwise(counted))
    steps = [pairs[b][1] - pairs[a][1] for a, b in neighbours if pairs[a][0] == pairs[b][0]]
    disputed = [(a, b) for a, b in neighbours if Decimal(a) >= Decimal(b)]
    if not disputed:
        # The order is the same either way, but 1.003 to 2.001 is no gap in a count.
        restarts = len({pairs[b][1] for a, b in neighbours if pairs[a][0] != pairs[b][0]}) == 1
        return restarts and set(steps) == {1} and not is_even(sorted(map(Decimal, pairs)))
    if 0 in steps or any(re.search(r"\.0[0-9]", text) for text in texts):
        return False
    # Decimals of several lengths have no zeros at their ends.
    padded, dense = any(re.search(r"\.[0-9]+0$", text) for text in texts), max(steps) <= 2
    if padded != dense:
        one, other = (names[texts.index(text)] for text in disputed[0])
        _ambiguous(one, other, "may have decimals, or a second number after a point")
    return dense


def _require_one_order(names: list[str], columns: list[Column]) -> None:
    """A measured value in front of the files' own count would shuffle them."""
    if is_even(sorted(set(columns[0].values))) or columns[0].is_time:
        return
    for values in (column.values for column in columns[1:]):
        falls = [row for row in range(1, len(values)) if values[row] < values[row - 1]]
        if falls and is_even(sorted(values)):
            _ambiguous(names[falls[0] - 1], names[falls[0]], "have numbers that disagree about it")
