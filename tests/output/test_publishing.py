"""Taking a path loses nothing: neither what was there, nor the finished result."""

import errno
import os
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import pytest
from sample_files import SUFFIXES, load
from support import assert_same, random_array, run_quietly, wait_until

import gapless as gl
from gapless._formats import recording_lock
from gapless._formats.hdf5 import in_place
from gapless._formats.hdf5.output import Hdf5
from gapless._output import drafts

h5py = pytest.importorskip("h5py")

X = random_array((8, 3), "f4")


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GAPLESS_DEVICE", "cpu")


def write(out, fn=np.negative, **options):
    return gl.map(fn, X, chunk=2, out=out, **options)


def put(**members):
    with h5py.File("a.h5", "a") as file:
        file.update(members)


def finish_as_told(error):
    for note in error.__notes__:
        eval(note.partition("is gone, call ")[2].rstrip("."), {"gapless": gl})


@pytest.mark.parametrize("data", [[1, 2], h5py.SoftLink("/angles")], ids=["dataset", "link"])
@pytest.mark.parametrize("consent", [{"out": "a.h5::data"}, {"out": "a.h5", "overwrite": True}])
def test_anothers_data_is_replaced_only_by_name_or_with_overwrite(data, consent):
    put(data=data, angles=[1, 2])
    with pytest.raises(ValueError, match=r"gapless did not write.*overwrite=True"):
        write("a.h5", pytest.fail)
    assert os.listdir() == ["a.h5"]
    assert_same(write(**consent)[:], -X)
    assert_same(write("a.h5", np.positive)[:], X)
    assert gl.open("a.h5::angles")[:].tolist() == [1, 2]


def test_data_that_is_alone_or_that_gapless_wrote_needs_no_overwrite():
    put(data=[1, 2])
    write("a.h5")
    with h5py.File("a.h5", "a") as file:
        file["angles"] = [3]
        write("a.h5")
        assert not file["data"].attrs
    assert_same(write("a.h5", np.positive)[:], X)


def test_data_that_another_adds_during_the_run_is_spared():
    def intrude(x):
        if gl.current().index == 3:
            put(data=[1, 2], angles=[3])
        return x

    with pytest.raises(ValueError, match="gapless did not write"):
        write("a.h5", intrude)
    assert gl.open("a.h5::data")[:].tolist() == [1, 2]


@pytest.mark.parametrize("name", ["a.h5", "a.zarr"])
def test_a_named_array_never_replaces_a_file_of_another_kind(name):
    pytest.importorskip("zarr")
    Path(name).write_text("precious")
    with pytest.raises(ValueError, match="what it holds would be lost"):
        write(f"{name}::new", pytest.fail, overwrite=True)
    assert Path(name).read_text() == "precious"


def test_a_named_array_may_go_into_an_empty_file():
    Path("a.h5").touch()
    assert_same(write("a.h5::new")[:], -X)


@pytest.fixture(params=["TRUE", "FALSE"], ids=["locking", "not locking"])
def writer(request):
    """Another program, which opens a.h5 for writing at `seize` and closes it at `leave`."""
    program = "import h5py; input(); f = h5py.File('a.h5', 'a'); print(); input(); f['late'] = 1"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    env = os.environ | {"HDF5_USE_FILE_LOCKING": request.param}

    def seize(x):
        if gl.current().index == 3:
            process.stdin.write(b"\n")
            process.stdout.readline()
        return -x

    put(angles=[1])
    with subprocess.Popen([sys.executable, "-uc", program], env=env, **pipes) as process:
        yield types.SimpleNamespace(seize=seize, leave=lambda *_: process.communicate(b"\n"))


def test_a_busy_file_is_waited_for(writer, monkeypatch):
    clock = types.SimpleNamespace(monotonic=lambda: 0, sleep=writer.leave)
    monkeypatch.setattr(drafts, "time", clock)
    assert_same(write("a.h5::y", writer.seize)[:], -X)
    with h5py.File("a.h5") as file:
        assert list(file) == ["angles", "late", "y"]


