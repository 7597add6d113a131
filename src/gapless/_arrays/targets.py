"""The `out` option: what it names, and whether writing there is safe for the inputs."""

import dataclasses
import itertools
import os
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from gapless._arrays import input_files
from gapless._arrays.deferred import DeferredOutput
from gapless._arrays.geometry import Plan, lengths_along, resized
from gapless._arrays.operands import Operand
from gapless._arrays.outputs import ExistingOutput, NewOutput, Output
from gapless._core.dtypes import Array, Shape
from gapless._formats.carrying import Carried
from gapless._formats.stored import package_of
from gapless._output.drafts import Draft

# To stop at once would leave a part of the array as it was, and nobody would know which.
OVERWRITTEN = (
    "This showed only after the first write in place, so the run went on to its end. The array now "
    "holds what that chunk gives, which is wrong near some cuts."
)


def parts_of(value: Any) -> dict[Any, Any]:
    """Return the parts of a result or an `out` by their keys. A single array has the key None."""
    if isinstance(value, Mapping):
        return dict(value)
    return dict(enumerate(value)) if isinstance(value, tuple | list) else {None: value}


def like(out: Any, results: Mapping[Any, Any]) -> Any:
    """Return `out` with each of its paths replaced by the array that is there now."""
    if all(results[key] is part for key, part in parts_of(out).items()):
        return out
    if isinstance(out, Mapping):
        return dict(results)
    if isinstance(out, tuple | list):
        return getattr(out, "_make", type(out))(results.values())
    return results[None]


def has_path(out: Any) -> bool:
    return any(isinstance(target, str | os.PathLike) for target in parts_of(out).values())


def label(name: str, key: Any) -> str:
    return name if key is None else f"{name}[{key!r}]"


def outputs_for(out: Any, sources: Sequence[Operand]) -> dict[Any, Output]:
    """Check `out` against itself and against all that is read. Nothing is written yet."""
    outputs: dict[Any, Output] = {}
    for key, target in parts_of(out).items():
        name = label("out", key)
        if isinstance(target, str | os.PathLike):
            draft = Draft(target)
            # guard: inputs-file-is-refused-as-out
            _refuse_input_file(name, draft, sources)
            _refuse_repeat(draft, outputs)
            if draft.replaces:
                draft.spare(input_files.read_among(draft.format.companions(), sources))
            outputs[key] = NewOutput(draft)
        else:
            outputs[key] = _existing(_writable(Operand(target, name, written=True)), sources)
    for first, second in itertools.combinations(given(outputs).values(), 2):
        if first.overlaps(second):
            raise ValueError(
                f"{first.name} and {second.name} overlap. Give each result its own array."
            )
    return outputs


def _existing(out: Operand, sources: Sequence[Operand]) -> ExistingOutput:
    # An overlap in plain sight is work in place, or is refused.
    hidden = (one for one in sources if (one.is_opaque or out.is_opaque) and not out.overlaps(one))
    # guard: out-behind-a-wrapper-is-written-last
    if any(source.may_overlap(out) for source in hidden):
        return DeferredOutput(out)
    return ExistingOutput(out)


def given(outputs: Mapping[Any, Output]) -> dict[Any, Operand]:
    return {key: one.operand for key, one in outputs.items() if isinstance(one, ExistingOutput)}


def drafts_of(outputs: Mapping[Any, Output]) -> dict[Any, Draft]:
    stores = {key: getattr(output, "store", None) for key, output in outputs.items()}
    return {key: store for key, store in stores.items() if isinstance(store, Draft)}


def reading(sources: Sequence[Operand]) -> AbstractContextManager[None]:
    """Keep other runs from adding their results to the very files that these are read from."""
    if not (paths := {path for source in sources for path in source.files}):
        return nullcontext()
    from gapless._formats import table  # slow to import

    return table.while_read(paths)


def prepare_drafts(
    outputs: Mapping[Any, Output],
    out_axes: Mapping[Any, Shape],
    first: Operand,
    plan: Plan,
    journalled: bool,
) -> None:
    """Tell each draft what its result may keep of the first input's axes."""
    for key, draft in drafts_of(outputs).items():
        wanted = "spacing" in draft.format.options
        draft.expect(_carried(first, plan, out_axes[key]) if wanted else None, journalled)


def _carried(first: Operand, plan: Plan, out_axes: Shape) -> Carried | None:
    metadata, shape = first.metadata, first.shape
    names = metadata.axes or ()
    # Results that are joined along fewer axes than were cut are a table, not a picture.
    if len(set(names)) != len(shape) or len(out_axes) != len(plan.axes):
        return None
    for axis, cut in zip(plan.axes, plan.cuts, strict=True):
        # guard: spacing-follows-scale
        metadata = metadata.scaled(names[axis], cut.scale)
    scaled = resized(shape, plan.axes, [cut.scaled(cut.length) for cut in plan.cuts])
    return Carried(dataclasses.replace(metadata, attrs={}), scaled, plan.axes, out_axes)


