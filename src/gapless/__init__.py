"""Keep the CPU, the PCIe link and the GPU busy at the same time."""

import importlib as _importlib
import os as _os
import typing as _typing

from gapless import _native  # noqa: F401  (a broken build should fail here)
from gapless._api.map import map
from gapless._core.current import current, empty, empty_like
from gapless._core.errors import CutError, DeviceError, Error, FrameError, OutOfMemory, Timeout
from gapless._core.markers import SKIP

if _typing.TYPE_CHECKING:
    from gapless._api.chunked import whole
    from gapless._api.memory import pinned_empty, release
    from gapless._api.output import output
    from gapless._api.reduce import reduce
    from gapless._api.results import Stream
    from gapless._api.stream import prefetch, stream
    from gapless._core.spec import Spec
    from gapless._diagnosis.trace import trace
    from gapless._formats.files import open
    from gapless._frames.feed import Feed
    from gapless._frames.frames import frames
    from gapless._persistent.kernel import Persistent
    from gapless._persistent.steps import Cuda, barrier, spread
else:
    # Imported on first use, which keeps `import gapless` quick.
    _LATE = {
        "Cuda": "_persistent.steps",
        "Feed": "_frames.feed",
        "Persistent": "_persistent.kernel",
        "Spec": "_core.spec",
        "Stream": "_api.results",
        "barrier": "_persistent.steps",
        "frames": "_frames.frames",
        "open": "_formats.files",
        "output": "_api.output",
        "pinned_empty": "_api.memory",
        "prefetch": "_api.stream",
        "reduce": "_api.reduce",
        "release": "_api.memory",
        "spread": "_persistent.steps",
        "stream": "_api.stream",
        "trace": "_diagnosis.trace",
        "whole": "_api.chunked",
    }

    def __getattr__(name):
        if name not in _LATE:
            raise AttributeError(f"module 'gapless' has no attribute {name!r}")
        globals()[name] = getattr(_importlib.import_module(f"gapless.{_LATE[name]}"), name)
        return globals()[name]

    def __dir__():
        return sorted({*globals(), *_LATE})


if _os.environ.get("GAPLESS_TRACE"):
    _importlib.import_module("gapless._diagnosis.trace").trace_program()

__version__ = "0.2.0"

__all__ = [
    "SKIP",
    "Cuda",
    "CutError",
    "DeviceError",
    "Error",
    "Feed",
    "FrameError",
    "OutOfMemory",
    "Persistent",
    "Spec",
    "Stream",
    "Timeout",
    "barrier",
    "current",
    "empty",
    "empty_like",
    "frames",
    "map",
    "open",
    "output",
    "pinned_empty",
    "prefetch",
    "reduce",
    "release",
    "spread",
    "stream",
    "trace",
    "whole",
]
