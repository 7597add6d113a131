"""`stream` and `prefetch`: a function over a sequence of items."""

import queue
from collections.abc import AsyncIterable, Callable, Iterable, Sized
from typing import Any, Literal, TypeAlias

import numpy as np

from gapless._api.item_progress import ItemProgress
from gapless._api.options import Callback, Using, Workers
from gapless._api.results import BatchStream, InnerStream, Stream
from gapless._core import checks
from gapless._engine import options
from gapless._engine.batch_intake import settings_for_items
from gapless._engine.batch_line import BatchLine
from gapless._engine.item import Source
from gapless._engine.line import Line
from gapless._engine.link import Link
from gapless._engine.settings import Settings
from gapless._engine.sinks import OnDevice, Sink, ToHost
from gapless._engine.sources import source_of
from gapless._frameworks import tensors
from gapless._graphs.wrapper import follow_consumer, graphed

OnFull = Literal["block", "drop_oldest"]
Items: TypeAlias = "Iterable[Any] | AsyncIterable[Any] | queue.Queue[Any]"

# A launched item cannot be dropped, so each one in flight makes the results a step staler.
# guard: few-items-are-in-flight-when-dropping
_DEPTH_WHEN_DROPPING = 2
# Batches are large, and each is work enough to cover a hand-over.
_DEPTH_OF_BATCHES = 6


def stream(
    fn: Callable[[Any], Any],
    source: Items,
    *,
    on_full: OnFull = "block",
    download: bool = True,
    out: Any = None,
    record: Any = None,
    overwrite: bool = False,
    progress: bool | Literal["auto"] = False,
    batch: int | None = None,
    wait: float | None = None,
    graph: bool = False,
    before: Callback | None = None,
    after: Callback | None = None,
    workers: Workers = 1,
    depth: int | None = None,
    using: Using | None = None,
    device: str = "auto",
) -> Stream:
    """Run `fn` on the device over each item of `source`, and yield the results in order.

    While the caller uses one result, later items are being read, uploaded, computed and
    downloaded. Work starts with the first `next`.

    Parameters
    ----------
    fn
        Takes one item, whose numeric arrays are on the device. It runs on the calling thread.
    source
        Any iterable, async or not, a `Feed` or a `queue.Queue`. An item is an array, or a nest of
        tuples, lists, mappings and dataclasses. Any stage may return `SKIP` to leave its item out.
    on_full
        When a live source outruns the line: "block" it, or "drop_oldest", where it is read without
        pause and only the newest item waits.
    download
        False yields device arrays, ready on the caller's current stream.
    out
        A path, or a tuple or dict of paths that matches a result: HDF5, Zarr, .npy or raw. Each
        result is appended along a new first axis, and still delivered. Whatever ends the stream
        or the process, the path opens and holds whole items, short by a second at most.
    record
        The same for each item that is received, before `before` and before any drop.
    overwrite
        Lets `out` and `record` replace what is there.
    progress
        As for `map`, but it counts results.
    batch
        Give `fn` up to this many items at once, stacked along a new first axis, with the leaves
        that are no arrays in lists. Its arrays and lists must have that axis, and are dealt out
        again. An item of another shape or dtype starts a new batch.
    wait
        Seconds after a batch's first item at which it is launched, full or not. None waits for a
        full batch or the end.
    graph
        Record `fn`'s GPU work once for each shape, and replay it, with CuPy or PyTorch. An `fn`
        that cannot be recorded is an error that says why. Without a GPU, `fn` is simply called.
    before, after
        Host callbacks on worker threads, before the upload and after the download.
    workers
        Threads for each callback, or a pair for `before` and `after`.
    depth
        The most items in flight, or batches. 1 is the plain loop, all on the calling thread.
    using, device
        As for `map`.

    Examples
    --------
    >>> batches = (np.full(2, i) for i in range(3))
    >>> [y.tolist() for y in gl.stream(lambda x: x * 2, batches)]
    [[0, 0], [2, 2], [4, 4]]
    >>> [int(y) for y in gl.stream(lambda x: x.sum(axis=1), np.eye(3), batch=2)]
    [1, 1, 1]
    """
    checks.function("fn", fn)
    checks.choice("download", download, (True, False))
    if after is not None and not download:
        raise ValueError(
            "after runs on a downloaded result, so it cannot go with download=False. "
            "Do its work in fn, or leave download out."
        )
    if out is not None and not download:
        raise ValueError(
            "out takes downloaded results, so it cannot go with download=False. Leave one out."
        )
    checks.choice("overwrite", overwrite, (True, False))
    checks.choice("progress", progress, ("auto", True, False))
    link = options.make_link(device, using, fn)
    settings = _settings("stream", link, source, on_full, before, after, workers, depth)
    _add_batches(settings, batch, wait, depth is None)
    fn = graphed(fn, link, graph, lends=not download)
    settings.facts = {"graph": bool(graph)}
    sink = ToHost() if download else OnDevice()
    if out is None and record is None and not progress:
        results = _start(_source(source, link, settings), fn, sink, link, settings)
    else:
        results = _start_reporting(
            source, fn, sink, link, settings, (out, record, overwrite), progress
        )
    follow_consumer(fn, results._line.intake.counts)
    return results


def _source(given: Any, link: Link, settings: Settings) -> Source:
    settings = settings if settings.batch is None else settings_for_items(settings)
    if isinstance(given, Iterable) or not isinstance(given, AsyncIterable):
        return _from_files(given) or source_of(given, link, settings)
    from gapless._frames.async_source import AsyncSource  # asyncio is slow to import

    return AsyncSource(given, link, settings)


