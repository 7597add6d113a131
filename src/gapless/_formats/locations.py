"""What a path means: a file, and the name of an array in it."""

import os
from pathlib import Path
from typing import Any, NamedTuple

DRAFT_SUFFIX = ".gapless-partial"
"""Ends the name of whatever holds a result that is not yet whole."""


class Location(NamedTuple):
    path: Path
    """For an input it may be a `Url`, which answers the same calls."""
    name: str | None = None

    def __str__(self) -> str:
        return str(self.path) if self.name is None else f"{self.path}::{self.name}"


def head(path: Path, count: int) -> bytes:
    """Return the first bytes of a file, and none of anything else."""
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(count)


def starts_with(path: Path, signatures: tuple[bytes, ...]) -> bool:
    return head(path, 32).startswith(signatures)


def inode(file: str | os.PathLike[str] | int) -> tuple[int, int] | None:
    try:
        status = os.stat(file)
    except OSError:
        return None
    return status.st_dev, status.st_ino


def is_path(value: Any) -> bool:
    """Tell whether `open` takes this for a path, or for a list of them."""
    entries = value if isinstance(value, list | tuple) and value else [value]
    return all(isinstance(entry, str | os.PathLike) for entry in entries)
