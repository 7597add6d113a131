"""Compares the rows across each real cut, in one piece, with what the chunks made of them.

That finds what shows at a few cuts only, as with a filter of rare outliers. Each step is dearer
than the last, and is taken only if that saw a difference:

1. One call gets many borders, and the device compares its bytes with the real results.
2. A border is compared with its own two sides. Counts and selections begin here.
3. If those differ, it is tried in a chunk of the usual shape, which excuses a period or rounding.
   If they do not, the real results have felt rows further off, and their chunk is read again.
   So is a chunk across the cut for a maximum, which is wrong only if that outdoes it.
"""

import itertools
from typing import Any

from gapless._arrays.cut import probes
from gapless._arrays.cut.borders import MOST_IN_A_CALL, Border
from gapless._arrays.cut.comparisons import Fault, Seen
from gapless._arrays.cut.gap_check import GapCheck, Kit
from gapless._arrays.cut.probes import Doubt, Probes
from gapless._arrays.cut.rereading import Offence, Rereading
from gapless._arrays.cut.shelves import Shelves
from gapless._arrays.cut.trials import Sample, take
from gapless._arrays.fold import Fold
from gapless._arrays.geometry import Chunk
from gapless._arrays.keeper import Call, Keeper
from gapless._core import nests
from gapless._core.sizes import KIB
from gapless._engine.sinks import Sink
from gapless._frameworks.state import Snapshot

_MOST_SHELVES = 3
_SHARES = 32  # of `memory`, for the borders of lanes that wait to share a call
_MOST_WAITING = _MOST_SHELVES * MOST_IN_A_CALL
MOST_UNJUDGED = 2 * (_MOST_WAITING + MOST_IN_A_CALL)
"""So many cuts may lie between the last verdict and the last chunk that is written."""
_STATE_FOR_A_BORDER = 128 * KIB  # to look at so much takes a tenth of a chunk's time
# After so many differences that prove harmless in step 2, or in step 3, the check gives up.
_MOST_DOUBTS, _MOST_TRIALS = 16, 2


