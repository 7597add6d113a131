"""A read-only store of zarr's over two functions. Importing this imports zarr."""

import asyncio
import contextlib
import posixpath
from collections.abc import AsyncIterator, Callable, Iterable
from typing import Any

from zarr.abc.store import Store

from gapless._formats.remote import Read, Wanted

Keys = Callable[[str], list[str]]


class ObjectStore(Store):  # type: ignore[misc]
    """zarr's own store for fsspec would lose a URL's query, and quote credentials in errors."""

    supports_writes = supports_deletes = supports_partial_writes = False

    def __init__(self, read: Read, keys: Keys | None) -> None:
        super().__init__(read_only=True)
        self._read, self._keys = read, keys
        self.documents: dict[str, bytes | None] = {}
        """The metadata that has been read already."""

    def __eq__(self, other: object) -> bool:
        return self is other

    def __repr__(self) -> str:
        return "ObjectStore"

    @property
    def supports_listing(self) -> bool:
        return self._keys is not None

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        if key in self.documents:
            data = self.documents[key]
        else:
            (data,) = await asyncio.to_thread(self._read, [_wanted(key, byte_range)])
        skipped = getattr(byte_range, "offset", 0)
        return None if data is None else prototype.buffer.from_bytes(data[skipped:])

    async def get_partial_values(self, prototype: Any, key_ranges: Iterable[Any]) -> Any:
        return await asyncio.gather(*(self.get(key, prototype, part) for key, part in key_ranges))

    async def exists(self, key: str) -> bool:
        wanted = Wanted(key, 0, 1) if self._keys else Wanted(key)  # a web server may lack ranges
        with contextlib.suppress(PermissionError):  # some refuse what they lack
            return await asyncio.to_thread(self._read, [wanted]) != [None]
        return False

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        for name in await asyncio.to_thread(self._keys, prefix.strip("/")) if self._keys else ():
            yield name

    async def list_prefix(self, prefix: str) -> AsyncIterator[str]:
        async for name in self.list_dir(prefix):
            yield posixpath.join(prefix, name)

    def list(self) -> AsyncIterator[str]:
        return self.list_prefix("")

    async def set(self, key: str, value: Any) -> None:
        self._check_writable()

    async def delete(self, key: str) -> None:
        self._check_writable()


def _wanted(key: str, part: Any) -> Wanted:
    if hasattr(part, "suffix"):
        return Wanted(key, -part.suffix)
    return Wanted(key, part.start, part.end) if hasattr(part, "end") else Wanted(key)
