"""The client's side of a call, broken at every point: by Ctrl-C, and by Dask's own failures."""

import asyncio
import functools
import gc
import os
import re
import signal
import sys
import threading
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from proof.fuses import Fuse, fail_each, raise_at_each
from support import PATIENCE, assert_same, wait_until

import gapless as gl

session = pytest.importorskip("gapless._cluster.session")

X = np.arange(6.0)
VERBS = pytest.mark.parametrize("verb", ["map", "reduce"])


@pytest.fixture
def call(client):
    np.save("x.npy", X)

    def call(verb="map", fn=np.negative, cluster=client):
        options = {"chunk": 2, "cluster": cluster, "device": "cpu"}
        if verb == "map":
            assert_same(gl.map(fn, "x.npy", out="y.npy", **options)[...], -X)
        else:
            assert_same(gl.reduce(fn, "x.npy", **options), -X.reshape(3, 2).sum(0))

    return call


@pytest.fixture
def left(client, cluster):
    """Waits for the scheduler to forget all tasks, and returns what else calls have left."""

    def left():
        wait_until(lambda: not cluster.scheduler.tasks, 0.01)
        plugins = client.run(lambda dask_worker: list(dask_worker.plugins)).values()
        names = [name for held in (cluster.scheduler.worker_plugins, *plugins) for name in held]
        files = set(os.listdir()) - {"x.npy", "y.npy"}
        return [name for name in names if "gapless" in name] + sorted(files)

    return left


def functions_entered(run):
    """Return the module and name of each Python function that `run` enters on this thread."""
    entered = set()

    def note(frame, event, argument):
        if event == "call":
            entered.add(f"{frame.f_globals.get('__name__')}.{frame.f_code.co_qualname}")

    gc.collect()
    gc.disable()
    try:
        sys.setprofile(note)
        run()
    finally:
        sys.setprofile(None)
        gc.enable()
    return entered


@pytest.mark.timeout(600)
@pytest.mark.filterwarnings("ignore::ResourceWarning")
@VERBS
@pytest.mark.parametrize("stride", [53, pytest.param(1, marks=pytest.mark.slow)])
def test_ctrl_c_at_every_call_is_never_lost_and_leaves_nothing(call, left, verb, stride):
    assert raise_at_each(functools.partial(call, verb), stride, left) > 300
    assert left() == []


