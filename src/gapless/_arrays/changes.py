"""Notices an input that is rewritten during a run, so that no mixture of old and new is kept."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator

from gapless._arrays.operands import Operand
from gapless._core.errors import annotate
from gapless._formats.held import HeldFile, Inode, open_descriptors
from gapless._formats.locations import inode
from gapless._formats.stored import Unreadable


class Watch:
    """Make it before anything is read. It looks at each file twice, and reads none."""

    def __init__(self, sources: Iterable[Operand], outs: Iterable[Operand] = ()) -> None:
        """`outs` are the arrays that the run itself writes to."""
        written = {inode(path) for out in outs for path in out.files} - {None}
        self._watched = []
        for source in sources:
            versions = self._versions(source).items()
            kept = {
                path: one for path, one in versions if not written or inode(path) not in written
            }
            self._watched += [(source, kept)] if kept or source.is_opaque else []

    def _versions(self, source: Operand) -> dict[str, Hashable]:
        found = source.versions()
        for one in source.sources():
            found |= (
                one.versions(self._descriptors) if isinstance(one, HeldFile) else one.versions()
            )
        return found

    @functools.cached_property
    def _descriptors(self) -> dict[Inode, list[int]]:
        return open_descriptors()

    @contextlib.contextmanager
    def checking(self, undo: Callable[[], None] | None = None) -> Iterator[None]:
        """Raise if an input has changed when the block ends. `undo` is called first."""
        try:
            yield
        except BaseException as error:
            # The change may be the error's cause. Ctrl-C waits only for the sake of saved work.
            if (undo or isinstance(error, Exception)) and (change := self._change(undo)):
                annotate(error, f"gapless: {change}")
            raise
        self.check(undo)

    def check(self, undo: Callable[[], None] | None = None) -> None:
        # guard: rewritten-input-is-refused
        if change := self._change(undo):
            raise ValueError(change)

    def _change(self, undo: Callable[[], None] | None) -> str | None:
        changes = (self._change_in(source, before) for source, before in self._watched)
        change = next(filter(None, changes), None)
        if change is not None and undo is not None:
            undo()
        return change

    def _change_in(self, source: Operand, before: dict[str, Hashable]) -> str | None:
        try:
            now = self._versions(source)
        except Unreadable as error:
            return f"The data of {source.name} went missing while it was being read. {error}"
        # What is no longer listed has been opened for writing by the caller.
        for path, first in before.items():
            if now.get(path, first) != first:
                return (
                    f"{path} changed while {source.name} was being read from it, so the result "
                    "could mix old and new values. Run again when nothing writes to it, or read "
                    "a copy."
                )
        return None
