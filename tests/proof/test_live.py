"""The schedules, the fault sweep and the interrupts, for live sources, recordings and asyncio."""

import asyncio
import contextlib
import errno
import functools
import gc
import itertools
import os
import queue
import random
import sys
import textwrap
import threading

import numpy as np
import pytest
from formats.test_appenders import SUFFIXES, read
from proof import live_workloads, scenes, test_interrupts
from proof.backends import backend_for, scrambled
from proof.fault_injection import (
    DriverFault,
    Fault,
    Interrupter,
    fail_each,
    profiled,
    raise_at_each,
)
from proof.live_workloads import LIVE
from proof.workloads import holdings, untouched
from senders import sending, series
from support import PATIENCE, assert_same, host, run_quietly

import gapless as gl
from gapless._devices.device import Device
from gapless._devices.gpu import Gpu
from gapless._engine.stage import WorkerThread
from gapless._native import Sim

REPLAY = os.environ.get("GAPLESS_SIM_SEED")

# Schedules


@contextlib.contextmanager
def fed(given, rng):
    feed, buffer = gl.Feed(rng.choice([1, 64])), np.empty_like(given[0])

    def camera():
        with feed, contextlib.suppress(gl.Error):
            for buffer[...] in given:
                feed.put(buffer)

    (thread := threading.Thread(target=camera)).start()
    with feed:
        yield feed
    thread.join()


@contextlib.contextmanager
def queued(given, rng):
    items = queue.Queue()
    list(map(items.put, [*given.copy(), None]))
    yield iter(items.get, None)


@contextlib.contextmanager
def pushed(given, rng):
    with sending(given) as address:
        yield gl.frames(address, given.shape[1], "i4")


@contextlib.contextmanager
def detected(given, rng):
    messages = series(given.view("u4"), algorithm=rng.choice(["bslz4", "lz4", None]))
    with sending(messages, "dectris") as address:
        yield gl.frames(address)


def play(backend, seed, folder):
    rng = random.Random(seed)
    source = (fed, queued, pushed, detected)[seed % 4]
    given = scenes._numbers(rng, (rng.randint(1, 7), rng.choice(backend.lengths)))
    fn, options = scenes._fn(backend, rng), scenes._line(rng, backend)
    if source is detected:
        options.pop("before", None)
        fn = functools.partial(lambda fn, item: fn(item[1].view("i4")), fn)
    # No end comes by plain messages, so their last batch would wait.
    if rng.random() < 0.4 and source is not pushed:
        options["batch"] = rng.randint(1, 4)
    paths = {name: folder / (name + rng.choice(SUFFIXES)) for name in ("out", "record")}
    paths = {name: path for name, path in paths.items() if rng.random() < 0.4}
    count, awaited = rng.randint(1, len(given)), rng.random() < 0.4 and options["depth"] != 1

    async def take_awaiting(results):
        async with results:
            return [host(await anext(results)) for _ in range(count)]

    def take(results):
        with results:
            return list(map(host, itertools.islice(results, count)))

    with source(given, rng) as items, backend.some_stream(rng):
        results = gl.stream(fn, items, **paths, overwrite=True, **options)
        got = asyncio.run(take_awaiting(results)) if awaited else take(results)
    assert_same(np.array(got), scrambled(given)[:count])
    if "out" in paths:
        assert_same(read(paths["out"], given), np.array(got))
    if "record" in paths:
        kept = read(paths["record"], given).view("i4")
        assert_same(kept, given[: max(count, len(kept))])


@pytest.mark.parametrize(
    "first", [int(REPLAY)] if REPLAY else [0, pytest.param(80, marks=pytest.mark.slow)]
)
def test_any_schedule_gives_the_plain_loops_bytes_and_no_race(first, monkeypatch, tmp_path):
    for seed in range(first, first + (1 if REPLAY else 80 + 6 * first)):
        monkeypatch.setenv("GAPLESS_SIM_SEED", str(seed))
        try:
            with gl.trace() if seed % 7 == 0 else contextlib.nullcontext():
                play(backend_for(f"sim:{seed % 2}", "numpy"), seed, tmp_path)
            assert Sim.take_races() == ""
        except BaseException as error:
            error.add_note(f"replay with GAPLESS_SIM_SEED={seed} pytest {__file__}")
            raise


@pytest.mark.parametrize(
    ("device", "using"), [("cpu", "numpy"), pytest.param("cuda", "cupy", marks=pytest.mark.gpu)]
)
def test_the_scenes_play_elsewhere(device, using, tmp_path):
    pytest.importorskip(using)
    for seed in range(24):
        play(backend_for(device, using), seed, tmp_path)


# Faults


@pytest.fixture
def sweep(tmp_path):
    def held():
        assert {path.name for path in tmp_path.iterdir()} <= {"x.h5", "y.npy"}
        return holdings()

    def run(workload, fault, device="sim", touch=untouched):
        return fail_each(functools.partial(workload, device, tmp_path), fault, touch, held)

    return run


@pytest.mark.slow
@pytest.mark.parametrize("workload", LIVE)
def test_any_driver_call_may_fail(sweep, workload):
    outcomes = sweep(workload, DriverFault(999, gl.DeviceError))
    assert sum(outcomes) > len(outcomes) / 2


@pytest.mark.parametrize("workload", LIVE)
def test_any_allocation_of_a_host_buffer_may_fail(sweep, monkeypatch, workload):
    fault = Fault(MemoryError)
    for kind in (Device, Gpu):
        monkeypatch.setattr(kind, "take", fault.guard(kind.take))
    assert any(sweep(workload, fault))


