"""Several files as one array."""

import os
import pickle

import numpy as np
import pytest
from stored_kinds import KINDS, assert_equal, mapped, numbers, save

import gapless as gl
from gapless._arrays import gathered_reader, gathering, rows
from gapless._arrays.operands import Operand
from gapless._devices.choice import choose
from gapless._devices.device import Device
from gapless._formats.composite import Composite

X = numbers((11, 6, 8))
PARTS = np.split(X, [4, 8])


@pytest.mark.parametrize("kind", KINDS)
def test_a_pattern_of_any_format_is_joined(tmp_path, kind):
    for number, part in enumerate(PARTS, 9):
        save(tmp_path, kind, part, f"run{number}_")
    joined = gl.open(tmp_path / "run*", join="concat")
    assert_equal(mapped(joined, "sim", chunk=3, halo=1), X)
    assert_equal(mapped(joined.view[::-1, 2], axis=1, chunk=3), X[::-1, 2])
    assert_equal(pickle.loads(pickle.dumps(joined))[3:9], X[3:9])
    with pytest.raises(ValueError, match=r"run11_.*holds int16 \(3, 6, 8\).*join='concat'"):
        gl.open(tmp_path)


@pytest.mark.parametrize("kind", ["plain.tif", "deflate.tif", "plain.mrc"])
def test_a_file_of_one_frame_continues_a_recording(tmp_path, kind):
    paths = [save(tmp_path, kind, part, n) for n, part in enumerate([X[0], X[1:10], X[10]])]
    assert_equal(mapped(gl.open(paths, join="concat"), "sim", chunk=4), X)


def test_a_list_may_mix_formats_and_names(tmp_path, device):
    paths = [save(tmp_path, kind, X + number) for number, kind in enumerate(KINDS)]
    paths[4] = f"{paths[4]}::data"
    expected = np.stack([X + number for number in range(len(paths))])
    assert_equal(mapped(paths, device, chunk=5), expected)
    assert_equal(mapped(paths, device, axis=2, chunk=5), expected)


def test_a_pattern_takes_a_name(tmp_path):
    h5py = pytest.importorskip("h5py")
    for number, part in enumerate([*PARTS[:2], X[:0], PARTS[2]]):
        with h5py.File(tmp_path / f"run_{number}.h5", "w") as file:
            file["entry/data/data"], file["mask"] = part, X[0]
    assert_equal(gl.open(tmp_path / "run_*.h5::entry/data/data", join="concat"), X)


def test_raw_files_share_one_description(tmp_path):
    for number, plane in enumerate(X):
        plane.tofile(tmp_path / f"{number}.raw")
    assert_equal(gl.open(tmp_path / "*.raw", shape=(6, 8), dtype="i2"), X)


def test_a_folder_of_several_formats_is_refused(tmp_path):
    save(tmp_path, "c.npy", X), save(tmp_path, "plain.h5", X)
    with pytest.raises(ValueError, match="several formats"):
        gl.open(tmp_path)


@pytest.mark.parametrize("kind", ["c.npy", "gzip.h5", "v3.zarr"])
def test_many_files_hold_few_descriptors(tmp_path, kind):
    paths = [save(tmp_path, kind, X[0])] * 300
    mapped(paths[:2])
    before, most = len(os.listdir("/proc/self/fd")), []
    joined = gl.open(paths)
    assert len(os.listdir("/proc/self/fd")) <= before
    result = gl.map(
        lambda x: most.append(len(os.listdir("/proc/self/fd"))) or x,
        joined,
        chunk=300,
        device="cpu",
    )
    assert_equal(result, np.stack([X[0]] * 300))
    assert max(most) <= before + 12


@pytest.mark.parametrize("options", [{}, {"compression": "gzip"}], ids=str)
def test_an_opened_series_never_shows_a_later_run(tmp_path, options):
    out = gl.output(tmp_path / "s_%d.tif", **options)
    first = gl.map(lambda x: x, X, out=out, device="cpu")
    assert_equal(mapped(X + 1, out=out), X + 1)
    for read in (np.asarray, mapped):
        with pytest.raises(ValueError, match="changed since it was opened"):
            read(first)


