"""One call's use of a Dask client: its job on every worker, and its tasks."""

import asyncio
import contextlib
import functools
import operator
import pickle
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import cloudpickle  # type: ignore[import-untyped]
import distributed

from gapless._cluster import worker
from gapless._cluster.failures import Failure
from gapless._core.checks import show
from gapless._core.errors import Error, Timeout

# Seconds: for a first worker, for workers to hear of the end, and between two counts of them.
_ARRIVAL, _FAREWELL, _RECOUNT = 10.0, 2.0, 1.0
_ATTEMPTS = 3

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
    """Callers get keys. A future's finalizer would swallow Ctrl-C, so each dies on Dask's loop."""

    def __init__(self, client: Any, verb: str, recipe: Callable[..., Any]) -> None:
        self._client, self._verb, self._recipe = client, verb, _pickled(recipe)
        self._name = f"gapless-{verb}-{uuid.uuid4().hex}"
        self._futures: dict[Key, Any] = {}
        self._pending: dict[Key, range] = {}
        self._completed = distributed.as_completed(loop=client.loop)
        self._workers, self._counted = 1, float("-inf")
        self._registered = False

    def __enter__(self) -> "Session":
        try:
            self._start()
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.close()
        # Ctrl-C in one of Dask's waits can make that wait fail to release its lock.
        first = error.__context__ if isinstance(error, RuntimeError) else None
        if isinstance(first, KeyboardInterrupt) and "lock" in str(error):
            raise first from None

    @property
    def workers(self) -> int:
        """How many there are, and 1 while there are none."""
        if time.monotonic() - self._counted > _RECOUNT:
            self._workers, self._counted = max(1, len(self._client.nthreads())), time.monotonic()
        return self._workers

    @property
    def pending(self) -> int:
        return len(self._pending)

    def ask(self, step: worker.Step) -> list[Any]:
        """Run a step on every worker now, and return the answers."""
        answers = [pickle.loads(one) for one in self._everywhere(worker.answer, self._name, step)]
        for answer in answers:
            if isinstance(answer, Failure):
                raise answer.original()
        return answers

    def submit(self, step: worker.Step, run: range, *needs: Any, urgent: bool = False) -> Key:
        """Start a task on a run of chunks. Keys among `needs` are spent, and become results."""
        task = functools.partial(worker.perform, self._name, step, run)
        key = (f"urgent-{self._name}" if urgent else self._name, run.start)
        given = (self._futures.get(need, need) for need in needs)
        self._futures[key] = self._client.submit(task, *given, key=key, priority=int(urgent))
        self._pending[key] = run
        self._completed.add(self._futures[key])
        self._drop(needs)
        return key

    def completed(self) -> Iterator[tuple[Key, range]]:
        """Yield each task as it ends, also those submitted meanwhile. Raise the first failure."""
        for key in map(operator.attrgetter("key"), self._completed):
            run = self._pending.pop(key)
            if self._futures[key].status in ("error", "cancelled"):
                self.result(key, run)
            yield key, run

    def result(self, key: Key, run: range) -> Any:
        """Fetch a task's result, which spends its key."""
        try:
            return self._client.sync(_fetch, self._futures[key])
        except Failure as failure:
            error = failure.original()
        except distributed.KilledWorker as killed:
            error = Error(
                f"Every worker that ran chunks {run.start} to {run.stop - 1} died, the last being "
                f"{killed.last_worker.address}. Its log tells why; if memory ran out, pass a "
                "smaller chunk or raise the workers' memory limit."
            )
        except distributed.CancelledError as cancelled:
            error = Error(
                f"The cluster dropped the tasks of gapless.{self._verb} ({cancelled}). "
                "Check that its scheduler is running, and call again."
            )
        finally:
            self._drop([key])
        raise error

    def nbytes(self, key: Key) -> int:
        """Return the size of a result that stays on its worker, or 0 if it has been lost."""
        return max(0, sum(self._client.nbytes([key], summary=False).values()))

    def close(self) -> None:
        """Cancel what has not started. What is running stops before its next chunk."""
        client, futures = self._client, [self._futures[key] for key in self._pending]

        async def leave() -> None:
            await client.cancel(futures)
            await client.unregister_worker_plugin(self._name)

        self._pending.clear()
        self._completed.clear()
        registered, self._registered = self._registered, False
        # A worker that does not answer must neither hide the call's outcome nor hold it up.
        if registered and client.status == "running":
            with contextlib.suppress(Exception):
                client.sync(leave, callback_timeout=_FAREWELL)
        self._completed.loop.add_callback(futures.clear)
        self._drop(list(self._futures))

    def _drop(self, keys: Iterable[Any]) -> None:
        spent = [self._futures.pop(key, None) for key in keys]
        self._completed.loop.add_callback(spent.clear)

    def _start(self) -> None:
        try:
            self._client.wait_for_workers(1, timeout=_ARRIVAL)
        except TimeoutError:
            raise Timeout(
                f"The cluster has had no worker for {_ARRIVAL:g} s. Start one, or if they are on "
                "their way, call client.wait_for_workers(1) first."
            ) from None
        seats = [pickle.loads(seat) for seat in self._everywhere(worker.report_seat)]
        self._workers, self._counted = len(seats), time.monotonic()
        job, self._registered = worker.Job(self._recipe, seats), True
        # This fails if a worker is lost just then.
        for _ in range(_ATTEMPTS - 1):
            with contextlib.suppress(OSError):
                self._client.register_plugin(job, name=self._name)
                return
        self._client.register_plugin(job, name=self._name)

    def _everywhere(self, function: Callable[..., Any], *arguments: Any) -> list[Any]:
        replies = self._client.run(function, *arguments, on_error="return")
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
        return answers


async def _fetch(future: Any) -> Any:
    """Dask's fetches share one task. Cancelled by Ctrl-C, it could fail all later ones."""
    return await asyncio.shield(future.result())


def _pickled(recipe: Callable[..., Any]) -> bytes:
    try:
        pickled: bytes = cloudpickle.dumps(recipe)
    except Exception as error:
        raise TypeError(
            f"fn, another callback or a whole argument cannot be sent to the workers ({error}). "
            "Make locks, open files and the like inside the function, and pass files as paths."
        ) from error
    return pickled
