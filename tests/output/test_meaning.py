"""Results keep their axes, spacing and coordinates, for readers that are not gapless."""

import io
import os
import re
import sys
from fractions import Fraction

import h5py
import mrcfile
import numpy as np
import pytest
import tifffile
import zarr
from PIL import Image

import gapless as gl
from gapless._cli.main import main

netCDF4 = pytest.importorskip("netCDF4")
ome_types = pytest.importorskip("ome_types")
xr = pytest.importorskip("xarray")
OmeImage = pytest.importorskip("ome_zarr_models.v05.image").Image

X = np.random.default_rng(0).integers(0, 4000, (8, 6, 10)).astype("u2")
SPACING = {"z": (2.0, "micrometer"), "y": (0.5, "micrometer"), "x": (0.25, "micrometer")}
SCAN = xr.DataArray(
    X,
    {
        name: (name, step * np.arange(length), {"units": unit})
        for (name, (step, unit)), length in zip(SPACING.items(), X.shape, strict=True)
    },
    list(SPACING),
    attrs={"exposure": 3},
)


def write(out, array=X, fn=lambda x: x, **options):
    return gl.map(fn, array, out=out, **{"device": "cpu", "chunk": 4} | options)


def pixels(path):
    with tifffile.TiffFile(path) as file:
        ome_types.validate_xml(file.ome_metadata)
        return ome_types.from_xml(file.ome_metadata).images[0].pixels, file.series[0].axes


def multiscale(path):
    group = zarr.open_group(path, mode="r")
    OmeImage.from_zarr(group)
    (image,) = group.attrs["ome"]["multiscales"]
    return image["axes"], image["datasets"][0]["coordinateTransformations"]


@pytest.mark.parametrize("name", ["a.h5", "a.nc", "a.tif", "a.ome.tif", "a.zarr", "a.ome.zarr"])
def test_a_bare_path_keeps_axes_and_spacing_but_not_attributes(tmp_path, name):
    result = write(tmp_path / name, SCAN)
    assert (result.axes, result.spacing) == (("z", "y", "x"), SPACING)
    assert "exposure" not in result.attrs


@pytest.mark.parametrize(
    "name", ["a.h5", "a.nc", "a.tif", "a.ome.tif", "a.zarr", "a.ome.zarr", "a.mrc"]
)
def test_what_is_given_is_read_back(tmp_path, name):
    spacing = {"y": (1.5, "angstrom"), "x": (2.5, "angstrom")}
    result = write(gl.output(tmp_path / name, axes="zyx", spacing=spacing, attrs={"by": "<a&b>"}))
    assert (result.axes, result.spacing, result.attrs["by"]) == (tuple("zyx"), spacing, "<a&b>")


def test_scale_moves_the_coordinates_to_the_middles_of_the_bins(tmp_path):
    write(tmp_path / "a.nc", SCAN, lambda x: (x[::2] + x[1::2]) / 2, scale=Fraction(1, 2))
    expected = SCAN.coarsen(z=2).mean()
    with xr.open_dataarray(tmp_path / "a.nc", engine="netcdf4") as found:
        xr.testing.assert_allclose(found, expected)
        assert found.z.units == "micrometer"


@pytest.mark.parametrize(
    ("order", "cut"), [((1, 0, 2), {"axis": 1, "out_axis": 0}), ((2, 1, 0), {"out_axis": -1})]
)
def test_axes_that_fn_moves_take_their_coordinates_along(tmp_path, order, cut):
    write(tmp_path / "a.nc", SCAN, lambda x: x.transpose(order), **cut)
    with xr.open_dataarray(tmp_path / "a.nc", engine="netcdf4") as found:
        xr.testing.assert_equal(found, SCAN.transpose(*(SCAN.dims[axis] for axis in order)))


@pytest.mark.parametrize(
    ("fn", "axes", "spaced"),
    [
        (lambda x: x[:, ::2], ("z", "y", "x"), "zx"),
        (lambda x: x[1:], ("z", "y", "x"), "yx"),
        (lambda x: x.max(1), None, ""),
    ],
)
@pytest.mark.parametrize("name", ["a.h5", "a.zarr"])
def test_an_axis_that_fn_resizes_keeps_no_false_spacing(tmp_path, name, fn, axes, spaced):
    result = write(tmp_path / name, SCAN, fn)
    assert (result.axes, result.spacing) == (axes, {one: SPACING[one] for one in spaced})


