"""`gapless map`."""

import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from support import assert_same, random_array

from gapless._cli.main import main
from gapless._cluster import local
from gapless._devices.choice import choose

X = random_array((12, 10), "f4")

FUNCTIONS = """
import os
import gapless as gl

SIZE = 3

def double(x):
    if str(gl.current().index) == os.environ.get("FAIL_AT"):
        raise KeyError("no such gain")
    print(gl.current().index)
    return x + x

def negate(x):
    return -x

def twice(x):
    return x * 2

def both(x, y, w):
    return x + y, x * w

def enlarge(x):
    return x.repeat(2, axis=0)[:, ::2]

def difference(x):
    return x[1:] - x[:-1]

def complain(x):
    raise ValueError("axis=1 is mine")
"""


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs the command in a folder with x.npy and steps.py. Returns its status and its output."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GAPLESS_DEVICE", "cpu")
    monkeypatch.setattr(sys, "path", list(sys.path))
    np.save("x.npy", X)
    (tmp_path / "steps.py").write_text(FUNCTIONS)

    def run(line):
        try:
            status = main(["map", *line.split()])
        except SystemExit as exit:
            status = exit.code
        return status, *capsys.readouterr()

    return run


@pytest.mark.parametrize("function", ["steps:negate", "./steps.py:negate", "numpy:negative"])
def test_a_function_is_found_in_a_module_or_a_file(command, function):
    line = [sys.executable, "-P", "-m", "gapless", "map", function, "x.npy", "-o", "y.npy"]
    done = subprocess.run(line, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
    assert_same(np.load("y.npy"), -X)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("enlarge --axis -2,-1 --chunk 5,4 --halo 1,0:2 --scale 2,1/2", X.repeat(2, 0)[:, ::2]),
        ("difference --chunk 5 --halo 1:0 --boundary wrap --no-crop --tail pad",
         X - np.roll(X, 1, 0)),
        ("negate --before numpy:negative --after steps.py:double --workers 2,1 --depth 3", X * 2),
        ("negate --chunk auto --multiple-of 4 --memory 1MB --using numpy --device sim", -X),
    ],
)  # fmt: skip
def test_the_options_are_those_of_map(command, options, expected):
    assert command(f"steps.py:{options} x.npy -o y.npy")[0] == 0
    assert_same(np.load("y.npy"), expected)


def test_several_inputs_and_outputs_of_mixed_formats(command, tmp_path):
    (tmp_path / "x.vol").write_bytes(b"head" + X.tobytes())
    np.save("w.npy", X[0])
    raw = "--dtype f4 --shape -1,10 --offset 4"
    assert command(f"steps.py:both x.npy x.vol --whole w.npy {raw} -o a.npy -o b.raw")[0] == 0
    assert_same(np.load("a.npy"), X + X)
    assert (tmp_path / "b.raw").read_bytes() == (X * X[0]).tobytes()


def test_nothing_is_overwritten_without_force(command, tmp_path):
    np.save("y.npy", [1])
    (tmp_path / "t.json").write_text("mine")
    for outputs in ("-o y.npy", "-o z.npy --trace t.json"):
        status, _, said = command(f"steps.py:negate x.npy {outputs}")
        assert status == 1
        assert "exists. Pass --force" in said
    assert (np.load("y.npy").tolist(), (tmp_path / "t.json").read_text()) == ([1], "mine")
    assert command("steps.py:negate x.npy -o y.npy --force")[0] == 0
    assert_same(np.load("y.npy"), -X)


def test_a_new_dataset_of_an_existing_file_needs_no_force(command):
    pytest.importorskip("h5py")
    outputs = ("y.h5::a", "y.h5::b", "y.h5::a", "y.h5")
    assert [command(f"steps.py:negate x.npy -o {out}")[0] for out in outputs] == [0, 0, 1, 1]


def test_an_interrupted_run_goes_on_with_the_same_function_alone(command, monkeypatch):
    monkeypatch.setenv("FAIL_AT", "2")
    status, _, said = command("steps.py:double x.npy -o y.npy --chunk 3 --resume")
    assert status == 1
    assert "KeyError: 'no such gain' (at " in said
    assert "steps.py, line 9" in said
    monkeypatch.delenv("FAIL_AT")
    assert "Pass --resume" in command("steps.py:double x.npy -o y.npy --chunk 3")[2]
    said = command("steps.py:negate x.npy -o y.npy --chunk 3 --resume")[2]
    assert "is not the one that was saved" in said
    assert "pass --force to start afresh. If the difference is harmless, pass --resume-unch" in said
    assert command("steps.py:double x.npy -o y.npy --chunk 3 --resume") == (0, "0\n1\n2\n3\n", "")
    assert_same(np.load("y.npy"), X * 2)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("twice --resume", X * 2),
        ("negate --resume-unchecked", np.concatenate([X[:6] * 2, -X[6:]])),
        ("negate --force", -X),
        ("negate --force --resume", -X),
    ],
)
def test_the_ways_on_from_an_interrupted_run(command, monkeypatch, line, expected):
    monkeypatch.setenv("FAIL_AT", "2")
    assert command("steps.py:double x.npy -o y.npy --chunk 3 --resume")[0] == 1
    assert command(f"steps.py:{line} x.npy -o y.npy --chunk 3")[0] == 0
    assert_same(np.load("y.npy"), expected)


