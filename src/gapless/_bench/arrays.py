"""y = 2x and a sum: `map` and `reduce` where the link alone should set the pace."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

import gapless as gl
from gapless._bench.harness import (
    Bench,
    Figure,
    Measure,
    Skipped,
    in_parts,
    is_double,
    randomize,
    spoil,
)
from gapless._bench.link import ceilings
from gapless._core.dtypes import Array
from gapless._core.sizes import GIB, MIB
from gapless._devices import machine


def pageable(bench: Bench) -> tuple[Array, Array]:
    """Return 8 GiB of random float32 in ordinary memory, and as much for results."""

    def make() -> tuple[Array, Array]:
        x, y = (np.empty(bench.size(8 * GIB) // 4, "f4") for _ in "xy")
        spoil(y)
        return randomize(x), y

    return bench.shared("pageable", make)


def double(x: Any) -> Any:
    return x * 2


def rate_into(bench: Bench, work: Callable[[], object], x: Array, y: Array) -> Figure:
    """Time work that should leave 2x in `y`, and return GB/s of input."""
    return bench.time(work, lambda _: is_double(y, x), prepare=lambda: spoil(y)).rate(x.nbytes)


def existing_rate(bench: Bench) -> Figure:
    x, y = pageable(bench)
    work = functools.partial(gl.map, double, x, out=y, device=bench.device.name)
    return bench.shared("existing", lambda: rate_into(bench, work, x, y))


def of_ceiling(bench: Bench, rate: Figure, at_least: float | None) -> Measure:
    return Measure("of the duplex ceiling", rate.median / ceilings(bench).duplex.median, at_least)


def _existing(bench: Bench) -> None:
    rate = existing_rate(bench)
    bench.report("y = 2x, 8 GiB, pageable, existing out", rate, of_ceiling(bench, rate, 0.88))


def _cupy_loop(bench: Bench) -> None:  # pragma: needs a GPU
    cupy = bench.framework("cupy")
    # The loop's speed does not depend on the length, so an eighth of the data is enough.
    x, y = (array[: len(array) // 8] for array in pageable(bench))
    step = 64 * MIB // 4

    def loop() -> None:
        for at in range(0, len(x), step):
            (cupy.asarray(x[at : at + step]) * 2).get(out=y[at : at + step])

    rate = rate_into(bench, loop, x, y)
    ratio = existing_rate(bench).median / rate.median
    bench.report(
        "the plain CuPy loop, 1 GiB", rate, Measure("times as fast with gapless", ratio, 8)
    )


def _fresh(bench: Bench) -> None:
    x, _ = pageable(bench)
    work = functools.partial(gl.map, double, x, device=bench.device.name)

    def forget_pages() -> None:
        gl.release()
        gl.map(double, x[:MIB], device=bench.device.name)  # the mover's start is a case of its own

    for name, prepare, target in (("new pages", forget_pages, 0.45), ("in a loop", None, 0.80)):
        rate = bench.time(work, lambda y: is_double(y, x), prepare=prepare).rate(x.nbytes)
        bench.report(f"y = 2x, 8 GiB, fresh result, {name}", rate, of_ceiling(bench, rate, target))
    gl.release()


def _pinned(bench: Bench) -> None:
    device, length = bench.device.name, bench.size(8 * GIB) // 4
    x, y = (gl.pinned_empty(length, "f4", device=device) for _ in "xy")
    rate = rate_into(bench, lambda: gl.map(double, x, out=y, device=device), randomize(x), y)
    bench.report("y = 2x, 8 GiB, pinned in and out", rate, of_ceiling(bench, rate, 0.97))


def _cut_check(bench: Bench) -> None:
    x, y = (array[: len(array) // 8] for array in pageable(bench))
    # `memory` keeps the chunks at a sixteenth where the input is scaled down.
    step = len(x) // 16
    memory = None if x.nbytes == GIB else x.nbytes
    work = functools.partial(gl.map, double, x, out=y, memory=memory, device=bench.device.name)
    ways = [functools.partial(work, chunk=chunk) for chunk in (step, "auto")]
    seconds = bench.in_turns(ways, lambda _: is_double(y, x), prepare=lambda: spoil(y), times=8)
    own, auto = (figure.rate(x.nbytes) for figure in seconds)
    cost = Measure(
        "% more time than with the same chunk given",
        100 * (own.median / auto.median - 1),
        at_most=3,
    )
    bench.report("y = 2x, 1 GiB, with the cut checked", auto, cost)


def _sum(x: Any) -> Any:
    return x.sum(dtype="f8")


def _sums_to(bench: Bench, array: Any, expected: float, fn: Callable[[Any], Any]) -> Figure:
    def right(total: Array) -> bool:
        # Tight enough to notice one wrong element in a chunk of sixteen million.
        return bool(abs(total - expected) <= 1e-12 * expected)

    return bench.time(
        lambda: gl.reduce(fn, array, device=bench.device.name),
        right,
        warm_up=array.shape[0] < 1 << 32,
    )


def _exact_sum(x: Array) -> float:
    return float(np.sum(in_parts(len(x), lambda part: _sum(x[part]))))


def _reduce(bench: Bench) -> None:
    x, _ = pageable(bench)
    rate = _sums_to(bench, x, _exact_sum(x), _sum).rate(x.nbytes)
    ratio = rate.median / ceilings(bench).up.median
    bench.report("sum, 8 GiB, pageable", rate, Measure("of the upload ceiling", ratio, 0.92))


class _Repeated:
    """`array` many times over, as a sliceable that hands out views of it."""

    def __init__(self, array: Array, times: int) -> None:
        self._array, self.dtype, self.shape = array, array.dtype, (len(array) * times,)

    def __getitem__(self, part: slice) -> Array:
        start = part.start % len(self._array)
        view = self._array[start : start + part.stop - part.start]
        missing = part.stop - part.start - len(view)
        return np.concatenate([view, self[slice(0, missing)]]) if missing else view


def _larger_than_the_card(bench: Bench) -> None:
    if (context := bench.device.context) is None:
        raise Skipped("needs a GPU")
    x, _ = pageable(bench)
    gl.release()
    if bench.device.kind == "cuda":  # pragma: needs a GPU
        bench.framework("cupy").get_default_memory_pool().free_all_blocks()
    free, resident = [context.memory_info()[0]], [machine.resident()]

    def watched_sum(chunk: Any) -> Any:
        if gl.current().index % 64 == 8:
            free.append(context.memory_info()[0])
            resident.append(machine.resident())
        return _sum(chunk)

    times = 25
    seconds = _sums_to(bench, _Repeated(x, times), _exact_sum(x) * times, watched_sum)
    bench.report(
        "sum, 200 GiB",
        seconds.rate(x.nbytes * times),
        Measure("GiB of device memory", (free[0] - min(free)) / GIB, at_most=2),
        Measure("GiB more host memory", (max(resident) - resident[0]) / GIB, at_most=1),
    )


CASES = {
    "existing": _existing,
    "cupy-loop": _cupy_loop,
    "fresh": _fresh,
    "pinned": _pinned,
    "cut-check": _cut_check,
    "reduce": _reduce,
    "larger-than-the-card": _larger_than_the_card,
}
