"""The calendars of the CF conventions, in which a coordinate counts its times."""

import re
from collections.abc import Mapping
from typing import Any

_ALIASES = {"gregorian": "standard", "365_day": "noleap", "366_day": "all_leap"}
_SINCE = re.compile(r" since +(\d+)-")
_REFORM = 1582  # the standard calendar is the Julian one until this year


def calendar_of(attrs: Mapping[str, Any]) -> str:
    name = str(attrs.get("calendar", "standard")).lower()
    return _ALIASES.get(name, name)


def same_calendar(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    names = {calendar_of(first), calendar_of(second)}
    # xarray writes the proleptic calendar for NumPy's dates.
    if names == {"standard", "proleptic_gregorian"}:
        years = (_SINCE.search(str(attrs.get("units"))) for attrs in (first, second))
        return all(year and int(year[1]) > _REFORM for year in years)
    return len(names) == 1
