"""The one way to the terminal. A name from a file stays text, and cannot steer it."""

import contextlib
import re
from collections.abc import Iterator
from typing import TextIO

# Control characters, the marks that reorder or break a line, and bytes that were not UTF-8.
_ACTIVE = re.compile(
    r"[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
)


def printable(name: object, most: int = 300) -> str:
    """Return a name as one short line, with nothing in it that a terminal would act on."""
    text = str(name)
    return _ACTIVE.sub("?", text if len(text) <= most else text[: most - 1] + "…")


def printable_lines(message: object) -> str:
    """Return a whole message likewise, but with its length, its lines and its tabs."""
    # guard: names-cannot-steer-terminal
    return _ACTIVE.sub(lambda found: found[0] if found[0] in "\n\t" else "?", str(message))


@contextlib.contextmanager
def printable_errors() -> Iterator[None]:
    """For code whose errors quote names from a file, since Python prints them as they are."""
    try:
        yield
    except ValueError as error:
        # guard: errors-cannot-steer-terminal
        error.args = tuple(printable_lines(x) if type(x) is str else x for x in error.args)
        raise


def say(message: object, file: TextIO | None = None) -> None:
    print(printable_lines(message), file=file)
