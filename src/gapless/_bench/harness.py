"""What every case uses: timing, checking, and stating a figure beside its target."""

import contextlib
import importlib
import statistics
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

import numpy as np

from gapless._core.dtypes import Array
from gapless._core.errors import Error
from gapless._core.extras import installed
from gapless._core.sizes import MIB
from gapless._devices import machine
from gapless._devices.device import Device

T = TypeVar("T")

_STEP = 16 * MIB  # elements that one thread fills at a time
_BLOCK = MIB // 2  # elements compared at a time, so that the expected ones stay in the cache
_QUICK = 1024  # how many times smaller a quick run's data is


class Skipped(Exception):
    """Raised by a case that cannot run here. The message says what it lacks."""


class WrongResult(Error):
    """A case's result differs from its reference."""


@dataclass(frozen=True)
class Figure:
    """Repeated measurements of one quantity."""

    samples: Sequence[float]
    unit: str

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    @property
    def spread(self) -> float:
        """The range of the samples over their median; with many, that of the middle half."""
        low, high = np.percentile(self.samples, (25, 75) if len(self.samples) > 20 else (0, 100))
        return float(high - low) / self.median if self.median else 0.0

    def percentile(self, percent: float) -> float:
        return float(np.percentile(self.samples, percent))

    def rate(self, nbytes: int) -> "Figure":
        """Turn seconds into GB/s."""
        return self.per_second(nbytes / 1e9, "GB/s")

    def per_second(self, count: float, unit: str = "/s") -> "Figure":
        return Figure([count / seconds for seconds in self.samples], unit)

    def per(self, count: int) -> "Figure":
        """Turn the time of `count` things into that of one."""
        return Figure([total / count for total in self.samples], self.unit)

    def to(self, unit: str) -> "Figure":
        """Turn seconds into "ms" or "µs"."""
        return Figure([seconds * {"ms": 1e3, "µs": 1e6}[unit] for seconds in self.samples], unit)


@dataclass(frozen=True)
class Measure:
    """A number derived from a row's figure, most often a ratio, and the bound it should keep."""

    name: str
    value: float
    at_least: float | None = None
    at_most: float | None = None

    @property
    def met(self) -> bool | None:
        if self.at_least is not None:
            return self.value >= self.at_least
        return None if self.at_most is None else self.value <= self.at_most


@dataclass(frozen=True)
class Row:
    name: str
    figure: Figure | None
    measures: Sequence[Measure] = ()


@dataclass
class Bench:
    """One run of the benchmarks."""

    device: Device
    data: Path | None = None
    quick: bool = False
    """Small sizes, to check that the cases work. The figures then mean nothing."""
    repeats: int = 5
    rows: list[Row] = field(default_factory=list)
    _shared: dict[str, Any] = field(default_factory=dict)

    def report(self, name: str, figure: Figure | None, *measures: Measure) -> None:
        self.rows.append(Row(name, figure, measures))

    def size(self, full: int) -> int:
        """Return a size or a count, cut down in a quick run."""
        return max(1, full // _QUICK) if self.quick else full

    def shared(self, name: str, make: Callable[[], T]) -> T:
        """Return what `make` gives, made once for all cases."""
        if name not in self._shared:
            self._shared[name] = make()
        made: T = self._shared[name]
        return made

    def time(
        self,
        work: Callable[[], T],
        check: Callable[[T], bool] | None = None,
        *,
        prepare: Callable[[], object] | None = None,
        warm_up: bool = True,
    ) -> Figure:
        """Time `work`, in seconds. `prepare` and `check` run around each call, untimed."""
        samples = []
        for _ in range(self.repeats + warm_up):
            if prepare is not None:
                prepare()
            start = time.perf_counter()
            result = work()
            samples.append(time.perf_counter() - start)
            if check is not None:
                self.verify(check(result))
            del result
        return Figure(samples[warm_up:], "s")

    def in_turns(
        self,
        ways: Sequence[Callable[[], T]],
        check: Callable[[T], bool],
        *,
        prepare: Callable[[], object] | None = None,
        times: int = 1,
    ) -> list[Figure]:
        """Time several ways, each `times` as often as usual, forwards and backwards in turn.

        A shared host changes speed from second to second, by more than many a difference.
        """
        once = replace(self, repeats=1)
        samples: list[list[float]] = [[] for _ in ways]
        for turn in range(times * self.repeats + 1):
            for way, taken in list(zip(ways, samples, strict=True))[:: (-1) ** turn]:
                taken += once.time(way, check, prepare=prepare, warm_up=False).samples
        return [Figure(taken[1:], "s") for taken in samples]

    def verify(self, right: object) -> None:
        if not right:
            raise WrongResult("the result differs from its reference")

    def framework(self, module: str) -> ModuleType:
        """Import a GPU framework, or skip the case."""
        if self.device.kind == "cuda":  # pragma: needs a GPU
            return self.package(module)
        raise Skipped("needs a GPU")

    def package(self, module: str) -> ModuleType:
        if not installed(module):
            raise Skipped(f"needs {module}")
        return importlib.import_module(module)

    def file(self, name: str) -> Path:
        if self.data is None or not (self.data / name).exists():
            raise Skipped(f"needs {name} in --data")
        return self.data / name


def in_parts(length: int, work: Callable[[slice], T], step: int = _STEP) -> list[T]:
    """Run `work` over slices of a range on all cores. NumPy lets go of the GIL."""
    with ThreadPoolExecutor(machine.cores()) as pool:
        return list(pool.map(work, (slice(at, at + step) for at in range(0, length, step))))


@contextlib.contextmanager
def repeating(step: Callable[[], object]) -> Iterator[None]:
    """Call `step` over and over on another thread, while the block runs."""
    stop = threading.Event()

    def repeat() -> None:
        while not stop.is_set():
            step()

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(repeat)
        try:
            yield
        finally:
            stop.set()
        running.result()


def randomize(array: Array) -> Array:
    """Fill a contiguous float32 array with numbers from 0 to 1."""
    flat = array.reshape(-1)
    in_parts(
        flat.size,
        lambda part: np.random.default_rng([0, part.start]).random(dtype="f4", out=flat[part]),
    )
    return array


def spoil(array: Array) -> None:
    """Overwrite a result, so that a part which the next call misses cannot pass for right."""
    flat = array.reshape(-1)
    in_parts(flat.size, lambda part: flat[part].fill(-1))


def is_double(y: Array, x: Array) -> bool:
    """Tell whether every element of `y` is twice that of `x`. Both are contiguous."""

    def right(share: slice) -> bool:
        given, made = x.reshape(-1)[share], y.reshape(-1)[share]
        expected, same = np.empty(_BLOCK, x.dtype), np.empty(_BLOCK, bool)
        for at in range(0, len(given), _BLOCK):
            count = min(_BLOCK, len(given) - at)
            np.multiply(given[at : at + count], 2, out=expected[:count])
            if not np.equal(made[at : at + count], expected[:count], out=same[:count]).all():
                return False
        return True

    # One share for each thread: a task for each block would keep them queueing for the GIL.
    step = max(_BLOCK, -(-x.size // machine.cores()))
    return y.shape == x.shape and all(in_parts(x.size, right, step))
