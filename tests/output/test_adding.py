"""A result that joins a store or a file leaves all else in it readable."""

import os

import h5py
import numpy as np
import pytest

import gapless as gl
from gapless._formats.hdf5 import in_place as hdf5_in_place

netCDF4 = pytest.importorskip("netCDF4")
xr = pytest.importorskip("xarray")

X = np.random.default_rng(0).integers(0, 5, (8, 6, 10)).astype("f4")
DAYS = np.datetime64("2020-01-01", "ns") + np.arange(8) * np.timedelta64(1, "D")
CLIMATE = xr.Dataset(
    {"t": (("time", "lat", "lon"), X, {"units": "K"})},
    {"time": DAYS, "lat": np.linspace(-50, 50, 6), "lon": np.arange(10.0)},
    {"title": "a run"},
)
STORES = {
    "2.zarr": lambda path: CLIMATE.to_zarr(path, zarr_format=2),
    "3.zarr": lambda path: CLIMATE.to_zarr(path, zarr_format=3),
    "a.nc": lambda path: CLIMATE.to_netcdf(path, engine="netcdf4"),
    "unlimited.nc": lambda path: CLIMATE.to_netcdf(path, engine="netcdf4", unlimited_dims=["time"]),
    "classic.nc": lambda path: CLIMATE.to_netcdf(path, format="NETCDF4_CLASSIC"),
    "netcdf.h5": lambda path: CLIMATE.to_netcdf(path, engine="h5netcdf"),
}

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata", "ignore:Failed to open")


def write(out, array=X, fn=lambda x: x, **options):
    return gl.map(fn, array, out=out, **{"device": "cpu", "chunk": 4} | options)


def load(path):
    if path.suffix == ".zarr":
        return xr.load_dataset(path, engine="zarr")
    found = xr.load_dataset(path, engine="netcdf4")
    xr.testing.assert_equal(found, xr.load_dataset(path, engine="h5netcdf"))
    return found


@pytest.fixture(params=STORES)
def store(request, tmp_path):
    STORES[request.param](tmp_path / request.param)
    return tmp_path / request.param


def test_a_result_shares_the_dimensions_of_its_input(store):
    for codec in ("default", "gzip"):
        write(gl.output(f"{store}::twice", compression=codec), f"{store}::t", lambda x: x * 2)
        xr.testing.assert_identical(
            load(store), CLIMATE.assign(twice=(CLIMATE.t * 2).drop_attrs(deep=False))
        )


def test_a_result_without_names_gets_dimensions_of_its_own(store):
    write(f"{store}::first")
    write(f"{store}::second", X[:5, 0])
    found = load(store)
    xr.testing.assert_identical(found[["t"]], CLIMATE)
    assert np.array_equal(found["first"], X)
    assert np.array_equal(found["second"], X[:5, 0])


def test_the_coordinates_of_other_arrays_are_not_replaced(store):
    with pytest.raises(ValueError, match="a dimension"):
        write(f"{store}::lat", f"{store}::t", pytest.fail)
    xr.testing.assert_identical(load(store), CLIMATE)


def test_a_scale_is_replaced_only_if_no_dataset_has_it(tmp_path):
    write(tmp_path / "y.h5::t", CLIMATE.t)
    with pytest.raises(ValueError, match="a dimension"):
        write(tmp_path / "y.h5::lat", fn=pytest.fail)
    write(tmp_path / "y.h5::t")
    assert np.array_equal(write(tmp_path / "y.h5::lat"), X)


def test_an_axis_with_other_coordinates_gets_another_name(store):
    moved = CLIMATE.t[:4].assign_coords(lon=CLIMATE.lon + 0.5)
    write(f"{store}::moved", moved)
    found = load(store)
    xr.testing.assert_identical(found[["t"]], CLIMATE)
    xr.testing.assert_equal(found["moved"], moved.rename(time="time_1", lon="lon_1"))


def test_a_given_name_that_means_another_axis_is_refused(store):
    with pytest.raises(ValueError, match="has a 'lat' already"):
        write(gl.output(f"{store}::b", axes=("time", "lon2", "lat")), resume=True)
    xr.testing.assert_identical(load(store), CLIMATE)


@pytest.mark.parametrize("name", ["new.zarr", "new.nc"])
def test_a_new_store_gets_the_coordinates(tmp_path, name):
    bands = CLIMATE.t.assign_coords(lat=list("abcdef"))
    out = gl.output(f"{tmp_path / name}::t", attrs={"_FillValue": np.float32(3)})
    write(out, bands)
    xr.testing.assert_equal(load(tmp_path / name).t, bands.where(bands != 3))


@pytest.mark.parametrize("name", ["new.zarr", "new.nc"])
def test_a_slash_in_a_label_makes_no_group(tmp_path, name):
    write(f"{tmp_path / name}::t", CLIMATE.t.rename(lat="q (1/A)"))
    assert np.array_equal(load(tmp_path / name).t["q (1_A)"], CLIMATE.lat)


