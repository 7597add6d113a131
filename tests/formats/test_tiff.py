"""TIFF: stacks however they are stored, and folders of one file for each slice."""

import os
import pickle

import numpy as np
import pytest
from support import assert_same, random_array

import gapless as gl
from gapless._core.dtypes import Layout
from gapless._formats.locations import Location
from gapless._formats.tiff.output import Tiff

tifffile = pytest.importorskip("tifffile")

X = random_array((6, 70, 90), "u2")


def assert_reads_as(path, expected, device="cpu"):
    for axis in range(expected.ndim):
        chunk = expected.shape[axis] // 3 + 1
        assert_same(gl.map(lambda x: x, path, axis=axis, chunk=chunk, device=device), expected)
    assert np.array_equal(gl.open(path)[..., -1], expected[..., -1])


@pytest.mark.parametrize(
    "storage",
    [
        {},
        {"bigtiff": True, "byteorder": ">"},
        {"imagej": True},
        {"imagej": True, "truncate": True},
        {"ome": True, "compression": "zlib"},
        {"metadata": None, "compression": "zlib", "rowsperstrip": 16, "byteorder": ">"},
        {"compression": "zlib", "predictor": True, "tile": (32, 48)},
        {"tile": (32, 48)},
        {"volumetric": True, "tile": (4, 32, 32), "compression": "zlib"},
    ],
    ids=str,
)
def test_a_stack_reads_as_tifffile_wrote_it(tmp_path, device, storage):
    tifffile.imwrite(tmp_path / "x.tif", X, **storage)
    assert_reads_as(tmp_path / "x.tif", X, device)


@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize(
    ("shape", "storage"),
    [
        ((20, 30, 3), {"photometric": "rgb"}),
        ((2, 3, 20, 30), {"photometric": "rgb", "planarconfig": "separate"}),
        ((2, 1, 5, 20, 30, 1), {}),
        ((5, 1, 30), {}),
    ],
    ids=str,
)
def test_colour_and_many_axes(tmp_path, shape, storage, compression):
    x = random_array(shape, "u1")
    tifffile.imwrite(tmp_path / "x.tif", x, compression=compression, **storage)
    assert_reads_as(tmp_path / "x.tif", x)


@pytest.mark.parametrize("metadata", [None, {}])
@pytest.mark.parametrize("spacing", [0, 40])
def test_a_stack_that_was_written_a_page_at_a_time(tmp_path, metadata, spacing):
    with tifffile.TiffWriter(tmp_path / "x.tif") as file:
        for number, page in enumerate(X):
            file.write(page, metadata=metadata, software="camera" + "." * spacing * number)
    assert_reads_as(tmp_path / "x.tif", X)


@pytest.mark.parametrize("count", [3, 6, 9])
def test_pages_that_are_stored_in_several_ways_keep_their_order(tmp_path, count):
    x = random_array((count, 5, 6), "u2")
    with tifffile.TiffWriter(tmp_path / "x.tif") as file:
        for number, page in enumerate(x):
            file.write(page, compression="zlib" if number % 2 else None, metadata=None)
    assert_reads_as(tmp_path / "x.tif", x)


@pytest.mark.parametrize("storage", [{"tile": (16, 16)}, {"compression": "zlib"}], ids=str)
def test_a_file_that_was_written_again_is_not_read_by_its_old_description(tmp_path, storage):
    x = random_array((6, 20, 24), "u2")
    tifffile.imwrite(tmp_path / "x.tif", x, **storage)
    stored = gl.open(tmp_path / "x.tif")
    tifffile.imwrite(tmp_path / "x.tif", x.astype("f4"), **storage)
    for read in (np.asarray, lambda array: gl.map(lambda x: x, array, device="cpu")):
        with pytest.raises(ValueError, match="changed since it was opened"):
            read(stored)


def test_series_that_differ_must_be_named(tmp_path):
    with tifffile.TiffWriter(tmp_path / "x.tif") as file:
        file.write(X)
        file.write(X[0, :9])
    with pytest.raises(ValueError, match="It has: 0, 1"):
        gl.open(tmp_path / "x.tif")
    assert_same(gl.open(f"{tmp_path}/x.tif::1")[...], X[0, :9])


