"""The `resume` option: what makes two calls the same, and going on in an earlier run's drafts."""

import hashlib
import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from gapless._arrays import object_digests, planning
from gapless._arrays.call import ChunkedCall
from gapless._arrays.geometry import Plan
from gapless._arrays.operands import Operand
from gapless._arrays.outputs import NewOutput, Output
from gapless._arrays.recomputing import SavedWork
from gapless._arrays.runner import Runner
from gapless._arrays.targets import drafts_of
from gapless._arrays.tiles.groups import GroupPlan
from gapless._arrays.variation import CallState
from gapless._core.dtypes import Shape, native
from gapless._core.sizes import MIB, format_size
from gapless._core.spelling import option
from gapless._formats.stored import Box, StoredArray, files_in
from gapless._frameworks import leaves, tensors
from gapless._output.drafts import Address, Draft
from gapless._output.journal import CannotResume, Journal, without_secrets

_HASHING_STEP = 16 * MIB


def open_journal(runner: Runner, outputs: Mapping[Any, Output]) -> Journal:
    """Claim the outputs' drafts, and put into each what an earlier run of this call left."""
    call, drafts = runner.call, drafts_of(outputs)
    # guard: resume-is-refused-in-place
    if not outputs or len(drafts) < len(outputs):
        raise ValueError(
            f"{option('resume', True)} keeps its progress beside the output, so out must be a "
            'path, or a tuple or dict of paths. Pass one such as out="result.npy".'
        )
    # In one order however a dict was written, since the first draft holds the journal.
    keys = sorted(drafts, key=lambda key: str(drafts[key].target))
    home = drafts[keys[0]].target.path.parent
    out_axes = call.axes_of(outputs)
    saved = _saved_call(drafts[keys[0]])
    identity = {
        # guard: changed-input-is-not-resumed
        "inputs": [fingerprint(operand) for operand in call.inputs],
        "whole": _constants(call.constants, saved.get("whole")),
        # guard: change-behind-input-is-not-resumed
        "behind": _behind([*call.inputs, *call.wholes]),
        **_geometry(call.plan),
        "out": [[str(key), os.path.relpath(str(drafts[key].target), home)] for key in keys],
        "out_axis": [out_axes[key] for key in keys],
    }
    if steps := _saved_steps(saved, identity):
        _follow(call, steps)
        identity |= _geometry(call.plan)
    journal = Journal([drafts[key] for key in keys], identity, call.plan.count)
    try:
        addresses = dict(zip(keys, journal.load() or (), strict=False))
        arrays = {key: _saved(journal, drafts[key], address) for key, address in addresses.items()}
        if arrays and call.options.resume != "unchecked":
            # guard: changed-function-is-not-resumed
            _refuse_change(journal, call, SavedWork(runner, drafts, arrays, journal.done))
    except CannotResume as refusal:
        if not call.options.overwrite:
            _explain_unpacking(journal, refusal.saved_call, [*call.inputs, *call.wholes])
            _explain_files(journal, refusal.saved_call, call, drafts[keys[0]].journal)
            _explain_groups(journal, refusal.saved_call, call.plan)
            raise
        journal.forget()
        return journal
    for key, address in addresses.items():
        output = outputs[key]
        assert isinstance(output, NewOutput)
        if address.path.exists():
            output.go_on(drafts[key].take_over(address))
        else:
            output.result = arrays[key]
    return journal


def _saved_call(draft: Draft) -> dict[str, Any]:
    try:
        return dict(json.loads(draft.journal.read_bytes())["call"])
    except (OSError, ValueError, TypeError, LookupError):
        return {}  # `Journal.load` says what is wrong with it


def _saved_steps(saved: Mapping[str, Any], identity: dict[str, Any]) -> Any:
    """Return the chunk of an interrupted run, if it may be of the same call but for that."""
    now = json.loads(json.dumps(identity))
    alike = all(saved.get(key, now[key]) == now[key] for key in now.keys() - {"chunk"})
    return saved.get("chunk") if alike else None


