"""A file whose library would read on past damage, and give zeros or fewer values."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path

from gapless._formats.held import HeldFile, is_open_for_writing
from gapless._formats.stored import Unreadable

Check = Callable[[Path], None]
"""Raises `Unreadable`, as opening the file by its path would."""


class CheckedFile(HeldFile):
    def __init__(self, path: str | os.PathLike[str], names: frozenset[str], check: Check) -> None:
        super().__init__(path, names)
        self._check, self._has_passed = check, False

    def require_whole(self) -> None:
        """Once is enough: later damage is a change, which is watched for."""
        if self._has_passed:
            return
        try:
            # The file may be gone, or the check may need a package that its reader does not.
            with contextlib.suppress(OSError, ImportError):
                self._check(self.path)
        except Unreadable:
            # guard: file-that-is-being-written-may-be-short
            if not is_open_for_writing(self.path):
                raise
        self._has_passed = True
