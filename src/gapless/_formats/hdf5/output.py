"""Writing HDF5. A result is made in a file of its own, then joined with what the path held."""

import contextlib
import functools
import io
from collections.abc import Collection, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from gapless._core.dtypes import Layout, Shape
from gapless._core.extras import require
from gapless._core.sizes import MIB
from gapless._formats.appender import Appender
from gapless._formats.boxes import whole_box
from gapless._formats.encoded import EncodedDraft
from gapless._formats.format import Address, FileFormat, PublishingCost, Replace
from gapless._formats.hdf5 import in_place as hdf5_in_place
from gapless._formats.hdf5 import labels as hdf5_labels
from gapless._formats.hdf5.appender import Hdf5Appender, refuse_to_lose
from gapless._formats.hdf5.chunks import CHUNK, Hdf5Chunks, changing, filters
from gapless._formats.hdf5.files import flush, identity, is_hdf5, library, open_file
from gapless._formats.hdf5.reading import ReadableHdf5
from gapless._formats.hdf5.writers import require_no_writer
from gapless._formats.locations import DRAFT_SUFFIX, Location
from gapless._formats.plain import copy_bytes, sync_in_steps
from gapless._formats.request import COMPRESSIONS
from gapless._formats.storage_chunks import storage_chunks
from gapless._formats.stored import StoredArray, cells
from gapless._formats.versions import version

_LARGEST_CHUNK = 2**31 - 1
_COPYING_STEP = 64 * MIB


