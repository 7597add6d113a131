"""A saved trace: Chrome's trace event format, which Perfetto loads. docs/diagnosis.md defines it.

All that a report needs is in the events, so a bare list of them reads the same.
"""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from typing import Any

from gapless._core.printing import printable
from gapless._diagnosis.intervals import rows_of
from gapless._diagnosis.runs import LANES, Cutting, RunLog, Span

VERSION = 1
MARK = "gapless_trace"

Event = dict[str, Any]


def dumps(logs: Sequence[RunLog], omitted: int) -> str:
    origin = min((log.start for log in logs), default=0.0)
    events = [_event("M", MARK, 0, 0, version=VERSION, omitted_runs=omitted)]
    for number, log in enumerate(logs, omitted + 1):
        events += _events(log, number, origin)
    lines = ",\n".join(json.dumps(event, separators=(",", ":")) for event in events)
    return f'{{"displayTimeUnit":"ms","traceEvents":[\n{lines}\n]}}\n'


def _event(phase: str, kind: str, pid: int, tid: int, /, **args: Any) -> Event:
    return {"ph": phase, "name": kind, "pid": pid, "tid": tid, "args": args}


def _events(log: RunLog, pid: int, origin: float) -> Iterator[Event]:
    def slice_of(category: str, name: str, tid: int, start: float, end: float, args: Any) -> Event:
        # Rounding the ends, not the length, keeps neighbours from overlapping.
        first, last = (round((time - origin) * 1e6, 3) for time in (start, end))
        times = {"ts": first, "dur": round(last - first, 3)}
        return _event("X", name, pid, tid, **args) | {"cat": category} | times

    totals = asdict(replace(log, spans=[]))
    for name in ("start", "end", "spans"):
        del totals[name]
    yield _event("M", "process_name", pid, 0, name=f"run {pid}, {log.title}")
    yield _event("M", "thread_name", pid, 1, name="run")
    yield slice_of("gapless.run", log.verb, 1, log.start, log.end, totals)
    # Perfetto drops slices of one thread that overlap without nesting.
    rows = [
        (lane, row) for lane in LANES for row in rows_of([s for s in log.spans if s.lane == lane])
    ]
    for tid, (lane, row) in enumerate(rows, 2):
        yield _event("M", "thread_name", pid, tid, name=lane)
        yield _event("M", "thread_sort_index", pid, tid, sort_index=tid)
        for span in row:
            args = {"item": span.item} | ({"bytes": span.nbytes} if span.nbytes else {})
            yield slice_of("gapless.span", lane, tid, span.start, span.end, args)


def read(mark: Event, events: Sequence[Event]) -> tuple[list[RunLog], int]:
    """Return the runs, and how many earlier ones were not kept."""
    if (version := int(mark["args"]["version"])) != VERSION:
        raise ValueError(
            f"it is a gapless trace of version {version}, and this gapless reads "
            f"version {VERSION}. To read it, upgrade to the release that saved it"
        )
    logs = {e["pid"]: _log(e) for e in events if e.get("cat") == "gapless.run"}
    for event in events:
        if event.get("cat") == "gapless.span" and event["name"] in LANES:
            args = event["args"]
            span = Span(event["name"], int(args["item"]), *_times(event), int(args.get("bytes", 0)))
            logs[event["pid"]].spans.append(span)
    return sorted(logs.values(), key=lambda log: log.start), int(mark["args"]["omitted_runs"])


def _times(event: Event) -> tuple[float, float]:
    start, length = float(event["ts"]), float(event["dur"])
    if not math.isfinite(start + length):
        raise ValueError(f"an event has the time {event['ts']} and the length {event['dur']}")
    return start / 1e6, (start + max(0.0, length)) / 1e6


def _log(event: Event) -> RunLog:
    args, cut = event["args"], event["args"]["cutting"]

    def table(name: str, kind: Callable[[Any], float]) -> Any:
        return {lane: kind(args[name][lane]) for lane in LANES if lane in args[name]}

    return RunLog(
        printable(args["verb"]),
        printable(args["device"]),
        int(args["depth"]),
        *_times(event),
        workers=table("workers", int),
        cutting=None if cut is None else _cutting(cut),
        items=int(args["items"]),
        busy=table("busy", _seconds),
        nbytes=table("nbytes", int),
        waits=int(args["waits"]),
        waited=_seconds(args["waited"]),
        gil=table("gil", _seconds),
        forgotten=int(args["forgotten"]),
        batched=max(0, int(args.get("batched", 0))),
        graph=bool(args.get("graph", False)),
        live=bool(args.get("live", "read" in args["nbytes"])),
        refills=bool(args.get("refills", False)),
        why_host=printable(args["why_host"]) if args.get("why_host") else None,
    )


def _seconds(value: Any) -> float:
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"a run has a total of {value} seconds")
    return float(value)


def _cutting(cut: dict[str, Any]) -> Cutting:
    units = cut.get("units") or [1] * len(cut["chunk"])
    chunk, lengths, units, *storage = (
        [max(1, int(n)) for n in axes]
        for axes in (cut["chunk"], cut["lengths"], units, *cut["storage_chunks"])
    )
    if any(len(axes) != len(chunk) for axes in (lengths, units, *storage)):
        raise ValueError("a run's chunk, lengths and storage chunks differ in their axes")
    return Cutting(int(cut["chunks"]), int(cut["chunk_bytes"]), chunk, lengths, storage, units)
