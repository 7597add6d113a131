"""What a worker keeps for the length of one call, and how a task reaches it."""

import asyncio
import contextlib
import os
import pickle
import socket
import threading
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import distributed
from distributed.utils import thread_state

from gapless._cluster import failures
from gapless._cluster.permit import Revoked
from gapless._core import spelling
from gapless._devices import machine

Step = Callable[..., Any]
"""Takes the worker's share of the call, and then a task's own arguments."""

_ENDED = "The call's plugin has been removed from this worker. Call again."


class WorkerProcess(NamedTuple):
    """Where a worker's process runs."""

    host: str
    pid: int
    cores: frozenset[int]

    def sharers(self, processes: Collection["WorkerProcess"]) -> int:
        """Return how many processes use its cores, itself included."""
        near = {
            process.pid
            for process in processes
            if process.host == self.host and process.cores & self.cores
        }
        return len(near | {self.pid})


def own_process() -> WorkerProcess:
    return WorkerProcess(socket.gethostname(), os.getpid(), frozenset(os.sched_getaffinity(0)))


def report_process() -> bytes:
    # Dask's messages would turn it into a plain tuple.
    return pickle.dumps(own_process())


@contextlib.contextmanager
def own_thread_given_up() -> Iterator[None]:
    """A task that waits for other tasks may hold the very thread that they need."""
    with contextlib.ExitStack() as closing:
        if getattr(thread_state, "key", None) is not None:
            with contextlib.suppress(KeyError, AttributeError):  # it is in no pool, or has left it
                distributed.secede()
                closing.callback(distributed.rejoin)
        yield


class Job(distributed.WorkerPlugin):  # type: ignore[misc]
    """As a plugin, it goes to each worker once, also to one that joins or restarts later.

    As a task's dependency it would draw all tasks to the first worker that had it.
    """

    def __init__(self, recipe: bytes, processes: Collection[WorkerProcess]) -> None:
        """`recipe` is a pickled function, which makes the share from a check to call often."""
        self._recipe, self._processes = recipe, processes
        self._spelling = spelling.chosen()  # messages are for the client's reader
        self._share: Any = None
        self._ended = False

    def setup(self, worker: Any) -> None:
        # A worker has one card, so however many threads it has, it runs one line for a call.
        self._turn = threading.Lock()

    def teardown(self, worker: Any) -> None:
        self._ended, self._share, self._recipe = True, None, b""

    def perform(self, step: Step, *arguments: Any) -> Any:
        with self._taking_turn(), spelling.spelled_by(self._spelling):
            self._require_wanted()
            share = self._share
            if share is None:
                machine.sharers = own_process().sharers(self._processes)
                share = pickle.loads(self._recipe)(self._require_wanted)
                self._share = None if self._ended else share
            # Not always, since the scheduler then takes this worker for idle.
            # guard: callback-may-wait-for-tasks
            with own_thread_given_up() if share.may_wait_for_tasks else contextlib.nullcontext():
                return step(share, *arguments)

    @contextlib.contextmanager
    def _taking_turn(self) -> Iterator[None]:
        # The task that has the turn may be computing a Dask array, on this very cluster.
        # guard: task-that-waits-its-turn-holds-no-thread
        if not self._turn.acquire(blocking=False):
            with own_thread_given_up():
                self._turn.acquire()
        try:
            yield
        finally:
            self._turn.release()

    def _require_wanted(self) -> None:
        if self._ended:
            raise Revoked(_ENDED)


def perform(name: str, step: Step, *arguments: Any) -> Any:
    """Run a task. Once its job is gone, a Failure is its result, which Dask does not log."""
    worker = distributed.get_worker()
    for argument in arguments:
        # guard: returned-failure-is-no-part
        if isinstance(argument, failures.Failure):
            return argument
    try:
        return _attempt(worker, name, step, *arguments)
    except failures.Failure as failure:
        # The job's removal overtakes the tasks' cancellation.
        # guard: task-that-outlives-job-is-not-logged
        if name not in worker.plugins:
            return failure.with_traceback(None)
        raise


async def answer(name: str, step: Step, dask_worker: Any) -> bytes:
    # Starting CUDA on the event loop would hold up the worker's heartbeat.
    try:
        return pickle.dumps(await asyncio.to_thread(_attempt, dask_worker, name, step))
    except failures.Failure as failure:
        return pickle.dumps(failure)


def _attempt(worker: Any, name: str, step: Step, *arguments: Any) -> Any:
    def work() -> Any:
        if (job := worker.plugins.get(name)) is None:
            raise Revoked(_ENDED)
        return job.perform(step, *arguments)

    return failures.attempt(work, worker.address)
