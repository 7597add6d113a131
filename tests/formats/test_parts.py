"""Slices of compressed arrays come from their coded parts, and equal their libraries' own."""

import bz2
import io
import os
import pickle

import numpy as np
import pytest
from support import assert_same, random_array

import gapless as gl
from gapless._codecs import host
from gapless._codecs.coding import Coding, Predictor, Zlib
from gapless._formats import table
from gapless._formats.hdf5 import index as hdf5_index
from gapless._formats.hdf5 import parts as hdf5_parts
from gapless._formats.parts import placed
from tests.formats.stores import (
    BITSHUFFLE,
    CHUNK,
    COUNTS,
    aged,
    damage,
    h5py,
    hdf5,
    hdf5plugin,
    numcodecs,
    store,
    tifffile,
    virtual,
    with_raw_edges,
    zarr,
)

BOXES = [np.s_[0:11, 0:21, 0:26], np.s_[3:4, 5:20, 15:17], np.s_[2:4, 9:10, 0:26]]
BLOSC = zarr.codecs.BloscCodec(cname="lz4", shuffle="bitshuffle")


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def no_library(monkeypatch):
    def forbid():
        monkeypatch.setattr(h5py.Dataset, "__getitem__", pytest.fail)
        monkeypatch.setattr(zarr.Array, "__getitem__", pytest.fail)

    return forbid


def assert_reads(array, expected):
    for box in BOXES:
        assert_same(array[box], expected[box])


@pytest.mark.parametrize("dtype", ["<u2", ">f4"])
@pytest.mark.parametrize(
    "options",
    [
        {}, BITSHUFFLE, hdf5plugin.Bitshuffle(16, "zstd"), hdf5plugin.Bitshuffle(cname="none"),
        hdf5plugin.LZ4(64), hdf5plugin.Zstd(), hdf5plugin.Blosc("blosclz"),
        {**hdf5plugin.Blosc("lz4", shuffle=2), "fletcher32": True},
        {"compression": "lzf"}, {"compression": "gzip", "shuffle": True, "fletcher32": True},
        {"compression": "gzip", "file": {"userblock_size": 1024}},
        {"compression": "gzip", "file": {"libver": "latest"}, "maxshape": (None, 21, 26)},
    ],
)  # fmt: skip
def test_hdf5_is_read_from_an_index(options, dtype, no_library, monkeypatch):
    hdf5("x.h5", COUNTS.astype(dtype), **options)
    no_library()
    monkeypatch.setattr(hdf5_index, "_fetch", pytest.fail)
    assert_reads(gl.open("x.h5"), COUNTS.astype(dtype))
    with h5py.File("x.h5") as file:
        assert_reads(table.wrap(file["x"], False), COUNTS.astype(dtype))


def test_a_dataset_that_grows_along_a_later_axis_is_read():
    hdf5("x.h5", file={"libver": "latest"}, maxshape=(11, None, 26), **BITSHUFFLE)
    assert_reads(gl.open("x.h5"), COUNTS)


@pytest.mark.parametrize("driver", [None, "core"])
@pytest.mark.parametrize("options", [{}, {"fillvalue": 9}, {"fillvalue": 9, "fill_time": "never"}])
def test_missing_and_unfiltered_chunks_are_as_hdf5_has_them(options, driver):
    with h5py.File("x.h5", "w") as file:
        file.create_dataset("none", COUNTS.shape, "u2", chunks=CHUNK, **options, **BITSHUFFLE)
        x = file.create_dataset("x", COUNTS.shape, "u2", chunks=CHUNK, **options, **BITSHUFFLE)
        x[4:8, :16] = COUNTS[4:8, :16]
        x.id.write_direct_chunk((2, 8, 0), COUNTS[:2, :8, :16].tobytes(), filter_mask=1)
    with h5py.File(aged("x.h5"), driver=driver) as file:
        for dataset in file.values():
            assert_reads(table.wrap(dataset, False), dataset[...])


def test_a_few_chunks_of_many_are_read_without_listing_them_all(monkeypatch):
    monkeypatch.setattr(hdf5_parts, "_SHORT_LIST", 0)
    monkeypatch.setattr(hdf5_parts, "_LISTED_FOR_ONE_FETCHED", 8)
    built, build = [], hdf5_parts.ChunkIndex
    monkeypatch.setattr(hdf5_parts, "ChunkIndex", lambda *a: built.append(1) or build(*a))
    array = gl.open(hdf5("x.h5", **BITSHUFFLE))
    assert (array[1, 2, 3], built) == (COUNTS[1, 2, 3], [])
    assert_reads(array, COUNTS)
    assert built == [1]


