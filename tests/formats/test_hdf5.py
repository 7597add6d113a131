"""HDF5: datasets however they are stored, and results that join a file."""

import os

import numpy as np
import pytest
from support import assert_same, random_array, run_quietly

import gapless as gl

h5py = pytest.importorskip("h5py")

X = random_array((40, 50, 60), "u2")


def same(x):
    return x


@pytest.fixture
def scan(tmp_path):
    with h5py.File(tmp_path / "scan.h5", "w", userblock_size=512) as file:
        file["entry/data"] = X
        file.create_dataset("entry/packed", data=X, compression="gzip")
        file["alias"] = h5py.SoftLink("/entry/data")
        file.attrs["first"] = file["entry/data"].ref
    return tmp_path / "scan.h5"


@pytest.mark.parametrize("dtype", ["<u2", ">f4"])
@pytest.mark.parametrize(
    "storage",
    [
        {},
        {"chunks": (7, 50, 11)},
        {"chunks": (16, 32, 32), "compression": "gzip"},
        {"chunks": (16, 32, 32), "compression": "gzip", "shuffle": True},
        {"chunks": (16, 32, 32), "compression": "lzf", "fletcher32": True},
    ],
    ids=str,
)
def test_a_dataset_reads_the_same_by_path_and_by_handle(tmp_path, device, dtype, storage):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file.create_dataset("x", data=X, dtype=dtype, **storage)
    with h5py.File(tmp_path / "x.h5") as file:
        for source in (file["x"], tmp_path / "x.h5"):
            assert np.array_equal(gl.map(same, source, axis=1, chunk=21, device=device), X)


def test_contiguous_data_is_left_to_the_mover(scan, monkeypatch):
    monkeypatch.setattr(h5py.Dataset, "__getitem__", pytest.fail)
    with h5py.File(scan) as file:
        for source in (file["entry/data"], f"{scan}::entry/data"):
            assert_same(gl.map(same, source, chunk=9, device="cpu"), X)


def test_what_was_never_written_is_the_fill_value(tmp_path):
    with h5py.File(tmp_path / "x.h5", "w", userblock_size=512) as file:
        file.create_dataset("plain", (300, 200), "f4", fillvalue=7)
        packed = file.create_dataset_like("packed", file["plain"], chunks=(100, 200), compression=1)
        packed[100:150] = 1
        expected = {name: file[name][...] for name in file}
    for name, values in expected.items():
        assert_same(gl.map(same, f"{tmp_path}/x.h5::{name}", chunk=70, device="cpu"), values)


def test_a_type_that_hdf5_converts_is_not_read_as_it_lies(tmp_path):
    twelve_bits = h5py.h5t.STD_I16LE.copy()
    twelve_bits.set_precision(12)
    with h5py.File(tmp_path / "x.h5", "w") as file:
        h5py.h5d.create(file.id, b"x", twelve_bits, h5py.h5s.create_simple((3,)))
        file["x"][:] = [-5, 0, 5]
    assert gl.open(tmp_path / "x.h5")[:].tolist() == [-5, 0, 5]


def test_links_and_virtual_datasets_are_followed(scan, tmp_path):
    layout = h5py.VirtualLayout(X.shape, X.dtype)
    layout[...] = h5py.VirtualSource("scan.h5", "entry/data", X.shape)
    with h5py.File(tmp_path / "master.h5", "w") as file:
        file.create_virtual_dataset("virtual", layout)
        file["plain"] = h5py.ExternalLink("scan.h5", "entry/data")
        file["packed"] = h5py.ExternalLink("scan.h5", "entry/packed")
    for name in ("virtual", "plain", "packed"):
        assert_same(gl.open(f"{tmp_path}/master.h5::{name}")[...], X)


def test_a_dataset_that_is_open_for_writing_is_read_as_it_is_now(scan):
    with h5py.File(scan, "r+") as file:
        dataset = file["entry/data"]
        dataset[0, 0, :3] = 999
        expected = dataset[...]
        gl.map(lambda x: x + x, dataset, chunk=7, halo=1, out=dataset, device="cpu")
        assert_same(dataset[...], expected * 2)


def test_one_dataset_needs_no_name_and_several_are_listed(scan, tmp_path):
    with h5py.File(tmp_path / "one.h5", "w") as file:
        file["deep/down/x"], file["title"] = X, "a tooth"
    assert gl.open(tmp_path / "one.h5").shape == X.shape
    for name in ("", "::entry", "::absent"):
        with pytest.raises(ValueError, match="It has: entry/data, entry/packed"):
            gl.open(f"{scan}{name}")


