"""Ctrl-C at any moment, and the interpreter's exit in any state: no hang, no abort, no noise."""

import gc
import os
import random
import signal
import subprocess
import sys
import textwrap
import time

import pytest
from proof.fault_injection import interrupt_each, profiled, raise_at_each
from proof.workloads import WORKLOADS, holdings, persistent, untouched
from support import PATIENCE, ROOT, run_quietly

# It goes through the verbs until it is interrupted, and then shows that they all still work.
VICTIM = """
    import gc, pathlib, signal, sys
    from proof.workloads import WORKLOADS, ON_A_LINE, untouched
    from gapless._native import Sim
    from gapless._persistent import host
    host.installed = lambda package: False  # the step calls `touch`, which Numba cannot compile
    signal.signal(signal.SIGINT, signal.default_int_handler)
    device, folder = sys.argv[1], pathlib.Path(sys.argv[2])
    workloads = ON_A_LINE if device == "cuda" else WORKLOADS
    for turn in range(int(sys.argv[3])):
        workload = workloads[turn % len(workloads)]
        workload(device, folder, untouched)
        # The collector may run others' finalizers at any time, and any of those swallows a signal.
        gc.collect(0)
        gc.disable()
        try:
            print("ready", flush=True)
            while True:
                workload(device, folder, untouched)
        except KeyboardInterrupt:
            print("interrupted", flush=True)
        gc.enable()
        workload(device, folder, untouched)
    print(Sim.take_races() or "done")
"""


@pytest.mark.parametrize(
    ("device", "moments"),
    [
        ("sim", 20),
        pytest.param("cuda", 18, marks=pytest.mark.gpu),
        pytest.param("sim", 140, marks=pytest.mark.slow),
        pytest.param("cpu", 60, marks=pytest.mark.slow),
    ],
)
def test_a_real_sigint_at_random_moments_comes_out_and_the_next_call_works(
    device, moments, tmp_path
):
    path = os.pathsep.join([os.environ.get("PYTHONPATH", "."), str(ROOT / "tests")])
    command = [sys.executable, "-c", textwrap.dedent(VICTIM), device, tmp_path, str(moments)]
    with subprocess.Popen(
        command, env={**os.environ, "PYTHONPATH": path}, text=True,
        stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
    ) as victim:  # fmt: skip
        try:
            for _ in range(moments):
                _expect(victim, "ready")
                time.sleep(random.uniform(0, 0.02))
                victim.send_signal(signal.SIGINT)
                _expect(victim, "interrupted")
            _expect(victim, "done")
            assert (victim.stdout.read(), victim.wait(PATIENCE)) == ("", 0)
        finally:
            victim.kill()


def _expect(victim, word):
    if (line := victim.stdout.readline()) != word + "\n":
        time.sleep(0.5)  # for the rest of the traceback
        victim.kill()
        pytest.fail(f"expected {word}, and got:\n{line}{victim.stdout.read()}")


@pytest.mark.timeout(600)
@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("workload", WORKLOADS)
@pytest.mark.parametrize("stride", [23, pytest.param(1, marks=pytest.mark.slow)])
def test_ctrl_c_at_every_call_is_never_lost_and_leaves_nothing(workload, stride, tmp_path):
    def held():
        holdings()
        gc.collect()
        # Python cannot open a descriptor and guard it in one step.
        return holdings() | {"descriptors": None}

    assert raise_at_each(lambda: workload("sim", tmp_path, untouched), stride, held) > 20


@pytest.mark.parametrize("stride", [7, pytest.param(1, marks=pytest.mark.slow)])
def test_a_signal_at_every_call_of_a_persistent_loses_and_repeats_no_request(stride, tmp_path):
    assert interrupt_each(lambda: persistent("cpu", tmp_path, untouched), stride) > 200


@pytest.mark.parametrize("workload", WORKLOADS)
def test_no_finalizer_runs_python_code_that_could_swallow_ctrl_c(workload, tmp_path):
    entered = set()

    def note(frame, event, argument):
        code = frame.f_code
        if event == "call" and (code.co_name == "__del__" or "weakref" in code.co_filename):
            entered.add(code.co_name)

    workload("sim", tmp_path, untouched)
    gc.collect()
    with profiled(note):
        workload("sim", tmp_path, untouched)
    assert not entered & {"__del__", "__call__", "_remove", "remove"}


