"""Safe output: a result is written in a folder beside its path, and moves there when whole."""

import contextlib
import dataclasses
import fcntl
import gc
import io
import math
import os
import shutil
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from gapless._core.dtypes import Layout, Shape
from gapless._core.errors import Error, annotate
from gapless._core.spelling import option
from gapless._formats import locations, recording_lock
from gapless._formats.carrying import Carried
from gapless._formats.format import Address
from gapless._formats.locations import Location
from gapless._formats.plain import lock, sync_path
from gapless._formats.request import request_of
from gapless._formats.stored import StoredArray
from gapless._output import access, disk, locks, space, target

__all__ = ["Address", "Draft"]

_PATIENCE, _RETRY = 10.0, 0.05  # seconds, for a file that another program is writing


class Draft:
    """A result on its way to a path. Making this checks the path, and writes nothing."""

    slow = True

    def __init__(self, given: str | os.PathLike[str]) -> None:
        # Slow to import, and a call without a path needs no format.
        from gapless._formats import table

        path, name = location = table.locate(given)
        kind = table.for_writing(location)
        self.named = name is not None
        # A link stays, and what it leads to is replaced.
        self.target = Location(Path(os.path.realpath(path)), name or kind.default_name)
        self.format = kind.writing(self.target, request_of(given))
        self.place = self.format.place()
        """The file or folder that the result replaces."""
        self.folder = target.draft_folder(self.target)
        self.journal = self.folder / "journal.json"
        self.replaces = self._check_target()
        """Whether there is something that the result will replace."""
        self.lasting = False
        """Whether the folder may hold work to resume, so that it outlives a failure."""
        self.addresses: list[Address] = []
        self.arrays: list[StoredArray] = []
        # A result that could not be published. It stays until another has taken the path.
        self._kept = self.folder / f"finished{self.format.suffixes[0]}"
        # A file, not a descriptor: should Ctrl-C come between, dropping it frees the path.
        self._lock: io.FileIO | None = None
        self._claimed = self._overwrite = self._is_published = False
        self._others: Sequence[Draft] = ()
        self._demand: space.Demand | None = None
        self._whole: StoredArray | None = None
        self._deleted, self._pid = disk.DeferredDelete(), os.getpid()

    @property
    def inherited(self) -> bool:
        """Whether this is a forked child, to which the parent's draft does not belong."""
        return os.getpid() != self._pid

    @property
    def was_published(self) -> bool:
        """Whether an interrupted run has got as far as giving this result its path."""
        return self.journal.exists() and not (self.folder / "0.partial").exists()

    def require_own(self) -> None:
        if self.inherited:
            raise Error(
                f"This process was forked while its parent was writing {self.target}, and cannot "
                "go on with that call. End it with sys.exit or os._exit."
            )

    def expect(self, carried: Carried | None, journalled: bool) -> None:
        """Tell the format what it cannot know from `out` alone."""
        self._ask(carried=carried, journalled=journalled)

    def spare(self, companions: Iterable[Path]) -> None:
        """Let these of the format's `companions` outlast the array that is replaced."""
        self._ask(kept=frozenset(companions))

    def join_call(self, drafts: Sequence["Draft"], overwrite: bool) -> None:
        """A call's drafts share their disks, and are all kept if one cannot be published."""
        self._others = [draft for draft in drafts if draft is not self]
        self._overwrite = overwrite
        self._refuse_foreign()

    def claim(self) -> None:
        """Make the folder, or take over one that an earlier run left."""
        if self._claimed:
            return
        self.lasting = self.folder.exists()
        model = access.strictest(target.containers(self.format) or self._earlier_slices())
        self.folder.mkdir(0o700 if model else 0o777, exist_ok=True)
        self._lock = locks.open_for_lock(self.folder / "lock", "a+")
        descriptor, at_once = self._lock.fileno(), fcntl.LOCK_EX | fcntl.LOCK_NB
        if not (locked := lock(descriptor, at_once)):
            gc.collect()  # the holder may be a run of ours that Ctrl-C stopped just as it closed
            locked = lock(descriptor, at_once)
        if not locked or locations.inode(descriptor) != locations.inode(self.folder / "lock"):
            self._lock.close()
            raise ValueError(
                f"Another run is writing {self.target}. Wait for it to end, or pass another out."
            )
        self._claimed = True
        if model:
            access.restrict(self.folder, model)

    def room(self) -> float:
        """Return how many bytes of numbers a new array could take."""
        if self.format.compresses:
            return math.inf
        return space.free(self._next_path().parent)

    def require_room(self, nbytes: int, array: StoredArray | None = None) -> None:
        """Raise unless a result of this size fits. `array` holds a part of it already."""
        if self.format.compresses:
            return
        file = self._next_path() if array is None else array.location.path
        copied, again = self.format.publishing_cost()
        self._demand = space.Demand(self.target, file, nbytes * (2 if again else 1), copied)
        demands = [draft._demand for draft in (*self._others, self)]
        space.require(self.folder, [demand for demand in demands if demand is not None])

    def create(self, layout: Layout, grain: Shape) -> StoredArray:
        """Return a new array, which will be written in parts of shape `grain`."""
        from gapless._formats import table

        layout = self.format.storable(layout)
        kind = table.for_draft(self.format, layout)
        return self.adopt(kind.create(self._next_path(), layout, grain, self.target))

    def start_afresh(self) -> None:
        """Claim the folder, and drop what an earlier run left in it."""
        self.require_own()
        self.claim()
        # guard: output-is-written-under-another-name
        self.lasting = False
        self._clear()
        self._deleted.free()

    def adopt(self, address: Address) -> StoredArray:
        """Take on an array that is in the folder."""
        self.arrays.append(address.attach())
        self.addresses.append(address)
        return self.arrays[-1]

    def take_over(self, address: Address) -> StoredArray:
        """Adopt an earlier run's array. A copy that it made while publishing only takes space."""
        for path in self.folder.glob("*.partial"):
            if path != address.path and path.is_file():
                path.unlink()
        return self.adopt(address)

    def shorten(self, array: StoredArray, length: int) -> StoredArray | None:
        return self.format.shorten(array, length)

    def complete(self, array: StoredArray) -> None:
        """Flush the whole result. From now on, a failure to publish does not lose it."""
        self.require_own()
        if self._whole is not array:
            if not array.nbytes and not self.format.may_be_empty:
                raise ValueError(
                    f"The result is empty, of shape {array.shape}, and {self.format.noun} cannot "
                    f"be. Nothing was written to {self.target}. End out in .h5, .zarr or .npy."
                )
            self.format.finish(array)
            disk.run_in_thread(array.sync)
            self._whole = array

    def publish(self, array: StoredArray) -> StoredArray:
        """Give `array` the path. The folder stays until `close`."""
        self.complete(array)
        waited = False
        try:
            deadline = time.monotonic() + _PATIENCE
            # guard: busy-file-is-waited-for
            while self.format.is_busy() and time.monotonic() < deadline:
                waited = True
                time.sleep(_RETRY)
            self._take_path(array)
        except BaseException as error:
            # Ctrl-C drops a result, unless it only ends the wait for a busy file.
            if waited or isinstance(error, Exception):
                for draft in (self, *self._others):
                    # guard: finished-result-outlives-failure-to-publish
                    draft._keep(error)
            raise
        return self.published(Layout(array.shape, array.dtype))

    def published(self, layout: Layout) -> StoredArray:
        from gapless._formats import files

        found = self.format.published(layout)
        if isinstance(found, list):
            return files.open([one.path for one in found])
        as_raw = None if self.format.self_describing else (*layout, 0, "C")
        return files.open_at(found, as_raw, layout.dtype.kind == "b")

    def close(self) -> None:
        """Let go of the folder, and remove it unless it is lasting."""
        # guard: forked-child-spares-draft
        if self.inherited:
            return
        claimed, self._claimed = self._claimed, False
        try:
            self.arrays.clear()
            self._whole, self._others = None, ()
            if not claimed:
                return
            if not self.lasting:
                self._clear()
                (self.folder / "lock").unlink()
        finally:
            if self._lock is not None:
                locks.release(self._lock)
            self._deleted.free()
        # This fails, as it should, if the folder lasts or another run has claimed it.
        with contextlib.suppress(OSError):
            self.folder.rmdir()

    def _ask(self, **changes: Any) -> None:
        request = dataclasses.replace(self.format.request, **changes)
        self.format = self.format.writing(self.target, request)

    def _next_path(self) -> Path:
        if not self.addresses:
            self.start_afresh()
        return self.folder / f"{len(self.addresses)}.partial"

    def _check_target(self) -> bool:
        replaces = target.check(self.format, self.named)
        # guard: live-recording-is-not-replaced
        if recording_lock.is_held(self.place):
            raise ValueError(
                f"A stream is recording in {self.place}, and its later items would be lost. "
                "Wait for it to end, close it, or pass another out."
            )
        return replaces

    def _earlier_slices(self) -> list[Path]:
        """Return the files that a series replaces. Its own `place` is only their pattern."""
        replaced = self.format.replaced(self.target)
        return [path for path in replaced if path != self.place and path.exists()]

    def _refuse_foreign(self) -> None:
        """A name that is the format's default may be one that the user has never seen."""
        path, name = self.target
        # guard: anothers-data-needs-overwrite
        if not self.named and not self._overwrite and self.format.is_foreign():
            raise ValueError(
                f"{path} holds a {name!r} that gapless did not write, among other things. Name "
                f"the result, as in '{path}::result', or pass {option('overwrite', True)} to "
                f"replace {name!r}."
            )
        # guard: stray-file-is-no-slice-to-delete
        if not self._overwrite and (strays := self.format.strays()):
            raise ValueError(
                f"{strays[0]} is no part of a series from 0, but would be taken for a slice of "
                f"{path.name}. Move it, pass another path as out, or pass "
                f"{option('overwrite', True)} to delete all such files."
            )

    def _take_path(self, array: StoredArray) -> None:
        # Two runs that add to one file at once would each keep only their own result.
        with locks.folder_locked(self.target.path.parent):
            self._check_target()
            self._refuse_foreign()
            if self.format.is_folder:
                access.inherit(self.place, array.location.path)
            elif model := access.strictest(self._earlier_slices()):
                access.inherit_each(model, self.folder.glob("*/*"))
            self.format.publish(array, self._replace)
            self._is_published = True
        sync_path(self.place.parent)
        # A result that was copied into its file must not be published again by a run that resumes.
        if (copied := array.location.path).is_file():
            self._deleted.hold(copied, own=True)
            copied.unlink()

    def _replace(self, whole: Path) -> None:
        if all(whole != address.path for address in self.addresses):
            disk.run_in_thread(lambda: sync_path(whole))
        access.inherit(self.place, whole)
        self._deleted.hold(self.place, own=False)
        whole.replace(self.place)

    def _keep(self, error: BaseException) -> None:
        """Spare a whole result that has not got its path, and tell of it in a note on `error`."""
        array = self._whole
        if array is None or self._is_published or not array.location.path.exists():
            return
        path, advice = array.location.path, f"call again with {option('resume', True)}"
        if not self.lasting:
            self.lasting, advice = True, "move it elsewhere before the next run on that path"
            with contextlib.suppress(OSError):
                shutil.rmtree(self._kept, ignore_errors=True)
                path = path.replace(self._kept)
                self.lasting, advice = False, f"call {self._finishing_call(array)}"
        note = f"gapless: the finished result for {self.target} is kept in {path}."
        annotate(error, f"{note} Once the cause is gone, {advice}.")

    def _finishing_call(self, array: StoredArray) -> str:
        source = repr(str(self._kept))
        if not self.format.self_describing:
            source = f"gapless.open({source}, {array.shape}, {array.dtype.str!r})"
        return f"gapless.map(lambda x: x, {source}, out={str(self.target)!r})"

    def _clear(self) -> None:
        spared = ("lock",) if self._is_published else ("lock", self._kept.name)
        # The journal goes first: it must never describe arrays other than its own.
        for path in sorted(self.folder.iterdir(), key=lambda path: path != self.journal):
            if path.name in spared or path.name.startswith(".nfs"):
                continue
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                if path.suffix == ".partial":
                    self._deleted.hold(path, own=True)
                path.unlink()
