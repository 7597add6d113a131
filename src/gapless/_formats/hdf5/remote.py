"""HDF5 datasets behind a URL. h5py reads the file's structure, and gapless its numbers."""

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from gapless._codecs.chunks import Part
from gapless._codecs.coding import Coding
from gapless._core.dtypes import Array, Layout
from gapless._formats.boxes import Box
from gapless._formats.downloads import RemoteChunks
from gapless._formats.hdf5.files import open_file, require_filters
from gapless._formats.hdf5.filters import coding_of, plain_offset
from gapless._formats.hdf5.index import ChunkIndex, can_index
from gapless._formats.hdf5.library import try_chunks
from gapless._formats.hdf5.numbers import as_numbers, dtype_of
from gapless._formats.locations import Location
from gapless._formats.parts import part_of, read_naming
from gapless._formats.remote import RemoteArray, plain_array, unchanged
from gapless._formats.stored import StoredArray


def stored(location: Location, dataset: Any) -> StoredArray:
    # guard: remote-dataset-with-sources-is-refused
    if dataset.is_virtual or dataset.external:
        raise ValueError(
            f"{location} has its values in other files, which HDF5 cannot find behind a URL. "
            "Pass the URLs of those files, or download them all."
        )
    layout = Layout(dataset.shape, dtype_of(dataset))
    if (offset := plain_offset(dataset)) is not None:
        return plain_array(location, offset, layout)
    if (coding := coding_of(dataset)) is not None and can_index(dataset):
        return ChunkedDataset(location, layout, coding)
    require_filters(dataset)
    array = LibraryDataset(location, layout)
    array.chunks = dataset.chunks
    return array


class ChunkedDataset(RemoteChunks):
    def __init__(self, location: Location, layout: Layout, coding: Coding) -> None:
        super().__init__(location, layout)
        self._coding, self.chunks = coding, coding.chunk
        self._listing = threading.Lock()
        self._index: ChunkIndex | None = None

    @property
    def codings(self) -> Sequence[Coding]:
        return [self._coding]

    def locate(self, box: Box) -> list[Part]:
        with self._listing:
            if self._index is None:
                with open_file(self.location.path) as file:
                    self._index = ChunkIndex(file[self.location.name], self._coding, self.url)
        return [part_of(self._index.chunks(box, str(self.location), ""), box)]


class LibraryDataset(RemoteArray):
    """HDF5 reads it, one range at a time."""

    def read(self, box: Box) -> Array:
        name = str(self.location)
        with unchanged(self.url), open_file(self.location.path) as file:
            dataset = file[self.location.name]
            try_chunks(dataset, box, name)
            values = read_naming(dataset.__getitem__, box, self.chunks, name)
        return as_numbers(np.asarray(values), self.dtype)