def _follow(call: ChunkedCall, steps: Any) -> None:
    """What "auto" picks depends on the release, on `memory` and on `decode`."""
    plan, memory = call.plan, call.settings.memory
    if not isinstance(plan, GroupPlan):
        # guard: automatic-chunk-is-the-journals
        plan = planning.with_steps(call.plan, steps)
        needed = planning.chunk_bytes(call.inputs, plan.cuts, [cut.step for cut in plan.cuts])
    elif saved := call.grouping.as_saved(steps):
        plan, needed = saved
    else:
        return
    if call.options.memory is None or memory is None or needed <= memory:
        call.follow(plan)
    elif not call.options.overwrite:
        raise CannotResume(
            f"The interrupted run had chunks of {format_size(needed)}, which is more than "
            f"{option('memory', call.options.memory)}. Its work is kept. Pass more memory, at "
            f"least {option('memory', needed)}, or {option('overwrite', True)} to start afresh."
        )


def _saved(journal: Journal, draft: Draft, address: Address) -> StoredArray:
    """A run that was stopped while it published has moved some of its arrays to their paths."""
    try:
        array = address.attach() if address.path.exists() else draft.published(address.layout)
    except ValueError as error:
        raise journal.refusal(str(error).rstrip(".")) from None
    if array.shape != address.layout.shape:
        raise journal.refusal(f"{array.location} is not the array that it wrote")
    return array


def _refuse_change(journal: Journal, call: ChunkedCall, saved: SavedWork) -> None:
    start = CallState(call) if call.options.overwrite else None
    if (obstacle := saved.obstacle()) is None:
        return
    # A run that starts afresh must not begin with the state that the comparison has left.
    # guard: fresh-start-has-fresh-state
    is_fresh = start is not None and start.put_back() and not start.unknown
    harmless = f" If the difference is harmless, pass {option('resume', 'unchecked')}."
    if obstacle.cure is None:
        raise journal.refusal(obstacle.problem, harmless)
    afresh = f"pass {option('overwrite', True)} without {option('resume')} to start afresh"
    refusal = journal.refusal(obstacle.problem, harmless, f"{obstacle.cure}, or {afresh}.")
    raise refusal if is_fresh else ValueError(*refusal.args)


def _explain_unpacking(
    journal: Journal, saved_call: Mapping[str, Any], operands: Sequence[Operand]
) -> None:
    saved = [*saved_call.get("inputs", ()), *saved_call.get("whole", ())]
    for operand in operands:
        if operand.packed is not None and fingerprint(operand.packed) in saved:
            raise journal.refusal(
                f"it read the stored numbers of {operand.name}, which are now unpacked",
                f" To go on with the stored numbers, open it with {option('unpack', False)}.",
            ) from None


def _explain_files(
    journal: Journal, saved_call: Mapping[str, Any], call: ChunkedCall, record: Path
) -> None:
    """A journal has one hash for all of an input's files, but it is older than one that changed."""
    if not saved_call:
        return
    saved = [*saved_call.get("inputs", ()), *saved_call.get("whole", ())]
    operands = [*call.inputs, *call.wholes]
    changed = [one for one in operands if one.stamps() and fingerprint(one) not in saved]
    paths = [path for operand in changed for path in operand.paths]
    if saved_call.get("behind") not in (None, _behind(operands)):
        paths += [path for one in operands if one.stored for path in one.stored.behind]
    since = record.stat().st_mtime_ns
    for path in paths:
        files = files_in(path) if isinstance(path, Path) else []
        if any(file.stat().st_ctime_ns >= since for file in files):
            raise journal.refusal(
                f"an input has changed since: the size or time of {path} is another",
                ways="But it cannot be used with that file, even if the values are the same. "
                f"Pass {option('overwrite', True)} to start afresh. If an earlier step of the "
                "script writes that file, skip the step once the file exists, so that a later "
                "interruption can be resumed.",
            ) from None


