"""A file that another library reads, by a descriptor of its own or by the file's name."""

import contextlib
import fcntl
import os
from collections.abc import Hashable
from pathlib import Path

from gapless._formats.locations import inode
from gapless._formats.versions import version

Inode = tuple[int, int] | None


class HeldFile:
    def __init__(
        self,
        path: str | os.PathLike[str],
        names: frozenset[str] = frozenset(),
        is_watched: bool = True,
    ) -> None:
        """`names` are those of the arrays that may be read from it. Its reader may write it too."""
        self.path, self.file, self.names = Path(path).absolute(), inode(path), names
        self.files, self._is_watched = [self.path], is_watched

    def may_read(self, name: str | None) -> bool:
        return any(one.strip("/") == name for one in self.names)

    def versions(self, descriptors: dict[Inode, list[int]]) -> dict[str, Hashable]:
        """`descriptors` are those that were open before the run."""
        still_open = [one for one in descriptors.get(self.file, ()) if inode(one) == self.file]
        # guard: held-file-open-for-writing-is-not-watched
        if any(map(_writes, still_open)) or not self._is_watched:
            return {}
        # A descriptor keeps the file as it was, whatever has its name by now.
        return {str(self.path): version(still_open[0] if still_open else self.path)}


def open_descriptors() -> dict[Inode, list[int]]:
    """Return this process's descriptors by their files. Few libraries tell theirs, or its mode."""
    found: dict[Inode, list[int]] = {}
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        found.setdefault(inode(descriptor), []).append(descriptor)
    found.pop(None, None)  # those that have been closed since, as the listing's own has
    return found


def is_open_for_writing(path: Path) -> bool:
    return any(map(_writes, open_descriptors().get(inode(path), ())))


def _writes(descriptor: int) -> bool:
    with contextlib.suppress(OSError):  # another thread has closed it
        return fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY
    return False
