"""Packed and masked values are xarray's, bit for bit, wherever they are unpacked."""

import itertools
import json
import os
import pickle
import shutil
import warnings

import numpy as np
import pytest
from support import assert_same, host

import gapless as gl
from gapless._arrays.unpacking import PackedChunk
from gapless._core.dtypes import Layout
from gapless._core.packing import packing_of
from gapless._engine.coded import Coded
from gapless._engine.link import Link
from gapless._engine.options import make_link

h5py = pytest.importorskip("h5py")
xarray = pytest.importorskip("xarray")

f4, f8 = np.float32, np.float64
CASES = [
    ("i2", {"scale_factor": f4(0.01), "add_offset": f4(273.15), "_FillValue": np.int16(-1)}),
    (">i2", {"scale_factor": f8(0.01), "add_offset": f8(273.15)}),
    ("i2", {"scale_factor": f4(0.1), "add_offset": f8(1 / 3)}),
    ("i4", {"scale_factor": f4(0.1), "add_offset": f4(0.7)}),
    ("i4", {"scale_factor": f4(0.1), "_FillValue": np.int32(2**31 - 1)}),
    ("u2", {"add_offset": f4(0.1), "missing_value": np.array([0, 7, 65535], "u2")}),
    ("u4", {"scale_factor": f8(1e-3), "missing_value": 7.5}),
    ("u8", {"_FillValue": np.uint64(2**64 - 1)}),
    ("i8", {"missing_value": np.int64(7), "_FillValue": np.int64(0)}),
    ("i1", {"missing_value": np.int8(-1)}),
    ("i1", {"_Unsigned": "true"}),
    ("i2", {"_Unsigned": "true", "_FillValue": np.int16(-1), "scale_factor": f4(0.3)}),
    ("i2", {"_Unsigned": "true", "missing_value": np.int16(-1)}),
    ("u1", {"_Unsigned": "false", "scale_factor": f8(0.3)}),
    ("u2", {"scale_factor": np.uint16(3)}),
    ("i2", {"scale_factor": f4(2), "missing_value": f4("nan")}),
    ("f4", {"_FillValue": f4(0)}),
    ("f4", {"missing_value": f8(-1), "_FillValue": f4(7)}),
    ("f4", {"_FillValue": f4("nan"), "scale_factor": f8(0.1), "add_offset": f8(0.7)}),
    ("f8", {"_FillValue": f8(-1), "scale_factor": f4(0.1)}),
    ("f2", {"_FillValue": np.float16(7)}),
    ("i1", {"dtype": "bool"}),
]
PACKED = CASES[0][1]


def numbers(dtype, tiny=False):
    """Random ones, after the ends of the range and all that CASES mask."""
    dtype, rng = np.dtype(dtype), np.random.default_rng(0)
    if dtype.kind == "f":
        values = rng.normal(0, 100, 240).astype(dtype)
        values[:6] = 0, -0.0, 7, -1, 0.1, np.finfo(dtype).smallest_subnormal if tiny else 1
    else:
        values = np.frombuffer(rng.bytes(240 * dtype.itemsize), dtype).copy()
        values[:4] = 0, 7, np.iinfo(dtype).max, -1 if dtype.kind == "i" else 1
    return values.reshape(20, 12)


def write(path, stored, attributes, **options):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=stored, **options).attrs.update(attributes)
    return path


def decoded(stored, attributes):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        dataset = xarray.Dataset({"x": (("a", "b"), stored, attributes)})
        return xarray.decode_cf(dataset)["x"].values


def assert_same_bits(actual, expected):
    actual = host(actual)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert actual.tobytes() == expected.tobytes()


@pytest.fixture(params=range(len(CASES)))
def case(request, tmp_path):
    dtype, attributes = CASES[request.param]
    stored = numbers(dtype, tiny="scale_factor" not in attributes)
    return write(tmp_path / "x.nc", stored, attributes), decoded(stored, attributes)


def test_slices_and_chunks_have_xarrays_values(case, device):
    path, expected = case
    assert_same_bits(gl.open(path)[3:, ::2], expected[3:, ::2])
    assert_same_bits(gl.map(lambda x: x, path, chunk=7, device=device), expected)


