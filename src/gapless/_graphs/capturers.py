"""Capturing a CUDA graph, as CuPy and PyTorch each do it."""

import abc
import contextlib
import functools
import sys
import threading
import warnings
from collections.abc import Callable
from typing import Any

from gapless._frameworks.adapter import Adapter

Replay = Callable[[], object]


class _Streams(threading.local):
    """The frameworks keep memory for each stream that they have seen, so the same ones serve."""

    def __init__(self) -> None:
        self.beside: dict[tuple[Any, int, int], Any] = {}


_streams = _Streams()


class Capturer(abc.ABC):
    """Its graphs share one private pool, so they must be replayed one after the other."""

    _ARRAY: str

    def __init__(self, adapter: Adapter, ordinal: int) -> None:
        self._xp: Any = adapter.xp
        self.array_type: Any = getattr(self._xp, self._ARRAY)
        self._ordinal = ordinal
        self._kept: list[Any] = []  # what the graphs' kernels point into
        key = (self._xp, ordinal, adapter.stream()[0])
        if key not in _streams.beside:
            _streams.beside[key] = self._new_stream()
        self._stream = _streams.beside[key]

    @abc.abstractmethod
    def _new_stream(self) -> Any: ...

    @abc.abstractmethod
    def on_stream(self) -> contextlib.AbstractContextManager[Any]:
        """Make the capturer's own stream current."""

    @abc.abstractmethod
    def capture(self, work: Callable[[], Any]) -> tuple[Replay, Any]:
        """Call `work`, whose kernels do not run. Return what launches them, and its result.

        The capturer's stream must be current. A replay goes to the stream that is current then.
        """

    def modes(self) -> object:
        """Return the settings of this thread on which the choice of kernels depends."""
        return None

    def save_draws(self) -> Callable[[], object]:
        """Return what sets the card's random numbers back to where they are now."""
        return lambda: None


class CupyCapturer(Capturer):
    _ARRAY = "ndarray"

    def _new_stream(self) -> Any:
        return self._xp.cuda.Stream(non_blocking=True)

    def on_stream(self) -> contextlib.AbstractContextManager[Any]:
        scope: contextlib.AbstractContextManager[Any] = self._stream
        return scope

    @functools.cached_property
    def _pool(self) -> Any:
        return self._xp.cuda.MemoryPool()

    def capture(self, work: Callable[[], Any]) -> tuple[Replay, Any]:
        cupy, stream = self._xp, self._stream
        # Memory that `work` frees must not serve anything else while the graph writes to it.
        # guard: cupy-records-in-private-pool
        with cupy.cuda.using_allocator(self._pool.malloc):
            # Like the thread-local mode this binds no other thread, and it lets the pool grow.
            stream.begin_capture(cupy.cuda.runtime.streamCaptureModeRelaxed)
            result, graph = _ended(work, stream.end_capture)
        # The cache drops its oldest plans, and with them their tables on the card.
        self._kept += [node.plan for _, node in cupy.fft.config.get_plan_cache()]
        return graph.launch, result


class TorchCapturer(Capturer):
    _ARRAY = "Tensor"

    def _new_stream(self) -> Any:
        # PyTorch deals its streams round, and programs seldom take any of this priority.
        return self._xp.cuda.Stream(self._ordinal, priority=-1)

    def on_stream(self) -> contextlib.AbstractContextManager[Any]:
        scope: contextlib.AbstractContextManager[Any] = self._xp.cuda.stream(self._stream)
        return scope

    @functools.cached_property
    def _pool(self) -> Any:
        # The pools of dropped graphs are not reused, and cannot be freed during a capture.
        self._xp.cuda.empty_cache()
        return self._xp.cuda.graph_pool_handle()

    def capture(self, work: Callable[[], Any]) -> tuple[Replay, Any]:
        torch = self._xp
        caching = torch.is_autocast_cache_enabled()
        try:
            # A cached cast of a weight is freed when autocast ends, and the graph would read on.
            torch.set_autocast_cache_enabled(False)
            graph = self._begin(self._pool)
            return graph.replay, _ended(work, functools.partial(self._end, graph))[0]
        finally:
            torch.set_autocast_cache_enabled(caching)

    def _begin(self, pool: Any) -> Any:
        graph = self._xp.cuda.CUDAGraph()
        self._kept.append(graph)  # a pool that has lost its last graph takes no other
        # This makes tensors for the generator, which later captures in any mode write to.
        with self._xp.inference_mode(False):
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
        return graph

    def _end(self, graph: Any) -> None:
        with warnings.catch_warnings(action="ignore"):  # of an empty graph, which does no harm
            try:
                graph.capture_end()
            except Exception:
                self._recover(graph)
                raise

    def _recover(self, graph: Any) -> None:
        """Do what PyTorch leaves undone after a spoilt capture, so that the program can go on."""
        _spoilt.append(graph)
        with contextlib.suppress(RuntimeError):  # newer versions have done it
            self._xp._C._cuda_endAllocateToPool(self._ordinal, self._pool)
            self._xp._C._cuda_releasePool(self._ordinal, self._pool)
        # Until a capture has ended well, the generator refuses to draw outside of one.
        self._begin(None).capture_end()

    def modes(self) -> object:
        torch = self._xp
        casts = torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda")
        return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), casts, _hooks()

    def save_draws(self) -> Callable[[], object]:
        cuda = self._xp.cuda
        return functools.partial(
            cuda.set_rng_state, cuda.get_rng_state(self._ordinal), self._ordinal
        )


# PyTorch's allocator of pinned memory goes on pointing at a graph whose capture was spoilt.
_spoilt: list[Any] = []

CAPTURERS: dict[str, type[Capturer]] = {"CupyAdapter": CupyCapturer, "TorchAdapter": TorchCapturer}
"""By the name of the adapter's class, which cannot be imported without its framework."""


def _hooks() -> object:
    """Return the handles of those that PyTorch calls for every module."""
    module = sys.modules.get("torch.nn.modules.module")
    return module and (*module._global_forward_pre_hooks, *module._global_forward_hooks)


def _ended(work: Callable[[], Any], end: Callable[[], Any]) -> tuple[Any, Any]:
    """Do both, whatever happens. What `work` raises says more than the failure that follows it."""
    try:
        result = work()
    except BaseException:
        with contextlib.suppress(Exception):
            # guard: failed-capture-is-ended
            end()
        raise
    return result, end()