def test_a_file_that_was_updated_in_place_is_read_as_it_is_now(tmp_path):
    paths = [save(tmp_path, "c.npy", X, prefix) for prefix in "ab"]
    joined = gl.open(paths)
    np.load(paths[1], mmap_mode="r+")[:] = -X
    for path in paths:
        os.utime(path, (0, 0))
    for read in (np.asarray, mapped):
        assert_equal(read(joined), np.stack([X, -X]))


@pytest.mark.parametrize("kind", ["plain.h5", "gzip.h5"])
def test_a_file_that_was_written_since_is_read_as_it_is_now_or_refused(tmp_path, kind):
    joined = gl.open([save(tmp_path, kind, X, prefix) for prefix in "ab"])
    os.replace(save(tmp_path, kind, np.asfortranarray(-X), "new"), tmp_path / f"b{kind}")
    assert_equal(mapped(joined), np.stack([X, -X]))
    os.replace(save(tmp_path, kind, X.view("u2"), "new"), tmp_path / f"b{kind}")
    with pytest.raises(ValueError, match="changed since it was opened"):
        mapped(joined)


def test_a_file_that_is_written_during_the_run_gives_no_result(tmp_path):
    paths = [save(tmp_path, "c.npy", X, prefix) for prefix in "abc"]
    with pytest.raises(ValueError, match=r"ac\.npy changed while"):
        gl.map(lambda x: os.utime(paths[0], (0, 0)) or x, paths, chunk=1, device="cpu")


def test_an_out_among_the_files_is_refused(tmp_path):
    paths = [save(tmp_path, "gzip.h5", X, prefix) for prefix in "abc"]
    with pytest.raises(ValueError, match="is read from"):
        mapped(paths, out=f"{paths[2]}::data")
    assert_equal(mapped(paths, out=f"{paths[2]}::other"), np.stack([X] * 3))


@pytest.mark.parametrize("scales", [(0.5, 0.5, 0.5), (0.5, 0.25, 2.0)])
def test_each_netcdf_file_keeps_its_packing_and_adds_its_times(tmp_path, scales, device):
    netcdf4 = pytest.importorskip("netCDF4")
    for number, (part, scale) in enumerate(zip(PARTS, scales, strict=True)):
        with netcdf4.Dataset(tmp_path / f"{number}.nc", "w") as file:
            axes = list(map(file.createDimension, ("time", "y", "x"), part.shape))
            file.createVariable("time", "i4", "time")[:] = 3 * (4 * number + np.arange(len(part)))
            file.createVariable("v", "i2", axes, "zlib")[:] = part
            file["v"].scale_factor = scale
    joined = gl.open(tmp_path, join="concat")
    expected = np.concatenate([part * scale for part, scale in zip(PARTS, scales, strict=True)])
    assert_equal(mapped(joined.view[:, 1:], device, axis="time", chunk=3), expected[:, 1:])
    assert joined.metadata.coordinates["time"].values.tolist() == list(range(0, 33, 3))
    assert (joined.spacing, joined.attrs) == ({"time": (3, None)}, {})
    assert gl.open(tmp_path / "[01].nc").axes == ("file", "time", "y", "x")


def test_a_file_that_is_cut_short_during_a_copy_is_an_error(tmp_path, monkeypatch):
    paths = [save(tmp_path, "c.npy", X, prefix) for prefix in "ab"]
    start_copy = Device.start_copy

    def cut_first(device, target, source):
        os.truncate(paths[1], 200) if str(source.file.name) == str(paths[1]) else None
        return start_copy(device, target, source)

    joined = Operand(paths, "x")
    monkeypatch.setattr(Device, "start_copy", cut_first)
    with pytest.raises((OSError, EOFError, gl.Error)):
        joined.read((slice(None),) * 4, choose("cpu"))


@pytest.mark.parametrize("part", [np.s_[:], np.s_[::-1, 1:, 2], np.s_[5]])
def test_joined_files_and_their_views_are_decoded_on_the_device(tmp_path, card, part):
    h5py, plugin = map(pytest.importorskip, ("h5py", "hdf5plugin"))
    for number, frames in enumerate(PARTS):
        with h5py.File(tmp_path / f"{number}.h5", "w") as file:
            file.create_dataset("data", data=frames, chunks=(1, 6, 8), **plugin.Bitshuffle())
    joined = gl.open(tmp_path, join="concat", decode="device")
    assert_equal(mapped(joined.view[part], card, chunk=3, halo=1, boundary="reflect"), X[part])