def test_named_axes_keep_the_inputs_spacing_unless_it_is_given(tmp_path):
    out = gl.output(tmp_path / "a.h5", axes="zx", spacing={"z": 7})
    assert write(out, SCAN, lambda x: x.max(1)).spacing == {"z": (7, None), "x": SPACING["x"]}
    assert write(gl.output(tmp_path / "a.h5", spacing={}), SCAN).spacing == {}


def test_ome_tiff_is_valid_and_has_the_size_of_a_pixel(tmp_path):
    write(gl.output(tmp_path / "a.ome.tif", attrs={"gain": 2, "note": "µ"}), SCAN)
    found, axes = pixels(tmp_path / "a.ome.tif")
    assert (axes, found.size_z, found.physical_size_z, found.physical_size_x) == ("ZYX", 8, 2, 0.25)
    assert found.physical_size_x_unit.value == "µm"
    (annotation,) = ome_types.from_tiff(tmp_path / "a.ome.tif").structured_annotations
    assert dict(annotation.value) == {"gain": "2", "note": "µ"}
    with Image.open(tmp_path / "a.ome.tif") as image:
        assert np.allclose(image.info["dpi"], (25400 / 0.25, 25400 / 0.5))


@pytest.mark.parametrize(
    ("shape", "dims", "axes"),
    [
        ((6, 5), None, "YX"),
        ((6, 5, 3), None, "YXS"),
        ((2, 6, 7, 5), None, "CZYX"),
        ((2, 3, 4, 6, 5), None, "TCZYX"),
        ((6, 2, 7, 3), ("z", "c", "y", "x"), "ZCYX"),
        ((3, 7, 5), ("s", "y", "x"), "SYX"),
        ((6, 7, 5), ("time", "lat", "lon"), "TYX"),
        ((6, 7, 5), ("y", "z", "x"), "ZYX"),
    ],
)
@pytest.mark.parametrize("codec", [None, "gzip"])
def test_ome_tiff_gives_any_result_axes_that_it_knows(tmp_path, shape, dims, axes, codec):
    values = np.resize(X, shape)
    array = xr.DataArray(values, dims=dims) if dims else values
    write(gl.output(tmp_path / "a.ome.tif", compression=codec), array)
    assert pixels(tmp_path / "a.ome.tif")[1] == axes
    assert np.array_equal(tifffile.imread(tmp_path / "a.ome.tif"), values)


@pytest.mark.parametrize("dtype", ["u1", "u2", "f4"])
@pytest.mark.parametrize("samples", [3, 4])
def test_colours_of_any_depth_are_one_image(tmp_path, dtype, samples):
    colours = np.resize(X, (9, 7, samples)).astype(dtype)
    write(tmp_path / "a.tif", colours)
    with tifffile.TiffFile(tmp_path / "a.tif") as file:
        (page,) = file.pages
        assert page.photometric.name == "RGB"
        assert np.array_equal(page.asarray(), colours)


def test_images_that_are_named_as_three_pixels_wide_stay_grey(tmp_path):
    write(gl.output(tmp_path / "a.tif", axes="zyx"), X[..., :3])
    with Image.open(tmp_path / "a.tif") as image:
        assert (image.n_frames, image.size) == (8, (3, 6))


def test_ome_zarr_is_valid_and_says_where_its_samples_lie(tmp_path):
    write(tmp_path / "a.ome.zarr", SCAN, lambda x: x[::2], scale=Fraction(1, 2))
    axes, (scale, shift) = multiscale(tmp_path / "a.ome.zarr")
    assert axes == [{"name": name, "type": "space", "unit": "micrometer"} for name in "zyx"]
    assert (scale["scale"], shift["translation"]) == ([4, 0.5, 0.25], [1, 0, 0])


@pytest.mark.parametrize("ndim", [2, 3, 4, 5])
def test_ome_zarr_names_the_axes_of_a_plain_array_and_replaces_its_like(tmp_path, ndim):
    values = np.resize(X, (6, 2, 3, 5, 4)[:ndim])
    write(tmp_path / "a.ome.zarr")
    assert np.array_equal(write(tmp_path / "a.ome.zarr", values), values)
    assert "".join(a["name"] for a in multiscale(tmp_path / "a.ome.zarr")[0]) == "tczyx"[-ndim:]