@pytest.mark.parametrize(
    "storage",
    [{"compression": "zlib", "metadata": None}, {"imagej": True, "truncate": True}, {}],
    ids=str,
)
def test_a_stack_that_is_cut_off_anywhere_is_not_taken_for_a_shorter_one(tmp_path, storage):
    tifffile.imwrite(tmp_path / "x.tif", X, **storage)
    whole = (tmp_path / "x.tif").read_bytes()
    for size in range(100, len(whole) - 100, 1709):
        (tmp_path / "x.tif").write_bytes(whole[:size])
        with pytest.raises(ValueError, match="truncated"):
            gl.open(tmp_path / "x.tif")


@pytest.fixture
def slices(tmp_path):
    folder = tmp_path / "scan [2]"
    folder.mkdir()
    for number, page in zip((1, 2, 9, 10, 11, 100), X, strict=True):
        name = f"slice{number}.{'TIFF' if number == 9 else 'tif'}"
        tifffile.imwrite(folder / name, page, compression="zlib" if number % 2 else None)
    (folder / "notes.txt").write_text("not a slice")
    (folder / "._slice1.tif").write_text("left by another system")
    return folder


def test_a_folder_or_a_pattern_is_stacked_in_natural_order(slices):
    assert_reads_as(slices, X)
    assert_reads_as(slices / "slice*", X)
    assert_reads_as(slices / "slice1?.tif", X[3:5])
    assert_reads_as(slices / "slice2*", X[1:2])


def test_a_slice_that_differs_is_named(slices):
    tifffile.imwrite(slices / "slice50.tif", X[0, :9])
    with pytest.raises(ValueError, match=r"slice50\.tif holds uint16 \(9, 90\)"):
        gl.open(slices)


def test_a_folder_with_a_gap_is_refused_and_a_list_is_stacked_as_given(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number in (0, 1, 2, 4):
        tifffile.imwrite(f"{number}.tif", X[number])
    with pytest.raises(ValueError, match=r"between '2\.tif' and '4\.tif'.*a list of the paths"):
        gl.open(tmp_path)
    listed = gl.open(["4.tif", tmp_path / "0.tif", "2.tif", "4.tif"])
    monkeypatch.chdir("/")
    assert_same(pickle.loads(pickle.dumps(listed))[...], X[[4, 0, 2, 4]])


def test_a_list_resumes_only_in_the_same_order(tmp_path):
    paths, out = [tmp_path / folder / "x.tif" for folder in "abcdef"], tmp_path / "y.npy"
    for path, page in zip(paths, X, strict=True):
        path.parent.mkdir()
        tifffile.imwrite(path, page)
        os.utime(path, (0, 0))

    def run(paths, last):
        def fn(x):
            if np.array_equal(x[0], last):
                raise KeyError
            return x

        return gl.map(fn, gl.open(paths), chunk=1, out=out, resume=True, device="cpu")

    with pytest.raises(KeyError):
        run(paths, X[-1])
    with pytest.raises(ValueError, match="resume"):
        run(paths[::-1], None)
    assert_same(run(paths, None)[...], X)


def test_a_list_of_anything_but_arrays_is_refused(tmp_path):
    for paths, error, message in [
        ([], ValueError, "is empty"),
        ([3], TypeError, "not a path"),
        ([tmp_path], ValueError, "is a folder"),
        ([tmp_path / "x.tif"], FileNotFoundError, r"x\.tif"),
    ]:
        with pytest.raises(error, match=message):
            gl.open(paths)


def test_a_folder_without_slices_is_refused(tmp_path):
    with pytest.raises(ValueError, match="has no TIFF files"):
        gl.open(tmp_path)


def test_a_result_past_four_gibibytes_is_a_bigtiff(tmp_path):
    layout = Layout((5, 1 << 15, 1 << 15), np.dtype("u1"))
    Tiff().create(tmp_path / "x.tif", layout, layout.shape, Location(tmp_path))  # a sparse file
    with tifffile.TiffFile(tmp_path / "x.tif") as file:
        assert (file.is_bigtiff, file.series[0].shape) == (True, layout.shape)
