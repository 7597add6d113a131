"""netCDF of each version, against xarray."""

import gc
import pickle
import weakref

import numpy as np
import pytest
from support import assert_same, random_array

import gapless as gl

netcdf4 = pytest.importorskip("netCDF4")
xr = pytest.importorskip("xarray")

CLASSIC = ["NETCDF3_CLASSIC", "NETCDF3_64BIT_OFFSET", "NETCDF3_64BIT_DATA"]
VERSIONS = [*CLASSIC, "NETCDF4", "NETCDF4_CLASSIC"]
X = np.arange(7 * 3 * 5, dtype="i2").reshape(7, 3, 5)


def save(path, version, records=True, labelled=True, **attrs):
    with netcdf4.Dataset(path, "w", format=version) as file:
        for name, length in zip(("time", "lat", "lon"), X.shape, strict=True):
            file.createDimension(name, None if name == "time" and records else length)
        if labelled:
            file.createVariable("time", "i4", "time")[:] = 6 * np.arange(7)
            file["time"].units = "hours since 2001-01-01"
            file.createVariable("lat", "f4", "lat")[:] = [0.1, 0.2, 0.3]
            file.createVariable("lon", "f8", "lon")[:] = [0, 1, 2, 4, 8]
        variable = file.createVariable("température", "i2", ("time", "lat", "lon"))
        variable[:] = X
        variable.setncatts({"units": "K", **attrs})
    return path


def assert_xarrays(actual, path):
    with xr.open_dataset(path, engine="netcdf4") as dataset:
        np.testing.assert_array_equal(actual, dataset["température"].values, strict=True)


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("records", [True, False])
def test_values_and_labels_are_xarrays(tmp_path, version, records, device):
    packing = {"scale_factor": np.float32(0.1), "missing_value": np.int16(9)}
    stored = gl.open(path := save(tmp_path / "x.nc", version, records, **packing))
    assert stored.axes == ("time", "lat", "lon")
    assert stored.spacing == {"time": (6, "hours"), "lat": (0.1, None)}
    assert stored.attrs == {"units": "K"}
    assert stored.metadata.coordinates["lon"].values.tolist() == [0, 1, 2, 4, 8]
    assert_xarrays(gl.map(lambda x: x, stored, axis="lat", chunk=2, device=device), path)
    assert_xarrays(pickle.loads(pickle.dumps(stored))[...], path)
    assert np.array_equal(gl.open(path, unpack=False), X)
    assert gl.open(f"{path}::lon")[:].tolist() == [0, 1, 2, 4, 8]


@pytest.mark.parametrize("version", CLASSIC[:2])
@pytest.mark.parametrize("records", [True, False])
def test_classic_variables_are_read_by_the_mover(tmp_path, version, records):
    assert gl.open(save(tmp_path / "x.001", version, records)).span is not None


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("attrs", [{}, {"data": np.arange(3.0)}, {"dimensions": "few"}])
def test_a_lone_variable_whose_records_are_not_padded(tmp_path, version, attrs):
    stored = gl.open(save(tmp_path / "x.nc", version, labelled=False, **attrs))
    assert np.array_equal(stored, X)


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("records", [True, False])
@pytest.mark.parametrize("kept", [0.1, 0.6, 0.98])
def test_a_truncated_file_gives_no_zeros(tmp_path, version, records, kept):
    path = save(tmp_path / "x.nc", version, records)
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(ValueError, match="truncated"):
        gl.open(path)


@pytest.mark.parametrize("attrs", [{}, {"missing_value": np.int16(9)}, {"scale_factor": 0.5}])
def test_an_open_variable_is_read_with_nan_for_what_is_missing(tmp_path, attrs, device):
    path = save(tmp_path / "x.nc", "NETCDF4", **attrs)
    with netcdf4.Dataset(path) as file:
        variable = file["température"]
        result = gl.map(lambda x: x, variable, axis="lon", chunk=2, device=device)
        variable.set_auto_maskandscale(False)
        assert_same(gl.map(lambda x: x, variable, chunk=2, device=device), X)
    assert_xarrays(result, path)


@pytest.mark.parametrize("version", VERSIONS)
def test_records_that_only_another_variable_has_reached_are_missing(tmp_path, version):
    with netcdf4.Dataset(path := save(tmp_path / "x.nc", version), "a") as file:
        file["time"][7:9] = [42, 48]
    assert_xarrays(gl.map(lambda x: x, path, chunk=4, device="cpu"), path)
    assert gl.open(path).metadata.coordinates["time"].values[-1] == 48


