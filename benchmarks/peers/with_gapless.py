"""gapless, as it comes: no setting is tried."""

import gapless as gl
from benchmarks.peers import Work
from gapless._core.dtypes import Array

SETTINGS: list[dict[str, int]] = [{}]


def prepare(x: Array, y: Array) -> Work:
    return lambda: gl.map(lambda chunk: chunk * 2, x, out=y, device="cuda")
