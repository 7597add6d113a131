"""Decoding one strip or tile. tifffile and some codecs fill up a short one, so it is measured."""

import contextlib
import copy
import decimal
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from gapless._core.dtypes import Array, Shape
from gapless._core.extras import require
from gapless._formats.boxes import grid

Decode = Callable[[bytes, int], Array]
"""Takes a segment's bytes and its number."""

# TIFF's numbers for kinds of compression.
_JPEG = {7, 33007, 34892}
_READS_PAST_ITS_END = {2, 3, 4, 22610, 34934}  # CCITT and JPEG XR
_LERC = 34887
NO_DATA = 42113
_GDAL_TAGS = (33550, 33922, 34264, 34735, 42112, NO_DATA)


def library() -> Any:
    return require("tifffile", "tiff", "A TIFF file")


def segment_shape(key: Any) -> Shape:
    if key.is_tiled:
        return (1, key.tiledepth, key.tilelength, key.tilewidth, key.shaped[4])
    return (1, 1, key.rowsperstrip or key.shaped[2], *key.shaped[3:])


def may_be_sparse(key: Any) -> bool:
    """Slide scanners and tifffile leave out empty tiles. Only GDAL leaves out strips."""
    return bool(key.is_tiled) or any(code in key.tags for code in _GDAL_TAGS)


def no_data(key: Any) -> Any:
    """Return what GDAL gives for a segment that was left out. tifffile has 0 for the extremes."""
    text = str(key.tags.valueof(NO_DATA, 0)).replace(",", ".")
    with contextlib.suppress(ValueError, decimal.InvalidOperation), np.errstate(over="ignore"):
        if key.dtype.kind not in "iu":
            return key.dtype.type(float(text))
        # A float would round the large ones.
        number, limits = decimal.Decimal(text), np.iinfo(key.dtype)
        within = min(max(number, decimal.Decimal(limits.min)), decimal.Decimal(limits.max))
        return int(within.to_integral(decimal.ROUND_HALF_UP))
    return 0


def obstacle(key: Any) -> str | None:
    """Return what tifffile cannot decode in a page, however sound it is."""
    known, kind = library().TIFF, key.compression
    if kind not in known.DECOMPRESSORS:
        require("imagecodecs", "tiff", "A compressed TIFF file")
        return f"the compression {getattr(kind, 'name', kind)}"
    of_floats = key.predictor == 3 and key.sampleformat == 6
    if key.predictor != 1 and key.dtype.kind == "c" and not of_floats:
        return "a predictor of complex numbers"
    if key.is_subsampled and kind not in known.IMAGE_COMPRESSIONS:
        return "subsampled colours"
    return None


def _changed(key: Any, **fields: int) -> Any:
    other = copy.copy(key)
    for cached in ("decode", "hash"):
        vars(other).pop(cached, None)
    for name, value in fields.items():
        setattr(other, name, value)
    return other


def decoder(key: Any, jpegtables: bytes | None) -> Decode:
    """Return the decoder for the pages that are stored as `key` is."""
    known, kind = library().TIFF, key.compression
    is_image = kind in known.IMAGE_COMPRESSIONS or kind in _READS_PAST_ITS_END
    if not is_image:
        return _Bytes(key)
    if kind in _JPEG and key.shaped[0] > 1:
        key = _changed(key, photometric=1)  # each plane is a grey image
    decode = partial(key.decode, jpegtables=jpegtables, jpegheader=key.jpegheader)
    # With a shared header, segments are cut out of one JPEG image, and have no end mark.
    return partial(
        _image, decode, kind in _JPEG and not key.jpegheader, kind in _READS_PAST_ITS_END
    )


def _image(decode: Any, has_end_mark: bool, reads_on: bool, data: bytes, number: int) -> Array:
    if has_end_mark and data.rfind(b"\xff\xd9") <= data.rfind(b"\xff\xda"):
        raise _short(number)
    pixels: Array = decode(data, number)[0]
    # What follows a whole segment makes no difference to it.
    if reads_on and pixels.tobytes() != decode(data + b"\x6d\x9b" * 32, number)[0].tobytes():
        raise _short(number)
    return pixels


class _Bytes:
    """Decompresses and counts the bytes, and has tifffile read them as an uncompressed page's."""

    def __init__(self, key: Any) -> None:
        self._unpack = _changed(key, compression=1, fillorder=1).decode
        self._decompress = library().TIFF.DECOMPRESSORS[key.compression]
        if key.compression == _LERC:
            self._decompress = partial(_lerc, self._decompress, key.shaped[4])
        self._reversed, self._tiled = key.fillorder == 2, key.is_tiled
        self._shape, self._segment = key.shaped, segment_shape(key)
        bits = key.bitspersample
        self._pixel_bits = sum(bits) if isinstance(bits, tuple) else bits * key.shaped[4]
        self._room = math.prod(self._segment) * key.dtype.itemsize

    def __call__(self, data: bytes, number: int) -> Array:
        if self._reversed:
            data = _reverse_bits(data)
        data = self._decompress(data, out=self._room)
        # guard: short-tiff-segment-is-refused
        if not self._is_whole(memoryview(data).nbytes, number):
            raise _short(number)
        return self._unpack(data, number)[0]  # type: ignore[no-any-return]

    def _is_whole(self, nbytes: int, number: int) -> bool:
        if nbytes >= self._nbytes(*self._segment[1:4]):
            return True
        place = np.unravel_index(number, grid(self._shape, self._segment))
        sides = zip(self._shape, self._segment, place, strict=True)
        _, depth, rows, columns, _ = (min(size, n - int(at) * size) for n, size, at in sides)
        if not self._tiled:
            return nbytes >= self._nbytes(depth, rows, columns)
        # Some programs store only the part of a tile that lies in the image.
        return nbytes in (self._nbytes(depth, rows, n) for n in (columns, self._segment[3]))

    def _nbytes(self, depth: int, rows: int, columns: int) -> int:
        return depth * rows * -(-columns * int(self._pixel_bits) // 8)


def _lerc(decompress: Any, samples: int, data: bytes, out: int) -> Array:
    """LERC keeps NaN, or a colour's alpha, in a mask, which tifffile drops."""
    values, mask = decompress(data, masks=True)
    if values.dtype.kind == "f" and mask is not None:
        # guard: lerc-keeps-its-nan
        values[~mask] = np.nan
        # Samples that have masks of their own are stored one after the other.
        values = np.moveaxis(values, 0, -1) if mask.ndim == 3 and samples > 1 else values
    elif values.dtype == np.uint8 and np.atleast_3d(values).shape[-1] == samples - 1:
        alpha = np.full(values.shape[:2], True) if mask is None else mask
        values = np.dstack([values, alpha * np.uint8(255)])
    return np.ascontiguousarray(values)


def _reverse_bits(data: bytes) -> bytes:
    return np.packbits(np.unpackbits(np.frombuffer(data, np.uint8)), bitorder="little").tobytes()


def _short(number: int) -> ValueError:
    return ValueError(f"strip or tile {number} of a page ends before its last pixel")
