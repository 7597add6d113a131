"""Keeps the modules of closed kernels loaded, for the next kernel with the same code.

Driver 580 loses 2.7 KB of host memory with each module that is loaded and unloaded.
"""

import collections
import re
import struct
from typing import Any, NamedTuple

from gapless._devices.gpu import Gpu

MOST_IDLE = 16  # for each card

# The compilers' constants, and ours. The barrier's counter may start where any kernel left it.
_NOT_THE_STEPS = re.compile(
    rb"\$str|__cudart_|_ZN\d+__nv_|_ZN08NumbaEnv|_ZN(\d+_INTERNAL_\w+)?7gapless"
)
_HEADER, _SYMBOL = struct.Struct("<40xQ12xHH"), struct.Struct("<I2xH8xQ")
_SECTION, _SYMBOL_TABLE = struct.Struct("<II16xQQI20x"), 2

_idle: dict[Gpu, list[tuple[bytes, Any]]] = collections.defaultdict(list)


class _Section(NamedTuple):
    name: int
    kind: int
    offset: int
    size: int
    link: int


def take(gpu: Gpu, cubin: bytes) -> Any | None:
    """Return a module of this code that no kernel uses, if one is loaded."""
    idle = _idle[gpu]
    at = next((at for at, (code, _) in enumerate(idle) if code == cubin), None)
    # guard: kernels-share-no-module
    return None if at is None else idle.pop(at)[1]


def retire(gpu: Gpu, cubin: bytes, module: Any) -> Any | None:
    """Take a module whose kernel has gone, and return one to unload, if any."""
    # guard: steps-variables-start-afresh
    if not all(map(_NOT_THE_STEPS.match, variables(cubin))):
        return module
    idle = _idle[gpu]
    idle.append((cubin, module))
    return idle.pop(0)[1] if len(idle) > MOST_IDLE else None


def variables(cubin: bytes) -> list[bytes]:
    """Return the names of what a module has in global memory. A cubin is a 64-bit ELF file."""
    start, count, names = _HEADER.unpack_from(cubin)
    headers = cubin[start : start + count * _SECTION.size]
    sections = list(map(_Section._make, _SECTION.iter_unpack(headers)))

    def text(table: int, offset: int) -> bytes:
        at = sections[table].offset + offset
        return cubin[at : cubin.index(0, at)]

    writable = {n for n, s in enumerate(sections) if text(names, s.name).startswith(b".nv.global")}
    table = next(section for section in sections if section.kind == _SYMBOL_TABLE)
    symbols = _SYMBOL.iter_unpack(cubin[table.offset : table.offset + table.size])
    return [text(table.link, name) for name, home, size in symbols if size and home in writable]
