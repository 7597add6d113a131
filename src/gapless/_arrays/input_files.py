"""Whether a result's path would replace a file that the call reads."""

import itertools
import os
from collections.abc import Sequence
from pathlib import Path

from gapless._arrays.operands import Operand
from gapless._formats.format import FileFormat
from gapless._formats.held import HeldFile, Inode
from gapless._formats.locations import inode

Input = Operand | HeldFile


def is_replaced(given: Input, kind: FileFormat, named: bool) -> bool:
    """`kind` writes the result. With `named`, it leaves the other arrays in its file alone."""
    # guard: file-behind-a-wrapper-is-refused-as-out
    behind = given.sources() if isinstance(given, Operand) else ()
    # Once for all: a series may have thousands of files, and so may what is behind a wrapper.
    replaced = set(map(inode, kind.replaced(kind.target))) - {None}
    return any(_replaces(kind, named, one, replaced) for one in itertools.chain([given], behind))


def read_among(places: Sequence[Path], sources: Sequence[Operand]) -> list[Path]:
    """Return those files or folders that are read, or lie in a folder that is."""
    real = {Path(os.path.realpath(path)) for one in sources if places for path in one.files}
    around = real.union(*(path.parents for path in real))
    return [place for place in places if place in around or not real.isdisjoint(place.parents)]


def _replaces(kind: FileFormat, named: bool, source: Input, replaced: set[Inode]) -> bool:
    if not _touches(kind, source, replaced):
        return False
    # guard: another-dataset-of-inputs-file-is-allowed
    return not (named and _spares(kind, source))


def _spares(kind: FileFormat, source: Input) -> bool:
    if isinstance(source, HeldFile):
        return not source.may_read(kind.target.name)
    return all(kind.spares(kind.target, holder) for holder in {r.holder for r in source.regions})


def _touches(kind: FileFormat, source: Input, replaced: set[Inode]) -> bool:
    place, paths = kind.place(), source.files
    # guard: files-are-compared-by-inode
    if replaced & {source.file, *map(inode, paths)}:
        return True
    real = [Path(os.path.realpath(path)) for path in paths]
    return any(place in path.parents or path in place.parents for path in real)
