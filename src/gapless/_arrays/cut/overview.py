"""Gives `fn` a few rows from all over the array in one piece, as no chunk has them.

In a slow fade, `x < x.max() / 2` is false in every chunk and in all its parts, and that is wrong.
A difference here is only a doubt, since the rows have gaps. Real chunks are then read again, and
are cut in two as they are, and with far rows in place of their first or last.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from gapless._arrays.cut.borders import Border, Borders
from gapless._arrays.cut.comparisons import has_few_values
from gapless._arrays.cut.examiner import Examiner
from gapless._arrays.cut.gap_check import GapCheck, Offence, Rereading, described
from gapless._arrays.cut.keeper import Call, Keeper
from gapless._arrays.cut.probes import Doubt, Probes
from gapless._arrays.cut.trials import NoTrial, Result, Sample, Trials, take
from gapless._arrays.fold import Combine
from gapless._arrays.geometry import Chunk
from gapless._core import nests
from gapless._engine.sinks import Sink
from gapless._frameworks.state import Snapshot

_SHARES = 8  # of `memory`, for the results of all the pieces
_MOST_UNMIXED = 3  # real chunks. What mixes rows in the overview alone has a period.


class Overview(GapCheck):
    """Its pieces are shaped as borders are, and come from the chunks at the indexes `picks`."""

    def __init__(
        self, trials: Trials, borders: Borders, examiner: Examiner, combine: Combine | None,
        rereading: Rereading, memory: int, picks: list[int],
    ) -> None:  # fmt: skip
        super().__init__(trials, borders, examiner, combine)
        self._rereading, self._memory, self._picks = rereading, memory, picks
        self._wanted: list[int] = []  # the picks that are yet to come in this run
        self._axes: list[int] = []
        self._inputs: list[list[Any]] = []
        self._results: list[list[Any]] = []
        self._on_host: list[Any] = []  # the pieces of chunks that other runs compute
        self._kept = 0
        self._started: tuple[Border, Probes] | None = None

    def begin(self, run: range, sink: Sink) -> None:
        if self.active and self._picks[-1] in run:
            self._wanted = [index for index in self._picks if index in run]
            earlier = (self._borders.piece(index) for index in self._picks if index < run.start)
            with self._or_stop():
                # guard: overview-reads-what-other-runs-compute
                self._on_host = list(map(self._rereading.read, earlier))

    def _wants(self, index: int) -> bool:
        return index in self._wanted

    def _put_inputs(self, chunk: Chunk, chunks: Any) -> None:
        self._wanted.remove(self._index)
        blocks, rows = (
            map(self._trials.block, nests.leaves(chunks)),
            self._borders.piece_in(chunk).rows,
        )
        self._inputs.append(self._keep([take(x, self._borders.cut.axis, rows) for x in blocks]))

    @property
    def nbytes(self) -> int:
        """For the pieces, the same in one, and the call on them."""
        return 3 * self._kept

    @property
    def has_work(self) -> bool:
        return bool(self._inputs) and not self._wanted

    def proceed(self, keeper: Keeper, settle: Call, prompt: bool, ended: bool) -> Offence | None:
        if self.has_work:
            settle()
        with self._or_stop():
            if self.has_work:
                self._start(keeper)
            # guard: overview-is-judged-before-the-last-write
            if self._started and (ended or (prompt and self._rereading.at_any_time)):
                (border, probes), self._started = self._started, None
                self.stop()
                return self._judge(keeper, border, list(probes.doubted()))
        return None

    def stop(self) -> None:
        if self._started is not None:
            self._started[1].cancel()
        self.active, self._started, self._kept = False, None, 0
        self._wanted, self._inputs, self._results, self._on_host = [], [], [], []

    def _keep(self, blocks: list[Any]) -> list[Any]:
        self._kept += sum(block.nbytes for block in blocks)
        return self._trials.keep(blocks).leaves

    def _put_result(self, chunk: Chunk, result: Any) -> bool:
        borders, found = self._borders, nests.leaves(result)
        if self._combine is not None:
            return has_few_values(found) if self._selects else self._has_exact_totals(found)
        with contextlib.suppress(NoTrial):
            self._axes = self._axes or self._examiner.axes(
                chunk, Result(result, found), self.number
            )
        if not self._axes:
            return False
        length, kept = borders.cut.trim(chunk.extents[self.number], borders.plan.crop)
        pairs = list(zip(map(self._trials.block, found), self._axes, strict=True))
        each = sum(block.nbytes for block, _ in pairs) * borders.length // borders.cut.step
        # guard: large-results-get-no-overview
        if each * len(self._picks) * _SHARES > self._memory:
            return False
        if all(block.shape[axis] == length for block, axis in pairs):
            core = borders.piece_in(chunk).core
            self._results.append(self._keep([take(take(x, ax, kept), ax, core) for x, ax in pairs]))
        return True

    def _start(self, keeper: Keeper) -> None:
        trials, borders, count = self._trials, self._borders, len(self._picks)
        pieces, self._inputs = [*map(trials.put, self._on_host), *self._inputs], []
        cores, self._results = self._results, []
        if keeper.state.compiled:
            self.stop()
            return
        inputs = [trials.join(borders.cut.axis, *one) for one in zip(*pieces, strict=True)]
        results = list(map(trials.join, self._axes, *cores)) if len(cores) == count else None
        border = Border(0, borders.in_a_row(count), inputs, results, count)
        with self._extra_calls(keeper, border) as state:
            probes = Probes(trials, borders, self._examiner, state, [border], self._axes)
            self._started = border, probes

    def _judge(self, keeper: Keeper, border: Border, doubts: list[Doubt]) -> Offence | None:
        count, cut = len(self._picks), self._borders.cut
        gross = [piece.item for doubt in doubts if doubt.is_gross for piece in doubt.borders]
        # What differs in every piece has a nearer cause. Three do for a rise, a fall and a dip.
        is_far = gross and (border.results is None or len(gross) < count)
        far = [gross[at] for at in (-1, 0, len(gross) // 2)] if is_far else []
        is_rounding = sum(len(doubt.borders) for doubt in doubts if doubt.is_slight) == count
        # guard: rounding-with-a-halo-reads-nothing
        near = doubts and not (is_rounding or cut.low or cut.high)
        if not (far or near):
            return None
        with self._extra_calls(keeper, border) as state:
            offence = self._in_real_chunks(state) if near and self._mixes(border, state) else None
            found = (self._with_far_rows(border, piece, state) for piece in dict.fromkeys(far))
            return offence or next(filter(None, found), None)

    def _mixes(self, border: Border, state: Snapshot) -> bool:
        sample = border.sample(self._trials.call(border.inputs))
        comparison = self._examiner.comparison(sample, self.number, state)
        # guard: flips-in-an-overview-read-nothing
        return self._selects or comparison.mixes(border.cuts // 2 * self._borders.length)

    def _in_real_chunks(self, state: Snapshot) -> Offence | None:
        examiner, patience = self._examiner, _MOST_UNMIXED
        for sample in map(self._chunk_of, range(len(self._picks))):
            comparison = examiner.comparison(sample, self.number, state)
            if self._selects or all(map(comparison.mixes, sample.span(self.number).places())):
                # guard: fn-that-mixes-rows-is-examined-in-every-pick
                if fault := examiner.examine(sample, self.number, set(), state).fault:
                    return Offence(sample, fault, described(sample.chunk))
            elif not (patience := patience - 1):
                break
        return None

    def _chunk_of(self, piece: int) -> Sample:
        index = self._picks[piece]
        return self._sampled(self._rereading.read, index, self._borders.plan.chunk(index))

    def _with_far_rows(self, border: Border, piece: int, state: Snapshot) -> Offence | None:
        sample = self._chunk_of(piece)
        for inputs, places, words in self._spliced(sample, border.inputs, piece):
            made = sample._replace(inputs=inputs, result=self._trials.call(inputs))
            # guard: far-rows-are-tried-in-a-real-chunk
            if fault := self._examiner.fault_at(made, self.number, places, state):
                return Offence(made, fault, f"{described(sample.chunk)}, with {words}")
        return None

    def _spliced(
        self, sample: Sample, far: list[Any], piece: int
    ) -> Iterator[tuple[list[Any], list[int], str]]:
        """Yield a chunk's inputs with far rows at one end, and places to cut away from those."""
        span, length, axis = sample.span(self.number), self._borders.length, self._borders.cut.axis
        room, places = span.length // 4, span.places()

        def joined(*parts: tuple[list[Any], slice]) -> list[Any]:
            each = ([take(block, axis, rows) for block in blocks] for blocks, rows in parts)
            return [self._trials.join(axis, *one) for one in zip(*each, strict=True)]

        if rows := min(room, piece * length):
            inputs = joined((far, slice(rows)), (sample.inputs, slice(rows, None)))
            yield inputs, [span.length - at for at in places], "earlier ones in place of the first"
        if rows := min(room, (len(self._picks) - 1 - piece) * length):
            inputs = joined((sample.inputs, slice(-rows)), (far, slice(-rows, None)))
            yield inputs, places, "later ones in place of the last"