@pytest.mark.parametrize("version", ["NETCDF4", "NETCDF3_CLASSIC"])
def test_a_mask_that_xarray_saved_is_one_of_booleans(tmp_path, version, device):
    land = np.arange(40).reshape(10, 4) % 3 == 0
    arrays = {"land": (("y", "x"), land), "depth": (("y", "x"), land * 2, {"dtype": "metres"})}
    xr.Dataset(arrays).to_netcdf(path := tmp_path / "x.nc", format=version)
    assert_same(gl.map(lambda land: ~land, f"{path}::land", chunk=3, device=device), ~land)
    assert "dtype" not in gl.open(f"{path}::land").attrs
    assert gl.open(f"{path}::land", unpack=False).dtype == np.int8
    assert gl.open(f"{path}::depth").attrs["dtype"] == "metres"


def test_one_open_variable_is_written_from_another(tmp_path):
    x = random_array((40, 6), "f4")
    with netcdf4.Dataset(tmp_path / "x.nc", "w") as file:
        axes = [file.createDimension(name, n) for name, n in zip("ab", x.shape, strict=True)]
        source, target = (file.createVariable(name, "f4", axes, "zlib") for name in "xy")
        source[:] = x
        gl.map(np.negative, source, chunk=1, out=target, device="cpu")
        assert_same(target[:].data, -x)


def test_coordinates_are_not_read_from_where_an_older_file_had_them(tmp_path):
    opened = gl.open(path := save(tmp_path / "x.nc", CLASSIC[0]))
    save(tmp_path / "new.nc", CLASSIC[0], history="a longer header").replace(path)
    assert opened.metadata.coordinates["lon"].values.tolist() == [0, 1, 2, 4, 8]


def test_a_fill_value_of_ones_own_keeps_the_library_from_masking_the_default(tmp_path):
    out = gl.output(tmp_path / "y.nc", attrs={"_FillValue": np.uint16(0)})
    gl.map(lambda x: x, np.array([1, 65535], "u2"), out=out, device="cpu")
    with netcdf4.Dataset(tmp_path / "y.nc") as file:
        assert file["data"][:].tolist() == [1, 65535]


PACKED = {"scale_factor": 0.01, "add_offset": 270.0}


def variable_in(file, fill, attrs):
    file.createDimension("t", 2)
    variable = file.createVariable("v", "i2", "t", fill_value=fill)
    variable[:] = [1, 2]
    variable.setncatts(attrs)
    return variable


@pytest.mark.parametrize(
    ("fill", "attrs", "value", "cause"),
    [
        (-32767, PACKED, 600, "600 does not fit its packing as int16"),
        (-32767, PACKED, np.inf, "inf does not fit"),
        (None, PACKED, np.nan, "nan does not fit"),
        (100, PACKED, 271, "271 would be packed as its fill value"),
        (None, {**PACKED, "_Unsigned": "true"}, 269, "269 does not fit its packing as uint16"),
        (-1, {}, 40_000, "40000 does not fit its int16"),
        (-1, {}, 2.5, "2.5 does not fit"),
    ],
)
def test_a_value_that_an_open_variable_cannot_hold_is_refused(tmp_path, fill, attrs, value, cause):
    with netcdf4.Dataset(tmp_path / "x.nc", "w") as file:
        out = variable_in(file, fill, attrs)
        before = out[:].tolist()
        with pytest.raises(ValueError, match=cause):
            gl.map(lambda x: x, np.array([300, value], "f4"), out=out, device="cpu")
        assert out[:].tolist() == before


@pytest.mark.parametrize(
    ("fill", "attrs", "values"),
    [
        (-32767, PACKED, [597.67, np.nan]),
        (None, PACKED, [-57.68, 300.004]),
        (None, {**PACKED, "_Unsigned": "true"}, [270, 900]),
        (-1, {}, [32767, np.nan]),
    ],
)
def test_an_open_variable_takes_all_that_it_can_hold(tmp_path, fill, attrs, values):
    with netcdf4.Dataset(tmp_path / "x.nc", "w") as file:
        out = variable_in(file, fill, attrs)
        gl.map(lambda x: x, np.array(values, "f4"), out=out, device="cpu")
        np.testing.assert_allclose(out[:].astype("f8").filled(np.nan), values, atol=0.005)


