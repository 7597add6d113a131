"""An array whose values all come from one other, and so from the same files."""

import os
from collections.abc import Hashable, Mapping
from typing import Any

from gapless._core.dtypes import DType, Shape
from gapless._formats.boxes import Region
from gapless._formats.stored import StoredArray


class Derived(StoredArray):
    def __init__(self, base: StoredArray, shape: Shape, dtype: DType) -> None:
        super().__init__(base.location, shape, dtype)
        self.base, self.paths, self.behind, self.decode = base, base.paths, base.behind, base.decode
        self.is_remote, self.reads_blocks = base.is_remote, base.reads_blocks

    def require_same_layout(self) -> None:
        self.base.require_same_layout()

    def rely_on_packing(self, attributes: Mapping[str, Any]) -> None:
        self.base.rely_on_packing(attributes)

    def stamps(self) -> list[os.stat_result] | None:
        return self.base.stamps()

    def inode(self) -> tuple[int, int] | None:
        return self.base.inode()

    def versions(self) -> dict[str, Hashable]:
        return self.base.versions()

    def regions(self) -> list[Region]:
        # guard: view-lies-in-its-base
        return self.base.own_regions()
