"""`map`: a function over the chunks of arrays of any size."""

from collections.abc import Mapping
from fractions import Fraction
from typing import Any, Literal

from gapless._api import at_once
from gapless._api.options import Callback, Length, Using, Workers
from gapless._arrays.options import MapOptions
from gapless._frameworks import tensors

Halo = int | tuple[int, int]
Boundary = Literal["constant", "edge", "reflect", "symmetric", "wrap"] | None


def map(
    fn: Callback,
    *arrays: Any,
    axis: int | str | tuple[int | str, ...] = 0,
    chunk: Length | tuple[Length, ...] = "auto",
    multiple_of: int | tuple[int, ...] = 1,
    halo: Halo | tuple[Halo, ...] = 0,
    boundary: Boundary | tuple[Boundary, ...] = None,
    tail: Literal["short", "pad"] = "short",
    crop: bool = True,
    scale: int | Fraction | tuple[int | Fraction, ...] | None = None,
    out: Any = None,
    out_axis: int | str | tuple[Any, ...] | Mapping[Any, Any] | None = None,
    batch: int | None = None,
    blend: Literal["mean", "gaussian"] | None = None,
    finish: Callback | None = None,
    graph: bool = False,
    memory: float | str | None = None,
    progress: bool | Literal["auto"] = "auto",
    resume: bool | Literal["unchecked"] = False,
    overwrite: bool = False,
    cluster: Any = None,
    before: Callback | None = None,
    after: Callback | None = None,
    workers: Workers = 1,
    depth: int | None = None,
    using: Using | None = None,
    device: str = "auto",
) -> Any:
    """Cut arrays along an axis, run `fn` on each chunk on the device, and join the results.

    The result is that of the plain loop, while uploads, `fn` and downloads of different chunks
    run at the same time. `fn` runs on the calling thread and its current stream, once for each
    chunk, in order. With `chunk="auto"`, an `fn` without state is called again on parts of a chunk,
    and a result that depends on the cut is a `CutError`.

    Parameters
    ----------
    fn
        Takes one C-contiguous device array for each of `arrays`. Returns an array of any dtype
        and shape, a tuple or dict of them, or, without `out`, None.
    *arrays
        Anything with `shape`, `dtype` and slicing, or paths. They must agree along `axis`,
        except those wrapped in `whole`.
    axis
        The axis to cut. A negative one counts from each array's own end; a tuple cuts tiles.
        Where the arrays have names for their axes, it and `out_axis` may be names.
    chunk
        The length of a chunk. "auto" depends only on shapes, dtypes, storage chunks and `memory`.
    multiple_of
        "auto" picks a multiple of this.
    halo
        Extra elements around a chunk: `n` or `(low, high)`; for tiles, `n` or one entry per axis.
    boundary
        The halo at the array's ends: None for none, or a mode of `numpy.pad`.
        For tiles, one for all axes or one for each.
    tail
        "pad" gives every chunk one shape. `boundary` fills the padding, which is cut from results.
    crop
        Cut the halo from each result. Pass False where `fn` consumes it.
    scale
        The result's length over the input's. `n` elements give `ceil(n * scale)`.
    out
        Where results go: an array, a dataset, a path, or a tuple or dict of them. It may be an
        input itself. A path takes its name only when the result is whole.
    out_axis
        The axis of the result along which to join; a tuple or dict where the result is one.
        With tiles, a single axis joins their results end to end, uncropped, into one table.
    batch
        Give `fn` up to so many chunks at once, along a new first axis that its results must keep.
        All else still sees one at a time. It implies `tail="pad"`.
    blend
        Do not crop the halos: each element is the weighted mean of the tiles that cover it. The
        result must be floating. Some tiles may be computed twice.
    finish
        Runs on the device on finished parts of the result, before they are downloaded. It must
        treat each position by itself, and may change the dtype and the axes that are not cut.
    graph
        Record `fn`'s work on the GPU once for each shape, and replay it.
    memory
        The most device memory for chunks in flight: bytes, or text such as "2GB". The default is
        a quarter of the device's total.
    progress
        "auto" shows a bar on a terminal or in a notebook, once the work has taken two seconds.
    resume
        With `out` a path and an `fn` without state: keep a journal, and go on from where an
        earlier run with `resume=True` stopped. Other inputs or options are refused. Up to two
        finished chunks are computed again first, and other results than those saved are refused
        too. "unchecked" leaves that out.
    overwrite
        Allow two losses that are otherwise refused: an interrupted run's saved work, and an HDF5
        file's `data` that `out` does not name and gapless did not write. With `resume`, saved
        work is discarded only if the call cannot go on from it.
    cluster
        A `dask.distributed.Client`, with one worker for each GPU. The inputs are then files that
        its workers share, and `out` a path: Zarr, `.npy`, MRC or a series of slices. `fn` runs on
        the workers, and may carry no state: a lost worker's chunks run again.
    before, after
        Host callbacks on worker threads. `before` takes the chunks, without the whole arrays, and
        keeps their length, or returns `SKIP` for a tile: what no other tile covers is then 0.
        `after` takes the cropped result.
    workers
        Threads for each callback, or a pair for `before` and `after`.
    depth
        The most chunks in flight. 1 is the plain loop, all on the calling thread.
    using
        The framework whose arrays `fn` takes. By default PyTorch for a module or for tensors,
        else CuPy on a GPU and NumPy elsewhere.
    device
        "cuda", "cuda:1", "cpu" or "sim". "auto" is `$GAPLESS_DEVICE`, else the current GPU, else
        the CPU.

    Returns
    -------
    array, tuple, dict or None
        `out` if it was given, with paths opened. Else NumPy arrays, or CPU tensors with PyTorch.

    Examples
    --------
    >>> x = np.arange(6.0)
    >>> gl.map(lambda x: x * 2, x).tolist()
    [0.0, 2.0, 4.0, 6.0, 8.0, 10.0]
    >>> gl.map(lambda x: x[2:] - x[:-2], x, chunk=4, halo=1, boundary="edge", crop=False).tolist()
    [1.0, 2.0, 2.0, 2.0, 2.0, 1.0]
    """
    halved = False
    if at_once.suits(fn, arrays, out, locals()):
        result = at_once.map_at_once(fn, arrays, out, using, device)
        if type(result) is at_once.Unusual:
            chunk = len(arrays[0])
            fn, using = result.replay, using or ("torch" if tensors.is_module(fn) else None)
        elif not (halved := result is at_once.NO_ROOM):
            return result
    # It takes longer to import than many calls of one chunk take to run.
    from gapless._api.chunked import map_in_chunks

    return map_in_chunks(fn, arrays, MapOptions.among(locals()), halved)