def test_what_is_written_between_reads_is_seen():
    array = gl.open(hdf5("x.h5", **BITSHUFFLE))
    assert_reads(array, COUNTS)
    with h5py.File("x.h5", "r+") as file:
        x = file["x"]
        for factor in (1001, 77):
            x[...] = COUNTS * factor
            aged("x.h5")
            assert_reads(table.wrap(x, False), COUNTS * factor)
            x[...] = COUNTS + factor
            assert_reads(array, COUNTS + factor)
    os.utime("x.h5", (2e8, 2e8))
    assert_reads(array, COUNTS + 77)


def test_a_file_that_may_change_within_one_tick_of_the_clock_is_not_indexed(monkeypatch):
    array = gl.open(hdf5("x.h5", **BITSHUFFLE))
    monkeypatch.setattr(hdf5_parts.time, "time_ns", lambda: os.stat("x.h5").st_mtime_ns + 1000)
    monkeypatch.setattr(hdf5_parts, "ChunkIndex", pytest.fail)
    assert_reads(array, COUNTS)


def test_virtual_datasets_with_gaps_overlaps_and_depth_have_parts(no_library):
    hdf5("a.h5", **BITSHUFFLE)
    hdf5("b.h5", COUNTS[5].astype(">u2") + 1, (7, 7), compression="gzip", dtype=">u2")
    virtual("inner.h5", (np.s_[:6], "a.h5", np.s_[5:]), (np.s_[3], "b.h5", ...))
    window = np.s_[2:5, 3:9, 4:20]
    virtual("x.h5", (np.s_[1:9], "inner.h5", np.s_[:8]), (window, "a.h5", np.s_[:3, :6, :16]))
    with h5py.File("x.h5") as file:
        expected = file["x"][...]
        no_library()
        assert_reads(table.wrap(file["x"], False), expected)
    assert_reads(gl.open("x.h5"), expected)


def test_a_source_that_is_replaced_during_a_read_is_an_error():
    array = gl.open(virtual("x.h5", (..., hdf5("a.h5", **BITSHUFFLE), ...)))
    with pytest.raises(ValueError, match="replaced while it was being read"), array.parts(BOXES[0]):
        os.replace(hdf5("b.h5", COUNTS + 1, compression="lzf"), "a.h5")
    assert_reads(array, COUNTS + 1)


def interleaved():
    hdf5("a.h5", COUNTS[::2], **BITSHUFFLE)
    hdf5("b.h5", COUNTS[1::2], **BITSHUFFLE)
    return virtual("x.h5", (np.s_[::2], "a.h5", ...), (np.s_[1::2], "b.h5", ...))


LEFT_TO_HDF5 = {
    "interleaved": interleaved,
    "converted": lambda: virtual("x.h5", (..., hdf5("a.h5", **BITSHUFFLE), ...), dtype="u4"),
    "scale-offset": lambda: hdf5("a.h5", scaleoffset=0, **BITSHUFFLE),
    "raw edges": lambda: with_raw_edges("a.h5"),
}


@pytest.mark.parametrize("make", LEFT_TO_HDF5.values(), ids=LEFT_TO_HDF5)
def test_what_is_left_to_hdf5_is_read_and_its_damage_never_reaches_the_plugin(make, no_library):
    path = make()
    assert not gl.open(path).codings
    assert_reads(gl.open(path), COUNTS.astype(gl.open(path).dtype))
    damage("a.h5", (0, 8, 0))
    assert np.array_equal(gl.open(path)[4:], COUNTS[4:])
    no_library()
    with pytest.raises(gl.Error, match=r"a\.h5::x that starts at \(0, 8, 0\) is damaged"):
        gl.open(path)[...]


PLUGINS = {
    "lzf": {"compression": "lzf"},
    "lz4": hdf5plugin.LZ4(),
    "blosc": hdf5plugin.Blosc("lz4"),
    "zstd": hdf5plugin.Zstd(),
    "bzip2": hdf5plugin.BZip2(),
    "scale-offset, bzip2": {"scaleoffset": 0, **hdf5plugin.BZip2()},
    "scale-offset, lz4": {"scaleoffset": 0, **hdf5plugin.LZ4()},
    "scale-offset, blosc": {"scaleoffset": 0, **hdf5plugin.Blosc("lz4")},
}


@pytest.mark.parametrize("options", PLUGINS.values(), ids=PLUGINS)
def test_no_plugin_gets_a_chunk_that_is_cut_short(options, no_library):
    values = COUNTS // 8  # a filter that gains nothing is skipped
    path = virtual("x.h5", (..., hdf5("a.h5", values, (2, 21, 26), **options), ...), dtype="u4")
    assert_reads(gl.open(path), values.astype("u4"))
    with h5py.File("a.h5", "r+") as file:
        mask, stored = file["x"].id.read_direct_chunk((2, 0, 0))
        file["x"].id.write_direct_chunk((2, 0, 0), stored[:-9], mask)
    no_library()
    with pytest.raises(gl.Error, match=r"a\.h5::x that starts at \(2, 0, 0\) is damaged"):
        gl.open(path)[...]


