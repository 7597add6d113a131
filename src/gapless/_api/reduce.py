"""`reduce`: the chunks' results folded on the device, and downloaded once."""

import operator
from collections.abc import Callable, Mapping
from typing import Any, Literal

from gapless._api.chunked import ChunkedCall
from gapless._api.options import Callback, Using, Workers, line_settings
from gapless._arrays.source import ChunkSource
from gapless._core import checks, nests
from gapless._engine.item import Item, Sink
from gapless._engine.link import Link
from gapless._engine.stage import Shift

_OF_MAP_ALONE = {
    "halo": 0, "boundary": None, "tail": "short", "crop": True, "scale": None, "out": None,
    "out_axis": None, "resume": False,
}  # fmt: skip


def reduce(
    fn: Callback,
    *arrays: Any,
    combine: Callable[[Any, Any], Any] = operator.add,
    axis: int | tuple[int, ...] = 0,
    chunk: int | tuple[int, ...] | Literal["auto"] = "auto",
    multiple_of: int | tuple[int, ...] = 1,
    memory: int | str | None = None,
    progress: bool | Literal["auto"] = "auto",
    cluster: Any = None,
    before: Callback | None = None,
    after: Callback | None = None,
    workers: Workers = 1,
    depth: int | None = None,
    using: Using | None = None,
    device: str = "auto",
    **refused: Any,
) -> Any:
    """Run `fn` on each chunk, fold the results on the device in order, and download once.

    Parameters
    ----------
    fn
        Takes one device array for each of `arrays`. Returns an array, or a tuple or dict of them.
    *arrays
        As for `map`.
    combine
        Takes the total so far and the next result, and returns the new total. It is applied to
        each array of a tuple or dict. With `using="numba"` it gets CuPy arrays.
    after
        Takes the downloaded total, once, and returns the result.
    axis, chunk, multiple_of, memory, progress, before, workers, depth, using, device
        As for `map`, whose options for halos, padding and output are refused.

    Examples
    --------
    >>> x = np.arange(12).reshape(6, 2)
    >>> gl.reduce(lambda x: x.sum(axis=0), x, chunk=4).tolist()
    [30, 36]
    >>> int(gl.reduce(lambda x: x.max(), x, combine=np.maximum, chunk=4))
    11
    """
    _refuse(refused)
    checks.function("combine", combine)
    settings = line_settings("reduce", before, after, workers, depth)
    settings.after = None
    call = ChunkedCall(fn, arrays, settings, device, using, memory)
    plan = call.make_plan(axis=axis, chunk=chunk, multiple_of=multiple_of)
    link = call.link
    fold = Fold(link, combine)
    source = ChunkSource(call.inputs, plan, link.device, for_callback=before is not None)
    call.run(source, lambda chunks: fold.add(call.apply(chunks)), Sink(), progress)
    with link.scope():
        total = Item(plan.count - 1, link.get(fold.total))
    if after is not None:
        Shift(link, None).run(
            "after", total, lambda item: setattr(item, "value", after(item.value))
        )
        if total.error is not None:
            raise total.error
    return total.value


class Fold:
    def __init__(self, link: Link, combine: Callable[[Any, Any], Any]) -> None:
        self._link, self._combine = link, combine
        self.total: Any = None

    def add(self, result: Any) -> None:
        if result is None:
            raise TypeError("fn returned None, which cannot be combined. Return the chunk's part.")
        # `fn` may refill what it returned, and `combine` may keep or change its arguments.
        part = self._link.private(result)
        self.total = part if self.total is None else self._merge(self.total, part)

    def _merge(self, total: Any, part: Any) -> Any:
        if _keys(total) != _keys(part):
            raise ValueError(
                f"fn returned the parts {_keys(part)} after chunks that gave {_keys(total)}. "
                "Return the same form for every chunk."
            )
        if isinstance(total, Mapping):
            merged = [self._merge(total[key], part[key]) for key in total]
            return nests.refill(total, nests.leaves(merged))
        pairs = zip(nests.leaves(total), nests.leaves(part), strict=True)
        merged = [self._combine(*pair) for pair in pairs]
        return nests.refill(total, merged)


def _keys(result: Any) -> Any:
    if isinstance(result, Mapping):
        return set(result)
    return list(range(len(nests.leaves(result))))


def _refuse(options: dict[str, Any]) -> None:
    for name, value in options.items():
        if name not in _OF_MAP_ALONE:
            raise TypeError(f"reduce() got an unexpected keyword argument {name!r}")
        default = _OF_MAP_ALONE[name]
        if type(value) is not type(default) or value != default:
            raise ValueError(
                f"reduce does not take {name}={checks.show.repr(value)}: it counts each element "
                "once and returns the total. Leave that option out, or use gapless.map."
            )
