"""An exception's way from a worker to the caller.

Left to itself, Dask replaces one whose message is long, and lets `SystemExit` end the worker.
"""

import contextlib
import io
import pickle
import traceback
from collections.abc import Callable
from typing import Any

import cloudpickle  # type: ignore[import-untyped]
from tblib import pickling_support  # type: ignore[import-untyped]

from gapless._core.errors import Error, annotate

# Setting a cause suppresses the context, so that flag comes after it.
_HISTORY = ("__traceback__", "__cause__", "__context__", "__suppress_context__")


class Failure(Exception):
    pickled: bytes | None = None
    text = ""

    def original(self) -> BaseException:
        # Its class may hold what cannot be pickled, or be of a package that only workers have.
        with contextlib.suppress(Exception):
            error: BaseException = pickle.loads(self.pickled or b"")
            str(error)  # fails if it was rebuilt without what its message is made of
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
            _Pickler(file := io.BytesIO()).dump(error)
            failure.pickled = file.getvalue()
    # Outside the handler, so that Dask does not try to send the error as this one's context.
    raise failure


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """tblib skips an exception's `__init__`, which loses slots and the fields of built-in types.

    So it gets only the exceptions that their own `__reduce__` does not bring back.
    """

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, BaseException):
            with contextlib.suppress(Exception):
                recipe = value.__reduce__()
                if str(_rebuilt(recipe, {})) == str(value):
                    return _rebuilt, (recipe, {name: getattr(value, name) for name in _HISTORY})
        return super().reducer_override(value)


def _rebuilt(recipe: Any, history: dict[str, Any]) -> Any:
    make, arguments, *state = recipe
    error = make(*arguments)
    if state:
        error.__setstate__(state[0])
    for name, value in history.items():
        setattr(error, name, value)
    return error
