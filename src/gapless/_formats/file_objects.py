"""Python's file objects, and the files on a disk from which they read."""

import contextlib
import functools
import gc
import io
import itertools
import os
from collections.abc import Iterator
from typing import Any


class FileObjects:
    """Those that this process has when it is first asked."""

    def shown_in(self, text: str) -> list[Any]:
        """Return those whose `repr` is in a text, with "?" for all but ASCII. Two may be alike."""
        return [file for shown, file in self._all if shown and shown in text]

    @functools.cached_property
    def _all(self) -> list[tuple[str, Any]]:
        # No Python code may run meanwhile: a thread could not finish a tuple that the list holds.
        objects, again = itertools.tee(itertools.chain.from_iterable(map(gc.get_objects, [None])))
        is_file = map(io.IOBase.__mro__[1].__subclasscheck__, map(type, again))
        files = list(itertools.compress(objects, is_file))
        del objects, again
        found = []
        for file in files:
            with contextlib.suppress(Exception):  # it is half made
                found.append((repr(file).encode("ascii", "replace").decode(), file))
        return found


def paths_under(file: Any) -> Iterator[str]:
    """Follow the file objects that it wraps. Its own `fileno` could move it out of memory."""
    waiting, seen = [file], set()
    while waiting:
        if id(one := waiting.pop()) in seen:
            continue
        seen.add(id(one))
        if not isinstance(one, io.FileIO):
            waiting += [part for part in parts_of(one) if hasattr(type(part), "read")]
        elif not one.closed:
            yield os.readlink(f"/proc/self/fd/{one.fileno()}")


def parts_of(value: Any) -> list[Any]:
    """Return the values of its attributes, whether or not they are kept in a dict."""
    own = getattr(value, "__dict__", {})
    return [*own.values(), *(one for one in gc.get_referents(value) if one is not own)]
