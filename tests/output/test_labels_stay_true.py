"""What a result says of its values and axes is true, as each format's own library reads it."""

from fractions import Fraction

import h5py
import mrcfile
import numpy as np
import pytest
import tifffile
import zarr

import gapless as gl

netCDF4 = pytest.importorskip("netCDF4")
xr = pytest.importorskip("xarray")

GROUPS = ["a.nc", "a.zarr"]


def write(out, array, fn=lambda x: x, **options):
    return gl.map(fn, array, out=out, device="cpu", **options)


def load(path):
    options = {"engine": "zarr", "consolidated": False} if path.suffix == ".zarr" else {}
    return xr.load_dataset(path, **options)


def along(name, values, **attrs):
    return xr.DataArray(np.ones(len(values), "f4"), {name: (name, values, attrs)}, name, name="v")


@pytest.mark.parametrize("key", ["_FillValue", "missing_value"])
@pytest.mark.parametrize(("dtype", "fill"), [("f4", 1e20), ("f4", -9999.9), ("i2", -9999.0)])
@pytest.mark.parametrize("name", [*GROUPS, "two.zarr"])
def test_a_fill_value_masks(tmp_path, name, dtype, fill, key):
    path = tmp_path / name
    if name == "two.zarr":
        zarr.create_group(path, zarr_format=2)
    write(gl.output(f"{path}::v", axes="x", attrs={key: fill}), np.array([1, fill], dtype))
    assert load(path).v.isnull().values.tolist() == [False, True]
    if name == "a.nc":
        with netCDF4.Dataset(path) as file:
            assert file["v"][:].mask.tolist() == [False, True]
            assert file["v"].getncattr(key).dtype == dtype


@pytest.mark.parametrize(
    "attrs", [{"valid_range": [0.1, 0.7]}, {"valid_min": 0.1, "valid_max": 0.7}]
)
def test_a_valid_range_masks(tmp_path, attrs):
    write(gl.output(tmp_path / "a.nc", attrs=attrs), np.array([0, 0.1, 0.7, 1], "f4"))
    with netCDF4.Dataset(tmp_path / "a.nc") as file:
        assert file["data"][:].mask.tolist() == [True, False, False, True]


def test_a_recording_has_its_fill_value_in_its_dtype(tmp_path):
    out = gl.output(tmp_path / "a.h5", attrs={"_FillValue": 1e20})
    list(gl.stream(lambda x: x, [np.ones(2, "f4")], out=out, device="cpu"))
    with h5py.File(tmp_path / "a.h5") as file:
        assert file["data"].attrs["_FillValue"].dtype == "f4"


@pytest.mark.parametrize("name", [*GROUPS, "a.h5"])
@pytest.mark.parametrize(
    ("dtype", "fill"), [("u1", -1), ("i2", 0.5), ("i2", np.nan), ("f4", 1e300), ("f4", 1e-300)]
)
def test_a_fill_value_that_does_not_fit_is_refused(tmp_path, name, dtype, fill):
    with pytest.raises(ValueError, match=r"_FillValue.*cannot hold"):
        write(gl.output(tmp_path / name, attrs={"_FillValue": fill}), np.ones(2, dtype))
    assert not (tmp_path / name).exists()


def test_the_attributes_of_packed_numbers_may_be_written_with_them(tmp_path):
    attrs = {"_Unsigned": "true", "_FillValue": 255, "scale_factor": 0.5, "valid_max": 100.5}
    write(gl.output(tmp_path / "a.nc", attrs=attrs), np.array([-56, -1], "i1"))
    found = load(tmp_path / "a.nc")["data"]
    np.testing.assert_array_equal(found, [100, np.nan])
    assert found.attrs["valid_max"] == 100.5


@pytest.mark.parametrize(
    ("dims", "shape", "made", "axes"),
    [
        ("tcyx", (5, 2, 16, 20), (16, 20, 3), "ZYXS"),
        ("tcyx", (5, 2, 16, 16), (16, 16, 3), "ZYXS"),
        ("tyxs", (5, 16, 20, 3), (2, 16, 20), "CZYX"),
        ("tcyx", (5, 2, 16, 32), (2, 8, 16), "TCYX"),
        ("tcyx", (5, 2, 16, 20), (16, 16, 20), "TCYX"),
    ],
)
def test_axes_that_have_shifted_do_not_keep_the_names_of_their_places(
    tmp_path, dims, shape, made, axes
):
    image = xr.DataArray(np.ones(shape, "u1"), dims=list(dims))
    write(tmp_path / "a.ome.tif", image, lambda x: np.ones((len(x), *made), "u1"))
    with tifffile.TiffFile(tmp_path / "a.ome.tif") as file:
        assert (file.series[0].axes, file.series[0].shape) == (axes, (5, *made))


