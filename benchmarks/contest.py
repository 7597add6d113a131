"""Tune each peer, then time them all in turns, checking every result."""

import contextlib
import importlib
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from benchmarks.peers import Work
from gapless._bench.harness import Figure, Skipped, WrongResult, is_double, spoil
from gapless._core.dtypes import Array
from gapless._core.extras import installed

SLOW = 5.0  # GB/s; a peer below it runs on a quarter of the data


@dataclass(frozen=True)
class Peer:
    name: str
    module: str
    needs: tuple[str, ...] = ()
    pinned: bool = False


@dataclass
class Entry:
    """A peer in this run, and what is known of it so far."""

    peer: Peer
    status: str = "ok"
    reason: str | None = None
    versions: dict[str, str] = field(default_factory=dict)
    trials: list[tuple[dict[str, int], float]] = field(default_factory=list)
    setting: dict[str, int] = field(default_factory=dict)
    nbytes: int = 0
    rates: list[float] = field(default_factory=list)
    _ready: tuple[Work, Array, Array] | None = None

    @property
    def figure(self) -> Figure | None:
        return Figure(self.rates, "GB/s") if self.status == "ok" and self.rates else None

    def tune(self, x: Array, y: Array, without: Collection[str] = ()) -> None:
        """Try each setting on an eighth of the data, and get ready to run the fastest."""
        with self._outcome():
            if set(without) & set(self.peer.needs):
                raise Skipped("left out by --without")
            if missing := [package for package in self.peer.needs if not installed(package)]:
                raise Skipped(f"needs {' and '.join(missing)}")
            module = importlib.import_module(self.peer.module)
            self.versions = {package: _version(package) for package in self.peer.needs}
            head = x[: len(x) // 8], y[: len(x) // 8]
            for setting in module.SETTINGS:
                work = module.prepare(*head, **setting)
                # The first call also compiles kernels and fills pools.
                self.trials.append((setting, max(_rate(work, *head) for _ in range(2))))
            self.setting, best = max(self.trials, key=lambda trial: trial[1])
            share = slice(len(x) // 4 if best < SLOW else len(x))
            x, y = x[share], y[share]
            self._ready, self.nbytes = (module.prepare(x, y, **self.setting), x, y), x.nbytes

    def take_turn(self) -> None:
        if self.status == "ok" and self._ready is not None:
            with self._outcome():
                self.rates.append(_rate(*self._ready))

    @contextlib.contextmanager
    def _outcome(self) -> Iterator[None]:
        try:
            yield
        except Skipped as skipped:
            self.status, self.reason = "skipped", str(skipped)
        except Exception as error:
            # The other peers still count, and the exit status tells of this one.
            self.status, self.reason = "failed", f"{type(error).__name__}: {error}"


def _rate(work: Work, x: Array, y: Array) -> float:
    spoil(y)
    start = time.perf_counter()
    work()
    seconds = time.perf_counter() - start
    if not is_double(y, x):
        raise WrongResult("the result is not 2x")
    return x.nbytes / seconds / 1e9


def _version(package: str) -> str:
    return str(getattr(importlib.import_module(package), "__version__", "unknown"))
