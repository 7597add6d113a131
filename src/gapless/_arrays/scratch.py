"""Room for blocks of one size: in memory if they are few, and else in files that have no name."""

import errno
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from gapless._core.dtypes import Array
from gapless._core.sizes import MIB, format_size
from gapless._formats.appender import write_at
from gapless._formats.plain import close_with
from gapless._output import space

_IN_MEMORY = 256 * MIB
_FILES = 16  # most file systems let only one thread at a time write to a file


class Scratch:
    def __init__(self, count: int, size: int, folders: Sequence[Path], purpose: str) -> None:
        """`folders` lie beside the outputs. `purpose` names the array that the blocks are of."""
        self._size = size
        self.files: list[Any] = []
        if count * size <= _IN_MEMORY:
            self.files.append(np.empty(count * size, np.uint8))
            return
        need = f"The cut goes across the storage chunks of {purpose}. To decode each only once"
        other_way = "cut along another axis, or pass a larger chunk"
        folder = with_room(folders, count * size, need, other_way)
        for _ in range(min(count, _FILES)):
            self.files.append(tempfile.TemporaryFile(dir=folder, buffering=0))  # noqa: SIM115
            close_with(self, self.files[-1])

    def locate(self, number: Any) -> tuple[Any, Any]:
        """Return the file and the offset of a block, or of each of an array of them."""
        return number % len(self.files), number // len(self.files) * self._size

    def write(self, number: int, block: Array) -> None:
        (which, offset), data = self.locate(number), block.reshape(-1).view(np.uint8)
        file = self.files[which]
        if isinstance(file, np.ndarray):
            file[offset : offset + self._size] = data
        else:
            write_at(file.fileno(), data, offset)


def with_room(beside: Sequence[Path], nbytes: int, need: str, other_way: str) -> Path:
    """Return a folder for a temporary file. `need` and `other_way` are for the error."""
    usual = Path(tempfile.gettempdir())
    # Unless the user has chosen it, that folder may well be in memory.
    folders = [usual, *beside] if os.environ.get("TMPDIR") else [*beside, usual]
    for folder in folders:
        # guard: decoded-copy-that-cannot-fit-is-refused
        if os.access(folder, os.W_OK) and space.free(folder) >= nbytes:
            return folder
    raise space.NoSpace(
        errno.ENOSPC,
        f"{need} takes a temporary file of {format_size(nbytes)}, for which there is no room in "
        f"{' or '.join(map(str, dict.fromkeys(folders)))}. Set TMPDIR to a folder with room, or "
        f"{other_way}.",
    )