@pytest.mark.parametrize("name", GROUPS)
@pytest.mark.parametrize(
    ("attrs", "dimension"),
    [
        ({"calendar": "noleap"}, "time_1"),
        ({"scale_factor": 2.0}, "time_1"),
        ({"calendar": "gregorian"}, "time"),
        ({"calendar": "proleptic_gregorian"}, "time"),
    ],
)
def test_times_are_shared_only_if_they_mean_the_same(tmp_path, name, attrs, dimension):
    path, days, units = tmp_path / name, [0, 100], "days since 2000-01-01"
    write(f"{path}::a", along("time", days, units=units))
    other = along("time", days, units=units, **attrs)
    for variable in "bc":
        write(f"{path}::{variable}", other)
    found = load(path)
    assert found.b.dims == found.c.dims == (dimension,)
    assert found[dimension].values.tolist() == xr.decode_cf(other.to_dataset()).time.values.tolist()


@pytest.mark.parametrize("name", GROUPS)
def test_a_bare_dimension_takes_no_axis_with_coordinates_unless_it_is_named(tmp_path, name):
    path, labelled = tmp_path / name, along("x", [1, 2, 5])
    write(gl.output(f"{path}::a", axes="x"), np.ones(3))
    write(f"{path}::b", labelled)
    write(gl.output(f"{path}::c", axes="x"), labelled)
    found = load(path)
    assert found.b.x_1.values.tolist() == [1, 2, 5]
    assert found.a.dims == found.c.dims == ("x",)


def test_a_bare_dimension_of_netcdf_takes_no_axis_with_a_spacing(tmp_path):
    path = tmp_path / "a.nc"
    write(gl.output(f"{path}::a", axes="x"), np.ones(3))
    write(f"{path}::b", write(gl.output(tmp_path / "x.h5", spacing={"x": 2}), np.ones(3)))
    assert load(path).b.x_1.values.tolist() == [0, 2, 4]


@pytest.mark.parametrize(
    ("name", "values", "expected"),
    [
        ("lon", [345, 350, 355, 0, 5, 10], [347.5, 357.5, 7.5]),
        ("lon", [165, 170, 175, -180, -175, -170], [167.5, 177.5, -172.5]),
        ("hour", [21, 22, 23, 0, 1, 2], None),
    ],
)
def test_scale_takes_no_mean_across_a_wrap(tmp_path, name, values, expected):
    write(tmp_path / "a.nc", along(name, values), lambda x: x[::2], scale=Fraction(1, 2))
    found = load(tmp_path / "a.nc")
    assert (found[name].values.tolist() if name in found.coords else None) == expected


@pytest.mark.parametrize("name", GROUPS)
def test_a_coordinate_keeps_no_attribute_that_has_become_false(tmp_path, name):
    ranges = {"valid_range": [0.0, 4.0], "actual_range": [0.0, 4.0]}
    array = along("lat", [0.0, 4.0], units="degrees_north", bounds="lat_bounds", **ranges)
    write(f"{tmp_path / name}::v", array, lambda x: x.repeat(2), scale=2)
    found = load(tmp_path / name).lat
    assert (found.values.tolist(), found.attrs) == ([-1, 1, 3, 5], {"units": "degrees_north"})


@pytest.mark.parametrize(("limits", "kept"), [(np.int16([-900, -1]), False), ([0.0, 9.0], True)])
def test_unpacked_values_have_no_range_in_packed_units(tmp_path, limits, kept):
    packing = {"dtype": "i2", "scale_factor": 0.01, "add_offset": 9.0, "_FillValue": 99}
    array = along("x", [0, 1]).assign_attrs(valid_range=limits)
    array.to_netcdf(tmp_path / "x.nc", encoding={"v": packing})
    stored = gl.open(tmp_path / "x.nc")
    assert ("valid_range" in stored.attrs) == kept
    write(gl.output(tmp_path / "a.nc", attrs=stored.attrs), stored)
    with netCDF4.Dataset(tmp_path / "a.nc") as file:
        assert file["data"][:].count() == 2


@pytest.mark.parametrize(("index", "names"), [(np.s_[::-1], "cba"), (np.s_[1:], "bc"), (1, "b")])
def test_a_view_has_the_names_of_its_own_channels(tmp_path, index, names):
    metadata = {"axes": "CYX", "Channel": {"Name": list("abc")}}
    path = tmp_path / "x.ome.tif"
    tifffile.imwrite(path, np.ones((3, 5, 6), "u2"), photometric="minisblack", metadata=metadata)
    view = gl.open(path).view[index]
    write(gl.output(tmp_path / "a.ome.tif", attrs=view.attrs), view)
    with tifffile.TiffFile(tmp_path / "a.ome.tif") as file:
        found = pytest.importorskip("ome_types").from_xml(file.ome_metadata)
    assert [channel.name for channel in found.images[0].pixels.channels] == list(names)


