"""How the storage chunks of an array are coded."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np

from gapless._core.dtypes import Array, DType, Shape, native

BLOSC_CODECS = ("blosclz", "lz4", "lz4hc", "zlib", "zstd")


@dataclass(frozen=True)
class Shuffle:
    """The first bytes of all elements of `width` bytes, then the second, and so on."""

    width: int


@dataclass(frozen=True)
class Bitshuffle:
    """HDF5's filter 32008, and DECTRIS's `bslz4`."""

    width: int
    codec: Literal["lz4", "zstd"] | None = "lz4"
    block: int = 0
    """Elements in a block, or 0 for the default. With a codec, each chunk says that itself."""


@dataclass(frozen=True)
class Lz4Blocks:
    """HDF5's filter 32004, and DECTRIS's `lz4`."""

    block: int = 0
    """In bytes, or 0 for the whole chunk. Each chunk says that itself, so this serves planning."""


@dataclass(frozen=True)
class Lz4:
    """numcodecs' LZ4: the decoded length, then one block."""


@dataclass(frozen=True)
class Blosc:
    """Blosc 1. Each chunk says how it is coded, so the fields serve planning and encoding."""

    codec: str = "lz4"
    level: int = 5
    shuffle: Literal["none", "byte", "bit"] = "byte"
    width: int = 0  # 0 for that of the dtype
    block: int = 0  # in bytes; 0 leaves it to Blosc


@dataclass(frozen=True)
class Zstd:
    level: int = 0


@dataclass(frozen=True)
class Zlib:
    """Deflate in zlib's wrapping, which HDF5 calls gzip."""

    level: int = 4


@dataclass(frozen=True)
class Gzip:
    level: int = 4


@dataclass(frozen=True)
class Lzf:
    """h5py's filter 32000."""


@dataclass(frozen=True)
class Predictor:
    """TIFF's differences along rows: its predictor 2 for integers, and 3 for floats.

    It is the first of several steps.
    """

    columns: int
    samples: int = 1


@dataclass(frozen=True)
class Fletcher32:
    """HDF5's checksum, after the bytes."""


@dataclass(frozen=True)
class Crc32c:
    """Zarr's checksum, after the bytes."""


@dataclass(frozen=True)
class Custom:
    """A format's own decoder, which is then the only step. Several threads call it at once.

    It gets a chunk's stored bytes and its corner. It returns the chunk with its axes in the
    array's order, and may leave out what lies past the array's end.
    """

    decode: Callable[[bytes, Shape], Array]


Step: TypeAlias = (
    Shuffle | Bitshuffle | Lz4Blocks | Lz4 | Blosc | Zstd | Zlib | Gzip | Lzf
    | Predictor | Fletcher32 | Crc32c | Custom
)  # fmt: skip


@dataclass(frozen=True)
class Coding:
    chunk: Shape
    """The shape of every storage chunk, those at the array's edges too."""
    dtype: DType
    """As stored, in either byte order. Decoding gives the native one."""
    steps: tuple[Step, ...] = ()
    """In the order in which they were applied in writing."""
    order: Shape | None = None
    """A chunk is stored as `chunk.transpose(order)` in C order."""
    fill: Any = None
    """The value of a missing chunk's elements. None is all zero bytes."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.chunk) * self.dtype.itemsize

    @property
    def axes(self) -> Shape:
        """The array's axes, from the one that varies slowest in a chunk."""
        return tuple(range(len(self.chunk))) if self.order is None else self.order

    @property
    def fill_element(self) -> Array:
        element = np.zeros((), native(self.dtype))
        if self.fill is not None:
            element[...] = self.fill
        return element
