"""`out`, `record` and `progress` of a stream."""

import errno
import itertools
import os
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
from formats.test_appenders import SUFFIXES, read
from senders import compress, counts, image, sending, series
from support import (
    LARGE,
    PATIENCE,
    assert_same,
    notes,
    random_array,
    run_python,
    run_quietly,
    wait_until,
)

import gapless as gl
from gapless._devices import waiting
from gapless._formats.packed_appender import PackedAppender
from gapless._native import Transfer
from gapless._output.recorder import Recorder

h5py = pytest.importorskip("h5py")


def refilling(x):
    buffer = np.empty_like(x[0])
    for buffer[...] in x:
        yield buffer


def spoil(x):
    y = x * 2
    x[...] = -1
    return y


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize(("length", "options"), [(300, {"batch": 4}), (LARGE, {"before": spoil})])
def test_items_and_results_are_recorded_as_they_were(device, suffix, length, options, tmp_path):
    x, paths = random_array((7, length)), {n: tmp_path / (n + suffix) for n in ("out", "record")}
    expected = x * (4 if "before" in options else 2)
    results = gl.stream(spoil, refilling(x), **paths, **options, device=device)
    for y, wanted in zip(results, expected, strict=True):
        assert_same(y, wanted)
        y[...] = -1
    assert_same(read(paths["record"], x), x)
    assert_same(read(paths["out"], x), expected)


def test_a_result_is_delivered_only_once_its_copy_is_made(tmp_path, monkeypatch):
    late, wait = [], waiting.wait

    def copy_late(self, array):
        copy, done = np.zeros_like(array), Transfer.latch()
        late.append(lambda: (np.copyto(copy, array), done.open()))
        return copy, done

    def copy_once_waited_for(wakeup):
        if late and threading.current_thread() is threading.main_thread():
            late.pop()()
        wait(wakeup)

    monkeypatch.setattr(waiting, "wait", copy_once_waited_for)
    monkeypatch.setattr(Recorder, "_copy", copy_late)
    for y in gl.stream(abs, np.ones((2, 3)), out=tmp_path / "y.npy", device="cpu"):
        assert not late
        y[...] = -1
    assert_same(np.load(tmp_path / "y.npy"), np.ones((2, 3)))


def test_every_item_is_recorded_though_most_are_dropped(tmp_path):
    x, all_read = random_array((200, 50)), threading.Event()

    def camera():
        yield from refilling(x)
        all_read.set()

    def slow(x):
        all_read.wait(PATIENCE)
        return x

    path = tmp_path / "raw.h5"
    stats = gl.stream(slow, camera(), on_full="drop_oldest", record=path, device="cpu").run()
    assert stats.dropped > 190
    assert_same(read(path, x), x)


def test_paths_follow_the_form_of_an_item(tmp_path):
    x, store, file = random_array((5, 4)), tmp_path / "y.zarr", tmp_path / "raw.h5"
    items = [({"id": n, "note": "text"}, frame) for n, frame in enumerate(x)]
    gl.stream(
        lambda item: {"sum": item[1].sum(), "pair": (item[1], item[1] > 50), "name": "a"}, items,
        record=({"id": f"{file}::meta/id"}, f"{file}::frames"),
        out={"sum": f"{store}::sum", "pair": (None, f"{store}::mask")}, device="cpu",
    ).run()  # fmt: skip
    assert_same(gl.open(f"{file}::meta/id")[...], np.arange(5))
    assert_same(gl.open(f"{file}::frames")[...], x)
    assert_same(gl.open(f"{store}::sum")[...], x.sum(1))
    assert_same(gl.open(f"{store}::mask")[...], x > 50)


def test_headers_go_to_a_path_of_their_own_or_are_left_out(tmp_path):
    wire = np.zeros(4, [("header", [("id", "<u4")]), ("frame", "f4", 3)])
    wire["header"]["id"], wire["frame"] = range(4), random_array((4, 3))
    wire.tofile(tmp_path / "wire")
    frames = gl.frames(tmp_path / "wire", 3, "f4", header=wire.dtype["header"])
    paths = tmp_path / "headers.npy", tmp_path / "frames.npy"
    gl.stream(lambda item: item, frames, record=paths, out=tmp_path / "y.npy", device="sim").run()
    assert_same(np.load(paths[0]), wire["header"])
    assert_same(np.load(paths[1]), wire["frame"])
    assert_same(np.load(tmp_path / "y.npy"), wire["frame"])


