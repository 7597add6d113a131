"""The report on gapless's own runs: a pure function of their logs."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from gapless._core.sizes import MIB, format_size
from gapless._core.spans import STAGES
from gapless._diagnosis.chunk_advice import aligned, coarser, finer, spelled
from gapless._diagnosis.intervals import covered
from gapless._diagnosis.report import Finding, Report, ranked, summed
from gapless._diagnosis.run_verdict import BRIEF, advice, keeps_up, verdict
from gapless._diagnosis.runs import ISSUE, RunLog
from gapless._diagnosis.wording import format_time, plural

_NOTABLE = 0.15  # of the wall time
_FEW, _ENOUGH, _MANY = 8, 16, 32  # chunks
_WAITING = 2  # items that a line holds back from `fn`, so that their uploads are early
_CALLBACKS = ("before", "after")
_LARGE = 4 * MIB  # a chunk whose fixed cost no longer shows
_NO_ITEM = "No item went through."


def report_on(logs: Sequence[RunLog], omitted: int = 0) -> Report:
    """Report on a trace's runs. `omitted` earlier ones were not kept."""
    if not logs:
        nothing = "Nothing was traced: no map, reduce, stream or prefetch started meanwhile."
        return Report("trace", nothing, stages=dict.fromkeys(STAGES, 0.0))
    parts = [_report(log) for log in logs]
    if len(parts) == 1:
        return parts[0]
    parts = [replace(p, title=f"run {omitted + n}, {p.title}") for n, p in enumerate(parts, 1)]
    wall = covered((log.start, log.end) for log in logs)
    # Runs that went on side by side lost the same time.
    share = wall / sum(part.wall for part in parts) if wall else 0.0
    total = Report(
        f"the last {len(parts):,} of {len(parts) + omitted:,} runs" if omitted else "trace",
        _NO_ITEM,
        wall,
        min(wall, share * sum(part.best for part in parts)),
        stages=summed(part.stages for part in parts),
        nbytes=summed(part.nbytes for part in parts),
        counts={"runs": len(parts)} | summed(part.counts for part in parts),
        findings=ranked(_pooled(parts, omitted, share)),
        parts=parts,
    )
    if not any(part.bottleneck for part in parts):
        return total
    stage = max(STAGES, key=lambda stage: sum(part.load(stage) for part in parts))
    state = f"The bottleneck is the {stage} stage. At best this takes {format_time(total.best)}."
    if not total.findings:
        state += " " + advice(max(logs, key=lambda log: log.busy.get(stage, 0.0)), stage)
    return replace(total, bottleneck=stage, verdict=state)


def _pooled(parts: list[Report], omitted: int, share: float) -> Iterator[Finding]:
    """Give each code once, with the evidence of the run where it cost most."""
    found: dict[str, list[tuple[int, Finding]]] = {}
    for number, part in enumerate(parts, omitted + 1):
        for finding in part.findings:
            found.setdefault(finding.code, []).append((number, finding))
    for cases in found.values():
        number, worst = max(cases, key=lambda case: case[1].cost)
        others = len({case[0] for case in cases}) - 1
        where = f"Run {number}" + (f" and {plural(others, 'other')}" if others else "")
        # Two findings of one code in one run are two views of the same time.
        by_run = {run: each.cost for run, each in sorted(cases, key=lambda case: case[1].cost)}
        cost = share * sum(by_run.values())
        yield replace(worst, message=f"{where}: {worst.message}", cost=cost)


def _report(log: RunLog) -> Report:
    stages = {stage: log.busy.get(stage, 0.0) for stage in STAGES}
    # One chunk has one reader, however many there are.
    threads = log.workers | ({"read": 1, "decode": 1} if log.items == 1 else {})
    workers = {stage: n for stage, n in threads.items() if n > 1 and stages.get(stage)}
    report = Report(
        log.title, _NO_ITEM, log.wall, stages=stages, workers=workers, nbytes=log.nbytes
    )
    if not log.items or not report.slowest:
        return report
    # `fn` and the consumer take turns on the calling thread.
    caller = log.busy.get(ISSUE, stages["compute"]) + stages["consumer"]
    stream = stages["compute"] + stages["decode"] * log.decodes_on_card
    best = min(log.wall, max(report.slowest, caller, stream))
    many = "groups" if log.verb == "map" else "batches"
    counts = {"items": log.batched, many: log.items} if log.batched else {"items": log.items}
    report = replace(report, best=best, counts=counts)
    report = replace(report, findings=ranked(f for rule in _RULES for f in rule(log, report)))
    bottleneck, line = verdict(log, report)
    if log.why_host is not None:
        line += f" Chunks are decoded on the host: {log.why_host}."
    return replace(report, bottleneck=bottleneck, verdict=line)


