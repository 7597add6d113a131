"""One call's use of a Dask client: its job on every worker, and its tasks."""

import asyncio
import contextlib
import functools
import pickle
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import cloudpickle  # type: ignore[import-untyped]
import distributed
from distributed.scheduler import NoValidWorkerError, NoWorkerError

from gapless._cluster import distribution, standstill, worker
from gapless._cluster.bridge import Bridge, Replies
from gapless._cluster.failures import Failure
from gapless._core.checks import show
from gapless._core.errors import Error, Timeout

# Seconds: for workers to hear of the end, and between two counts of them.
_CLOSING, _RECOUNT = 2.0, 1.0

Key = tuple[str, int]


def require_client(cluster: Any) -> None:
    if not isinstance(cluster, distributed.Client):
        raise TypeError(
            f"cluster={show.repr(cluster)} is not a Dask client. "
            "Pass dask.distributed.Client(cluster_or_address)."
        )
    if cluster.asynchronous or cluster.status != "running":
        state = "asynchronous" if cluster.asynchronous else cluster.status
        raise ValueError(f"cluster is a client that is {state}. Pass an open, blocking one.")


class Session:
    """Callers get keys. Only the coroutines, which run on Dask's loop, touch Dask or a future."""

    def __init__(self, client: Any, verb: str, recipe: Callable[..., Any]) -> None:
        self._client, self._verb, self._recipe = client, verb, _pickled(recipe)
        self._name = f"gapless-{verb}-{uuid.uuid4().hex}"
        self._bridge, self._ended = Bridge(client, self._name), Replies()
        self._futures: dict[Key, Any] = {}
        self._pending: dict[Key, range] = {}
        self._workers, self._counted = 1, float("-inf")
        self._handing_out = asyncio.Lock()
        self._closed = False

    def open(self) -> None:
        """Give the job to every worker. Whatever comes of it, `close` must follow."""
        self._hold_a_worker()
        processes = self._everywhere(worker.report_process)
        self._workers, self._counted = len(processes), time.monotonic()
        distributor = distribution.JobDistributor(
            self._name, self._client.id, worker.Job(self._recipe, processes)
        )
        self._bridge.call(self._hand_out, distributor)

    @property
    def workers(self) -> int:
        """How many there are, and 1 while there are none."""
        if time.monotonic() - self._counted > _RECOUNT:
            count = len(self._bridge.call(self._client.nthreads))
            self._workers, self._counted = max(1, count), time.monotonic()
        return self._workers

    @property
    def pending(self) -> int:
        return len(self._pending)

    def ask(self, step: worker.Step) -> list[Any]:
        """Run a step on every worker now, and return the answers."""
        answers = self._everywhere(worker.answer, self._name, step)
        for answer in answers:
            if isinstance(answer, Failure):
                raise answer.original()
        return answers

    def submit(self, step: worker.Step, run: range, *needs: Any, urgent: bool = False) -> Key:
        """Start a task on a run of chunks. Keys among `needs` are spent, and become results."""
        task = functools.partial(worker.perform, self._name, step, run)
        key = (f"urgent-{self._name}" if urgent else self._name, run.start)
        self._pending[key] = run
        self._bridge.start(self._ended, self._follow, key, task, needs, urgent)
        return key

    def completed(self) -> Iterator[tuple[Key, range]]:
        """Yield each task as it ends, also those submitted meanwhile. Raise the first failure."""
        while self._pending:
            key, failed = self._bridge.take(self._ended)
            run = self._pending.pop(key)
            if failed:
                self.result(key, run)
            yield key, run

    def result(self, key: Key, run: range) -> Any:
        """Fetch a task's result, which spends its key."""
        try:
            # guard: returned-failure-is-no-result
            if not isinstance(value := self._bridge.call(self._fetch, key), Failure):
                return value
            error = value.original()
        except Failure as failure:
            error = failure.original()
        except distributed.KilledWorker as killed:
            error = Error(
                f"Every worker that ran chunks {run.start} to {run.stop - 1} died, the last being "
                f"{killed.last_worker.address}. Its log tells why; if memory ran out, pass a "
                "smaller chunk or raise the workers' memory limit."
            )
        except (NoWorkerError, NoValidWorkerError) as waited:
            error = Timeout(
                f"The cluster has had no running worker for {waited.timeout:g} s. Their logs tell "
                f"why. To wait longer, raise the scheduler's {standstill.SETTING}."
            )
        except distributed.CancelledError as cancelled:
            error = Error(
                f"The cluster dropped the tasks of gapless.{self._verb} ({cancelled}). "
                "Check that its scheduler is running, and call again."
            )
        raise error

    def nbytes(self, key: Key) -> int:
        """Return the size of a result that stays on its worker, or 0 if it has been lost."""
        try:
            sizes = self._bridge.call(functools.partial(self._client.nbytes, [key], summary=False))
        # guard: dropped-result-has-no-size
        except KeyError:
            return 0
        return max(0, sum(sizes.values()))

    def close(self) -> None:
        """Cancel what has not started. What is running stops before its next chunk."""
        if self._closed:
            return
        self._bridge.start(left := Replies(), self._leave)
        self._closed = True
        # A worker that does not answer must neither hide the call's outcome nor hold it up.
        with contextlib.suppress(Exception):
            self._bridge.take(left, _CLOSING)

    def _hold_a_worker(self) -> None:
        """An adaptive cluster starts a worker only for a task, and keeps one only for a result."""
        key = (f"first-{self._name}", 0)
        _, failed = self._bridge.call(self._follow, key, int, (), True)
        if failed:
            self.result(key, range(0))

    def _everywhere(self, function: Callable[..., Any], *arguments: Any) -> list[Any]:
        run = functools.partial(self._client.run, on_error="return")
        replies = self._bridge.call(run, function, *arguments)
        for address, reply in replies.items():
            if isinstance(reply, Exception) and not isinstance(reply, OSError):
                raise Error(
                    f"The worker {address} cannot run gapless ({reply!r}). "
                    "Install the client's release of it on every worker."
                ) from reply
        # An OSError stands for a worker that has just been lost.
        answers = [reply for reply in replies.values() if not isinstance(reply, OSError)]
        if not answers:
            raise Error("No worker of the cluster answers. Check their logs, and call again.")
        return list(map(pickle.loads, answers))

    async def _hand_out(self, distributor: distribution.JobDistributor) -> None:
        async with self._handing_out:
            await self._client.run_on_scheduler(distribution.hand_out, distributor)

    async def _follow(
        self, key: Key, task: Callable[..., Any], needs: Iterable[Any], urgent: bool
    ) -> tuple[Key, bool]:
        """Submit a task, wait for its end, and return whether it has failed."""
        given = (self._futures.pop(need, need) for need in needs)
        future = self._client.submit(task, *given, key=key, priority=int(urgent))
        self._futures[key] = future
        await future.exception()
        return key, future.status in ("error", "cancelled")

    async def _fetch(self, key: Key) -> Any:
        try:
            return await self._futures[key]
        finally:
            self._futures.pop(key, None)

    async def _leave(self) -> None:
        # guard: calls-end-lets-go-of-futures
        futures, self._futures = list(self._futures.values()), {}
        try:
            await self._client.cancel(futures)
        finally:
            # After Ctrl-C, the job may still be on its way to the scheduler.
            # guard: job-is-taken-back-only-once-it-is-there
            async with self._handing_out:
                # guard: job-is-asked-back-until-request-arrives
                await distribution.with_retries(
                    lambda: self._client.run_on_scheduler(distribution.take_back, self._name)
                )


def _pickled(recipe: Callable[..., Any]) -> bytes:
    try:
        pickled: bytes = cloudpickle.dumps(recipe)
    except Exception as error:
        raise TypeError(
            f"fn, another callback or a whole argument cannot be sent to the workers ({error}). "
            "Make locks, open files and the like inside the function, and pass files as paths."
        ) from error
    return pickled