STATES = {
    "a stream that never started": "results = gl.stream(same, endless())",
    "full queues": "results = gl.stream(same, endless(), before=same, after=same); next(results)",
    "a stream in a cycle": "r = gl.stream(same, endless()); r.me = r; next(r); del r",
    "a stream of a stream": "r = gl.stream(same, gl.stream(same, endless())); next(r)",
    "batches on the device": "r = iter(gl.prefetch(endless())); kept = next(r)",
    "dropping": "r = gl.stream(same, endless(), on_full='drop_oldest'); next(r)",
    "a reader on stdin": """
        os.dup2(os.pipe()[0], 0)
        r = gl.stream(same, itertools.chain([x], iter(lambda: os.read(0, 1), None))); next(r)
    """,
    "frames from stdin": """
        near, far = os.pipe(); os.dup2(near, 0); os.write(far, bytes(12))
        r = gl.stream(same, gl.frames(sys.stdin.buffer, 1, "f8")); next(r)
    """,
    "half a frame": """
        near, far = socket.socketpair(); far.send(bytes(12))
        r = gl.stream(same, gl.frames(near, 1, "f8")); next(r)
    """,
    "before stuck": "r = gl.stream(same, endless(), before=stick); next(r); stuck.wait()",
    "after stuck": "r = gl.stream(same, [x] * 9, after=stick); next(r)",
    "fn stuck on a daemon": "daemon(gl.stream(stick, endless()).run); stuck.wait()",
    "a stream on a daemon": "daemon(gl.stream(note, endless(), after=same).run); stuck.wait()",
    "map on a daemon": "daemon(lambda: gl.map(note, vast, chunk=1, out=drain)); stuck.wait()",
    "reduce on a daemon": "daemon(lambda: gl.reduce(note, vast, chunk=1)); stuck.wait()",
    "sys.exit in fn": "gl.map(lambda c: sys.exit() if gl.current().index else c, x, chunk=9)",
    "sys.exit in a loop": "for y in gl.stream(same, endless(), after=same): sys.exit()",
    "an open trace": "gl.trace().__enter__(); r = gl.stream(same, endless()); next(r)",
    "a call from atexit": "atexit.register(lambda: gl.map(same, vast[:3], chunk=1))",
    "results and pinned memory": "kept = list(gl.stream(same, [x] * 3)), gl.pinned_empty(9)",
}
PRELUDE = """
import atexit, itertools, os, socket, sys, threading, numpy as np, gapless as gl
x, same, stuck = np.ones(100_000), lambda x: x, threading.Event()
vast, endless = np.broadcast_to(x, (10**7, len(x))), lambda: (x for _ in itertools.count())
daemon = lambda work: threading.Thread(target=work, daemon=True).start()
class Drain:
    shape, dtype, __getitem__, __setitem__ = vast.shape, x.dtype, None, lambda *_: None
drain = Drain()
def note(x):
    if gl.current().index > 2:
        stuck.set()
    return x
def stick(x):
    if gl.current().index:
        stuck.set()
        threading.Event().wait()
    return x
print("leaving")
"""


@pytest.mark.parametrize("state", STATES)
@pytest.mark.parametrize(
    "device",
    [
        "sim",
        pytest.param("cpu", marks=pytest.mark.slow),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ],
)
def test_the_interpreter_exits_quietly_in_any_state(device, state):
    program = PRELUDE + textwrap.dedent(STATES[state])
    assert run_quietly(program, timeout=PATIENCE, GAPLESS_DEVICE=device) == "leaving"


def test_a_call_that_the_exit_cuts_short_publishes_nothing(tmp_path):
    program = """
        import atexit, sys, threading
        atexit.register(lambda: (leaving.set(), worker.join()))  # runs after gapless's own
        import numpy as np, gapless as gl
        started, leaving = threading.Event(), threading.Event()

        def fn(x):
            if gl.current().index == 3:
                started.set()
                leaving.wait()
            return x

        call = lambda: print(gl.map(fn, np.ones(99), chunk=1, out=sys.argv[1], device="cpu"))
        worker = threading.Thread(target=call, daemon=True)
        worker.start()
        started.wait()
    """
    assert run_quietly(program, tmp_path / "y.npy") == ""
    assert list(tmp_path.iterdir()) == []
