"""A client for the command line: of a scheduler that is there, or of this host's own cards."""

import contextlib
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from gapless._core.extras import require
from gapless._devices.choice import choose
from gapless._devices.gpu import Gpu

_LOOPBACK = "127.0.0.1"
_CONNECTING = 10  # seconds


def library() -> Any:
    return require("distributed", "dask", "A cluster")


def connect(address: str) -> Any:
    distributed = library()
    try:
        return distributed.Client(address, timeout=_CONNECTING, set_as_default=False)
    except (OSError, ValueError) as error:
        raise ValueError(
            f"No Dask scheduler answers at {address!r} ({error}). "
            "Pass the address that it printed as it started, such as tcp://head:8786."
        ) from None


def card_environments(kind: str, ordinals: Sequence[int] | None) -> list[dict[str, str]]:
    """Return, for each card, what makes a new process use it. None stands for all of them."""
    device = choose(kind)
    assert isinstance(device, Gpu)
    present = range(device.driver.count())
    chosen = present if ordinals is None else ordinals
    if not set(chosen) <= set(present) or len(set(chosen)) < len(chosen):
        raise ValueError(
            f"The GPUs {list(chosen)} are not different ones of this host's, {list(present)}. "
            "Name each once, or pass all."
        )
    if kind != "cuda":
        return [{"GAPLESS_DEVICE": f"{kind}:{number}"} for number in chosen]
    # Each sees its card alone, so that whatever `fn` makes without naming a device lands there.
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = visible.split(",") if visible else list(map(str, present))
    return [{"GAPLESS_DEVICE": kind, "CUDA_VISIBLE_DEVICES": names[n].strip()} for n in chosen]


@contextlib.contextmanager
def start(environments: Sequence[Mapping[str, str]]) -> Iterator[Any]:
    """Run a cluster on loopback, with one worker process for each environment."""
    distributed = library()
    quiet = logging.CRITICAL
    listening = {"host": _LOOPBACK, "dashboard": False, "dashboard_address": f"{_LOOPBACK}:0"}
    # Dask's limit would count pinned buffers as leaked, and restart a worker that is doing well.
    each = {**listening, "nthreads": 1, "memory_limit": 0, "silence_logs": quiet}
    workers = {
        number: {"cls": distributed.Nanny, "options": {**each, "env": dict(environment)}}
        for number, environment in enumerate(environments)
    }
    scheduler = {"cls": distributed.Scheduler, "options": {**listening, "port": 0}}
    with (
        distributed.SpecCluster(workers, scheduler, silence_logs=quiet) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        client.wait_for_workers(len(workers))
        yield client
