"""Gives `fn` a few rows from all over the array in one piece, as no chunk has them.

In a slow fade, `x < x.max() / 2` is false in every chunk and in all its parts, and that is wrong.
A difference here is only a doubt, since the rows have gaps. Once the run has ended, real chunks
are read again to settle it.
"""

import functools
from collections.abc import Sequence
from typing import Any

from gapless._arrays.cut import far_rows
from gapless._arrays.cut.border_check import BorderCheck
from gapless._arrays.cut.borders import Border
from gapless._arrays.cut.comparisons import has_few_values
from gapless._arrays.cut.far_totals import FarTotals
from gapless._arrays.cut.gap_check import GapCheck, Kit
from gapless._arrays.cut.odd_total import OddTotal
from gapless._arrays.cut.probes import Doubt, Probes
from gapless._arrays.cut.rereading import Offence, Rereading
from gapless._arrays.cut.trials import nbytes_of, take
from gapless._arrays.geometry import Chunk
from gapless._arrays.keeper import Call, Keeper
from gapless._core import nests
from gapless._engine.sinks import Sink
from gapless._frameworks.state import Snapshot

_SHARES = 8  # of `memory`, for the results of all the pieces


class Overview(GapCheck):
    """Its pieces are shaped as borders are, and come from the chunks at the indexes `picks`.

    For rows that may be times it takes those that are `near` each other, since `fn` may make a grid
    from the first to the last. It also follows up a doubt that the check of the borders `beside` it
    has let pass.
    """

    def __init__(
        self, kit: Kit, rereading: Rereading, picks: list[int], near: list[int],
        beside: BorderCheck | None,
    ) -> None:  # fmt: skip
        super().__init__(kit)
        self._rereading = rereading
        self._picks, self._near, self._beside = picks, near, beside
        self._on_doubt: list[int] = []  # the picks, while only the first and the last are taken
        self._collects = self._is_aligned = False
        self._last, self._has_seen_the_last = picks[-1], False
        self._inputs: list[list[Any]] = []
        self._results: list[list[Any]] = []
        self._kept = 0
        self._compares_bytes, self._has_floats = True, False
        self._started: tuple[Border, Probes] | None = None
        self._totals: FarTotals | None = None
        self._odd = OddTotal(kit.trials)

    def begin(self, run: range, sink: Sink) -> None:
        """A run that lacks some of the picks reads them all again, if it has the last chunk."""
        self._collects = self._picks[0] in run and self._picks[-1] in run
        self._last = self._picks[-1] if self._collects else self._borders.plan.count - 1
        is_short = self._beside and self._beside.takes_one_call and self._picks == self._near
        # The borders, in one piece, are an overview of all but the array's ends.
        # guard: short-run-has-its-overview-on-a-shelf
        if is_short and self._collects and not self._combine:
            self._on_doubt = self._picks
            self._picks = self._near = [self._picks[0], self._last]

    @property
    def nbytes(self) -> int:
        """For the pieces, the same in one, and the call on them."""
        return 3 * self._kept

    @property
    def has_work(self) -> bool:
        return bool(self._inputs) and self._has_seen_the_last

    def proceed(self, keeper: Keeper, settle: Call, ended: bool) -> Offence | None:
        if not self._has_seen_the_last:
            return None
        settle()
        with self._or_stop():
            # guard: overview-reads-what-other-runs-compute
            if ended and not self._collects:
                pieces = map(self._borders.piece, self._picks)
                self._inputs = [self._trials.put(self._rereading.read(piece)) for piece in pieces]
            if self._inputs and not self._start(keeper):
                self._picks, self._collects = self._near, False
                return self.proceed(keeper, settle, ended)
            if ended and (self._started or self._totals):
                return self._conclude(keeper)
        return None

    def review(self, keeper: Keeper) -> Offence | None:
        """Check with no real call to watch."""
        with self._or_stop():
            piece = self._borders.piece(self._picks[-1])
            border = Border(0, piece, self._trials.put(self._rereading.read(piece)))
            self._has_seen_the_last = self._takes(piece, self._first_result(keeper, border))
        return self.proceed(keeper, lambda: None, ended=True)

    def stop(self) -> None:
        if self._started is not None:
            self._started[1].cancel()
        if self._totals is not None:
            self._totals.cancel()
        self.active, self._started, self._totals, self._kept = False, None, None, 0
        self._inputs, self._results, self._odd = [], [], OddTotal(self._trials)

    def _wants(self, index: int) -> bool:
        return self._has_floats or self._is_picked(index)

    def _is_picked(self, index: int) -> bool:
        return index in self._picks if self._collects else index == self._last

    def _put_inputs(self, chunk: Chunk, chunks: Any) -> None:
        if self._collects and self._is_picked(self._index):
            axis, rows = self._borders.cut.axis, self._borders.piece_in(chunk).rows
            blocks = map(self._trials.block, nests.leaves(chunks))
            self._inputs.append(self._keep([take(block, axis, rows) for block in blocks]))

    def _put_result(self, chunk: Chunk, result: Any) -> bool:
        borders = self._borders
        self._has_seen_the_last = self._index >= self._last
        if self._is_picked(self._index) and not self._takes(chunk, result):
            return False
        if self._has_floats and chunk.size == self._full_size:
            self._odd.note(self._index, result)
        if self._collects and self._is_aligned:
            kept = chunk.trim(self.number).kept
            pairs = zip(map(self._trials.block, nests.leaves(result)), self._axes, strict=True)
            core = borders.piece_in(chunk).core
            self._results.append(self._keep([take(take(x, ax, kept), ax, core) for x, ax in pairs]))
        return True

    @functools.cached_property
    def _full_size(self) -> int:
        return self._borders.plan.chunk(0).size

    def _takes(self, chunk: Chunk, result: Any) -> bool:
        found = nests.leaves(result)
        if self._combine is not None:
            return self._choose_comparisons(found)
        if not self._find_axes(chunk, result):
            return False
        self._is_aligned = self._has_a_row_for_each(chunk, result)
        each = nbytes_of(found) * self._borders.length // chunk.extents[self.number].length
        # guard: large-results-get-no-overview
        return each * len(self._picks) * _SHARES <= self._memory

    def _choose_comparisons(self, totals: list[Any]) -> bool:
        """Return whether any suits these leaves of a result of `reduce`."""
        kinds = {self._trials.kind_of(self._trials.block(leaf)) for leaf in totals}
        # guard: total-of-floats-gets-far-rows
        self._has_floats = not self._selects and not kinds <= {"i", "u", "b"}
        is_exact = has_few_values(totals) if self._selects else self._has_exact_totals(totals)
        self._compares_bytes = is_exact
        return is_exact or self._has_floats

    def _keep(self, blocks: list[Any]) -> list[Any]:
        self._kept += nbytes_of(blocks)
        return self._trials.keep(blocks).leaves

    def _start(self, keeper: Keeper) -> bool:
        """Return False if the pieces are too far apart."""
        trials, borders, count = self._trials, self._borders, len(self._picks)
        pieces, cores, self._inputs, self._results = self._inputs, self._results, [], []
        inputs = [trials.join(borders.cut.axis, *column) for column in zip(*pieces, strict=True)]
        # guard: times-are-never-far-apart
        if self._picks != self._near and far_rows.may_be_times(trials, inputs, borders.cut.axis):
            return False
        results = list(map(trials.join, self._axes, *cores)) if len(cores) == count else None
        border = Border(0, borders.in_a_row(count), inputs, results, count)
        with self._extra_calls(keeper, border) as state:
            if self._compares_bytes:
                probes = Probes(trials, borders, self._examiner, state, [border], self._axes)
                self._started = border, probes
            if self._combine and self._has_floats:
                self._totals = FarTotals(trials, self._rereading, border, self._combine)
        return True

    def _conclude(self, keeper: Keeper) -> Offence | None:
        started, totals, self._started, self._totals = self._started, self._totals, None, None
        odd, full = self._odd, self._borders.full
        self.stop()
        doubts = list(started[1].doubted()) if started else []
        # guard: doubt-in-a-short-run-gets-all-picks
        if self._on_doubt and (self._borders_have_doubted or not all(d.is_slight for d in doubts)):
            self._picks = self._near = self._on_doubt
            self._on_doubt, self._collects = [], False
            return self.proceed(keeper, lambda: None, ended=True)
        if totals and totals.is_in_doubt():
            with self._extra_calls(keeper, totals.overview) as state:
                if offence := totals.offence(self._picks, state):
                    return offence
                # guard: odd-total-is-examined
                if offence := self._rereading.examine(((i, full(i)) for i in odd.indexes()), state):
                    return offence
        return started and self._judge(keeper, started[0], doubts)

    @property
    def _borders_have_doubted(self) -> bool:
        return self._beside is not None and self._beside.has_doubted

    def _judge(self, keeper: Keeper, border: Border, doubts: list[Doubt]) -> Offence | None:
        places, gross = self._places_to_try(border, doubts), sum(d.is_gross for d in doubts)
        # What differs from the real results in every piece has a nearer cause.
        is_far = 0 < gross < border.cuts
        if not (places or is_far):
            return None
        with self._extra_calls(keeper, border) as state:
            offence = self._in_real_chunks(border, places, state) if places else None
            # guard: far-rows-are-tried-in-a-real-chunk
            if is_far and not offence:
                return far_rows.offence_in(border, self._picks, self._rereading, state)
            return offence

    def _places_to_try(self, border: Border, doubts: list[Doubt]) -> list[int]:
        """Return where to ask whether `fn` mixes the overview's rows. Any one may agree by luck."""
        cut, count = self._borders.cut, border.cuts
        is_rounding = sum(len(doubt.borders) for doubt in doubts if doubt.is_slight) == count
        # guard: borders-doubt-is-followed-up
        is_doubted = self._borders_have_doubted or (doubts and (self._selects or not is_rounding))
        # guard: transform-reads-nothing-again
        if cut.low or cut.high:
            return []  # a transform would seem to mix them
        halves: Sequence[int]
        if self._selects:
            halves = range(1, 2 * count) if is_doubted else ()
        elif is_doubted:
            halves = count, count // 2, count * 3 // 2
        else:
            # What a count or a selection gains and loses may cancel.
            # guard: count-is-always-tried
            halves = () if self._is_aligned else (count,)
        return [half * self._borders.width for half in halves]

    def _in_real_chunks(self, border: Border, places: list[int], state: Snapshot) -> Offence | None:
        sample, full = border.sample(self._trials.call(border.inputs)), self._borders.full
        # guard: flips-in-an-overview-read-nothing
        if not any(map(self._examiner.comparison(sample, self.number, state).may_mix, places)):
            return None
        # guard: fn-that-mixes-rows-is-examined-in-every-pick
        if self._selects:
            return self._rereading.examine(((i, full(i)) for i in self._picks), state)
        # It gives up after a few, and the first chunks have had their turn.
        return self._rereading.examine_while_it_mixes(self._picks[::-1], state)
