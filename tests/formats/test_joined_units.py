"""Values in different units are not joined."""

import h5py
import numpy as np
import pytest

import gapless as gl

xr = pytest.importorskip("xarray")
zarr = pytest.importorskip("zarr")

X = np.arange(12, dtype="f4").reshape(4, 3)


def saved(folder, units, suffix="nc"):
    paths = [folder / f"part{number}.{suffix}" for number in range(len(units))]
    for number, (path, unit) in enumerate(zip(paths, units, strict=True)):
        attrs = {} if unit is None else {"units": unit}
        if suffix == "nc":
            time = np.datetime64("2000-01-01", "ns") + (np.arange(4) + 9 * number).astype("m8[D]")
            xr.DataArray(X + number, {"time": time}, ("time", "x"), "t", attrs).to_netcdf(path)
        elif suffix == "zarr":
            zarr.create_array(path, data=X + number, attributes=attrs)
        else:
            with h5py.File(path, "w") as file:
                file.create_dataset("t", data=X + number).attrs.update(attrs)
    return paths


@pytest.mark.parametrize("join", ["stack", "concat"])
@pytest.mark.parametrize("suffix", ["nc", "h5", "zarr"])
def test_other_units_are_refused_with_a_way_on(tmp_path, suffix, join):
    paths = saved(tmp_path, [None, "K", "degC"], suffix)
    for given in (paths, tmp_path / "part*"):
        with pytest.raises(ValueError, match=r"part2.*'degC', unlike part1.*'K'.*dask\.array"):
            gl.open(given, join=join)
    da = pytest.importorskip("dask.array")
    every = da.stack([da.from_array(gl.open(path)) for path in paths])
    assert np.array_equal(gl.map(lambda x: x, every, device="cpu"), [X, X + 1, X + 2])


@pytest.mark.parametrize(
    "units",
    [
        ("mW m-2", "MW m-2"), ("m s-1", "m s-2"), ("m/s", "m s"), ("hPa", "Pa"), ("1", "%"),
        ("1.5 m", "15 m"), ("C", "degC"), ("days since 2000-01-01", "days since 2001-01-01"),
    ],
)  # fmt: skip
def test_units_that_look_alike_may_differ(tmp_path, units):
    with pytest.raises(ValueError, match="has the units"):
        gl.open(saved(tmp_path, units, "h5"))


@pytest.mark.parametrize(
    "units",
    [
        ("K", "kelvin", "degK", "Kelvin", None, ""),
        ("degC", "Celsius", "degrees_Celsius", "°C", "deg C", "degree_C"),
        ("m s-1", "m/s", "m s**-1", "M/S", "meters / second", "m.s^-1"),
        ("kg m-2 s-1", "kg/m2/s", "kg s-1 m-2", "kg/m^2/s"),
        ("%", "percent"),
    ],
)
def test_spellings_of_one_unit_are_joined_with_their_times(tmp_path, units):
    pytest.importorskip("cftime")
    paths = saved(tmp_path, units)
    gl.map(lambda x: x, gl.open(paths, join="concat"), out=tmp_path / "all.nc", device="cpu")
    expected = xr.concat(list(map(xr.load_dataarray, paths)), "time")
    assert xr.load_dataarray(tmp_path / "all.nc").equals(expected)
