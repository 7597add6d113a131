"""`gapless demo`: one computation as the plain loop and through gapless."""

import argparse
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import gapless as gl
from gapless._arrays.options import SMALLEST_CHUNK
from gapless._arrays.planning import usual_chunk
from gapless._bench.harness import in_parts, randomize, spoil
from gapless._core.dtypes import Array, native
from gapless._core.extras import installed
from gapless._core.printing import say
from gapless._core.sizes import GIB, MIB, format_size
from gapless._devices import machine
from gapless._devices.choice import choose
from gapless._devices.device import Device
from gapless._diagnosis import saving
from gapless._formats.largest import largest_array
from gapless._frameworks.adapter import Adapter
from gapless._frameworks.choice import adapter_for

_HALO = 2
_CHUNK = 64 * MIB


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", nargs="?", help="a .npy, HDF5, TIFF or Zarr file of your own")
    parser.add_argument("--device", default="auto", help="auto, cuda, cuda:1, cpu or sim")
    parser.add_argument(
        "--timeline",
        type=Path,
        default=Path("gapless-demo.html"),
        metavar="FILE",
        help="where to write the timeline (default: %(default)s)",
    )


def run(arguments: argparse.Namespace) -> int:
    saving.check_path(arguments.timeline)
    device = choose(arguments.device)
    using = _framework(device)
    adapter = adapter_for(device, using)
    x = _load(
        arguments.file, min(2 * GIB if device.kind == "cuda" else 128 * MIB, machine.memory() // 8)
    )
    say(f"Device: {device.name} ({device.description}), with {using}")
    if device.kind != "cuda":
        say("No GPU is in use, so this runs on the CPU, where there is no link to keep busy.")
        say("Expect no gain here: this checks the results, and shows the report.")
    say(f"Data:   {arguments.file or 'generated'}, {x.dtype} {x.shape}, {format_size(x.nbytes)}")
    if x.nbytes < SMALLEST_CHUNK:
        say("        That is one chunk, so nothing can overlap, and the times are mostly set-up.")
    say("Work:   a five-point smoothing along the first axis, then log(1 + |x|)\n")

    def fn(chunk: Any) -> Any:
        return smooth_and_compress(adapter.xp, chunk)

    def with_gapless(x: Array, out: Array) -> None:
        cut: dict[str, Any] = {"halo": _HALO, "boundary": "edge", "crop": False}
        gl.map(fn, x, out=out, using=using, device=device.name, **cut)

    expected, actual = (np.empty(x.shape, "f4") for _ in range(2))
    plain = _timed("plain loop", lambda x, out: _plain_loop(fn, x, out, adapter), x, expected)
    overlapped = _timed("gapless", with_gapless, x, actual)
    agree = in_parts(
        len(x),
        lambda part: np.allclose(actual[part], expected[part], equal_nan=True),
        _rows(x, MIB),
    )
    if not all(agree):
        raise gl.Error("The results differ. Please report this, with the output of gapless info.")
    say(f"The results agree. gapless ran at {plain / overlapped:.1f} times the loop's speed.\n")

    with gl.trace() as trace:
        with_gapless(x, actual)
    say(trace.report())
    trace.save(arguments.timeline)
    say(f"\nThe timeline is in {arguments.timeline}.")
    return 0


def smooth_and_compress(xp: Any, x: Any) -> Any:
    """Written once for NumPy, CuPy and PyTorch. It consumes two rows at each end."""
    x = xp.asarray(x, dtype=xp.float32)
    smooth = (x[:-4] + x[4:] + 4 * (x[1:-3] + x[3:-1]) + 6 * x[2:-2]) / 16
    return xp.log1p(xp.abs(smooth))


def _framework(device: Device) -> Any:
    if device.kind != "cuda":
        return "numpy"
    return "torch" if installed("torch") and not installed("cupy") else "cupy"


def _load(file: str | None, most: int) -> Array:
    if file is None:
        return randomize(np.empty((most // 4096, 1024), "f4"))
    array = gl.open(_with_dataset(file))
    if not array.shape or 0 in array.shape or array.dtype.kind not in "biuf":
        raise ValueError(
            f"{file} holds {array.dtype} {array.shape}. Pass a file of real numbers, with an axis."
        )
    rows = _rows(array, most * array.dtype.itemsize // max(4, array.dtype.itemsize))
    if rows < array.shape[0]:
        say(f"The demo takes the first {rows} of the file's {array.shape[0]} rows.")
    return np.ascontiguousarray(array[:rows], native(array.dtype))


def _with_dataset(file: str) -> str:
    if (largest := largest_array(Path(file).expanduser())) is None:
        return file
    say(f"The demo takes the file's largest dataset, {largest}.")
    return f"{file}::{largest}"


def _rows(array: Any, nbytes: int) -> int:
    return max(1, nbytes // (math.prod(array.shape[1:]) * int(array.dtype.itemsize)))


def _plain_loop(fn: Callable[[Any], Any], x: Array, out: Array, adapter: Adapter) -> None:
    # A larger chunk than gapless's own is slower on the CPU, and would flatter it.
    xp, step, n = adapter.xp, _rows(x, usual_chunk(x.nbytes)), len(x)
    for start in range(0, n, step):
        first, last = start - _HALO, min(start + step, n) + _HALO
        inside = first >= 0 and last <= n
        chunk = x[first:last] if inside else x.take(range(first, last), axis=0, mode="clip")
        part = out[start : start + step]
        with adapter.scope():
            if xp.__name__ == "torch":
                xp.from_numpy(part).copy_(fn(xp.from_numpy(chunk).cuda()))
            elif xp.__name__ == "cupy":
                fn(xp.asarray(chunk)).get(out=part)
            else:
                part[...] = fn(chunk)


def _timed(name: str, work: Callable[[Array, Array], None], x: Array, out: Array) -> float:
    # Neither side should pay for compiling kernels, or for the first touch of `out`.
    head = slice(_rows(x, 8 * _CHUNK) if x.nbytes > GIB else 8)
    work(x[head], out[head])
    spoil(out)
    start = time.perf_counter()
    work(x, out)
    seconds = time.perf_counter() - start
    say(f"{name:<12}{seconds:8.3f} s {x.nbytes / seconds / 1e9:7.2f} GB/s")
    return seconds
