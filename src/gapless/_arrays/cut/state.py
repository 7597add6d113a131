"""How much of what a call's `fn` reaches the check of the cut keeps a copy of."""

from collections.abc import Container
from typing import Any

import numpy as np

from gapless._arrays.call import ChunkedCall
from gapless._frameworks import tensors
from gapless._frameworks.state import Snapshot
from gapless._frameworks.survey import MOST_BYTES

_SHARES = 16  # of `memory`, for one copy of the state. A look holds two, and compares them.
_LOOKS = 8  # in a run, each of which copies the state


def state_of(call: ChunkedCall, *others: Any, theirs: Container[str] = ()) -> Snapshot:
    """Return that of `fn` and the `others`. A flat field or a filter bank may be large."""
    room, most = (call.settings.memory or 0) // _SHARES, MOST_BYTES
    # Beside a GPU, to copy more on the host would take longer than the run.
    # guard: large-constants-leave-fn-checked
    if call.link.device.kind != "cuda":
        most = max(most, min(room, call.bytes_in(range(call.plan.count)) // _LOOKS))
    return Snapshot(
        *call.reach(), *others, most_bytes=most, muted=True, theirs=theirs, room=room,
        fixed=fixed_in(call),
    )  # fmt: skip


def fixed_in(call: ChunkedCall) -> list[Any]:
    """Return the inputs that are plain memory, which no callback may change during the call."""
    arrays = [] if call.overwritten else [operand.array for operand in call.inputs]
    return [array for array in arrays if isinstance(array, np.ndarray) or tensors.is_tensor(array)]
