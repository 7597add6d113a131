"""Where and how the storage chunks of each input are decoded."""

import dataclasses
import math
import os
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from gapless._arrays import planning
from gapless._arrays.bands import BandReader
from gapless._arrays.coded_reader import CodedReader
from gapless._arrays.geometry import Plan
from gapless._arrays.operands import Operand
from gapless._arrays.options import LARGEST_CHUNK
from gapless._arrays.readers import ChunkReader
from gapless._arrays.repeats import Repeats, repeats
from gapless._arrays.sharing import SharingReader, shared_cut
from gapless._codecs import card
from gapless._codecs.batch import Outlines
from gapless._codecs.coding import Coding
from gapless._core import nests
from gapless._core.dtypes import Layout
from gapless._core.sizes import GIB, MIB
from gapless._core.spelling import option
from gapless._devices.device import Device
from gapless._engine.settings import Settings

# Beyond these, a decoded copy is cheaper than decoding again.
_MOST_REPEATS_HERE, _MOST_REPEATS_ON_CARD = 2.5, 8
_WORTH_OUTLINES = 2.5  # they read each storage chunk twice
_LEAST_TO_KEEP = MIB  # of an input that is decoded repeatedly
# The cores have decoded less than this before a launch has ended. The simulator takes any size.
_LEAST_FOR_A_CARD = {"cuda": 4 * MIB}
_HOST_BYTES_IN_FLIGHT, _LEAST_DEPTH = 3 * GIB // 2, 3  # half of the pinned pool


def appetite(inputs: Sequence[Operand], has_before: bool) -> planning.Appetite:
    """Return what "auto" should aim at. It depends on the files, not on the device at hand."""
    wanted = [
        card.appetite(coding)
        for operand in inputs
        for coding in _compressed(operand)
        if not has_before and card.unfit(coding, _decode(operand) == "device") is None
    ]
    return planning.Appetite(*map(max, zip((0, 0), *wanted, strict=True)))


class Circumstances(NamedTuple):
    for_callback: bool
    overwritten: Collection[Operand]
    memory: int | None
    out: Any


class Decoding:
    """Makes the readers of one run, and tells its line what they need."""

    def __init__(self, plan: Plan, device: Device, run: range, given: Circumstances) -> None:
        self._plan, self._device, self._run, self._given = plan, device, run, given
        self._scratch = self._heaviest = 0
        self._why_host: list[str] = []
        self._decoded_once: list[list[int]] = []

    def reader(self, operand: Operand) -> ChunkReader:
        """`operand` is in a file, but not as plain bytes."""
        plan, device, again = self._plan, self._device, self._repeats(operand)
        self._heaviest += self._chunk_bytes(operand)
        on_card = self._goes_to_card(operand, again)
        if operand in self._given.overwritten:
            return ChunkReader(operand, plan, device)
        is_large = math.prod(operand.shape) * operand.dtype.itemsize >= _LEAST_TO_KEEP
        if not on_card and again.least > _MOST_REPEATS_HERE and is_large:
            self._note_decoded_once(operand)
            return BandReader(operand, plan, device, self._run, _folders(self._given.out))
        if not on_card and (number := shared_cut(operand, plan)) is not None:
            return SharingReader(operand, plan, device, number)
        if not operand.codings:
            return ChunkReader(operand, plan, device)
        return CodedReader(operand, plan, device, on_card, self._outlines(operand, again))

    def adjust(self, settings: Settings) -> Settings:
        facts = dict(settings.facts)
        if self._why_host:
            facts["why_host"] = "; ".join(dict.fromkeys(self._why_host))
        repeated = facts.get("storage_chunks", ())
        facts["storage_chunks"] = [one for one in repeated if one not in self._decoded_once]
        depth = settings.depth
        if settings.elastic and self._heaviest > LARGEST_CHUNK and settings.before is None:
            depth = min(depth, max(_LEAST_DEPTH, _HOST_BYTES_IN_FLIGHT // self._heaviest))
        # guard: decoders-scratch-is-within-memory
        memory = settings.memory and settings.memory - self._scratch
        return dataclasses.replace(settings, facts=facts, depth=depth, memory=memory)

    def _goes_to_card(self, operand: Operand, again: Repeats) -> bool:
        stored = operand.packed or operand
        if stored.host is not None or (stored.codings and not _compressed(stored)):
            return False
        if (reason := self._obstacle(operand, again)) is None:
            self._scratch += self._scratch_for(operand, again)
            return True
        # guard: device-that-cannot-decode-is-refused
        if _decode(operand) == "device":
            raise ValueError(
                f"{operand.name} cannot be decoded on the device: {reason}. "
                f"Open it with {option('decode', 'auto')}."
            )
        if stored.storage:
            self._why_host.append(reason)
        return False

    def _obstacle(self, operand: Operand, again: Repeats) -> str | None:
        given, nbytes = self._given, self._chunk_bytes(operand)
        asked = _decode(operand) == "device"
        if _decode(operand) == "host":
            return f"{option('decode', 'host')} was passed"
        if given.for_callback:
            return "before needs the values"
        if operand in given.overwritten or operand.packed is not None:
            return "the work is done in place"
        if not operand.codings:
            return "only its format's library can read it"
        if reason := next(filter(None, (card.unfit(c, asked) for c in operand.codings)), None):
            return reason
        if again.least > _MOST_REPEATS_ON_CARD:
            return f"the cut goes across its storage chunks, {again.least:.0f} times"
        if not asked and nbytes < _LEAST_FOR_A_CARD.get(self._device.kind, 0):
            return "the chunks are too small to be worth a launch"
        needed = self._scratch + self._scratch_for(operand, again) + nbytes * (1 + again.least)
        if given.memory is not None and needed > given.memory:
            return f"{option('memory')} has no room for the decoder beside a chunk"
        found = (card.obstacle(coding, self._device, asked) for coding in operand.codings)
        return next(filter(None, found), None)

    def _scratch_for(self, operand: Operand, again: Repeats) -> int:
        times = max(card.appetite(coding).scratch for coding in operand.codings)
        return int(times * again.least * self._chunk_bytes(operand))

    def _chunk_bytes(self, operand: Operand) -> int:
        cuts = self._plan.cuts
        return planning.chunk_bytes([operand], cuts, [cut.step for cut in cuts])

    def _repeats(self, operand: Operand) -> Repeats:
        if operand.storage is None or 0 in operand.shape:
            return Repeats(1, 1)
        layout = Layout(operand.shape, operand.dtype)
        in_blocks = operand.stored is not None and operand.stored.reads_blocks
        return repeats(self._plan, layout, operand.storage, operand.codings if in_blocks else ())

    def _outlines(self, operand: Operand, again: Repeats) -> Outlines | None:
        if not again.grain or again.whole <= _WORTH_OUTLINES:
            return None
        self._note_decoded_once(operand)
        outlines: Outlines = operand.kept.setdefault(Outlines, Outlines(again.grain))
        return outlines

    def _note_decoded_once(self, operand: Operand) -> None:
        assert operand.storage is not None
        self._decoded_once.append([operand.storage[axis] for axis in self._plan.axes])


def _compressed(operand: Operand) -> list[Coding]:
    return [coding for coding in (operand.packed or operand).codings if card.working_steps(coding)]


def _decode(operand: Operand) -> str:
    return "auto" if operand.stored is None else operand.stored.decode


def _folders(out: Any) -> list[Path]:
    from gapless._formats import table

    paths = [leaf for leaf in nests.leaves(out) if isinstance(leaf, str | os.PathLike)]
    return [table.locate(path).path.parent for path in paths]
