"""What a format must say and do. `table.py` lists the formats."""

import abc
import copy
import dataclasses
from collections.abc import Callable, Collection, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, Self

from gapless._core.dtypes import DType, Layout, Shape, opaque_name
from gapless._core.spelling import option
from gapless._formats.appender import Appender
from gapless._formats.locations import Location, starts_with
from gapless._formats.plain import FileArray, open_shared
from gapless._formats.request import Request
from gapless._formats.stored import StoredArray, Wrapped

Replace = Callable[[Path], None]


class Address(NamedTuple):
    """Where an array of a draft lies. With this, any process can write to it."""

    format: "FileFormat"
    path: Path
    offset: int | None  # None: its numbers do not lie in one file as they are
    layout: Layout

    def attach(self, shared: bool = False) -> StoredArray:
        """`shared` says that other processes write other chunks at the same time."""
        return self.format.attach(self, shared)


class PublishingCost(NamedTuple):
    """The space that `publish` takes, besides that of the draft."""

    copied: int  # bytes, of the file that a result joins
    copies_result: bool


class FileFormat(abc.ABC):
    """All that is known about one format. The defaults suit one file that holds one array."""

    noun: str  # as in "x.npy is not a .npy file"
    suffixes: tuple[str, ...]
    signatures: tuple[bytes, ...] = ()
    named_arrays = False  # it is read as "file::name"
    is_written = True
    named_results = False  # it is written so too
    grows = False  # it has an `appender`
    default_name: str | None = None  # of a result that is given none
    many_writers = False  # a cluster may write it
    is_folder = False
    has_side_files = False  # so other files in a folder of these are no part of the array
    compresses = False  # so the size of a result on the disk is not known ahead
    self_describing = True  # it says its own shape and dtype
    other_targets = "another path"  # what to pass in place of an `out` that is an input
    options: tuple[str, ...] = ()  # of `gapless.output`, that it has a use for
    keeps_angles = False  # between axes that are skewed
    may_be_empty = True  # an axis may have length 0
    compressions: tuple[str, ...] = ()

    target: Location
    request = Request()
    """With `target`, set in the copy that `writing` returns."""

    def recognises(self, path: Path) -> bool:
        """Tell by what `path` holds, not by its suffix."""
        return starts_with(path, self.signatures)

    def accepts(self, path: Path) -> bool:
        """Tell whether to open a file that has this format's suffix, which is evidence too."""
        return self.recognises(path)

    @abc.abstractmethod
    def open(self, location: Location) -> StoredArray: ...

    def open_member(self, location: Location) -> StoredArray:
        """Open one of several files that are joined."""
        return self.open(location)

    def set_of(self, path: Path) -> set[str]:
        """Return the names of the files that this one says it makes a set with, its own too."""
        return set()

    def has_sources(self, location: Location) -> bool:
        """Tell whether this array's values lie in other arrays or files."""
        return False

    def wrap(self, array: Any, written: bool) -> Wrapped | None:
        """Return None unless `array` is an object of this format's own library."""
        return None

    def expect_threads(self, arrays: Collection[Any]) -> None:
        """Make those that are objects of this format's library safe to use beside other threads."""
        return

    def while_read(self, paths: Collection[Path]) -> AbstractContextManager[None]:
        """Keep other runs from changing those of `paths` that have this format in place."""
        return nullcontext()

    def claims(self, target: Location) -> bool:
        """Tell whether this writes a path that has the suffix of the format that it subclasses."""
        return False

    def writing(self, target: Location, request: Request) -> Self:
        """Return a copy that writes one result as asked. Raise if this format cannot."""
        for name, value in request.given.items():
            # guard: option-that-format-lacks-is-refused
            if name == "compression" and value not in (None, *self.compressions):
                known = ", ".join(map(repr, (None, *self.compressions)))
                raise ValueError(
                    f"{target} would be {self.noun}, which cannot have {option(name, value)}. "
                    f"Pass one of {known}, or an out that ends in .h5 or .zarr."
                )
            if name not in ("compression", *self.options):
                raise ValueError(
                    f"{target} would be {self.noun}, which has no place for {option(name)}. "
                    "Leave that out, or end out in .h5 or .zarr."
                )
        # guard: skewed-spacing-needs-its-angles
        if request.carried and not self.keeps_angles:
            request = dataclasses.replace(request, carried=request.carried.at_right_angles())
        writer = copy.copy(self)
        writer.target, writer.request = target, request
        writer.prepare()
        return writer

    def prepare(self) -> None:  # noqa: B027
        """Adapt to `request`. Raise if a library is missing, or no result could be stored so."""

    def storage_chunk(self, ndim: int) -> Shape | None:
        """Return the storage chunk that was asked for, if it suits a result of this rank."""
        chunks = self.request.chunks
        return chunks if chunks and len(chunks) == ndim else None

    def place(self) -> Path:
        """Return the file or folder that a result replaces."""
        return self.target.path

    def replaced(self, target: Location) -> list[Path]:
        """Return all the files or folders that a result replaces."""
        return [self.place()]

    def companions(self) -> list[Path]:
        """Return the files or folders whose coordinates may go with the array that is replaced."""
        return []

    def may_write(self, other: Location) -> bool:
        """Tell whether a result could take the place of one at that target, or of what holds it."""
        mine, theirs = (one.path / (one.name or "") for one in (self.target, other))
        return mine.is_relative_to(theirs)

    def check_target(self) -> bool:
        """Tell whether a result would replace something. Raise if it could not be written."""
        return self.target.path.exists()

    def can_add_to(self, file: Path) -> bool:
        """Tell whether a named result can join what this file holds."""
        return self.recognises(file)

    def is_foreign(self) -> bool:
        """Tell whether the target is an array that gapless did not write, beside other things."""
        return False

    def strays(self) -> list[Path]:
        """Return those of the files to be replaced that no earlier result seems to have left."""
        return []

    def is_busy(self) -> bool:
        """Tell whether another program keeps a result from joining the file just now."""
        return False

    def publishing_cost(self) -> PublishingCost:
        return PublishingCost(0, False)

    def spares(self, target: Location, identity: Hashable, /) -> bool:
        """Tell whether a result leaves this array as it is, though both are in one `place`."""
        return False

    def storable(self, layout: Layout) -> Layout:
        """Return the layout in which this format stores a result."""
        if layout.dtype.kind not in "biufc":
            raise TypeError(
                f"A result of dtype {opaque_name(layout.dtype) or layout.dtype} cannot be stored "
                f"in {self.target}. Convert it in fn, to float32 for one."
            )
        return Layout(layout.shape, self.stored_dtype(layout.dtype))

    def stored_dtype(self, dtype: DType) -> DType:
        """Return a dtype that holds every value of this one. Raise if the format has none."""
        return dtype

    def refuse_dtype(self, dtype: DType, instead: str) -> NoReturn:
        raise TypeError(
            f"{self.target} would be {self.noun}, which cannot hold a result of dtype {dtype}. "
            f"Convert it in fn, to {instead}, or end out in .h5 or .zarr."
        )

    def create(self, path: Path, layout: Layout, grain: Shape, target: Location) -> Address:
        """Make room at `path` for `target`'s array, which is written in parts of shape `grain`."""
        raise NotImplementedError

    def attach(self, address: Address, shared: bool) -> StoredArray:
        assert address.offset is not None
        # guard: hosts-write-only-their-own-bytes
        file = open_shared(address.path) if shared else address.path.open("r+b", buffering=0)
        array = FileArray(Location(address.path), file, address.offset, address.layout)
        array.shared = shared
        return array

    def address_of(self, path: Path) -> Address:
        """Return what `create` returned to another process."""
        array = self.open(Location(path))
        offset = None if array.span is None else array.span.offset
        return Address(self, path, offset, Layout(array.shape, array.dtype))

    def appender(self, writers: Sequence["FileFormat"], named: bool) -> Appender:
        """Return what records a stream in these targets of one `place`.

        `named` says that the user gave their names, and so may not mean all of the file.
        """
        raise NotImplementedError

    def shorten(self, array: Any, length: int) -> StoredArray | None:
        """Cut an attached array along its first axis. Return None if that needs a copy."""
        return None

    def finish(self, array: Any) -> None:  # noqa: B027
        """Write what had to wait for all of an attached array's values. This may be done again."""

    def recover(self, path: Path) -> None:  # noqa: B027
        """Mend what a run left that was killed while it published the draft at `path`."""

    def published(self, layout: Layout) -> Location | list[Location]:
        """Return what to open for a result that has been published."""
        return self.target

    def publish(self, array: Any, replace: Replace) -> None:
        """Make an attached array the target. `replace` puts a file in its `place` in one step."""
        replace(array.location.path)
