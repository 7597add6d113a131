"""A Zarr array outside any group keeps its times."""

import numpy as np
import pytest

import gapless as gl

xr = pytest.importorskip("xarray")
zarr = pytest.importorskip("zarr")
pytest.importorskip("cftime")

TIMES = {
    "days": xr.date_range("1999-12-30", periods=6),
    "months": xr.date_range("2000-01-01", periods=6, freq="MS"),
    "one": xr.date_range("2000-01-01", periods=1),
    "nanoseconds": xr.date_range("2020-01-01", periods=6, freq="1000000001ns"),
    "360_day": xr.date_range("2000-02-27", periods=6, calendar="360_day", use_cftime=True),
}


def copy(source, out):
    return gl.map(lambda x: x, source, out=out, device="cpu")


def saved(folder, time):
    values = np.arange(len(time) * 3.0).reshape(-1, 3)
    xr.DataArray(values, {"time": time}, ("time", "x"), "t").to_netcdf(folder / "in.nc")
    return folder / "in.nc"


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("kind", TIMES)
def test_xarray_decodes_the_same_times_after_a_bare_array(tmp_path, kind, version):
    source, bare = saved(tmp_path, TIMES[kind]), tmp_path / "bare.zarr"
    zarr.create_array(bare, shape=1, dtype="u1", zarr_format=version)
    assert copy(source, bare).attrs == {}
    copy(bare, tmp_path / "out.nc")
    expected = xr.load_dataarray(source)
    assert xr.load_dataarray(tmp_path / "out.nc").equals(expected)
    assert np.array_equal(zarr.open_array(bare), expected)


def test_a_group_has_its_times_only_as_a_coordinate(tmp_path):
    copy(saved(tmp_path, TIMES["months"]), f"{tmp_path}/out.zarr::t")
    found = xr.open_zarr(tmp_path / "out.zarr", consolidated=False).t
    assert np.array_equal(found.time, TIMES["months"])
    assert found.attrs == {}


def test_an_array_that_another_program_has_resized_claims_no_times(tmp_path):
    copy(saved(tmp_path, TIMES["months"]), tmp_path / "bare.zarr")
    zarr.open_array(tmp_path / "bare.zarr").resize((4, 3))
    assert not gl.open(tmp_path / "bare.zarr").metadata.coordinates
