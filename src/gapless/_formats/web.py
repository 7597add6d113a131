"""fsspec's file system for HTTP, as web servers need it. Importing this imports aiohttp."""

import re
import urllib.parse
from typing import Any

import aiohttp
import yarl
from fsspec.implementations.http import HTTPFileSystem  # type: ignore[import-untyped]

from gapless._formats.url_failures import IgnoredRange

_CONNECTIONS = 256  # aiohttp's own limit of 100 requests would leave a fast network waiting
_PATIENCE = 60  # seconds without a byte
_RANGE = re.compile(r"bytes=(\d*)-(\d+)")
_IN_A_QUERY = "%!$&'()*+,/:;=?@[]"


class WebStore(HTTPFileSystem):  # type: ignore[misc]
    def __init__(self, **options: Any) -> None:
        super().__init__(**{"get_client": _client, **options})

    def encode_url(self, url: str) -> yarl.URL:
        """yarl would spell the query's escapes anew, and a signature would no longer fit."""
        place, mark, query = url.partition("#")[0].partition("?")
        query = urllib.parse.quote(query, _IN_A_QUERY)
        return yarl.URL(f"{super().encode_url(place)}{mark}{query}", encoded=True)

    async def _cat_file(self, url: str, start: Any = None, end: Any = None, **options: Any) -> Any:
        try:
            return await super()._cat_file(url, start, end, **options)
        except IgnoredRange:
            # Some, such as Azure's, ignore only a range that counts from the end.
            if start is None or start >= 0 or not (size := (await self._info(url))["size"]):
                raise
        return await super()._cat_file(url, size + start, size, **options)


async def _client(headers: Any = None, **options: Any) -> aiohttp.ClientSession:
    defaults: dict[str, Any] = {
        # aiohttp's own limit is on the whole transfer, which a slow network may rightly exceed.
        "timeout": aiohttp.ClientTimeout(sock_connect=_PATIENCE, sock_read=_PATIENCE),
        "raise_for_status": _require_range,
        "requote_redirect_url": False,
    }
    if "connector" not in options:
        options["connector"] = aiohttp.TCPConnector(limit=_CONNECTIONS)
    session = aiohttp.ClientSession(headers=headers, **defaults | options)
    # A server that compresses its reply ignores a range, or counts it in the compressed bytes.
    session.headers.setdefault("Accept-Encoding", "identity")
    return session


async def _require_range(reply: aiohttp.ClientResponse) -> None:
    """Stop before the body of a reply that is all of the file, which may not fit in memory."""
    if reply.status == 200 and (asked := _RANGE.match(reply.request_info.headers.get("Range", ""))):
        first, last = asked.groups()
        wanted = int(last) - int(first) + 1 if first else int(last)
        # guard: whole-file-is-not-fetched-for-a-part
        if (reply.content_length or 0) > wanted:
            reply.close()
            raise IgnoredRange
