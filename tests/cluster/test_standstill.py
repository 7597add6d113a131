"""A call that cannot go on says why, and one that can is left to."""

import asyncio
import contextlib
import logging
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import PATIENCE, assert_same, wait_until

import gapless as gl

dask, distributed = pytest.importorskip("dask"), pytest.importorskip("distributed")
standstill = pytest.importorskip("gapless._cluster.standstill")

X = np.arange(64.0)
VERBS = pytest.mark.parametrize("verb", ["map", "reduce"])
Status = distributed.core.Status


@pytest.fixture
def local(tmp_path, monkeypatch):
    """One worker in this process, and little patience."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(standstill, "_PATIENCE", 0.3)
    np.save("x.npy", X)
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "memory_limit": 0}
    with (
        distributed.LocalCluster(
            n_workers=1,
            threads_per_worker=1,
            processes=False,
            protocol="tcp://",
            silence_logs=logging.CRITICAL,
            **options,
        ) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


def call(client, verb="map", fn=np.negative):
    options = {"chunk": 2, "cluster": client, "device": "cpu"}
    if verb == "map":
        assert_same(gl.map(fn, "x.npy", out="y.npy", **options)[...], -X)
    else:
        assert_same(gl.reduce(fn, "x.npy", combine=np.add, **options), -X.reshape(-1, 2).sum(0))


@contextlib.contextmanager
def beside(client):
    """A thread for a call, which closing the client ends if nothing else has."""
    with ThreadPoolExecutor(1) as pool, contextlib.closing(client):
        yield pool


def set_status(client, status):
    worker = client.cluster.workers[0]
    client.loop.add_callback(setattr, worker, "status", status)
    wait_until(lambda: client.cluster.scheduler.workers[worker.address].status == status, 0.01)


@pytest.fixture
def gate(monkeypatch):
    """`gate.fn` holds the first chunk until the gate is opened."""
    reached, opened = threading.Event(), threading.Event()
    # The worker shares this process, but gets a pickled copy of `fn`.
    monkeypatch.setattr(gl, "test_gate", (reached, opened), raising=False)

    def fn(x):
        gl.test_gate[0].set()
        assert gl.test_gate[1].wait(PATIENCE)
        return -x

    opened.fn, opened.reached = fn, reached
    return opened


@pytest.fixture
def answers(monkeypatch):
    """What the scheduler has given as the cause, each time that it was asked."""
    answers, hear = [], standstill.Watch._hear
    monkeypatch.setattr(
        standstill.Watch, "_hear", lambda self, cause: (answers.append(cause), hear(self, cause))
    )
    return answers


@VERBS
def test_workers_that_are_paused_from_the_start_are_named(local, verb):
    set_status(local, Status.paused)
    with pytest.raises(gl.Timeout, match=r"stood still for 0\.3 s.* is paused.*memory limit"):
        call(local, verb)
    assert os.listdir() == ["x.npy"]
    set_status(local, Status.running)
    call(local, verb)


@VERBS
@pytest.mark.parametrize("cause", ["is paused", "has no worker"])
def test_workers_that_pause_or_leave_during_the_call_end_it(local, gate, verb, cause):
    with beside(local) as pool:
        outcome = pool.submit(call, local, verb, gate.fn)
        assert gate.reached.wait(PATIENCE)
        if cause == "is paused":
            set_status(local, Status.paused)
        else:
            local.sync(local.cluster.workers[0].close, executor_wait=False)
        gate.set()
        with pytest.raises(gl.Timeout, match=cause):
            outcome.result(PATIENCE)


def remove_workers(client):
    client.cluster.scale(0)
    wait_until(lambda: not client.cluster.scheduler.workers and not client.cluster.workers, 0.01)


def test_a_cluster_without_workers_is_named(local):
    remove_workers(local)
    with pytest.raises(gl.Timeout, match="has no worker"):
        call(local)
    assert os.listdir() == ["x.npy"]


@VERBS
def test_an_adaptive_cluster_starts_a_worker_for_the_call(local, monkeypatch, verb):
    monkeypatch.setattr(standstill, "_PATIENCE", PATIENCE)
    remove_workers(local)
    local.cluster.adapt(minimum=0, maximum=1, interval="20ms", wait_count=1)
    call(local, verb)


@pytest.mark.parametrize("has_seceded", [False, True])
def test_a_task_that_holds_the_only_thread_can_make_a_call(local, monkeypatch, has_seceded):
    def task():
        if has_seceded:
            distributed.secede()
        return gl.reduce(np.sum, "x.npy", chunk=2, cluster=gl.test_client, device="cpu")

    monkeypatch.setattr(gl, "test_client", local, raising=False)
    assert local.submit(task).result(PATIENCE) == X.sum()


def test_a_paused_worker_that_holds_the_last_task_is_named_though_others_are_idle(local, gate):
    with beside(local) as pool:
        other_work = local.submit(gate.fn, 1)
        assert gate.reached.wait(PATIENCE)
        options = {"chunk": len(X), "cluster": local, "device": "cpu"}
        outcome = pool.submit(gl.reduce, np.sum, "x.npy", **options)
        [held] = local.cluster.scheduler.workers.values()
        wait_until(lambda: len(held.processing) == 2, 0.01)
        local.sync(local.cluster.scheduler.extensions["stealing"].stop)
        local.cluster.scale(2)
        local.wait_for_workers(2, timeout=PATIENCE)
        set_status(local, Status.paused)
        gate.set()
        assert other_work.result() == -1
        with pytest.raises(gl.Timeout, match=f"{held.address} is paused"):
            outcome.result(PATIENCE)


def test_a_slow_task_is_waited_for_even_on_a_paused_worker(local, gate, answers):
    with beside(local) as pool:
        outcome = pool.submit(call, local, "map", gate.fn)
        assert gate.reached.wait(PATIENCE)
        wait_until(lambda: any(w.executing for w in local.cluster.scheduler.running), 0.01)
        set_status(local, Status.paused)
        answers.clear()
        wait_until(lambda: len(answers) > 5 or outcome.done(), 0.01)
        set_status(local, Status.running)
        gate.set()
        outcome.result(PATIENCE)


def test_dasks_setting_gives_workers_longer_to_come_back(local, answers):
    set_status(local, Status.paused)
    with dask.config.set({standstill.SETTING: "6s"}), beside(local) as pool:
        outcome = pool.submit(call, local)
        wait_until(lambda: any(answers), 0.01)
        set_status(local, Status.running)
        outcome.result(PATIENCE)


def test_the_schedulers_own_limit_is_a_timeout_too(local, monkeypatch):
    monkeypatch.setattr(standstill, "_PATIENCE", PATIENCE)
    local.cluster.scheduler.no_workers_timeout = 0.01
    set_status(local, Status.paused)
    with pytest.raises(gl.Timeout, match=r"no running worker for 0\.01 s"):
        call(local)


def test_a_scheduler_that_stops_answering_ends_the_call(local, monkeypatch):
    monkeypatch.setattr(standstill, "_SILENCE", 0.3)
    monkeypatch.setattr("gapless._cluster.session._CLOSING", 0)
    answering, run = asyncio.Event(), local.run_on_scheduler

    async def held(*arguments):
        await answering.wait()
        return await run(*arguments)

    monkeypatch.setattr(local, "run_on_scheduler", held)
    with pytest.raises(gl.Timeout, match="scheduler has not answered"):
        call(local)
    local.loop.add_callback(answering.set)
