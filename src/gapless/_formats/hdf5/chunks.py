"""Chunks that were encoded here, on their way into an HDF5 dataset."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gapless._codecs.coding import Bitshuffle, Coding, Shuffle, Step, Zlib, Zstd
from gapless._core.dtypes import Shape
from gapless._core.extras import require
from gapless._core.sizes import MIB
from gapless._formats.encoded import ChunkFile
from gapless._formats.hdf5.files import library

CHUNK = MIB  # by default; HDF5's cache holds no larger one
_GZIP_LEVEL, _ZSTD_LEVEL = 4, 3  # the filters' defaults


def filters(compression: str | None) -> dict[str, Any]:
    """Return the options with which h5py makes a dataset for chunks of `coding_for`."""
    if compression is None:
        return {}
    if compression == "gzip":
        return {"shuffle": True, "compression": "gzip", "compression_opts": _GZIP_LEVEL}
    plugins = require("hdf5plugin", "hdf5", f"{compression} in an HDF5 file")
    if compression == "zstd":
        return {"shuffle": True, **plugins.Zstd(_ZSTD_LEVEL)}
    return dict(plugins.Bitshuffle(cname="lz4"))


def coding_for(dataset: Any, compression: str | None) -> Coding:
    width = dataset.dtype.itemsize
    steps: dict[str | None, tuple[Step, ...]] = {
        None: (),
        "gzip": (Shuffle(width), Zlib(_GZIP_LEVEL)),
        "zstd": (Shuffle(width), Zstd(_ZSTD_LEVEL)),
        "lz4": (Bitshuffle(width),),
    }
    return Coding(dataset.chunks, dataset.dtype, steps[compression])


class Hdf5Chunks(ChunkFile):
    def __init__(self, path: Path, name: str, compression: str | None) -> None:
        self._path, self._name = path, name
        with library().File(path, "r", locking=False) as file:
            self.coding = coding_for(file[name], compression)

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        # A process that was forked meanwhile would keep a lock from the next write.
        with changing(self._path, "r+", self.coding.nbytes, locking=False) as file:
            self._dataset = file[self._name].id
            yield

    def put(self, number: Shape, data: memoryview) -> None:
        self._dataset.write_direct_chunk(self._corner(number), data)

    def get(self, number: Shape) -> bytes:
        return bytes(self._dataset.read_direct_chunk(self._corner(number))[1])

    def _corner(self, number: Shape) -> Shape:
        return tuple(at * size for at, size in zip(number, self.coding.chunk, strict=True))


@contextlib.contextmanager
def changing(path: Path, mode: str, nbytes: int, **options: Any) -> Iterator[Any]:
    """h5py reports a disk that fills while it closes a file as a RuntimeError, with no errno."""
    try:
        with library().File(path, mode, **options) as file:
            yield file
    except RuntimeError:
        # The file is lost anyway. If it cannot grow, this raises the system's own error.
        with path.open("r+b") as lost:
            lost.seek(nbytes, os.SEEK_END)
            lost.write(bytes(MIB))
        raise