@pytest.mark.parametrize("option", ["out", "record"])
@pytest.mark.parametrize("odd", [np.ones(4), np.ones(3, "f4"), (np.ones(3), np.ones(3)), "text"])
def test_an_item_that_does_not_fit_is_an_error_after_those_that_did(option, odd, tmp_path):
    got, path = [], tmp_path / "y.npy"
    results = gl.stream(lambda x: x, [np.ones(3)] * 2 + [odd], **{option: path}, device="cpu")
    with pytest.raises(ValueError, match=r"y\.npy (holds items of|takes one)") as raised:
        got.extend(results)
    assert "on item 2" in notes(raised.value)
    assert len(got) == len(np.load(path)) == 2


@pytest.mark.parametrize("batch", [None, 4])
@pytest.mark.parametrize("ending", [KeyError, KeyboardInterrupt])
def test_out_holds_what_was_delivered_and_the_feed_the_rest(batch, ending, tmp_path, no_leaks):
    x, feed, path = random_array((20, 3)), gl.Feed(), tmp_path / "y.h5"
    for item in x:
        feed.put(item)
    feed.close()
    with pytest.raises(ending), gl.stream(abs, feed, batch=batch, out=path, device="sim") as ys:  # noqa: PT012
        list(itertools.islice(ys, 6))
        raise ending
    assert_same(np.concatenate([read(path, x), list(feed)]), x)
    assert len(read(path, x)) == 6


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_an_existing_path_is_replaced_only_when_asked_and_only_by_an_item(suffix, tmp_path):
    def broken():
        raise ConnectionError
        yield

    x, path = random_array((3, 4)), tmp_path / f"y{suffix}"
    gl.stream(abs, x, out=path, device="cpu").run()
    for option in ("out", "record"):
        with pytest.raises(FileExistsError, match=f"another path as {option}, or overwrite=True"):
            gl.stream(abs, x, **{option: path})
    with pytest.raises(ConnectionError):
        gl.stream(abs, broken(), out=path, overwrite=True, device="cpu").run()
    assert_same(read(path, x), x)
    gl.stream(abs, x[:2] + 1, record=path, overwrite=True, device="cpu").run()
    assert_same(read(path, x), x[:2] + 1)
    gl.stream(abs, [], out=path, overwrite=True, device="cpu").run()
    assert (len(read(path, x)), os.listdir(tmp_path)) == (0, [path.name])


def test_a_file_that_appears_before_the_first_item_is_not_replaced(tmp_path):
    results = gl.stream(abs, np.ones((2, 3)), out=tmp_path / "y.npy", device="cpu")
    (tmp_path / "y.npy").write_text("another's")
    with pytest.raises(FileExistsError):
        results.run()
    assert (tmp_path / "y.npy").read_text() == "another's"


