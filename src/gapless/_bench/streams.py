"""`stream`, `prefetch` and `frames`, each against its slowest stage alone or a loop by hand."""

import functools
import itertools
import socket
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from gapless._api.stream import prefetch, stream
from gapless._bench import stream_by_hand as by_hand
from gapless._bench.harness import Bench, Figure, Measure, repeating
from gapless._bench.stream_camera import PROBES, Camera, camera
from gapless._bench.stream_stages import Kernel, hold_the_gil
from gapless._core.current import current
from gapless._core.dtypes import Array, Shape
from gapless._core.markers import END, PENDING
from gapless._core.sizes import KIB, MIB
from gapless._engine.link import Link
from gapless._engine.settings import Settings
from gapless._frames.frames import Frames, FrameSource, frames
from gapless._native import Wakeup

_STAGE = 2e-3  # seconds that the kernel and the consumer each take
_PERIOD = 1 / 100
_DIFFERENT = 7  # batches, which take turns
_PLAIN = "the plain CuPy loop"

Results = Callable[[socket.socket, int], Iterable[Array]]


def _shape(bench: Bench) -> Shape:
    return (27, 48) if bench.quick else (1080, 1920)


def _count(bench: Bench, full: int) -> int:
    return 8 if bench.quick else full


def _time_frames(
    bench: Bench, source: Camera, results: Results, count: int, added: int = 0, busy: float = 0
) -> Figure:
    """Return seconds a frame, with a consumer that checks each result and is `busy` in all."""

    def run(count: int, wholly: bool) -> bool:
        right = 0
        with source.connect(count) as connection:
            for number, image in enumerate(results(connection, count)):
                until = time.perf_counter() + busy
                right += source.scene.shows(image, number, added, wholly)
                hold_the_gil(until)
        return right == count

    bench.verify(run(_count(bench, 40), wholly=True))
    return bench.time(lambda: run(count, wholly=False), bool, warm_up=False).per(count)


