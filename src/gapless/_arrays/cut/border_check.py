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
from gapless._arrays.cut.borders import Border, Borders
from gapless._arrays.cut.comparisons import Fault, Seen
from gapless._arrays.cut.examiner import Examiner
from gapless._arrays.cut.keeper import Keeper
from gapless._arrays.cut.probes import Probes
from gapless._arrays.cut.shelves import Shelves
from gapless._arrays.cut.trials import NoTrial, Result, Sample, Trials
from gapless._arrays.fold import Combine
from gapless._arrays.geometry import Chunk
from gapless._core import nests
from gapless._core.current import running
from gapless._core.errors import DeviceError
from gapless._core.sizes import KIB
from gapless._frameworks.state import Snapshot

_MOST_WAITING = 48
MOST_UNJUDGED = 2 * (_MOST_WAITING + 16)
"""So many cuts may lie between the last verdict and the last chunk that is written."""
_STATE_FOR_A_BORDER = 128 * KIB  # to look at so much takes a tenth of a chunk's time
# Differences that prove harmless use it up: by one in step 2, and by half in step 3.
_PATIENCE = 16

Reader = Callable[[Chunk], Any]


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
        self._shelves = Shelves(trials, borders)
        self._read: list[tuple[int, Any]] = []  # borders on the host, by the chunk behind them
        self._suspects: list[Border] = []

    def begin(self, run: range, back: int) -> None:
        """Prepare for a run. It has the cut in front of it to check, and `back` before that."""
        self._end, borders = run.stop - 1, self._borders
        if self.active and self._rereading is not None:
            earlier = filter(borders.position, range(max(0, run.start - back), run.start + 1))
            with self._or_stop():
                # guard: cut-in-front-of-a-run-is-read
                self._read = [(i, self._rereading.read(borders.across(i))) for i in earlier]

    def observe(self, compute: Callable[[Any], Any], chunks: Any) -> Any:
        """Make the real call."""
        current = running.item
        assert current is not None
        chunk, self._index = current._place, current._index
        assert isinstance(chunk, Chunk)
        extent = chunk.extents[self.number]
        with self._or_stop(NoTrial):
            self._shelves.put_inputs(self._index, extent, chunks)
        # A kernel on another stream may write to the chunks, and must wait for their copies.
        result = self._trials.link.compute(compute, chunks)
        if current._asked:
            self.stop()
        if self.active:
            with self._or_stop(NoTrial):
                if not self._has_begun:
                    self._learn(Sample(0, chunk, [], Result(result, nests.leaves(result))))
                self._shelves.put_result(extent, result)
        return result

    @property
    def has_work(self) -> bool:
        """Whether `proceed` has anything to do before the run has ended."""
        arrived = self._probes is not None and self._probes.have_arrived
        return arrived or bool(self._shelves.full) or self._index == self._end

    def proceed(
        self, keeper: Keeper, settle: Callable[[], object], prompt: bool, ended: bool
    ) -> Offence | None:
        """Judge what has arrived, and start what is due. `settle` comes before any extra call.

        With `prompt`, all is judged before the run's last chunk is written, and else once it has
        `ended`.
        """
        last = ended or self._index == self._end
        due = self._is_due(keeper.state) or last
        if not (due or (self._probes and self._probes.have_arrived)):
            return None
        settle()
        offence = self._judge(keeper, ended)
        if due and self.active and not offence:
            self._start(keeper, last)
        # guard: borders-are-judged-before-the-last-write
        return offence or (self._judge(keeper, ended) if ended or (last and prompt) else None)

    def stop(self) -> None:
        if self._probes is not None:
            self._probes.cancel()
        self.active, self._probes, self._suspects, self._read = False, None, [], []
        self._shelves = Shelves(self._trials, self._borders)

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
        with keeper.extra_calls(at, lambda: trials.call(self._shelves.last_rows())) as state:
            yield state

    def _learn(self, sample: Sample) -> None:
        self._has_begun, trials = True, self._trials
        if (combine := self._combine) is None:
            self._shelves.axes = self._examiner.axes(sample, self.number)
            return
        counts = any(trials.is_count(trials.block(leaf)) for leaf in sample.result.leaves)
        # What a cut does to a sum of floats is either common, or lost in the rounding.
        if not (combine.selects or (combine.adds and counts)):
            self.stop()

    def _is_due(self, state: Snapshot) -> bool:
        """Tell whether enough borders wait to be worth the looks at the state."""
        least = 1 if state.only_computes else 1 + state.cost // _STATE_FOR_A_BORDER
        if state.compiled or least > _MOST_WAITING:
            self.stop()
        return sum(border.cuts for border in self._shelves.full) >= least

    def _start(self, keeper: Keeper, last: bool) -> None:
        trials, borders, shelves = self._trials, self._borders, self._shelves
        if last:
            shelves.close()
        with self._or_stop():
            read, self._read = self._read, []
            waiting, shelves.full, axes = shelves.full, [], shelves.axes or []
            # guard: borders-are-joined-only-where-harmless
            if not keeper.may_see_seams:
                waiting = [one for border in waiting for one in borders.each(border, axes)]
            waiting[:0] = [Border(i, borders.across(i), self._put(arrays)) for i, arrays in read]
            if waiting:
                with self._extra_calls(keeper, waiting[-1]) as state:
                    self._probes = Probes(trials, borders, self._examiner, state, waiting, axes)

    def _put(self, arrays: Any) -> list[Any]:
        return self._trials.keep(self._trials.link.put(arrays)).leaves

    def _judge(self, keeper: Keeper, ended: bool) -> Offence | None:
        started, self._probes, rereading = self._probes, None, self._rereading
        with self._or_stop():
            for doubt in started.doubted() if started else ():
                self._patience -= 1
                for border in doubt.borders:
                    if self._patience > 0 and (
                        found := self._examine(keeper, border, doubt.is_gross)
                    ):
                        return found
            while self._suspects and rereading and (ended or rereading.at_any_time):
                if found := self._examine_chunks(keeper, self._suspects.pop(), rereading.read):
                    return found
        if self._patience <= 0 and not self._suspects:
            self.stop()
        return None

    def _examine(self, keeper: Keeper, border: Border, is_gross: bool) -> Offence | None:
        borders, trials, examiner = self._borders, self._trials, self._examiner

        def staged(place: int) -> Sample:
            # Where two repeats meet, they would make events that outdo the border's own.
            repeats = self._combine is None or not self._combine.selects
            chunk = borders.in_a_chunk(border, place, repeats)
            return chunk.sample(trials.call(chunk.inputs))

        with self._extra_calls(keeper, border) as state:
            sample = border.sample(trials.call(border.inputs))
            both = examiner.comparison(sample, self.number, state).in_parts([borders.width])
            whole, sides, inputs = trials.download([*both, border.inputs])
            fault = probes.difference(whole, sides, inputs)
            # guard: rounding-at-a-border-costs-no-whole-chunk
            if fault and probes.is_another_kernels(whole, sides, inputs, self._shelves.axes or []):
                return None
            # guard: border-is-tried-in-a-chunk
            if fault and examiner.stays(staged, borders, Seen(whole, sides, borders.width), state):
                at = borders.position(border.item)
                return Offence(sample, fault, f"The rows around the cut at {at}")
        # guard: far-reach-is-examined
        is_suspect = is_gross and not fault and self._rereading is not None
        self._suspects += [border] * is_suspect
        self._patience -= _PATIENCE // 2 if fault or is_suspect else 0
        return None

    def _examine_chunks(self, keeper: Keeper, border: Border, read: Reader) -> Offence | None:
        trials = self._trials
        for chunk in self._borders.leading_to(border):
            inputs = self._put(read(chunk))
            with self._extra_calls(keeper, border) as state:
                sample = Sample(border.item, chunk, inputs, trials.call(inputs))
                fault = self._examiner.examine(sample, self.number, set(), state).fault
            if fault:
                return Offence(sample, fault, f"The rows from {chunk.start} to {chunk.stop}")
        return None
