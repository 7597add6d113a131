"""An `out` that an input may be read from, in an order that only the input's own slicing knows."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from gapless._arrays.operands import Index, Operand
from gapless._arrays.outputs import ExistingOutput, Placement, Region
from gapless._core.dtypes import Layout, Shape
from gapless._core.sizes import MIB
from gapless._devices.device import Device
from gapless._formats.locations import Location
from gapless._formats.plain import FileArray

_IN_MEMORY = 256 * MIB


class DeferredOutput(ExistingOutput):
    """Keeps the results aside until all has been read. That is right whatever the input does."""

    def __init__(self, operand: Operand) -> None:
        super().__init__(operand)
        self._aside: Operand | None = Operand(_room_for(operand), operand.name)
        self._filled: list[Index] = []
        self.slow = not isinstance(self._aside.host, np.ndarray)

    def _region(self, placement: Placement, starts: Shape, lengths: Sequence[int]) -> Region:
        assert self._aside is not None
        self._filled.append(super()._region(placement, starts, lengths).at)
        return Region(self._aside, self._filled[-1])

    def join(self, device: Device) -> None:
        super().join(device)
        assert self._aside is not None
        for index in self._filled:
            part = self._aside.read(index, device)
            values = part if isinstance(part, np.ndarray) else device.stage(part)
            self.operand.write(index, values, device)

    def close(self) -> None:
        self._aside = None


def _room_for(out: Operand) -> Any:
    layout, files = Layout(out.shape, out.dtype), out.files
    if layout.nbytes <= _IN_MEMORY or (out.host is not None and not files):
        return np.empty(*layout)
    from gapless._arrays.scratch import with_room  # slow to import

    need = f"An input may be read from {out.name}. To keep the results until all has been read"
    beside = [file.parent for file in files[:1]]
    folder = with_room(beside, layout.nbytes, need, "pass a new path as out")
    file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
    file.truncate(layout.nbytes)
    return FileArray(Location(Path(folder)), file, 0, layout)
