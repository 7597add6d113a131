"""An HDF5 dataset's filters, as the steps that `_codecs` can undo."""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

from gapless._codecs import coding as steps
from gapless._codecs import host
from gapless._codecs.coding import Coding, Step
from gapless._core.dtypes import travels
from gapless._formats.hdf5.files import library
from gapless._formats.hdf5.numbers import dtype_of, has_same_bytes
from gapless._native.codecs import list_hdf5_chunks

_BLOSC_CODECS = {0: "blosclz", 1: "lz4", 2: "lz4hc", 4: "zlib", 5: "zstd"}
_BLOSC_DEFAULTS = (0, 0, 0, 0, 5, 1, 0)
_BZIP2 = 307


def coding_of(dataset: Any) -> Coding | None:
    """Return how a dataset's chunks are coded, or None if only HDF5 can read them."""
    if not dataset.chunks or not is_verbatim(dataset):
        return None
    found = filter_steps(dataset)
    known = tuple(step for step in found if step is not None)
    if len(known) < len(found) or (found and leaves_edges_raw(dataset)):
        return None
    coding = Coding(dataset.chunks, dtype_of(dataset), known, fill=fill_of(dataset))
    return None if host.obstacle(coding) else coding


def filter_steps(dataset: Any) -> list[Step | None]:
    """Return a step for each filter, and None for one that is not known here."""
    settings, width = dataset.id.get_create_plist(), dataset.id.get_type().get_size()
    filters = map(settings.get_filter, range(settings.get_nfilters()))
    return [_step(number, values, width) for number, _, values, _ in filters]


def plugin_to_try(dataset: Any) -> int | None:
    """Return the place of a filter that is known here and is not part of HDF5.

    It is the first, if the size of what that takes and all later filters are known. Otherwise it
    is the last, which damage to the file would reach first.
    """
    if dataset.dtype.hasobject:  # its chunks have another size in the file
        return None
    found = filter_steps(dataset)
    if ends_with_bzip2(dataset):
        return len(found) - 1
    plugins = steps.Bitshuffle | steps.Blosc | steps.Lz4Blocks | steps.Lzf | steps.Zstd
    if not (places := [place for place, step in enumerate(found) if isinstance(step, plugins)]):
        return None
    return places[0 if None not in found and keep_size(found[: places[0]]) else -1]


def ends_with_bzip2(dataset: Any) -> bool:
    """No step undoes it, but Python's own library can tell whether its stream is sound."""
    settings = dataset.id.get_create_plist()
    count = settings.get_nfilters()
    return bool(count and settings.get_filter(count - 1)[0] == _BZIP2)


def keep_size(some: Sequence[Step | None]) -> bool:
    return all(isinstance(step, steps.Shuffle) for step in some)


def _step(number: int, values: tuple[int, ...], width: int) -> Step | None:
    match number, values:
        case 1, _:
            return steps.Zlib()
        case 2, _:
            return steps.Shuffle(values[0] if values else width)
        case 3, _:
            return steps.Fletcher32()
        case 32000, _:
            return steps.Lzf()
        case 32001, _:
            _, _, _, _, level, shuffle, codec = (*values, *_BLOSC_DEFAULTS[len(values) :])[:7]
            if codec in _BLOSC_CODECS and shuffle < 3:
                return steps.Blosc(_BLOSC_CODECS[codec], level, ("none", "byte", "bit")[shuffle])
        case 32004, _:
            return steps.Lz4Blocks(values[0] if values else 0)
        case 32008, (_, _, size, *rest):
            block, kind, *_ = (*rest, 0, 0)
            return steps.Bitshuffle(
                size, "lz4" if kind == 2 else "zstd" if kind == 3 else None, block
            )
        case 32015, _:
            return steps.Zstd()
    return None


def is_verbatim(dataset: Any) -> bool:
    """HDF5 converts types that NumPy lacks, such as 12-bit integers, as it reads."""
    if not travels(dtype_of(dataset)) or not has_same_bytes(dataset):
        return False
    return bool(dataset.id.get_type() == library().h5t.py_create(dataset.dtype, logical=True))


def plain_offset(dataset: Any) -> int | None:
    """Return where its numbers lie in its file, if HDF5 would hand them over unchanged."""
    if not is_verbatim(dataset) or dataset.external or (offset := dataset.id.get_offset()) is None:
        return None
    return int(offset) if dataset.id.get_storage_size() == dataset.nbytes else None


def fill_of(dataset: Any) -> Any:
    """Return what h5py gives where nothing was written. None stands for zeros."""
    settings, h5d = dataset.id.get_create_plist(), library().h5d
    is_set = settings.fill_value_defined() == h5d.FILL_VALUE_USER_DEFINED
    is_used = dataset.is_virtual or settings.get_fill_time() != h5d.FILL_TIME_NEVER
    return dataset.fillvalue if is_set and is_used and travels(dataset.dtype) else None


def leaves_edges_raw(dataset: Any) -> bool:
    """Chunks that reach past the end may be stored unfiltered, with nothing in their masks."""
    settings = dataset.id.get_create_plist()
    return ask("H5Pget_chunk_opts", settings) != 0


def ask(function: str, handle: Any) -> int:
    """Return the number that a function of HDF5 gives, where h5py has no method for it."""
    answer = ctypes.c_int(-1)
    with library()._objects.phil:
        getattr(_hdf5(), function)(ctypes.c_int64(handle.id), ctypes.byref(answer))
    return answer.value


def listed_chunks(dataset: Any) -> bytes:
    """Do as h5py's `chunk_iter`, which takes microseconds over each chunk."""
    address = ctypes.cast(_hdf5().H5Dchunk_iter, ctypes.c_void_p).value or 0
    with library()._objects.phil:
        return list_hdf5_chunks(address, dataset.id.id, dataset.ndim)


@functools.cache
def _hdf5() -> ctypes.PyDLL:
    return ctypes.PyDLL(library().h5p.__file__)
