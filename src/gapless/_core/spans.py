"""How the engine tells a trace what it does, without knowing what a trace is."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from gapless._native import Context, Transfer

STAGES = ("read", "before", "upload", "compute", "download", "after", "write", "consumer")


@dataclass(frozen=True)
class Run:
    """One call of a verb."""

    verb: str
    device: str
    context: Context | None  # None on the CPU
    depth: int
    workers: dict[str, int]  # threads of each host stage
    facts: dict[str, Any] = field(default_factory=dict)  # the verb's own, such as its chunk


class Observer(Protocol):
    """Is told of one run. Any of the run's threads may call it."""

    def enter(self, stage: str, item: int, stream: int | None = None) -> Any:
        """This thread starts on a stage. `stream` is given where that queues device work."""

    def leave(self, entered: Any) -> None:
        """The stage for which `enter` returned `entered` is through."""

    def transfer(self, stage: str, item: int, transfer: Transfer) -> None:
        """A copy has ended. A direct one has timed events; others have times on the host."""

    def close(self) -> None:
        """The run has ended."""


observe: Callable[[Run], Observer] | None = None
"""Set while a trace is recording. The engine reads it once, as a run starts."""
