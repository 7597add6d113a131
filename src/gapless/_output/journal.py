"""The journal of a run that can be resumed. docs/files.md describes its format."""

import contextlib
import hashlib
import itertools
import json
import os
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from gapless._core.checks import show
from gapless._core.dtypes import Layout
from gapless._core.spelling import option
from gapless._core.url_text import without_credentials
from gapless._formats.plain import sync_path
from gapless._formats.request import as_json
from gapless._output.drafts import Address, Draft

FORMAT, VERSION = "gapless-journal", 1

# Seconds. The journal is saved at each tick, and results wait for it once it lags too far.
_TICK, _MOST_LAG = 0.25, 0.75


class CannotResume(ValueError):
    """The saved work is not this call's, or cannot be trusted."""

    saved_call: Mapping[str, Any] = {}
    """What the journal says of its call, where that is the difference."""


class Journal:
    """Knows which chunks of some drafts are on the disk, and for which call.

    The data is flushed before the journal names it, and the journal is replaced in one step.
    """

    def __init__(self, drafts: Sequence[Draft], call: dict[str, Any], count: int) -> None:
        self._drafts, self._count = drafts, count
        # guard: other-storage-is-not-resumed
        asked = [as_json(draft.format.request.given) for draft in drafts]
        call = call | (
            {"output": json.dumps(asked, sort_keys=True, default=repr)} if any(asked) else {}
        )
        self._call = json.loads(json.dumps(call))
        # Each folder has a copy, which goes if another call writes there. The first one counts.
        self._path, *self._copies = [draft.journal for draft in drafts]
        self.done: tuple[range, ...] = ()
        self._saved: tuple[range, ...] = ()
        self._found: tuple[range, ...] = ()
        self._saved_at = time.monotonic()
        self._failure: Exception | None = None
        self._saving, self._ended = threading.Lock(), threading.Event()
        self._clock = threading.Thread(target=self._keep, name="gapless-journal", daemon=True)

    def load(self) -> list[Address] | None:
        """Claim the drafts. Return their arrays' addresses, if an earlier run left a journal."""
        for draft in self._drafts:
            draft.claim()
        try:
            found = self._read() if self._path.exists() else None
            if found is None:
                self._refuse_strangers()
        except CannotResume:
            raise
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            raise self.refusal(f"its journal is damaged ({error})") from None
        for draft in self._drafts:
            draft.lasting = found is not None
        self._found = self.done
        return found

    def forget(self) -> None:
        """Give up what `load` found. It goes when the first new result comes."""
        self.done = self._saved = self._found = ()
        for draft in self._drafts:
            draft.lasting = False

    def roll_back(self) -> None:
        """Take back all that this run has recorded, because it cannot be trusted."""
        self._drafts[0].require_own()
        with self._saving:
            self.done = self._found
            if not self._found:
                self._saved = ()
                self.discard()
        self.save()

    def refusal(self, problem: str, other_way: str = "", ways: str = "") -> CannotResume:
        afresh = f"pass {option('overwrite', True)} to start afresh"
        ways = ways or f"Repeat that call as it was, or {afresh}."
        return CannotResume(
            f"The interrupted run on {self._drafts[0].target} cannot be resumed: {problem}. "
            f"Its work is kept. {ways}{other_way}"
        )

    def missing(self) -> list[range]:
        """Return the runs of chunks that are still to do."""
        stops = [0, *(run.stop for run in self.done)]
        starts = [*(run.start for run in self.done), self._count]
        return [range(a, b) for a, b in zip(stops, starts, strict=True) if a < b]

    def record(self, run: range) -> None:
        """Note that these chunks are written. Another process must have synced its own."""
        self.done = _merged([*self.done, run])
        if self._clock.ident is None:
            self._clock.start()
        if self._failure is not None or time.monotonic() - self._saved_at > _MOST_LAG:
            self.save()

    def save(self) -> None:
        self._drafts[0].require_own()
        with self._saving:
            # After a sync has failed, the next may succeed although the data is lost.
            if self._failure is not None:
                raise self._failure
            now, done = time.monotonic(), self.done
            if done != self._saved:
                try:
                    self._write(done)
                except Exception as error:
                    self._failure = error
                    raise
            self._saved, self._saved_at = done, now

    def close(self) -> None:
        """Save what can be saved. If the disk is full, the last journal still holds."""
        # The parent's thread may have held any lock, and the parent's journal may be ahead.
        # guard: forked-child-spares-journal
        if self._drafts[0].inherited:
            return
        self._ended.set()
        if self._clock.ident is not None:
            self._clock.join()
        with contextlib.suppress(OSError):
            self.save()

    def discard(self) -> None:
        """Remove the journal, so that the drafts go when they are closed."""
        for path in (self._path, *self._copies):
            path.unlink(missing_ok=True)
        for draft in self._drafts:
            draft.lasting = False

    def _keep(self) -> None:
        # `record` raises the failure, on the thread that writes.
        with contextlib.suppress(Exception):
            while not self._ended.wait(_TICK):
                self.save()

    def _write(self, done: Sequence[range]) -> None:
        for draft in self._drafts:
            # guard: data-is-flushed-before-it-is-journalled
            draft.arrays[0].sync()
            if not draft.lasting:
                sync_path(draft.folder)
        record = {
            "format": FORMAT,
            "version": VERSION,
            "call": self._call,
            "drafts": [_describe(draft.addresses[0]) for draft in self._drafts],
            "done": [[run.start, run.stop] for run in done],
        }
        for path in (*self._copies, self._path):
            fresh = path.with_suffix(".new")
            with fresh.open("w") as file:
                json.dump(record, file, indent=1)
                file.flush()
                os.fsync(file.fileno())
            fresh.replace(path)
        for draft in self._drafts:
            draft.lasting = True

    def _read(self) -> list[Address]:
        record = json.loads(self._path.read_bytes())
        # guard: another-call-is-not-resumed
        problem = self._mismatch(record)
        if problem is not None:
            refusal = self.refusal(problem)
            refusal.saved_call = record.get("call", {})
            raise refusal
        pairs = zip(self._drafts, record["drafts"], strict=True)
        addresses = [_address(draft, entry) for draft, entry in pairs]
        self.done = self._saved = _merged([range(*run) for run in record["done"]])
        if any(run.start < 0 or run.stop > self._count for run in self.done):
            raise ValueError("it names chunks that there are not")
        for address in addresses if not self.missing() else ():
            address.format.recover(address.path)
        if (problem := self._loss(addresses)) is not None:
            raise self.refusal(problem)
        return addresses

    def _refuse_strangers(self) -> None:
        """With no journal of its own, this call would start afresh in the other outputs' drafts."""
        for path in filter(Path.exists, self._copies):
            if not self._is_own(path):
                raise self.refusal(f"{path.parent} holds the work of another call")

    def _is_own(self, copy: Path) -> bool:
        return copy.exists() and self._mismatch(json.loads(copy.read_bytes())) is None

    def _mismatch(self, record: Any) -> str | None:
        if record["format"] != FORMAT:
            raise ValueError(f"its format is {show.repr(record['format'])}")
        if record["version"] != VERSION:
            return (
                f"its journal has version {show.repr(record['version'])}, "
                f"and this release of gapless reads version {VERSION}"
            )
        # Release 0.1.0 named the command line's function, and knew of no files behind an input.
        unknown = {"function"} | ({"behind"} - record["call"].keys())
        for key in [key for key in {**self._call, **record["call"]} if key not in unknown]:
            then, now = record["call"].get(key), self._call.get(key)
            if key == "whole" and isinstance(then, list):
                then = [without_secrets(value) for value in then]  # 0.1.0 kept any text
            if then != now and key in ("inputs", "whole", "behind"):
                return f"an input has changed since (see {key!r} in {self._path.name})"
            if then != now and key == "output" and (problem := _other_attribute(then, now)):
                return problem
            if then != now:
                return f"{key} was {show.repr(then)} and is now {show.repr(now)}"
        return None

    def _loss(self, addresses: Sequence[Address]) -> str | None:
        for path in self._copies:
            if not self._is_own(path):
                return f"{path.parent} has been removed, or used by another call"
        for draft, address in zip(self._drafts, addresses, strict=True):
            # A run that was stopped while it published has moved some arrays already.
            moved = not self.missing() and draft.replaces
            if not address.path.exists() and (not moved or (draft.folder / "swapped").exists()):
                return f"{address.path} is gone"
        return None


