"""`resume=True`: an interrupted run goes on, and gives the bytes of one that was left alone."""

import errno
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import textwrap
import threading
from pathlib import Path

import numpy as np
import pytest
from sample_files import SUFFIXES, load, save
from support import PATIENCE, assert_same, random_array, run_quietly

import gapless as gl
from gapless._formats import plain

X = random_array((40, 6), "f4")
FIXTURE = Path(__file__).parent / "journal-1"


class Doubler:
    """Notes the chunks that it is given, and raises at one of them."""

    def __init__(self, stop_at=None, error=RuntimeError):
        self.seen, self._stop_at, self._error = [], stop_at, error

    def __call__(self, x, *_):
        if gl.current().index == self._stop_at:
            raise self._error
        self.seen.append(gl.current().index)
        return x + x


def run(fn, *arrays, **options):
    return gl.map(fn, *arrays, **{"chunk": 4, "resume": True, "device": "cpu", **options})


def interrupt(*arrays, at=6, **options):
    with pytest.raises(RuntimeError):
        run(Doubler(at), *arrays, **options)


def journal_of(out):
    return out.with_name(f"{out.name}.gapless-partial") / "journal.json"


def contents(path):
    files = sorted(path.rglob("*")) if path.is_dir() else [path]
    return [(file.relative_to(path), file.read_bytes()) for file in files if file.is_file()]


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("cut", [{}, {"axis": (0, 1), "halo": 1}], ids=["chunks", "tiles"])
def test_a_run_goes_on_where_it_stopped_and_gives_the_same_bytes(tmp_path, device, suffix, cut):
    source, out = save(tmp_path / f"x{suffix}", X), tmp_path / f"y{suffix}"
    interrupt(source, out=out, device=device, **cut)
    assert not out.exists()
    run(second := Doubler(), source, out=out, device=device, **cut)
    assert second.seen == [0, 5, *range(6, 20 if cut else 10)]
    assert len(list(tmp_path.iterdir())) == 2
    run(Doubler(), source, out=tmp_path / f"alone{suffix}", device=device, resume=False, **cut)
    assert contents(out) == contents(tmp_path / f"alone{suffix}")
    assert_same(load(out, X), X * 2)