def test_all_results_outlive_a_file_that_stays_busy(writer, monkeypatch):
    monkeypatch.setattr(drafts, "_PATIENCE", 0)
    with pytest.raises(ValueError, match="is kept in") as caught:
        write(("a.h5::y", "b.npy"), lambda x: (writer.seize(x), x))
    writer.leave()
    finish_as_told(caught.value)
    assert_same(gl.open("a.h5::y")[:], -X)
    assert_same(np.load("b.npy"), X)
    assert sorted(os.listdir()) == ["a.h5", "b.npy"]


def run_without_locks(program):
    env = os.environ | {"HDF5_USE_FILE_LOCKING": "FALSE"}
    subprocess.run([sys.executable, "-c", f"import h5py, os; {program}"], env=env, check=True)


@pytest.mark.parametrize("libver", ["earliest", "v108"])
def test_a_file_is_refused_while_its_writer_lives_and_no_longer(libver):
    with h5py.File("a.h5", "w", libver=(libver, "latest")) as file:
        file["angles"] = [1]
    run_without_locks("file = h5py.File('a.h5', 'a'); os._exit(0)")
    with Path("a.h5").open("r+b"), pytest.raises(ValueError, match="written by another program"):
        write("a.h5::y", pytest.fail)
    assert_same(write("a.h5::y")[:], -X)


