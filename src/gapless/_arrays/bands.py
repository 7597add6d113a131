"""Decodes once the storage chunks that a cut goes across, such as frames that are cut into rows.

A band is all that some neighbouring chunks need. It is kept decoded, in blocks that suit the cut.
"""

import contextlib
import itertools
import math
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from gapless._arrays.coded_reader import CodedReader
from gapless._arrays.geometry import Chunk, Plan
from gapless._arrays.operands import Operand
from gapless._arrays.readers import ChunkReader
from gapless._arrays.scratch import Scratch
from gapless._codecs import threads
from gapless._codecs.chunks import Chunks, Part, corners
from gapless._codecs.coding import Coding
from gapless._core.dtypes import Array, Shape, native
from gapless._core.sizes import MIB, round_up
from gapless._devices.device import Device
from gapless._devices.views import Host
from gapless._formats.boxes import Box, grid, intersection, lengths, whole_box, within
from gapless._formats.parts import read_parts
from gapless._formats.stored import StoredArray

_PIECE = 128 * MIB  # what is decoded at once
_WORTH_A_BAND = 3  # reads of the same storage chunks. Writing and reading a band cost under two.
_LAYERS = 4  # of storage chunks, where neighbouring bands must both decode the one between them


class Band(StoredArray):
    """The input, of which one box is read from its decoded copy."""

    def __init__(self, source: Operand, plan: Plan, box: Box, served: range) -> None:
        """`served` has the numbers, along the first cut, of the chunks that lie in the box."""
        assert source.stored is not None
        assert source.storage is not None
        super().__init__(source.stored.location, source.shape, native(source.dtype))
        self._source, self._box, self.served = source.stored, box, served
        self._piece = _piece(lengths(box), source.storage, self.dtype.itemsize)
        self._coding = Coding(_block(lengths(box), self._piece, plan), self.dtype)
        self._grid = grid(lengths(box), self._coding.chunk)
        self._filling = threading.Lock()
        self._scratch: Scratch | None = None

    @property
    def codings(self) -> Sequence[Coding]:
        return [self._coding]

    def fill(
        self, source: Operand, device: Device, folders: Sequence[Path], closed: threading.Event
    ) -> None:
        with self._filling:
            if self._scratch is not None:
                return
            scratch = Scratch(math.prod(self._grid), self._coding.nbytes, folders, source.name)
            for corner in corners(whole_box(lengths(self._box)), self._piece).tolist():
                # guard: filling-stops-with-the-line
                if closed.is_set():
                    raise InterruptedError
                self._copy(corner, source, scratch, device)
            self._scratch = scratch

    def _copy(self, corner: list[int], source: Operand, scratch: Scratch, device: Device) -> None:
        sides = list(zip(corner, self._piece, self._box, strict=True))
        index = tuple(slice(s.start + at, min(s.start + at + n, s.stop)) for at, n, s in sides)
        values, block = np.asarray(source.read(index, device)), self._coding.chunk

        def keep(at: Array) -> None:
            part = values[tuple(slice(a, a + n) for a, n in zip(at, block, strict=True))]
            if part.shape != block or part.dtype != self.dtype or not part.flags.c_contiguous:
                part, given = np.zeros(block, self.dtype), part
                part[whole_box(given.shape)] = given
            scratch.write(int(np.ravel_multi_index((at + corner) // block, self._grid)), part)

        threads.each(keep, list(corners(whole_box(values.shape), block)), device)

    def parts(self, box: Box) -> contextlib.AbstractContextManager[list[Part] | None]:
        if self._scratch is None or intersection(box, self._box) != box:
            return contextlib.nullcontext()
        inner, coding = within(box, self._box), self._coding
        corner = corners(inner, coding.chunk)
        numbers = np.ravel_multi_index(tuple((corner // coding.chunk).T), self._grid)
        file, offset = self._scratch.locate(numbers)
        name = f"the decoded copy of {self.location}"
        chunks = Chunks(coding, name, self._scratch.files, corner, file, offset, coding.nbytes)
        return contextlib.nullcontext([Part(chunks, inner, within(box, box))])

    def read(self, box: Box) -> Array:
        return read_parts(self, box, self._source.read)


class Bands:
    """Says which band serves each chunk. It lasts from one run of a plan's chunks to the next."""

    def __init__(self, plan: Plan, storage: Shape) -> None:
        self.plan, self._cut = plan, plan.cuts[plan.order[0]]
        self._layer = storage[self._cut.axis]
        self._a_row = plan.count // self._cut.count
        self._latest: Band | None = None
        self._unserved = 0

    def serving(self, operand: Operand, index: int, stop: int) -> Band | None:
        """Return the band for a chunk, in a run that ends before `stop`, if one is worth it."""
        number = index // self._a_row
        if self._latest is not None and number in self._latest.served:
            return self._latest
        served = self._served_from(number)
        left = served.stop * self._a_row - index
        # A cluster's runs are short. Enough of them are worth a band too.
        # guard: short-run-makes-no-band
        if min(left, stop - index + self._unserved) < _WORTH_A_BAND:
            self._unserved += 1
            return None
        self._latest, self._unserved = (
            Band(operand, self.plan, self._box(operand, served), served),
            0,
        )
        return self._latest

    def _served_from(self, number: int) -> range:
        cut, layer = self._cut, self._layer
        nested = not (cut.low or cut.high) and 0 in (layer % cut.step, cut.step % layer)
        layers = 1 if nested or layer <= cut.step else _LAYERS
        end = (number * cut.step // layer + layers) * layer
        return range(number, min(cut.count, -(-end // cut.step)))

    def _box(self, operand: Operand, served: range) -> Box:
        cut, layer = self._cut, self._layer
        start = max(0, served.start * cut.step - cut.low)
        stop = min(cut.length, served.stop * cut.step + cut.high)
        # Pieces are counted from its start, and must not cut storage chunks.
        if stop > round_up(start + 1, layer):
            start -= start % layer
        box = list(whole_box(operand.shape))
        box[cut.axis] = slice(start, stop)
        return tuple(box)


class BandReader(ChunkReader):
    """Chunks are announced in order, and may then be read on any thread."""

    owns = True

    def __init__(
        self, operand: Operand, plan: Plan, device: Device, run: range, folders: Sequence[Path]
    ) -> None:
        super().__init__(operand, plan, device)
        assert operand.storage is not None
        bands = operand.kept.get(Bands)
        if bands is None or bands.plan != plan:
            bands = operand.kept[Bands] = Bands(plan, operand.storage)
        self._bands: Bands = bands
        self._indexes: Iterator[int] = itertools.count(run.start)
        self._stop, self._folders = run.stop, folders
        self._announced: dict[Chunk, Band | None] = {}
        self._closed = threading.Event()

    def announce(self, chunk: Chunk) -> Chunk:
        self._announced[chunk] = self._bands.serving(self.operand, next(self._indexes), self._stop)
        return chunk

    def read(self, chunk: Chunk, private: bool) -> Host:
        operand = self.operand
        if (band := self._announced.pop(chunk)) is not None:
            band.fill(operand, self._device, self._folders, self._closed)
            operand = Operand(band, operand.name)
        values = CodedReader(operand, self._plan, self._device).read(chunk, private)
        assert isinstance(values, np.ndarray)
        return values

    def close(self) -> None:
        self._closed.set()


def _piece(shape: Shape, storage: Shape, itemsize: int) -> Shape:
    """Return the shape of whole storage chunks, from the last axis on, that are decoded at once."""
    piece = list(map(min, shape, storage))
    for axis in reversed(range(len(shape))):
        times = max(1, _PIECE // (math.prod(piece) * itemsize))
        piece[axis] = min(shape[axis], piece[axis] * times)
    return tuple(piece)


def _block(shape: Shape, piece: Shape, plan: Plan) -> Shape:
    """Return the shape of the blocks. None lies in two pieces, or is longer than a chunk."""
    block = list(piece)
    for cut in plan.cuts:
        side, longest = piece[cut.axis], min(cut.step, piece[cut.axis])
        fits = (n for n in range(longest, 0, -1) if side == shape[cut.axis] or side % n == 0)
        block[cut.axis] = next(fits)
    return tuple(block)
