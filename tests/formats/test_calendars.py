"""Files whose times are in one calendar are joined in time, however they spell it."""

import numpy as np
import pytest

import gapless as gl

netcdf4 = pytest.importorskip("netCDF4")


@pytest.mark.parametrize(
    ("first", "second", "year", "is_same"),
    [
        (None, "gregorian", 2001, True),
        ("365_day", "noleap", 2001, True),
        ("366_day", "all_leap", 2001, True),
        ("Gregorian", "STANDARD", 2001, True),
        ("standard", "proleptic_gregorian", 2001, True),
        ("proleptic_gregorian", "proleptic_gregorian", 1001, True),
        ("standard", "proleptic_gregorian", 1001, False),
        ("standard", "julian", 2001, False),
        ("noleap", "360_day", 2001, False),
    ],
)
def test_times_are_joined_only_in_one_calendar(tmp_path, first, second, year, is_same):
    paths = [tmp_path / "a.nc", tmp_path / "b.nc"]
    for path, calendar, day in zip(paths, (first, second), (1, 3), strict=True):
        with netcdf4.Dataset(path, "w") as file:
            file.createDimension("time", 2)
            file.createVariable("x", "f4", ("time",))[:] = np.ones(2)
            time = file.createVariable("time", "f8", ("time",))
            time[:], time.units = [0, 1], f"days since {year}-01-0{day}"
            time.setncatts({"calendar": calendar} if calendar else {})
    assert gl.open(paths, join="concat").spacing == ({"time": (1, "days")} if is_same else {})
