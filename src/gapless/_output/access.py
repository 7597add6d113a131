"""Who may reach a result and its draft: whoever could reach what it replaces, and nobody else.

A file system may lack owners, modes or extended attributes, and only root may give a file away.
What cannot be set is left, but never so that more people can read.
"""

import contextlib
import os
import stat
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path

_ACL, _DEFAULT_ACL = "system.posix_acl_access", "system.posix_acl_default"
_ACL_HEADER, _ACL_ENTRY = 4, struct.Struct("<HHI")  # an entry is a tag, rights and an id
_OF_THE_CONTENT = ("security.capability", "security.ima", "security.evm")


def inherit(old: Path, new: Path) -> None:
    """Give a file or a store the owner, group, extended attributes and mode of another."""
    if not old.exists() or old.is_dir() != new.is_dir():
        return
    if new.is_dir():
        _inherit_within(old, new)
    _apply(new, old.stat(), _attributes(old))


def inherit_each(old: Path, files: Iterable[Path]) -> None:
    """Open many files to just those who could reach one. Its other attributes are its own."""
    status, acls = old.stat(), _acls(old)
    for path in files:
        _apply(path, status, acls)


@contextlib.contextmanager
def kept(place: Path) -> Iterator[None]:
    """As `inherit`, for an empty file or store that takes the place of another in this block."""
    if not place.exists():
        yield
        return
    status, attributes = place.stat(), _attributes(place)
    yield
    if place.is_dir() == stat.S_ISDIR(status.st_mode):
        _apply(place, status, attributes)


def strictest(paths: Iterable[Path]) -> Path | None:
    return min(paths, key=lambda path: (path.stat().st_mode & 0o055).bit_count(), default=None)


def restrict(folder: Path, model: Path) -> None:
    """Open a draft's folder to just those who may read or write `model`."""
    status, attributes = model.stat(), _acls(model)
    mode = status.st_mode & 0o077
    if not model.is_dir():
        mode |= (mode & 0o044) >> 2
        attributes = {name: _searchable(acl) for name, acl in attributes.items()}
    own = folder.stat().st_mode & stat.S_ISGID | stat.S_IRWXU
    _set_owner(folder, -1, status.st_gid)
    _set_attributes(folder, attributes, absent=(_ACL,))
    _set_mode(folder, own | mode, status.st_gid)


def _inherit_within(old: Path, new: Path) -> None:
    """A store's folders take after the old one, and its files after that one's metadata."""
    ours, theirs = (next(filter(Path.is_file, root.iterdir()), None) for root in (new, old))
    if ours is None or theirs is None or _rights(ours) == _rights(theirs):
        return
    models = {True: (old.stat(), _acls(old)), False: (theirs.stat(), _acls(theirs))}
    for path in new.rglob("*"):
        _apply(path, *models[path.is_dir()])


def _rights(path: Path) -> tuple[object, ...]:
    status = path.stat()
    return status.st_mode, status.st_uid, status.st_gid, _acls(path)


def _apply(path: Path, status: os.stat_result, attributes: dict[str, bytes]) -> None:
    _set_attributes(path, attributes, absent=(_ACL, _DEFAULT_ACL))
    _set_owner(path, -1, status.st_gid)
    _set_owner(path, status.st_uid, -1)
    _set_mode(path, stat.S_IMODE(status.st_mode), status.st_gid)


def _attributes(path: Path) -> dict[str, bytes]:
    names, found = [], {}
    with contextlib.suppress(OSError):
        names = [name for name in os.listxattr(path) if name not in _OF_THE_CONTENT]
    for name in names:
        with contextlib.suppress(OSError):
            found[name] = os.getxattr(path, name)
    return found


def _acls(path: Path) -> dict[str, bytes]:
    return {name: acl for name, acl in _attributes(path).items() if name in (_ACL, _DEFAULT_ACL)}


def _searchable(acl: bytes) -> bytes:
    """Turn a file's ACL into a folder's: whoever may read may also enter."""
    entries = _ACL_ENTRY.iter_unpack(acl[_ACL_HEADER:])
    packed = (_ACL_ENTRY.pack(tag, rights | rights >> 2, who) for tag, rights, who in entries)
    return acl[:_ACL_HEADER] + b"".join(packed)


def _set_attributes(path: Path, attributes: dict[str, bytes], absent: tuple[str, ...]) -> None:
    # An ACL that came from the folder's default may name people whom the old file kept out.
    for name in absent:
        with contextlib.suppress(OSError):
            os.removexattr(path, name)
    for name, value in attributes.items():
        with contextlib.suppress(OSError):
            os.setxattr(path, name, value)


def _set_owner(path: Path, user: int, group: int) -> None:
    with contextlib.suppress(OSError):
        os.chown(path, user, group)


def _set_mode(path: Path, mode: int, group: int) -> None:
    # guard: another-group-gains-no-rights
    if path.stat().st_gid != group:
        mode &= ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
    with contextlib.suppress(OSError):
        path.chmod(mode)
