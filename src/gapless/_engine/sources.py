"""Any iterable as a source."""

import itertools
import types
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np

from gapless._core.checks import show
from gapless._core.markers import END
from gapless._engine import closing
from gapless._engine.item import Source
from gapless._engine.link import Link
from gapless._engine.queue_source import queue_source
from gapless._engine.settings import Settings
from gapless._frameworks import tensors
from gapless._native import Wakeup

# Iterating these runs no code of the user's: it cannot block, and it refills nothing.
_INERT = (list, tuple, range, itertools.count, itertools.repeat, np.ndarray)


def source_of(iterable: Iterable[Any], link: Link, settings: Settings) -> Source:
    """An iterable of gapless's own makes its source through `__gapless_source__`."""
    make = getattr(type(iterable), "__gapless_source__", None)
    if make is not None:
        source: Source = make(iterable, link, settings)
        return source
    if (queued := queue_source(iterable)) is not None:
        return queued
    # Where nothing but the upload will see a tensor, and that need not tell the framework by it.
    unseen = link.decided and settings.before is None and settings.batch is None
    listed = unseen and type(iterable) in (list, tuple)
    tensors_first = listed and tensors.is_tensor(next(iter(iterable), None))
    return TensorSource(iterable) if tensors_first else IterableSource(iterable)


class IterableSource(Source):
    def __init__(self, iterable: Iterable[Any]) -> None:
        # On the calling thread, as in the plain loop: a DataLoader draws its seed and forks here.
        self._iterator = iter(iterable)
        self.stable = type(iterable) in _INERT
        self.blocks = self.pulled = not self.stable
        # What these have given is gone, where a list or a DataLoader would give it again.
        self._once = self._iterator is iterable or isinstance(self._iterator, types.GeneratorType)
        self._released = False
        self._list = iterable if type(iterable) is list else []

    def read(self, wakeup: Wakeup) -> Any:
        value = next(self._iterator, END)
        # guard: lost-item-is-reported
        if self._released and value is not END:
            self._report_loss()
        return value

    def read_many(self, count: int) -> list[Any]:
        """Return up to so many values. Only for a source that is `stable`."""
        return list(itertools.islice(self._iterator, count))

    def require_finished(self) -> None:
        if len(self._list) > self.counts.received:
            raise RuntimeError(
                f"The list grew to {len(self._list)} items after the stream had read ahead to its "
                f"end, at {self.counts.received}. Pass depth=1 if the items depend on earlier "
                "results, or put them into a gapless.Feed."
            )

    def close(self) -> None:
        iterator, self._iterator = self._iterator, iter(())
        if isinstance(iterator, types.GeneratorType):
            # guard: generator-is-closed
            iterator.close()

    def release(self) -> None:
        self._released, self._list = True, []

    def _report_loss(self) -> None:
        if self._once and not closing.exiting:
            warnings.warn(
                f"{show.repr(self._iterator)} gave an item after its stream had closed, and that "
                "item is lost. Pass a gapless.Feed or a queue.Queue as the source, on which a "
                "closed stream does not go on waiting.",
                RuntimeWarning,
                stacklevel=1,
            )


class TensorSource(IterableSource):
    """Gives a list's host tensors as arrays, for which an upload has a short way."""

    def read(self, wakeup: Wakeup) -> Any:
        return tensors.as_array_if_simple(next(self._iterator, END))