@VERBS
@pytest.mark.parametrize("fails", [False, True])
def test_the_caller_runs_none_of_dasks_waits_and_finalizers(call, left, verb, fails):
    def run():
        if not fails:
            return call(verb)
        with pytest.raises(ZeroDivisionError):
            call(verb, lambda x: 1 // 0)
        return gc.collect()

    run()
    entered = functions_entered(run)
    assert "gapless._cluster.session.Session.submit" in entered
    # Dask times every collection, on whichever thread.
    dasks = {name.rpartition(".")[2] for name in entered if re.match(r"distributed\.(?!gc)", name)}
    assert dasks <= {"asynchronous", "in_async_call", "loop", "status"}
    assert left() == []


def test_ctrl_c_while_a_result_is_fetched_leaves_the_client_working(client, call, monkeypatch):
    async def gather(*arguments, gather=client._gather_remote):
        if not raised.is_set():
            os.kill(os.getpid(), signal.SIGINT)
            await asyncio.to_thread(raised.wait, PATIENCE)
        return await gather(*arguments)

    raised = threading.Event()
    monkeypatch.setattr(client, "_gather_remote", gather)
    with pytest.raises(KeyboardInterrupt):
        call()
    raised.set()
    call()


def test_ctrl_c_while_the_job_is_on_its_way_takes_it_back(client, call, left, monkeypatch):
    async def register(*arguments, register=client.register_plugin, **options):
        os.kill(os.getpid(), signal.SIGINT)
        await cancelled.wait()
        await register(*arguments, **options)
        steps.append("registered")

    async def cancel(futures):
        cancelled.set()

    async def unregister(name, unregister=client.unregister_worker_plugin):
        steps.append("taken back")
        await unregister(name)
        done.set()

    cancelled, done, steps = asyncio.Event(), threading.Event(), []
    monkeypatch.setattr(client, "register_plugin", register)
    monkeypatch.setattr(client, "cancel", cancel)
    monkeypatch.setattr(client, "unregister_worker_plugin", unregister)
    with pytest.raises(KeyboardInterrupt):
        call()
    assert steps[0] == "registered"
    assert done.wait(PATIENCE)
    assert left() == []


@VERBS
def test_ctrl_c_just_as_the_call_ends_takes_the_job_back(call, left, monkeypatch, verb):
    fuse = Fuse(KeyboardInterrupt)
    fuse.arm(1)
    monkeypatch.setattr(session.Session, "close", fuse.guard(session.Session.close))
    with pytest.raises(KeyboardInterrupt):
        call(verb)
    assert left() == []


@VERBS
def test_any_request_to_dask_may_fail(client, call, left, monkeypatch, verb):
    fuse = Fuse(lambda: RuntimeError("a request failed"))
    for name in ("nthreads", "run", "register_plugin", "submit", "nbytes", "_gather"):
        monkeypatch.setattr(client, name, fuse.guard(getattr(client, name)))
    outcomes = fail_each(lambda _: call(verb), fuse, held=left)
    assert len(outcomes) > 8
    assert all(outcomes)
    assert left() == []


def test_a_cancellation_that_fails_costs_neither_the_result_nor_the_workers_memory(
    client, call, left, monkeypatch
):
    monkeypatch.setattr(client, "cancel", mock.Mock(side_effect=OSError))
    call()
    assert client.cancel.called
    assert left() == []


@VERBS
def test_tasks_that_outlive_their_job_give_an_error_but_do_not_fail(
    client, cluster, call, monkeypatch, verb
):
    async def lose_job():
        if not lost:
            lost.extend(name for name in cluster.scheduler.worker_plugins if "gapless" in name)
            await client.unregister_worker_plugin(lost[0])

    def submit(*arguments, submit=session.Session.submit, **options):
        client.sync(lose_job)
        return submit(*arguments, **options)

    lost = []
    monkeypatch.setattr(session.Session, "submit", submit)
    with pytest.raises(gl.Error, match="plugin has been removed"):
        call(verb)
    assert os.listdir() == ["x.npy"]
    # A worker logs each task that fails.
    states = {step.finish for step in cluster.scheduler.transition_log if lost[0] in step.key[0]}
    assert "memory" in states
    assert "erred" not in states


def test_a_failure_that_a_task_returned_is_no_part_of_a_total(client):
    failure = session.Failure("an earlier task's")
    task = client.submit(session.worker.perform, "a job", sum, range(1), None, [1], failure)
    assert task.result(PATIENCE).args == failure.args


@VERBS
@pytest.mark.parametrize("loop", ["goes on", "stops"])
def test_a_client_that_is_closed_in_mid_call_is_named(client, cluster, call, verb, loop):
    def submit(*arguments, **options):
        if closer.ident is None:
            closer.start()
        return original(*arguments, **options)

    def fn(x):
        wait_until(ended.exists, 0.01)
        return x

    ended = Path("ended").absolute()
    # A client that is given an address runs a loop of its own.
    where = cluster if loop == "goes on" else cluster.scheduler_address
    other = type(client)(where, set_as_default=False)
    closer = threading.Thread(target=other.close)
    original, other.submit = other.submit, submit
    try:
        with pytest.raises(gl.Error, match=r"client was closed.*call again with a new client"):
            call(verb, fn, other)
        assert os.listdir() == ["x.npy"]
    finally:
        ended.touch()
        closer.join()
    for name in [name for name in cluster.scheduler.worker_plugins if "gapless" in name]:
        client.unregister_worker_plugin(name)


def test_a_wait_on_a_loop_that_has_stopped_ends():
    closed = mock.Mock(status="closed")
    with pytest.raises(gl.Error, match="client was closed"):
        session.Bridge(closed).take(session.Replies(), patience=0)


def test_a_cluster_without_workers_is_named(client, call, monkeypatch):
    async def nthreads():
        return {}

    monkeypatch.setattr(session, "_ARRIVAL", 0.15)
    monkeypatch.setattr(client, "nthreads", nthreads)
    with pytest.raises(gl.Timeout, match=r"no worker for 0\.15 s.*wait_for_workers"):
        call()
    assert os.listdir() == ["x.npy"]
