"""Networks over the tiles of an image and of a volume, blended, beside the network alone."""

import itertools
import math
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import gapless as gl
from gapless._bench.harness import Bench, Figure, Measure, repeating
from gapless._core.dtypes import Array, Shape
from gapless._core.sizes import MIB
from gapless._devices import machine


def unet(torch: Any, ndim: int, classes: int) -> Any:
    """Return a residual U-Net with 16 to 128 channels, of the shape that is usual in MONAI."""
    nn = torch.nn
    conv, up, norm = (getattr(nn, f"{n}{ndim}d") for n in ("Conv", "ConvTranspose", "BatchNorm"))

    class Beside(nn.Module):  # type: ignore[misc, name-defined]
        def __init__(self, join: Callable[..., Any], *branches: Any) -> None:
            super().__init__()
            self.join, self.branches = join, nn.ModuleList(branches)

        def forward(self, x: Any) -> Any:
            return self.join(*(branch(x) for branch in self.branches))

    def layer(first: Any) -> Any:
        return nn.Sequential(first, norm(first.out_channels), nn.PReLU())

    def down(given: int, made: int, stride: int) -> Any:
        both = nn.Sequential(
            layer(conv(given, made, 3, stride, 1)), layer(conv(made, made, 3, 1, 1))
        )
        return Beside(torch.add, both, conv(given, made, 2 * stride - 1, stride, stride - 1))

    def level(given: int, made: int, width: int) -> Any:
        last = width == 64
        inner = down(width, 2 * width, 1) if last else level(width, width, 2 * width)
        skip = Beside(lambda *both: torch.cat(both, 1), nn.Identity(), inner)
        rise, mix = layer(up((2 + last) * width, made, 3, 2, 1, 1)), conv(made, made, 3, 1, 1)
        residual = Beside(torch.add, mix if width == 16 else layer(mix), nn.Identity())
        return nn.Sequential(down(given, width, 2), skip, rise, residual)

    torch.manual_seed(0)
    return level(1, classes, 16).eval()


