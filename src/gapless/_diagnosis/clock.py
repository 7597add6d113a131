"""Puts a card's events on the host's clock."""

import time

from gapless._native import Context, Event, Stream

# CUDA gives elapsed time as float32 milliseconds, which resolves a microsecond up to about here.
_RENEW = 8.0
_PATIENCE = 300e-6


class DeviceClock:
    """An event on an idle stream happens as it is recorded, so both clocks know its time."""

    def __init__(self, context: Context) -> None:
        self._context, self._stream = context, Stream(context)
        event = context.record(self._stream.handle, True)
        event.synchronize()
        self._anchor = event, time.perf_counter()
        self._due = 0.0

    def at(self, event: Event) -> float:
        """Return the `time.perf_counter` of an event that is done."""
        if time.perf_counter() > self._due:
            self._renew()
        anchor, seconds = self._anchor
        return seconds + event.seconds_since(anchor)

    def _renew(self) -> None:
        before = time.perf_counter()
        event = self._context.record(self._stream.handle, True)
        # The stream may share a hardware queue with a busy one, and tracing must not stall.
        while not (done := event.done()) and time.perf_counter() < before + _PATIENCE:
            pass
        now = time.perf_counter()
        prompt = done and now < before + _PATIENCE
        if prompt:
            self._anchor = event, now
        self._due = now + (_RENEW if prompt else _RENEW / 8)