def _camera(bench: Bench) -> None:
    shape, count, kernel = _shape(bench), _count(bench, 300), Kernel(bench, _STAGE)
    x = kernel.xp.zeros(shape, "u2")

    def streamed(connection: socket.socket, _: int) -> Iterable[Array]:
        return stream(kernel, frames(connection, shape, "u2"), device=bench.device.name)

    with camera(shape) as source:
        bare = functools.partial(by_hand.bare_socket, shape)
        wire = _time_frames(bench, source, bare, count // 2)
        compute = kernel.alone(bench, lambda: kernel(x), count // 4)
        bench.report("the socket alone", wire.to("ms"))
        bench.report("the kernel alone", compute.to("ms"))
        ours = _time_frames(bench, source, streamed, count, 1, _STAGE)
        slowest = max(wire.median, compute.median, _STAGE)
        measures = [Measure("× the slowest stage", ours.median / slowest, at_most=1.06)]
        if kernel.on_gpu:  # pragma: needs a GPU
            plain = functools.partial(by_hand.plain_loop, kernel, shape)
            naive = _time_frames(bench, source, plain, count // 6, 1, _STAGE)
            best = _time_frames(
                bench, source, by_hand.Ring(kernel, shape).results, count, 1, _STAGE
            )
            bench.report("the plain loop", naive.to("ms"))
            bench.report("by hand: thread, pinned ring, copy streams", best.to("ms"))
            measures.append(Measure("× as fast as by hand", best.median / ours.median, at_least=1))
        bench.report("stream of 1080p frames over TCP", ours.to("ms"), *measures)


def _generator(bench: Bench) -> None:
    count, kernel = _count(bench, 250), Kernel(bench, _STAGE)
    seed = np.random.default_rng(0).integers(0, 4096, bench.size(16 * MIB) // 2, "u2")
    resident = kernel.xp.asarray(seed)

    def run(count: int, step: int) -> bool:
        right, expected = 0, seed[::step].copy()
        made = stream(lambda n: kernel(resident, added=n), range(count), device=bench.device.name)
        for number, batch in enumerate(made):
            until = time.perf_counter() + _STAGE
            right += np.array_equal(batch[::step], expected + number)
            hold_the_gil(until)
        return right == count

    compute = kernel.alone(bench, lambda: kernel(resident), count // 4)
    bench.verify(run(_count(bench, 20), 1))
    ours = bench.time(lambda: run(count, len(seed) // PROBES), bool, warm_up=False).per(count)
    ratio = ours.median / max(compute.median, _STAGE)
    bench.report("the kernel alone", compute.to("ms"))
    bench.report(
        "16 MiB made on the device, used on the host",
        ours.to("ms"),
        Measure("× the slowest stage", ratio, at_most=1.05),
    )


class _Stamped:
    """Frames that note when the reader had the last byte of each."""

    def __init__(self, source: Frames) -> None:
        self.received: list[float] = []
        self._frames = source

    def __iter__(self) -> Iterator[Array]:
        return iter(self._frames)

    def __gapless_source__(self, link: Link, settings: Settings) -> FrameSource:
        source = self._frames.__gapless_source__(link, settings)
        read = source.read

        def read_and_note(wakeup: Wakeup) -> Any:
            frame = read(wakeup)
            if frame is not PENDING and frame is not END:
                assert source.receipt is not None
                self.received.append(source.receipt.finished)
            return frame

        source.read = read_and_note  # type: ignore[method-assign]
        return source


def _latency(bench: Bench) -> None:
    shape, kernel = _shape(bench), Kernel(bench, _STAGE)

    def run(source: Camera, count: int, wholly: bool) -> Figure:
        def consume(image: Array) -> float:
            arrived = time.perf_counter()
            bench.verify(source.scene.shows(image, current().index, 1, wholly))
            hold_the_gil(arrived + _STAGE)
            return arrived

        with source.connect(count, _PERIOD) as connection:
            stamped = _Stamped(frames(connection, shape, "u2"))
            arrivals = list(stream(kernel, stamped, after=consume, device=bench.device.name))
        bench.verify(len(arrivals) == count)
        return Figure(np.subtract(arrivals, stamped.received).tolist(), "s").to("ms")

    with camera(shape) as source:
        run(source, _count(bench, 30), wholly=True)
        ours = run(source, _count(bench, 100 * bench.repeats), wholly=False)
    measures = [Measure("ms at the 99th percentile", ours.percentile(99))]
    if kernel.on_gpu:  # pragma: needs a GPU
        floor = by_hand.round_trip(kernel, shape, 50).to("ms")
        bench.report("upload + kernel + download", floor)
        measures.insert(0, Measure("ms more", ours.median - floor.median, at_most=0.2))
    bench.report("last byte to result, 100 frames a second", ours, *measures)


def _small(bench: Bench) -> None:
    items = list(np.random.default_rng(0).random((_count(bench, 4000), KIB), "f4"))
    expected = np.stack(items) * 2

    def streamed(source: Iterable[Array]) -> list[Array]:
        return list(stream(lambda x: x * 2, source, device=bench.device.name))

    ways: dict[str, Callable[[], list[Array]]] = {
        "4 KiB items from a list": lambda: streamed(items),
        "4 KiB items from a generator": lambda: streamed(x for x in items),
    }
    if bench.device.kind == "cuda":  # pragma: needs a GPU
        cupy = bench.framework("cupy")
        ways[_PLAIN] = lambda: [(cupy.asarray(x) * 2).get() for x in items]
    seconds = bench.in_turns(list(ways.values()), lambda ys: np.array_equal(ys, expected))
    rates = (figure.per_second(len(items) / 1e3, "k/s") for figure in seconds)
    figures = dict(zip(ways, rates, strict=True))
    for name, figure in figures.items():
        plain = None if name == _PLAIN else figures.get(_PLAIN)
        ratios = [] if plain is None else [figure.median / plain.median]
        bench.report(name, figure, *(Measure("× the plain loop", r, at_least=2) for r in ratios))


def _prefetch(bench: Bench) -> None:
    rng, length = np.random.default_rng(0), bench.size(64 * MIB) // 2
    different = [rng.integers(0, 4096, length, "u2") for _ in range(_DIFFERENT)]
    batches = [different[n % _DIFFERENT] for n in range(_count(bench, 100))]
    _prefetch_from(bench, "list", lambda: batches)
    _prefetch_from(bench, "generator", lambda: (batch for batch in batches))


def _prefetch_from(bench: Bench, name: str, source: Callable[[], Iterable[Array]]) -> None:
    kernel, step = Kernel(bench, 0), 4096
    expected = np.stack([batch[::step] for batch in source()]) + 1
    seen = kernel.xp.empty(expected.shape, "u2")

    def train() -> None:
        for number, batch in enumerate(prefetch(source(), device=bench.device.name)):
            kernel(batch, seen[number], step=step)
        kernel.wait()

    def timed() -> Figure:
        def right(_: None) -> bool:
            return np.array_equal(kernel.to_host(seen), expected)

        return bench.time(train, right, prepare=lambda: seen.fill(0)).per(len(expected))

    # The timed runs look at a spread of each batch.
    with iter(prefetch(source(), device=bench.device.name)) as arrived:
        for sent, batch in zip(itertools.islice(source(), _DIFFERENT), arrived, strict=False):
            bench.verify(np.array_equal(kernel.to_host(batch), sent))
    upload = timed()
    kernel.seconds = upload.median
    resident = kernel.xp.asarray(next(iter(source())))
    alone = kernel.alone(bench, lambda: kernel(resident, seen[0], step=step), len(expected) // 4)
    ours = timed()
    bench.report(f"64 MiB batches from a {name}: the upload alone", upload.to("ms"))
    bench.report(
        "with a step of that length",
        ours.to("ms"),
        Measure("× the step alone", ours.median / alone.median, at_most=1.15),
    )


def _frames(bench: Bench) -> None:
    shape, count = _shape(bench), _count(bench, 400)

    with camera(shape) as source:

        def rate(results: Results, count: int) -> Figure:
            return _time_frames(bench, source, results, count).rate(source.scene.pixels.nbytes)

        def framed(connection: socket.socket, _: int) -> Iterable[Array]:
            return frames(connection, shape, "u2")

        bare = functools.partial(by_hand.bare_socket, shape)
        idle, ours_idle = rate(bare, count), rate(framed, count)
        with repeating(lambda: None):  # pure Python
            starved, ours = rate(bare, count // 8), rate(framed, count)
    bench.report("recv_into, idle", idle)
    bench.report("frames, idle", ours_idle)
    bench.report("recv_into beside pure Python", starved)
    bench.report(
        "frames beside pure Python",
        ours,
        Measure("of the socket's idle speed", ours.median / idle.median, at_least=0.8),
    )


CASES = {
    "camera": _camera,
    "generator": _generator,
    "latency": _latency,
    "small": _small,
    "prefetch": _prefetch,
    "frames": _frames,
}
