"""The item, and the source that yields its value."""

import abc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from gapless._core.current import Place
from gapless._devices.views import Host
from gapless._native import Transfer, Wakeup

NEEDS_A_LOOP = (
    "The source is an async iterable, which only its event loop can read. "
    "Take the results with `async for`."
)


class Item:
    """An index and a value, a skip or an error. Errors travel in order, like values."""

    __slots__ = (
        "checks", "coded", "error", "foreign", "index", "link", "nbytes", "needs", "owned", "place",
        "received", "stream", "targets", "tensors", "transfers", "value", "written",
    )  # fmt: skip
    checks: list[Callable[[], None]]
    """Set as it is decoded. Once its `needs` have ended, these raise if that went wrong."""
    received: float
    """When it was read, where a batch waits only so long."""

    def __init__(
        self, index: int, value: Any, place: Place | None = None, link: Any = None
    ) -> None:
        self.index, self.value, self.place = index, value, place
        self.link = link  # the `Link` that carries it
        self.error: BaseException | None = None
        # What must end before the next stage may look at the item.
        self.needs: list[Transfer] = []
        # Its copies, each with its stage. All have ended when the item leaves the line.
        self.transfers: list[tuple[str, Transfer]] = []
        # Whether the arrays in `value` are out of the user's reach, and laid out as `fn` wants.
        self.owned = False
        self.tensors = False  # whether the user gave any as a tensor
        self.foreign = False  # whether it holds GPU arrays that another thread made
        self.coded = False  # whether it has leaves to decode, or a decoding to check
        self.written = False  # whether the writer's thread has been given it
        self.nbytes = 0  # of device memory
        self.stream = 0  # the compute stream on which its blocks were allocated
        self.targets: Sequence[Host | None] | None = None  # where the sink wants its arrays

    def forget(self) -> None:
        """Let go of all that it holds, once its line has closed."""
        self.value, self.transfers, self.needs, self.targets = None, [], [], None
        # Its frames lead back here. That cycle would keep what `fn` had allocated from a retry.
        # guard: caught-error-holds-no-memory
        self.error = None

    def describe(self) -> str:
        """Name it in an error's note."""
        if hasattr(self.place, "describe"):  # it holds many of the user's items
            return str(self.place.describe())  # type: ignore[union-attr]
        place = "" if self.place is None else f" (from {self.place.start} to {self.place.stop})"
        return f"item {self.index}{place}"


@dataclass
class Counts:
    # Written by whichever thread reads
    received: int = 0
    skipped_early: int = 0
    dropped: int = 0
    # Written by the calling thread
    delivered: int = 0
    skipped: int = 0
    passed: int = 0
    """The items before this index have been delivered, skipped or dropped."""
    returned: int = 0
    """Those that the source took back as the line closed."""
    # Between the line and a source that reads ahead by itself, through any that wraps it
    unpaced: bool = False
    """The line has found that the source refills nothing, so that may run ahead."""
    follows_a_pace: bool = False
    """The source is a stream whose own source may refill."""
    refuse: Callable[[BaseException], None] = lambda error: None
    """Gives up the items in flight. Any thread may call it."""

    def first_in_flight(self) -> int:
        # `passed` stands still while the caller takes the results of a batch.
        return max(self.passed, self.delivered + self.skipped)


class Source(abc.ABC):
    """Yields the values of items."""

    first = 0
    """The index of the first item."""
    blocks = False
    """`read` may take long, so it gets a thread of its own."""
    tied = False
    """`read` must run on the calling thread."""
    stable = False
    """What `read` and `load` return is not refilled afterwards, so it needs no snapshot."""
    owned = False
    """Also, its arrays are C-contiguous and in native byte order, and no user can reach them."""
    pulled = False
    """The user's code makes each value during `read`, so it refills nothing between two."""
    loaders = 0
    """Threads for `load`. With none, it runs where `read` does."""
    load: Callable[[Any], Any] | None = None
    """The slow half of reading, where a source can split it off: `load(read(wakeup))`."""
    live = False
    """Values arrive by themselves, through native transfers, of which `receipt` is the last."""
    receipt: Transfer | None = None
    packs = False
    """Stacking its values takes long, so that gets a thread of its own."""
    counts: Counts
    """Its line's, from the first `read` on."""
    forget: Callable[[int], None] | None = None
    """Takes the index of an item that is dropped or skipped ahead of its turn."""
    awaited = False
    """Its values come from an event loop, which a blocking wait for them would stop."""
    in_files: Any = None
    """The path or the operand that it reads, if it is known to read one."""
    tasks: Sequence[Any] = ()
    """What it runs on that loop. `stop` cancels them."""

    @abc.abstractmethod
    def read(self, wakeup: Wakeup) -> Any:
        """Return the next value, or END, or PENDING if `wakeup` will fire when there is more."""

    def require_finished(self) -> None:  # noqa: B027
        """After the last result: raise if the plain loop would now have found more."""

    def place(self, value: Any) -> Place | None:
        """Return where in the input `load` will find the value that `read` gave."""
        return None

    def stop(self) -> None:  # noqa: B027
        """End a `read` that is waiting. Called as the line closes, on any thread, maybe twice."""

    def close(self) -> None:  # noqa: B027
        """Called once, on the thread that reads."""

    def release(self) -> None:  # noqa: B027
        """Called once the line's threads have ended or been left behind, and `counts` is final."""