def test_ctrl_c_keeps_all_but_the_chunks_in_flight(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        run(Doubler(8, KeyboardInterrupt), X, out=tmp_path / "y.npy", depth=3)
    assert_same(run(second := Doubler(), X, out=tmp_path / "y.npy")[:], X * 2)
    assert 8 - 3 <= second.seen[2] <= 8


def test_progress_is_journalled_while_fn_is_busy(tmp_path, monkeypatch):
    out, saved, replace = tmp_path / "y.npy", threading.Event(), Path.replace

    def watch(path, target):
        if target == journal_of(out) and json.loads(path.read_text())["done"] == [[0, 5]]:
            saved.set()
        return replace(path, target)

    def wait(x):
        assert gl.current().index != 5 or saved.wait(PATIENCE)
        return x

    monkeypatch.setattr(Path, "replace", watch)
    assert_same(run(wait, X, out=out)[:], X)


def test_several_outputs_go_on_together(tmp_path):
    out = {"a": tmp_path / "a.npy", "b": tmp_path / "b.npy"}

    def both(fn):
        return lambda x: {"b": fn(x), "a": x}

    with pytest.raises(RuntimeError):
        run(both(Doubler(6)), X, out=out)
    result = run(both(second := Doubler()), X, out=dict(reversed(out.items())))
    assert second.seen == [0, 5, 6, 7, 8, 9]
    assert_same(result["a"][:], X)
    assert_same(result["b"][:], X * 2)


def test_a_failure_between_two_outputs_being_published_repeats_no_chunk(tmp_path, monkeypatch):
    out, replace = (tmp_path / "a.npy", tmp_path / "b.npy"), Path.replace

    def fail_second(path, target):
        if target == out[1]:
            raise OSError(errno.ENOSPC, "No space left on device")
        return replace(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", fail_second)
        with pytest.raises(OSError, match="No space"):
            run(lambda x: (x, -x), X, out=out)
    first, second = run(pytest.fail, X, out=out, resume="unchecked")
    assert_same(first[:], X)
    assert_same(second[:], -X)
    assert sorted(tmp_path.iterdir()) == list(out)


def test_data_that_could_not_be_flushed_is_never_journalled(tmp_path, monkeypatch):
    def fail(array):
        raise OSError(errno.EIO, "Input/output error")

    interrupt(X, out=tmp_path / "y.npy", at=3)
    with monkeypatch.context() as patch:
        patch.setattr(plain.FileArray, "sync", fail)
        with pytest.raises(OSError, match="Input/output"):
            run(Doubler(), X, out=tmp_path / "y.npy")
    assert json.loads(journal_of(tmp_path / "y.npy").read_text())["done"] == [[0, 3]]


def test_a_write_that_the_disk_refuses_spares_the_old_file_and_can_be_resumed(tmp_path):
    program = """
        import resource, sys
        import numpy as np
        import gapless as gl

        x, seen = np.arange(2.0**20), []

        def fill_disk(chunk):
            if gl.current().index == 1:  # once the file has been made
                resource.setrlimit(resource.RLIMIT_FSIZE, (x.nbytes // 2, -1))
            return chunk

        options = dict(chunk=2**16, out=sys.argv[1], resume=True, device="sim")
        try:
            gl.map(fill_disk, x, **options)
        except OSError as error:
            print(error.strerror, np.load(sys.argv[1]).tolist())
        resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
        y = gl.map(lambda chunk: seen.append(gl.current().index) or chunk, x, **options)
        print(seen[2], np.array_equal(y, x))
    """
    out = save(tmp_path / "y.npy", np.arange(2))
    assert run_quietly(program, out).splitlines() == ["File too large [0, 1]", "7 True"]


@pytest.mark.parametrize(
    "changed",
    [
        {"chunk": 5}, {"axis": 1}, {"halo": 1}, {"boundary": "edge"}, {"tail": "pad"},
        {"crop": False}, {"scale": 2}, {"out_axis": 1},
    ],
    ids=str,
)  # fmt: skip
def test_changed_arguments_are_refused_and_the_work_is_kept(tmp_path, changed):
    interrupt(X, out=tmp_path / "y.npy")
    with pytest.raises(ValueError, match=f"cannot be resumed: {next(iter(changed))} was"):
        run(pytest.fail, X, out=tmp_path / "y.npy", **changed)
    run(second := Doubler(), X, out=tmp_path / "y.npy")
    assert second.seen == [0, 5, 6, 7, 8, 9]


@pytest.mark.parametrize("suffix", [*SUFFIXES, "in memory", "whole"])
def test_a_changed_input_is_refused(tmp_path, suffix):
    def given(x):
        if suffix in SUFFIXES:
            return [save(tmp_path / f"x{suffix}", x)]
        return [X, gl.whole(x)] if suffix == "whole" else [x]

    interrupt(*given(X), out=tmp_path / "y.npy")
    changed = X.copy()
    changed[17, 3] += 1
    with pytest.raises(ValueError, match="an input has changed"):
        run(pytest.fail, *given(changed), out=tmp_path / "y.npy")


def test_another_dataset_of_the_same_file_is_a_changed_input(tmp_path):
    with pytest.importorskip("h5py").File(tmp_path / "x.h5", "w") as file:
        for name in "ab":
            file.create_dataset(name, data=X, compression="gzip")
    interrupt(f"{tmp_path}/x.h5::a", out=tmp_path / "y.npy")
    with pytest.raises(ValueError, match="an input has changed"):
        run(pytest.fail, f"{tmp_path}/x.h5::b", out=tmp_path / "y.npy")


def test_a_change_behind_a_virtual_input_is_refused(tmp_path):
    h5py = pytest.importorskip("h5py")
    layout = h5py.VirtualLayout(X.shape, X.dtype)
    with h5py.File(tmp_path / "frames.h5", "w") as file:
        file["x"] = X
    with h5py.File(tmp_path / "master.h5", "w") as file:
        file["linked"] = h5py.ExternalLink("frames.h5", "x")
        layout[:] = h5py.VirtualSource(".", "linked", X.shape)
        file.create_virtual_dataset("x", layout)
    interrupt(f"{tmp_path}/master.h5::x", out=tmp_path / "y.npy")
    with h5py.File(tmp_path / "frames.h5", "a") as file:
        file["x"][9] = 0
    with pytest.raises(ValueError, match="an input has changed"):
        run(pytest.fail, f"{tmp_path}/master.h5::x", out=tmp_path / "y.npy")


@pytest.mark.parametrize(
    ("fn", "error"),
    [(lambda x: x[:, :2], ValueError), (lambda x: x[:1], ValueError), (np.float64, TypeError)],
)
def test_results_that_do_not_fit_the_earlier_ones_are_refused(tmp_path, fn, error):
    interrupt(X, out=tmp_path / "y.npy")
    with pytest.raises(error, match="result"):
        run(fn, X, out=tmp_path / "y.npy", resume="unchecked")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_text("{"), "journal is damaged"),
        (lambda path: path.write_text('{"format": "gapless-journal", "version": 2}'), "version 2"),
        (lambda path: path.with_name("0.partial").unlink(), "is gone"),
        (lambda path: os.truncate(path.with_name("0.partial"), 200), "truncated"),
    ],
)
def test_a_draft_that_cannot_be_trusted_is_refused(tmp_path, damage, message):
    interrupt(X, out=tmp_path / "y.npy")
    damage(journal_of(tmp_path / "y.npy"))
    with pytest.raises(ValueError, match=message):
        run(pytest.fail, X, out=tmp_path / "y.npy")


def test_a_run_with_overwrite_in_place_of_resume_starts_afresh(tmp_path):
    interrupt(X, out=tmp_path / "y.npy")
    y = run(np.negative, X, out=tmp_path / "y.npy", resume=False, overwrite=True)
    assert_same(y[:], -X)
    assert list(tmp_path.iterdir()) == [tmp_path / "y.npy"]


