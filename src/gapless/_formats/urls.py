"""Files behind URLs, through fsspec. A URL and its options may hold credentials."""

import errno
import functools
import io
import os
import posixpath
import re
import time
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar, cast

from gapless._core.errors import MissingExtra
from gapless._core.extras import require
from gapless._core.sizes import KIB
from gapless._core.url_text import LINK, shown
from gapless._formats.url_failures import failure, require_protocol
from gapless._formats.versions import VERSION_HEADERS
from gapless._formats.virtual_file import VirtualFile

T = TypeVar("T")
R = TypeVar("R")

_STORES_FIELDS = ("lastmodified", "last_modified", "mtime", "updated", "generation", "created")
_VALIDATORS = {name.lower() for name in (*VERSION_HEADERS, *_STORES_FIELDS)}
_PAUSES = (0.1, 0.5, 2.0)  # seconds, before each new try
_THREADS = 32
_BLOCK, _BLOCKS_KEPT = 128 * KIB, 32  # for headers, which are read a few bytes at a time
_PIECE, _PIECES_KEPT = 2 * KIB, 1 << 15  # what was used of them, which outlasts its block


class Stamp(NamedTuple):
    """Stands for `os.stat_result`. The times are a digest, or 0 if the store gives none."""

    st_size: int
    st_mtime_ns: int
    st_ctime_ns: int = 0
    st_mtime: float = 0


class Request(NamedTuple):
    url: "Url"
    start: int | None = None
    """A negative one counts from the end. Without one, the whole file is read."""
    stop: int | None = None


