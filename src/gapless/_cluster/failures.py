"""An exception's way from a worker to the caller.

Left to itself, Dask replaces one whose message is long, and lets `SystemExit` end the worker.
"""

import contextlib
import pickle
import traceback
from collections.abc import Callable
from typing import Any

import cloudpickle  # type: ignore[import-untyped]
from tblib import pickling_support  # type: ignore[import-untyped]

from gapless._core.errors import Error, annotate


class Failure(Exception):
    pickled: bytes | None = None
    text = ""

    def original(self) -> BaseException:
        # Its class may hold what cannot be pickled, or be of a package that only workers have.
        with contextlib.suppress(Exception):
            error: BaseException = pickle.loads(self.pickled or b"")
            return error
        return Error(f"A worker raised an exception that cannot be sent as it is:\n{self.text}")


def attempt(work: Callable[[], Any], worker: str) -> Any:
    try:
        return work()
    except BaseException as error:
        annotate(error, f"gapless: on the worker {worker}")
        failure = Failure(f"{type(error).__name__}, which is sent to the client")
        failure.text = "".join(traceback.format_exception(error))
        with contextlib.suppress(Exception):
            pickling_support.install(error)
            failure.pickled = cloudpickle.dumps(error)
    # Outside the handler, so that Dask does not try to send the error as this one's context.
    raise failure
