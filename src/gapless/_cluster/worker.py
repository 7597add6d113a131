"""What a worker keeps for the length of one call, and how a task reaches it."""

import asyncio
import os
import pickle
import socket
import threading
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import distributed

from gapless._cluster import failures
from gapless._cluster.lease import Revoked
from gapless._devices import machine

Step = Callable[..., Any]
"""Takes the worker's share of the call, and then a task's own arguments."""


class Seat(NamedTuple):
    """Where a worker's process runs."""

    host: str
    pid: int
    cores: frozenset[int]

    def sharers(self, seats: Collection["Seat"]) -> int:
        """Return how many processes use its cores, itself included."""
        near = {seat.pid for seat in seats if seat.host == self.host and seat.cores & self.cores}
        return len(near | {self.pid})


def own_seat() -> Seat:
    return Seat(socket.gethostname(), os.getpid(), frozenset(os.sched_getaffinity(0)))


def report_seat() -> bytes:
    # Dask's messages would turn it into a plain tuple.
    return pickle.dumps(own_seat())


class Job(distributed.WorkerPlugin):  # type: ignore[misc]
    """As a plugin, it goes to each worker once, also to one that joins or restarts later.

    As a task's dependency it would draw all tasks to the first worker that had it.
    """

    def __init__(self, recipe: bytes, seats: Collection[Seat]) -> None:
        """`recipe` is a pickled function, which makes the share from a check to call often."""
        self._recipe, self._seats = recipe, seats
        self._share: Any = None
        self._ended = False

    def setup(self, worker: Any) -> None:
        # A worker has one card, so however many threads it has, it runs one line for a call.
        self._turn = threading.Lock()

    def teardown(self, worker: Any) -> None:
        self._ended, self._share, self._recipe = True, None, b""

    def perform(self, step: Step, *arguments: Any) -> Any:
        with self._turn:
            self._require_wanted()
            share = self._share
            if share is None:
                machine.sharers = own_seat().sharers(self._seats)
                share = pickle.loads(self._recipe)(self._require_wanted)
                self._share = None if self._ended else share
            return step(share, *arguments)

    def _require_wanted(self) -> None:
        if self._ended:
            raise Revoked("The call has ended.")


def perform(name: str, step: Step, *arguments: Any, worker: Any = None) -> Any:
    worker = worker or distributed.get_worker()

    def work() -> Any:
        if name not in worker.plugins:
            raise Revoked("The call has ended.")
        return worker.plugins[name].perform(step, *arguments)

    return failures.attempt(work, worker.address)


async def answer(name: str, step: Step, dask_worker: Any) -> bytes:
    # Starting CUDA on the event loop would hold up the worker's heartbeat.
    try:
        return pickle.dumps(await asyncio.to_thread(perform, name, step, worker=dask_worker))
    except failures.Failure as failure:
        return pickle.dumps(failure)
