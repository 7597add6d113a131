"""Drops what one thread prints, logs and warns of, so that an extra call of `fn` is silent."""

import collections
import contextlib
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

# Python 3.11's `print` borrows `sys.stdout`, so another thread may still be using a retired one.
_retired: collections.deque[Any] = collections.deque(maxlen=512)


class _Output:
    """Stands in for `sys.stdout` or `sys.stderr`, and passes on what the other threads write."""

    def __init__(self, real: Any, muted: set[int]) -> None:
        self._real, self._muted = real, muted

    def write(self, text: str) -> Any:
        dropped = threading.get_ident() in self._muted or self._real is None
        return len(text) if dropped else self._real.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)


@contextlib.contextmanager
def muted() -> Iterator[None]:
    """If a hook is replaced meanwhile, ours stays beneath it, and then passes everything on."""
    import logging  # slow to import

    threads, make = {threading.get_ident()}, logging.getLogRecordFactory()

    def make_record(*arguments: Any, **options: Any) -> logging.LogRecord:
        record = make(*arguments, **options)
        if threading.get_ident() in threads:
            record.levelno = logging.NOTSET - 1  # below the level of every handler
        return record

    outputs = {name: _Output(getattr(sys, name), threads) for name in ("stdout", "stderr")}
    vars(sys).update(outputs)
    logging.setLogRecordFactory(make_record)
    try:
        yield
    finally:
        threads.clear()
        _retired.extend(outputs.values())
        for name, output in outputs.items():
            if getattr(sys, name) is output:
                setattr(sys, name, output._real)
        if logging.getLogRecordFactory() is make_record:
            logging.setLogRecordFactory(make)


class _FromThread(threading.local):
    """Takes the place of a pattern in a filter of warnings. One thread makes it match all."""

    # Python code here would let a thread that walks the filters be overtaken, and skip one.
    match: Callable[[str], object] = ().__contains__
    pattern = "(?!)"  # for code that hands the filters on to other processes


@contextlib.contextmanager
def unwarned() -> Iterator[None]:
    """`catch_warnings` would hide other threads' warnings too, and repeat those already shown."""
    ours = _FromThread()
    ours.match = id
    filters: Any = warnings.filters
    entry = ("ignore", ours, Warning, None, 0)
    try:
        # guard: extra-calls-give-no-warning
        filters.insert(0, entry)
        yield
    finally:
        del ours.match  # a copy of the list may keep it
        with contextlib.suppress(ValueError):
            filters.remove(entry)