def storage_grains(
    outputs: Mapping[Any, Output], out_axes: Mapping[Any, Sequence[int]], plan: Plan
) -> list[list[int]]:
    """Return, for each `out` that has storage chunks, the input lengths that fill whole ones."""
    storage = {key: out.storage for key, out in given(outputs).items()}
    for key, draft in drafts_of(outputs).items():
        asked = draft.format.storage_chunk(plan.ndim or 0)
        storage[key] = asked or draft.format.request.chunks
    grains = []
    for key, chunk in storage.items():
        axes = out_axes[key]
        if chunk and len(axes) == len(plan.cuts) and None not in lengths_along(chunk, axes):
            pairs = zip(axes, plan.cuts, strict=True)
            grains.append([(chunk[axis] / cut.scale).numerator for axis, cut in pairs])
    return grains


def overwritten(
    outputs: Mapping[Any, Output],
    out_axes: Mapping[Any, Sequence[int]],
    inputs: Sequence[Operand],
    wholes: Sequence[Operand],
    plan: Plan,
) -> list[Operand]:
    """Return the inputs that results replace in place. Any other overlap is refused."""
    found = []
    for (key, out), source in itertools.product(given(outputs).items(), [*inputs, *wholes]):
        if not out.overlaps(source):
            continue
        # guard: any-other-overlap-is-refused
        if source in wholes or out.identity != source.identity:
            problem = f"overlaps {source.name} without being the very array that is cut"
        # guard: scale-is-refused-in-place
        elif any(cut.scale != 1 for cut in plan.cuts):
            problem = f"is {source.name}, which cannot hold results at a scale other than 1"
        # guard: tiles-with-halo-are-refused-in-place
        elif plan.tiled and plan.looks_around:
            problem = f"is {source.name}, and tiles would overwrite their neighbours' halos"
        elif [a % len(out.shape) for a in out_axes[key]] != [a % len(out.shape) for a in plan.axes]:
            problem = f"is {source.name}, but out_axis is not axis"
        else:
            found.append(source)
            continue
        raise ValueError(f"{out.name} {problem}. Pass a separate array as out, or leave it unset.")
    return found


def _overlaps_itself(array: Array) -> bool:
    """No slice or transpose of an ordinary array has a step shorter than all finer ones reach."""
    reach = array.itemsize
    for step, length in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if length > 1 and step < reach:
            return bool(array.size)
        reach += step * (length - 1)
    return False


def _writable(out: Operand) -> Operand:
    host = out.host
    if isinstance(host, np.ndarray):
        if host.flags.writeable and _overlaps_itself(host):
            raise ValueError(
                f"{out.name} is read-only in effect: it has several elements in one place, as a "
                "broadcast or a sliding window does. Pass a copy, or a path."
            )
        # Such a tensor's values are not those in its memory, so `host` is a copy of them.
        lazy = out.is_tensor and (out.array.is_conj() or out.array.is_neg())
        writable = host.flags.writeable and not lazy
    else:
        read_only = getattr(out.array, "read_only", False)
        file_mode = getattr(getattr(out.array, "file", None), "mode", None)
        writable = hasattr(out.array, "__setitem__") and not read_only and file_mode != "r"
    if not writable:
        raise ValueError(f"{out.name} is read-only. Pass an array that can be written, or a path.")
    # A lazy DataArray may be a copy that was made for the results, and holds them as xarray does.
    # guard: lazy-out-is-refused
    if host is None and package_of(out.array) == "dask" and (files := out.files):
        raise ValueError(
            f"{out.name} is a lazy {type(out.array).__name__}, which would keep the results in "
            f"memory and leave {files[0]} as it is. Pass a path, or an array that you opened for "
            "writing with zarr, h5py or netCDF4. For results in memory, leave out unset."
        )
    return out


def _refuse_input_file(name: str, draft: Draft, sources: Sequence[Operand]) -> None:
    for source in sources:
        if input_files.is_replaced(source, draft.format, draft.named):
            raise ValueError(
                f"{name}={str(draft.target)!r} is the file that {source.name} is read from. "
                f"Pass {draft.format.other_targets}."
            )


def _refuse_repeat(draft: Draft, outputs: Mapping[Any, Output]) -> None:
    for other in drafts_of(outputs).values():
        if draft.format.may_write(other.target) or other.format.may_write(draft.target):
            raise ValueError(f"out names {str(other.target)!r} twice. Give each result its own.")
