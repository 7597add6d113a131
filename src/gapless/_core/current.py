"""`current()`: what a callback can learn about the item that it is working on."""

import contextlib
import threading
from collections.abc import Iterator
from types import ModuleType
from typing import Any, Protocol


class Place(Protocol):
    """Where an item lies in the input of `map` or `reduce`."""

    @property
    def start(self) -> Any: ...
    @property
    def stop(self) -> Any: ...
    @property
    def core(self) -> tuple[Any, ...]: ...


class Site(Protocol):
    """Where `fn` runs."""

    @property
    def xp(self) -> ModuleType: ...
    @property
    def user_stream(self) -> Any: ...
    @property
    def device_name(self) -> str: ...
    def empty(self, shape: Any, dtype: Any) -> Any: ...
    def empty_like(self, array: Any) -> Any: ...


class Current:
    """The item that `fn`, `before` or `after` is working on."""

    __slots__ = ("_asked", "_index", "_place", "_site", "_stage")

    def __init__(self, index: int, place: Place | None, stage: str, site: Site) -> None:
        self._index, self._place, self._stage, self._site = index, place, stage, site
        self._asked = False  # whether the callback knows where it is, and so where the cuts are

    @property
    def index(self) -> int:
        """The item's number in the input, from 0."""
        self._asked = True
        return self._index

    @property
    def start(self) -> Any:
        """Where the chunk starts, halo excluded: a tuple for tiles, None in a stream."""
        self._asked = True
        return self._place and self._place.start

    @property
    def stop(self) -> Any:
        """Where the chunk ends in the input, halo and padding excluded."""
        self._asked = True
        return self._place and self._place.stop

    @property
    def core(self) -> tuple[Any, ...] | None:
        """The index that takes halo and padding off the chunk: `chunk[current().core]`."""
        self._asked = True
        return None if self._place is None else self._place.core

    @property
    def xp(self) -> ModuleType:
        """The array module of `fn`'s arguments."""
        return self._site.xp

    @property
    def stream(self) -> Any:
        """The CUDA stream of `fn`, in the form that its framework takes. None on the CPU."""
        return self._site.user_stream

    @property
    def device(self) -> str:
        """The device, as the `device` option spells it: "cuda:0", "sim:0" or "cpu"."""
        return self._site.device_name

    def __repr__(self) -> str:
        place = "" if self._place is None else f", start={self.start}, stop={self.stop}"
        return f"Current(index={self.index}{place}, device={self.device!r})"


class _Running(threading.local):
    item: Current | None = None


running = _Running()


@contextlib.contextmanager
def working_on(item: Current) -> Iterator[Current]:
    """Make `item` the one that `current` describes on this thread, while the block runs."""
    outer, running.item = running.item, item
    try:
        yield item
    finally:
        running.item = outer


def current() -> Current:
    """Describe the item that the calling `fn`, `before` or `after` is working on.

    Examples
    --------
    >>> gl.map(lambda x: x + gl.current().start, np.zeros(4, int), chunk=2).tolist()
    [0, 0, 2, 2]
    """
    if running.item is None:
        raise RuntimeError(
            "gapless.current() has no item here. Call it inside fn, before or after."
        )
    return running.item


def _site_of_fn(caller: str) -> Site:
    item = running.item
    if item is None or item._stage != "compute":
        raise RuntimeError(
            f"gapless.{caller}() makes device arrays, and only inside fn. "
            "For a host array use numpy.empty or gapless.pinned_empty."
        )
    return item._site


def empty(shape: Any, dtype: Any = float) -> Any:
    """Inside `fn`, return an uninitialised device array from the framework's pool.

    It is of the kind that `fn` receives, and meant for kernels that write into an argument.

    Examples
    --------
    >>> def sums(x):
    ...     return gl.current().xp.sum(x, axis=1, out=gl.empty(len(x), "f8"))
    >>> gl.map(sums, np.ones((2, 3))).tolist()
    [3.0, 3.0]
    """
    return _site_of_fn("empty").empty(shape, dtype)


def empty_like(array: Any) -> Any:
    """Inside `fn`, return an uninitialised device array with the shape and dtype of `array`.

    Examples
    --------
    >>> gl.map(lambda x: gl.current().xp.negative(x, out=gl.empty_like(x)), np.ones(2)).tolist()
    [-1.0, -1.0]
    """
    return _site_of_fn("empty_like").empty_like(array)