def _other_attribute(then: str | None, now: str | None) -> str | None:
    """Name an attribute that differs, such as a timestamp, which all the options would bury."""
    outputs = (json.loads(asked or "[]") for asked in (then, now))
    for old, new in itertools.zip_longest(*outputs, fillvalue={}):
        before, after = old.get("attrs", {}), new.get("attrs", {})
        for key in sorted(before.keys() | after.keys()):
            was, is_now = (one.get(key) for one in (before, after))
            if json.dumps(was) != json.dumps(is_now):  # in which NaN equals NaN
                return f"attrs[{key!r}] was {show.repr(was)} and is now {show.repr(is_now)}"
    return None


def _merged(runs: list[range]) -> tuple[range, ...]:
    merged: list[range] = []
    for run in sorted(filter(None, runs), key=lambda run: run.start):
        if merged and run.start <= merged[-1].stop:
            merged[-1] = range(merged[-1].start, max(run.stop, merged[-1].stop))
        else:
            merged.append(run)
    return tuple(merged)


def without_secrets(value: Any) -> Any:
    """Return a digest in the place of text that holds a URL's credentials."""
    if isinstance(value, str) and without_credentials(value) != value:
        return hashlib.sha256(ascii(value).encode()).hexdigest()
    return value


def _describe(address: Address) -> dict[str, Any]:
    shape, dtype = address.layout
    return {"offset": address.offset, "shape": shape, "dtype": dtype.str}


def _address(draft: Draft, entry: dict[str, Any]) -> Address:
    layout = Layout(tuple(map(int, entry["shape"])), np.dtype(entry["dtype"]))
    if layout.dtype.kind not in "biufc":
        raise ValueError(f"it gives the dtype {layout.dtype}")
    return Address(draft.format, draft.folder / "0.partial", entry["offset"], layout)