class Hdf5(ReadableHdf5):
    named_results, default_name, grows = True, "data", True
    other_targets = "another path, or another dataset of that file"
    options = ("chunks", "axes", "spacing", "attrs")
    compressions: tuple[str, ...] = COMPRESSIONS
    file_options: Mapping[str, Any] = {}  # h5py's, for a new file

    def prepare(self) -> None:
        request = self.request
        library()
        self.compresses = request.codec is not None
        if request.codec or request.chunks:
            require("imagecodecs", "hdf5", "Encoding chunks")
            filters(request.codec)
        if request.attrs:
            with library().File(io.BytesIO(), "w", **self.file_options) as file:
                self.try_attributes(file)

    def while_read(self, paths: Collection[Path]) -> AbstractContextManager[None]:
        return hdf5_in_place.reading(paths)

    def try_attributes(self, file: Any) -> None:
        hdf5_labels.write_attributes(file.attrs, self.request.attrs)

    def check_target(self) -> bool:
        path, name, dataset = self.target.path, str(self.target.name), library().Dataset
        if not is_hdf5(path):
            return path.exists()
        with _open_alone(path) as file:
            parts = name.split("/")
            for count in range(1, len(parts) + 1):
                reached = "/".join(parts[:count])
                node = file.get(reached)
                if node is None:
                    return False
                if isinstance(node, dataset) != (reached == name):
                    kind = "a group" if reached == name else "a dataset"
                    raise ValueError(
                        f"{path}::{reached} is {kind}, so {name!r} cannot be written. "
                        "Name another dataset."
                    )
                if reached != name and node.file != file:
                    raise ValueError(
                        f"{path}::{reached} is a link to {node.file.filename}. "
                        "Name that file as out."
                    )
            # guard: scale-in-use-is-not-replaced
            if _is_last_link(file, name) and len(file[name].attrs.get("REFERENCE_LIST", ())):
                raise ValueError(
                    f"{self.target} is a dimension of other datasets, which would lose it. "
                    "Name another dataset, or remove that one first."
                )
        return True

    def can_add_to(self, file: Path) -> bool:
        return is_hdf5(file)

    def is_foreign(self) -> bool:
        if not is_hdf5(self.target.path):
            return False
        name = str(self.target.name)
        with open_file(self.target.path) as file:
            if file.get(name, getlink=True) is None or _holds_only(file, name):
                return False
            return not hdf5_labels.is_marked(file, name, hdf5_labels.RESULT)

    def is_busy(self) -> bool:
        """It could be opened at the start. A writer that takes no lock makes it look damaged."""
        try:
            if is_hdf5(self.target.path):
                _open_alone(self.target.path).close()
        except ValueError:
            return True
        return False

    def publishing_cost(self) -> PublishingCost:
        path = self.target.path
        if not is_hdf5(path):
            return PublishingCost(0, False)
        if not self.is_busy():
            with open_file(path) as file:
                if file.mode != "r" or self.replaces_all(file):
                    return PublishingCost(0, file.mode != "r")
            probe = functools.partial(_add_nothing, name=str(self.target.name))
            if self._suits_place(0) and hdf5_in_place.apply(path, probe, path.parent, False):
                return PublishingCost(0, True)
        return PublishingCost(path.stat().st_size, True)

    def companions(self) -> list[Path]:
        return [self.target.path]

    def replaces_all(self, file: Any) -> bool:
        """Tell whether nothing in the target's file is to outlast the dataset that is replaced."""
        # guard: scale-that-is-an-input-stays
        return not self.request.kept and _holds_only(file, str(self.target.name))

    def spares(self, target: Location, array: Hashable, /) -> bool:
        with open_file(target.path) as file:
            dataset = file.get(target.name)
            return dataset is None or identity(dataset) != array

    def create(self, path: Path, layout: Layout, grain: Shape, target: Location) -> Address:
        chunks = self.chunks_for(layout, grain)
        with changing(path, "x", layout.nbytes, **self.file_options) as file:
            dataset = self.declare(file, str(target.name), layout, chunks)
            offset = None if chunks else int(dataset.id.get_offset()) if layout.nbytes else 0
        return Address(self, path, offset, layout)

    def declare(self, file: Any, name: str, layout: Layout, chunks: Shape | None) -> Any:
        """Make the result's dataset in an open file, with all but its values."""
        dataset = file.create_dataset(name, *layout, **self.dataset_options(chunks))
        hdf5_labels.label(dataset, self.request.metadata(layout.shape, dtype=layout.dtype))
        hdf5_labels.mark(dataset, hdf5_labels.RESULT)
        return dataset

    def dataset_options(self, chunks: Shape | None) -> dict[str, Any]:
        if chunks:
            return {"chunks": chunks, "track_times": False, **filters(self.request.codec)}
        h5py = library()
        settings = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        settings.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
        settings.set_fill_time(h5py.h5d.FILL_TIME_NEVER)
        return {"dcpl": settings, "track_times": False}

    def attach(self, address: Address, shared: bool) -> StoredArray:
        if address.offset is not None:
            return super().attach(address, shared)
        name, request = str(self.target.name), self.request
        opener = functools.partial(Hdf5Chunks, name=name, compression=request.codec)
        return EncodedDraft(address.path, address.layout, opener, request.journalled)

    def appender(self, writers: Sequence[FileFormat], named: bool) -> Appender:
        path, names = self.target.path, [str(writer.target.name) for writer in writers]
        if named and is_hdf5(path):
            refuse_to_lose(path, names)
        return Hdf5Appender(path, names, [writer.request for writer in writers])

    def finish(self, array: StoredArray) -> None:
        if isinstance(array, EncodedDraft):
            array.finish()

    def publish(self, array: StoredArray, replace: Replace) -> None:
        path, name, draft = self.target.path, str(self.target.name), array.location.path
        if not is_hdf5(path):
            replace(draft)
            return
        add = functools.partial(self._add, array, name=name)
        if self._suits_place(draft.stat().st_size) and hdf5_in_place.apply(path, add, draft.parent):
            return
        # While it is open, its lock keeps out a writer, whose changes the copy would lack.
        before = version(path)
        with _open_alone(path) as old:
            if old.mode != "r":
                self._add_to_open_file(array, old, name)
                return
            whole = draft if self.replaces_all(old) else self._merge(array)
            if whole != draft:
                sync_in_steps(whole)  # now, so that little time is left after the last look
            # guard: file-written-during-its-copy-stays
            if version(path) != before:
                raise ValueError(
                    f"Another program wrote to {path} while {name!r} was being added, and its "
                    "changes would be lost. Add the result when nothing else writes to the file."
                )
            replace(whole)

    def chunks_for(self, layout: Layout, grain: Shape) -> Shape | None:
        asked = self.request.chunks_for(layout.shape)
        if not layout.nbytes or not (asked or self.compresses):
            return None
        # HDF5 takes no chunk that is longer than its dataset.
        chunks = tuple(map(min, asked or storage_chunks(layout, grain, CHUNK), layout.shape))
        if Layout(chunks, layout.dtype).nbytes > _LARGEST_CHUNK:
            raise ValueError(f"chunks={asked} of {layout.dtype} take 2 GiB or more. Pass smaller.")
        return chunks

    def _suits_place(self, nbytes: int) -> bool:
        """A dataset that is replaced would give its bytes to the new one."""
        path, name = self.target.path, str(self.target.name)
        if not hdf5_in_place.is_worthwhile(path, nbytes):
            return False
        with open_file(path) as file:
            return file.get(name, getlink=True) is None and not file.userblock_size

    def _merge(self, result: StoredArray) -> Path:
        """Return a copy of the target's file that has the result.

        HDF5 has no journal, so a kill in the middle of a change can ruin the whole file.
        """
        path, name = self.target.path, str(self.target.name)
        spare = result.location.path.with_name("merged.partial")
        with path.open("rb") as source, spare.open("wb") as copy:
            copy_bytes(source.fileno(), 0, copy.fileno(), 0, path.stat().st_size)
        with changing(spare, "r+", result.nbytes) as file:
            unlink(file, name)
            dataset = self.declare(file, name, Layout(result.shape, result.dtype), result.chunks)
            offset, span = dataset.id.get_offset(), result.span
            if offset is None or span is None:
                self._fill(dataset, result)
                return spare
        with spare.open("r+b") as copy:
            copy_bytes(span.file.fileno(), span.offset, copy.fileno(), offset, span.nbytes)
        return spare

    def _add_to_open_file(self, result: StoredArray, file: Any, name: str) -> None:
        """The caller is writing to the file, and would go on writing to one that was replaced."""
        partial = name + DRAFT_SUFFIX
        unlink(file, partial)
        self._add(result, file, partial)
        unlink(file, name)
        file.move(partial, name)
        flush(file[name])

    def _add(self, result: StoredArray, file: Any, name: str) -> None:
        layout = Layout(result.shape, result.dtype)
        self._fill(self.declare(file, name, layout, result.chunks), result)

    def _fill(self, dataset: Any, result: StoredArray) -> None:
        everything = whole_box(result.shape)
        if result.chunks is None:
            step = storage_chunks(Layout(result.shape, result.dtype), result.shape, _COPYING_STEP)
            for cell in cells(everything, step):
                dataset[cell.in_box] = result[cell.in_box]
            return
        with open_file(result.location.path) as draft:
            source = draft[self.target.name]
            growing = [axis for axis, most in enumerate(dataset.maxshape) if most is None]
            for cell in cells(everything, result.chunks):
                # The draft's chunk ends in zeros, which would show once the dataset has grown.
                # guard: last-chunk-ends-in-the-fill-value
                if any(cell.in_chunk[axis].stop < result.chunks[axis] for axis in growing):
                    dataset[cell.in_box] = source[cell.in_box]
                    continue
                corner = tuple(part.start for part in cell.in_box)
                dataset.id.write_direct_chunk(corner, source.id.read_direct_chunk(corner)[1])


