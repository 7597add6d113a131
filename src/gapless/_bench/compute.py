"""`map` with real work: how much of the copying hides behind the kernels."""

import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import gapless as gl
from gapless._bench.arrays import existing_rate, pageable, rate_into
from gapless._bench.harness import Bench, Figure, Measure, in_parts, spoil
from gapless._core.dtypes import Array
from gapless._core.sizes import GIB, MIB

_CHUNK = 64 * MIB // 4
_TRIAL_ROUNDS = 4000

_BUSY_DOUBLE = """
float noise = x;
for (int i = 0; i < rounds; ++i) noise = fmaf(noise, 0.999f, 0.0005f);
y = noise < 0 ? noise : 2 * x;  // never negative, but the compiler cannot know
"""


def _kernels_alone(
    bench: Bench, work: Callable[[], object], count: int
) -> Figure:  # pragma: needs a GPU
    stream = bench.framework("cupy").cuda.get_current_stream()

    def run() -> None:
        for _ in range(count):
            work()
        stream.synchronize()

    return bench.time(run)


def _products(bench: Bench) -> None:  # pragma: needs a GPU
    cupy, (x, y), device = bench.framework("cupy"), pageable(bench), bench.device.name

    def batch(n: int) -> tuple[Array, Array, Array]:
        count = len(x) // 2 // (n * n)
        a, b = x[: 2 * count * n * n].reshape(2, count, n, n)
        return a, b, y[: a.size].reshape(a.shape)

    def stages(n: int) -> tuple[Figure, Figure]:
        a, b, _ = batch(n)
        first, second = cupy.asarray(a[:1]), cupy.asarray(b[:1])
        upload = bench.time(lambda: gl.map(lambda a, b: None, a, b, chunk=1, device=device))
        return upload, _kernels_alone(bench, lambda: first @ second, len(a))

    # A product's copies grow as n² and its arithmetic as n³, so one trial gives the balance.
    trial = 128 if bench.quick else 4096
    upload, compute = stages(trial)
    n = (
        trial
        if bench.quick
        else min(8192, round(trial * upload.median / compute.median / 128) * 128)
    )
    (a, b, c), (upload, compute) = batch(n), stages(n)
    probe = np.random.default_rng(0).uniform(0.5, 1, n).astype("f4")
    expected = in_parts(len(a), lambda i: a[i][0] @ (b[i][0] @ probe), step=1)

    def right(_: object) -> bool:
        return np.allclose(in_parts(len(c), lambda i: c[i][0] @ probe, step=1), expected, rtol=1e-4)

    wall = bench.time(
        lambda: gl.map(lambda a, b: a @ b, a, b, out=c, device=device),
        right,
        prepare=lambda: spoil(c),
    )
    # The download moves half of what the upload does, so it cannot be the slowest stage.
    ratio = wall.median / max(upload.median, compute.median)
    bench.report("uploads alone", upload.to("ms"))
    bench.report("kernels alone", compute.to("ms"))
    name = f"{len(a)} float32 products of {n} x {n}"
    bench.report(name, wall.to("ms"), Measure("times the slowest stage", ratio, at_most=1.10))


