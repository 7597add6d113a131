"""Tells a call that cannot go on from one whose tasks are only slow, or waiting their turn."""

import queue
from collections.abc import Callable, Iterable
from typing import Any

import dask

from gapless._core.errors import Timeout

SETTING = "distributed.scheduler.no-workers-timeout"

_PATIENCE = 60.0  # seconds
_LOOKS = 12  # at the scheduler, within that time
_SILENCE = 300.0  # seconds, which is what Dask allows a silent worker
_MOST_NAMED = 3

Answer = queue.SimpleQueue[tuple[str | None, BaseException | None]]


def patience() -> float:
    return float(dask.utils.parse_timedelta(dask.config.get(SETTING, None)) or _PATIENCE)


class Watch:
    """Follows one wait. It adds up moments, so a client that was suspended does not give up."""

    def __init__(self, ask: Callable[[], Answer]) -> None:
        """`ask` starts a request for `cause`."""
        self._ask, self._patience = ask, patience()
        self._answer: Answer | None = None
        self._since_answer = self._stood = 0.0

    def waited(self, seconds: float) -> None:
        self._since_answer += seconds
        if self._answer is None:
            if self._since_answer >= self._patience / _LOOKS:
                self._answer = self._ask()
        elif not self._answer.empty():
            self._hear(self._answer.get()[0])
        # guard: silent-scheduler-ends-wait
        elif self._since_answer > max(_SILENCE, self._patience):
            raise Timeout(
                f"The scheduler has not answered for {self._since_answer:.0f} s. "
                "Check its log and the network, and call again."
            )

    def _hear(self, cause: str | None) -> None:
        self._stood = self._stood + self._since_answer if cause else 0.0
        self._answer, self._since_answer = None, 0.0
        # guard: standstill-ends-wait
        if self._stood >= self._patience:
            raise Timeout(
                f"The call has stood still for {self._patience:g} s: {cause} "
                f"To wait longer, set Dask's {SETTING}."
            )


def cause(job: str, dask_scheduler: Any) -> str | None:
    """On the scheduler: say what keeps a job's tasks from running, if anything does."""

    def among(tasks: Iterable[Any]) -> bool:
        return any(isinstance(task.key, tuple) and job in str(task.key[0]) for task in tasks)

    workers, running = list(dask_scheduler.workers.values()), dask_scheduler.running
    if not workers:
        return "the cluster has no worker. Start one; if it had some, their logs tell why."
    # A worker that is paused still finishes the task that it has begun.
    # guard: slow-task-is-no-standstill
    if any(among(w.executing) for w in workers) or any(among(w.processing) for w in running):
        return None
    # Dask does not take a worker's only task from it, even if others are idle.
    stuck = [worker for worker in workers if not running or among(worker.processing)]
    if not stuck:
        return None
    named = ", ".join(f"{w.address} is {w.status.name}" for w in stuck[:_MOST_NAMED])
    return (
        f"no worker that could go on with it is running ({named}). Dask pauses a worker that is "
        "near its memory limit, pinned buffers included: raise the limit, or pass a smaller chunk."
    )
