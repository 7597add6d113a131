"""What an array's folder may hold besides chunks: links that lead nowhere, and others' files."""

import itertools
import os
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from gapless._formats.boxes import Box
from gapless._formats.stored import Unreadable
from gapless._formats.zarr.library import regular_chunks

MARK = ".gapless"  # in the folder of coordinates that gapless wrote
_DISPENSABLE = re.compile(
    r"c|(c\.)?\d+(\.\d+)*|zarr\.json|\.(nc)?z(array|attrs?|group|metadata)"  # Zarr's own
    rf"|.*\.(partial|__lock)|\.nfs\w+|{re.escape(MARK)}"  # what its writers leave
    r"|\.DS_Store|\._.*|Thumbs\.db"  # what file browsers leave
)


def require_only_zarr(folder: Path, levels: Collection[str] = ()) -> None:
    """Raise if replacing a folder would lose anything but an array, or an image's `levels`."""
    for parent, folders, files in os.walk(folder):
        for name in itertools.filterfalse(_DISPENSABLE.fullmatch, folders + files):
            # guard: anothers-file-in-an-array-is-not-lost
            if name not in levels:
                raise ValueError(
                    f"{parent} holds {name!r}, which is no part of the array and would be lost. "
                    "Move it, or pass another path."
                )


def keys_behind(array: Any, folder: Path, box: Box) -> Iterator[str]:
    """Return the names of the files from which a box is read."""
    if (chunks := regular_chunks(array)) is None:
        return (str(file.relative_to(folder)) for file in folder.rglob("*"))
    sides = zip(box, array.shards or chunks, strict=True)
    numbers = itertools.product(*(range(side.start // n, -(-side.stop // n)) for side, n in sides))
    return map(array.metadata.encode_chunk_key, numbers)


def require_no_broken_link(folder: Path, keys: Iterable[str]) -> None:
    """It would pass for a chunk that was never written, or for an array without attributes."""
    root = str(folder)
    for key in keys:
        while key and not os.access(path := f"{root}/{key}", os.F_OK):
            # guard: broken-link-is-no-missing-chunk
            if os.path.islink(path):
                raise Unreadable(
                    f"{path} is a link to {os.readlink(path)}, which is not there. Fetch it, as "
                    "with git annex get or datalad get, or remove the link."
                )
            key = key.rpartition("/")[0]
