"""What a trace keeps of one call of a verb. Times are seconds on `time.perf_counter`'s clock."""

from dataclasses import dataclass, field
from typing import NamedTuple

from gapless._core.spans import STAGES

ISSUE = "issue"
"""On a card, the calling thread's time in `fn` and in launching decoders.

"compute" and "decode" are then the stream's.
"""

LANES = (*STAGES[:3], ISSUE, *STAGES[3:])


class Span(NamedTuple):
    lane: str
    item: int
    start: float
    end: float
    nbytes: int = 0


@dataclass(frozen=True)
class Cutting:
    """How `map` or `reduce` cut its arrays. Lists have an entry for each axis that is cut."""

    chunks: int
    chunk_bytes: int
    chunk: list[int]
    lengths: list[int]
    storage_chunks: list[list[int]]  # of each input that has them
    units: list[int] = field(default_factory=list)  # what `scale` and `multiple_of` ask for


@dataclass(frozen=True)
class RunLog:
    """The totals cover the whole run, even where `spans` holds only its end."""

    verb: str
    device: str
    depth: int
    start: float
    end: float
    workers: dict[str, int] = field(default_factory=dict)
    cutting: Cutting | None = None
    items: int = 0
    busy: dict[str, float] = field(default_factory=dict)
    nbytes: dict[str, int] = field(default_factory=dict)
    waits: int = 0
    """Calls of `fn` that took long and left the GPU with nothing to do."""
    waited: float = 0.0
    gil: dict[str, float] = field(default_factory=dict)
    """Time for which each stage kept the GIL from a thread that wanted it."""
    forgotten: int = 0
    """Spans that made room for later ones."""
    batched: int = 0
    """With `batch`, how many of the user's items there were. `items` then counts batches."""
    graph: bool = False
    spans: list[Span] = field(default_factory=list)
    why_host: str | None = None
    """Why compressed chunks were not decoded on the card."""
    live: bool = False
    """Whether its items come by themselves, so that the wait for one is no part of `read`."""
    refills: bool = False
    """Whether its source refills a buffer inside an object, and so waited for each item."""

    @property
    def wall(self) -> float:
        return self.end - self.start

    @property
    def decodes_on_card(self) -> bool:
        """Whether decoding takes turns with `fn` on the stream. On the host it has workers."""
        return ISSUE in self.busy and bool(self.workers) and "decode" not in self.workers

    @property
    def title(self) -> str:
        return f"{self.verb} on {self.device}" + (", the plain loop" if self.depth == 1 else "")