def test_an_image_with_labels_is_not_replaced(tmp_path):
    write(tmp_path / "a.ome.zarr")
    zarr.create_group(tmp_path / "a.ome.zarr/labels")
    with pytest.raises(ValueError, match="'labels' besides an image"):
        write(tmp_path / "a.ome.zarr")


@pytest.mark.parametrize(("dtype", "kept"), [("?", "i1"), ("u1", "u1"), ("f2", "f4"), ("i8", "i8")])
def test_netcdf_names_the_axes_of_a_plain_array(tmp_path, dtype, kept):
    values = (X % 7).astype(dtype)
    write(gl.output(f"{tmp_path}/a.nc::run/t", attrs={"units": "K", "range": [0, 7]}), values)
    with netCDF4.Dataset(tmp_path / "a.nc") as file:
        variable = file["run/t"]
        assert (file.data_model, variable.dtype, variable.units) == ("NETCDF4", kept, "K")
        assert variable.dimensions == ("dim_0", "dim_1", "dim_2")
        assert np.array_equal(variable[...], values)


@pytest.mark.parametrize("dtype", ["?", "u1", "i2", "f2", "f4", "c8"])
@pytest.mark.parametrize("shape", [(48, 10), (8, 6, 10), (4, 2, 6, 10)])
def test_mrc_is_valid(tmp_path, dtype, shape):
    values = (X % 9).reshape(shape).astype(dtype)
    write(tmp_path / "a.mrc", values)
    assert mrcfile.validate(tmp_path / "a.mrc", report := io.StringIO()), report.getvalue()
    assert np.array_equal(mrcfile.read(tmp_path / "a.mrc"), values)


@pytest.mark.parametrize(("name", "is_stack"), [("a.mrc", False), ("a.mrcs", True)])
def test_mrc_has_its_voxels_in_angstroms_and_its_statistics(tmp_path, name, is_stack):
    write(tmp_path / name, SCAN)
    with mrcfile.open(tmp_path / name) as file:
        header = file.header
        assert file.voxel_size.item() == (2500, 5000, 20000)
        assert file.is_image_stack() == is_stack
        found = header.dmin, header.dmax, header.dmean, header.rms
        assert np.allclose(found, (X.min(), X.max(), X.mean(), X.std()))


def test_a_map_keeps_the_order_of_its_axes(tmp_path):
    result = write(tmp_path / "a.map", SCAN.transpose("x", "z", "y"))
    assert result.axes == ("x", "z", "y")
    assert result.spacing == {name: (step * 1e4, "angstrom") for name, (step, _) in SPACING.items()}


@pytest.mark.parametrize("axis", [0, 1])
def test_a_series_leaves_no_slice_of_a_longer_one(tmp_path, axis):
    others = ["s_1.tif", "s_0009.txt", "t_0009.tif"]
    for name in others:
        (tmp_path / name).touch()
    write(tmp_path / "s_%04d.tif")
    result = write(tmp_path / "s_%04d.tif", SCAN[:3] + 1, axis=axis)
    names = [f"s_000{number}.tif" for number in range(3)]
    assert sorted(os.listdir(tmp_path)) == sorted(names + others)
    assert np.array_equal(result, X[:3] + 1)
    with Image.open(tmp_path / names[2]) as image:
        assert np.array_equal(image, X[2] + 1)
        assert np.allclose(image.info["dpi"], (25400 / 0.25, 25400 / 0.5))


@pytest.mark.parametrize("name", ["img_%04d.tif", "img_%d.tif"])
def test_a_series_deletes_no_file_that_only_looks_like_a_slice(tmp_path, name):
    (dated := tmp_path / "img_20240101.tif").write_text("mine")
    write(tmp_path / name)
    for number in (0, 2):
        (tmp_path / (name % number)).unlink()
    write(tmp_path / name, X[:1])
    assert sorted(os.listdir(tmp_path)) == [name % 0, dated.name]
    dated.rename(tmp_path / "img_2024.tif")
    with pytest.raises(ValueError, match=r"img_2024\.tif is no part of a series"):
        write(tmp_path / name)
    assert (tmp_path / "img_2024.tif").read_text() == "mine"


def test_overwrite_replaces_what_is_left_of_a_series(tmp_path):
    out, x = tmp_path / "z_%04d.tif", np.ones((10, 5, 6), "u2")
    gl.map(lambda x: x, x, out=out, device="cpu")
    for number in range(7):
        (tmp_path / f"z_{number:04}.tif").unlink()
    with pytest.raises(ValueError, match=r"z_0007\.tif is no part.*overwrite=True"):
        gl.map(lambda x: x, x, out=out, device="cpu")
    gl.map(lambda x: x, x[:2], out=out, overwrite=True, device="cpu")
    assert sorted(os.listdir(tmp_path)) == ["z_0000.tif", "z_0001.tif"]


