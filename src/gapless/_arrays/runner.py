"""Where the chunks of a call are run."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from gapless._arrays.call import ChunkedCall
from gapless._arrays.fold import Combine, Fold
from gapless._arrays.sink import JoiningSink
from gapless._arrays.supervision import Supervisor


class Runner(Protocol):
    """Runs ranges of the chunks of `call.plan`, in this process or on a cluster."""

    call: ChunkedCall

    def open(self, closing: contextlib.ExitStack) -> None:
        """Get ready, and settle the call's memory, before it is planned."""

    def write(self, missing: Sequence[range], sink: JoiningSink) -> None:
        """Put these chunks' results into the sink's outputs, and tell its `written`."""

    def fold(self) -> Any:
        """Return the total of all chunks, on the host."""

    def perform(self, step: Callable[[ChunkedCall], Any]) -> Any:
        """Return `step(call)`, run once where `fn` runs. `step` must be fit to be pickled."""

    def shrink(self, error: BaseException) -> bool:
        """Make the plan's chunks smaller, if that may mend the error and nothing has been done."""


class LocalRunner:
    def __init__(self, call: ChunkedCall, combine: Combine | None) -> None:
        self.call, self._combine = call, combine
        self._supervisor = Supervisor(call, combine, is_local=True)

    def open(self, closing: contextlib.ExitStack) -> None:
        pass

    def write(self, missing: Sequence[range], sink: JoiningSink) -> None:
        written, held = sink.written or (lambda run: None), list[range]()

        def once_judged(run: range) -> None:
            # guard: last-chunks-count-once-they-are-judged
            (held.append if self._supervisor.awaits_verdict(run) else written)(run)

        sink.written = once_judged
        for run in missing:
            with sink.taking(run):
                self._supervisor.run(run, sink)
        sink.written = written
        for run in held:
            written(run)

    def fold(self) -> Any:
        assert self._combine is not None
        call, fold = self.call, Fold(self._combine)
        self._supervisor.run(range(call.plan.count), fold)
        with call.link.scope():
            return call.link.get(fold.total)

    def perform(self, step: Callable[[ChunkedCall], Any]) -> Any:
        return step(self.call)

    def shrink(self, error: BaseException) -> bool:
        return self._supervisor.shrink(error)
