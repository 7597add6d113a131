"""Compares the rows across each real cut, in one piece, with what the chunks made of them.

That finds what shows at a few cuts only, as with a filter of rare outliers. Each step is dearer
than the last, and is taken only if that saw a difference:

1. One call gets many borders, and the device compares its bytes with the real results.
2. A border is compared with its own two sides. Counts and selections begin here.
3. If those differ, it is tried in a chunk of the usual shape, which excuses a period or rounding.
   If they do not, the real results have felt rows further off, and their chunk is read again.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from gapless._arrays.cut import probes
from gapless._arrays.cut.borders import Border, Borders, Reader
from gapless._arrays.cut.comparisons import Fault, Seen
from gapless._arrays.cut.examiner import Examiner
from gapless._arrays.cut.keeper import Keeper
from gapless._arrays.cut.probes import Probes
from gapless._arrays.cut.trials import NoTrial, Result, Sample, Trials
from gapless._arrays.fold import Combine
from gapless._arrays.geometry import Chunk
from gapless._core import nests
from gapless._core.current import running
from gapless._core.errors import DeviceError
from gapless._core.sizes import KIB
from gapless._frameworks.state import Snapshot

_IN_ONE_CALL, _MOST_WAITING = 16, 64
MOST_UNJUDGED = 2 * _MOST_WAITING
"""So many cuts may lie between the last verdict and the last chunk that is written."""
_STATE_FOR_A_BORDER = 128 * KIB  # to look at so much takes a tenth of a chunk's time
# Differences that prove harmless use it up: by one in step 2, and by half in step 3.
_PATIENCE = 16


class Rereading(NamedTuple):
    read: Reader
    at_any_time: bool
    """Else only while no line is running."""


class Offence(NamedTuple):
    sample: Sample
    fault: Fault
    rows: str
    """Which were compared, in words."""


class BorderCheck:
    """It stops by itself where it is of no use. `NoTrial` says that no extra call is harmless."""

    def __init__(
        self, trials: Trials, borders: Borders, examiner: Examiner, combine: Combine | None,
        rereading: Rereading | None,
    ) -> None:  # fmt: skip
        self._trials, self._borders, self._examiner = trials, borders, examiner
        self._combine, self._rereading, self.number = combine, rereading, borders.number
        self.active, self._has_begun, self._patience = True, False, _PATIENCE
        self._index = self._end = -1
        self._probes: Probes | None = None
        self._suspects: list[Border] = []

    def begin(self, run: range, back: int) -> None:
        """Prepare for a run. It has the cut in front of it to check, and `back` before that."""
        self._end = run.stop - 1
        if self.active and self._rereading is not None:
            with self._or_stop():
                earlier = range(max(0, run.start - back), run.start + 1)
                # guard: cut-in-front-of-a-run-is-read
                self._borders.read(earlier, self._rereading.read)

    def observe(self, compute: Callable[[Any], Any], chunks: Any) -> Any:
        """Make the real call."""
        current = running.item
        assert current is not None
        chunk = current._place
        assert isinstance(chunk, Chunk)
        self._index = current._index
        with self._or_stop(NoTrial):
            note_result = self._borders.note_inputs(current._index, chunk, chunks)
        # A kernel on another stream may write to the chunks, and must wait for their copies.
        result = self._trials.link.compute(compute, chunks)
        if current._asked:
            self.stop()
        if self.active:
            with self._or_stop(NoTrial):
                if not self._has_begun:
                    self._learn(Sample(0, chunk, [], Result(result, nests.leaves(result))))
                note_result(result)
        return result

    def proceed(
        self, keeper: Keeper, settle: Callable[[], object], prompt: bool, ended: bool
    ) -> Offence | None:
        """Judge what has arrived, and start what is due. `settle` comes before any extra call.

        With `prompt`, all is judged before the run's last chunk is written, and else once it has
        `ended`.
        """
        last = ended or self._index == self._end
        due = self._is_due(keeper) or last
        if not (due or (self._probes and self._probes.have_arrived)):
            return None
        settle()
        offence = self._judge(keeper, ended)
        if due and not offence:
            self._start(keeper)
        # guard: borders-are-judged-before-the-last-write
        return offence or (self._judge(keeper, ended) if ended or (last and prompt) else None)

    def stop(self) -> None:
        if self._probes is not None:
            self._probes.cancel()
        self.active, self._probes, self._suspects = False, None, []
        self._borders.waiting = []

    @contextlib.contextmanager
    def _or_stop(self, *also: type[Exception]) -> Iterator[None]:
        try:
            yield
        except also:
            self.stop()
        except (NoTrial, DeviceError):
            raise
        except Exception:
            self.stop()  # `fn` may take only some lengths

    @contextlib.contextmanager
    def _extra_calls(self, keeper: Keeper, border: Border) -> Iterator[Snapshot]:
        # guard: borders-need-an-fn-without-state
        if keeper.look():
            raise NoTrial
        trials = self._trials
        at = trials.at(border.sample(Result(None, [])))
        with keeper.extra_calls(at, lambda: trials.call(self._borders.last_rows())) as state:
            yield state

    def _learn(self, sample: Sample) -> None:
        self._has_begun, trials = True, self._trials
        if (combine := self._combine) is None:
            self._borders.axes = self._examiner.axes(sample, self.number)
            return
        counts = any(trials.is_count(trials.block(leaf)) for leaf in sample.result.leaves)
        # What a cut does to a sum of floats is either common, or lost in the rounding.
        if not (combine.selects or (combine.adds and counts)):
            self.stop()

    def _is_due(self, keeper: Keeper) -> bool:
        """Tell whether enough borders wait to be worth the calls, and the looks at the state."""
        waiting, state = self._borders.waiting, keeper.state
        least = 1 if state.only_computes else 4 + state.cost // _STATE_FOR_A_BORDER
        if state.compiled or least > _MOST_WAITING:
            self.stop()
        elif len(waiting) >= least and waiting[-1].results and keeper.may_see_seams:
            least = max(least, _IN_ONE_CALL)
        return self.active and len(waiting) >= least

    def _start(self, keeper: Keeper) -> None:
        borders = self._borders
        waiting, borders.waiting = borders.waiting, []
        # guard: borders-are-joined-only-where-harmless
        most = borders.most if keeper.may_see_seams else 1
        if waiting:
            with self._extra_calls(keeper, waiting[-1]) as state, self._or_stop():
                self._probes = Probes(self._trials, borders, self._examiner, state, waiting, most)

    def _judge(self, keeper: Keeper, ended: bool) -> Offence | None:
        started, self._probes, rereading = self._probes, None, self._rereading
        with self._or_stop():
            for border, grossly in started.doubted() if started else ():
                if self._patience > 0 and (offence := self._examine(keeper, border, grossly)):
                    return offence
            while self._suspects and rereading and (ended or rereading.at_any_time):
                if offence := self._examine_chunks(keeper, self._suspects.pop(), rereading.read):
                    return offence
        if self._patience <= 0 and not self._suspects:
            self.stop()
        return None

    def _examine(self, keeper: Keeper, border: Border, grossly: bool) -> Offence | None:
        borders, trials, examiner = self._borders, self._trials, self._examiner

        def staged(place: int) -> Sample:
            # Where two repeats meet, they would make events that outdo the border's own.
            repeats = self._combine is None or not self._combine.selects
            chunk = borders.in_a_chunk(border, place, repeats)
            return chunk.sample(trials.call(chunk.inputs))

        with self._extra_calls(keeper, border) as state:
            sample = border.sample(trials.call(border.inputs))
            both = examiner.comparison(sample, self.number, state).in_two(borders.width)
            whole, sides, inputs = trials.download([*both, border.inputs])
            fault = probes.difference(whole, sides, inputs)
            # guard: rounding-at-a-border-costs-no-whole-chunk
            if fault and probes.is_another_kernels(whole, sides, inputs, borders.axes):
                fault, grossly = None, False
            # guard: border-is-tried-in-a-chunk
            if fault and examiner.stays(staged, borders, Seen(whole, sides, borders.width), state):
                at = border.chunk.extents[self.number].start + borders.width
                return Offence(sample, fault, f"The rows around the cut at {at}")
        # guard: far-reach-is-examined
        is_suspect = grossly and not fault and self._rereading is not None
        self._suspects += [border] * is_suspect
        self._patience -= _PATIENCE // 2 if fault or is_suspect else 1
        return None

    def _examine_chunks(self, keeper: Keeper, border: Border, read: Reader) -> Offence | None:
        trials = self._trials
        for chunk in self._borders.leading_to(border):
            inputs = trials.keep(trials.link.put(read(chunk))).leaves
            with self._extra_calls(keeper, border) as state:
                sample = Sample(border.item, chunk, inputs, trials.call(inputs))
                fault = self._examiner.examine(sample, self.number, set(), state).fault
            if fault:
                return Offence(sample, fault, f"The rows from {chunk.start} to {chunk.stop}")
        return None