@pytest.mark.parametrize(("suffix", "read"), [(".npy", np.load), (".mrc", mrcfile.read)])
def test_a_series_may_be_of_other_formats(tmp_path, suffix, read):
    assert np.array_equal(write(tmp_path / f"%d{suffix}"), X)
    assert np.array_equal(read(tmp_path / f"7{suffix}"), X[7])


def test_a_series_is_whole_though_results_of_unknown_length_join_across_its_slices(tmp_path):
    def some(x):
        return x[..., x[0, 0] % 2 > 0]

    assert np.array_equal(write(tmp_path / "s%d.tif", X, some, axis=2), some(X))


@pytest.mark.parametrize("name", ["a.ome.tif", "a.mrc", "s%d.tif"])
def test_the_first_result_may_be_empty_but_not_all(tmp_path, name):
    def later(x):
        return x[: 4 * gl.current().index]

    assert np.array_equal(write(tmp_path / name, X, later), X[4:])
    with pytest.raises(ValueError, match="The result is empty"):
        write(tmp_path / name, X, lambda x: x[:0])


@pytest.mark.parametrize("name", ["a.ome.tif", "a.ome.zarr", "a.mrc", "a.nc"])
def test_a_spacing_alone_names_the_axes(tmp_path, name):
    result = write(gl.output(tmp_path / name, spacing={"z": (2, "angstrom")}), X[..., :4])
    assert (result.axes, result.spacing["z"]) == (("z", "y", "x"), (2, "angstrom"))


def test_a_series_that_cannot_be_published_leaves_the_earlier_one(tmp_path, monkeypatch):
    def link(source, target, link=os.link):
        if target.name == "s1.tif":
            raise KeyboardInterrupt
        link(source, target)

    write(tmp_path / "s%d.tif", X[:2])
    monkeypatch.setattr(os, "link", link)
    with pytest.raises(KeyboardInterrupt):
        write(tmp_path / "s%d.tif", X + 1)
    assert np.array_equal(gl.open(tmp_path), X[:2])


def test_a_series_does_not_replace_its_input(tmp_path):
    with pytest.raises(ValueError, match="is read from"):
        write(tmp_path / "s%d.tif", write(tmp_path / "s%d.tif"))


