"""fsspec's file system for HTTP, as web servers need it. Importing this imports aiohttp."""

import contextlib
import functools
import re
import string
import urllib.parse
from collections.abc import Callable
from typing import Any

import aiohttp
import yarl
from fsspec.implementations.http import HTTPFileSystem  # type: ignore[import-untyped]

from gapless._formats.url_failures import IgnoredRange
from gapless._formats.versions import VERSION_HEADERS

_CONNECTIONS = 256  # aiohttp's own limit of 100 requests would leave a fast network waiting
_PATIENCE = 60  # seconds without a byte
_RANGE = re.compile(r"bytes=(\d*)-(\d+)")
_IN_A_QUERY = "%!$&'()*+,/:;=?@[]"
_UNCOMPRESSED = {"Accept-Encoding": "identity"}

Note = Callable[[dict[str, Any]], None]
"""Is given what a reply says of its file, in the form of `info`."""


class WebStore(HTTPFileSystem):  # type: ignore[misc]
    def __init__(self, **options: Any) -> None:
        super().__init__(**{"get_client": _client, **options})

    def encode_url(self, url: str) -> yarl.URL:
        """yarl would spell the query's escapes anew, and a signature would no longer fit."""
        place, mark, query = url.partition("#")[0].partition("?")
        query = urllib.parse.quote(query, _IN_A_QUERY)
        return yarl.URL(f"{super().encode_url(place)}{mark}{query}", encoded=True)

    async def _info(self, url: str, **options: Any) -> dict[str, Any]:
        """Where HEAD is refused, as for a URL signed for GET, fsspec asks for all of the file."""
        with contextlib.suppress(Exception):
            if (info := await self._ask("HEAD", url, {}, options))["size"] is not None:
                return info
        try:
            return await self._ask("GET", url, {"Range": "bytes=0-0"}, options)
        except Exception as error:
            raise FileNotFoundError(url) from error

    async def _ask(self, method: str, url: str, headers: Any, options: Any) -> dict[str, Any]:
        options = {**self.kwargs, **options, "raise_for_status": False}
        options["headers"] = {**options.get("headers", {}), **_UNCOMPRESSED, **headers}
        session = await self.set_session()
        async with session.request(method, self.encode_url(url), **options) as reply:
            if reply.status == 416:  # it has no first byte
                return {"name": url, "type": "file", "size": 0}
            reply.raise_for_status()
            return {"name": url, "type": "file", **_described(reply)}

    async def _cat_file(
        self, url: str, start: Any = None, end: Any = None, note: Note | None = None, **options: Any
    ) -> Any:
        if note is not None:
            options["raise_for_status"] = functools.partial(_note_reply, note)
        try:
            return await super()._cat_file(url, start, end, **options)
        except IgnoredRange:
            # Some, such as Azure's, ignore only a range that counts from the end.
            if start is None or start >= 0 or not (size := (await self._info(url))["size"]):
                raise
        return await super()._cat_file(url, size + start, size, **options)


class _Request(aiohttp.ClientRequest):
    """A redirect is followed as it is spelled, but for what no request can hold, like a space."""

    def __init__(self, method: str, url: yarl.URL, **options: Any) -> None:
        target = urllib.parse.quote(url.raw_path_qs, string.punctuation, errors="surrogateescape")
        super().__init__(method, yarl.URL(f"{url.origin()}{target}", encoded=True), **options)


async def _client(headers: Any = None, **options: Any) -> aiohttp.ClientSession:
    defaults: dict[str, Any] = {
        # aiohttp's own limit is on the whole transfer, which a slow network may rightly exceed.
        "timeout": aiohttp.ClientTimeout(sock_connect=_PATIENCE, sock_read=_PATIENCE),
        "raise_for_status": _require_range,
        "requote_redirect_url": False,
        "request_class": _Request,
    }
    if "connector" not in options:
        options["connector"] = aiohttp.TCPConnector(limit=_CONNECTIONS)
    session = aiohttp.ClientSession(headers=headers, **defaults | options)
    # A server that compresses its reply ignores a range, or counts it in the compressed bytes.
    session.headers.setdefault("Accept-Encoding", "identity")
    return session


def _described(reply: aiohttp.ClientResponse) -> dict[str, Any]:
    headers, size = reply.headers, None
    if headers.get("Content-Encoding", "") in ("", "identity"):
        total = headers.get("Content-Range", "").rpartition("/")[2]
        whole = None if reply.status == 206 else reply.content_length
        size = int(total) if total.isdecimal() else whole
    return {"size": size, **{name: headers[name] for name in VERSION_HEADERS if headers.get(name)}}


async def _note_reply(note: Note, reply: aiohttp.ClientResponse) -> None:
    await _require_range(reply)
    if reply.ok:
        note(_described(reply))


async def _require_range(reply: aiohttp.ClientResponse) -> None:
    """Stop before the body of a reply that is all of the file, which may not fit in memory."""
    if reply.status == 200 and (asked := _RANGE.match(reply.request_info.headers.get("Range", ""))):
        first, last = asked.groups()
        wanted = int(last) - int(first) + 1 if first else int(last)
        # guard: whole-file-is-not-fetched-for-a-part
        if (reply.content_length or 0) > wanted:
            reply.close()
            raise IgnoredRange