class Url:
    """It answers the calls that readers make of a `Path`, from what the store said at first."""

    def __init__(self, text: str, options: Mapping[str, Any]) -> None:
        self._text, self._options = text, dict(options)
        self._blocks: dict[int, bytes] = {}
        self._versions_sent: set[Hashable] = set()
        self.replies = 0
        """How many replies have said which version they are from. Only a web server's do."""
        # A forked child cannot use its parent's store, and would close its sockets by dropping it.
        self._by_process: dict[int, tuple[Any, str]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Url, (self._text, self._options)

    def __str__(self) -> str:
        # guard: url-is-shown-without-credentials
        return shown(self._text)

    def __repr__(self) -> str:
        return f"Url({str(self)!r})"

    def __truediv__(self, key: str) -> "Url":
        # guard: name-leads-to-no-other-store
        if "://" in key:
            raise ValueError(f"A name in {self} leads to another URL. Open that one yourself.")
        first, *others = LINK.split(self._text)
        base, query = self._split(first)
        joined = base + ("" if base.endswith("/") or not key else "/") + key + query
        child = Url("::".join([joined, *others]), self._options)
        if self._by_process:
            base, query = self._split(self.key)
            child._by_process[os.getpid()] = self.store, posixpath.join(base, key) + query
        return child

    def _split(self, link: str) -> tuple[str, str]:
        """Return the part that names the file, and the query or fragment after it."""
        base = re.split("[?#]", link)[0] if self.is_web else link
        return base, link[len(base) :]

    @property
    def is_root(self) -> bool:
        return "/" not in self.bare.partition("://")[2]

    @property
    def parent(self) -> "Url":
        if self.is_web and self.is_root:
            return self
        first, *others = LINK.split(self._text)
        _, query = self._split(first)
        folder = self.bare.rpartition("/")[0]
        return Url("::".join([folder + "/" * folder.endswith("/") + query, *others]), self._options)

    def as_path(self) -> Path:
        return cast(Path, self)

    def anew(self) -> "Url":
        return Url(self._text, self._options)

    @property
    def is_web(self) -> bool:
        """Whether it may have a query, and its folders cannot be listed."""
        return LINK.split(self._text)[0].rpartition("::")[2].lower().startswith(("http:", "https:"))

    @property
    def has_web_store(self) -> bool:
        return self._text.startswith(("http:", "https:"))

    @property
    def bare(self) -> str:
        """The part that names the file. It is not for showing."""
        return self._split(LINK.split(self._text)[0])[0].rstrip("/")

    @property
    def name(self) -> str:
        return posixpath.basename(str(self).rstrip("/"))

    @property
    def suffix(self) -> str:
        return posixpath.splitext(self.bare)[1]

    @property
    def _opened(self) -> tuple[Any, str]:
        if (process := os.getpid()) not in self._by_process:
            self._by_process[process] = self._find_store()
        return self._by_process[process]

    def _find_store(self) -> tuple[Any, str]:
        fsspec = require("fsspec", "url", "A URL")
        for link in LINK.split(self._text):
            require_protocol(fsspec, link.partition("://")[0].rpartition("::")[2])
        if not self.has_web_store:
            store, key = self.ask(
                lambda: fsspec.url_to_fs(self._text, **self._options), again=False
            )
            return store, key
        from gapless._formats.web import WebStore

        options = dict(self._options)
        options |= options.pop(self._text.partition(":")[0], {})  # as fsspec does
        return self.ask(lambda: WebStore(**options), again=False), self._text

    def connect(self) -> None:
        """Find its file system now, so that the URLs below it need not."""
        _ = self._opened

    @property
    def store(self) -> Any:
        return self._opened[0]

    @property
    def key(self) -> str:
        return self._opened[1]

    def ask(self, call: Callable[[], T], again: bool = True) -> T:
        """Make a call of the storage library, and again if its failure may pass."""
        for pause in (*_PAUSES, None) if again else (None,):
            try:
                return call()
            except (MissingExtra, MemoryError):
                raise
            except Exception as error:
                fault = failure(str(self), error)
            if pause is None or fault.errno != errno.EIO:
                break
            time.sleep(pause)
        # Out here, so that the library's error is not its context.
        raise fault

    def info(self) -> dict[str, Any] | None:
        """Ask what is there now."""
        store, key = self._opened
        store.invalidate_cache()
        try:
            return self.ask(lambda: dict(store.info(key)))
        except FileNotFoundError:
            return None

    @functools.cached_property
    def _info(self) -> dict[str, Any] | None:
        return self.info()

    def exists(self) -> bool:
        return self._info is not None

    def is_file(self) -> bool:
        return self._info is not None and self._info["type"] == "file"

    def is_dir(self) -> bool:
        return self._info is not None and self._info["type"] == "directory"

    def stat(self) -> Stamp:
        if self._info is None:
            raise failure(str(self), FileNotFoundError())
        if self._info.get("size") is None:
            raise ValueError(f"The server does not say how large {self} is. Download it.")
        return self.stamp(self._info)

    def stamps(self) -> list[Any] | None:
        """Return None if it could change while its stamp does not."""
        return [self.stat()] if self.stat().st_mtime_ns else None

    def stamp(self, info: Mapping[str, Any], key: str = "") -> Stamp:
        import hashlib  # slow to import

        marks = _marks(info)[1:]
        # A query may choose among files, and cannot be recorded. Then only their content tells.
        chosen = self.is_web and "?" in self._text and "ETag" not in info
        digest = hashlib.sha256(repr((str(self), key, marks)).encode()).digest()[:8]
        return Stamp(info.get("size") or 0, int.from_bytes(digest) if marks and not chosen else 0)

    def version(self) -> Hashable:
        """Return a value that changes with the file, as far as the store shows that."""
        return _marks(self.info())

    def has_changed(self) -> bool:
        return self.version() != _marks(self._info)

    def note_reply(self, info: Mapping[str, Any]) -> None:
        self._versions_sent.add(_marks(info))
        self.replies += 1

    def is_confirmed(self, since: int) -> bool:
        """Tell whether there are new replies, and all so far are from the version opened."""
        # guard: only-a-new-reply-confirms-a-url
        is_recent = self.replies > since
        # guard: reply-of-another-version-confirms-nothing
        return is_recent and self._versions_sent == {_marks(self._info)}

    def found(self, listing: str) -> dict[str, dict[str, Any]]:
        """Return the details of what the store's `find`, `glob` or `ls` gives, by key."""
        store, key = self._opened
        store.invalidate_cache()
        found = self.ask(lambda: getattr(store, listing)(key, detail=True))
        return found if isinstance(found, dict) else {info["name"]: info for info in found}

    def open(self, mode: str = "rb") -> IO[bytes]:
        return io.BufferedReader(_File(self), _PIECE)

    def read(self, start: int, stop: int) -> bytes:
        """Read a part of a header. What lies around it is kept for the next call."""
        if stop - start > _BLOCK:
            return require_all([Request(self, start, stop)])[0]
        first = start // _BLOCK
        data = b"".join(map(self._block, range(first, -(-stop // _BLOCK))))
        return data[start - first * _BLOCK : stop - first * _BLOCK]

    def _block(self, number: int) -> bytes:
        blocks, size = self._blocks, self.stat().st_size
        if (block := blocks.get(number)) is None:
            if size > _BLOCK and self.is_web and not blocks:
                self.require_ranges()
            request = Request(self, number * _BLOCK, min(size, (number + 1) * _BLOCK))
            (block,) = require_all([request])
            self._blocks = {**dict(list(blocks.items())[-_BLOCKS_KEPT:]), number: block}
        return block

    def require_ranges(self) -> None:
        """A server that ignores a range sends all of the file, which may not fit in memory."""

        def honours() -> bool:
            with self.store.open(self.key, size=self.stat().st_size, cache_type="none") as file:
                file.seek(1)
                try:
                    return len(file.read(1)) == 1
                except ValueError:
                    return False

        if not self.ask(honours):
            raise ValueError(f"The server of {self} does not send parts of a file. Download it.")


def _marks(info: Mapping[str, Any] | None) -> tuple[Any, ...]:
    """An ETag overrules a time, which may be that of the request, or differ between mirrors."""
    if info is None:
        return ()
    found = {key.lower(): str(info[key]) for key in sorted(info) if key.lower() in _VALIDATORS}
    # A proxy may mark an ETag as weak.
    marks = [found["etag"].removeprefix("W/")] if info.get("ETag") else found.values()
    return info.get("size"), *marks


class _File(VirtualFile):
    def __init__(self, url: Url) -> None:
        self._url, self._size = url, url.stat().st_size
        # The directories of a TIFF file lie a block or more apart, and are read several times.
        self._read_piece = functools.lru_cache(_PIECES_KEPT)(url.read)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        start, stop = self._position, min(self._size, self._position + len(buffer))
        data = self._read_some(start, stop) if start < stop else b""
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def _read_some(self, start: int, stop: int) -> bytes:
        if stop - start > _PIECE:
            return self._url.read(start, stop)
        first = start - start % _PIECE
        piece = self._read_piece(first, min(self._size, first + _PIECE))
        return piece[start - first : stop - first]


def fetch(requests: Sequence[Request]) -> list[bytes | None]:
    """Make all these requests of one store at once. None stands for a file that is not there."""
    replies: dict[int, bytes | None] = {}
    for pause in (*_PAUSES, None):
        wanted = [number for number in range(len(requests)) if number not in replies]
        failures = []
        for number, reply in zip(wanted, _replies([requests[n] for n in wanted]), strict=True):
            # guard: only-an-absent-file-is-absent
            if isinstance(reply, OSError) and reply.errno != errno.ENOENT:
                failures.append(reply)
            else:
                replies[number] = None if isinstance(reply, OSError) else reply
        lasting = [one for one in failures if one.errno != errno.EIO]
        if not failures:
            break
        if lasting or pause is None:
            raise (lasting or failures)[0]
        time.sleep(pause)
    return [replies[number] for number in range(len(requests))]


def require_all(requests: Sequence[Request]) -> list[bytes]:
    replies = fetch(requests)
    if None in replies:
        raise failure(str(requests[replies.index(None)].url), FileNotFoundError())
    return cast(list[bytes], replies)


def _replies(requests: Sequence[Request]) -> Iterator[bytes | OSError]:
    if not requests:
        return
    urls, starts, stops = map(list, zip(*requests, strict=True))
    store, keys = urls[0].store, [url.key for url in urls]
    options = {"note": urls[0].note_reply} if urls[0].has_web_store and len(set(urls)) == 1 else {}
    replies = urls[0].ask(
        lambda: store.cat_ranges(keys, starts, stops, on_error="return", **options)
    )
    for (url, start, stop), reply in zip(requests, replies, strict=True):
        wanted = None if start is None else (stop or 0) - start
        if isinstance(reply, BaseException):
            yield failure(str(url), reply)
        # guard: reply-of-another-length-is-refused
        elif wanted is not None and len(reply) != wanted:
            cause = f"The server sent {len(reply)} bytes for a part of {wanted}"
            yield OSError(errno.EIO, f"{cause}. If it ignores ranges, download the file", str(url))
        else:
            yield reply


def at_once(work: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Do for each item what mostly waits for a network."""
    if len(items) < 2:
        return list(map(work, items))
    from concurrent.futures import ThreadPoolExecutor  # slow to import, for its logging

    with ThreadPoolExecutor(min(_THREADS, len(items)), "gapless-url") as pool:
        return list(pool.map(work, items))
