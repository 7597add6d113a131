"""What tracing costs, and how well `gapless explain` predicts what overlap would give."""

import contextlib
import json
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import gapless as gl
from gapless._bench.arrays import pageable
from gapless._bench.harness import Bench, Figure, Measure, Skipped, is_double, spoil
from gapless._bench.processes import run_python
from gapless._core.extras import installed

_PRODUCT = Path("examples/mistakes/matrix_product.py")


def _cost(bench: Bench) -> None:
    x, y = pageable(bench)

    def double(traced: bool) -> Any:
        with gl.trace() if traced else contextlib.nullcontext() as trace:
            gl.map(lambda x: x * 2, x, out=y, device=bench.device.name, progress=False)
        return trace

    def is_right(trace: Any) -> bool:
        return is_double(y, x) and bool(trace is None or trace.report().stages["compute"])

    ways = [partial(double, traced) for traced in (False, True)]
    off, on = bench.in_turns(ways, is_right, prepare=lambda: spoil(y), times=2)
    bench.report("map, not traced", off.rate(x.nbytes))
    cost = Measure("time over not traced", on.median / off.median, at_most=1.03)
    bench.report("map, traced", on.rate(x.nbytes), cost)


def _cost_per_item(bench: Bench) -> None:
    items = [np.ones(256, "f4")] * bench.size(10240)

    def drain(traced: bool) -> int:
        with gl.trace() if traced else contextlib.nullcontext():
            return sum(
                int(y[0]) for y in gl.stream(lambda x: x * 2, items, device=bench.device.name)
            )

    # The timed runs look at one element of each item.
    with gl.trace():
        results = list(gl.stream(lambda x: x * 2, items, device=bench.device.name))
    bench.verify(np.array_equal(results, np.multiply(items, 2)))
    del results
    ways = [partial(drain, traced) for traced in (False, True)]
    seconds = bench.in_turns(ways, lambda total: total == 2 * len(items))
    off, on = (figure.per(len(items)) for figure in seconds)
    bench.report("an item of 1 KiB, not traced", off.to("µs"))
    cost = Measure("time over not traced", on.median / off.median, at_most=1.3)
    bench.report("an item of 1 KiB, traced", on.to("µs"), cost)


def _prediction(bench: Bench) -> None:  # pragma: needs a GPU
    if bench.device.kind != "cuda" or not (installed("cupy") and installed("cupti")):
        raise Skipped("needs a GPU, CuPy and cupti-python")
    if not _PRODUCT.exists():
        raise Skipped(f"needs {_PRODUCT}: run it from a checkout")
    report = json.loads(run_python("-m", "gapless", "explain", "--json", _PRODUCT))
    bench.verify(report["findings"][0]["code"] == "pageable-copy")
    loop = (report["parts"] or [report])[-1]
    twin = float(run_python(_PRODUCT, "--gapless").split()[0]) / 1e3
    bench.report("matrix product, four streams", Figure([loop["wall"]], "s").to("ms"))
    bench.report("matrix product, predicted best", Figure([loop["best"]], "s").to("ms"))
    error = Measure("error of the prediction", abs(loop["best"] - twin) / twin, at_most=0.2)
    bench.report("matrix product, gl.map", Figure([twin], "s").to("ms"), error)


CASES = {"cost": _cost, "per-item": _cost_per_item, "prediction": _prediction}