def _open_alone(path: Path) -> Any:
    """Open a file that no other program is writing. The caller may be."""
    with contextlib.ExitStack() as closing:
        file = closing.enter_context(open_file(path))
        if file.mode == "r":
            require_no_writer(path)
        closing.pop_all()
    return file


def _holds_only(file: Any, name: str) -> bool:
    """Tell whether a file has nothing but this dataset, and the scales that came with it."""
    node, dataset = file, file.get(name)
    for part in name.split("/"):
        if not isinstance(node, library().Group) or set(node.attrs) - {"_NCProperties"}:
            return False
        others = (one for one in node if one != part)
        if part not in list(node) or not all(
            hdf5_labels.came_with(dataset, node, one) for one in others
        ):
            return False
        node = node.get(part)
    return not file.userblock_size


def _add_nothing(file: Any, name: str) -> None:
    file.create_dataset(name, (0,), "u1")


def unlink(file: Any, name: str) -> None:
    if file.get(name, getlink=True) is None:
        return
    if _is_last_link(file, name):
        hdf5_labels.detach_scales(file[name])
    del file[name]


def _is_last_link(file: Any, name: str) -> bool:
    is_hard = isinstance(file.get(name, getlink=True), library().HardLink)
    return is_hard and library().h5o.get_info(file[name].id).rc == 1
