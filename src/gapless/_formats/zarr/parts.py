"""Where the chunks of a Zarr array in a folder lie, and how they are coded."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gapless._codecs import coding as steps
from gapless._codecs import host
from gapless._codecs.chunks import MISSING, Chunks, Keys, Part, corners
from gapless._codecs.coding import Coding, Step
from gapless._core.dtypes import Array, DType, Shape
from gapless._formats.boxes import Box, lengths
from gapless._formats.parts import PAST_ANY_END, part_of

SHUFFLES: dict[Any, Any] = {
    0: "none", 1: "byte", 2: "bit", "noshuffle": "none", "shuffle": "byte", "bitshuffle": "bit"
}  # fmt: skip
_PLAIN_STEPS: dict[str, Step] = {
    "zstd": steps.Zstd(), "gzip": steps.Gzip(), "zlib": steps.Zlib(), "lz4": steps.Lz4(),
    "fletcher32": steps.Fletcher32(),
}  # fmt: skip

Codec = tuple[str, Mapping[str, Any]]  # its name and its configuration
StepOf = Callable[[str, Mapping[str, Any]], Step | None]
Load = Callable[[Chunks], Chunks]


class Shards(NamedTuple):
    shape: Shape
    table: Coding
    """Of a shard's offsets and lengths, as one chunk of an array that has all the shards'."""
    table_at_end: bool


class ZarrChunks(NamedTuple):
    coding: Coding
    keys: Keys
    shards: Shards | None
    load: Load = lambda chunks: chunks
    """Fetches the bytes of chunks whose files native threads cannot open."""

    def part(self, box: Box, name: str) -> Part:
        return part_of(self.load(self._behind(box, name)), box)

    def _behind(self, box: Box, name: str) -> Chunks:
        corner = corners(box, self.coding.chunk)
        if self.shards is None:
            return Chunks(self.coding, name, self.keys, corner, may_be_absent=True)
        shape = self.shards.shape
        sides = zip(box, shape, strict=True)
        touched = tuple(slice(side.start // n, -(-side.stop // n)) for side, n in sides)
        numbers = corners(touched, (1,) * len(shape))
        keys = self.keys
        paths = [keys.prefix + keys.separator.join(map(str, row)) for row in numbers.tolist()]
        file = np.ravel_multi_index(tuple((corner // shape - numbers[0]).T), lengths(touched))
        inner = tuple((corner % shape // self.coding.chunk).T)
        offset, length = _tables(self.shards, paths, name, self.load)[(file, *inner)].T
        # guard: nonsense-in-a-shards-table-is-damage
        length[((offset < 0) | (length < 0)) & ((offset != -1) | (length != -1))] = PAST_ANY_END
        return Chunks(self.coding, name, paths, corner, file, np.maximum(offset, 0), length)


def _tables(shards: Shards, paths: Sequence[str], name: str, load: Load) -> Array:
    coding = shards.table
    size = coding.nbytes + 4 * len(coding.steps)
    tables = np.empty((len(paths), *coding.chunk[1:]), np.int64)
    box = tuple(slice(0, length) for length in tables.shape)
    chunks = Chunks(
        coding, f"the shard tables of {name}", paths, corners(box, coding.chunk),
        np.arange(len(paths)), -size * shards.table_at_end, size, may_be_absent=True,
    )  # fmt: skip
    host.decode([part_of(load(chunks), box)], tables)
    return tables


def chunks_of(array: Any, folder: Path | str, chunk: Shape) -> ZarrChunks | None:
    """Return None if only zarr can read the array. `chunk` is the shape that is coded as one."""
    if not chunk or array.dtype.kind not in "biufc":
        return None
    shards = None
    match _codecs(array.metadata.to_dict().get("codecs", ())):
        case [("sharding_indexed", sharding)]:
            shards = _shards(tuple(array.shards), chunk, sharding)
            coding = shards and _coding_3(chunk, array.dtype, sharding["codecs"], _step)
        case _:
            coding = coding_of(array, chunk, _step)
    keys = _keys(array, folder)
    if not coding or keys is None or host.obstacle(coding):
        return None
    return ZarrChunks(replace(coding, fill=array.metadata.fill_value), keys, shards)


def coding_of(array: Any, chunk: Shape, step_of: StepOf) -> Coding | None:
    """Return how an array without shards is coded, if `step_of` knows all its codecs."""
    metadata = array.metadata.to_dict()
    if metadata["zarr_format"] == 3:
        return _coding_3(chunk, array.dtype, metadata["codecs"], step_of)
    listed = filter(None, [*(metadata["filters"] or ()), metadata["compressor"]])
    order = tuple(range(len(chunk)))[:: -1 if metadata["order"] == "F" else 1]
    return _coding(chunk, array.dtype, order, [step_of(one["id"], one) for one in listed])


def _codecs(listed: Sequence[Mapping[str, Any]]) -> list[Codec]:
    return [(codec["name"], codec.get("configuration", {})) for codec in listed]


def _shards(shape: Shape, chunk: Shape, sharding: Mapping[str, Any]) -> Shards | None:
    counts = (length // size for length, size in zip(shape, chunk, strict=True))
    # Signed, the mark of a missing chunk is -1.
    table = _coding_3((1, *counts, 2), np.dtype("i8"), sharding["index_codecs"], _step)
    if table is None or table.order or set(table.steps) - {steps.Crc32c()}:
        return None
    at_end = _plain(sharding.get("index_location", "end")) == "end"
    return Shards(shape, replace(table, fill=MISSING), at_end)


def _coding_3(chunk: Shape, dtype: DType, listed: Sequence[Any], step_of: StepOf) -> Coding | None:
    codecs, order = _codecs(listed), None
    for number, (name, settings) in enumerate(codecs):
        if name == "bytes":
            dtype = dtype.newbyteorder(">" if _plain(settings.get("endian")) == "big" else "<")
            return _coding(chunk, dtype, order, [step_of(*one) for one in codecs[number + 1 :]])
        if name != "transpose" or len(settings["order"]) != len(chunk):
            break
        order = tuple(order[axis] if order else axis for axis in settings["order"])
    return None


def _coding(chunk: Shape, dtype: DType, order: Shape | None, found: list[Any]) -> Coding | None:
    return None if None in found else Coding(chunk, dtype, tuple(found), order)


def _step(name: str, settings: Mapping[str, Any]) -> Step | None:
    match name := name.removeprefix("numcodecs."):
        case "blosc" if (codec := _plain(settings.get("cname", "lz4"))) in steps.BLOSC_CODECS:
            shuffle = SHUFFLES.get(_plain(settings.get("shuffle")), "byte")
            return steps.Blosc(codec, shuffle=shuffle, block=settings.get("blocksize") or 0)
        case "shuffle" if settings.get("elementsize", 4) > 0:
            return steps.Shuffle(settings.get("elementsize", 4))
        case "crc32c" if settings.get("location", "end") == "end":
            return steps.Crc32c()
    return _PLAIN_STEPS.get(name)


def _plain(value: Any) -> Any:
    """Some releases of zarr leave their enums in the metadata's dict."""
    return getattr(value, "value", value)


def _keys(array: Any, folder: Path | str) -> Keys | None:
    numbers = tuple(range(10, 10 + array.ndim))
    key = str(array.metadata.encode_chunk_key(numbers))
    for separator in "/.":
        if key.endswith(ending := separator.join(map(str, numbers))):
            return Keys(f"{folder}/{key.removesuffix(ending)}", separator)
    return None