@pytest.mark.parametrize("smallest", [0, 2**30], ids=["in place", "in a copy"])
def test_what_another_writes_while_a_result_is_added_is_kept(monkeypatch, smallest):
    def declare(self, file, *arguments, declare=Hdf5.declare):
        if "angles" in file and "late" not in file:
            run_without_locks("h5py.File('a.h5', 'a').create_group('late').file.close()")
        return declare(self, file, *arguments)

    put(angles=np.ones(9999))
    monkeypatch.setattr(in_place, "SMALLEST", smallest)
    monkeypatch.setattr(Hdf5, "declare", declare)
    try:
        write("a.h5::y")
    except ValueError as error:
        finish_as_told(error)
    assert_same(gl.open("a.h5::y")[:], -X)
    with h5py.File("a.h5") as file:
        assert list(file) == ["angles", "late", "y"]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_result_that_cannot_be_published_stays_until_another_is(monkeypatch, suffix):
    def fail(*_):
        raise OSError(errno.EIO, "Input/output error")

    out = Path(f"y{suffix}")
    kind = drafts.Draft(out).format
    with monkeypatch.context() as patch:
        patch.setattr(type(kind), "publish", fail)
        for fn in (np.positive, np.negative):
            with pytest.raises(OSError, match="Input/output") as caught:
                write(out, fn)
    with pytest.raises(ZeroDivisionError):
        write(out, lambda x: x * (1 // (3 - gl.current().index)))
    finish_as_told(caught.value)
    assert_same(load(out, X), -X)
    assert os.listdir() == [out.name]


def start_recording(path):
    stream = gl.stream(np.positive, X, out=path)
    next(stream)
    wait_until(lambda: recording_lock.is_held(Path(path)), 0.01)
    return stream


@pytest.mark.parametrize("out", ["r.npy", "r.h5", "r.h5::dark", "r.zarr"])
def test_a_path_is_refused_while_a_stream_records_in_it_and_no_longer(out):
    stream = start_recording(path := out.partition("::")[0])
    with pytest.raises(ValueError, match="A stream is recording in"):
        write(out, pytest.fail)
    stream.run()
    assert_same(gl.open(path)[...], X)
    assert_same(write(out)[...], -X)


def test_a_recording_that_begins_during_a_run_is_spared_and_so_is_the_result():
    def fn(x):
        if not streams:
            streams.append(start_recording("r.npy"))
        return -x

    streams = []
    with pytest.raises(ValueError, match="A stream is recording in") as caught:
        write("r.npy", fn)
    streams[0].run()
    assert_same(np.load("r.npy"), X)
    finish_as_told(caught.value)
    assert_same(np.load("r.npy"), -X)


def test_forked_children_leave_the_parents_draft_journal_and_lock_alone():
    program = """
        import multiprocessing, os, signal, sys, warnings
        import numpy as np
        import gapless as gl

        warnings.simplefilter("ignore", DeprecationWarning)
        x, pools = np.arange(8.0), []

        def forking(chunk):
            if gl.current().index == 3:
                if not (child := os.fork()):
                    signal.alarm(3)  # it has none of the threads that it might wait for
                    sys.exit(0)
                os.waitpid(child, 0)
            return chunk

        for resume in (False, True):
            try:
                y = gl.map(forking, x, chunk=1, out="y.npy", resume=resume)
            except gl.Error:  # the child is told that the line's threads are not its own
                sys.exit(0)
            assert np.array_equal(y, x)
            os.remove("y.npy")

        def held_files():
            return [os.path.realpath(entry.path) for entry in os.scandir("/proc/self/fd")]

        def with_pool(chunk):
            pools.append(multiprocessing.get_context("fork").Pool(1))
            raise InterruptedError

        try:
            gl.map(with_pool, x, out="y.npy")
        except InterruptedError:
            assert not any("gapless-partial/lock" in path for path in pools[0].apply(held_files))
            pools[0].terminate()
            print(os.listdir())
    """
    assert run_quietly(program).strip() == "[]"


def test_a_child_forked_during_a_write_leaves_a_compressed_hdf5_result_alone():
    pytest.importorskip("h5py")
    program = """
        import os, signal, sys, threading, warnings
        import h5py, numpy as np
        import gapless as gl
        from gapless._formats.hdf5.chunks import Hdf5Chunks

        warnings.simplefilter("ignore", DeprecationWarning)
        x, put = np.random.default_rng(0).random((40, 20000)), Hdf5Chunks.put
        writing, forked, published = threading.Event(), threading.Event(), os.pipe()

        def held(*arguments):
            put(*arguments)
            writing.set()
            forked.wait(30)

        def fork():
            assert writing.wait(30)
            if not (child := os.fork()):
                signal.alarm(30)
                os.read(published[0], 1)
                sys.exit(3)
            forked.set()
            return child

        Hdf5Chunks.put = held
        out = gl.output("y.h5", compression="gzip", chunks=(1, 20000))
        options = {"chunk": 1, "out": out, "device": "cpu"}
        (run := threading.Thread(target=gl.map, args=(np.copy, x), kwargs=options)).start()
        child = fork()
        run.join()
        os.write(published[1], b"!")
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        print(status, np.array_equal(h5py.File("y.h5")["data"], x))
    """
    assert run_quietly(program) == "3 True"


def test_a_forked_child_does_not_save_the_journal():
    program = """
        import os, sys, warnings
        import numpy as np
        import gapless as gl
        from gapless._output import journal

        warnings.simplefilter("ignore", DeprecationWarning)
        journal._TICK = journal._MOST_LAG = 1000

        def fn(chunk):
            if gl.current().index == 3:
                _, status = os.waitpid(os.fork() or sys.exit(0), 0)
                print(status, os.path.exists("y.npy.gapless-partial/journal.json"))
            return chunk

        gl.map(fn, np.arange(8.0), chunk=1, depth=1, out="y.npy", resume=True)
    """
    assert run_quietly(program).strip() == "0 False"


@pytest.mark.parametrize("suffix", [".npy", ".h5", None])
@pytest.mark.parametrize("axis", [0, 1])
def test_results_of_alternating_dtypes_are_joined_from_one_segment_each(suffix, axis):
    def fn(x):
        counts.append(len(list(Path().glob("*/*.partial"))))
        return alternate(x, gl.current().index)

    def alternate(x, index):
        return x.astype(("i1", "?", "f2")[index % 3]).repeat(1 + index % 2, axis)

    x, counts = np.arange(3600).reshape(60, 60) % 100, []
    y = gl.map(fn, x, axis=axis, chunk=1, depth=1, out=suffix and f"y{suffix}")
    parts = [alternate(part, index) for index, part in enumerate(np.split(x, 60, axis))]
    assert_same(y[:], np.concatenate(parts, axis))
    assert max(counts) <= 3
