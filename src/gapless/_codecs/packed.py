"""Stored chunks as a leaf of an item, and the launches that decode them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gapless._codecs import kernels, nvcomp
from gapless._codecs.batch import ChunkNames
from gapless._core.dtypes import Array, Layout
from gapless._engine.coded import Coded
from gapless._engine.item import Item
from gapless._native import Route, Transfer
from gapless._native.codecs import Contents, Kernel

_BYTE, _STATUS = np.dtype(np.uint8), np.dtype(np.uint32)
_UNDAMAGED = 0xFFFFFFFF


class StoredChunks(Coded):
    """Its one part holds the stored bytes, and then the table."""

    def __init__(
        self, packed: Array, contents: Contents, layout: Layout, names: ChunkNames
    ) -> None:
        self.parts, self.layout = [packed], layout
        self._contents, self._names = contents, names
        self._stored_size = len(packed) - contents.table_size

    def decode(self, item: Item, blocks: Sequence[Any]) -> Any:
        link, contents = item.link, self._contents
        gpu, address, (packed,) = link.device, link.adapter.address, blocks
        out = link.allocate(*self.layout)
        # The columns follow the scratch memory, whose size is a multiple of 64.
        columns_size = 8 * nvcomp.COLUMNS * contents.zstd_streams
        scratch = link.allocate((max(1, contents.scratch_size + columns_size),), _BYTE)
        table, columns = (
            address(packed) + self._stored_size,
            address(scratch) + contents.scratch_size,
        )
        addresses = (address(packed), table, address(scratch), columns, address(out))

        def launch(kernel: Kernel) -> None:
            kernels.launcher(gpu).launch(
                kernel, contents, addresses, self.layout.nbytes, link.stream
            )

        launch(Kernel.DECODE_BLOCKS)
        launch(Kernel.DECODE_SEGMENTS)
        if contents.zstd_streams:
            launch(Kernel.LIST_ZSTD)
            if gpu.kind == "sim":
                launch(Kernel.DECODE_ZSTD)
            else:
                _decode_zstd(link, contents, columns)
            launch(Kernel.CHECK_ZSTD)
        launch(Kernel.PLACE_TILES)
        self._ask_status(item, table, packed)
        return out

    def _ask_status(self, item: Item, address: int, block: Any) -> None:
        gpu, names = item.link.device, self._names
        status = gpu.take((1,), _STATUS)
        transfer = Transfer.direct(
            gpu.context, Route.DOWN, status, address, item.link.stream, block, False
        )

        def check() -> None:
            gpu.declare_read(status)
            if (index := int(status[0])) != _UNDAMAGED:
                raise names.damaged(index, "its compressed bytes do not decode to the right length")

        item.transfers.append(("", transfer))
        # guard: fn-waits-for-decoders-status
        item.needs.append(transfer)
        item.checks.append(check)


def _decode_zstd(link: Any, contents: Contents, columns: int) -> None:
    count = contents.zstd_streams
    size = nvcomp.scratch_size(count, contents.largest_zstd, contents.scratch_size, link.stream)
    scratch = link.allocate((max(1, size),), _BYTE)
    nvcomp.decode(columns, count, link.adapter.address(scratch), size, link.stream)
