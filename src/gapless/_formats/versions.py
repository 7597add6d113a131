"""Telling whether a file or folder still holds what it held, without reading it."""

import os
from collections.abc import Hashable
from pathlib import Path
from stat import S_ISDIR

VERSION_HEADERS = ("ETag", "Content-MD5", "Digest", "Last-Modified")
"""Those by which a web server tells one version of a file from another."""

_FILES_A_THREAD = 64


def version(file: Path | int) -> Hashable:
    """Return a value that changes when a path or descriptor is written, replaced or removed."""
    try:
        status = os.stat(file)
        if S_ISDIR(status.st_mode):
            return _of_folder(str(file))
    except (FileNotFoundError, NotADirectoryError):
        return None
    return _of(status)


def _of(status: os.stat_result) -> Hashable:
    # Not ctime, which chmod and a new hard link change too.
    return status.st_ino, status.st_size, status.st_mtime_ns


def _of_folder(folder: str) -> Hashable:
    """Sum the versions of the chunks' files, on all cores. A store may have millions."""
    from gapless._codecs import threads  # slow to import
    from gapless._devices import choice, machine
    from gapless._native.codecs import Census

    census, cpu = Census(os.fsencode(folder)), choice.choose("cpu")
    while census.pending:
        threads.run(census.level, cpu, min(machine.cores(), census.pending // _FILES_A_THREAD))
    if census.error:
        raise OSError(census.error, os.strerror(census.error), folder)
    return census.sum