def test_overwrite_does_not_cost_a_file_its_other_datasets(tmp_path):
    with h5py.File(tmp_path / "scan.h5", "w") as file:
        file["entry/dark"] = file["entry/raw"] = np.ones(3)
    with pytest.raises(FileExistsError, match="also holds 'entry/dark'"):
        gl.stream(abs, [], record=f"{tmp_path}/scan.h5::entry/raw", overwrite=True)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"out": "y.tif"}, "cannot grow"),
        ({"out": "y.txt"}, "no known format"),
        ({"out": "gone/y.npy"}, "no folder"),
        ({"out": np.ones(3)}, "is not a path"),
        ({"out": (None,)}, "names no file"),
        ({"out": ("y.h5", "y.h5::data")}, "twice"),
        ({"out": "y.npy", "record": "./y.npy"}, "both name"),
        ({"out": "y.npy", "download": False}, "download=False"),
        ({"overwrite": "yes"}, "overwrite"),
        ({"progress": 3}, "progress"),
    ],
)
def test_what_cannot_be_recorded_is_refused_at_once(options, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises((TypeError, ValueError), match=words):
        gl.stream(abs, [], **options)
    assert os.listdir() == []


@pytest.mark.parametrize("algorithm", ["bslz4", "lz4"])
@pytest.mark.parametrize("batch", [None, 3])
def test_a_detectors_chunks_go_into_hdf5_as_they_came(device, algorithm, batch, tmp_path):
    x, path = counts(5), tmp_path / "raw.h5"
    messages = series(x, algorithm=algorithm)
    messages[4] = image(3, x[3], algorithm=None)
    with sending(messages, "dectris") as address:
        gl.stream(lambda i: i, gl.frames(address), record=path, batch=batch, device=device).run()
    with h5py.File(path) as file:
        assert_same(file["data"][...], x)
        assert file["data"].id.read_direct_chunk((4, 0, 0)) == (0, compress(x[4], algorithm))
    assert_same(gl.map(lambda x: x, path, chunk=2, device=device), x)


def test_other_formats_get_a_detectors_pixels(tmp_path):
    x, paths = counts(5), ({"image_id": tmp_path / "ids.npy"}, tmp_path / "raw.zarr")
    with sending(series(x), "dectris") as address:
        gl.stream(lambda item: None, gl.frames(address), record=paths, device="sim").run()
    assert_same(read(paths[1], x), x)
    assert np.load(tmp_path / "ids.npy").tolist() == list(range(5))


def test_a_slow_disk_holds_the_stream_back_and_closing_waits_for_it(tmp_path, monkeypatch):
    append, disk, path = PackedAppender.append, threading.Event(), tmp_path / "y.npy"
    monkeypatch.setattr(PackedAppender, "append", lambda *a: (disk.wait(PATIENCE), append(*a)))
    results = gl.stream(abs, np.ones((99, 3)), out=path, device="cpu")
    (consumer := threading.Thread(target=lambda: list(results))).start()
    wait_until(lambda: results.stats.delivered >= 2)
    consumer.join(0.05)
    assert results.stats.delivered == 2
    (closer := threading.Thread(target=results.close)).start()
    # Whichever of the two does the closing waits. The other needs its moment to end too.
    closer.join(0.1)
    consumer.join(0.1)
    assert closer.is_alive() or consumer.is_alive()
    disk.set()
    closer.join(PATIENCE)
    consumer.join(PATIENCE)
    assert len(np.load(path)) == 2


@pytest.mark.parametrize("option", ["out", "record"])
def test_a_disk_that_fails_is_an_error_while_the_source_is_silent(option, tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    feed = gl.Feed()
    feed.put(np.ones(3))
    monkeypatch.setattr(PackedAppender, "append", fail)
    with pytest.raises(OSError, match="No space") as raised:
        gl.stream(abs, feed, **{option: tmp_path / "y.npy"}, device="cpu").run()
    assert f"in writing {option}, which has 0 items in" in notes(raised.value)


def test_a_full_disk_stops_a_recording_and_keeps_what_fits(tmp_path):
    program = """
        import errno, itertools, resource, sys, numpy as np, gapless as gl
        resource.setrlimit(resource.RLIMIT_FSIZE, (2_050_000, 2_050_000))
        for path in sys.argv[1:]:
            items = (np.full(12_500, float(n)) for n in itertools.count())
            try:
                gl.stream(abs, items, record=path, device="cpu").run()
            except OSError as error:
                print(error.errno == errno.EFBIG)
    """
    paths = [tmp_path / f"y{suffix}" for suffix in (".h5", ".npy", ".raw")]
    assert run_quietly(program, *paths).split() == ["True"] * 3
    expected = np.repeat(np.arange(20.0)[:, None], 12_500, 1)
    for path, fits in zip(paths, (19, 20, 20), strict=True):
        kept = read(path, expected)
        assert len(kept) >= fits
        assert_same(kept, expected[: len(kept)])


def test_after_a_kill_each_path_opens_and_lacks_no_item_older_than_a_second(tmp_path):
    program = """
import os, sys, numpy as np, gapless as gl
feed, paths = gl.Feed(), tuple(sys.argv[1:])
for n in range(30):
    feed.put((np.full(9000, float(n)),) * len(paths))
for n, _ in enumerate(gl.stream(lambda x: x, feed, out=paths, device="cpu")):
    if n == 29:
        print(flush=True)
"""
    paths = [tmp_path / f"y{suffix}" for suffix in SUFFIXES]
    expected = np.repeat(np.arange(30.0)[:, None], 9000, 1)
    with subprocess.Popen(
        [sys.executable, "-c", program, *paths], stdout=subprocess.PIPE
    ) as victim:
        try:
            victim.stdout.readline()
            time.sleep(1)
            # What a kill in the middle of a write leaves.
            with paths[-1].open("ab") as raw:
                raw.write(bytes(4096))
        finally:
            victim.kill()
    wait_until(lambda: paths[-1].stat().st_size == expected.nbytes, 0.001)
    for path in paths:
        assert_same(read(path, expected), expected)


@pytest.mark.parametrize(
    ("source", "shown"), [(np.ones((5, 2)), "5/5"), (iter(np.ones((5, 2))), "5/?")]
)
def test_progress_counts_results_and_is_off_by_default(source, shown, capsys):
    gl.stream(abs, np.ones((5, 2)), device="cpu").run()
    assert capsys.readouterr().err == ""
    gl.stream(abs, source, progress=True, batch=2, device="cpu").run()
    assert shown in capsys.readouterr().err


@pytest.mark.parametrize("option", ["out", "record"])
@pytest.mark.parametrize("name", ["raw.zarr", "raw.h5", "raw.npy", "raw.bin"])
def test_a_recording_never_replaces_its_own_source(tmp_path, option, name):
    path, x = tmp_path / name, np.arange(12.0).reshape(3, 4)
    gl.map(np.copy, x, out=path, device="cpu")

    def source():
        return gl.frames(path, (4,), x.dtype) if name == "raw.bin" else gl.open(path)

    with pytest.raises(ValueError, match="the file that the source is read from"):
        gl.stream(np.negative, source(), overwrite=True, device="cpu", **{option: path})
    assert np.array_equal(list(source()), x)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_forked_child_exits_as_it_asks_and_leaves_the_recordings_alone(suffix, tmp_path):
    program = """
import os, signal, sys, time, warnings, numpy as np, gapless as gl
warnings.simplefilter("ignore")
def has(path, count):
    return os.path.isdir(path) or (os.path.exists(path) and os.path.getsize(path) >= count * 72000)
feed, (out, record) = gl.Feed(), sys.argv[1:]
with gl.stream(lambda x: x, feed, out=out, record=record, device="cpu") as results:
    for n in range(4):
        feed.put(np.full(9000, float(n)))
        next(results)
        while not all(has(path, n + 1) for path in (out, record)):
            time.sleep(0.01)
        if not (child := os.fork()):
            signal.alarm(30)
            sys.exit(3)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""
    paths = [tmp_path / f"{name}{suffix}" for name in "yx"]
    expected = np.repeat(np.arange(4.0)[:, None], 9000, 1)
    assert run_quietly(program, *paths).split() == ["3"] * 4
    for path in paths:
        assert_same(read(path, expected), expected)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_the_exit_finishes_the_recording_of_a_daemon_thread_that_is_in_fn(suffix, tmp_path):
    program = """
import sys, threading, numpy as np, gapless as gl
stuck = threading.Event()
def fn(x):
    if gl.current().index == 3:
        stuck.set()
        threading.Event().wait()
    return x
results = gl.stream(fn, np.ones((9, 9000)), out=sys.argv[1], depth=1, device="cpu")
threading.Thread(target=results.run, daemon=True).start()
stuck.wait()
"""
    path, expected = tmp_path / f"y{suffix}", np.ones((3, 9000))
    run_quietly(program, path, timeout=PATIENCE)
    assert_same(read(path, expected), expected)


def test_the_exit_finishes_a_recording_before_h5py_takes_itself_apart(tmp_path):
    pytest.importorskip("h5py")
    program = """
import atexit, sys, threading, numpy as np, gapless as gl
gl.stream(abs, [], device="cpu").run()
import h5py
# This runs just ahead of h5py's own.
atexit.register(lambda: print("gapless-record" in [t.name for t in threading.enumerate()]))
results = gl.stream(lambda x: x, np.ones((9, 9000)), out=sys.argv[1], device="cpu")
for _ in range(3):
    next(results)
"""
    path, expected = tmp_path / "y.h5", np.ones((3, 9000))
    assert run_quietly(program, path) == "False"
    assert_same(read(path, expected), expected)


def test_ctrl_c_during_the_exit_does_not_cut_a_recording_short(tmp_path):
    program = """
import sys, threading, numpy as np, gapless as gl
from gapless._core import h5py_lock
from gapless._formats.packed_appender import PackedAppender
append, waits, let_through = PackedAppender.append, [], threading.Event()
PackedAppender.append = lambda *arguments: let_through.wait() and append(*arguments)
def interrupted(wait, *arguments):
    waits.append(wait)
    if len(waits) <= 5:
        raise KeyboardInterrupt
    let_through.set()
results = gl.stream(lambda x: x, np.ones((9, 4)), out=sys.argv[1], device="cpu")
next(results)
h5py_lock.wait_without = interrupted
"""
    run_python(program, tmp_path / "y.npy", timeout=PATIENCE)
    assert_same(np.load(tmp_path / "y.npy"), np.ones((1, 4)))
