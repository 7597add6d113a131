"""An array that lies in a file just as it would in memory."""

import weakref
from pathlib import Path
from typing import IO, Any

import numpy as np

from gapless._core.dtypes import Array, DType, Shape
from gapless._devices.blocks import FileSpan


class FileArray:
    """A read-only array in a file. Slicing reads; `map` reads it without mapping it."""

    def __init__(
        self, path: Path, file: IO[bytes], offset: int, shape: Shape, dtype: DType, fortran: bool
    ) -> None:
        self.path, self.shape, self.dtype = path, shape, dtype
        strides, step = [], dtype.itemsize
        for length in shape if fortran else reversed(shape):
            strides.append(step)
            step *= max(1, length)
        self.span = FileSpan(
            file, offset, shape, tuple(strides if fortran else strides[::-1]), dtype
        )
        self._order = "F" if fortran else "C"
        weakref.finalize(self, file.close)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return self.span.nbytes

    @property
    def size(self) -> int:
        return self.nbytes // self.dtype.itemsize

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> Any:
        if self.nbytes == 0:
            return np.empty(self.shape, self.dtype)[index]
        span = self.span
        mapped = np.memmap(span.file, self.dtype, "r", span.offset, self.shape, self._order)  # type: ignore[call-overload]
        part = mapped[index]
        return np.array(part) if isinstance(part, np.ndarray) else part

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self[...], dtype)

    def __repr__(self) -> str:
        return f"<array in {str(self.path)!r}: shape {self.shape}, dtype {self.dtype}>"
