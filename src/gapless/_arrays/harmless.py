"""How a check gives up, and leaves the run as it would be without it."""

from collections.abc import Callable

from gapless._core.errors import CutError, DeviceError


class NoTrial(Exception):
    """What `fn` did cannot be compared."""


class harmless:
    """If a check itself fails, or finds no room, the run goes on without it. `but` is let through.

    Since Python 3.12, a generator that swallows an error leaves it in a cycle. That would keep the
    chunks in its frames on the device until the next collection.
    """

    def __init__(
        self, otherwise: Callable[[], object] = lambda: None, but: type[Exception] = CutError
    ) -> None:
        self._otherwise, self._but = otherwise, but

    def __enter__(self) -> None:
        return

    def __exit__(self, _: object, error: BaseException | None, __: object) -> bool:
        if not isinstance(error, Exception) or isinstance(error, self._but | DeviceError):
            return False
        self._otherwise()
        return True
