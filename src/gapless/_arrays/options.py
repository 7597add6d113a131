"""The options of a call of `map` or `reduce`, just as they were given."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

from gapless._core.sizes import MIB

# Of "auto". Large chunks spread the cost of Python; many shorten the line's filling and draining.
SMALLEST_CHUNK, LARGEST_CHUNK = 16 * MIB, 64 * MIB


@dataclass(frozen=True, eq=False)
class MapOptions:
    """`map` describes each, and whatever uses one checks it. `reduce` takes some of them."""

    axis: Any = 0
    chunk: Any = "auto"
    multiple_of: Any = 1
    halo: Any = 0
    boundary: Any = None
    tail: Any = "short"
    crop: Any = True
    scale: Any = None
    out: Any = None
    out_axis: Any = None
    batch: Any = None
    blend: Any = None
    finish: Any = None
    graph: Any = False
    memory: Any = None
    progress: Any = "auto"
    resume: Any = False
    overwrite: Any = False
    cluster: Any = None
    before: Any = None
    after: Any = None
    workers: Any = 1
    depth: Any = None
    using: Any = None
    device: Any = "auto"

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> Self:
        """Pick the options out of a verb's arguments."""
        return cls(**{name: arguments[name] for name in DEFAULTS if name in arguments})


DEFAULTS = {field.name: field.default for field in fields(MapOptions)}
