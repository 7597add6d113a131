"""Turns what the engine says of one run into a log. A native timeline keeps the spans."""

import contextlib
import functools
import importlib
import itertools
import threading
import time
from dataclasses import fields
from typing import Any

from gapless._core.errors import Error
from gapless._core.spans import Run
from gapless._diagnosis.gil import GilProbe
from gapless._diagnosis.runs import Cutting, RunLog, Span
from gapless._native import Transfer
from gapless._native.timeline import DeviceClock, Stay, Timeline

_ON_WORKERS = frozenset({"read", "before", "decode", "after", "write"})
_DEEPEST = 128  # more than an automatic depth grows to
_LONG_CALL = 500e-6  # a few launches take less
_LITTLE_LEFT = 0.25  # of a call's own time
# CUDA gives elapsed time as float32 milliseconds, which resolves a microsecond up to about here.
_CLOCK_PERIOD = 8.0


class RunObserver:
    def __init__(self, run: Run, most_spans: int) -> None:
        clock = None if run.context is None else DeviceClock(run.context, _CLOCK_PERIOD)
        launches = 2 * max(run.depth, _DEEPEST)
        self.timeline = Timeline(clock, most_spans, launches, _LONG_CALL, _LITTLE_LEFT)
        self._run, self._nvtx = run, _nvtx()
        self._probe = GilProbe()
        self._workers = dict(run.workers)

    def enter(self, stage: str, item: int, stream: int | None = None) -> tuple[Stay, Any] | None:
        if self.timeline.closed:
            return None
        if stage in _ON_WORKERS:
            if (thread := threading.current_thread().name) == f"gapless-{stage}":
                self._probe.watch(stage)
            elif stage == "decode" and thread == "gapless-read":
                self._workers[stage] = self._workers["read"]
        mark = self._nvtx and self._nvtx.start_range(stage, domain="gapless", payload=item)
        return self.timeline.enter(stage, item, stream), mark

    def leave(self, entered: tuple[Stay, Any] | None) -> None:
        if entered is not None:
            self.timeline.leave(entered[0])
            if self._nvtx:
                self._nvtx.end_range(entered[1])

    def transfers(self, item: int, transfers: list[tuple[str, Transfer]]) -> None:
        self.timeline.add_copies(item, transfers)

    def close(self) -> None:
        self.timeline.close()
        self._probe.stop()

    def log(self, wait: bool) -> RunLog:
        """Return the run so far. With `wait`, a closed run's last kernels are waited for."""
        run, timeline = self._run, self.timeline
        if timeline.closed:
            timeline.close()
            while wait and (kernels := timeline.awaited()) is not None:
                with contextlib.suppress(Error):  # a failed device is the engine's to report
                    kernels.synchronize()
                timeline.close()
        # Without `Span`'s own constructor, which is Python's and would cost more than the tracing.
        spans = list(map(tuple.__new__, itertools.repeat(Span), timeline.spans()))
        totals = timeline.totals()
        end = timeline.end if timeline.closed else time.perf_counter()
        return RunLog(
            run.verb,
            run.device,
            run.depth,
            min(timeline.start, end),
            end,
            workers=self._workers.copy() if run.depth > 1 else {},
            cutting=_cutting(run.facts),
            items=timeline.items,
            busy={lane: busy for lane, (busy, _, _) in totals.items()},
            nbytes={lane: nbytes for lane, (_, nbytes, _) in totals.items() if nbytes},
            waits=timeline.waits,
            waited=timeline.waited,
            gil=self._probe.held.copy(),
            forgotten=max(0, sum(count for _, _, count in totals.values()) - len(spans)),
            batched=run.facts["count_batched"]() if "count_batched" in run.facts else 0,
            graph=bool(run.facts.get("graph")),
            spans=spans,
            live=bool(run.facts.get("live")),
            refills=bool(run.facts.get("refills")),
            why_host=run.facts.get("why_host"),
        )


def _cutting(facts: dict[str, Any]) -> Cutting | None:
    known = {field.name: facts[field.name] for field in fields(Cutting) if field.name in facts}
    # A group of tiles is no chunk that the user could pass.
    return Cutting(**known) if known and not facts.get("grouped") else None


@functools.cache
def _nvtx() -> Any:
    """Return the package, if it is installed and a profiler listens to it."""
    try:
        nvtx = importlib.import_module("nvtx")
    except ImportError:
        return None
    # Older releases cannot tell.
    heard = not hasattr(nvtx, "Domain") or isinstance(nvtx.get_domain("gapless"), nvtx.Domain)
    return nvtx if heard else None
