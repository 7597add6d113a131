"""What a resident needs from the place where it runs."""

from abc import ABC, abstractmethod

import numpy as np

from gapless._core.dtypes import Array
from gapless._devices.pool import array_on
from gapless._native import Context, Pages
from gapless._native.mailbox import Resident


class KernelBackend(ABC):
    """A compiled step and the memory for it, on a card or on the host."""

    memory: int
    """The address of the resident's own memory, once `load` has run."""
    spins: tuple[float, float]
    """Seconds for which a caller spins with the GIL, and then without it."""
    exclusive: bool
    """Whether `load` and `unload` wait for the other residents to leave."""

    @abstractmethod
    def share(self, nbytes: int) -> tuple[Array, int]:
        """Return zeroed host memory, and its address for the resident."""

    @abstractmethod
    def load(self, mapped: int, stay: float) -> Resident:
        """Load the step and allocate its memory."""

    @abstractmethod
    def unload(self) -> None:
        """Undo as much of `load` as is still to undo. The resident has gone."""

    @abstractmethod
    def failure(self, sequence: int) -> BaseException:
        """Return what the step raised for a request."""


def pages(nbytes: int, context: Context | None) -> Array:
    return array_on(Pages(nbytes, context, 1), (nbytes,), np.dtype(np.uint8))
