"""Labelled arrays that hold one grid in two orders are not combined by position."""

import numpy as np
import pytest
from support import random_array

import gapless as gl
from gapless._arrays.operands import Operand

xr = pytest.importorskip("xarray")
pytest.importorskip("netCDF4")

DAYS = np.arange("2020-01-01", "2020-01-05", dtype="M8[D]").astype("M8[ns]")
GRID = {"time": DAYS, "lat": [50.0, 40.0, 20.0], "lon": np.arange(0, 360, 60)}
A = xr.DataArray(random_array((4, 3, 6), "f4"), GRID, list(GRID), name="t")
FROM_THE_WEST = A.assign_coords(lon=(A.lon + 180) % 360 - 180)


def difference(*arrays):
    return gl.map(np.subtract, *arrays, chunk=2, device="cpu")


def saved(path, array):
    array.to_netcdf(path)
    return path


@pytest.mark.parametrize(
    ("other", "words"),
    [
        (A[:, ::-1], r"'lat' of array 0 in another order.*\[:, ::-1\]"),
        (A[:, ::-1].rename(lat="latitude"), "'latitude' of array 0"),
        (A[::-1], "'time' of array 0"),
        (FROM_THE_WEST.sortby("lon"), "'lon' of array 0.*from -180 and not from 0.*roll"),
    ],
    ids=["flipped", "renamed", "backwards", "rolled"],
)
def test_one_grid_in_two_orders_is_refused(tmp_path, other, words):
    with pytest.raises(ValueError, match=words):
        difference(A, other)
    paths = saved(tmp_path / "a.nc", A), saved(tmp_path / "b.nc", other)
    with pytest.raises(ValueError, match=words):
        gl.reduce(lambda a, b: (a - b).sum(), *paths, device="cpu")


def test_a_whole_argument_is_compared_too():
    with pytest.raises(ValueError, match="'lat' of array 0"):
        difference(A, gl.whole(A[0, ::-1]))


def test_the_ways_on_lead_on(tmp_path):
    flipped = gl.open(saved(tmp_path / "b.nc", A[:, ::-1]))
    assert not difference(A, flipped.view[:, ::-1]).any()
    by_position = A.data - A.data[:, ::-1]
    assert np.array_equal(difference(A, A[:, ::-1].data), by_position)
    da = pytest.importorskip("dask.array")
    assert np.array_equal(difference(A, da.from_array(flipped)), by_position)


def test_coordinates_that_differ_in_other_ways_pass():
    later, south = DAYS + np.timedelta64(366, "D"), [-20.0, -10.0, 0.0]
    for other in (A.assign_coords(time=later), A.assign_coords(lat=south), FROM_THE_WEST):
        assert not difference(A, other).any()


def test_no_labels_are_read_beside_numpys_arrays(monkeypatch):
    monkeypatch.setattr(Operand, "metadata", property(lambda _: pytest.fail("it was read")))
    assert not difference(A.data, A.data).any()
    assert not difference(A, A.data).any()


def test_a_square_grid_with_its_axes_swapped_is_refused(tmp_path):
    square = A[..., :3]
    swapped = square.transpose("time", "lon", "lat")
    paths = saved(tmp_path / "a.nc", square), saved(tmp_path / "b.nc", swapped)
    for arrays in ((square, swapped), (square, gl.whole(swapped[0])), paths):
        with pytest.raises(ValueError, match=r"array 1 has the axes .*'lon', 'lat'.*transpose"):
            difference(*arrays)
    assert np.array_equal(difference(square, swapped.data), square.data - swapped.data)


def test_swapped_axes_of_unlike_lengths_are_left_to_fn():
    swapped = A.transpose("time", "lon", "lat")
    assert not gl.map(lambda a, b: a - b.swapaxes(1, 2), A, swapped, device="cpu").any()


def test_series_with_one_index_in_two_orders_are_refused():
    a = pytest.importorskip("pandas").Series([3.0, 1.0, 2.0], index=["x", "y", "z"])
    b = a.sort_values()
    with pytest.raises(ValueError, match=r"index of array 0 in another order.*reindex"):
        difference(a, b)
    assert not difference(a, b.reindex(a.index)).any()
    assert not difference(a, a.set_axis(["y", "z", "later"])).any()
    assert not difference(a.set_axis([[0, 0, 1], [0, 1, 0]]), a).any()
    assert difference(a, b.to_numpy()).tolist() == [2, -1, -1]


STATIONS = ["Oslo", "Bergen", "Tromsø", "Alta"]
TEXT_WRITERS = {
    "strings.nc": {},
    "characters.nc": {"format": "NETCDF4_CLASSIC"},
    "classic.nc": {"format": "NETCDF3_64BIT"},
    "two.zarr": {"zarr_format": 2, "consolidated": False},
    "three.zarr": {"zarr_format": 3, "consolidated": False},
}


@pytest.mark.parametrize("name", TEXT_WRITERS)
def test_names_in_two_orders_are_refused(tmp_path, name):
    array = A.rename(time="station").assign_coords(station=np.array(STATIONS, object))
    paths = [tmp_path / f"{number}_{name}" for number in range(2)]
    for one, path in zip((array, array.sortby("station")), paths, strict=True):
        (one.to_netcdf if name.endswith(".nc") else one.to_zarr)(path, **TEXT_WRITERS[name])
    assert not difference(array, paths[0]).any()
    for first in (array, paths[0]):
        with pytest.raises(ValueError, match="'station' of array 0 in another order"):
            difference(first, paths[1])
    with pytest.raises(ValueError, match="'station' in another order"):
        gl.open(paths)
