"""`open` on `.npy` and raw files, paths as people write them, and slicing in every format."""

import bz2
import gzip
import io
import lzma
import pickle

import numpy as np
import pytest
from sample_files import SUFFIXES, save
from support import assert_same, random_array, run_quietly

import gapless as gl

DESCRIBED = [suffix for suffix in SUFFIXES if suffix not in (".raw", ".zarr")]


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["<f4", ">f4", ">i2", ">c16"])
@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_npy_in_either_order_and_byte_order(tmp_path, order, dtype, version):
    x = np.asarray(random_array((5, 6, 7), dtype), order=order)
    with (tmp_path / "x.npy").open("wb") as file:
        np.lib.format.write_array(file, x, version)
    assert_same(gl.open(file.name)[...], x)
    assert np.array_equal(gl.map(lambda x: x, file.name, axis=1, chunk=4, device="cpu"), x)


def test_arrays_that_were_saved_into_one_npy_file_are_not_taken_for_the_first(tmp_path):
    x = np.arange(6, dtype="<i2").reshape(2, 3)
    with (path := tmp_path / "x.npy").open("wb") as file:
        np.save(file, x), np.save(file, x + 1)
    with pytest.raises(ValueError, match=r"several.*shape=\(2, 3\), dtype='<i2', offset=128\."):
        gl.open(path)
    assert_same(gl.open(path, shape=(2, 3), dtype="<i2", offset=128)[...], x)


def test_a_real_npy_file(data):
    assert_same(np.asarray(gl.open(data / "test_arr_in.npy")), np.load(data / "test_arr_in.npy"))


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_slicing_means_what_it_does_in_numpy(tmp_path, suffix):
    x = random_array((5, 6, 7), "i4")
    stored = save(tmp_path / f"x{suffix}", x)
    stored = stored if suffix == ".raw" else gl.open(stored)
    at = np.s_
    for index in (
        2, -1, (), at[1:4], at[::-2, 3], at[..., 5:1:-3], at[None, 1, ..., None], at[4:2], at[:99],
        at[1, 2, 3], at[[3, -4], :, 2], at[[], 1], x[:, 0, 0] > 50, np.int64(1),
    ):  # fmt: skip
        assert_same(stored[index], x[index])
    for index in (5, -6, (0, 0, 0, 0), [0, 9]):
        with pytest.raises(IndexError):
            stored[index]
    assert (len(stored), stored.ndim, stored.size, stored.nbytes) == (5, 3, x.size, x.nbytes)


@pytest.mark.parametrize(
    ("suffix", "variant"),
    [(".npy", ".NPY"), (".h5", ".HDF5"), (".h5", ".nxs"), (".tif", ".TIFF"), (".zarr", ".Zarr")],
)
def test_names_as_people_write_them(tmp_path, monkeypatch, suffix, variant):
    monkeypatch.setenv("HOME", str(tmp_path))
    x = random_array((4, 5))
    save(tmp_path / f"x{suffix}", x).rename(tmp_path / f"März [1] a::b{variant}")
    gl.map(lambda x: -x, f"~/März [1] a::b{variant}", out=f"~/été 2{variant}", device="cpu")
    assert_same(gl.open(tmp_path / f"été 2{variant}")[:], -x)


@pytest.mark.parametrize("suffix", DESCRIBED)
def test_a_file_with_no_known_suffix_is_known_by_its_signature(tmp_path, suffix):
    x = random_array((4, 5))
    assert_same(gl.open(save(tmp_path / f"x{suffix}", x).rename(tmp_path / "x.001"))[:], x)


@pytest.mark.parametrize("suffix", DESCRIBED)
@pytest.mark.parametrize("kept", [0.0001, 0.002, 0.5, 0.99])
def test_a_truncated_file_says_so(tmp_path, suffix, kept):
    path = save(tmp_path / f"x{suffix}", random_array((6, 20, 30)))
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(ValueError, match="truncated"):
        gl.open(path)


@pytest.mark.parametrize("suffix", DESCRIBED)
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "it is empty"),
        (b"x,y\n1,2\n3,4\n", "signature"),
        (gzip.compress(b"x", mtime=0), "gzip"),
        (pickle.dumps([1]), "a pickle"),
    ],
)
def test_a_foreign_file_is_named_for_what_it_is(tmp_path, suffix, content, cause):
    (tmp_path / f"x{suffix}").write_bytes(content)
    with pytest.raises(ValueError, match=cause):
        gl.open(tmp_path / f"x{suffix}")


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_an_opened_array_is_pickled_as_its_path(tmp_path, suffix):
    x = random_array((100, 50))
    sent = pickle.dumps(gl.map(lambda x: x, x, out=tmp_path / f"x{suffix}", device="cpu"))
    assert len(sent) < 1000
    assert_same(pickle.loads(sent)[:], x)


def test_pickled_objects_are_never_loaded(tmp_path):
    np.save(tmp_path / "x.npy", np.array([{}, None]), allow_pickle=True)
    with pytest.raises(ValueError, match="never loaded"):
        gl.open(tmp_path / "x.npy")


@pytest.mark.parametrize("name", ["x.npy", "x.h5::data", "x.zarr", "*.tif"])
def test_a_missing_file_is_not_found(tmp_path, name):
    with pytest.raises(FileNotFoundError, match=name[1:4]):
        gl.open(tmp_path / name)


