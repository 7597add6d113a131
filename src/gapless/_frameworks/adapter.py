"""What the engine needs from a framework.

The engine holds *blocks*: device arrays of the framework that allocates. `fn` may see them as
another framework's (`expose`), and what it returns is seen as blocks again (`adopt`).
"""

import abc
import contextlib
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from gapless._core.dtypes import Array, DType, Layout, Shape, opaque_name
from gapless._core.packing import Packing
from gapless._frameworks import leaves, tensors
from gapless._frameworks.arithmetic import Arithmetic

NO_SCOPE = contextlib.nullcontext()
LEGACY_STREAM = 0


class Borrowed(NamedTuple):
    array: Any
    """Has DLPack or the CUDA array interface, or is a NumPy array if it is not on the card."""
    stream: int | None = None
    """On which its owner writes it. None if it is ready, or if DLPack will see to that."""
    strides: Shape = ()


class Adapter(abc.ABC):
    xp: ModuleType
    arithmetic: Arithmetic
    converts_results = False
    """Whether `present` may do anything to what has been adopted so far."""

    @abc.abstractmethod
    def stream(self) -> tuple[int, Any]:
        """Return this thread's current stream: its handle, and the object that users know."""

    @abc.abstractmethod
    def empty(self, shape: Shape, dtype: DType) -> Any:
        """Return a C-contiguous block, safe to use in the current stream's order."""

    @abc.abstractmethod
    def address(self, block: Any) -> int: ...

    @abc.abstractmethod
    def adopt(self, leaf: Any) -> Any | None:
        """Return a leaf of `fn`'s result as a block, or None if it is not this framework's."""

    @abc.abstractmethod
    def snapshot(self, block: Any) -> Any:
        """Return a C-contiguous copy, made on the current stream."""

    @abc.abstractmethod
    def unpack(self, block: Any, packing: Packing, zeros: Sequence[tuple[slice, ...]]) -> Any:
        """Return a new block of the values, with 0 in these parts, made on the current stream."""

    def scope(self) -> contextlib.AbstractContextManager[Any]:
        """Make the device current, if it is not."""
        return NO_SCOPE

    def layout(self, block: Any) -> Layout:
        return Layout(block.shape, block.dtype)

    def compact(self, block: Any) -> Any:
        """Return the block if it is C-contiguous, else a copy that is."""
        return block if block.flags.c_contiguous else self.snapshot(block)

    def describe_contiguous(self, leaf: Any) -> tuple[int, Shape, DType] | None:
        """Return a leaf's address, shape and dtype, if it is a C-contiguous block and not empty.

        This is `adopt`, `layout`, `compact` and `address` in one, for the sake of speed.
        """
        return None

    def permute(self, block: Any, order: Shape) -> Any:
        return block.transpose(order)

    def expose(self, block: Any) -> Any:
        """Return the block as `fn` takes it."""
        return block

    def operand(self, block: Any) -> Any:
        """Return the block as `combine` takes it, which must support arithmetic."""
        return self.expose(block)

    def workable(self, block: Any) -> Any:
        """Return the block, without a copy, as `arithmetic` takes it. It can be written to."""
        return self.expose(block)

    def view(self, borrowed: Borrowed) -> Any:
        """Return another framework's array as a block, without a copy. Only on a real card."""
        raise NotImplementedError

    def tracks_gradient(self, leaf: Any) -> bool:
        return False

    def adopt_host(self, leaf: Any) -> Array | None:
        """Return a leaf of `fn`'s result as a host array, or None if it is none that travels."""
        array = leaves.host_array(leaf)
        if array is not leaf and array is not None and opaque_name(array.dtype):
            # guard: result-that-numpy-lacks-is-presented
            self.converts_results = True
        return array

    def present(self, array: Array) -> Any:
        """Return a host array as the caller gets it."""
        # guard: stand-in-dtype-is-not-handed-out
        return tensors.by_value(array) if opaque_name(array.dtype) else array

    def dtype(self, dtype: Any) -> DType:
        """Read a dtype that a user gave."""
        read: DType = np.dtype(dtype)
        return read

    def side_stream(self, stream: int) -> int | None:
        """Return a stream other than `stream` on which `fn` may queue work without saying so."""
        # A Numba launch that names no stream goes to the legacy one, whatever is current.
        if stream != LEGACY_STREAM and "numba.cuda" in sys.modules:
            return LEGACY_STREAM
        return None