@pytest.mark.parametrize("name", ["50%done.tif", "my%20data.tif"])
def test_another_percent_sign_is_part_of_a_name(tmp_path, name):
    write(tmp_path / name)
    assert os.listdir(tmp_path) == [name]


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("a.npy", {"compression": "zstd"}, "cannot have compression='zstd'"),
        ("a.mrc", {"compression": "gzip"}, "cannot have compression='gzip'"),
        ("a.tif", {"compression": "lz4"}, "Pass one of None, 'gzip', 'zstd'"),
        ("a.nc", {"compression": "lz4"}, "cannot have compression='lz4'"),
        ("s%d.tif", {"compression": "lz4"}, "cannot have compression='lz4'"),
        ("a.h5", {"compression": "lzw"}, "compression='lzw' is not known"),
        ("a.raw", {"axes": "zyx"}, "has no place for axes"),
        ("a.mrc", {"chunks": (1, 2, 2)}, "has no place for chunks"),
        ("a.h5", {"chunks": (1, 0, 2)}, "chunks"),
        ("a.tif", {"chunks": (20, 16)}, "multiples of 16"),
        ("a.tif", {"chunks": (2, 16, 16)}, "is no TIFF tile"),
        ("a.h5", {"axes": "zyy"}, "does not name each axis once"),
        ("a.h5", {"axes": "zyx", "spacing": {"t": 1}}, "spacing names 't'"),
        ("a.h5", {"spacing": {"z": (0, "m")}}, "is no distance"),
        ("a.h5", {"spacing": (1, 1, 1)}, "does not name its axes"),
        ("a.ome.tif", {"axes": ("theta", "y", "x")}, "not those of OME-TIFF"),
        ("a.ome.tif", {"spacing": {"z": (1, "degree")}}, "no spacing along 'z' in 'degree'"),
        ("a.ome.zarr", {"axes": "zcyx"}, "in that order"),
        ("a.mrc", {"axes": "cyx"}, "not those of MRC"),
        ("a.mrc", {"attrs": {"a": "b" * 80}}, "attrs do not fit"),
        ("a.h5", {"attrs": {"a": {"b": 1}}}, "attrs['a'] cannot be stored"),
        ("a.nc", {"attrs": {"CLASS": "b"}}, "attrs['CLASS'] cannot be stored"),
        ("a.zarr", {"attrs": {"a": object()}}, "attrs['a'] cannot be stored"),
        ("a.tif", {"attrs": {"shape": 1}}, "is the format's own"),
        ("s%d.h5", {}, "one file for each slice, which can be"),
        ("s%d_%d.tif", {}, "several numbers"),
    ],
)
def test_what_cannot_be_written_is_refused_before_any_work(tmp_path, name, options, words):
    with pytest.raises((TypeError, ValueError), match=re.escape(words)):
        write(gl.output(tmp_path / name, **options), fn=pytest.fail)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(
    ("name", "options", "values", "words"),
    [
        ("a.mrc", {}, X / 2, "cannot hold a result of dtype float64"),
        ("a.tif", {}, X.astype(np.longdouble), "cannot hold a result of dtype float128"),
        ("a.nc", {}, X * 1j, "cannot hold a result of dtype complex"),
        ("a.ome.tif", {}, X.astype("i8"), "cannot hold a result of dtype int64"),
        ("a.mrc", {}, X.ravel(), "cannot be MRC"),
        ("a.ome.tif", {}, X.ravel(), "cannot be OME-TIFF"),
        ("a.ome.zarr", {}, X.ravel(), "OME-Zarr has"),
        ("a.tif", {"compression": "gzip"}, X.ravel(), "is no image"),
        ("s%d.tif", {}, X[0], "no stack of images"),
        ("a.zarr", {"axes": "yx"}, X, "Pass 3 entries"),
        ("a.h5", {"chunks": (2, 2)}, X, "Pass 3 entries"),
        ("a.zarr", {"spacing": {"lat": 1}}, X, "spacing names 'lat'"),
    ],
)
def test_what_only_a_result_shows_is_refused_at_the_first(tmp_path, name, options, values, words):
    calls = []
    with pytest.raises((TypeError, ValueError), match=words):
        write(
            gl.output(tmp_path / name, **options), values, lambda x: calls.append(1) or x, depth=1
        )
    assert (len(calls), os.listdir(tmp_path)) == (1, [])


@pytest.mark.parametrize(
    ("name", "package", "extra"),
    [("a.nc", "h5netcdf", "netcdf"), ("a.mrc", "mrcfile", "mrc"), ("a.h5", "hdf5plugin", "hdf5")],
)
def test_a_missing_library_is_one_line(tmp_path, monkeypatch, name, package, extra):
    monkeypatch.setitem(sys.modules, package, None)
    out = gl.output(tmp_path / name, compression="zstd" if name == "a.h5" else None)
    with pytest.raises(ImportError, match=rf'^[^\n]*pip install "gapless\[{extra}\]"$'):
        write(out, fn=pytest.fail)


def test_the_command_line_stores_as_it_is_told(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    np.save("x.npy", X)
    flags = "--compression gzip --chunks 2,6,5 --axes t,y,x --spacing t=0.5:second --attrs gain=2"
    assert main(f"map numpy:negative x.npy -o a.h5 --device cpu {flags}".split()) == 0
    with h5py.File("a.h5") as file:
        data = file["data"]
        assert (data.compression, data.chunks, data.attrs["gain"]) == ("gzip", (2, 6, 5), 2)
        assert [axis.label for axis in data.dims] == ["t", "y", "x"]
    assert gl.open("a.h5").spacing == {"t": (0.5, "second")}


@pytest.mark.parametrize("other", ["y1.tif", "y1%d.tif"])
@pytest.mark.parametrize("order", [1, -1])
def test_no_result_takes_the_name_of_anothers_slice(tmp_path, other, order):
    def both(x):
        return x, x + 1

    with pytest.raises(ValueError, match="twice"):
        gl.map(both, X, out=(tmp_path / "y%d.tif", tmp_path / other)[::order])
    assert os.listdir(tmp_path) == []
    first, second = gl.map(both, X, out=(tmp_path / "y%d.tif", tmp_path / f"z{other}")[::order])
    assert np.array_equal(second[...] - first[...], np.ones_like(X))