@pytest.mark.parametrize("first", ["a.npy", "a.h5::y"])
def test_a_run_that_stopped_between_two_outputs_goes_on_without_force(command, first):
    def fail_second(path, target, replace=Path.replace):
        if target.name == "b.npy":
            raise OSError("the disk is gone")
        return replace(path, target)

    pytest.importorskip("h5py")
    assert command("steps.py:negate x.npy -o a.h5::earlier")[0] == 0
    line = f"steps.py:both x.npy x.npy x.npy -o {first} -o b.npy --resume"
    with mock.patch.object(Path, "replace", fail_second):
        assert "call again with --resume" in command(line)[2]
    assert command(line)[0] == 0
    assert_same(np.load("b.npy"), X * X)


def test_packed_values_are_unpacked_or_left_as_asked_and_never_mixed(command, monkeypatch):
    stored = np.arange(12, dtype="i2")
    with pytest.importorskip("h5py").File("p.h5", "w") as file:
        file.create_dataset("t", data=stored).attrs["scale_factor"] = 0.5
    assert command("steps.py:negate p.h5 -o z.npy --unpack")[0] == 0
    assert_same(np.load("z.npy"), stored * -0.5)
    line = "steps.py:double p.h5 -o y.npy --chunk 3 --resume"
    monkeypatch.setenv("FAIL_AT", "2")
    assert "no such gain" in command(f"{line} --no-unpack")[2]
    monkeypatch.delenv("FAIL_AT")
    said = command(f"{line} --unpack")[2]
    assert "which are now unpacked" in said
    assert "open it with --no-unpack" in said
    assert command(f"{line} --no-unpack")[0] == 0
    assert_same(np.load("y.npy"), stored * 2)


def test_progress_draws_a_bar(command):
    assert "100%" in command("steps.py:negate x.npy -o y.npy --progress")[2]


def test_trace_saves_a_timeline_and_prints_the_report(command, tmp_path):
    status, _, said = command("steps.py:negate x.npy -o y.npy --chunk 3 --trace t.json")
    assert status == 0
    assert "compute" in said
    assert json.loads((tmp_path / "t.json").read_text())["traceEvents"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("negate x.npy", "names no function"),
        ("absent:f x.npy", "No module named 'absent'"),
        ("absent.py:f x.npy", "No such file"),
        ("broken.py:f x.npy", "SyntaxError"),
        ("steps.py:triple x.npy", "It has: double, negate"),
        ("steps.py:SIZE x.npy", "of type int"),
        ("steps.py:both x.npy", "missing 2 required"),
        ("steps.py:negate absent.npy", "No such file"),
        ("steps.py:negate steps.py", "pass --dtype"),
        ("steps.py:negate x.npy --dtype f4", "none is raw"),
        ("steps.py:negate steps.py --dtype u1 --shape 4", "offset"),
        ("steps.py:negate x.npy --axis 2", "--axis 2 is not an axis"),
        ("steps.py:negate x.npy --axis 2", "or that array as --whole."),
        ("steps.py:negate x.npy --halo 1 --tail pad", "Pass --boundary constant for zeros"),
        ("steps.py:negate x.npy --axis 0,1 --chunk 1,2,3", "--chunk 1,2,3 has 3 entries"),
        ("steps.py:negate x.npy --out-axis 7", "the axis to join along as --out-axis."),
        ("steps.py:difference x.npy --halo 1 --chunk 4", "Pass --no-crop if"),
        ("steps.py:difference x.npy --halo 1 --chunk 4", "or --scale if it resamples"),
        ("steps.py:complain x.npy", "ValueError: axis=1 is mine"),
        ("steps.py:negate x.npy --chunk many", "'many' is not a length"),
        ("steps.py:negate x.npy --scale 1/0", "'1/0' is not a ratio"),
        ("steps.py:negate x.npy --memory lots", "is not a size"),
        ("steps.py:negate x.npy --device tpu", "--device tpu is not a device"),
        ("steps.py:negate x.npy --trace t.txt", "End it in .html"),
        ("steps.py:negate x.npy --trace absent/t.html", "cannot be written"),
        ("steps.py:negate x.npy -o z.png", "no known format"),
    ],
)
def test_bad_input_gets_one_message_and_writes_nothing(command, tmp_path, line, message):
    (tmp_path / "broken.py").write_text("def f(:")
    status, _, said = command(f"{line} -o y.npy")
    assert status != 0
    assert message in said
    assert said.count("gapless map:") == 1
    assert not list(tmp_path.glob("y.npy*"))


