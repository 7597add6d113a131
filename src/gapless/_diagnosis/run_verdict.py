"""What limits one of gapless's runs, in a line or two."""

from gapless._diagnosis.report import DOMINATES, Report
from gapless._diagnosis.runs import RunLog
from gapless._diagnosis.wording import format_time

BRIEF = 1e-3
"""An item's fixed cost is a large part of this."""
_BUSY = 0.75  # of the wall time

_READ_ARRAYS = "store the input on a faster disk"
# Only the stored bytes are read and uploaded.
_FASTER_CODED = {
    "read": "store the input with more compression, or on a faster disk",
    "upload": "store the input with more compression",
    "decode": "pass a larger chunk, or store the input in smaller blocks",
}
_FASTER = {
    "read": "speed up the source, or move its decoding into before, which can have workers",
    "before": "give before more workers, or move its work into fn",
    "upload": "upload fewer bytes (a narrower dtype), or from gl.pinned_empty's memory",
    "decode": "store the input as bitshuffle-LZ4 or Blosc-LZ4, which a GPU decodes, or use more "
    "cores",
    "compute": "speed up fn",
    "download": "have fn return fewer bytes",
    "after": "give after more workers, or move its work into fn",
    "write": "pass an out that is quicker to write: an existing array, or a less compressed file",
    "consumer": "speed up the loop's body, or move it into after, which can have workers",
}
# Where a verb or a device lacks what the usual advice names, or has more.
_FASTER_WITH = {
    ("read", "map"): _READ_ARRAYS,
    ("read", "reduce"): _READ_ARRAYS,
    ("upload", "cpu"): "give it fewer bytes to copy (a narrower dtype)",
    ("download", "map"): "have fn return fewer bytes, or pass an out that is quicker to write: "
    "an existing array, or one from gl.pinned_empty",
    ("compute", "reduce"): "speed up fn or combine",
    # These verbs have no loop of the user's. Between two chunks they check the cut.
    ("consumer", "map"): "pass a chunk of your own, for which the cut is not checked",
    ("consumer", "reduce"): "pass a chunk and a combine, for which the cut is not checked",
    ("consumer", "prefetch"): "speed up the loop's body, since its items are ready in time",
}


def keeps_up(log: RunLog, seconds: float) -> bool:
    """Tell whether work of that length leaves a run waiting for items that come by themselves."""
    return log.live and seconds < _BUSY * log.wall and log.wall > BRIEF * log.items


def advice(log: RunLog, stage: str) -> str:
    is_coded = log.decodes_on_card and log.busy.get("decode")
    if is_coded and stage in _FASTER_CODED and (stage == "decode" or log.verb in ("map", "reduce")):
        return f"To go faster, {_FASTER_CODED[stage]}."
    if stage == "read" and log.verb == "reduce" and log.cutting is None:  # it is over items
        return f"To go faster, {_FASTER[stage]}."
    special = _FASTER_WITH.get((stage, log.verb)) or _FASTER_WITH.get((stage, log.device))
    return f"To go faster, {special or _FASTER[stage]}."


def verdict(log: RunLog, report: Report) -> tuple[str, str]:
    """Return the bottleneck, and what to say of it."""
    stage = max(report.stages, key=report.load)
    if not report.findings and keeps_up(log, report.best):
        return "read", "The source sets the pace: every stage keeps up with it, with time to spare."
    if report.serial < report.wall / 2:
        return stage, f"The {stage} stage is the busiest, but mostly none is at work. {_idle(log)}"
    best, to_mend = format_time(report.best), stage
    if report.slowest > DOMINATES * report.serial:
        state = f"The {stage} stage is nearly all of the work, so overlap cannot help."
    elif report.slowest < DOMINATES * report.best and log.decodes_on_card and report.load("decode"):
        state = f"Decoding and fn take turns on the GPU. Full overlap would take {best}."
    elif report.slowest < DOMINATES * report.best and report.stages["consumer"]:
        other = "the check of the cut" if log.verb in ("map", "reduce") else "the loop's body"
        state = f"fn and {other} take turns on the calling thread, for {best} in all."
        to_mend = "consumer"
    else:
        state = f"The bottleneck is the {stage} stage. Full overlap would take {best}."
    # A finding's fix comes first, and may contradict what usually helps.
    return stage, state if report.findings else f"{state} {advice(log, to_mend)}"


def _idle(log: RunLog) -> str:
    if log.items > log.depth and log.wall < BRIEF * log.items:
        each = format_time(log.wall / log.items)
        fix = "use larger ones" + ", or pass batch" * (log.verb in ("stream", "prefetch"))
        return f"An item takes {each}, much of which is the same for any size: {fix}."
    return "The time goes to starting up, or to waiting for the source."
