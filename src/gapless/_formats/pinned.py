"""Files that are read by their names, with what their headers said when they were opened."""

from collections.abc import Callable, Hashable, Iterable
from pathlib import Path

from gapless._formats.stored import changed
from gapless._formats.versions import version


class Pinned:
    def __init__(self, paths: Iterable[Path], mark: Callable[[Path], Hashable] = version) -> None:
        self._mark, self._versions = mark, {path: mark(path) for path in paths}

    def require_same(self, among: Iterable[Path] | None = None) -> None:
        for path in self._versions if among is None else self._versions.keys() & among:
            # guard: file-read-by-name-must-be-the-same
            if self._mark(path) != self._versions[path]:
                raise changed(path)
