"""The schedules, the fault sweep and the interrupts, for groups of tiles."""

import random

import numpy as np
import pytest
from proof import scenes
from proof import test_batches as streams
from proof.backends import backend_for, scrambled
from proof.fault_injection import Fault
from support import assert_same, host, random_array
from tile_loops import least_in

import gapless as gl
from gapless._arrays.tiles.finish_check import FinishCheck
from gapless._native import Sim

X = random_array((12, 8), "f8").round()
TILES = {"axis": (0, 1), "chunk": 4, "halo": 1, "boundary": "edge", "batch": 3, "memory": 4000}
BLENDED = {**TILES, "blend": "mean", "memory": 12_000}


def scene(backend, rng):
    x, rows = scenes._table(backend, rng)
    options, fn = scenes._line(rng, backend), scenes._fn(backend, rng)
    options |= {
        "axis": (0, 1), "chunk": (max(1, rows // 2), 12), "halo": rng.choice([0, 1]),
        "boundary": "wrap", "batch": rng.choice([1, 3]),
        "memory": rng.choice([None, 4 * x.nbytes + 999]),
    }  # fmt: skip
    if rng.random() < 0.6:
        options |= {"blend": "gaussian", "finish": lambda y: _as(y.round(), "int32")}
    mapped = (lambda x: _as(fn(x), "float64")) if "blend" in options else fn
    with backend.some_stream(rng):
        try:
            y = gl.map(mapped, x, **options)
        except ValueError as refusal:
            y = gl.map(mapped, x, **options | {"memory": least_in(refusal)})
    assert_same(host(y), scrambled(x.astype("i4")))


def _as(array, dtype):
    xp = gl.current().xp
    return xp.asarray(array, dtype=getattr(xp, dtype))


def cropped(device, touch):
    assert_same(gl.map(touch, X, device=device, **TILES), X)


def blended(device, touch):
    assert_same(gl.map(touch, X, finish=touch, device=device, **BLENDED), X)


def skipping(device, touch):
    def before(x):
        return gl.SKIP if gl.current().start[0] == 0 else touch(x)

    y = gl.map(touch, X, before=before, after=touch, device=device, **BLENDED)
    assert_same(y, X * (np.arange(12) >= 3)[:, None])


SLOW = pytest.mark.slow
EACH = pytest.mark.parametrize(
    "workload", [cropped, pytest.param(blended, marks=SLOW), pytest.param(skipping, marks=SLOW)]
)


@pytest.mark.parametrize("first", [0, *(pytest.param(n, marks=SLOW) for n in range(1, 6))])
def test_any_schedule_gives_the_plain_loops_bytes_and_no_race(first, monkeypatch, no_leaks):
    for seed in range(first * 20, first * 20 + 20):
        monkeypatch.setenv("GAPLESS_SIM_SEED", str(seed))
        scene(backend_for(f"sim:{seed % 2}", "numpy"), random.Random(seed))
        assert Sim.take_races() == "", seed


@pytest.mark.gpu
@pytest.mark.parametrize("using", ["cupy", "torch"])
def test_the_scene_plays_on_the_gpu(using):
    pytest.importorskip(using)
    backend = backend_for("cuda", using)
    for seed in range(16):
        scene(backend, random.Random(seed))


@EACH
def test_any_driver_call_may_fail(workload):
    streams.test_any_driver_call_may_fail(workload)


@EACH
def test_any_callback_or_allocation_may_fail(monkeypatch, workload):
    streams.test_any_read_or_callback_may_fail(workload)
    # That check's own allocations are the next test's.
    monkeypatch.setattr(FinishCheck, "observe", lambda _, call, *__: call())
    streams.test_any_allocation_of_a_host_buffer_may_fail(monkeypatch, workload)


@SLOW
def test_a_run_goes_on_where_the_check_of_finish_finds_no_room(monkeypatch):
    fault = Fault(MemoryError)
    monkeypatch.setattr(FinishCheck, "_download", fault.guard(FinishCheck._download))
    failed = streams.sweep(blended, fault)
    assert failed
    assert not any(failed)


@pytest.mark.timeout(600)
@EACH
@pytest.mark.parametrize("stride", [199, pytest.param(7, marks=SLOW)])
def test_ctrl_c_is_never_lost_and_leaves_nothing(workload, stride):
    streams.test_ctrl_c_at_every_call_is_never_lost_and_leaves_nothing(workload, stride)