def chained(*filters):
    settings = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    settings.set_chunk((2, 21, 26))
    for one in filters:
        settings.set_filter(one["compression"], 0, one["compression_opts"])
    with h5py.File("a.h5", "w") as file:
        space = h5py.h5s.create_simple(COUNTS.shape)
        h5py.h5d.create(file.id, b"x", h5py.h5t.STD_U16LE, space, settings)
        file["x"][...] = COUNTS
    return aged("a.h5")


def test_the_last_plugin_is_tried_though_an_unknown_filter_lies_before_it(no_library):
    path = chained(hdf5plugin.Bitshuffle(cname="none"), hdf5plugin.BZip2(), hdf5plugin.LZ4())
    assert_reads(gl.open(path), COUNTS)
    damage(path, (2, 0, 0))
    no_library()
    with pytest.raises(gl.Error, match=r"a\.h5::x that starts at \(2, 0, 0\) is damaged"):
        gl.open(path)[...]


@pytest.mark.parametrize(
    "stored", [b"not what bzip2 makes", bz2.compress(bytes(1 << 20))], ids=["other", "long"]
)
def test_a_bzip2_stream_that_cannot_be_the_chunk_is_damaged(stored, no_library):
    with h5py.File(hdf5("a.h5", **hdf5plugin.BZip2()), "r+") as file:
        file["x"].id.write_direct_chunk((2, 8, 0), stored)
    assert np.array_equal(gl.open("a.h5")[:2], COUNTS[:2])
    no_library()
    with pytest.raises(gl.Error, match=r"a\.h5::x that starts at \(2, 8, 0\) is damaged.*bzip2"):
        gl.open("a.h5")[...]


