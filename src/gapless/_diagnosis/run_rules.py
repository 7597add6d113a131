"""The report on gapless's own runs: a pure function of their logs."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from gapless._core.sizes import MIB, format_size
from gapless._core.spans import STAGES
from gapless._diagnosis.intervals import covered
from gapless._diagnosis.report import Finding, Report, ranked, summed
from gapless._diagnosis.runs import ISSUE, RunLog
from gapless._diagnosis.wording import format_time, plural

_DOMINATES = 0.85  # of the serial sum
_NOTABLE = 0.15  # of the wall time
_MANY, _FEW = 32, 8  # chunks
_BRIEF = 1e-3  # an item's fixed cost is a large part of this

_FASTER = {
    "read": "a faster source, or decoding moved from it into before",
    "before": "more workers for before, or its work moved into fn",
    "upload": "fewer bytes (a narrower dtype), or an input from gl.pinned_empty",
    "compute": "a faster fn",
    "download": "fewer bytes, or an out that already exists or is from gl.pinned_empty",
    "after": "more workers for after, or its work moved into fn",
    "write": "a faster disk, or less compression",
    "consumer": "the loop's body moved into after, where it can have workers",
}


def report_on(logs: Sequence[RunLog], omitted: int = 0) -> Report:
    """Report on a trace's runs. `omitted` earlier ones were not kept."""
    if not logs:
        verdict = "Nothing was traced: no map, reduce, stream or prefetch started meanwhile."
        return Report("trace", verdict, stages=dict.fromkeys(STAGES, 0.0))
    parts = [_report(log) for log in logs]
    if len(parts) == 1:
        return parts[0]
    parts = [replace(p, title=f"run {omitted + n}, {p.title}") for n, p in enumerate(parts, 1)]
    loads = summed({stage: part.load(stage) for stage in STAGES} for part in parts)
    bottleneck = max(loads, key=loads.__getitem__)
    wall = covered((log.start, log.end) for log in logs)
    best = min(wall, sum(part.best for part in parts))
    return Report(
        f"the last {len(parts):,} of {len(parts) + omitted:,} runs" if omitted else "trace",
        f"The bottleneck is {bottleneck}. At best the runs would take {format_time(best)}.",
        wall,
        best,
        bottleneck,
        stages=summed(part.stages for part in parts),
        nbytes=summed(part.nbytes for part in parts),
        counts={"runs": len(parts)} | summed(part.counts for part in parts),
        findings=ranked(_pooled(parts, omitted)),
        parts=parts,
    )


def _pooled(parts: list[Report], omitted: int) -> Iterator[Finding]:
    """Give each code once, with the evidence of the run where it cost most."""
    found: dict[str, list[tuple[int, Finding]]] = {}
    for number, part in enumerate(parts, omitted + 1):
        for finding in part.findings:
            found.setdefault(finding.code, []).append((number, finding))
    for cases in found.values():
        number, worst = max(cases, key=lambda case: case[1].cost)
        others = len({case[0] for case in cases}) - 1
        where = f"Run {number}" + (f" and {plural(others, 'other')}" if others else "")
        cost = sum(finding.cost for _, finding in cases)
        yield replace(worst, message=f"{where}: {worst.message}", cost=cost)


def _report(log: RunLog) -> Report:
    stages = {stage: log.busy.get(stage, 0.0) for stage in STAGES}
    workers = {stage: n for stage, n in log.workers.items() if n > 1 and stages.get(stage)}
    report = Report(log.title, "", log.wall, stages=stages, workers=workers, nbytes=log.nbytes)
    if not report.slowest:
        return replace(report, verdict="No item went through.")
    # `fn` and the consumer take turns on the calling thread.
    caller = log.busy.get(ISSUE, stages["compute"]) + stages["consumer"]
    report = replace(
        report,
        best=min(log.wall, max(report.slowest, caller)),
        bottleneck=max(stages, key=report.load),
        counts={"items": log.items},
    )
    findings = ranked(finding for rule in _RULES for finding in rule(log, report))
    return replace(report, verdict=_verdict(report), findings=findings)


def _verdict(report: Report) -> str:
    stage = report.bottleneck
    assert stage is not None
    if report.serial < report.wall / 2:
        return (
            f"The busiest stage is {stage}, but most of the time none was at work. It went on "
            "waiting for the source, on starting up, or on each item's fixed cost."
        )
    if report.slowest > _DOMINATES * report.serial:
        state = f"One stage, {stage}, is nearly all of the work, so overlap cannot help."
    else:
        state = f"The bottleneck is {stage}. Full overlap would take {format_time(report.best)}."
    return f"{state} Going faster than that takes {_FASTER[stage]}."


def _plain_loop(log: RunLog, report: Report) -> Iterator[Finding]:
    lost = min(report.wall, report.serial) - report.best
    if log.depth == 1 and log.items > 1 and lost > _NOTABLE * report.wall:
        yield Finding(
            "plain-loop",
            "depth=1 runs one stage at a time.",
            "Leave depth out, or make it at least 3.",
            lost,
        )


