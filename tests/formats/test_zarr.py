"""Zarr 2 and 3: arrays, groups, and results whose storage chunks no two writers share."""

import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same, random_array

import gapless as gl
from gapless._core.dtypes import Layout
from gapless._formats.zarr.output import storage_chunks

zarr = pytest.importorskip("zarr")

X = random_array((40, 30), "f4")


def double(x):
    return x + x


@pytest.mark.parametrize("code", "lLqQ")
def test_both_of_numpys_types_for_64_bits_are_written(tmp_path, code):
    x = np.arange(9, dtype=code)
    gl.map(double, x, out=tmp_path / "y.zarr", device="cpu")
    assert_same(zarr.open_array(tmp_path / "y.zarr")[...], x * 2)


@pytest.mark.parametrize("storage", [{"zarr_format": 2}, {}, {"shards": (16, 30)}], ids=str)
def test_an_array_reads_the_same_by_path_and_by_handle(tmp_path, storage):
    array = zarr.create_array(tmp_path / "x", data=X, chunks=(8, 10), **storage)
    for source in (array, tmp_path / "x"):
        assert_same(gl.map(double, source, chunk=7, device="cpu"), X * 2)
        assert_same(gl.map(lambda x, w: x + w, X, gl.whole(source), device="cpu"), X * 2)


@pytest.mark.parametrize("version", [2, 3])
def test_a_result_joins_a_group_in_its_version(tmp_path, version):
    store = tmp_path / "g.zarr"
    zarr.create_group(store, zarr_format=version).create_array("x", data=X)
    gl.map(double, store, chunk=7, out=f"{store}::new/y", device="cpu")
    gl.map(double, f"{store}::new/y", out=store / "z", device="cpu")
    group = zarr.open_group(store, mode="r")
    for name, factor in (("x", 1), ("new/y", 2), ("z", 4)):
        assert_same(group[name][...], X * factor)
    with pytest.raises(ValueError, match="It has: new/y, x, z"):
        gl.open(store)


def test_a_folder_that_is_not_one_array_is_never_replaced(tmp_path):
    zarr.create_group(tmp_path / "group.zarr").create_array("x", data=X)
    (tmp_path / "notes.zarr").mkdir()
    (tmp_path / "notes.zarr" / "notes.txt").touch()
    for name in ("group.zarr", "notes.zarr"):
        with pytest.raises(ValueError, match="would be lost"):
            gl.map(pytest.fail, X, out=tmp_path / name)


def test_a_handle_on_the_input_is_known_as_the_input(tmp_path):
    array = zarr.create_array(tmp_path / "x.zarr", data=X, chunks=(4, 30))
    with pytest.raises(ValueError, match="is read from"):
        gl.map(pytest.fail, array, out=tmp_path / "x.zarr")
    gl.map(
        lambda x: x[:-2], tmp_path / "x.zarr", out=array,
        chunk=4, halo=1, boundary="wrap", crop=False, device="cpu",
    )  # fmt: skip
    assert_same(array[...], np.roll(X, 1, axis=0))


def test_damage_is_named(tmp_path):
    zarr.create_array(tmp_path / "x.zarr", data=X, chunks=(8, 30))
    (tmp_path / "x.zarr/c/1/0").write_bytes(b"cut")
    with pytest.raises(ValueError, match=r"x\.zarr that starts at \(8, 0\).* cannot be decoded"):
        gl.map(double, tmp_path / "x.zarr", device="cpu")
    (tmp_path / "x.zarr/zarr.json").write_text('{"shape": [4')
    with pytest.raises(ValueError, match="truncated"):
        gl.open(tmp_path / "x.zarr")


@pytest.mark.parametrize("dtype", ["|O", "<f4"])
def test_a_pickle_codec_is_refused(tmp_path, dtype):
    zarr.create_array(tmp_path / "x.zarr", data=X, zarr_format=2)
    path = tmp_path / "x.zarr/.zarray"
    changed = {"dtype": dtype, "filters": [{"id": "pickle", "protocol": 5}]}
    path.write_text(json.dumps(json.loads(path.read_text()) | changed))
    with pytest.raises(ValueError, match=r"never loaded|not of numbers"):
        gl.open(tmp_path / "x.zarr")


@given(st.lists(st.tuples(st.integers(1, 3000), st.integers(0, 5000)), min_size=1, max_size=3))
def test_no_storage_chunk_is_shared_by_two_results(axes):
    grain, shape = zip(*axes, strict=True)
    chunks = storage_chunks(Layout(shape, np.dtype("f4")), grain)
    for size, step, length in zip(chunks, grain, shape, strict=True):
        assert size >= 1
        assert step >= length or step % size == 0


def test_a_release_of_zarr_that_misreads_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("zarr.__version__", "3.1.2")
    with pytest.raises(ImportError, match=r"3\.1\.2 is too old.*gapless\[zarr\]"):
        gl.map(lambda x: x, np.ones(3), out=tmp_path / "y.zarr", device="cpu")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("event", ["renamed", "replaced", "overwritten"])