def _from_files(given: Any) -> Source | None:
    """Return a source that watches the files behind an array, if there are any."""
    is_array = hasattr(type(given), "__getitem__") and hasattr(given, "shape")
    if not is_array or type(given) is np.ndarray or tensors.is_tensor(given):
        return None
    from gapless._arrays import watched_source  # slow to import

    return watched_source.of(given)


def _start(source: Source, fn: Any, sink: Sink, link: Link, settings: Settings) -> Stream:
    if settings.batch is None:
        return Stream(Line(source, fn, sink, link, settings))
    return BatchStream(BatchLine(source, fn, sink, link, settings))


def _start_reporting(
    source: Any, fn: Any, sink: Sink, link: Link, settings: Settings, paths: Any, progress: Any
) -> Stream:
    from gapless._api import delivery  # only these options need it

    recordings = delivery.recordings(*paths)
    read = _source(source, link, settings)
    results, items = (delivery.recorder(one, read, link.device) for one in recordings)
    if items is not None:
        pulled, read = read.pulled, delivery.RecordedSource(read, items)
        read.pulled = pulled
    if results is None and not progress:
        return _start(read, fn, sink, link, settings)
    kind = delivery.ReportingLine if settings.batch is None else delivery.ReportingBatchLine
    bar = ItemProgress(progress, "stream", source)
    return Stream(kind(read, fn, sink, link, settings, recorder=results, progress=bar))


class Prefetch:
    """What `prefetch` returns. Each `iter()` starts a new `Stream` over the source."""

    def __init__(self, source: Items, start: Callable[[], Stream], batch: int) -> None:
        self._source, self._start, self._batch = source, start, batch

    def __iter__(self) -> Stream:
        return self._start()

    __aiter__ = __iter__

    def __len__(self) -> int:
        if not isinstance(self._source, Sized):
            raise TypeError(f"The source, a {type(self._source).__name__}, has no len().")
        return -(-len(self._source) // self._batch)

    def __bool__(self) -> bool:
        return True

    def __gapless_source__(self, link: Link, settings: Settings) -> Source:
        return InnerStream(self._start(), settings.batch is not None)


def prefetch(
    source: Items,
    *,
    on_full: OnFull = "block",
    batch: int | None = None,
    wait: float | None = None,
    before: Callback | None = None,
    workers: Workers = 1,
    depth: int | None = None,
    using: Using | None = None,
    device: str = "auto",
) -> Prefetch:
    """Yield the items of `source` with their arrays on the device, uploaded ahead of their use.

    The arrays are ready on the caller's current stream. The options are those of `stream`.
    With `batch` it yields the batches, and `len` is their number if all but the last are full.

    Examples
    --------
    >>> loader = gl.prefetch([{"x": np.ones(3), "name": "a"}, {"x": np.ones(2), "name": "b"}])
    >>> len(loader), [(batch["name"], float(batch["x"].sum())) for batch in loader]
    (2, [('a', 3.0), ('b', 2.0)])
    """

    def configure() -> tuple[Link, Settings]:
        link = options.make_link(device, using, None)
        settings = _settings("prefetch", link, source, on_full, before, None, workers, depth)
        _add_batches(settings, batch, wait, depth is None)
        return link, settings

    def start() -> Stream:
        link, settings = configure()
        return _start(_source(source, link, settings), None, OnDevice(), link, settings)

    _, checked = configure()  # so that a wrong argument is refused here, not at the first epoch
    return Prefetch(source, start, checked.batch or 1)


def _settings(
    verb: str,
    link: Link,
    source: Any,
    on_full: Any,
    before: Any,
    after: Any,
    workers: Any,
    depth: Any,
) -> Settings:
    readable = any(hasattr(source, name) for name in ("__iter__", "__getitem__", "__aiter__"))
    if isinstance(source, str | bytes) or not (readable or isinstance(source, queue.Queue)):
        raise TypeError(
            f"source={checks.show.repr(source)} is not a sequence of items. Pass an iterable: "
            "a list, a generator (called), or gapless.frames(...) for a socket or a file."
        )
    checks.choice("on_full", on_full, ("block", "drop_oldest"))
    settings = options.line_settings(verb, before, after, workers, depth)
    settings.drops = on_full == "drop_oldest"
    if settings.drops and settings.depth == 1:
        raise ValueError(
            'on_full="drop_oldest" reads on a thread of its own, which depth=1 rules out. '
            "Pass a depth of 2 or more."
        )
    if depth is None:
        settings.memory = options.default_memory(link.device)
        if settings.drops:
            first, second = settings.workers
            busy = (first - 1) * (before is not None) + (second - 1) * (after is not None)
            settings.depth = _DEPTH_WHEN_DROPPING + busy
    return settings


def _add_batches(settings: Settings, batch: Any, wait: Any, automatic_depth: bool) -> None:
    settings.batch, settings.wait = options.batch_size(batch), options.seconds_to_wait(wait)
    if settings.batch is None:
        if wait is not None:
            raise ValueError(
                f"wait={wait} says how long a batch may take to fill, and there is no batch. "
                "Pass batch too, or leave wait out."
            )
        return
    if settings.wait is not None and settings.depth == 1:
        raise ValueError(
            f"wait={wait} reads on a thread of its own, which depth=1 rules out. "
            "Pass a depth of 2 or more."
        )
    if automatic_depth:
        least = _DEPTH_WHEN_DROPPING if settings.drops else _DEPTH_OF_BATCHES
        afters = (settings.workers[1] - 1) * (settings.after is not None)
        settings.depth, settings.elastic = least + afters // settings.batch, False