def test_a_scheduler_runs_a_function_that_its_workers_cannot_import(command, tmp_path):
    pytest.importorskip("distributed")
    (tmp_path / "gain.py").write_text("def apply(x):\n    return x * 3\n")
    (tmp_path / "amplify.py").write_text("import gain\ndef run(x):\n    return gain.apply(x)\n")
    with mock.patch.dict(os.environ), local.start([{}]) as client:
        address = client.scheduler.address
        status, _, said = command(f"amplify.py:run x.npy -o y.npy --chunk 5 --scheduler {address}")
        assert (status, said) == (0, "")
        assert_same(np.load("y.npy"), X * 3)
        status, _, said = command(f"steps.py:both x.npy -o z.npy --scheduler {address}")
        assert status == 1
        assert "on the worker tcp://127.0.0.1" in said


def test_gpus_all_starts_a_worker_for_each_card(card, tmp_path):
    pytest.importorskip("distributed")
    np.save(tmp_path / "x.npy", np.zeros(40, int))
    (tmp_path / "where.py").write_text(
        "import os, gapless as gl\n"
        "def card(x):\n"
        "    return x + int(gl.current().device.split(':')[1]), x + os.getpid()\n"
    )
    line = f"map where:card x.npy -o card.npy -o pid.npy --chunk 1 --gpus all --device {card}"
    done = subprocess.run(
        [sys.executable, "-m", "gapless", *line.split()], cwd=tmp_path, capture_output=True
    )
    assert (done.returncode, done.stderr) == (0, b"")
    cards, pids = (set(np.load(tmp_path / name)) for name in ("card.npy", "pid.npy"))
    assert len(pids) == choose(card).driver.count()
    # A worker sees only its own CUDA card, as the first.
    assert cards == ({0, 1} if card == "sim" else {0})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("-o y.npy --gpus all --scheduler tcp://127.0.0.1:1", "not allowed with"),
        ("-o y.npy --gpus some", "'some' is not all"),
        ("-o y.npy --gpus 0,5 --device sim", "The GPUs [0, 5] are not"),
        ("-o y.npy --gpus all --device cpu", "--gpus chooses the cards"),
        ("-o y.npy --gpus all --trace t.html", "--trace records this process"),
        ("-o y.raw --gpus all", "cannot write together"),
        ("-o y.npy --scheduler pigeon://127.0.0.1", "No Dask scheduler answers at 'pigeon://"),
    ],
)
def test_a_cluster_that_cannot_be_had_is_explained(command, options, message):
    pytest.importorskip("distributed")
    status, _, said = command(f"numpy:negative x.npy {options}")
    assert status != 0
    assert message in said


def test_saved_work_beside_an_older_output_needs_both_flags(command, monkeypatch):
    np.save("y.npy", [1])
    line = "steps.py:double x.npy -o y.npy --chunk 2 --resume"
    monkeypatch.setenv("FAIL_AT", "4")
    assert command(f"{line} --force")[0] == 1
    monkeypatch.delenv("FAIL_AT")
    assert "Pass --resume --force to go on" in command(line)[2]
    assert command(f"{line} --force")[0] == 0
    assert_same(np.load("y.npy"), X + X)


@pytest.mark.parametrize("cut", ["x.npy", "x.raw --dtype f4 --shape -1,10"])
def test_a_raw_whole_input_is_refused_with_a_command_that_converts_it(command, cut):
    X.tofile("x.raw")
    X[0].tofile("dark.raw")
    status, _, error = command(f"numpy:subtract {cut} --whole dark.raw -o y.npy")
    assert status == 1
    advised = error.partition("first: gapless map ")[2]
    assert command(advised.replace("DTYPE", "f4").replace("SHAPE", "10"))[0] == 0
    assert command(f"numpy:subtract {cut} --whole dark.npy -o y.npy")[0] == 0
    assert_same(np.load("y.npy"), X - X[0])
