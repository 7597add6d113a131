"""netCDF has no booleans, so they are stored as xarray stores them."""

import h5py
import numpy as np
import pytest
from support import assert_same

import gapless as gl

netCDF4 = pytest.importorskip("netCDF4")
xr = pytest.importorskip("xarray")

pytestmark = pytest.mark.usefixtures("here_on_cpu")

X = np.arange(70.0).reshape(10, 7) % 3
MASK = X > 0
STORAGE = {"plain": {}, "chunked": {"chunks": (4, 4)}, "gzip": {"compression": "gzip"}}
JOINED = {
    "nothing": None,
    "a file": {},
    "records": {"unlimited_dims": ["y"]},
    "the classic model": {"format": "NETCDF4_CLASSIC"},
}


def assert_booleans(name, expected=MASK):
    for engine in ("netcdf4", "h5netcdf"):
        assert_same(xr.load_dataset("a.nc", engine=engine)[name].data, expected)
    assert_same(gl.open(f"a.nc::{name}")[...], expected)
    assert_same(gl.open(f"a.nc::{name}", unpack=False)[...], expected.astype("i1"))


@pytest.mark.parametrize("resume", [False, True])
@pytest.mark.parametrize("storage", STORAGE)
@pytest.mark.parametrize("joined", JOINED)
def test_booleans_in_netcdf_come_back_as_booleans(joined, storage, resume):
    source = xr.DataArray(X, dims=("y", "x"), name="t")
    if JOINED[joined] is not None:
        source.to_netcdf("a.nc", engine="netcdf4", **JOINED[joined])
    out = gl.output("a.nc::wet", attrs={"long_name": "wet"}, **STORAGE[storage])
    result = gl.map(lambda x: x > 0, source, chunk=3, out=out, resume=resume)
    assert_same(gl.map(lambda wet: ~wet, result), ~MASK)
    assert result.attrs == {"long_name": "wet"}
    assert_booleans("wet")


@pytest.mark.parametrize("storage", STORAGE)
def test_a_run_that_writes_booleans_is_resumed(storage):
    def fragile(x):
        if gl.current().start == 6:
            raise RuntimeError("the power failed")
        return x > 0

    options = {"chunk": 3, "out": gl.output("a.nc", **STORAGE[storage]), "resume": True}
    with pytest.raises(RuntimeError, match="power"):
        gl.map(fragile, X, **options)
    gl.map(lambda x: x > 0, X, **options)
    assert_booleans("data")


@pytest.mark.parametrize("storage", STORAGE)
def test_booleans_join_a_file_that_is_open_for_writing(storage):
    xr.Dataset({"t": (("y", "x"), X)}).to_netcdf("a.nc")
    with h5py.File("a.nc", "r+"):
        gl.map(lambda x: x > 0, X, chunk=3, out=gl.output("a.nc::wet", **STORAGE[storage]))
    assert_booleans("wet")


@pytest.mark.parametrize("storage", STORAGE)
def test_booleans_of_a_length_that_was_not_foreseen_stay_booleans(storage):
    gl.map(lambda x: x[x[:, 0] > 0] > 0, X, chunk=2, out=gl.output("a.nc", **STORAGE[storage]))
    assert_booleans("data", MASK[X[:, 0] > 0])


def test_integers_that_follow_booleans_make_integers():
    gl.map(lambda x: x.astype("i1" if gl.current().index else "?"), X, chunk=5, out="a.nc")
    assert_same(xr.load_dataarray("a.nc").data, np.concatenate([MASK[:5], X[5:].astype("i1")]))


def test_a_coordinate_of_booleans_stays_one():
    source = xr.DataArray(X[:2], {"wet": [False, True]}, ("wet", "x"))
    for name in "ab":
        gl.map(np.negative, source, out=f"a.nc::{name}")
    gl.map(np.negative, "a.nc::a", out="b.nc")
    for path in ("a.nc", "b.nc"):
        found = xr.load_dataset(path)
        assert list(found.coords) == ["wet"]
        assert_same(found["wet"].data, source["wet"].data)


@pytest.mark.parametrize(
    ("engine", "version"),
    [
        ("scipy", "NETCDF3_64BIT"),
        ("h5netcdf", "NETCDF4"),
        ("netcdf4", "NETCDF3_64BIT_DATA"),
        ("netcdf4", "NETCDF4_CLASSIC"),
    ],
)
def test_the_booleans_of_each_of_xarrays_engines_are_booleans(engine, version):
    xr.Dataset({"wet": (("y", "x"), MASK)}).to_netcdf("a.nc", engine=engine, format=version)
    assert_same(gl.map(lambda wet: ~wet, "a.nc"), ~MASK)
    assert_same(gl.open("a.nc", unpack=False)[...], MASK.astype("i1"))