def _compute_bound(bench: Bench) -> None:  # pragma: needs a GPU
    cupy, (x, y) = bench.framework("cupy"), pageable(bench)
    kernel = cupy.ElementwiseKernel("float32 x, int32 rounds", "float32 y", _BUSY_DOUBLE, "busy")
    chunk, count = cupy.asarray(x[:_CHUNK]), max(1, len(x) // _CHUNK)
    copies = x.nbytes / existing_rate(bench).median / 1e9
    trial = _kernels_alone(bench, lambda: kernel(chunk, _TRIAL_ROUNDS), 4).per(4).median
    rounds = round(_TRIAL_ROUNDS * 3 * copies / (count * trial))  # three times the copies
    alone = _kernels_alone(bench, lambda: kernel(chunk, rounds), count)
    used = []

    def work() -> None:
        start = time.process_time()
        gl.map(lambda x: kernel(x, rounds), x, out=y, device=bench.device.name)
        used.append(time.process_time() - start)

    wall = Figure([x.nbytes / rate / 1e9 for rate in rate_into(bench, work, x, y).samples], "s")
    bench.report(
        "kernels alone", alone.to("ms"), Measure("times the copies", alone.median / copies)
    )
    ratio = Measure("times the kernels alone", wall.median / alone.median, at_most=1.03)
    bench.report("a compute-bound fn, 8 GiB", wall.to("ms"), ratio)
    bench.report("CPU time of all threads", Figure(used[1:], "s"))


def _with_cupy(bench: Bench) -> Callable[..., Any]:  # pragma: needs a GPU
    cupy = bench.framework("cupy")
    return lambda data, dark, white: -cupy.log((data - dark) / (white - dark))


def _with_torch(bench: Bench) -> Callable[..., Any]:
    torch = bench.package("torch")
    # On the CPU, MKL's first logarithm can lose half its digits if several threads ask at once.
    torch.log(torch.ones(1))
    return lambda data, dark, white: -torch.log((data - dark) / (white - dark))


def _with_numba(bench: Bench) -> Callable[..., Any]:  # pragma: needs a GPU
    bench.framework("numba")
    cuda = bench.package("numba.cuda")

    def correct(data: Any, dark: Any, white: Any, out: Any) -> None:
        i = cuda.grid(1)
        if i < data.size:
            pixel = i % dark.size
            out[i] = -math.log((data[i] - dark[pixel]) / (white[pixel] - dark[pixel]))

    kernel = cuda.jit(correct)

    def fn(*arrays: Any) -> Any:
        out = gl.empty_like(arrays[0])
        kernel[max(256, -(-out.size // 256)), 256](*(array.ravel() for array in (*arrays, out)))
        return out

    return fn


def _flat_field(bench: Bench, using: Any, make: Callable[[Bench], Callable[..., Any]]) -> None:
    path, fn = bench.file("tooth.h5"), make(bench)
    with bench.package("h5py").File(path) as file:
        data = file["exchange/data"][...]
        dark, white = (
            file[f"exchange/data_{name}"][...].mean(axis=0) for name in ("dark", "white")
        )
    expected = -np.log((data - dark) / (white - dark))
    for name, times in (
        ("as it is", 1),
        ("repeated to 4 GiB", -(-bench.size(4 * GIB) // data.nbytes)),
    ):
        scans = bench.shared(f"tooth {times}", partial(_repeat, data, times))
        out = pageable(bench)[1][: scans.size].reshape(scans.shape)
        _correct(bench, f"tooth.h5 {name}, {using}", fn, using, (scans, dark, white, out), expected)


def _repeat(data: Array, times: int) -> Array:
    scans = np.empty((times, *data.shape), data.dtype)
    in_parts(times, lambda part: np.copyto(scans[part], data), step=64)
    return scans.reshape(-1, *data.shape[1:])


def _correct(
    bench: Bench, name: str, fn: Any, using: Any, arrays: tuple[Array, ...], expected: Array
) -> None:
    scans, dark, white, out = arrays
    repeats, errors = out.reshape(-1, *expected.shape), []

    def work() -> None:
        fields = gl.whole(dark), gl.whole(white)
        gl.map(fn, scans, *fields, out=out, using=using, device=bench.device.name)

    def right(_: object) -> bool:
        errors.append(float(np.abs(repeats[0] - expected).max()))
        alike = in_parts(
            len(repeats), lambda part: bool((repeats[part] == repeats[0]).all()), step=4
        )
        return all(alike) and np.allclose(repeats[0], expected, rtol=1e-6, atol=5e-7)

    rate = bench.time(work, right, prepare=lambda: spoil(out)).rate(scans.nbytes)
    bench.report(name, rate, Measure("is the largest difference from NumPy", max(errors)))


CASES = {
    "products": _products,
    "compute-bound": _compute_bound,
    "tooth-cupy": lambda bench: _flat_field(bench, "cupy", _with_cupy),
    "tooth-torch": lambda bench: _flat_field(bench, "torch", _with_torch),
    "tooth-numba": lambda bench: _flat_field(bench, "numba", _with_numba),
}