def test_bitshuffle_without_a_codec_has_no_header_to_doubt():
    path = hdf5("a.h5", COUNTS // 99, scaleoffset=8, **hdf5plugin.Bitshuffle(cname="none"))
    assert_reads(gl.open(path), COUNTS // 99)


@pytest.mark.parametrize("behind", [False, True])
def test_damage_that_only_hdf5_finds_is_named(behind):
    with h5py.File(hdf5("a.h5", fletcher32=True, **hdf5plugin.BZip2()), "r+") as file:
        file["x"].id.write_direct_chunk((2, 8, 0), b"not what bzip2 makes")
    path = virtual("x.h5", (..., "a.h5", ...)) if behind else "a.h5"
    with pytest.raises(gl.Error, match=r"a\.h5::x that starts at \(2, 8, 0\) cannot .* filter 307"):
        gl.open(path)[...]


def test_fletcher32_is_verified():
    with h5py.File(hdf5("x.h5", fletcher32=True), "r+") as file:
        stored = file["x"].id.read_direct_chunk((2, 0, 0))[1]
        file["x"].id.write_direct_chunk((2, 0, 0), b"\xff" + stored[1:])
    with pytest.raises(gl.Error, match=r"\(2, 0, 0\) is damaged.*checksum"):
        gl.open(aged("x.h5"))[...]


def sharded(**options):
    codec = zarr.codecs.ShardingCodec(chunk_shape=CHUNK, **options)
    return {"chunks": (4, 16, 16), "serializer": codec, "compressors": None}


TURN = zarr.codecs.TransposeCodec
BIG = zarr.codecs.BytesCodec(endian="big")
ZARRS = [
    {}, {"compressors": None}, {"compressors": [BLOSC, zarr.codecs.Crc32cCodec()]},
    {"compressors": zarr.codecs.GzipCodec(), "serializer": BIG},
    {"filters": [TURN(order=(1, 2, 0))]},
    {"filters": [TURN(order=(1, 2, 0)), TURN(order=(0, 2, 1))]},
    {"chunk_key_encoding": {"name": "default", "separator": "."}},
    {"chunk_key_encoding": {"name": "v2", "separator": "/"}},
    {"shards": (4, 16, 32), "compressors": BLOSC},
    sharded(index_location="start", codecs=[TURN(order=(2, 1, 0)), BIG], index_codecs=[BIG]),
    {"zarr_format": 2, "compressors": numcodecs.Blosc(), "order": "F", "dtype": ">u2"},
    {"zarr_format": 2, "compressors": numcodecs.LZ4(), "filters": [numcodecs.Shuffle(2)]},
    {"zarr_format": 2, "compressors": numcodecs.Zlib(),
     "chunk_key_encoding": {"name": "v2", "separator": "/"}},
]  # fmt: skip


@pytest.mark.parametrize("options", ZARRS)
def test_zarr_is_read_without_zarr(options, no_library):
    values = COUNTS.copy()
    values[:2, :8] = values[4:8] = 5  # these chunks and shards are left out
    opened = zarr.open(store("x.zarr", values, fill_value=5, **options))
    no_library()
    for array in gl.open("x.zarr"), table.wrap(opened, False):
        assert_reads(array, values.astype(opened.dtype))


def test_what_is_left_to_zarr_is_read_and_its_damage_is_named(tmp_path):
    store("x.zarr", zarr_format=2, filters=[numcodecs.Delta("u2")])
    assert_reads(gl.open("x.zarr"), COUNTS)
    (tmp_path / "x.zarr/1.1.0").write_bytes(b"no chunk")
    with pytest.raises(gl.Error, match=r"x\.zarr that starts at \(2, 8, 0\) cannot be decoded"):
        gl.open("x.zarr")[...]


@pytest.mark.parametrize("checked", [False, True])
def test_a_damaged_table_of_a_shard_is_refused(checked, tmp_path):
    store("x.zarr", **sharded(**{} if checked else {"index_codecs": [BIG]}))
    shard = tmp_path / "x.zarr/c/1/0/0"
    shard.write_bytes(shard.read_bytes()[:-8] + b"\xff" * 8)
    with pytest.raises(gl.Error, match=r"x\.zarr/c/1/0/0, is damaged"):
        gl.open("x.zarr")[...]


@pytest.mark.parametrize("storage", [{"rowsperstrip": 4}, {"tile": (16, 16)}, {"tile": (32, 32)}])
@pytest.mark.parametrize(
    "options",
    [{"compression": "zlib"}, {"compression": "zstd", "byteorder": ">"},
     {"compression": "lzw", "predictor": True}],
)  # fmt: skip
def test_tiff_is_read_from_its_parts(options, storage):
    tifffile.imwrite("x.tif", COUNTS, photometric="minisblack", **options, **storage)
    assert_reads(gl.open("x.tif"), COUNTS)


@pytest.mark.parametrize("dtype", ["u1", "<i2", ">u2", ">i4", "<f2", "<f4", ">f4", ">f8"])
@pytest.mark.parametrize(
    "options",
    [{"rowsperstrip": 1, "compression": "zlib"}, {"tile": (16, 16), "compression": "zstd"}],
)
@pytest.mark.parametrize("samples", [(), (3,)])
def test_tiffs_predictors_are_undone_by_native_threads(dtype, options, samples):
    values = random_array((*COUNTS.shape, *samples), np.dtype(dtype).newbyteorder("="))
    kind = {"photometric": "rgb" if samples else "minisblack", "byteorder": np.dtype(dtype).str[0]}
    tifffile.imwrite("x.tif", values, predictor=True, **kind, **options)
    array = gl.open("x.tif")
    assert isinstance(array.codings[0].steps[0], Predictor)
    for box in BOXES:
        assert_same(array[box], values[box])


@pytest.mark.parametrize(
    "steps",
    [(Predictor(5), Zlib()), (Predictor(0), Zlib()), (Predictor(16),), (Zlib(), Predictor(16))],
)
def test_a_predictor_must_come_first_and_have_whole_rows(steps):
    assert "does not suit" in host.obstacle(Coding(CHUNK, COUNTS.dtype, steps))


def test_parts_can_be_moved_turned_and_given_other_axes():
    array, out = gl.open(hdf5("x.h5", **BITSHUFFLE)), np.zeros((30, 2, 5), "u2")
    with array.parts(BOXES[1]) as parts:
        host.decode(placed(parts, (1, 15, 2), [range(28, -1, -2), range(1, 2), range(3, 5)]), out)
    assert_same(out[28::-2, 1, 3:], COUNTS[BOXES[1]][0])
    assert out.sum() == COUNTS[BOXES[1]].sum()


def test_decode_is_checked_and_survives_pickling():
    path = hdf5("x.h5", **BITSHUFFLE)
    assert pickle.loads(pickle.dumps(gl.open(path, decode="host"))).decode == "host"
    with pytest.raises(ValueError, match="decode='gpu'"):
        gl.open(path, decode="gpu")


def test_a_chunk_whose_read_fails_once_is_not_taken_for_missing(tmp_path):
    class Flaky(io.FileIO):
        fails_at = None

        def readinto(self, buffer):
            if self.tell() == self.fails_at:
                self.fails_at = None
                raise OSError("the mount has hiccupped")
            return super().readinto(buffer)

    x = np.arange(1, 4001, dtype="u2").reshape(4, -1)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        written = file.create_dataset("x", data=x, chunks=(1, 1000), compression="gzip")
        offset = written.id.get_chunk_info(2).byte_offset
    with Flaky(tmp_path / "a.h5") as raw, h5py.File(raw) as file:
        raw.fails_at = offset
        assert_same(gl.map(lambda x: x, file["x"], chunk=4, device="cpu"), x)
        assert raw.fails_at is None
