"""One entry of the lists."""

from typing import NamedTuple

PROTOCOL = "persistent/test_protocol"
# For mutants that hang, and then hang again as their test cleans up.
IMPATIENT = ("--timeout=15", "--timeout-method=thread")


class Point(NamedTuple):
    name: str
    path: str
    text: str
    """Occurs once in the file."""
    disabled: str
    tests: tuple[str, ...]
    """Arguments of pytest: a few tests, of which one must fail without this point."""

    @property
    def needs_build(self) -> bool:
        # The protocol's tests compile what they run.
        return not self.path.endswith(".py") and PROTOCOL not in self.tests[0]


def within(path: str, *rows: tuple[str, str, str, tuple[str, ...]]) -> list[Point]:
    return [Point(name, path, *rest) for name, *rest in rows]


def among(file: str, *options: str, never: str = "cuda"):
    return lambda words: (f"tests/{file}.py", "-k", f"({words}) and not ({never})", *options)
