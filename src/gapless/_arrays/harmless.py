"""How a check gives up, and leaves the run as it would be without it."""

import contextlib
from collections.abc import Callable, Iterator

from gapless._core.errors import CutError, DeviceError


class NoTrial(Exception):
    """What `fn` did cannot be compared."""


@contextlib.contextmanager
def harmless(otherwise: Callable[[], object] = lambda: None) -> Iterator[None]:
    """If a check itself fails, or finds no room, the run goes on without it."""
    try:
        yield
    except (CutError, DeviceError):
        raise
    except Exception:
        otherwise()
