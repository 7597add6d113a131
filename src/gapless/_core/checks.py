"""Checks of single arguments. Each error names the argument, its value and the fix."""

import functools
import inspect
import operator
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from gapless._core.dtypes import DType
from gapless._core.spelling import option
from gapless._core.spelling import show as show

IS_ASYNC = (
    "is async, and nothing would await it. Pass a plain function, which can hand its work to "
    "your loop with asyncio.run_coroutine_threadsafe(...).result()."
)


def integer(name: str, value: Any, least: int | None = None, fix: str = "") -> int:
    fix = fix or ("an integer" if least is None else f"an integer of {least} or more")
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None:
        raise TypeError(f"{option(name, value)} is not an integer. Pass {fix}.")
    if least is not None and number < least:
        raise ValueError(f"{option(name, number)} is too small. Pass {fix}.")
    return number


def choice(name: str, value: Any, choices: Collection[Any]) -> None:
    value = value.item() if isinstance(value, np.bool_) else value
    if not any(isinstance(value, type(known)) and value == known for known in choices):
        listed = ", ".join(repr(known) for known in choices)
        raise ValueError(f"{option(name, value)} is not known. Pass one of {listed}.")


def dtype(name: str, value: Any, suits: Callable[[DType], bool], fault: str) -> DType:
    """Read a dtype. None, which NumPy takes for float64, is none."""
    try:
        found: DType | None = None if value is None else np.dtype(value)
    except (TypeError, ValueError, SyntaxError):
        found = None
    if found is None or not suits(found):
        raise TypeError(f"{option(name, value)} {fault}")
    return found


def function(name: str, value: Any) -> None:
    if not callable(value):
        raise TypeError(f"{option(name, value)} cannot be called. Pass a function.")
    if _is_async(value):
        raise TypeError(f"{option(name, value)} {IS_ASYNC}")


def _is_async(callback: Any) -> bool:
    while isinstance(callback, functools.partial):
        callback = callback.func
    body = callback if inspect.isroutine(callback) else type(callback).__call__
    return inspect.iscoroutinefunction(body) or inspect.isasyncgenfunction(body)
