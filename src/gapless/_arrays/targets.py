"""The `out` option: what it names, and whether writing there is safe for the inputs."""

import itertools
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gapless._arrays.geometry import Plan
from gapless._arrays.operands import Operand
from gapless._arrays.outlets import GivenOutlet, GrownOutlet, Outlet
from gapless._io import files


def parts_of(value: Any) -> dict[Any, Any]:
    """Return the parts of a result or an `out` by their keys. A single array has the key None."""
    if isinstance(value, Mapping):
        return dict(value)
    return dict(enumerate(value)) if isinstance(value, tuple | list) else {None: value}


def label(name: str, key: Any) -> str:
    return name if key is None else f"{name}[{key!r}]"


def outlets_for(out: Any, sources: Sequence[Operand]) -> dict[Any, Outlet]:
    """Check `out` against itself and against all that is read. Nothing is written yet."""
    outlets: dict[Any, Outlet] = {}
    paths: list[str] = []
    for key, target in parts_of(out).items():
        name = label("out", key)
        if isinstance(target, str | os.PathLike):
            store = files.create(target)
            _refuse_input_file(name, target, sources)
            if store.identity in paths:
                raise ValueError(
                    f"out names {os.fspath(target)!r} twice. Give each result its own."
                )
            paths.append(store.identity)
            outlets[key] = GrownOutlet(store)
        else:
            outlets[key] = GivenOutlet(_writable(Operand(target, name)))
    for first, second in itertools.combinations(given(outlets).values(), 2):
        if first.overlaps(second):
            raise ValueError(
                f"{first.name} and {second.name} overlap. Give each result its own array."
            )
    return outlets


def given(outlets: Mapping[Any, Outlet]) -> dict[Any, Operand]:
    return {key: one.operand for key, one in outlets.items() if isinstance(one, GivenOutlet)}


def overwritten(
    outlets: Mapping[Any, Outlet],
    out_axes: Mapping[Any, Sequence[int]],
    inputs: Sequence[Operand],
    wholes: Sequence[Operand],
    plan: Plan,
) -> list[Operand]:
    """Return the inputs that results replace in place. Any other overlap is refused."""
    found = []
    for (key, out), source in itertools.product(given(outlets).items(), [*inputs, *wholes]):
        if not out.overlaps(source):
            continue
        if source in wholes or out.identity != source.identity:
            problem = f"overlaps {source.name} without being the very array that is cut"
        elif any(cut.scale != 1 for cut in plan.cuts):
            problem = f"is {source.name}, which cannot hold results at a scale other than 1"
        elif plan.tiled and (
            plan.has_halo or (plan.trims and plan.boundary not in (None, "constant"))
        ):
            problem = f"is {source.name}, and tiles would overwrite their neighbours' halos"
        elif any((a - b) % len(out.shape) for a, b in zip(out_axes[key], plan.axes, strict=True)):
            problem = f"is {source.name}, but out_axis is not axis"
        else:
            found.append(source)
            continue
        raise ValueError(f"{out.name} {problem}. Pass a separate array as out, or leave it unset.")
    return found


def _writable(out: Operand) -> Operand:
    host = out.host
    if isinstance(host, np.ndarray):
        repeats = host.size and any(
            n > 1 and not s for n, s in zip(host.shape, host.strides, strict=True)
        )
        writable = host.flags.writeable and not repeats
    else:
        read_only = getattr(out.array, "read_only", False)
        file_mode = getattr(getattr(out.array, "file", None), "mode", None)
        writable = hasattr(out.array, "__setitem__") and not read_only and file_mode != "r"
    if not writable:
        raise ValueError(f"{out.name} is read-only. Pass an array that can be written, or a path.")
    return out


def _refuse_input_file(name: str, path: Any, sources: Sequence[Operand]) -> None:
    inode = files.inode(path)
    for source in sources:
        if inode is not None and inode == source.file:
            raise ValueError(
                f"{name}={os.fspath(path)!r} is the file that {source.name} is read from. "
                "Pass another path."
            )