def _saving(report: Report, seconds: float, *mended: str) -> float:
    """Cut `seconds` down to what could be saved. Other stages than `mended` keep their work."""
    floor = max((report.load(stage) for stage in STAGES if stage not in mended), default=0.0)
    # guard: run-cost-stays-within-what-can-be-saved
    return max(0.0, min(seconds, report.wall - floor))


def _refilled_source(log: RunLog, report: Report) -> Iterator[Finding]:
    if log.refills:
        yield Finding(
            "refilled-source",
            "The source or `before` reuses a buffer inside an object that is not copied, so it "
            "waits until each item is done with that object.",
            "Yield the array itself, bare or in a tuple, a dict or a dataclass, or give each "
            "object a copy.",
            max(0.0, min(log.wall, report.serial) - report.best),
        )


def _shallow_line(log: RunLog, report: Report) -> Iterator[Finding]:
    if log.refills:
        return  # no depth would help
    if log.batched and log.depth > 1 and report.workers:
        return  # several workers share one batch
    # No more than `depth` stages and workers have an item at once.
    least = min(log.wall, report.serial / max(1, log.depth))
    if log.items <= log.depth or least - report.best <= _NOTABLE * log.wall or keeps_up(log, least):
        return
    lost = min(log.wall, report.serial) - report.best
    # The automatic depth is small too where results go to files, or items may be dropped.
    enough = math.ceil(report.serial / report.best) + _WAITING
    fix = f"Pass depth={enough}, if memory and latency allow that many items in flight."
    if log.depth == 1:
        yield Finding("plain-loop", "depth=1 runs one stage at a time.", fix, lost)
    else:
        few = f"A depth of {log.depth} is too few items for every stage and worker to have one."
        yield Finding("small-depth", few, fix, lost)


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
            _saving(report, log.waited),
        )


def _launch_bound(log: RunLog, report: Report) -> Iterator[Finding]:
    issue, each = log.busy.get(ISSUE, 0.0), log.nbytes.get("upload", 0) / log.items
    if not log.device.startswith("cuda") or log.verb not in ("map", "stream") or _hogs(log):
        return
    # A stream that is behind its launches is busy for longer than they took.
    keeps_pace = report.stages["compute"] < (1 + _NOTABLE) * issue
    if log.items >= _MANY and 0 < each < MIB and issue > log.wall / 3 and keeps_pace:
        batch = "a larger batch" if log.batched else "batch=64 or more, if fn can take a stack"
        graph = "" if log.graph else ", or graph=True to launch all of fn's kernels at once"
        yield Finding(
            "launch-bound",
            f"fn takes {format_time(issue / log.items)} to launch its work on "
            f"{format_size(round(each))}, and the GPU is through as soon as fn is.",
            f"Pass {batch}{graph}.",
            _saving(report, issue, "upload", "compute", "download"),
        )


def _hogs(log: RunLog) -> dict[str, float]:
    # A thread that only waited for the GIL is now and then taken for its holder.
    least = max(0.05, 0.25 * log.wall, 0.75 * max(log.gil.values(), default=0.0))
    return {stage: held for stage, held in log.gil.items() if held > least}


def _gil_bound(log: RunLog, report: Report) -> Iterator[Finding]:
    # Waits for the GIL are part of the time of every stage that runs Python.
    on_card = ("compute",) if log.device.startswith("cuda") else ()
    slowed = set(STAGES) - {"upload", "download", *on_card}
    for stage, held in _hogs(log).items():
        yield Finding(
            "gil-bound",
            f"The {stage} stage held Python's global lock (the GIL) for about {format_time(held)} "
            f"of {format_time(log.wall)}. Other threads wait milliseconds each time they need it, "
            "and more workers cannot help.",
            "Do that stage's work in NumPy, in Numba with nogil=True, or in a process pool.",
            _saving(report, held, *slowed),
        )