@pytest.mark.parametrize(
    ("index", "origin"), [(np.s_[::-1], (10, 20, 30)), (np.s_[1:, :, :0:-2], (14, 20, 32))]
)
def test_a_flipped_map_keeps_its_extent(tmp_path, index, origin):
    with mrcfile.new(tmp_path / "x.mrc", np.ones((4, 6, 7), "f4")) as file:
        file.voxel_size, file.header.origin = 2.0, (10, 20, 30)
    write(tmp_path / "a.mrc", gl.open(tmp_path / "x.mrc").view[index])
    with mrcfile.open(tmp_path / "a.mrc") as file:
        assert file.header.origin.item() == origin


@pytest.mark.parametrize("name", GROUPS)
@pytest.mark.parametrize("kind", ["NETCDF4", "NETCDF4_CLASSIC", "NETCDF3_64BIT"])
def test_names_along_an_axis_are_carried_from_a_file(tmp_path, kind, name):
    array = along("station", ["Oslo", "Tromsø", ""])
    array.to_netcdf(source := tmp_path / "x.nc", format=kind)
    for variable in "vw":
        write(f"{tmp_path / name}::{variable}", source)
    assert all(one.equals(array) for one in load(tmp_path / name).values())


@pytest.mark.parametrize("kind", ["NETCDF4", "NETCDF4_CLASSIC"])
def test_a_result_shares_the_names_that_its_file_has(tmp_path, kind):
    (array := along("station", ["Oslo", "Alta"])).to_netcdf(path := tmp_path / "a.nc", format=kind)
    write(f"{path}::w", f"{path}::v")
    write(f"{path}::other", along("river", ["Glomma"]))
    assert load(path).w.equals(array)
    assert load(path).other.dims == ("river",)


@pytest.mark.parametrize("name", ["a.npy", "a.h5", "a.nc"])
@pytest.mark.parametrize("kind", ["zoned", "intervals", "categories"])
def test_a_coordinate_may_have_a_type_of_pandas(tmp_path, kind, name):
    pd = pytest.importorskip("pandas")
    labels = {
        "zoned": pd.date_range("2020", periods=3, tz="UTC"),
        "intervals": pd.interval_range(0, 3),
        "categories": pd.CategoricalIndex(["a", "b", "c"]),
    }
    array = xr.DataArray(np.arange(3.0), {"bin": labels[kind]}, "bin")
    assert write(tmp_path / name, array, axis="bin")[...].tolist() == [0, 1, 2]


@pytest.mark.parametrize("name", ["a.h5", *GROUPS, "classic.nc"])
def test_a_coordinate_keeps_those_of_its_attributes_that_the_format_can_hold(tmp_path, name):
    odd = {"crs": {"epsg": 4326}, "note": None, "regular": True, "matrix": np.eye(2), "count": 2}
    array = along("x", [0.0, 2.0], units="m", since=np.datetime64("2020"), **odd)
    path = tmp_path / name
    if name == "classic.nc":
        along("other", [1.0]).rename("first").to_netcdf(path, format="NETCDF4_CLASSIC")
    assert write(f"{path}::v", array).spacing == {"x": (2.0, "m")}
    if name != "a.h5":
        assert load(path).x.units == "m"


@pytest.mark.parametrize(
    ("name", "value"), [("a.nc", [[1, 0], [0, 1]]), ("a.nc", True), ("a.ome.tif", "\x1b[1mbold")]
)
def test_an_attribute_that_would_spoil_the_file_is_refused(tmp_path, name, value):
    with pytest.raises((TypeError, ValueError), match=r"attrs\['note'\]"):
        write(gl.output(tmp_path / name, attrs={"note": value}), np.ones((2, 5), "f4"))
    assert not list(tmp_path.iterdir())


def test_a_name_ends_at_its_first_null(tmp_path):
    with h5py.File(source := tmp_path / "x.h5", "w") as file:
        file["v"], file["station"] = np.ones(2), np.array([b"Alta\0n", b"Bergen"])
        file["station"].make_scale()
        file["v"].dims[0].attach_scale(file["station"])
    write(tmp_path / "a.nc", source)
    assert load(tmp_path / "a.nc").station.values.tolist() == ["Alta", "Bergen"]
