"""The progress bar. A short call shows nothing, and does not even import rich."""

import contextlib
import sys
import time
from typing import IO, Any, cast

_PATIENCE = 2.0  # seconds


class Progress:
    def __init__(self, option: Any, verb: str, total: int) -> None:
        self._verb, self._total, self._done = verb, total, 0
        self._forced = option is True
        self._due: float | None = None if option is False else time.monotonic()
        if option == "auto":
            self._due = time.monotonic() + _PATIENCE
        self._bar: Any = None

    def advance(self, nbytes: int) -> None:
        self._done += nbytes
        if self._due is not None and time.monotonic() >= self._due:
            self._due = None
            if self._forced or _watched():
                self._open()
        if self._bar is not None:
            self._bar.update(self._task, completed=self._done)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()

    def _open(self) -> None:
        from rich import progress
        from rich.console import Console

        self._bar = progress.Progress(
            progress.TextColumn("gapless.{task.description}"),
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            progress.DownloadColumn(),
            progress.TransferSpeedColumn(),
            progress.TimeRemainingColumn(elapsed_when_finished=True),
            console=Console(file=cast(IO[str], _Stderr())),
            refresh_per_second=4,
            # What `fn` prints goes where it would without the bar.
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._task = self._bar.add_task(self._verb, total=self._total, completed=self._done)
        self._bar.start()


class _Stderr:
    """A run outlives its terminal, and a pipe that has closed or a log that is full."""

    def __getattr__(self, name: str) -> Any:
        return getattr(sys.stderr, name)

    def write(self, text: str) -> None:
        # guard: lost-terminal-loses-no-run
        with contextlib.suppress(OSError):
            sys.stderr.write(text)
            sys.stderr.flush()

    def flush(self) -> None:
        return


def _watched() -> bool:
    in_notebook = "ipykernel" in sys.modules or "google.colab" in sys.modules
    return in_notebook or bool(sys.stderr and sys.stderr.isatty())
