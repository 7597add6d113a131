"""NeXus: which dataset a file is about, and what its axes are."""

import contextlib
import posixpath
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from gapless._formats.hdf5.files import library, open_file
from gapless._formats.hdf5.listing import link_out
from gapless._formats.labels import readable
from gapless._formats.metadata import Metadata

_FRAMES = re.compile(r"data_(\d{6})")  # the links of an Eiger master
_SETTINGS = "entry/instrument/detector/detectorSpecific/"
_DEEPEST = 8  # links may lead in a circle


def text(node: Any, key: str) -> str | None:
    value = readable(node.attrs.get(key))
    return value if isinstance(value, str) else None


def node_at(file: Any, name: str) -> Any:
    """Return None where a name leads nowhere, in a circle, or out of a file behind a URL."""
    with contextlib.suppress(RuntimeError):
        return None if link_out(file, name) else file.get(name or "/")
    return None


def _group(file: Any, name: str) -> Any:
    node = node_at(file, name)
    return node if isinstance(node, library().Group) else None


def signal(file: Any, asked: str | None) -> list[str]:
    """Return the dataset that a file or a group in it stands for, if any, or an Eiger's several."""
    found = list(_signals(file, asked or "", _DEEPEST))
    return found[0] if len(found) == 1 else []


def _signals(file: Any, name: str, depth: int) -> Iterator[list[str]]:
    group = _group(file, name) if depth else None
    if group is None:
        return
    if own := _own_signal(file, name, group):
        yield [posixpath.join(name, key) for key in own]
        return
    keys = [key for key in group if isinstance(key, str)]
    default = text(group, "default")
    for key in [default] if default in keys else keys:
        inner = posixpath.join(name, key)
        child = _group(file, inner)
        kind = None if child is None else text(child, "NX_class")
        if key == default or kind in ("NXentry", "NXdata") or inner in ("entry", "entry/data"):
            yield from _signals(file, inner, depth - 1)


def _own_signal(file: Any, name: str, group: Any) -> list[str]:
    keys = [key for key in group if isinstance(key, str)]
    if (named := text(group, "signal")) in keys:
        return [named]
    if frames := sorted(filter(_FRAMES.fullmatch, keys)):
        return frames if name == "entry/data" or text(group, "NX_class") == "NXdata" else []
    if text(group, "NX_class") != "NXdata":
        return []
    # Before 2014, the dataset itself was marked.
    nodes = {key: node_at(file, posixpath.join(name, key)) for key in keys}
    marks = {key: node.attrs.get("signal") for key, node in nodes.items() if node is not None}
    return [key for key, mark in marks.items() if str(readable(mark)) == "1"][:1]


def is_frames(name: str) -> bool:
    return bool(_FRAMES.fullmatch(posixpath.basename(name)))


def require_all_frames(path: Path, names: list[str]) -> None:
    with open_file(path) as master:
        gap = next(_gaps(path, master, names), None)
    # guard: eiger-master-with-a-gap-is-refused
    if gap is not None:
        raise ValueError(
            f"{path} {gap}, so frames are missing. To read those that are there, as of a run that "
            "was aborted, pass a list of their files, or a pattern such as "
            "'run_data_*.h5::entry/data/data', with join='concat'."
        )


def _gaps(path: Path, master: Any, names: list[str]) -> Iterator[str]:
    numbers = [int(name[-6:]) for name in names]
    for number in sorted(set(range(min(numbers[0], 1), numbers[-1])) - set(numbers)):
        yield f"has no link data_{number:06}"
    counts, following = [], None
    for name in names:
        if (found := _frames_in(path, master, name)) is None:
            return  # reading it names the cause
        count, low, high = found
        if low and high and (high - low + 1 > count or low > (following or low)):
            yield f"has {count} frames in {name}, which is for frames {following or low} to {high}"
        counts.append(count)
        following = low and low + count
    images, triggers = (_whole(node_at(master, _SETTINGS + key)) for key in ("nimages", "ntrigger"))
    # With a trigger for each frame, some sites put the total in both.
    planned = images if images == triggers == sum(counts) else images * (triggers or 1)
    # A run that was stopped ends in a file that is not full. Each frame is in its place.
    was_stopped = len(counts) == 1 or (len(set(counts[:-1])) == 1 and counts[-1] < counts[0])
    if sum(counts) < planned and not was_stopped:
        yield f"describes {planned} frames and links to {sum(counts)}"


def _frames_in(path: Path, file: Any, name: str) -> tuple[int, int, int] | None:
    """Return how many there are, and the numbers stated for the first and the last, or 0."""
    with contextlib.ExitStack() as opened:
        if elsewhere := link_out(file, name):
            file, name = opened.enter_context(open_file(path.parent / elsewhere[0])), elsewhere[1]
        node = node_at(file, name)
        if getattr(node, "ndim", 0) != 3:
            return None
        low, high = (_whole(node.attrs.get(f"image_nr_{end}")) for end in ("low", "high"))
        return len(node), low, high


def _whole(value: Any) -> int:
    """Return the number in a dataset or an attribute, or 0."""
    is_number = getattr(value, "size", 0) == 1 and value.dtype.kind in "iu"
    return int(np.ravel(value)[0]) if is_number else 0


def detector(file: Any) -> Metadata:
    """Describe the frames of an Eiger."""
    spacing = {}
    for axis in "yx":
        size = node_at(file, f"entry/instrument/detector/{axis}_pixel_size")
        if getattr(size, "size", 0) == 1 and size.dtype.kind == "f":
            spacing[axis] = (float(str(readable(size[()]))), text(size, "units"))
    return Metadata(("frame", "y", "x"), spacing)


def axis_names(group: Any, dataset: Any) -> list[str]:
    """Return the name of each axis, or "". A dataset of that name in the group labels it."""
    listed = readable(dataset.attrs.get("axes"))
    others = np.ravel(readable(group.attrs.get("auxiliary_signals", ()))).tolist()
    signals = [name for name in (text(group, "signal"), *others) if isinstance(name, str) and name]
    if any(node_at(group, name) == dataset for name in signals):
        listed = readable(group.attrs.get("axes", listed))
    listed = re.split(r"\s*[:,]\s*", listed.strip("[] ")) if isinstance(listed, str) else listed
    names = [""] * dataset.ndim
    for place, name in enumerate(listed if isinstance(listed, list) else ()):
        stated = readable(group.attrs.get(f"{name}_indices"))
        if len(listed) != dataset.ndim:
            place = int(stated) if str(stated).isdigit() else -1
        if isinstance(name, str) and name != "." and 0 <= place < dataset.ndim:
            names[place] = name
    return names