def test_a_damaged_chunk_names_the_file(tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        dataset = file.create_dataset("x", data=X, chunks=(10, 50, 60), compression="gzip")
        dataset.id.write_direct_chunk((10, 0, 0), b"not deflated")
    with pytest.raises(ValueError, match=r"x\.h5::x that starts at \(10, 0, 0\) is damaged"):
        gl.map(same, tmp_path / "x.h5", device="cpu")


def test_an_opened_array_does_not_lock_its_file(scan):
    arrays = [gl.open(f"{scan}::entry/{name}") for name in ("data", "packed")]
    with h5py.File(scan, "r+") as file:
        file["more"] = 1
    assert all(np.array_equal(array, X) for array in arrays)


@pytest.mark.parametrize("source", ["data", "packed"])
def test_results_join_their_inputs_file_and_all_else_is_kept(scan, source):
    out = (f"{scan}::new/twice", f"{scan}::new/same")
    for _ in range(2):
        gl.map(lambda x: (x + x, x), f"{scan}::entry/{source}", chunk=9, out=out, device="cpu")
    with h5py.File(scan) as file:
        assert_same(file["new/twice"][...], X * 2)
        for name in ("new/same", "entry/packed", "alias", file.attrs["first"]):
            assert_same(file[name][...], X)
        assert (file.userblock_size, set(file)) == (512, {"alias", "entry", "new"})
    assert list(scan.parent.iterdir()) == [scan]


@pytest.mark.parametrize("mode", ["r", "r+"])
def test_a_result_joins_a_file_that_the_caller_has_open(scan, mode):
    with h5py.File(scan, mode) as file:
        y = gl.map(lambda x: x + x, file["entry/data"], out=f"{scan}::new/y", device="cpu")
        if mode == "r+":
            file["later"] = 1
    assert_same(y[...], X * 2)
    with h5py.File(scan) as file:
        assert_same(file["new/y"][...], X * 2)
        assert ("later" in file) == (mode == "r+")


def test_a_failure_leaves_the_file_as_it_was_to_the_byte(scan):
    before = scan.read_bytes()
    with pytest.raises(ZeroDivisionError):
        gl.map(lambda x: x * (1 // (gl.current().index - 2)), X * 1.0, chunk=9, out=f"{scan}::y")
    assert scan.read_bytes() == before


def test_a_disk_that_fills_while_the_result_joins_the_file_spares_the_file(scan):
    program = """
        import os, resource, sys
        import numpy as np
        import gapless as gl

        resource.setrlimit(resource.RLIMIT_FSIZE, (os.path.getsize(sys.argv[1]) + 50_000, -1))
        try:
            gl.map(lambda x: x, np.ones(20_000), out=f"{sys.argv[1]}::y", device="cpu")
        except OSError as error:
            print(error.strerror)
        resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))  # for coverage's own file
    """
    before = scan.read_bytes()
    assert "File too large" in run_quietly(program, scan)
    assert scan.read_bytes() == before
    (folder,) = set(scan.parent.iterdir()) - {scan}
    (finished,) = folder.iterdir()
    assert_same(gl.open(finished)[:], np.ones(20_000))


@pytest.mark.parametrize(
    ("name", "message"),
    [("alias", "is read from"), ("entry", "is a group"), ("entry/packed/y", "is a dataset")],
)
def test_a_name_that_would_lose_something_is_refused(scan, name, message):
    with pytest.raises(ValueError, match=message):
        gl.map(pytest.fail, f"{scan}::entry/data", out=f"{scan}::{name}")


def test_auto_cuts_on_the_storage_chunks_of_input_and_out(tmp_path):
    starts = []
    with h5py.File(tmp_path / "x.h5", "w") as file:
        x = file.create_dataset("x", (10_000, 1000), "f4", chunks=(6, 1000))
        out = file.create_dataset("y", (10_000, 1000), "f4", chunks=(35, 1000))
        gl.map(lambda x: starts.append(gl.current().start) or x, x, out=out, device="cpu")
    assert len(starts) > 1
    assert not any(start % 210 for start in starts)


@pytest.mark.parametrize("link", [("entry/data", "entry/packed"), ("entry", "entry")], ids=str)
def test_a_master_file_gives_the_frames_that_it_links_to(tmp_path, link):
    with h5py.File(tmp_path / "frames.h5", "w") as file:
        file.create_dataset("entry/packed", data=X, compression="gzip")
        file["entry/loop"] = h5py.ExternalLink("frames.h5", "entry")
    with h5py.File(master := tmp_path / "master.h5", "w") as file:
        file[link[0]] = h5py.ExternalLink("frames.h5", link[1])
    assert_same(gl.open(master)[...], X)
    with h5py.File(master, "r+") as file:
        file["mask"] = X[0]
    for _ in ("with its frames", "without"):
        with pytest.raises(ValueError, match=r"It has: entry.*, mask"):
            gl.open(master)
        (tmp_path / "frames.h5").unlink(missing_ok=True)
    with pytest.raises(ValueError, match=r"link to frames\.h5.*missing"):
        gl.open(f"{master}::entry/data")


def test_coordinates_are_not_the_one_array(tmp_path):
    with h5py.File(path := tmp_path / "x.h5", "w") as file:
        file["g/t"], file["g/edges"], file["count"] = np.arange(40), np.ones((40, 2)), 3
        file["g/t"].make_scale()
        file["g/t"].attrs["bounds"] = np.bytes_("edges")
    with pytest.raises(ValueError, match="only coordinates"):
        gl.open(path)
    with h5py.File(path, "r+") as file:
        file["g/x"], file["lat"] = X, X[0]
        file["g/x"].attrs["coordinates"] = "t ../lat"
    assert_same(gl.open(path)[...], X)
    assert gl.open(f"{path}::g/t").shape == (40,)


def test_a_file_with_a_live_writer_is_not_called_damaged(tmp_path):
    program = """
        import sys
        import h5py
        import gapless as gl

        try:
            gl.open(sys.argv[1])
        except ValueError as error:
            print(error)
        print(gl.reduce(sum, h5py.File(sys.argv[1], swmr=True)["x"], device="cpu"))
    """
    with h5py.File(tmp_path / "x.h5", "w", libver="latest") as file:
        file.create_dataset("x", data=[1, 2, 3], maxshape=(None,))
        file.swmr_mode = True
        message, total = run_quietly(program, tmp_path / "x.h5").splitlines()
    assert "is being written" in message
    assert total == "6"


def test_hdf5plugin_is_imported_when_a_filter_needs_it(tmp_path):
    hdf5plugin = pytest.importorskip("hdf5plugin")
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file.create_dataset("x", data=X, **hdf5plugin.Bitshuffle())
    program = """
        import sys
        import h5py
        import gapless as gl

        print(gl.reduce(lambda x: x.sum(), h5py.File(sys.argv[1])["x"], device="cpu"))
    """
    assert int(run_quietly(program, tmp_path / "x.h5")) == X.sum()


def test_a_missing_filter_is_named_unless_it_was_skipped(tmp_path):
    with h5py.File(path := tmp_path / "x.h5", "w") as file:
        for name, values in (("used", None), ("skipped", [1, 2])):
            file.create_dataset(
                name, (2,), "i8", values, compression=401, allow_unknown_filter=True
            )
        file["used"].id.write_direct_chunk((0,), bytes(16))
    with pytest.raises(ValueError, match="needs HDF5 filter 401"):
        gl.open(f"{path}::used")
    assert gl.open(f"{path}::skipped")[...].tolist() == [1, 2]


def test_a_read_on_several_threads_ends_inside_a_loop_over_items(tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file.create_dataset("x", data=np.ones((20, 8192)), chunks=(2, 8192), compression="gzip")
    program = """
        import sys
        import h5py
        import gapless as gl
        from gapless._devices import machine

        machine.cores = lambda: 2
        for name, dataset in h5py.File(sys.argv[1]).items():
            print(gl.open(f"{sys.argv[1]}::{name}")[...].sum())
            print(gl.map(lambda x, w: x * w.sum(), dataset, gl.whole(dataset), device="cpu")[0, 0])
    """
    assert run_quietly(program, tmp_path / "x.h5", timeout=20).split() == ["163840.0"] * 2


@pytest.mark.parametrize("name", ["data", "packed"])
def test_an_opened_array_outlives_the_file_that_takes_its_name(scan, name):
    array = gl.open(f"{scan}::entry/{name}")
    gl.map(np.negative, X * 1.0, out=f"{scan}::entry/{name}", device="cpu")
    assert_same(array[...], X)


def test_an_opened_array_follows_new_values_but_not_a_new_layout(tmp_path):
    def write(values):
        with h5py.File(tmp_path / "x.h5", "w") as file:
            file["x"] = values

    write(X)
    os.utime(tmp_path / "x.h5", (0, 0))
    array = gl.open(tmp_path / "x.h5")
    write(X + 1)
    assert_same(array[...], X + 1)
    write(X * 1.0)
    for read in (np.asarray, lambda array: gl.map(same, array, device="cpu")):
        with pytest.raises(ValueError, match="has changed since it was opened"):
            read(array)


def test_an_array_opened_without_a_name_is_read_after_its_file_has_gained_another(tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file["x"] = X
    array = gl.open(tmp_path / "x.h5")
    with h5py.File(tmp_path / "x.h5", "a") as file:
        file["y"] = X + 1
    assert_same(array[...], X)


@pytest.mark.parametrize("how", ["dataset", "dask", "path", "out"])
def test_a_file_that_is_open_for_writing_may_be_visited(tmp_path, how):
    # In a process of its own, since a spoiled handle cannot be closed.
    if how == "dask":
        pytest.importorskip("dask.array")
    script = """
import sys, h5py, numpy as np, gapless as gl
path, how = sys.argv[1:]
x = np.arange(240.0).reshape(40, 6)

def visit(name, source):
    if how == "dask":
        import dask.array
        source = dask.array.from_array(source, chunks=5)
    given = f"{path}::raw/{name}" if how == "path" else source
    out = f"{path}::results/{name}" if how == "out" else None
    assert (gl.map(np.negative, given, chunk=10, out=out, device="cpu")[:] == -x).all()

with h5py.File(path, "w") as file:
    file["raw/plain"] = x
    file.create_dataset("raw/packed", data=x, compression="gzip")
    file["raw"].visititems(visit)
with h5py.File(path) as file:
    for name in ("plain", "packed"):
        assert (file["raw"][name][:] == x).all()
        assert how != "out" or (file["results"][name][:] == -x).all()
"""
    run_quietly(script, tmp_path / "x.h5", how)