@dataclass(frozen=True)
class Workload:
    """A network on the device, and its tiles: a quarter of each overlaps the next."""

    bench: Bench
    torch: Any
    net: Any
    ndim: int
    side: int
    batch: int

    @classmethod
    def of(cls, bench: Bench, ndim: int, classes: int, side: int, batch: int) -> "Workload":
        torch = bench.package("torch")
        layer = getattr(torch.nn, f"Conv{ndim}d")
        net = layer(1, classes, 3, padding=1) if bench.quick else unet(torch, ndim, classes)
        if bench.device.kind == "cuda":  # pragma: needs a GPU
            net = net.to(bench.device.name).half()
        return cls(bench, torch, net, ndim, *((8, 64) if bench.quick else (side, batch)))

    @property
    def step(self) -> int:
        return self.side // 4 * 3

    def noise(self, shape: Shape) -> Array:
        dtype = "f2" if self.bench.device.kind == "cuda" else "f4"
        return np.random.default_rng(0).random((1, *shape), "f4").astype(dtype)

    def blend(self, source: Any, **options: Any) -> Any:
        with self.torch.inference_mode():
            return gl.map(
                self.net, source, axis=tuple(range(-self.ndim, 0)), chunk=self.step,
                halo=self.side // 8, boundary="reflect", batch=self.batch, blend="gaussian",
                progress=False, device=self.bench.device.name, **options,
            )  # fmt: skip

    def alone(self, shape: Shape) -> Figure:
        """Time as many tiles as the shape has, with one batch that stays on the device."""
        tile = self._on_device(self.noise((self.side,) * self.ndim))
        stack = self.torch.stack([tile] * self.batch)
        count = math.prod(-(-length // self.step) for length in shape)

        def run() -> None:
            for done in range(0, count, self.batch):
                result = self.net(stack[: count - done])
            result.flatten()[0].item()

        with self.torch.inference_mode():
            return self.bench.time(run)

    def by_hand(self, x: Any, tile: int) -> tuple[tuple[slice, ...], Array]:
        """Return the index of the core of a tile on the diagonal, and the blend there."""
        step, side, halo = self.step, self.side, self.side // 8
        curve = np.exp(-((np.arange(side) - (side - 1) / 2) ** 2) / (2 * (side / 8) ** 2))
        weight = np.maximum(0.001, math.prod(np.ix_(*[curve] * self.ndim))).astype("f4")
        sums: Any = None
        total = np.zeros((step,) * self.ndim, "f4")
        for shifts in itertools.product((-step, 0, step), repeat=self.ndim):
            firsts = [tile * step + shift - halo for shift in shifts]
            given = self._on_device(x[(slice(None), *(slice(at, at + side) for at in firsts))])
            taken = tuple(slice(max(0, halo - s), min(side, halo - s + step)) for s in shifts)
            with self.torch.inference_mode():
                scores = self.net(given[None])[(0, ..., *taken)].float().cpu().numpy()
            into = tuple(
                slice(t.start + s - halo, t.stop + s - halo)
                for t, s in zip(taken, shifts, strict=True)
            )
            sums = np.zeros((len(scores), *total.shape), "f4") if sums is None else sums
            sums[(..., *into)] += scores * weight[taken]
            total[into] += weight[taken]
        return (slice(tile * step, (tile + 1) * step),) * self.ndim, sums / total

    def _on_device(self, array: Any) -> Any:
        return self.torch.from_numpy(np.array(array)).to(next(self.net.parameters()).device)


def image_case(bench: Bench) -> tuple[Workload, Array]:
    """The U-Net over 12288 x 12288, in 4,096 tiles of 256."""
    work = Workload.of(bench, 2, 2, 256, 64)
    return work, np.tile(work.noise((8 * work.side,) * 2), (1, 1, 1) if bench.quick else (1, 6, 6))


def time_image(bench: Bench, work: Workload, x: Array) -> Figure:
    out = np.zeros((2, *x.shape[1:]), x.dtype)
    core, expected = work.by_hand(x, x.shape[-1] // work.step // 2)

    def is_right(y: Any) -> bool:
        return bool(np.abs(y[(..., *core)] - expected).max() <= 0.01 * np.abs(expected).max())

    return bench.time(lambda: work.blend(x, out=out), is_right, prepare=lambda: out.fill(0))


def _against(ours: Figure, alone: Figure) -> Measure:
    return Measure("times the network alone", ours.median / alone.median, at_most=1.3)


def _image(bench: Bench) -> None:
    work, x = image_case(bench)
    alone, ours = work.alone(x.shape[1:]), time_image(bench, work, x)
    bench.report("the U-Net alone, on 4,096 tiles of 256", alone)
    bench.report("12288 x 12288, blended, from and to ordinary memory", ours, _against(ours, alone))


def _volume(bench: Bench) -> None:
    work = Workload.of(bench, 3, 32, 128, 4)
    x = work.noise((4 * work.side,) * 3)
    core, expected = work.by_hand(x, 2)

    def labels(scores: Any) -> Any:
        return scores.argmax(0).byte()

    def is_right(y: Any) -> bool:
        # Half precision leaves a few scores too close to tell.
        return bool(np.mean(y[core] == expected.argmax(0)) > 0.97)

    with tempfile.TemporaryDirectory(prefix="gapless-bench-") as folder:
        once, tenfold, out = (Path(folder, name) for name in ("1.npy", "10.npy", "labels.npy"))
        np.save(once, x)
        _save_repeated(tenfold, x, 10)
        alone = work.alone(x.shape[1:])
        ours = bench.time(lambda: work.blend(once, finish=labels, out=out), is_right)
        bench.report("a 3-D U-Net with 32 classes alone, on 216 tiles of 128", alone)
        bench.report("512³, blended, argmax, file to file", ours, _against(ours, alone))
        _, *small = _watched(work, lambda: work.blend(once, finish=labels, out=out))
        out.unlink()
        seconds, *large = _watched(work, lambda: work.blend(tenfold, finish=labels, out=out))
        bench.verify(is_right(gl.open(out)))
    layers = [-(-times * x.shape[1] // work.step) for times in (1, 10)]
    scaled = Figure([alone.median * layers[1] / layers[0]], "s")
    bench.report(
        "ten times the volume", Figure([seconds], "s"), _against(Figure([seconds], "s"), scaled)
    )
    for place, before, after in zip(("host", "device"), small, large, strict=True):
        growth = Measure("MiB more than for 512³", (after - before) / MIB, at_most=128)
        bench.report(
            f"its peak of memory on the {place}",
            Figure([after / MIB], "MiB") if after else None,
            growth,
        )


def _save_repeated(path: Path, x: Array, times: int) -> None:
    shape = (1, times * x.shape[1], *x.shape[2:])
    with path.open("wb") as file:
        header = np.lib.format.header_data_from_array_1_0(x) | {"shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        for _ in range(times):
            x.tofile(file)


def _watched(work: Workload, run: Callable[[], Any]) -> tuple[float, int, int]:
    """Return the seconds that it takes, and the peaks of the process's memory and of PyTorch's."""
    cuda, place, resident = work.torch.cuda, work.bench.device.name, [0]
    on_card = work.bench.device.kind == "cuda"

    def look() -> None:
        resident.append(machine.resident())
        time.sleep(0.02)

    if on_card:  # pragma: needs a GPU
        cuda.reset_peak_memory_stats(place)
    with repeating(look):
        start = time.perf_counter()
        run()
        seconds = time.perf_counter() - start
    return seconds, max(resident), cuda.max_memory_allocated(place) if on_card else 0


CASES = {"image": _image, "volume": _volume}