class BorderCheck(GapCheck):
    """A run has the cuts in front of it to check, and `back` more before them, unless None."""

    def __init__(self, kit: Kit, rereading: Rereading | None, back: int | None) -> None:
        super().__init__(kit)
        self._rereading, self._back, self._has_begun = rereading, back, False
        self.has_doubted = False
        self._imitates = False  # whether it computes what stands for the real results
        self._last_index = -1
        self._doubts = self._tried = 0
        self._meets_rounding, self._most_full = False, 1
        self._total: Call | None = None  # of the whole run, where this run has all of it
        self._probes: Probes | None = None
        self._shelves = Shelves(kit.trials, kit.borders, kit.memory)
        self._on_host: list[tuple[int, Any]] = []  # borders' inputs, by the chunk behind them
        self._suspects: list[Border] = []
        self._lone: list[Border] = []  # excused as a period, which no other border has shown

    def begin(self, run: range, sink: Sink) -> None:
        self._last_index, borders, back = run.stop - 1, self._borders, self._back
        self._total = (lambda: sink.total) if isinstance(sink, Fold) else None
        if self._selects and not (self._total and self._rereading):
            self.stop()
        if self.active and self._rereading is not None and back is not None:
            first, stop = max(0, run.start - back), min(run.stop, run.start + borders.stride)
            earlier = filter(borders.position, range(first, stop))
            with self._or_stop():
                # guard: cut-in-front-of-a-run-is-read
                self._on_host = [(i, self._rereading.read(borders.across(i))) for i in earlier]

    def review(self, keeper: Keeper, items: range, total: Call | None) -> Offence | None:
        """Check the cuts in front of these chunks, with no real call to watch."""
        borders, rereading, self._total = self._borders, self._rereading, total
        assert rereading is not None
        waiting = [item for item in items if borders.position(item)]
        if (self._selects and not total) or _borders_for_a_look(keeper.state) > _MOST_WAITING:
            return None
        with self._or_stop():
            for first in range(0, len(waiting), borders.room):
                some = waiting[first : first + borders.room]
                read = [self._uploaded(i, rereading.read(borders.across(i))) for i in some]
                if not self._has_begun:
                    result = self._first_result(keeper, read[0])
                    if not self._takes(read[0].chunk, result):
                        return None
                    self._imitates = self._has_a_row_for_each(read[0].chunk, result)
                self._probe(keeper, read)
                if (offence := self._judge(keeper, ended=True)) or not self.active:
                    return offence
        return None

    def _put_inputs(self, chunk: Chunk, chunks: Any) -> None:
        self._shelves.put_inputs(self._index, chunk.extents[self.number], chunks)

    def _put_result(self, chunk: Chunk, result: Any) -> bool:
        if takes := self._has_begun or self._takes(chunk, result):
            self._shelves.put_result(chunk.extents[self.number], result, self._axes)
        return takes

    @property
    def nbytes(self) -> int:
        """For the open shelves, those that wait, as many that are judged, and their calls."""
        return self._shelves.nbytes * (self._borders.stride + 3 * self._most_full)

    @property
    def takes_one_call(self) -> bool:
        """Whether one shelf has room for all the cuts, and their results."""
        borders = self._borders
        return borders.plan.count == borders.cut.count <= borders.room + 1

    @property
    def has_work(self) -> bool:
        return self._has_news or bool(self._shelves.full) or self._index == self._last_index

    @property
    def _has_news(self) -> bool:
        return self._probes is not None and self._probes.have_arrived

    def proceed(self, keeper: Keeper, settle: Call, ended: bool) -> Offence | None:
        last = ended or self._index == self._last_index
        due = self._is_due(keeper.state) or last
        if not (due or self._has_news):
            return None
        settle()
        offence = self._judge(keeper, ended)
        if due and self.active and not offence:
            self._start(keeper, last)
        return offence or (self._judge(keeper, ended) if ended else None)

    def stop(self) -> None:
        if self._probes is not None:
            self._probes.cancel()
        self.active, self._probes, self._suspects, self._on_host = False, None, [], []
        self._shelves = Shelves(self._trials, self._borders, 0)

    def _replay(self) -> object:
        return self._trials.call(self._shelves.last_rows())

    def _takes(self, chunk: Chunk, result: Any) -> bool:
        """Tell from the first result whether there is anything to compare."""
        self._has_begun = True
        if self._combine is not None:
            return self._has_exact_totals(nests.leaves(result))
        return self._find_axes(chunk, result)

    def _is_due(self, state: Snapshot) -> bool:
        """Tell whether enough borders wait to be worth the looks at the state."""
        least = _borders_for_a_look(state)
        if least > _MOST_WAITING:
            self.stop()
        full = self._shelves.full
        self._most_full = max(self._most_full, len(full))
        if self._borders.stride > 1:
            is_heavy = len(full) * self._shelves.nbytes * _SHARES > self._memory
            return is_heavy or len(full) >= max(least, self._borders.room)
        return len(full) >= _MOST_SHELVES or sum(border.cuts for border in full) >= least

    def _start(self, keeper: Keeper, last: bool) -> None:
        shelves = self._shelves
        if last:
            shelves.close()
        on_host, self._on_host, full, shelves.full = self._on_host, [], shelves.full, []
        with self._or_stop():
            if waiting := [*itertools.starmap(self._uploaded, on_host), *full]:
                self._probe(keeper, waiting)

    def _uploaded(self, item: int, arrays: Any) -> Border:
        return Border(item, self._borders.across(item), self._trials.put(arrays))

    def _probe(self, keeper: Keeper, waiting: list[Border]) -> None:
        borders, axes = self._borders, self._axes
        with self._extra_calls(keeper, waiting[-1]) as state:
            groups = borders.gathered(waiting, axes)
            if self._imitates:
                groups = (one._replace(results=borders.as_if_cut(one, axes)) for one in groups)
            self._probes = Probes(self._trials, borders, self._examiner, state, groups, axes)

    @property
    def _has_patience(self) -> bool:
        return self._doubts < _MOST_DOUBTS and self._tried < _MOST_TRIALS

    def _judge(self, keeper: Keeper, ended: bool) -> Offence | None:
        started, self._probes, rereading = self._probes, None, self._rereading
        with self._or_stop():
            for doubt in started.doubted() if started else ():
                self.has_doubted |= self._selects or not doubt.is_slight
                # guard: rounding-uses-up-no-patience
                if self._meets_rounding and doubt.is_slight:
                    continue
                for border in doubt.borders:
                    if self._has_patience and (found := self._examine(keeper, border, doubt)):
                        return found
                self._doubts += 1
            # guard: lone-difference-is-no-period
            if ended:
                self._suspects, self._lone = self._suspects + self._lone, []
            is_time = ended or (rereading and rereading.at_any_time and not self._selects)
            while self._suspects and rereading and is_time:
                if found := self._examine_real_rows(keeper, self._suspects.pop(), rereading):
                    return found
        if not (self._has_patience or self._suspects):
            self.stop()
        return None

    def _examine(self, keeper: Keeper, border: Border, doubt: Doubt) -> Offence | None:
        borders, trials, examiner = self._borders, self._trials, self._examiner

        def staged(place: int) -> Sample:
            chunk = borders.in_a_chunk(border, place)
            return chunk.sample(trials.call(chunk.inputs))

        with self._extra_calls(keeper, border) as state:
            sample, seen, fault = self._in_two(border, state)
            # guard: rounding-at-a-border-costs-no-whole-chunk
            if fault and probes.is_another_kernels(seen, self._axes):
                self._meets_rounding = True
                return None
            # A few rows may all be NaN where no real chunk is, so a maximum needs the real rows.
            # guard: maximum-is-tried-on-real-rows
            if fault and not self._selects:
                # guard: border-is-tried-in-a-chunk
                if stays := examiner.stays(staged, borders, seen, state):
                    if not self._lacks_what_chunks_had(border, doubt, seen):
                        return self._offence(sample, fault, border)
                    self._suspects.append(border)
                self._lone = [border] if doubt.is_gross and not (stays or self._tried) else []
                self._tried += 1
                self._meets_rounding |= doubt.is_slight
            # guard: far-reach-is-examined
            elif self._rereading and (fault or (doubt.is_gross and border.results)):
                # A maximum's trial downloads next to nothing.
                self._tried += not self._selects
                self._doubts += self._selects
                self._suspects.append(border)
        return None

    def _lacks_what_chunks_had(self, border: Border, doubt: Doubt, seen: Seen) -> bool:
        """Such as the maximum that `fn` divides by. Then only real rows can tell."""
        if not (self._rereading and doubt.is_gross and border.results):
            return False
        width, axes = self._borders.result_width, self._axes
        at_cut = [slice(width - 1, width + 1)] * len(axes)
        real = list(map(take, border.results, axes, at_cut))
        # guard: imitated-results-excuse-nothing
        if self._imitates:
            real = self._rereading.results_at(border.item, axes)
        sides = list(map(take, seen.sides, axes, at_cut))
        # guard: border-without-the-chunks-maximum-is-read-again
        return bool(probes.difference(self._trials.download(real), sides, seen.inputs, axes))

    def _examine_real_rows(
        self, keeper: Keeper, border: Border, rereading: Rereading
    ) -> Offence | None:
        borders, item = self._borders, border.item

        def staged(place: int) -> Sample:
            return rereading.sample(item, borders.from_row(item, borders.position(item) - place))

        with self._extra_calls(keeper, border) as state:
            if not (self._selects and self._total):
                return rereading.examine(((item, one) for one in borders.leading_to(item)), state)
            sample, seen, fault = self._in_two(border, state)
            seen = seen._replace(total=self._trials.keep(self._total()))
            stays = fault and self._examiner.stays(staged, borders, seen, state)
            return self._offence(sample, fault, border) if fault and stays else None

    def _in_two(self, border: Border, state: Snapshot) -> tuple[Sample, Seen, Fault | None]:
        trials, width = self._trials, self._borders.width
        sample = border.sample(trials.call(border.inputs))
        both = self._examiner.comparison(sample, self.number, state).in_parts([width])
        whole, sides, inputs = trials.download([*both, border.inputs])
        fault = probes.difference(whole, sides, inputs, self._axes)
        return sample, Seen(whole, sides, inputs, width), fault

    def _offence(self, sample: Sample, fault: Fault, border: Border) -> Offence:
        rows = f"The rows around the cut at {self._borders.position(border.item)}"
        return Offence(sample, self.number, fault, rows)


def _borders_for_a_look(state: Snapshot) -> int:
    """Return how many are worth the looks at this state."""
    return 1 if state.only_computes else 1 + state.cost // _STATE_FOR_A_BORDER
