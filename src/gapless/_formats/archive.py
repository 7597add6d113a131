"""The members of a ZIP archive, on a disk or behind a URL, read many at a time."""

import contextlib
import io
import itertools
import os
import struct
import zipfile
import zlib
from collections.abc import Hashable, Sequence
from pathlib import Path

from gapless._codecs import threads
from gapless._formats.plain import close_with
from gapless._formats.remote import Wanted, read_ranges, unchanged
from gapless._formats.stored import Unreadable, changed
from gapless._formats.urls import Request, Url
from gapless._formats.versions import version

DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, struct.error, NotImplementedError)
_HEADER = struct.Struct("<26xHH")  # of a member, which zipfile reads but does not tell


def damaged(path: Path, error: object) -> Unreadable:
    return Unreadable(f"{path} is truncated or damaged ({error}). Copy it again.")


def names_in(path: Path) -> list[str]:
    """Return none for an archive that cannot be read."""
    try:
        return list(Archive(path).members)
    except Unreadable:
        return []


class Archive:
    def __init__(self, path: Path) -> None:
        self.path, self.file = path, path.open("rb")
        close_with(self, self.file)
        self._version = self._local_version()
        try:
            self.zip = zipfile.ZipFile(self.file)
        except (*DAMAGE, ValueError) as error:
            raise damaged(path, error) from None
        # Of several with one name, the last counts.
        self.members = {member.filename: member for member in self.zip.infolist()}
        if any(member.flag_bits & 1 for member in self.members.values()):
            raise Unreadable(f"{path} is encrypted. Unpack it with its password.")
        starts = sorted({member.header_offset for member in self.zip.infolist()})
        self._ends = dict(itertools.pairwise([*starts, self.zip.start_dir]))

    def stamps(self) -> list[os.stat_result] | None:
        return self.path.stamps() if isinstance(self.path, Url) else [os.fstat(self.file.fileno())]

    def version(self) -> Hashable:
        return self.path.version() if isinstance(self.path, Url) else self._local_version()

    def _local_version(self) -> Hashable:
        return None if isinstance(self.path, Url) else version(self.file.fileno())

    def require_same(self) -> None:
        if self._local_version() != self._version:
            raise changed(self.path)

    def offsets(self, names: Sequence[str]) -> list[int]:
        """Return where the bytes of some members start."""
        starts = [self.members[name].header_offset for name in names]
        headers = self._ranges([(start, start + _HEADER.size) for start in starts])
        return [start + _length(header) for start, header in zip(starts, headers, strict=True)]

    def read(self, wanted: Sequence[Wanted]) -> list[bytes | None]:
        """None stands for a member that is not there."""
        present = [one for one in wanted if one.key in self.members]
        in_part = [one for one in present if one.start is not None and self._is_stored(one.key)]
        with unchanged(self.path) if isinstance(self.path, Url) else contextlib.nullcontext():
            parts = dict(zip(in_part, self._parts(in_part), strict=True))
            names = list(dict.fromkeys(one.key for one in present if one not in parts))
            wholes = dict(zip(names, self._wholes(names), strict=True))
        self.require_same()
        return [
            wholes[one.key][one.start : one.stop] if one.key in wholes else parts.get(one)
            for one in wanted
        ]

    def _is_stored(self, name: str) -> bool:
        return self.members[name].compress_type == zipfile.ZIP_STORED

    def _parts(self, wanted: Sequence[Wanted]) -> list[bytes]:
        names = list(dict.fromkeys(one.key for one in wanted))
        offsets, ranges = dict(zip(names, self.offsets(names), strict=True)), []
        for key, start, stop in wanted:
            taken = range(offsets[key], offsets[key] + self.members[key].file_size)[start:stop]
            ranges.append((taken.start, taken.stop))
        return self._ranges(ranges)

    def _wholes(self, names: Sequence[str]) -> list[bytes]:
        members = [self.members[name] for name in names]
        places = [(one.header_offset, self._ends[one.header_offset]) for one in members]
        found = self._ranges(places) if isinstance(self.path, Url) else [b""] * len(places)

        def extract(number: int) -> None:
            data = found[number] or self._ranges(places[number : number + 1])[0]
            try:
                stream = io.BytesIO(data)
                stream.seek(_length(data))
                found[number] = zipfile.ZipExtFile(stream, "r", members[number]).read()
            except DAMAGE as error:
                raise damaged(self.path, error) from None

        threads.each(extract, range(len(members)))
        return found

    def _ranges(self, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
        if isinstance(self.path, Url):
            found = read_ranges([Request(self.path, *ends) for ends in ranges], required=True)
            return [data or b"" for data in found]
        return [os.pread(self.file.fileno(), stop - start, start) for start, stop in ranges]


def _length(header: bytes) -> int:
    return int(_HEADER.size + sum(_HEADER.unpack_from(header)))