@pytest.mark.parametrize("kind", ["c.npy", "gzip.h5"])
def test_plain_bytes_go_through_the_mover_and_coded_ones_through_parts(tmp_path, kind, monkeypatch):
    joined = gl.open([save(tmp_path, kind, X, prefix) for prefix in "ab"])
    monkeypatch.setattr(Composite, "read", None)
    assert_equal(mapped(joined.view[:, 1:, 3], "sim", chunk=1), np.stack([X, X])[:, 1:, 3])


@pytest.mark.parametrize("how", ["stack", "concat"])
def test_a_chunk_in_a_few_files_goes_straight_to_the_card(tmp_path, card, how, monkeypatch):
    monkeypatch.setattr(gathered_reader, "_LEAST_SPAN", 0)
    monkeypatch.setattr(rows, "_SHORT_ROW", 0)
    parts = list(numbers((4, 3, 300, 200)))
    stored = [parts[0], np.asfortranarray(parts[1]), parts[2].astype(">i2"), parts[3]]
    joined = gl.open([save(tmp_path, "c.npy", x, n) for n, x in enumerate(stored)], join=how)
    whole = getattr(np, how.replace("concat", "concatenate"))(parts)
    for part in (np.s_[::-1], np.s_[:, ::-1], np.s_[::2], np.s_[1, 2]):
        assert_equal(mapped(joined.view[part], card, chunk=2), whole[part])
    monkeypatch.setattr(gathering, "read", None)
    for chunk in (1, 2, 4):
        assert_equal(mapped(joined, card, chunk=chunk, halo=1), whole)
        assert_equal(mapped(joined.view[1:, 1:], card, axis=1, chunk=100), whole[1:, 1:])


def test_a_member_that_the_caller_has_open_for_writing_may_gain_other_datasets(tmp_path):
    h5py, x = pytest.importorskip("h5py"), np.arange(12.0).reshape(4, 3)
    np.save(tmp_path / "a.npy", x)
    with h5py.File(tmp_path / "b.h5", "w") as file:
        file["x"] = x + 1

        def note(chunk):
            file[f"note {len(file)}"] = np.zeros(1000)
            file.flush()
            return chunk

        joined = gl.open([tmp_path / "a.npy", f"{tmp_path}/b.h5::x"])
        assert np.array_equal(gl.map(note, joined, chunk=1, device="cpu"), [x, x + 1])


@pytest.mark.parametrize("join", ["concat", "stack"])
@pytest.mark.parametrize("packed", [0, 1])
def test_packed_and_plain_floats_are_joined_as_xarray_joins_them(tmp_path, join, packed):
    xr = pytest.importorskip("xarray")
    packing = {"dtype": "i2", "scale_factor": 0.01, "add_offset": 280.0, "_FillValue": -32767}
    paths = [tmp_path / f"t_{number}.nc" for number in range(2)]
    for number, path in enumerate(paths):
        part = xr.DataArray(np.float32([[280.1, np.nan], [number + 270.3, 290]]), name="t")
        part.to_netcdf(path, encoding={"t": packing if number == packed else {"_FillValue": None}})
    parts = [xr.load_dataarray(path) for path in paths]
    expected = xr.concat(parts, "dim_0" if join == "concat" else "new").values
    joined = gl.open(tmp_path / "t_*.nc", join=join)
    np.testing.assert_array_equal(mapped(joined, "sim", chunk=1), expected, strict=True)


def test_files_of_two_dtypes_are_refused_with_a_way_on(tmp_path):
    np.save(tmp_path / "x_0.npy", np.ones(3, "f4"))
    np.save(tmp_path / "x_1.npy", np.ones(3, "f8"))
    with pytest.raises(ValueError, match=r"float64 .* float32 .*Convert them to one dtype"):
        gl.open(tmp_path)