@pytest.mark.parametrize("out", [None, X.copy()])
def test_resume_needs_a_path(out):
    with pytest.raises(ValueError, match="out must be a path"):
        run(pytest.fail, X, out=out)


def test_a_journal_of_version_1_is_resumed(tmp_path):
    """The fixture was left by release 0.1.0, at chunk 2 of this call. It must never be remade."""
    shutil.copytree(FIXTURE, tmp_path / "y.npy.gapless-partial")
    x = np.arange(32, dtype="<i4").reshape(16, 2)
    y = run(second := Doubler(), x, gl.whole(3), halo=1, out=tmp_path / "y.npy")
    assert second.seen == [0, 1, 2, 3]
    assert_same(y[:], x * 2)


KILLABLE = """
    import sys, time
    import gapless as gl

    def step(x):
        print(gl.current().index, time.monotonic(), flush=True)
        time.sleep(0.01)  # stands for the work
        return x[2:] - x[:-2]

    options = dict(chunk=4, halo=1, boundary="edge", crop=False, depth=4, device="sim")
    gl.map(step, sys.argv[1], out=sys.argv[2], resume=True, **options)
"""


@pytest.mark.slow
@pytest.mark.timeout(300)
@pytest.mark.parametrize("suffix", [".npy", ".h5", ".zarr"])
def test_a_run_killed_at_20_random_points_gives_the_same_bytes(tmp_path, suffix):
    source, out = save(tmp_path / "x.npy", random_array((6000, 500))), tmp_path / f"y{suffix}"
    command = [sys.executable, "-c", textwrap.dedent(KILLABLE), source]
    alone = subprocess.Popen([*command, tmp_path / f"alone{suffix}"], stdout=subprocess.DEVNULL)
    chance, before = random.Random(suffix), []
    for point in [*sorted(chance.sample(range(1, 1450), 20)), None]:
        assert not out.exists()
        with subprocess.Popen([*command, out], stdout=subprocess.PIPE, text=True) as child:
            started = []
            for line in child.stdout:
                started.append(tuple(map(float, line.split())))
                if point is not None and started[-1][0] >= point:
                    child.kill()
        assert child.returncode == (0 if point is None else -signal.SIGKILL)
        if len(started) > 2 and started[1][0] > 1:
            del started[:2]  # the first and the last finished chunk, which were only compared
        repeated = [time for index, time in before if index >= started[0][0]]
        assert sum(time < repeated[-1] - 1 for time in repeated) <= 4
        before = started
    assert alone.wait() == 0
    assert contents(out) == contents(tmp_path / f"alone{suffix}")


@pytest.mark.parametrize("as_released", [False, True])
def test_the_credentials_of_a_url_passed_whole_stay_out_of_the_journal(tmp_path, as_released):
    x, url, failing = np.arange(40.0), "memory://me:hunter2@store/a?token=hunter2", [True]

    def fn(part, _):
        if failing and gl.current().index == 3:
            raise KeyError
        return part * 2

    def run(url):
        options = {"chunk": 10, "resume": True, "device": "cpu"}
        return gl.map(fn, x, gl.whole({"log": url}), out=tmp_path / "y.npy", **options)

    with pytest.raises(KeyError):
        run(url)
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert not any(b"hunter2" in path.read_bytes() for path in files)
    if as_released:
        (journal,) = (path for path in files if b'"whole"' in path.read_bytes())
        record = json.loads(journal.read_bytes())
        record["call"]["whole"][0] = repr(url)
        journal.write_text(json.dumps(record))
    failing.clear()
    with pytest.raises(ValueError, match="an input has changed"):
        run(url + "3")
    assert np.array_equal(run(url)[...], x * 2)


@pytest.mark.parametrize("role", ["cut", "whole", "one of several"])
def test_an_input_that_an_earlier_step_wrote_again_is_named_with_a_way_on(tmp_path, role):
    first, again = save(tmp_path / "a_0.npy", X), save(tmp_path / "a_1.npy", X)
    given = {"cut": [first, again], "whole": [first, gl.whole(again)]}
    arrays, out = given.get(role, [tmp_path / "a_*.npy"]), tmp_path / "y.npy"
    interrupt(*arrays, out=out, chunk=1, at=1)
    run(lambda x: x, X, out=again)
    with pytest.raises(ValueError, match=r"size or time of \S*a_1.npy.*overwrite=True") as caught:
        run(pytest.fail, *arrays, out=out, chunk=1)
    assert "as it was" not in str(caught.value)
    afresh = run(Doubler(), *arrays, out=out, chunk=1, overwrite=True)[:]
    assert_same(afresh, np.stack([X, X]) * 2 if role == "one of several" else X * 2)


def test_an_attribute_that_differs_is_named_with_the_value_that_goes_on(tmp_path):
    def out(history):
        return gl.output(tmp_path / "y.h5", attrs={"a_title": "long " * 30, "history": history})

    interrupt(X, out=out("at noon"))
    with pytest.raises(ValueError, match=r"attrs\['history'\] was 'at noon' and is now 'at one'"):
        run(pytest.fail, X, out=out("at one"))
    assert run(Doubler(), X, out=out("at noon")).attrs["history"] == "at noon"
