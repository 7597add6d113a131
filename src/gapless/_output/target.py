"""The path that `out` names: its format, what lies there, and whether that may be replaced."""

import errno
import os
from pathlib import Path

from gapless._formats.format import FileFormat
from gapless._formats.locations import DRAFT_SUFFIX, Location

_LONGEST_STEM = 200  # bytes, of the 255 that a name may have


def check(kind: FileFormat, named: bool) -> bool:
    """Tell whether a result would replace something. Raise if it could not be written."""
    path, name = kind.target
    if not path.parent.is_dir():
        raise ValueError(f"{path} is in no folder that exists. Make {path.parent} first.")
    if path.exists() and not path.is_file() and not (kind.is_folder and path.is_dir()):
        raise ValueError(f"{path} exists and is no regular file. Pass another path as out.")
    for needed in (path.parent, path, *kind.replaced(kind.target)):
        if needed.exists() and not os.access(needed, os.W_OK, effective_ids=True):
            raise PermissionError(errno.EACCES, "out cannot be written", str(needed))
    for file in filter(Path.is_file, containers(kind)) if named else ():
        # guard: unknown-file-is-not-replaced-by-named-array
        if kind.is_folder or (file.stat().st_size and not kind.can_add_to(file)):
            raise ValueError(
                f"{file} exists and is not {kind.noun}, or is damaged, so {name!r} cannot "
                "be added to it, and what it holds would be lost. Move it, or pass another path."
            )
    return kind.check_target()


def containers(kind: FileFormat) -> list[Path]:
    """Return what exists of the file or folder that a result replaces, and the groups above."""
    place, root = kind.place(), kind.target.path
    within = [path for path in (place, *place.parents) if path.is_relative_to(root)]
    return [path for path in within if path.exists()]


def draft_folder(target: Location) -> Path:
    path, name = target
    stem = os.fsencode(path.name)
    if name is not None or len(stem) > _LONGEST_STEM:
        import hashlib  # slow to import, for its OpenSSL

        digest = hashlib.sha256(stem + os.fsencode(f"::{name}")).hexdigest()[:8]
        stem = stem[:_LONGEST_STEM].decode(errors="ignore").encode() + f".{digest}".encode()
    return path.with_name(os.fsdecode(stem) + DRAFT_SUFFIX)