def test_a_store_that_has_gone_gives_no_fill_values(tmp_path, version, event):
    path = tmp_path / "x.zarr"
    handle = zarr.create_array(path, data=X, chunks=(8, 30), zarr_format=version)
    opened = gl.open(path)
    if event == "renamed":
        path.rename(tmp_path / "y.zarr")
    elif event == "replaced":
        gl.map(double, X[:20], chunk=8, out=path, device="cpu")
    else:
        zarr.create_array(path, data=X, chunks=(40, 30), zarr_format=version, overwrite=True)
    for source in (opened, handle):
        with pytest.raises(ValueError, match="renamed, removed or replaced"):
            gl.map(double, source, device="cpu")


def test_a_store_that_has_grown_or_got_attributes_is_still_read(tmp_path):
    handle = zarr.create_array(tmp_path / "x.zarr", data=X, chunks=(8, 30))
    opened = gl.open(tmp_path / "x.zarr")
    handle.attrs["note"] = "longer"
    handle.append(X)
    assert_same(opened[...], X)


@pytest.mark.skipif(not hasattr(zarr.Array, "read_chunk_sizes"), reason="needs zarr 3.2")
def test_chunks_of_several_sizes_are_read_and_written(tmp_path):
    with zarr.config.set({"array.rectilinear_chunks": True}):
        path = tmp_path / "x.zarr"
        array = zarr.create_array(path, shape=X.shape, dtype="f4", chunks=[[3, 30, 7], [30]])
        gl.map(double, X, out=array, chunk=4, device="cpu")
        for source in (path, array):
            assert_same(gl.map(double, source, chunk=7, device="cpu"), X * 4)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("version", [2, 3])
def test_coordinates_scalars_and_text_are_not_the_one_array(tmp_path, version):
    xarray = pytest.importorskip("xarray")
    labels = {"y": ("y", np.arange(40), {"bounds": "edges"}), "lat": (("y", "x"), X)}
    others = {"edges": (("y", "end"), np.ones((40, 2))), "crs": 0, "note": ("x", ["a"] * 30)}
    dataset = xarray.Dataset({"v": (("y", "x"), -X), **others}, labels)
    dataset.to_zarr(tmp_path / "x.zarr", zarr_format=version)
    assert_same(gl.open(tmp_path / "x.zarr")[...], -X)


@pytest.mark.parametrize(
    ("storage", "link"),
    [({}, "c/2/0"), ({}, "c/2"), ({"shards": (16, 30)}, "c/1/0"), ({"zarr_format": 2}, "2.0"),
     ({"zarr_format": 2, "compressors": {"id": "bz2"}}, "2.0")],
    ids=str,
)  # fmt: skip
def test_a_link_to_a_chunk_that_is_not_there_gives_no_fill_values(tmp_path, device, storage, link):
    handle = zarr.create_array(path := tmp_path / "x.zarr", data=X, chunks=(8, 30), **storage)
    (path / link).rename(tmp_path / "annex")
    (path / link).symlink_to(tmp_path / "annex")
    assert_same(gl.map(double, opened := gl.open(path), device=device), X * 2)
    (tmp_path / "annex").rename(tmp_path / "dropped")
    with pytest.raises(ValueError, match="is a link to"):
        opened[16]
    for source in (opened, handle, opened.view[9:], gl.open([path, path])):
        with pytest.raises(ValueError, match="is a link to"):
            gl.map(double, source, device=device)
    assert_same(gl.map(double, opened.view[:16], device=device), X[:16] * 2)


def test_a_link_to_attributes_that_are_not_there_is_refused(tmp_path):
    zarr.create_array(path := tmp_path / "x.zarr", data=X, zarr_format=2)
    (path / ".zattrs").unlink()
    (path / ".zattrs").symlink_to("gone")
    with pytest.raises(ValueError, match="is a link to gone"):
        gl.open(path)


def test_chunks_that_are_coded_anew_in_their_folder_are_not_misread(tmp_path):
    options = {"data": X, "zarr_format": 2, "compressors": None}
    zarr.create_array(tmp_path / "x.zarr", **options)
    zarr.create_array(tmp_path / "y.zarr", order="F", attributes={"new": 1}, **options)
    opened = gl.open(tmp_path / "x.zarr")
    shutil.copytree(tmp_path / "y.zarr", tmp_path / "x.zarr", dirs_exist_ok=True)
    with pytest.raises(ValueError, match="replaced since it was opened"):
        opened[...]


@pytest.mark.parametrize(
    ("out", "file"),
    [("y.zarr", "notes.txt"), ("y.zarr", "c/0/notes.txt"), ("y.zarr::a", "a/.gitattributes"),
     ("y.ome.zarr", "notes.txt"), ("y.ome.zarr", "0/notes.txt")],
)  # fmt: skip
def test_anothers_file_in_an_array_is_never_deleted(tmp_path, out, file):
    gl.map(double, X, out=tmp_path / out, device="cpu")
    (file := tmp_path / out.partition("::")[0] / file).touch()
    with pytest.raises(ValueError, match=f"{file.name}.*would be lost"):
        gl.map(pytest.fail, X, out=tmp_path / out)
    file.rename(file.with_name(".DS_Store"))
    assert_same(gl.map(np.negative, X, out=tmp_path / out, device="cpu")[...], -X)
