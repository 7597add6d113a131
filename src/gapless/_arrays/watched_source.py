"""An array in files as the source of a stream, which must not give zeros or a mixture."""

from typing import Any

import numpy as np

from gapless._arrays.changes import Watch
from gapless._arrays.operands import Operand
from gapless._core.markers import END
from gapless._engine.sources import IterableSource
from gapless._formats.held import is_open_for_writing
from gapless._formats.stored import Unreadable
from gapless._native import Wakeup

_HEAD = 1024  # elements


def of(array: Any) -> "WatchedSource | None":
    """Return None unless its values are in files. Raise if any of those is missing."""
    try:
        operand = Operand(array, "the source")
    except Unreadable:
        raise
    except (TypeError, ValueError):  # a stream takes more than `map` does
        return None
    is_remote = operand.stored is not None and operand.stored.is_remote
    return WatchedSource(operand) if operand.shape and (operand.files or is_remote) else None


class WatchedSource(IterableSource):
    """Gives what iterating the array gives, and an error in place of the last item if it must."""

    def __init__(self, operand: Operand) -> None:
        super().__init__(operand.array)
        self.in_files = operand
        self._array, self._left = operand.array, operand.shape[0]
        # The loop may write each result back to a Zarr array that is open for that.
        is_written = getattr(operand.array, "read_only", None) is False
        self._watch = Watch([] if is_written else [operand])
        self._mapped = operand.paths if isinstance(operand.array, np.ndarray) else []
        self._size = self._file_size()
        self._head = self._array.flat[:_HEAD].tobytes() if self._mapped else b""

    def read(self, wakeup: Wakeup) -> Any:
        value = super().read(wakeup)
        self._left -= 1
        # A loop that counts its items never asks for the end.
        # guard: streams-array-is-watched
        if self._left == 0 or (value is END and self._left > 0):
            if not self._is_appended_or_ours():
                self._watch.check()
            Operand(self._array, "the source")  # raises if data that is not watched has gone
        return value

    def _is_appended_or_ours(self) -> bool:
        """A memmap's file may grow past it, or take the loop's results through a second one."""
        # A longer file that was written over it begins otherwise.
        # guard: streams-memmap-may-grow
        if self._file_size() > self._size and self._array.flat[:_HEAD].tobytes() == self._head:
            return True
        return any(map(is_open_for_writing, self._mapped))

    def _file_size(self) -> int:
        return sum(path.stat().st_size for path in self._mapped if path.exists())