def _slow_callback(log: RunLog, report: Report) -> Iterator[Finding]:
    stage = max(STAGES, key=report.load)
    if stage not in _CALLBACKS or stage in _hogs(log) or log.depth == 1 or log.refills:
        return
    if keeps_up(log, report.slowest):
        return
    workers = log.workers.get(stage, 1)
    rest = max(report.load(other) for other in STAGES if other != stage)
    items = log.batched or log.items
    each = report.stages[stage] / items
    if report.slowest - rest > 2 * _NOTABLE * log.wall and each > BRIEF and items > workers:
        enough = math.ceil(report.stages[stage] / max(rest, report.slowest / 4))
        # One number would go to the other callback too, which may need its items in order.
        pair = tuple(enough if s == stage else log.workers.get(s, 1) for s in _CALLBACKS)
        both = all(report.stages[callback] for callback in _CALLBACKS)
        yield Finding(
            "slow-callback",
            f"The {stage} callback takes {format_time(each)} an item on "
            f"{plural(workers, 'worker')}, and the other stages wait for it.",
            f"Pass workers={pair if both else enough}, if it may run on several items at once.",
            _saving(report, report.slowest - max(rest, report.stages[stage] / enough), stage),
        )


def _small_chunks(log: RunLog, report: Report) -> Iterator[Finding]:
    cut = log.cutting
    if cut is None or cut.chunks < _MANY or cut.chunk_bytes >= MIB:
        return
    if report.slowest / log.items < BRIEF:
        yield Finding(
            "small-chunks",
            f"{cut.chunks:,} chunks of {format_size(cut.chunk_bytes)} took "
            f"{format_time(log.wall / log.items)} each, much of which is the same for any size.",
            _larger(coarser(cut, _LARGE)),
            _saving(report, log.wall),
        )


def _few_chunks(log: RunLog, report: Report) -> Iterator[Finding]:
    cut, lost = log.cutting, min(log.wall, report.serial) - report.best
    if cut is None or cut.chunks >= _FEW or log.depth == 1 or lost <= _NOTABLE * log.wall:
        return
    # Chunks of a brief run would lose to their fixed cost what they gained.
    if report.slowest > _ENOUGH * BRIEF and (chunk := finer(cut, _ENOUGH)) != cut.chunk:
        yield Finding(
            "few-chunks",
            f"The work is cut into {plural(cut.chunks, 'chunk')}. Stages overlap only on "
            "different chunks, so for much of the run one works alone.",
            f"Pass a smaller chunk, such as chunk={spelled(chunk)}.",
            lost,
        )


def _storage_chunks(log: RunLog, report: Report) -> Iterator[Finding]:
    if (cut := log.cutting) is None:
        return
    for storage in cut.storage_chunks:
        axes = list(zip(cut.chunk, storage, cut.lengths, strict=True))
        reads = math.prod(_reads(*axis) for axis in axes)
        if reads > 1.1:
            rereading = (report.load("read") + report.load("decode")) * (1 - 1 / reads)
            yield Finding(
                "storage-chunks",
                f"chunk={spelled(cut.chunk)} cuts across storage chunks of {spelled(storage)}, "
                f"so each of those is read {reads:.1f} times.",
                _larger(aligned(cut)),
                _saving(report, rereading, "read", "decode"),
            )
            return


def _larger(chunk: list[int]) -> str:
    return f"Pass chunk={spelled(chunk)}. If you pass memory, allow for several such chunks."


def _reads(step: int, size: int, length: int) -> float:
    """Return how often a storage chunk is read, on average, along one axis."""
    if min(step, size, length) < 1:
        return 1.0
    # Each cut that misses a border of the storage chunks adds one read.
    misses = (length - 1) // step - (length - 1) // math.lcm(step, size)
    return 1 + misses / math.ceil(length / size)


_RULES: tuple[Callable[[RunLog, Report], Iterator[Finding]], ...] = (
    _refilled_source,
    _shallow_line,
    _launch_bound,
    _fn_waits,
    _gil_bound,
    _slow_callback,
    _small_chunks,
    _few_chunks,
    _storage_chunks,
)
