"""Why a mailbox turns a call away. The native code asks here for the exception."""

from gapless._core.errors import DeviceError, Timeout

_REFUSALS: dict[str, tuple[type[Exception], str]] = {
    "closed": (ValueError, "This Persistent is closed. Make a new one."),
    "forked": (
        DeviceError,
        "This Persistent belongs to the process that this one was forked from. "
        "Make a new one in this process.",
    ),
    "late": (
        Timeout,
        "The answer has not come within the timeout given to result(). The request is still "
        "open: call result() again.",
    ),
    "threadless": (
        DeviceError,
        "The system could not start a thread to run the step, so this Persistent is spoiled. "
        "End some threads or raise the limit on them (ulimit -u), and make a new one.",
    ),
    "stuck": (
        Timeout,
        "The step has not returned within `timeout`, so this Persistent is spoiled and its memory "
        "is leaked. If the step never returns, only ending the process clears the GPU. Look for "
        "an endless loop, or a gl.barrier() that some threads miss; if the step is merely slow, "
        "pass a larger timeout.",
    ),
}


def refusal(reason: str) -> Exception:
    kind, message = _REFUSALS[reason]
    return kind(message)