def _fn_waits(log: RunLog, report: Report) -> Iterator[Finding]:
    # The simulator's kernels are host code, and a callback that holds the GIL slows every call.
    if not log.device.startswith("cuda") or _hogs(log):
        return
    # The first calls may be compiling.
    if log.waits > max(2, log.items / 2) and log.waited > _NOTABLE * log.wall:
        yield Finding(
            "fn-waits",
            f"In {log.waits:,} of {log.items:,} calls fn held the calling thread, for "
            f"{format_time(log.waited / log.waits)} on average, and left the GPU nothing to do. "
            "It waits for the GPU, or its Python takes longer than its kernels.",
            "Take .item(), .get(), float(), print and boolean masks out of fn; "
            "move host work into before or after.",
            min(log.waited, log.wall - report.slowest),
        )


def _hogs(log: RunLog) -> dict[str, float]:
    # A thread that only waited for the GIL is now and then taken for its holder.
    least = max(0.05, 0.25 * log.wall, 0.75 * max(log.gil.values(), default=0.0))
    return {stage: held for stage, held in log.gil.items() if held > least}


def _gil_bound(log: RunLog, report: Report) -> Iterator[Finding]:
    for stage, held in _hogs(log).items():
        yield Finding(
            "gil-bound",
            f"{stage} held the GIL for about {format_time(held)} of {format_time(log.wall)}. "
            "Other threads wait milliseconds each time they need it, and more workers cannot help.",
            f"Do the work of {stage} in NumPy, in Numba with nogil=True, or in a process pool.",
            min(held, log.wall),
        )


def _slow_callback(log: RunLog, report: Report) -> Iterator[Finding]:
    stage = report.bottleneck
    if stage not in ("before", "after") or stage in _hogs(log) or log.depth == 1:
        return
    workers = log.workers.get(stage, 1)
    rest = max(report.load(other) for other in STAGES if other != stage)
    each = report.stages[stage] / max(1, log.items)
    if report.slowest - rest > 2 * _NOTABLE * log.wall and each > _BRIEF and log.items > workers:
        enough = math.ceil(report.stages[stage] / max(rest, report.slowest / 4))
        yield Finding(
            "slow-callback",
            f"{stage} takes {format_time(each)} an item on {plural(workers, 'worker')}, "
            "and the other stages wait for it.",
            f"Pass workers={enough}, if {stage} may run on several items at once.",
            report.slowest - rest,
        )


def _small_chunks(log: RunLog, report: Report) -> Iterator[Finding]:
    cut = log.cutting
    if cut is None or cut.chunks < _MANY or cut.chunk_bytes >= MIB or not log.items:
        return
    if report.slowest / log.items < _BRIEF:
        yield Finding(
            "small-chunks",
            f"{cut.chunks:,} chunks of {format_size(cut.chunk_bytes)} took "
            f"{format_time(log.wall / log.items)} each, much of which is the same for any size.",
            "Leave chunk out, or make it several MiB.",
            log.wall - report.slowest,
        )


def _few_chunks(log: RunLog, report: Report) -> Iterator[Finding]:
    cut, lost = log.cutting, min(report.wall, report.serial) - report.best
    if cut and cut.chunks < _FEW and log.depth > 1 and lost > max(2 * _BRIEF, _NOTABLE * log.wall):
        yield Finding(
            "few-chunks",
            f"With {plural(cut.chunks, 'chunk')}, much of the run is the line filling and "
            "draining, when stages have nothing to overlap with.",
            "Pass a smaller chunk, so that there are 16 or more.",
            lost,
        )


def _storage_chunks(log: RunLog, report: Report) -> Iterator[Finding]:
    if (cut := log.cutting) is None:
        return
    for storage in cut.storage_chunks:
        axes = list(zip(cut.chunk, storage, cut.lengths, strict=True))
        reads = math.prod(_reads(*axis) for axis in axes)
        if reads > 1.1:
            aligned = [size * max(1, round(step / size)) for step, size, _ in axes]
            yield Finding(
                "storage-chunks",
                f"chunk={_spelled(cut.chunk)} cuts across storage chunks of {_spelled(storage)}, "
                f"so each of those is read {reads:.1f} times.",
                f"Leave chunk out, or pass chunk={_spelled(aligned)}.",
                report.load("read") * (1 - 1 / reads),
            )
            return


def _reads(step: int, size: int, length: int) -> float:
    """Return how often a storage chunk is read, on average, along one axis."""
    if min(step, size, length) < 1:
        return 1.0
    # Each cut that misses a border of the storage chunks adds one read.
    misses = (length - 1) // step - (length - 1) // math.lcm(step, size)
    return 1 + misses / math.ceil(length / size)


def _spelled(lengths: list[int]) -> str:
    return str(lengths[0] if len(lengths) == 1 else tuple(lengths))


_RULES: tuple[Callable[[RunLog, Report], Iterator[Finding]], ...] = (
    _plain_loop,
    _fn_waits,
    _gil_bound,
    _slow_callback,
    _small_chunks,
    _few_chunks,
    _storage_chunks,
)
