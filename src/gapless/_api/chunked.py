"""Calls of `map` and `reduce` that run on a line: their arguments, and where chunks are run."""

import gc
from collections.abc import Sequence
from typing import Any

from gapless._arrays import targets
from gapless._arrays.call import ChunkedCall, refuse_skip
from gapless._arrays.options import MapOptions
from gapless._arrays.run import run_map
from gapless._arrays.runner import LocalRunner, Runner
from gapless._arrays.wholes import Whole
from gapless._core import checks, h5py_lock
from gapless._core.extras import require
from gapless._engine.options import line_settings
from gapless._engine.settings import Settings

# The disk is far slower than the link, so further chunks would only wait for it in host memory.
_DEPTH_TO_FILES = 4


def whole(array: Any) -> Whole:
    """Mark an argument of `map` or `reduce` to be uploaded once and given whole to every call.

    Parameters
    ----------
    array
        An array, a path, or a nest of arrays. Other values pass through as they are. As
        `combine`, a function that gets whole results rather than each of their arrays.

    Examples
    --------
    >>> gl.map(lambda x, w: x @ w, np.ones((3, 2)), gl.whole(np.array([1.0, 2.0]))).tolist()
    [3.0, 3.0, 3.0]
    """
    return array if isinstance(array, Whole) else Whole(array)


def runner_for(
    fn: Any, arrays: Sequence[Any], options: MapOptions, settings: Settings, combine: Any = None
) -> Runner:
    if options.cluster is None:
        return LocalRunner(ChunkedCall(fn, arrays, options, settings), combine)
    # Dask is optional, and slow to import.
    require("distributed", "dask", "cluster=")
    from gapless._cluster.runner import ClusterRunner

    return ClusterRunner(fn, arrays, options, settings, combine)


def map_in_chunks(fn: Any, arrays: Sequence[Any], options: MapOptions, halved: bool) -> Any:
    """`halved` says that `fn` has just run out of memory on the arrays as one chunk."""
    if halved:
        gc.collect()  # the error's frames hold what `fn` had allocated
    runner = runner_for(fn, arrays, options, _settings(options))
    runner.call.starts_halved = halved
    # The threads of a cluster or of a Dask array may need it, wherever this one waits for them.
    # guard: map-lets-go-of-h5pys-lock
    return h5py_lock.wait_without(run_map, runner)


def _settings(options: MapOptions) -> Settings:
    before, after = options.before, options.after
    settings = line_settings("map", before, after, options.workers, options.depth)
    if after is not None:
        settings.after = lambda result: refuse_skip("after", after(result))
    checks.choice("resume", options.resume, (True, False, "unchecked"))
    checks.choice("overwrite", options.overwrite, (True, False))
    checks.choice("progress", options.progress, ("auto", True, False))
    if settings.elastic and targets.has_path(options.out):
        callbacks = zip(settings.workers, (before, after), strict=True)
        settings.depth = _DEPTH_TO_FILES + sum(n for n, given in callbacks if given is not None)
        settings.elastic = False
    return settings
