"""`map` and `reduce` over compressed files: where they decode, how often, and with what result."""

import json
import os
import shutil
import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_same, host

import gapless as gl
from gapless._arrays import bands, coded_reader, decoding, planning, rewriting, scratch
from gapless._arrays.geometry import BOUNDARIES
from gapless._arrays.operands import Operand
from gapless._arrays.source import ChunkSource, appetite
from gapless._codecs import kernels
from gapless._core.sizes import GIB, MIB
from gapless._devices.choice import choose
from gapless._engine.settings import Settings
from gapless._formats import parts
from gapless._output import space
from tests.arrays.test_sharing import chunks_of
from tests.formats.stores import (
    BITSHUFFLE,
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
    zarr,
)  # fmt: skip

FRAMES = np.random.default_rng(1).poisson(3, (6, 63, 131)).astype("u2")
FRAME = (1, 63, 131)
SMALL_BLOCKS = dict(hdf5plugin.Bitshuffle(64))
BLOSC = zarr.codecs.BloscCodec(cname="lz4")


@pytest.fixture(autouse=True)
def _small_is_enough(monkeypatch):
    monkeypatch.setattr(decoding, "_LEAST_FOR_A_CARD", {})
    monkeypatch.setattr(decoding, "_LEAST_TO_KEEP", 0)
    monkeypatch.setattr(bands, "_PIECE", 40_000)


@pytest.fixture
def packed(monkeypatch):
    """The stored bytes of each chunk that went to the card."""
    sizes, pack = [], coded_reader.card.pack

    def note(*arguments):
        leaf = pack(*arguments)
        sizes.append(leaf.parts[0].nbytes)
        return leaf

    monkeypatch.setattr(coded_reader.card, "pack", note)
    return sizes


