"""The zarr package, and what differs among its releases and its arrays."""

import re
from typing import Any

from gapless._core.dtypes import Shape
from gapless._core.errors import MissingExtra
from gapless._core.extras import install_command, require

_OLDEST = (3, 1, 6)


def library() -> Any:
    zarr = require("zarr", "zarr", "A Zarr store")
    release = tuple(map(int, re.findall(r"\d+", zarr.__version__)[:3]))
    if release < _OLDEST:
        raise MissingExtra(
            f"zarr {zarr.__version__} is too old: releases before {'.'.join(map(str, _OLDEST))} "
            f"can read and write wrong numbers. Run: {install_command('zarr')}"
        )
    return zarr


def regular_chunks(array: Any) -> Shape | None:
    try:
        return tuple(array.chunks)
    except NotImplementedError:  # they are of several sizes
        return None
