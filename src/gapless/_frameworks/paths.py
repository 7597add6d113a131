"""How far code looks into a variable before it uses it: `image.shape` needs none of the pixels."""

import collections
import dis
import functools
from collections.abc import Iterator, Mapping
from types import CodeType, ModuleType, WrapperDescriptorType
from typing import Any, NamedTuple

from gapless._frameworks.code import is_library

Step = str | tuple[Any]
"""The name of an attribute, or a constant key in a tuple."""
Path = tuple[Step, ...]
Paths = Mapping[str, frozenset[Path]]
"""By the name of a variable or an attribute."""

WHOLE: frozenset[Path] = frozenset({()})

_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_DESCRIPTIONS = ("shape", "dtype", "ndim", "size", "nbytes", "itemsize", "chunks", "device")
_METADATA = ("attrs", "sizes")  # properties that lead away from the data


class End(NamedTuple):
    value: Any
    """What the code gets hold of."""
    passed: list[Any]
    """The containers, and the dicts of the objects, in which it has looked on the way."""
    is_described: bool = False
    """Whether it only asks for the shape of this array, or the like."""


@functools.lru_cache(maxsize=1024)
def paths_in(code: CodeType) -> Paths:
    """Return those of the code, with the functions that are defined inside it."""
    found = collections.defaultdict(set)
    for name, path in _uses(code):
        found[name].add(path)
    return {name: frozenset(paths) for name, paths in found.items()}


def _uses(code: CodeType) -> Iterator[tuple[str, Path]]:
    """Yield each name that the code loads or stores, with the look-ups that directly follow."""
    instructions = [one for one in dis.get_instructions(code) if one.opname != "EXTENDED_ARG"]
    at = 0
    while at < len(instructions):
        first, steps, stop = instructions[at], *_steps(instructions, at + 1)
        if at and _is_len(instructions[at - 1], instructions[stop : stop + 1]):
            steps.append("shape")
        is_variable = first.opcode in dis.hasfree and first.opname.endswith("DEREF")
        chain = [first.argval if first.opcode in dis.hasname or is_variable else None, *steps]
        for number, name in enumerate(chain):
            if isinstance(name, str):
                yield name, tuple(steps[number:])
        at = stop
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _uses(inner)


def follow(value: Any, path: Path) -> End:
    """Go along a path for as long as each step is a plain look-up, which runs no user's code."""
    if not path:
        return End(value, [])
    step, kind, rest = path[0], type(value), path[1:]
    is_librarys = isinstance(step, str) and hasattr(kind, step) and is_library(kind.__module__)
    # guard: to-ask-for-a-shape-is-no-use
    if is_librarys and step in _DESCRIPTIONS and hasattr(kind, "shape"):
        return End(value, [], is_described=True)
    try:
        if is_librarys and step in _METADATA and not isinstance(rest[0], str):
            holder, step, rest = getattr(value, str(step)), rest[0], rest[1:]
        else:
            holder = _holder(value, step)
        end = follow(holder[step if isinstance(step, str) else step[0]], rest)
    except Exception:
        return End(value, [])  # a library's property may raise anything
    return end._replace(passed=[holder, *end.passed])


def _holder(value: Any, step: Step) -> Any:
    """Return what has the entry for this step, if that is a plain look-up."""
    kind = type(value)
    if not isinstance(step, str):
        return value if kind in (dict, list, tuple) else None
    is_plain = isinstance(kind.__getattribute__, WrapperDescriptorType) and kind.__dictoffset__
    is_own = not (issubclass(kind, type | ModuleType) or hasattr(kind, step))
    return vars(value) if is_plain and is_own else None


def _steps(instructions: list[dis.Instruction], at: int) -> tuple[list[Step], int]:
    """Return the look-ups from here on, and where they stop."""
    steps: list[Step] = []
    while at + 1 < len(instructions):
        this, then = instructions[at : at + 2]
        if this.opname in _ATTRIBUTES:
            steps.append(this.argval)
            at += 1
        elif _is_key(this) and (then.opname == "BINARY_SUBSCR" or then.argrepr == "[]"):
            steps.append((this.argval,))
            at += 2
        else:
            break
    return steps, at


def _is_key(instruction: dis.Instruction) -> bool:
    is_constant = instruction.opname in ("LOAD_CONST", "LOAD_SMALL_INT")
    return is_constant and isinstance(instruction.argval, str | int)


def _is_len(before: dis.Instruction, behind: list[dis.Instruction]) -> bool:
    is_called = any(one.opname in ("PRECALL", "CALL") and one.arg == 1 for one in behind)
    return is_called and (before.opname, before.argval) == ("LOAD_GLOBAL", "len")
