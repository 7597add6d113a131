"""What the checks share that last to the end of a run, and give `fn` rows with gaps between."""

import abc
import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from gapless._arrays.cut.borders import Border, Borders
from gapless._arrays.cut.examiner import Examiner
from gapless._arrays.cut.one_shape import OneShape
from gapless._arrays.cut.rereading import Offence
from gapless._arrays.cut.trials import Result, Trials
from gapless._arrays.fold import Combine
from gapless._arrays.geometry import Chunk
from gapless._arrays.harmless import NoTrial, harmless
from gapless._arrays.keeper import Call, Keeper
from gapless._core import nests
from gapless._core.current import running
from gapless._engine.sinks import Sink
from gapless._frameworks.state import Snapshot


class _NotNow(Exception):
    """The rows at hand go unchecked."""


class Kit(NamedTuple):
    """What the checks along one axis work with. The `trials` call `fn` through the `shape`."""

    trials: Trials
    borders: Borders
    examiner: Examiner
    combine: Combine | None
    shape: OneShape
    memory: int


class Lasting(abc.ABC):
    """A check that goes on to the end of a run."""

    active = True

    @abc.abstractmethod
    def begin(self, run: range, sink: Sink) -> None:
        """Prepare for a run, which may be a part of the call."""

    @abc.abstractmethod
    def observe(self, compute: Callable[[Any], Any], chunks: Any, copies: Any = None) -> Any:
        """Make the real call. Any `copies` of the chunks will stay as they are."""

    def take_result(self, state: Snapshot) -> None:
        """Before `fn` is called again. Any sooner, this would hold up the result's download."""
        return

    @property
    def nbytes(self) -> int:
        """The memory that it needs."""
        return 0

    @property
    @abc.abstractmethod
    def has_work(self) -> bool:
        """Whether `proceed` has anything to do before the run has ended."""

    @abc.abstractmethod
    def proceed(self, keeper: Keeper, settle: Call, ended: bool) -> Offence | None:
        """Judge what has arrived, and start what is due. `settle` comes before any extra call."""

    def stop(self) -> None:
        self.active = False


class GapCheck(Lasting):
    """It stops by itself where it is of no use. `NoTrial` says that no extra call is harmless."""

    def __init__(self, kit: Kit) -> None:
        self._trials, self._borders, self._examiner, combine, self._shape, self._memory = kit
        self._combine, self.number = combine, kit.borders.number
        self._axes: list[int] = []  # along which the leaves of a result of `map` are joined
        self._selects = combine is not None and combine.selects
        self._index = -1
        self._fresh: tuple[Chunk, Any, Any] | None = None

    def observe(self, compute: Callable[[Any], Any], chunks: Any, copies: Any = None) -> Any:
        current = running.item
        assert current is not None
        chunk, self._index = current._place, current._index
        assert isinstance(chunk, Chunk)
        if not self._wants(self._index):
            return compute(chunks)
        if copies is None:
            with self._or_stop():
                self._put_inputs(chunk, chunks)
        # A kernel on another stream may write to the chunks, and must wait for their copies.
        result = self._trials.link.compute(compute, chunks)
        if current._asked:
            self.stop()
        self._fresh = chunk, copies, result
        return result

    def take_result(self, state: Snapshot) -> None:
        fresh, self._fresh = self._fresh, None
        if fresh is not None and self.active:
            chunk, copies, result = fresh
            with self._or_stop():
                self._shape.compiled = state.compiled
                if copies is not None:
                    self._put_inputs(chunk, copies)
                if not self._put_result(chunk, result):
                    self.stop()

    def _wants(self, index: int) -> bool:
        return True

    @abc.abstractmethod
    def _put_inputs(self, chunk: Chunk, chunks: Any) -> None: ...

    @abc.abstractmethod
    def _put_result(self, chunk: Chunk, result: Any) -> bool:
        """Return whether there is anything to compare."""

    def _replay(self) -> object:
        """Give back what `Keeper` could not restore, if real calls are yet to come."""
        return None

    def _first_result(self, keeper: Keeper, border: Border) -> Any:
        """In a review, this stands for a real call's."""
        with self._extra_calls(keeper, border):
            return self._trials.present(self._trials.call(border.inputs))

    def _find_axes(self, chunk: Chunk, result: Any) -> bool:
        with contextlib.suppress(NoTrial):
            found = Result(result, nests.leaves(result))
            self._axes = self._axes or self._examiner.axes(chunk, found, self.number)
        return bool(self._axes)

    def _has_a_row_for_each(self, chunk: Chunk, result: Any) -> bool:
        return chunk.trim(self.number).fits(nests.leaves(result), self._axes)

    def _has_exact_totals(self, leaves: list[Any]) -> bool:
        """What one cut does to a sum of floats is either common, or lost in the rounding."""
        assert self._combine is not None
        counts = any(self._trials.is_count(self._trials.block(leaf)) for leaf in leaves)
        # guard: other-combines-get-no-borders
        return self._selects or (counts and self._combine.adds)

    def _or_stop(self) -> harmless:
        """`fn` may take only some lengths."""
        return harmless(self._stop_unless_postponed, but=NoTrial)

    def _stop_unless_postponed(self) -> None:
        if not isinstance(sys.exception(), _NotNow):
            self.stop()

    @contextlib.contextmanager
    def _extra_calls(self, keeper: Keeper, border: Border) -> Iterator[Snapshot]:
        # guard: borders-need-an-fn-without-state
        if keeper.look():
            raise NoTrial
        # `fn` has never had these rows side by side, and may note a gap between them.
        # guard: borders-need-changes-that-can-be-undone
        if not keeper.can_undo():
            raise _NotNow
        with keeper.extra_calls(self._trials.at(border.item, border.chunk), self._replay) as state:
            yield state
