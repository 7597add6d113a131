"""`map` of arrays that make a single chunk. Nothing could overlap, so no line is built."""

import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from gapless._api.options import Callback
from gapless._arrays.options import DEFAULTS, SMALLEST_CHUNK
from gapless._core import spans
from gapless._core.errors import annotate, is_out_of_memory
from gapless._core.sizes import MIB
from gapless._engine import options
from gapless._engine.item import Item
from gapless._engine.link import is_plain
from gapless._engine.stage import RunState
from gapless._frameworks.state import Snapshot, affordable

# From this size on, a look at `fn`'s state is over before the upload is.
_WORTH_A_SNAPSHOT = 4 * MIB


class Place(NamedTuple):
    start: int
    stop: int
    core: tuple[slice, ...]


class Unusual(NamedTuple):
    """A result of `fn` that is not one array, or is unlike `out`.

    The general way joins it, or explains the error."""

    result: Any

    def replay(self, *_: Any) -> Any:
        return self.result


NO_ROOM = object()
"""Stands for the result where `fn` ran out of memory, and may be tried on smaller chunks."""

# The short way knows three options. Any other must be left as it is.
_others = operator.itemgetter(*(DEFAULTS.keys() - {"out", "using", "device"}))
_UNCHANGED = _others(DEFAULTS)


def suits(fn: Any, arrays: tuple[Any, ...], out: Any, arguments: Mapping[str, Any]) -> bool:
    """Tell whether these are plain arrays that make one chunk, with the default options given."""
    if not all(map(operator.is_, _others(arguments), _UNCHANGED)):
        return False
    if out is not None and not (is_plain(out) and out.flags.writeable and out.flags.c_contiguous):
        return False
    nbytes = 0
    for array in arrays:
        if not is_plain(array) or not array.ndim or len(array) != len(arrays[0]):
            return False
        if out is not None and np.may_share_memory(out, array):
            return False
        nbytes += array.nbytes
    return 0 < nbytes <= SMALLEST_CHUNK and callable(fn) and spans.observe is None


def map_at_once(fn: Callback, arrays: tuple[Any, ...], out: Any, using: Any, device: Any) -> Any:
    link, length = options.make_link(device, using, fn), len(arrays[0])
    item = Item(0, None, Place(0, length, (slice(0, length),)))

    nbytes, shrinks = arrays[0].nbytes, False
    state: Snapshot | None = None

    def look() -> None:
        nonlocal state
        state = Snapshot(fn, most_bytes=affordable(nbytes))

    def work(item: Item) -> None:
        nonlocal shrinks
        small = nbytes < _WORTH_A_SNAPSHOT
        chunks = [link.carry_up(array) for array in arrays] if small else link.put(arrays, look)
        try:
            result = link.compute(lambda chunks: fn(*chunks), chunks)
        except Exception as error:
            if is_out_of_memory(error):
                annotate(error, options.advise_chunk(length, max(1, length // 2)))
                # guard: one-chunk-shrinks-only-without-state
                shrinks = state.is_unchanged() if state else Snapshot(fn, shared=False).inert
            raise
        array = link.carry_down(result, out)
        if array is None:
            item.value = Unusual(result)
        else:
            item.value = link.adapter.present(array) if out is None else out

    if not link.decided:
        link.use(None)
    with link.scope():
        RunState(link, None).run("compute", item, work)
    if shrinks and length > 1:
        item.error = None
        return NO_ROOM
    if item.error is not None:
        try:
            link.diagnose(item.error)
            raise item.error
        finally:
            item.forget()
    return item.value