@pytest.fixture
def filled(monkeypatch):
    """The number of elements in each piece that was decoded for a band."""
    sizes, read = [], Operand.read

    def note(*arguments):
        values = read(*arguments)
        sizes.append(values.size)
        return values

    monkeypatch.setattr(Operand, "read", note)
    return sizes


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Each holds COUNTS."""
    at = tmp_path_factory.mktemp("compressed").joinpath
    source = hdf5(at("a.h5"), **BITSHUFFLE)
    frames = {"chunks": (1, 21, 26)}
    return [
        source,
        hdf5(at("frames.h5"), **frames, **hdf5plugin.Bitshuffle(64), fletcher32=True),
        hdf5(at("lz4.h5"), **frames, **hdf5plugin.LZ4(64), dtype=">u2"),
        hdf5(at("gzip.h5"), chunks=(3, 10, 26), compression="gzip"),
        hdf5(at("raw.h5"), **frames),
        virtual(at("v.h5"), (np.s_[:3], source, np.s_[:3]), (np.s_[3:], source, np.s_[3:])),
        store(at("s.zarr"), shards=(4, 16, 32), compressors=BLOSC),
        store(at("f.zarr"), chunks=(9, 21, 26), zarr_format=2, order="F",
              compressors=numcodecs.Blosc("lz4", blocksize=256)),
    ]  # fmt: skip


def same(x):
    return x


@settings(max_examples=60)
@given(st.data())
def test_chunks_are_those_of_an_array_in_memory(device, files, data):
    axes = tuple(data.draw(st.permutations(range(3)))[: data.draw(st.integers(1, 3))])
    boundary = data.draw(st.sampled_from(BOUNDARIES))
    options = {
        "axis": axes,
        "chunk": tuple(data.draw(st.integers(2 * len(axes) - 1, 12)) for _ in axes),
        "halo": tuple((data.draw(st.integers(0, 3)), data.draw(st.integers(0, 3))) for _ in axes),
        "boundary": boundary,
        "tail": data.draw(st.sampled_from(["short", "pad"] if boundary else ["short"])),
        "device": device,
    }
    found = chunks_of(data.draw(st.sampled_from(files)), **options)
    for actual, expected in zip(found, chunks_of(COUNTS, **options), strict=True):
        assert_same(actual, expected)


@pytest.mark.parametrize("kind", ["path", "h5py", "h5py, writable", "zarr", "virtual"])
def test_lz4_is_decoded_on_the_card_by_default(card, files, kind, packed, tmp_path):
    copy = shutil.copy(files[0], tmp_path)
    with h5py.File(copy, "r+" if "writable" in kind else "r") as file:
        given = {"path": files[0], "zarr": zarr.open(files[6]), "virtual": files[5]}
        x = given.get(kind, file["x"])
        assert_same(gl.map(same, x, chunk=4, device=card), COUNTS)
    assert len(packed) == 3


@pytest.mark.gpu
@pytest.mark.parametrize("using", ["cupy", "torch", "jax", "numba"])
def test_every_framework_gets_decoded_chunks(files, using, packed):
    pytest.importorskip(using)
    options = {"chunk": 4, "halo": 1, "boundary": "edge", "using": using}
    assert_same(host(gl.map(same, files[0], device="cuda", **options)), COUNTS)
    assert len(packed) == 3


def test_packed_values_are_decoded_and_unpacked_on_the_card(card, tmp_path, packed):
    with h5py.File(hdf5(tmp_path / "x.h5", **BITSHUFFLE), "r+") as file:
        file["x"].attrs["scale_factor"] = 0.5
    x = gl.open(aged(tmp_path / "x.h5"), unpack=True, decode="device")
    y = gl.map(same, x, chunk=4, halo=1, boundary="constant", device=card)
    assert_same(y, COUNTS * 0.5)
    assert len(packed) == 3


def test_a_view_of_joined_files_is_decoded_on_the_card(card, files, packed):
    x = gl.open([files[0], files[1]], decode="device").view[:, 3, 2:20]
    assert_same(gl.map(same, x, axis=1, chunk=9, device=card), np.stack([COUNTS[3, 2:20]] * 2))
    assert len(packed) == 2


def test_zstd_goes_to_the_card_only_when_asked(tmp_path, packed):
    path = store(tmp_path / "x.zarr")
    for decode, count in ("auto", 0), ("device", 3):
        assert_same(gl.map(same, gl.open(path, decode=decode), chunk=4, device="sim"), COUNTS)
        assert len(packed) == count


def test_the_cut_is_checked_on_chunks_that_the_card_decoded(card, files, packed):
    with pytest.raises(gl.CutError):
        gl.reduce(lambda x: x.max(0), files[1], chunk=4, device=card)
    assert packed


@pytest.mark.parametrize(
    ("number", "options", "reason"),
    [
        (0, {"before": same}, "before needs the values"),
        (0, {"device": "cpu"}, "the device is the CPU"),
        (0, {"lacking": "no compiler here"}, "no compiler here"),
        (3, {}, "no kernel takes its codec, zlib"),
        (6, {"memory": 9000}, "memory has no room for the decoder"),
    ],
)
def test_the_host_decodes_with_a_reason(files, number, options, reason, packed, monkeypatch):
    options = {"device": "sim", "chunk": 6, **options}
    lacking = options.pop("lacking", None)
    monkeypatch.setattr(kernels, "lacking", lambda _: lacking)
    with gl.trace() as trace:
        assert_same(gl.map(same, files[number], **options), COUNTS)
    assert f"Chunks are decoded on the host: {reason}" in " ".join(str(trace.report()).split())
    with pytest.raises(ValueError, match=f"cannot be decoded on the device: {reason}"):
        gl.map(same, gl.open(files[number], decode="device"), **options)
    assert not packed


@pytest.mark.parametrize("way", ["auto", "host", "whole", "sinograms", "in place"])
def test_damage_is_one_error_and_nothing_is_published(device, tmp_path, way):
    path = damage(hdf5(tmp_path / "x.h5", FRAMES, FRAME, **SMALL_BLOCKS), (4, 0, 0))
    x, out = gl.open(path, decode="host" if way == "host" else "auto"), tmp_path / "y.npy"

    def call():
        if way == "whole":
            gl.map(lambda a, _: a, FRAMES, gl.whole(x), out=out, device=device)
        elif way == "in place":
            with h5py.File(path, "r+") as file:
                gl.map(same, file["x"], out=file["x"], chunk=2, device=device)
        else:
            gl.map(same, x, out=out, chunk=2, axis=int(way == "sinograms"), device=device)

    with pytest.raises(gl.Error, match=r"x\.h5::x that starts at \(4, 0, 0\).* is damaged"):
        call()
    assert os.listdir(tmp_path) == ["x.h5"]
    good = hdf5(tmp_path / "good.h5", **BITSHUFFLE)
    assert_same(gl.map(same, good, chunk=2, device=device), COUNTS)


def test_in_place_no_shard_is_read_while_one_is_written(tmp_path, monkeypatch):
    x = zarr.open(store(tmp_path / "x.zarr", shards=(4, 16, 32), compressors=BLOSC), mode="r+")
    held, lock = [], rewriting.lock_of(Operand(x, "x").identity)

    def noting(work):
        return lambda *arguments: held.append(lock.locked()) or work(*arguments)

    monkeypatch.setattr(parts.host, "decode", noting(parts.host.decode))
    monkeypatch.setattr(zarr.Array, "__setitem__", noting(zarr.Array.__setitem__))
    gl.map(lambda x: x + 1, x, out=x, chunk=3, device="cpu")
    assert set(held) == {True}
    assert_same(x[...], COUNTS + 1)


@pytest.mark.parametrize(
    "options",
    [BITSHUFFLE | {"fletcher32": True}, hdf5plugin.LZ4(4096), None, {}],
    ids=["bitshuffle", "lz4", "blosc", "raw"],
)
def test_sinograms_take_only_their_own_blocks(device, tmp_path, options, packed, filled):
    x, frame = np.tile(FRAMES[:2], (1, 8, 8)), (1, 504, 1048)
    if options is None:
        blosc = numcodecs.Blosc("lz4", blocksize=1 << 15)
        path = store(tmp_path / "x.zarr", x, frame, zarr_format=2, compressors=blosc)
    else:
        path = hdf5(tmp_path / "x.h5", x, frame, **options)
    gl.map(same, path, chunk=2, device=device)
    whole = sum(packed)
    assert_same(gl.map(same, path, axis=1, chunk=63, device=device), x)
    assert sum(packed) - whole <= 1.7 * whole
    assert bool(packed) == (device != "cpu" and options != {})
    assert not filled


def test_a_checksum_is_verified_before_blocks_are_read_alone(device, tmp_path):
    path = hdf5(tmp_path / "x.h5", FRAMES, FRAME, **SMALL_BLOCKS, fletcher32=True)
    with h5py.File(path, "r+") as file:
        stored = file["x"].id.read_direct_chunk((2, 0, 0))[1]
        file["x"].id.write_direct_chunk((2, 0, 0), stored[:-4] + b"none")
    with pytest.raises(gl.Error, match="checksum"):
        gl.reduce(lambda x: x.sum(), aged(path), axis=1, chunk=4, device=device)


@pytest.fixture
def gzipped(tmp_path):
    return hdf5(tmp_path / "x.h5", FRAMES, FRAME, compression="gzip")


@pytest.mark.parametrize("in_memory", [0, MIB])
@pytest.mark.parametrize("cut", [{"axis": 1}, {"axis": 2, "halo": 2}, {"axis": (0, 1, 2)}])
def test_frames_that_are_cut_across_are_decoded_once(gzipped, filled, cut, in_memory, monkeypatch):
    monkeypatch.setattr(scratch, "_IN_MEMORY", in_memory)
    descriptors = len(os.listdir("/proc/self/fd"))
    assert_same(gl.map(same, gzipped, chunk=16, device="cpu", **cut), FRAMES)
    assert sum(filled) == FRAMES.size
    assert len(os.listdir("/proc/self/fd")) <= descriptors


def test_a_band_is_one_layer_of_storage_chunks(tmp_path, monkeypatch):
    sizes, make = [], scratch.Scratch
    monkeypatch.setattr(
        bands, "Scratch", lambda n, size, *rest: sizes.append(n * size) or make(n, size, *rest)
    )
    path = hdf5(tmp_path / "x.h5", FRAMES, (2, 21, 131), compression="gzip")
    assert_same(gl.map(same, path, axis=1, chunk=3, device="cpu"), FRAMES)
    assert len(sizes) == 3
    assert max(sizes) < FRAMES.nbytes / 2


def source_of(path, run, **options):
    x = path if isinstance(path, Operand) else Operand(path, "x")
    plan = planning.make_plan([x], multiple_of=1, memory=GIB, **options)
    return ChunkSource([x], plan, choose("sim"), run, memory=GIB)


def test_short_runs_make_a_band_only_once_there_are_enough_of_them(gzipped, filled):
    x = Operand(gzipped, "x")
    for index, expected in enumerate([0, 0, FRAMES[:, 8:].size, FRAMES[:, 8:].size]):
        source = source_of(x, range(index, index + 1), axis=1, chunk=4)
        assert_same(source.load(source.read(None))[0], FRAMES[:, 4 * index :][:, :4])
        assert sum(filled) == expected


def test_a_band_is_not_filled_once_its_line_has_closed(gzipped, filled):
    source = source_of(gzipped, range(16), axis=1, chunk=4)
    chunk = source.read(None)
    source.close()
    with pytest.raises(InterruptedError):
        source.load(chunk)
    assert not filled


def test_a_copy_that_cannot_fit_is_refused_before_any_work(gzipped, filled, monkeypatch):
    monkeypatch.setattr(scratch, "_IN_MEMORY", 0)
    monkeypatch.setattr(space, "free", lambda folder: 1000)
    with pytest.raises(OSError, match=r"temporary file.*Set TMPDIR"):
        gl.map(pytest.fail, gzipped, axis=1, chunk=4, device="cpu")
    assert not filled


def test_a_copy_lies_beside_the_output_and_has_no_name(gzipped, tmp_path, monkeypatch):
    monkeypatch.setattr(scratch, "_IN_MEMORY", 0)
    monkeypatch.delenv("TMPDIR", raising=False)
    (folder := tmp_path / "results").mkdir()
    held = set()

    def look(x):
        held.update(os.path.realpath(entry.path) for entry in os.scandir("/proc/self/fd"))
        return x

    gl.map(look, gzipped, axis=1, chunk=4, out=folder / "y.npy", device="cpu")
    assert any(path.startswith(f"{folder}/") and path.endswith("(deleted)") for path in held)


def sparse(path, **options):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", (4096, 2048, 2048), "u2", chunks=(1, 2048, 2048), **options)
    return path


def auto(path, decode="auto", before=False, memory=20 * GIB, axis=0):
    inputs = [Operand(gl.open(path, decode=decode), "x")]
    plan = planning.make_plan(
        inputs, axis=axis, chunk="auto", multiple_of=1, memory=memory,
        appetite=appetite(inputs, before),
    )  # fmt: skip
    return planning.chunk_bytes(inputs, plan.cuts, plan.sides)


def test_auto_suits_the_decoder(tmp_path):
    lz4, zstd = (
        sparse(tmp_path / "a.h5", **BITSHUFFLE),
        sparse(tmp_path / "b.h5", **hdf5plugin.Zstd()),
    )
    assert auto(lz4) == auto(lz4, "host") == auto(lz4, axis=1, memory=200 * GIB) == 256 * MIB
    assert auto(lz4, before=True) == auto(zstd) == 64 * MIB
    assert auto(zstd, "device") == 3 * GIB // 2
    assert auto(zstd, "device", memory=12 * 80 * MIB) == 80 * MIB


def test_zstd_on_the_card_gets_no_short_last_chunk(tmp_path):
    layers = {"shape": (1024, 2048, 2048), "chunks": (16, 256, 256), "dtype": "u2"}
    zarr.create_array(tmp_path / "x.zarr", compressors=zarr.codecs.ZstdCodec(), **layers)
    assert auto(tmp_path / "x.zarr", "device") == 208 * 8 * MIB
    assert auto(tmp_path / "x.zarr", "device", memory=18 * GIB) == 192 * 8 * MIB


@pytest.mark.parametrize("layout", [{"rowsperstrip": 8}, {"tile": (16, 32)}])
def test_a_tiff_with_short_edges_is_decoded_on_the_card(tmp_path, layout, packed):
    tifffile.imwrite(tmp_path / "x.tif", FRAMES, compression="zstd", **layout)
    x = gl.open(tmp_path / "x.tif", decode="device")
    assert_same(gl.map(same, x, chunk=2, halo=1, boundary="reflect", device="sim"), FRAMES)
    assert len(packed) == 3


def test_the_decoders_scratch_and_the_hosts_memory_are_counted(tmp_path):
    path = sparse(tmp_path / "x.h5", **hdf5plugin.Blosc("lz4"))
    line = source_of(path, range(1), axis=0, chunk=32).adjust(Settings(8, True, memory=GIB))
    assert (line.memory, line.depth) == (GIB - 256 * MIB, 6)


@pytest.mark.parametrize("memory", [None, 40_000, 3000])
def test_a_run_resumes_with_the_journals_chunk(files, tmp_path, memory):
    out, starts, failing = tmp_path / "y.npy", [], threading.Event()

    def fn(x):
        starts.append(gl.current().start)
        if failing.is_set() and starts[-1] == 8:
            raise KeyError
        return x + 1

    failing.set()
    with pytest.raises(KeyError):
        gl.map(fn, files[0], out=out, resume=True, memory=16 * 5000, depth=1, device="sim")
    (journal,) = tmp_path.glob("*/journal.json")
    assert json.loads(journal.read_text())["call"]["chunk"] == [4]
    failing.clear(), starts.clear()
    x, options = gl.open(files[0], decode="host"), {"memory": memory, "device": "sim"}
    if memory == 3000:
        with pytest.raises(ValueError, match=r"Its work is kept\. Pass more memory"):
            gl.map(fn, x, out=out, resume=True, **options)
        options["memory"] = None
    assert_same(gl.map(fn, x, out=out, resume="unchecked", **options)[...], COUNTS + 1)
    assert starts == [8]


def test_every_temporary_file_is_closed_with_its_band(tmp_path):
    blocks = scratch.Scratch(16, 32 << 20, [tmp_path], "x")
    files = blocks.files
    del blocks
    assert [file.closed for file in files] == [True] * 16
