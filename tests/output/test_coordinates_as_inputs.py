"""Coordinates go with the array that they came with, unless the call reads them."""

import h5py
import numpy as np
import pytest

import gapless as gl

da = pytest.importorskip("dask.array")
xr = pytest.importorskip("xarray")
zarr = pytest.importorskip("zarr")
pytest.importorskip("h5netcdf")

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata", "ignore:Failed to open")

TIMES = np.array([3.0, 5.0, 11.0, 12.0])
OLD = xr.DataArray(np.ones((4, 2)), {"time": TIMES, "x": [0.5, 1.5]}, ("time", "x"))
NEW = xr.DataArray(np.arange(4.0), {"time": TIMES + 100}, "time")


def opened(path):
    return zarr.open_group(path, mode="r") if path.suffix == ".zarr" else h5py.File(path)


def through_a_link(path):
    (link := path.with_stem("link")).symlink_to(path)
    return f"{link}::time"


WAYS = {
    "path": lambda path: f"{path}::time",
    "link": through_a_link,
    "view": lambda path: gl.open(f"{path}::time").view[:4],
    "list": lambda path: gl.open([f"{path}::time"], join="concat"),
    "library": lambda path: opened(path)["time"],
    "dask": lambda path: da.from_array(opened(path)["time"]) + 0,
}


@pytest.fixture(params=[".zarr", ".h5", ".nc"])
def path(request, tmp_path):
    path = tmp_path / f"a{request.param}"
    gl.map(lambda x: x, OLD, out=f"{path}::t", device="cpu")
    return path


@pytest.mark.parametrize("way", WAYS)
def test_coordinates_that_the_call_reads_stay(path, way):
    times = WAYS[way](path)
    gl.map(np.add, NEW, times, out=f"{path}::t", device="cpu")
    found = opened(path)
    assert np.array_equal(found["time"], TIMES)
    assert np.array_equal(found["time_1"], NEW["time"])
    assert np.array_equal(found["t"], NEW.data + TIMES)


@pytest.mark.parametrize("resume", [False, True])
def test_coordinates_that_are_read_whole_stay(path, resume):
    def shifted(x, times):
        return x + times[0]

    times = gl.whole(f"{path}::time")
    gl.map(shifted, NEW.data, times, out=f"{path}::t", resume=resume, device="cpu")
    found = opened(path)
    assert np.array_equal(found["time"], TIMES)
    assert np.array_equal(found["t"], NEW.data + 3)


def test_a_result_shares_the_coordinates_that_it_was_computed_from(path):
    options = {"device": "cpu", "out": gl.output(f"{path}::t", axes=["time"])}
    gl.map(np.negative, f"{path}::time", **options)
    found = opened(path)
    assert np.array_equal(found["time"], TIMES)
    assert np.array_equal(found["t"], -TIMES)