def _explain_groups(journal: Journal, saved_call: Mapping[str, Any], plan: Plan) -> None:
    """These options show in a journal mainly by the groups that follow from them."""
    is_grouped = isinstance(plan, GroupPlan)
    then, now = saved_call.get("blend"), plan.blend if isinstance(plan, GroupPlan) else None
    if saved_call and then != now:
        raise journal.refusal(f"{option('blend')} was {then!r} and is now {now!r}") from None
    if saved_call and ("blend" in saved_call) != is_grouped:
        either = f"{option('batch')} or {option('finish')}"
        had = (
            f"no {either}, and this call has" if is_grouped else f"{either}, and this call has not"
        )
        raise journal.refusal(f"it had {had}") from None


def _behind(operands: Sequence[Operand]) -> str:
    stamps = [stamp for operand in operands for stamp in operand.stamps_behind()]
    return hashlib.sha256(b"".join(map(_version, stamps))).hexdigest()


def _version(stamp: os.stat_result) -> bytes:
    return f" {stamp.st_size} {stamp.st_mtime_ns} {stamp.st_ctime_ns}".encode()


def fingerprint(operand: Operand) -> dict[str, Any]:
    """Files are known by their sizes and times of change; anything else by all of its bytes."""
    digest, stamps = hashlib.sha256(), operand.stamps()
    if stamps is None:
        for box in _boxes(operand.shape, operand.dtype.itemsize):
            part = operand.host[box] if isinstance(operand.host, np.ndarray) else operand.array[box]
            digest.update(np.ascontiguousarray(part, native(operand.dtype)).view(np.uint8).data)
    else:
        digest.update(operand.position.encode(errors="backslashreplace"))
        for stamp in stamps:
            digest.update(_version(stamp))
    kind = "content" if stamps is None else "files"
    return {"shape": list(operand.shape), "dtype": operand.dtype.str, kind: digest.hexdigest()}


def _boxes(shape: Shape, itemsize: int) -> Iterator[Box]:
    """Cover an array in C order, in parts that fit in memory."""
    if not shape:
        yield ()
        return
    row = int(np.prod(shape[1:])) * itemsize
    step = max(1, _HASHING_STEP // max(1, row))
    for start in range(0, shape[0] if row else 0, step):
        rows = slice(start, min(start + step, shape[0]))
        for rest in _boxes(shape[1:], itemsize) if row > _HASHING_STEP else [()]:
            yield (rows, *rest)


def _constants(values: Sequence[Any], saved: Any) -> list[Any]:
    """An object goes by the hash of its plain pickle where the journal knows it by that."""
    found = [_constant(value, object_digests.digest) for value in values]
    if isinstance(saved, list):
        for place, (value, then) in enumerate(zip(values, saved, strict=False)):
            is_other = isinstance(then, str) and then != found[place]
            if is_other and then == _constant(value, object_digests.plain_digest):
                found[place] = then
    return found


def _constant(value: Any, digest: Callable[[Any], str]) -> Any:
    if leaves.on_gpu(value):
        value = Operand(value.get() if leaves.is_cupy(value) else value.detach().cpu(), "whole")
    if isinstance(value, Operand):
        return fingerprint(value)
    plain = value is None or isinstance(value, int | float | complex | str | bytes | Path)
    if plain:
        return without_secrets(repr(value))
    if tensors.is_module(value):
        return [
            [name, fingerprint(Operand(part.cpu(), name))]
            for name, part in value.state_dict().items()
        ]
    return digest(value)


def _geometry(plan: Plan) -> dict[str, Any]:
    if isinstance(plan, GroupPlan):
        return _geometry(plan.tiles) | {"blend": plan.blend, "chunk": plan.sizes}
    cuts = plan.cuts
    return {
        "axis": plan.axes,
        "halo": [[cut.low, cut.high] for cut in cuts],
        "boundary": plan.boundary,
        "tail": "pad" if cuts[0].padded else "short",
        "crop": plan.crop,
        "scale": [str(cut.scale) for cut in cuts],
        "chunk": [cut.step for cut in cuts],
    }
