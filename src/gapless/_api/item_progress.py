"""The progress bar of a call that counts items, whose number may be unknown."""

import contextlib
from collections.abc import Sized
from typing import Any

from gapless._arrays.progress import Progress


class ItemProgress(Progress):
    def __init__(self, option: Any, verb: str, items: Any) -> None:
        total: Any = None
        if option and isinstance(items, Sized):
            with contextlib.suppress(TypeError):  # as from a DataLoader of an endless dataset
                total = len(items)
        super().__init__(option, verb, total)

    def _open(self) -> None:
        from rich import progress

        super()._open()
        name, bar, *_, remaining = self._bar.columns
        share = progress.TaskProgressColumn(show_speed=True)
        self._bar.columns = name, bar, share, progress.MofNCompleteColumn(), remaining
        self._bar.refresh()