def test_a_member_with_an_unknown_codec_keeps_no_result_out(tmp_path):
    write(f"{tmp_path}/a.zarr::other")
    fields = tmp_path / "a.zarr/other/zarr.json"
    fields.write_text(fields.read_text().replace('"zstd"', '"unknown"'))
    assert np.array_equal(write(f"{tmp_path}/a.zarr::b"), X)


def test_the_netcdf_library_can_go_on_writing(tmp_path):
    write(tmp_path / "a.nc", CLIMATE.t)
    with netCDF4.Dataset(tmp_path / "a.nc", "a") as file:
        file.createVariable("weight", "f4", ("lat",))[:] = 1
    assert load(tmp_path / "a.nc").weight.sum() == 6


@pytest.mark.parametrize("name", ["a.nc", "a.h5"])
def test_a_file_of_one_result_is_replaced_with_its_coordinates(tmp_path, name):
    write(tmp_path / name, CLIMATE.t)
    assert write(tmp_path / name, CLIMATE.t[:3]).axes == ("time", "lat", "lon")
    with h5py.File(tmp_path / name) as file:
        assert sorted(file) == ["data", "lat", "lon", "time"]
        assert file["data"].dims[0][0].shape == (3,)


@pytest.mark.parametrize(
    ("format", "name", "words"),
    [("NETCDF3_64BIT", "b", "is netCDF 3"), ("NETCDF4", "lat", "is a dimension")],
)
def test_what_would_harm_a_netcdf_file_is_refused(tmp_path, format, name, words):
    CLIMATE.to_netcdf(tmp_path / "a.nc", format=format)
    with pytest.raises(ValueError, match=words):
        write(f"{tmp_path}/a.nc::{name}", fn=pytest.fail)


def test_a_type_that_the_classic_model_lacks_is_refused_at_the_first_result(tmp_path):
    STORES["classic.nc"](tmp_path / "a.nc")
    with pytest.raises(ValueError, match="classic model"):
        write(f"{tmp_path}/a.nc::b", X.astype("u2"))
    assert os.listdir(tmp_path) == ["a.nc"]


@pytest.fixture(params=["earliest", "latest"])
def large(request, tmp_path, monkeypatch):
    monkeypatch.setattr(hdf5_in_place, "SMALLEST", 0)
    with h5py.File(tmp_path / "a.h5", "w", libver=request.param) as file:
        file["raw"] = np.arange(50_000)
        file["entry/title"] = "a scan"
    return tmp_path / "a.h5"


def contents(path):
    found = {}
    with h5py.File(path, locking=False) as file:
        file.visititems(lambda name, node: found.update({name: np.array(node).tolist()}))
    return found


@pytest.mark.parametrize("name", ["b", "new/b"])
@pytest.mark.parametrize("codec", [None, "gzip"])
def test_a_large_file_is_added_to_where_it_lies_and_is_whole_at_every_step(
    large, tmp_path, monkeypatch, name, codec
):
    def fsync(descriptor, fsync=os.fsync):
        fsync(descriptor)
        states.append(large.read_bytes())

    states, before, inode = [], contents(large), large.stat().st_ino
    monkeypatch.setattr(os, "fsync", fsync)
    assert np.array_equal(write(gl.output(f"{large}::{name}", compression=codec)), X)
    after = contents(large)
    assert large.stat().st_ino == inode
    assert after.items() > before.items()
    assert len(set(states)) >= 3
    for state in set(states):
        (tmp_path / "state.h5").write_bytes(state)
        assert contents(tmp_path / "state.h5") in (before, after)


def is_copied(path, name="b"):
    with path.open("rb") as file:
        before = file.read()
        assert np.array_equal(write(f"{path}::{name}"), X)
        file.seek(0)
        return file.read() == before


def test_a_change_of_several_pages_is_made_to_a_copy(large):
    with h5py.File(large, "r+") as file:
        for number in range(300):
            file[f"entry/{number:03}"] = np.arange(9)
    assert is_copied(large, "entry/150a")


def test_a_dataset_is_replaced_in_a_copy(large):
    assert is_copied(large, "raw")


def test_a_backups_hard_link_keeps_what_it_had(large):
    os.link(large, large.with_name("backup.h5"))
    assert is_copied(large)


@pytest.mark.parametrize("locking", [None, False])
def test_a_file_that_h5py_is_reading_is_copied(large, locking):
    with h5py.File(large, locking=locking):
        assert is_copied(large)


def test_a_run_may_add_to_the_file_that_another_is_reading(large):
    def fn(x):
        assert is_copied(large)
        return x.sum()

    assert gl.reduce(fn, f"{large}::raw", chunk=50_000, combine=np.add, device="cpu") > 0
    inode = large.stat().st_ino
    write(f"{large}::tenth", f"{large}::raw", lambda x: x[::10], chunk=50_000)
    assert large.stat().st_ino == inode
