"""The client's side of a call, broken at every point: by Ctrl-C, and by Dask's own failures."""

import asyncio
import functools
import gc
import os
import re
import signal
import threading
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from proof.fault_injection import Fault, fail_each, profiled, raise_at_each
from support import PATIENCE, assert_same, wait_until

import gapless as gl

distributed = pytest.importorskip("distributed")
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
            assert_same(gl.reduce(fn, "x.npy", combine=np.add, **options), -X.reshape(3, 2).sum(0))

    return call


@pytest.fixture
def plugins(client, cluster):
    """Returns the names of gapless's plugins on the scheduler and the workers."""

    def plugins():
        workers = client.run(lambda dask_worker: list(dask_worker.plugins)).values()
        places = (cluster.scheduler.plugins, cluster.scheduler.worker_plugins, *workers)
        return [name for place in places for name in list(place) if "gapless" in name]

    return plugins


@pytest.fixture
def left(cluster, plugins):
    """Waits for the scheduler to forget all tasks, and returns what else calls have left."""

    def left():
        wait_until(lambda: not cluster.scheduler.tasks, 0.01)
        files = set(os.listdir()) - {"x.npy", "y.npy"}
        return plugins() + sorted(files)

    return left


def functions_entered(run):
    """Return the module and name of each Python function that `run` enters on this thread."""
    entered = set()

    def note(frame, event, argument):
        if event == "call":
            entered.add(f"{frame.f_globals.get('__name__')}.{frame.f_code.co_qualname}")

    gc.collect()
    with profiled(note):
        run()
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
    async def request(function, *arguments, request=client.run_on_scheduler):
        if function is session.distribution.hand_out:
            os.kill(os.getpid(), signal.SIGINT)
            await cancelled.wait()
        steps.append(f"begin {function.__name__}")
        await request(function, *arguments)
        steps.append(f"end {function.__name__}")

    async def cancel(futures):
        cancelled.set()

    cancelled, steps = asyncio.Event(), []
    monkeypatch.setattr(client, "run_on_scheduler", request)
    monkeypatch.setattr(client, "cancel", cancel)
    with pytest.raises(KeyboardInterrupt):
        call()
    wait_until(lambda: len(steps) == 4, 0.01)
    assert steps == ["begin hand_out", "end hand_out", "begin take_back", "end take_back"]
    assert left() == []


def test_a_job_that_outlasts_ctrl_c_and_its_client_on_the_way_is_taken_back(
    cluster, call, left, monkeypatch
):
    async def broadcast(*, msg, broadcast=cluster.scheduler.broadcast, **options):
        if msg["op"] == "plugin-add":
            os.kill(os.getpid(), signal.SIGINT)
            await asyncio.to_thread(gone.wait, PATIENCE)
        replies = await broadcast(msg=msg, **options)
        done.append(msg["op"])
        return replies

    gone, done = threading.Event(), []
    monkeypatch.setattr(session, "_CLOSING", 0)
    monkeypatch.setattr(cluster.scheduler, "broadcast", broadcast)
    with (
        distributed.Client(cluster.scheduler_address, set_as_default=False) as other,
        pytest.raises(KeyboardInterrupt),
    ):
        call(cluster=other)
    wait_until(lambda: other.id not in cluster.scheduler.clients, 0.01)
    gone.set()
    wait_until(lambda: {"plugin-add", "plugin-remove"} <= set(done), 0.01)
    assert done[-2:] == ["plugin-add", "plugin-remove"]
    assert left() == []


def test_a_job_that_arrives_after_its_client_has_gone_is_not_handed_out(client, left):
    late = session.distribution.JobDistributor("gapless-late", "gone", session.worker.Job(b"", []))
    client.run_on_scheduler(session.distribution.hand_out, late)
    assert left() == []


def test_a_call_goes_on_when_another_client_leaves(cluster, call, monkeypatch):
    def submit(*arguments, submit=session.Session.submit, **options):
        distributed.Client(cluster, set_as_default=False).close()
        return submit(*arguments, **options)

    monkeypatch.setattr(session.Session, "submit", submit)
    call()


@pytest.mark.parametrize("op", ["plugin-add", "plugin-remove"])
def test_a_worker_may_be_lost_as_the_job_comes_or_goes(cluster, call, left, monkeypatch, op):
    async def broadcast(*, msg, broadcast=cluster.scheduler.broadcast, **options):
        replies = await broadcast(msg=msg, **options)
        if msg["op"] == op and not lost:
            lost.append(op)
            raise OSError("a worker is lost")
        return replies

    lost = []
    monkeypatch.setattr(cluster.scheduler, "broadcast", broadcast)
    call()
    assert lost == [op]
    assert left() == []


@VERBS
def test_ctrl_c_just_as_the_call_ends_takes_the_job_back(call, left, monkeypatch, verb):
    fault = Fault(KeyboardInterrupt)
    fault.arm(1)
    monkeypatch.setattr(session.Session, "close", fault.guard(session.Session.close))
    with pytest.raises(KeyboardInterrupt):
        call(verb)
    assert left() == []


@VERBS
def test_any_request_to_dask_may_fail(client, call, left, monkeypatch, verb):
    def raises(request):
        fault = Fault(lambda: ConnectionError("a request failed"))
        monkeypatch.setattr(client, request, fault.guard(getattr(client, request)))
        return fail_each(lambda _: call(verb), fault, held=left)

    monkeypatch.setattr(session, "_RECOUNT", -1)
    # How many of these a call makes depends on the order in which its tasks end.
    for request in ["nthreads", "run", "submit", "_gather"] + ["nbytes"] * (verb == "reduce"):
        assert set(raises(request)) == {True}, request
    # The requests that end a call cannot take its result from it.
    assert raises("cancel") == [False]
    assert raises("run_on_scheduler") == [True, False]
    assert left() == []


def test_a_result_that_is_dropped_before_it_is_measured_is_named(
    client, cluster, call, monkeypatch
):
    async def nbytes(keys, nbytes=client.nbytes, **options):
        await client.cancel([distributed.Future(keys[0], client)])
        await asyncio.to_thread(wait_until, lambda: keys[0] not in cluster.scheduler.tasks, 0.01)
        return await nbytes(keys, **options)

    monkeypatch.setattr(client, "nbytes", nbytes)
    with pytest.raises(gl.Error, match="dropped the tasks"):
        call("reduce")


def test_a_cancellation_that_fails_costs_neither_the_result_nor_the_workers_memory(
    client, call, left, monkeypatch
):
    monkeypatch.setattr(client, "cancel", mock.Mock(side_effect=OSError))
    call()
    assert client.cancel.called
    client.cancel.reset_mock()  # its record of the call holds the futures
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
def test_a_client_that_is_closed_in_mid_call_is_named(cluster, call, plugins, verb, loop):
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
    other = distributed.Client(where, set_as_default=False)
    closer = threading.Thread(target=other.close)
    original, other.submit = other.submit, submit
    try:
        with pytest.raises(gl.Error, match=r"client was closed.*call again with a new client"):
            call(verb, fn, other)
        assert os.listdir() == ["x.npy"]
    finally:
        ended.touch()
        closer.join()
    wait_until(lambda: not plugins(), 0.01)


def test_a_wait_on_a_loop_that_has_stopped_ends():
    closed = mock.Mock(status="closed")
    with pytest.raises(gl.Error, match="client was closed"):
        session.Bridge(closed, "job").take(session.Replies(), patience=0)
