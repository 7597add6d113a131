"""Copies the ends of each chunk, and of its result, side by side on the device.

This runs for every chunk, so it takes two assignments for each array, and little else.
"""

from typing import Any

from gapless._arrays.cut.borders import Border, Borders
from gapless._arrays.cut.trials import Trials, nbytes_of, take
from gapless._arrays.geometry import Extent, resized
from gapless._core import nests

# Borders without a result for each position take a call each.
_WITHOUT_RESULTS = 8
_SHARES = 32  # of `memory`, for the results on a shelf. Its inputs are half a chunk at most.


class _Boards:
    """For each of some blocks, an array like it of another length."""

    def __init__(self, trials: Trials, like: list[Any], axes: list[int], length: int) -> None:
        self._trials, self._axes = trials, axes
        pairs = list(zip(like, axes, strict=True))
        self._blocks = [trials.empty_like(x, resized(x.shape, [ax], [length])) for x, ax in pairs]
        self.nbytes = nbytes_of(self._blocks)
        self._leading = [(slice(None),) * (axis % len(x.shape)) for x, axis in pairs]

    def put(self, at: int, blocks: list[Any], start: int, stop: int) -> None:
        workable, here, there = (
            self._trials.workable,
            slice(at, at + stop - start),
            slice(start, stop),
        )
        for board, block, leading in zip(self._blocks, blocks, self._leading, strict=True):
            workable(board)[(*leading, here)] = workable(block)[(*leading, there)]

    def rows(self, start: int, stop: int) -> list[Any]:
        pairs = zip(self._blocks, self._axes, strict=True)
        return [take(block, axis, slice(start, stop)) for block, axis in pairs]


class _Shelf:
    """The borders in front of chunks that follow each other, from the chunk `item` on."""

    def __init__(self, item: int, room: int, inputs: _Boards) -> None:
        self.item, self.room, self.inputs = item, room, inputs
        self.results: _Boards | None = None
        self.count = self.length = self.results_length = 0


class Shelves:
    """Each lane of tiles has one open. Where lanes take turns, that holds a single border."""

    def __init__(self, trials: Trials, borders: Borders, memory: int) -> None:
        self._trials, self._borders, self._memory = trials, borders, memory
        self.full: list[Border] = []
        self._open: dict[int, _Shelf] = {}  # by the chunk that each waits for
        self._latest: _Shelf  # it has the last chunk's end
        self._joined: _Shelf | None = None  # it has the last chunk's beginning
        self._is_aligned = True
        self.nbytes = 0
        """Of one shelf."""
        self._tail: tuple[_Boards, int, int]  # where the last chunk's end lies

    def put_inputs(self, index: int, extent: Extent, arrays: Any) -> None:
        borders, cut, shelf = self._borders, self._borders.cut, self._open.pop(index, None)
        blocks = list(map(self._trials.block, nests.leaves(arrays)))
        front, end = cut.low + borders.width, extent.low + extent.stop - extent.start
        if shelf and not extent.start:
            self._shelve(shelf)
            shelf = None
        if shelf:
            stop = min(extent.length - extent.pad, extent.low + borders.width + cut.high)
            shelf.inputs.put(shelf.length + front, blocks, extent.low, stop)
            shelf.count += 1
            shelf.length += front + stop - extent.low
        self._joined = shelf
        if shelf is None or shelf.count == shelf.room or end < front:
            room = borders.room if self._is_aligned else min(borders.room, _WITHOUT_RESULTS)
            room = room if borders.stride == 1 else 1
            boards = _Boards(self._trials, blocks, [cut.axis] * len(blocks), room * borders.length)
            shelf = _Shelf(index + borders.stride, room, boards)
        self._latest = self._open[index + borders.stride] = shelf
        shelf.inputs.put(shelf.length, blocks, max(0, end - front), end)
        self._tail = shelf.inputs, shelf.length, shelf.length + min(front, end)

    def put_result(self, extent: Extent, result: Any, axes: list[int]) -> None:
        """`axes` are those along which its leaves are joined. Only `map` has any."""
        borders, joined, shelf = self._borders, self._joined, self._latest
        trim, rows = borders.cut.trim(extent, borders.plan.crop), borders.result_width
        blocks = list(map(self._trials.block, nests.leaves(result))) if axes else []
        self._is_aligned, kept = trim.fits(blocks, axes), trim.kept
        if joined and not self._is_aligned:
            joined.results = None
        elif joined and joined.results:
            stop = min(kept.start + rows, kept.stop)
            joined.results.put(joined.results_length + rows, blocks, kept.start, stop)
            joined.results_length += rows + stop - kept.start
        if shelf is not joined:
            self._shelve(joined)
            each = nbytes_of(blocks) * borders.length // extent.length
            if each * max(_SHARES, 8 * borders.stride) > 2 * self._memory:
                raise MemoryError
            # guard: large-results-get-short-shelves
            shelf.room = max(1, min(shelf.room, self._memory // _SHARES // max(1, each)))
            if self._is_aligned:
                shelf.results = _Boards(self._trials, blocks, axes, shelf.room * 2 * rows)
            self.nbytes = shelf.inputs.nbytes + shelf.room * each
        if shelf.results:
            shelf.results.put(shelf.results_length, blocks, max(0, kept.stop - rows), kept.stop)

    def close(self) -> None:
        """Count the shelves that are being filled as full."""
        while self._open:
            self._shelve(self._open.popitem()[1])

    def last_rows(self) -> list[Any]:
        """Return a chunk that ends as the last real one did."""
        (boards, start, stop), cut = self._tail, self._borders.cut
        length = cut.low + cut.step + cut.high
        return [self._trials.stretched(x, cut.axis, length) for x in boards.rows(start, stop)]

    def _shelve(self, shelf: _Shelf | None) -> None:
        if shelf and shelf.count:
            chunk = self._borders.across(shelf.item, shelf.count)
            results = shelf.results.rows(0, shelf.results_length) if shelf.results else None
            inputs = shelf.inputs.rows(0, shelf.length)
            self.full.append(Border(shelf.item, chunk, inputs, results, shelf.count))