def test_pytorch_unpacks_to_the_same_bits(case):
    torch = pytest.importorskip("torch")
    from gapless._frameworks.torch import unpack

    array, expected = gl.open(case[0]), case[1].copy()
    stored = array.packed[...].astype(array.packed.dtype.newbyteorder("="))
    expected[:1] = 0
    assert_same_bits(unpack(torch.from_numpy(stored), array.packing, [np.s_[:1,]]), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("using", ["cupy", "torch", "numba", "jax"])
def test_every_framework_gets_the_same_bits(case, using):
    package = pytest.importorskip("numba.cuda" if using == "numba" else using)
    path, expected = case
    if using == "jax" and package.dtypes.canonicalize_dtype(expected.dtype) != expected.dtype:
        pytest.skip("JAX is set to 32 bits")
    options = {"halo": (2, 0), "boundary": "constant", "crop": False}
    result = gl.map(lambda x: x, path, chunk=20, using=using, device="cuda", **options)
    assert_same_bits(result, np.pad(expected, ((2, 0), (0, 0))))


def test_the_stored_bytes_are_what_travels(tmp_path, monkeypatch):
    sent, upload = [], Link._upload
    monkeypatch.setattr(Link, "_upload", lambda *a: sent.append(a[2].dtype) or upload(*a))
    gl.map(lambda x: x, write(tmp_path / "x.nc", numbers("i2"), PACKED), chunk=7, device="cpu")
    assert set(sent) == {np.dtype("i2")}


def test_the_stored_numbers_may_be_coded_too(device):
    class Halves(Coded):
        parts, layout = np.split(numbers("i2"), 2), Layout((10, 12), np.dtype("i2"))

        def decode(self, item, blocks):
            return blocks[1]

    link = make_link(device, "cupy" if device == "cuda" else "numpy", None)
    with link.scope():
        values = link.get(link.put(PackedChunk(Halves(), packing_of(PACKED, np.dtype("i2")), ())))
    assert_same_bits(values, decoded(numbers("i2"), PACKED)[10:])


@pytest.mark.parametrize("boundary", ["constant", "edge"])
@pytest.mark.parametrize("before", [None, lambda x: x], ids=["device", "before"])
@pytest.mark.parametrize("storage", [{}, {"compression": "gzip"}], ids=str)
def test_halos_and_padding_are_those_of_the_values(tmp_path, device, boundary, before, storage):
    path, seen = write(tmp_path / "x.nc", numbers("i2"), PACKED, **storage), []
    gl.map(
        lambda x: seen.append(host(x).copy()) or x, path, axis=(0, 1), chunk=8, halo=2,
        tail="pad", boundary=boundary, before=before, device=device,
    )  # fmt: skip
    padded = np.pad(decoded(numbers("i2"), PACKED), (2, 6), boundary)
    corners = [(row, column) for row in (0, 8, 16) for column in (0, 8)]
    for tile, (row, column) in zip(seen, corners, strict=True):
        assert_same_bits(tile, padded[row : row + 12, column : column + 12])


def test_a_whole_argument_and_a_pickle_are_unpacked(tmp_path, device):
    path = write(tmp_path / "x.nc", numbers("i2"), PACKED)
    expected = decoded(numbers("i2"), PACKED)
    assert_same_bits(gl.map(lambda x, w: w, expected, gl.whole(path), device=device), expected)
    assert_same_bits(pickle.loads(pickle.dumps(gl.open(path)))[...], expected)
    assert_same(pickle.loads(pickle.dumps(gl.open(path, unpack=False)))[...], numbers("i2"))


def test_outside_netcdf_the_user_must_say(tmp_path):
    path = write(tmp_path / "x.h5", numbers("i2"), PACKED)
    with pytest.raises(ValueError, match=r"scale_factor.*unpack=True.*unpack=False"):
        gl.map(pytest.fail, path)
    assert_same(gl.open(path, unpack=False)[...], numbers("i2"))
    assert_same_bits(gl.open(path, unpack=True)[...], decoded(numbers("i2"), PACKED))
    with h5py.File(path, "r+") as file:
        assert_same(gl.map(lambda x: x, file["x"], device="cpu"), numbers("i2"))
        file.attrs["_NCProperties"] = "version=2"
    assert gl.open(path).dtype == f4


def test_a_missing_value_is_compared_at_the_stored_precision(tmp_path):
    path = write(tmp_path / "x.nc", f4([1e20, np.inf, 1]), {"missing_value": f8([1e20, 1e300])})
    assert_same_bits(gl.open(path)[...], f4([np.nan, np.inf, 1]))


def test_a_run_on_the_stored_numbers_resumes_only_on_those(tmp_path):
    path = write(tmp_path / "x.nc", numbers("f4"), {"_FillValue": f4(7)})
    options = {"chunk": 2, "out": tmp_path / "y.npy", "resume": True, "device": "cpu"}
    with pytest.raises(ZeroDivisionError):
        gl.map(
            lambda x: x if gl.current().index < 8 else 1 / 0, gl.open(path, unpack=False), **options
        )
    with pytest.raises(ValueError, match="unpack=False"):
        gl.map(lambda x: x, path, **options)
    assert_same(gl.map(lambda x: x, gl.open(path, unpack=False), **options)[...], numbers("f4"))


def test_attributes_that_change_nothing_need_no_choice(tmp_path):
    path = write(tmp_path / "x.h5", numbers("f4"), {"_FillValue": f4("nan")})
    assert_same(gl.open(path)[...], numbers("f4"))


def test_bad_attributes_and_options_are_named(tmp_path):
    path = write(tmp_path / "x.nc", numbers("i2"), {"scale_factor": "large"})
    with pytest.raises(ValueError, match=r"scale_factor is not one number.*unpack=False"):
        gl.open(path)
    with pytest.raises((TypeError, ValueError), match="unpack='yes'"):
        gl.open(path, unpack="yes")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize(
    "encoding",
    [
        {"dtype": "i2", "scale_factor": 0.1, "add_offset": 3.3, "_FillValue": -99},
        {"dtype": "f4", "_FillValue": -99.5},
        {"dtype": "f4", "scale_factor": 0.1},
        {"dtype": "i4", "_FillValue": None},
        {"dtype": "c8", "_FillValue": 7 + 0j},
    ],
    ids=str,
)
def test_zarr_is_read_as_xarray_reads_it(tmp_path, version, encoding):
    pytest.importorskip("zarr")
    values, path = numbers("f4").astype("c8" if encoding["dtype"] == "c8" else "f4"), tmp_path / "x"
    values[5] = 0 if encoding["dtype"] == "i4" else np.nan
    xarray.Dataset({"x": (("a", "b"), values)}).to_zarr(
        path, zarr_format=version, encoding={"x": encoding}
    )
    expected = xarray.open_zarr(path, chunks=None)["x"].values
    assert_same_bits(gl.map(lambda x: x, path, chunk=7, device="cpu"), expected)


def test_the_fill_value_of_plain_zarr_masks_nothing(tmp_path):
    zarr = pytest.importorskip("zarr")
    zarr.create_array(tmp_path / "x.zarr", data=numbers("i2"), fill_value=0, zarr_format=2)
    assert_same(gl.open(tmp_path / "x.zarr")[...], numbers("i2"))


@pytest.mark.parametrize("fill", [0, 7])
@pytest.mark.parametrize("way", ["", "::s/0", "/s/0", ".zip"])
def test_the_fill_value_of_an_image_masks_nothing(tmp_path, way, fill):
    zarr = pytest.importorskip("zarr")
    image = {"multiscales": [{"datasets": [{"path": "0"}]}]}
    root = zarr.create_group(path := tmp_path / "x.zarr", zarr_format=2)
    root.create_group("s", attributes=image).create_array(
        "0", data=numbers("u2"), fill_value=fill, attributes={"_ARRAY_DIMENSIONS": ["y", "x"]}
    )
    shutil.make_archive(path, "zip", path)
    assert_same(gl.open(f"{path}{way}")[...], numbers("u2"))
    assert "_FillValue" not in gl.open(f"{path}{way}").attrs


@pytest.mark.filterwarnings("ignore")
def test_zero_is_missing_only_where_xarray_or_the_user_has_said_so(tmp_path):
    zarr = pytest.importorskip("zarr")
    stored, path = numbers("u2"), tmp_path / "x.zarr"
    masked = np.where(stored, stored, np.nan).astype(f4)
    zarr.create_array(
        path, data=stored, zarr_format=2, attributes={"_ARRAY_DIMENSIONS": ["Y", "X"]}
    )
    assert_same(gl.open(path)[...], stored)
    gl.map(
        lambda x: x, stored, out=gl.output(path, axes="yx", attrs={"_FillValue": 0}), device="cpu"
    )
    assert_same_bits(gl.open(path)[...], masked)
    dataset = xarray.Dataset({"x": (("a", "b"), stored, {"_FillValue": 0})})
    dataset.to_zarr(path, mode="w", zarr_format=2)
    for way in (path, path / "x"):
        assert_same_bits(gl.open(way)[...], masked)


def test_unsigned_may_be_spelled_in_capitals(tmp_path):
    path = write(tmp_path / "x.nc", numbers("i1"), {"_Unsigned": "True"})
    assert_same(gl.open(path)[...], numbers("i1").view("u1"))


def packed_store(kind, folder):
    """Return the path of some packed numbers, and a function that sets their attributes."""
    stored = numbers("i2")
    if kind.startswith("zarr"):
        zarr, is_old = pytest.importorskip("zarr"), kind != "zarr 3"
        path = f"memory://{folder.name}/x.zarr" if kind == "zarr URL" else str(folder / "x.zarr")
        names = {"attributes": {"_ARRAY_DIMENSIONS": ["a", "b"]}, "fill_value": None}
        options = {"zarr_format": 2, **names} if is_old else {"dimension_names": ["a", "b"]}
        array = zarr.create_array(path, data=stored, **options)
        if is_old and kind != "zarr URL":  # as older releases do, which leave .zarray alone
            file = folder / "x.zarr/.zattrs"
            return path, lambda attrs: file.write_text(json.dumps(names["attributes"] | attrs))
        return path, array.attrs.update
    path, library = folder / "x.nc", pytest.importorskip("netCDF4")
    if kind == "virtual":
        layout = h5py.VirtualLayout(stored.shape, stored.dtype)
        layout[...] = h5py.VirtualSource(write(folder / "s.h5", stored, {}), "x", stored.shape)
        with h5py.File(path, "w") as file:
            file.create_virtual_dataset("x", layout)
    else:
        with library.Dataset(path, "w", format=kind if "3" in kind else "NETCDF4") as file:
            file.createDimension("a", None if kind == "padded" else 20)
            file.createDimension("b", 12)
            file.createVariable("x", "i2", ("a", "b"), zlib=kind == "gzip")[:] = stored
            if kind == "padded":
                file.createVariable("a", "i2", "a")[:] = np.arange(21)

    def update(attrs):
        if "3" in kind:
            with library.Dataset(path, "a") as file:
                file["x"].setncatts(attrs)
        else:
            with h5py.File(path, "a") as file:
                file["x"].attrs.update(attrs)
        # Two writes within a tick of the clock would leave one time.
        os.utime(path, (0, next(seconds)))

    seconds = itertools.count()
    return path, update


@pytest.mark.parametrize("first", [{"units": "K"}, {"scale_factor": 0.5}], ids=str)
@pytest.mark.parametrize(
    "kind",
    ["contiguous", "gzip", "padded", "virtual", "NETCDF3_CLASSIC", "NETCDF3_64BIT_DATA",
     "zarr 2", "zarr 3", "zarr URL"],
)  # fmt: skip
def test_an_opened_array_is_refused_once_it_is_packed_otherwise(tmp_path, kind, first):
    path, update = packed_store(kind, tmp_path)
    update(first)
    opened, stored = gl.open(path), gl.open(path, unpack=False)
    if kind not in (
        "NETCDF3_CLASSIC",
        "zarr URL",
    ):  # the one moves its numbers, the other is strict
        update({**first, "note": "harmless"})
    assert np.array_equal(opened[:20], numbers("i2") * first.get("scale_factor", 1))
    update({"scale_factor": 0.25})
    for read in (np.asarray, lambda array: gl.map(lambda x: x, array, device="cpu")):
        for array in (opened, opened.view[2:]):
            with pytest.raises(ValueError, match="since it was opened"):
                read(array)
    if kind not in ("NETCDF3_CLASSIC", "zarr URL"):
        assert np.array_equal(stored[:20], numbers("i2"))


def test_a_real_mask_of_ocean_basins(data, device):
    with h5py.File(data / "basin_mask.nc") as file:
        stored = file["basin"][...]
    expected = np.where(stored == -100, np.nan, stored).astype(f4)
    assert_same_bits(gl.map(lambda x: x, data / "basin_mask.nc", chunk=9, device=device), expected)