def test_a_packed_variable_of_h5netcdf_takes_only_stored_numbers(tmp_path):
    with netcdf4.Dataset(tmp_path / "x.nc", "w") as file:
        variable_in(file, -32767, PACKED)
    with pytest.importorskip("h5netcdf").File(tmp_path / "x.nc", "r+") as file:
        with pytest.raises(TypeError, match="cannot be cast"):
            gl.map(lambda x: x, np.array([300.0, 600.0]), out=file["v"], device="cpu")
        gl.map(np.negative, file["v"], out=file["v"], device="cpu")
        assert file["v"][:].tolist() == [-1, -2]


class Reader:
    def __init__(self, variable):
        self.variable, self.shape, self.dtype = variable, variable.shape, variable.dtype

    def __getitem__(self, index):
        return self.variable[index]


@pytest.mark.parametrize("wrap", [lambda variable: variable, Reader], ids=["bare", "wrapped"])
def test_a_dataset_that_was_dropped_is_closed_before_another_is_read(tmp_path, wrap):
    """The collector would close it beside a read, and the library is not safe for threads."""
    for name in "ab":
        with netcdf4.Dataset(tmp_path / f"{name}.nc", "w") as file:
            file.createDimension("x", 4)
            file.createVariable("v", "f4", "x")[:] = 1
    gc.disable()
    try:
        dropped = weakref.ref(netcdf4.Dataset(tmp_path / "a.nc"))
        with netcdf4.Dataset(tmp_path / "b.nc") as file:
            y = gl.map(lambda x: x * (dropped() is None), wrap(file["v"]), chunk=1, device="cpu")
    finally:
        gc.enable()
    assert y.tolist() == [1, 1, 1, 1]


def with_records(path, dtype, **options):
    """`theirs` has five records, as netCDF4 makes it."""
    with netcdf4.Dataset(path, "w") as file:
        file.createDimension("time", None)
        file.createDimension("x", 3)
        file.createVariable("time", "f8", "time")[:] = np.arange(5)
        file.createVariable("theirs", dtype, ("time", "x"), **options)[:] = X[0].T
    return path


@pytest.mark.parametrize("dtype", ["f4", "i2", "u1"])
@pytest.mark.parametrize("fill", [None, 99])
@pytest.mark.parametrize(
    "storage", [{}, {"chunks": (4, 2)}, {"chunks": (4, 2), "compression": "gzip"}], ids=str
)
def test_records_that_an_added_variable_lacks_are_as_netcdf4_leaves_them(
    tmp_path, dtype, fill, storage
):
    path = with_records(tmp_path / "x.nc", dtype, fill_value=fill)
    out = gl.output(f"{path}::ours", attrs={"_FillValue": fill} if fill else {}, **storage)
    gl.map(lambda x: x, gl.open(f"{path}::theirs", unpack=False), out=out, device="cpu")
    for names in (["time"], ["theirs", "ours"]):
        with netcdf4.Dataset(path, "a") as file:
            for name in names:
                file[name][9] = 9
            assert file["ours"].ncattrs() == file["theirs"].ncattrs()
            assert file["ours"][:].tolist() == file["theirs"][:].tolist()
        expected = xr.load_dataset(path)["theirs"].values
        np.testing.assert_array_equal(gl.open(f"{path}::ours"), expected, strict=True)


@pytest.mark.parametrize("dtype", ["f4", "f8", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"])
def test_a_short_variable_without_filling_ends_as_in_xarray(tmp_path, dtype):
    path = with_records(tmp_path / "x.nc", dtype, fill_value=False)
    with netcdf4.Dataset(path, "a") as file:
        file["time"][5] = 5
    expected = xr.load_dataset(path)["theirs"].values
    np.testing.assert_array_equal(gl.open(path), expected, strict=True)


@pytest.mark.parametrize("format", ["NETCDF4", "NETCDF3_CLASSIC"])
def test_a_dimension_without_coordinates_is_no_array_of_zeros(tmp_path, format):
    xr.Dataset({"t": (("y", "x"), X[0])}).to_netcdf(path := tmp_path / "x.nc", format=format)
    with pytest.raises(ValueError, match=r"has no \w+ 'x'\. It has: t\."):
        gl.open(f"{path}::x")
