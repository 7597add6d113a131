"""Whether the values of several files are in one unit."""

import re
from collections.abc import Iterable

from gapless._formats import length_units
from gapless._formats.locations import Location

AS_THEY_ARE = (
    "To join them as they are, pass dask.array.stack or concatenate of "
    "dask.array.from_array(gapless.open(file))."
)
_SPELLINGS = {
    "k": r"(deg(rees?)?_?)?k(elvins?)?",
    "degc": r"(deg(rees?)?_?|°)c(elsius)?|celsius",
    "%": r"percent",
    "count": r"counts",
}
_FACTOR = re.compile(r"(/?)([^\W\d]+|°\w*|%)(?:\^|\*\*)?([-+]?\d+)?[ *.]*")
_MEGA = re.compile(r"\bM(W|Pa|J|V|Hz|eV|g|m)(?![A-Za-z])")


def require_one_unit(stated: Iterable[tuple[Location, str]], is_stacked: bool) -> None:
    """Different variables may have their own, if they are stacked or come from one file."""
    firsts: dict[str | None, tuple[Location, str]] = {}
    for location, units in stated:
        first, wanted = firsts.setdefault(location.name if is_stacked else None, (location, units))
        # guard: members-in-other-units-are-refused
        if location.path != first.path and not _are_alike(units, wanted):
            raise ValueError(
                f"{location} has the units {units!r}, unlike {first.path.name}, which has "
                f"{wanted!r}, and gapless converts none. Convert one, or if both mean the same, "
                f"give them one 'units' attribute. {AS_THEY_ARE}"
            )


def _are_alike(one: str, other: str) -> bool:
    # Case counts only where it tells mega from milli.
    one, other = (_MEGA.sub(r"mega\1", text).casefold().strip() for text in (one, other))
    bare = {re.sub(r"[ *^]|(?<!\d)\.|\.(?!\d)", "", text) for text in (one, other)}
    return len(bare) == 1 or _factors(one) == _factors(other)


def _factors(text: str) -> list[tuple[str, int]]:
    """Return each unit of a product with its power, or the text if it is no plain product."""
    text = re.sub(r" */ *", "/", re.sub(r"\b(deg(?:rees?)?) +", r"\1_", text))
    if _FACTOR.sub("", text):
        return [(text, 1)]
    found = _FACTOR.findall(text)
    return sorted((_name(word), int(power or 1) * (-1 if per else 1)) for per, word, power in found)


def _name(word: str) -> str:
    names = (name for name, spellings in _SPELLINGS.items() if re.fullmatch(spellings, word))
    return next(names, None) or length_units.name_of(word)