@pytest.mark.parametrize("workload", LIVE)
def test_any_read_or_callback_may_fail(sweep, workload):
    fault = Fault(KeyError)
    assert set(sweep(workload, fault, "sim", fault.guard(untouched))) == {True}


@pytest.mark.parametrize("workload", LIVE[:-2] + LIVE[-1:])
def test_any_thread_may_fail_to_start(sweep, monkeypatch, workload):
    fault = Fault(lambda: RuntimeError("can't start new thread"))
    monkeypatch.setattr(WorkerThread, "start", fault.guard(WorkerThread.start))
    assert any(sweep(workload, fault))


def test_any_call_on_the_file_system_may_fail(sweep, monkeypatch):
    fault = Fault(lambda: OSError(errno.EIO, "Input/output error"))
    for name in ("mkdir", "fsync", "pwrite", "replace", "chmod"):
        monkeypatch.setattr(os, name, fault.guard(getattr(os, name)))
    assert sum(sweep(live_workloads.recordings, fault, "cpu")) > 10


# Interrupts


@pytest.mark.timeout(900)
@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore:coroutine .* was never awaited")
@pytest.mark.parametrize("workload", LIVE)
@pytest.mark.parametrize("stride", [47, pytest.param(1, marks=pytest.mark.slow)])
def test_ctrl_c_at_every_call_is_never_lost_and_leaves_nothing(workload, stride, tmp_path):
    def held():
        gc.collect()
        holdings()
        gc.collect()
        # Python cannot open a descriptor and guard it in one step.
        return holdings() | {"descriptors": None}

    assert raise_at_each(lambda: workload("sim", tmp_path, untouched), stride, held) > 20


def test_a_stream_that_one_trial_left_open_does_not_swallow_the_next_ones_ctrl_c():
    def run():
        if sys.getprofile():
            [[] for _ in range(20 * gc.get_threshold()[0])]  # enough for two generations
        cycle = [gl.stream(untouched, [], device="cpu")]
        cycle.append(cycle)

    assert raise_at_each(run, 1, dict) > 20


@pytest.mark.parametrize(
    ("options", "recorded"),
    [({}, False), ({"batch": 2}, False), ({"batch": 2}, True), ({"batch": 2, "after": abs}, False)],
)
def test_after_ctrl_c_an_item_is_delivered_and_recorded_or_back_in_its_feed(
    options, recorded, tmp_path
):
    for nth in itertools.count(1):
        feed, got, path = gl.Feed(), [], tmp_path / f"{nth}.npy"
        with feed:
            list(map(feed.put, np.arange(4)[:, None]))
        out = path if recorded else None
        interrupter = Interrupter(nth)
        with gl.stream(untouched, feed, **options, out=out, depth=1, device="cpu") as results:
            got += [next(results), next(results)]
            with contextlib.suppress(KeyboardInterrupt), profiled(interrupter):
                got.append(next(results))
                got.append(next(results))
        assert [int(x[0]) for x in (*got, *feed)] == [0, 1, 2, 3], nth
        assert not recorded or len(np.load(path)) == len(got), nth
        if interrupter.left > 0:
            break


# The others have a sender or an event loop on this thread, with finalizers that are not ours.
ALONE = ["feed", "queued", "new_recordings", "reduce_items"]


@pytest.mark.parametrize("name", ALONE)
def test_no_finalizer_runs_python_code_that_could_swallow_ctrl_c(name, tmp_path):
    check = test_interrupts.test_no_finalizer_runs_python_code_that_could_swallow_ctrl_c
    check(getattr(live_workloads, name), tmp_path)


@pytest.mark.slow
def test_a_real_sigint_at_random_moments_comes_out(tmp_path, monkeypatch):
    chosen = f"workloads = [getattr(live_workloads, name) for name in {ALONE}]"
    victim = test_interrupts.VICTIM.replace(
        "    for turn in", f"    from proof import live_workloads\n    {chosen}\n    for turn in"
    )
    assert chosen in victim
    monkeypatch.setattr(test_interrupts, "VICTIM", victim)
    test_interrupts.test_a_real_sigint_at_random_moments_comes_out_and_the_next_call_works(
        "sim", 60, tmp_path
    )


def test_the_interpreter_exits_quietly_in_any_live_state_and_keeps_its_recordings(tmp_path):
    states = """
        import asyncio, queue, zmq
        os.chdir(sys.argv[1])
        feed, items = gl.Feed(1), queue.Queue()
        feed.put(x), items.put(x)
        waiting = [gl.stream(same, feed, before=same), gl.stream(same, items)]
        waiting.append(gl.stream(same, endless(), out="y.raw", record="x.h5"))
        sender = zmq.Context.instance().socket(zmq.PUSH)
        address = f"zmq://127.0.0.1:{sender.bind_to_random_port('tcp://127.0.0.1')}"
        daemon(lambda: sender.send(x))
        waiting.append(gl.stream(same, gl.frames(address, x.shape, x.dtype)))
        list(map(next, waiting))
        full = gl.Feed(1)
        daemon(lambda: [full.put(x) for _ in range(2)])
        awaited = gl.stream(same, endless(), after=same)
        async def first():
            return await anext(awaited)
        asyncio.run(first())
    """
    program = test_interrupts.PRELUDE + textwrap.dedent(states)
    assert run_quietly(program, tmp_path, timeout=PATIENCE, GAPLESS_DEVICE="sim") == "leaving"
    x = np.ones((1, 100_000))
    assert_same(read(tmp_path / "y.raw", x), x)
    assert_same(read(tmp_path / "x.h5", x)[:1], x)