def test_a_raw_file_takes_shape_dtype_offset_and_order(tmp_path):
    x, path = np.arange(24, dtype=">u2"), tmp_path / "x.vol"
    path.write_bytes(b"odd" + x.tobytes())
    assert_same(gl.open(path, dtype=">u2", offset=3)[:], x)
    assert_same(gl.open(path, shape=(-1, 4), dtype=">u2", offset=3)[:], x.reshape(6, 4))
    assert_same(gl.open(path, (2, 4), ">u2", 3, order="F")[:], x[:8].reshape(2, 4, order="F"))


def test_bytes_left_over_in_a_raw_file_need_an_offset(tmp_path):
    x, path = np.arange(10, dtype="u2"), tmp_path / "x.raw"
    x.tofile(path)
    with pytest.raises(ValueError, match=r"4 bytes more .* offset=4 .* offset=0"):
        gl.open(path, (2, 4), "u2")
    assert_same(gl.open(path, 8, "u2", 4)[:], x[2:])
    assert_same(pickle.loads(pickle.dumps(gl.open(path, 8, "u2", 0)))[:], x[:8])


def test_a_known_format_is_read_as_raw_only_with_an_offset(tmp_path):
    x, path = np.arange(6).reshape(2, 3), tmp_path / "x.raw"
    np.savez(archive := io.BytesIO(), x)
    contents = [save(tmp_path / f"x{suffix}", x).read_bytes() for suffix in DESCRIBED]
    contents += [module.compress(b"x") for module in (gzip, bz2, lzma)]
    contents += [pickle.dumps(x, protocol) for protocol in (2, 3, 4, 5)] + [archive.getvalue()]
    for content in contents:
        path.write_bytes(content)
        with pytest.raises(ValueError, match="header would be read as numbers"):
            gl.open(path, dtype="u1")
        assert gl.open(path, dtype="u1", offset=0)[:].tobytes() == content


@pytest.mark.parametrize("start", [b"\x1f\x8b", b"\x80\2", b"\x80\4", b"\xff\xd8\xff", b"BZh"])
def test_numbers_that_begin_like_a_signature_are_read(tmp_path, start):
    random = np.random.default_rng(0)
    for content in [start * 20, start + bytes(40), *(start + random.bytes(40) for _ in range(50))]:
        (tmp_path / "x.raw").write_bytes(content)
        assert gl.open(tmp_path / "x.raw", dtype="u1")[:].tobytes() == content


def test_a_raw_result_opens_whatever_its_numbers_spell(tmp_path):
    x = np.frombuffer(gzip.compress(b"x"), "u1")
    result = gl.map(lambda x: x, x, out=tmp_path / "y.raw", device="cpu")
    assert_same(pickle.loads(pickle.dumps(result))[:], x)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({}, ValueError, "Pass their dtype"),
        ({"dtype": "O"}, TypeError, "no type of number"),
        ({"dtype": "f5"}, TypeError, "no type of number"),
        ({"dtype": "f4", "shape": (4, 4)}, ValueError, "has 40 bytes .* needs 64"),
        ({"dtype": "f4", "shape": (-1, 4)}, ValueError, "8 more than fit"),
        ({"dtype": "f4", "shape": (-1, -1)}, ValueError, "leaves the size open"),
        ({"dtype": "f4", "offset": 41}, ValueError, "past the end"),
        ({"dtype": "f4", "offset": -1}, ValueError, "offset=-1"),
    ],
)
def test_a_wrong_description_of_a_raw_file_is_refused(tmp_path, options, error, message):
    (tmp_path / "x.raw").write_bytes(bytes(40))
    with pytest.raises(error, match=message):
        gl.open(tmp_path / "x.raw", **options)


def test_a_missing_library_names_its_extra(tmp_path):
    program = """
        import sys
        import numpy as np
        import gapless as gl

        sys.modules.update(h5py=None, tifffile=None, zarr=None)
        for name in ("y.h5", "y.tif", "y.zarr"):
            try:
                gl.map(sys.exit, np.ones(3), out=f"{sys.argv[1]}/{name}", device="cpu")
            except ImportError as error:
                print(str(error).split()[-1])
    """
    expected = ['"gapless[hdf5]"', '"gapless[tiff]"', '"gapless[zarr]"']
    assert run_quietly(program, tmp_path).split() == expected


def test_a_url_or_a_single_colon_is_told_what_to_write(tmp_path):
    with pytest.raises(ValueError, match=r"is a URL.*zarr\.open"):
        gl.map(np.negative, np.ones(3), out="memory://x.zarr", device="cpu")
    (tmp_path / "scan.h5").touch()
    with pytest.raises(FileNotFoundError, match=r"scan\.h5::exchange/data"):
        gl.open(f"{tmp_path}/scan.h5:exchange/data")


def test_an_opened_array_is_a_stream_of_its_rows(tmp_path):
    np.save(tmp_path / "x.npy", x := np.arange(6).reshape(3, 2))
    rows = gl.stream(lambda row: row * 2, gl.open(tmp_path / "x.npy"), device="cpu")
    assert np.array_equal(list(rows), x * 2)
