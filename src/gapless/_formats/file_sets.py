"""Which files a folder or a pattern stands for, and in which order."""

import errno
import fnmatch
import glob
import os
import posixpath
import re
from pathlib import Path

from gapless._formats import table
from gapless._formats.format import FileFormat
from gapless._formats.slice_order import in_order, numbering
from gapless._formats.urls import Url

_NO_PATTERN = re.compile(r"://([^/]*@)?(\[[^]]*:[^]]*\])?")  # a password, and an IPv6 address
_PICTURES = (".png", ".jpg", ".jpeg", ".jp2", ".bmp", ".gif", ".webp", ".pgm", ".fits", ".dcm")


def has_magic(path: Path | Url) -> bool:
    return glob.has_magic(_NO_PATTERN.sub("", path.bare) if isinstance(path, Url) else str(path))


def is_pattern(path: Path) -> bool:
    return has_magic(path) and not path.exists()


def files_of(path: Path, raw: bool) -> list[Path]:
    """Return the arrays in a folder, or those that a pattern matches, in their order."""
    pattern = is_pattern(path)
    found = _listing(path) if isinstance(path, Url) else _local(path, pattern)
    if pattern and not found:
        raise FileNotFoundError(errno.ENOENT, "No such file, and none matches", str(path))
    # Hidden files are what other systems leave beside each image.
    found = {name: file for name, file in found.items() if posixpath.basename(name)[0] != "."}
    names = _arrays(path, found, pattern, raw)
    if not raw:
        _require_no_stray_slice(path, found, names)
    root = posixpath.commonpath([posixpath.dirname(name) for name in names])
    short = {name[len(root) :].lstrip("/"): found[name] for name in sorted(names)}
    try:
        files = [short[name] for name in in_order(list(short))]
    except ValueError as error:
        raise ValueError(f"{path} cannot be joined. {error}") from None
    if not raw:
        _require_whole_set(path, files, path.name if pattern else "*")
    return files


def _require_no_stray_slice(path: Path, found: dict[str, Path], names: list[str]) -> None:
    """An array that is named like the slices is one, unless it is the preview or copy of one."""
    others = sorted(found.keys() - set(names))
    taken = set(map(numbering, names)) if others else set()
    series = {words for words, numbers in taken if numbers}
    for name in others:
        key = numbering(name)
        # guard: slice-in-another-format-is-refused
        if key[0] in series and key not in taken and _may_be_slice(found[name]):
            raise ValueError(
                f"{path} has {name}, which is named like a slice but is not in the format of "
                f"{min(names)}, and would be left out. Pass a list of all the paths, after "
                "converting it if gapless does not read it, or a pattern that does not match it."
            )


def _may_be_slice(file: Path) -> bool:
    if table.by_suffix(file) or file.name.lower().endswith(_PICTURES):
        return True
    # To ask of each URL would take a request.
    if isinstance(file, Url) or not (file.is_file() and os.access(file, os.R_OK)):
        return False
    return table.by_content(file) is not None


def _require_whole_set(path: Path, files: list[Path], pattern: str) -> None:
    """Names cannot show that the last file is missing, but a file's description can."""
    kind, names = table.by_suffix(files[0]), {file.name for file in files}
    described = kind.set_of(files[0]) if kind else set()
    missing = fnmatch.filter(sorted(name for name in described - names if "/" not in name), pattern)
    # Files that were renamed still have the old names inside.
    # guard: set-that-lacks-a-file-is-refused
    if missing and files[0].name in described:
        raise ValueError(
            f"{path} lacks {missing[0]}, which {files[0].name} names as part of its set. Restore "
            "it, or pass a list of the paths to stack them as they are."
        )


def _arrays(path: Path, found: dict[str, Path], pattern: bool, raw: bool) -> list[str]:
    kinds: dict[FileFormat, list[str]] = {}
    for name, file in found.items():
        kind = table.by_suffix(name)
        if kind and kind.self_describing != raw and (kind.is_folder or not _is_folder(file)):
            kinds.setdefault(kind, []).append(name)
    kinds = {kind: names for kind, names in kinds.items() if kind.has_side_files} or kinds
    if len(kinds) == 1:
        return kinds.popitem()[1]
    if kinds:
        examples = " and ".join(names[0] for names in kinds.values())
        raise ValueError(
            f"{path} has files of several formats, such as {examples}. Pass a pattern or a list "
            "of those that belong together."
        )
    if pattern and (unknown := [name for name in found if not _is_folder(found[name])]):
        return unknown
    raise ValueError(
        f"{path} has no TIFF files, nor any of another known format. Pass a folder or pattern of "
        "the files of one array, or a single file."
    )


def _is_folder(file: Path) -> bool:
    # To ask of each URL would take a request.
    return not isinstance(file, Url) and file.is_dir()


def _local(path: Path, pattern: bool) -> dict[str, Path]:
    if not pattern:
        return {name: path / name for name in os.listdir(path)}
    # The part that exists is meant as it is spelled, even if it has brackets.
    root = next(folder for folder in path.parents if folder.is_dir())
    names = glob.glob(str(path.relative_to(root)), root_dir=root, recursive=True)
    return {name.rstrip("/"): root / name for name in names}


def _listing(url: Url) -> dict[str, Path]:
    root = url
    while has_magic(root):
        root = root.parent
    found = url.found("ls") if root is url else url.found("glob")
    names = (key.removeprefix(root.key).strip("/") for key in found)
    return {name: (root / name).as_path() for name in names if name}
