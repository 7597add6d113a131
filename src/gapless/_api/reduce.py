"""`reduce`: the chunks' results folded on the device, and downloaded once."""

from collections.abc import Mapping
from typing import Any, Literal, Never

from gapless._api.chunked import runner_for
from gapless._api.options import Callback, Length, Using, Workers
from gapless._api.reduce_items import are_items, reduce_items
from gapless._arrays.fold import Combine, DefaultAdd
from gapless._arrays.options import DEFAULTS, MapOptions
from gapless._arrays.run import run_reduce
from gapless._core import checks, h5py_lock
from gapless._engine.item import Item
from gapless._engine.options import line_settings
from gapless._engine.stage import RunState

_ADD = DefaultAdd()
_OF_MAP_ALONE = ("halo", "boundary", "tail", "crop", "scale", "out", "out_axis", "resume")


def reduce(
    fn: Callback,
    *arrays: Any,
    combine: Any = _ADD,
    axis: int | str | tuple[int | str, ...] = 0,
    chunk: Length | tuple[Length, ...] = "auto",
    multiple_of: int | tuple[int, ...] = 1,
    memory: float | str | None = None,
    progress: bool | Literal["auto"] = "auto",
    cluster: Any = None,
    before: Callback | None = None,
    after: Callback | None = None,
    workers: Workers = 1,
    depth: int | None = None,
    using: Using | None = None,
    device: str = "auto",
    **refused: Never,
) -> Any:
    """Run `fn` on each chunk, fold the results on the device in order, and download once.

    Parameters
    ----------
    fn
        Takes one device array for each of `arrays`. Returns an array, or a tuple or dict of them.
    *arrays
        As for `map`. Or one iterable that is no array, such as `frames` or a `Stream`: `fn` then
        takes each of its items, as in `stream`.
    combine
        Takes the total so far and the next result, and returns the new total. It is applied to
        each array of a tuple or dict. A tuple or dict of functions has one for each, and
        `whole(f)` gets whole results. With `using="numba"` it gets CuPy arrays.
        The default adds as `numpy.sum` does: 16-bit floats are rounded once, at the end, and the
        narrow integers of items are widened.
    after
        Takes the downloaded total, once, and returns the result. If it has no state, the check of
        the cut may also try it on parts that `combine` has concatenated.
    cluster
        As for `map`. The results are still combined one by one, in order, on the workers.
    axis, chunk, multiple_of, memory, progress, before, workers, depth, using, device
        As for `map`, whose options for halos, padding and output are refused.

    Raises
    ------
    CutError
        If the total depends on where the chunks are cut, unless `chunk` and `combine` are both
        given. To tell, an `fn` without state is called again on parts of a chunk.

    Examples
    --------
    >>> x = np.arange(12).reshape(6, 2)
    >>> gl.reduce(lambda x: x.sum(axis=0), x, chunk=4).tolist()
    [30, 36]
    >>> int(gl.reduce(lambda x: x.max(), x, combine=np.maximum, chunk=4))
    11
    >>> low, high = gl.reduce(lambda x: (x.min(), x.max()), x, combine=(np.minimum, np.maximum))
    >>> int(low), int(high)
    (0, 11)
    """
    _refuse(refused)
    # `after` runs on the client, and need not be fit to be sent to a cluster.
    combine = Combine(combine, after if cluster is None else None)
    settings = line_settings("reduce", before, after, workers, depth)
    settings.after = None
    checks.choice("progress", progress, ("auto", True, False))
    options = MapOptions.among(locals())
    if are_items(arrays):
        total = reduce_items(fn, arrays[0], options, settings, combine)
    else:
        runner = runner_for(fn, arrays, options, settings, combine)
        # guard: reduce-lets-go-of-h5pys-lock
        value, call = h5py_lock.wait_without(run_reduce, runner), runner.call
        total = Item(call.plan.count - 1, value, link=call.link)
    if after is not None:
        RunState(total.link, None).run(
            "after", total, lambda item: setattr(item, "value", after(item.value))
        )
        if total.error is not None:
            try:
                raise total.error
            finally:
                total.forget()
    return total.value


def _refuse(options: Mapping[str, Any]) -> None:
    for name, value in options.items():
        if name not in _OF_MAP_ALONE:
            raise TypeError(f"reduce() got an unexpected keyword argument {name!r}")
        default = DEFAULTS[name]
        if type(value) is not type(default) or value != default:
            raise ValueError(
                f"reduce does not take {name}={checks.show.repr(value)}: it counts each element "
                "once and returns the total. Leave that option out, or use gapless.map."
            )
