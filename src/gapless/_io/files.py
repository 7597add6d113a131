"""Paths as arrays: which format reads one, and how one is written safely."""

import os
import secrets
from pathlib import Path
from typing import Any

from gapless._core.dtypes import Layout, Shape
from gapless._io import npy
from gapless._io.plain import FileArray


def open(path: str | os.PathLike[str]) -> Any:
    """Open a `.npy` file as an array, without reading it."""
    return npy.read(_checked(path))


def create(path: str | os.PathLike[str]) -> "FileStore":
    """Check that a result could be written to `path`. Nothing is made yet."""
    return FileStore(_checked(path))


def inode(path: str | os.PathLike[str]) -> tuple[int, int] | None:
    try:
        status = Path(path).expanduser().stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino


class FileStore:
    """Writes under another name, and takes the path's own only when the array is whole."""

    slow = True

    def __init__(self, path: Path) -> None:
        self._path = path.resolve()
        if not self._path.parent.is_dir() or self._path.is_dir():
            raise ValueError(
                f"out={str(path)!r} is not a file in a folder that exists. Make the folder."
            )
        self.identity = str(self._path)
        self._drafts: list[Path] = []

    def create(self, layout: Layout, grain: Shape) -> FileArray:
        self._drafts.append(
            self._path.with_name(f".{self._path.name}.{secrets.token_hex(4)}.partial")
        )
        return npy.create(self._drafts[-1], layout)

    def shorten(self, array: FileArray, length: int) -> None:
        return None

    def publish(self, array: FileArray) -> Any:
        os.fsync(array.span.file.fileno())
        array.path.replace(self._path)
        self.abandon()
        return open(self._path)

    def abandon(self) -> None:
        while self._drafts:
            self._drafts.pop().unlink(missing_ok=True)


def _checked(path: str | os.PathLike[str]) -> Path:
    found = Path(path).expanduser()
    if found.suffix.lower() != ".npy":
        raise ValueError(f"{str(path)!r} is of no known format. Pass a path that ends in .npy.")
    return found
