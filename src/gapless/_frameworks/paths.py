"""How far code looks into a variable before it uses it: `image.shape` needs none of the pixels."""

import collections
import dis
import functools
import inspect
from collections.abc import Iterator, Mapping
from types import CodeType, MemberDescriptorType, ModuleType, WrapperDescriptorType
from typing import Any, NamedTuple

from gapless._frameworks.code import is_library

Step = str | tuple[Any]
"""The name of an attribute, or a constant key in a tuple."""
Path = tuple[Step, ...]
Paths = Mapping[str, frozenset[Path]]
"""By the name of a variable or an attribute."""

WHOLE: frozenset[Path] = frozenset({()})

FIELDS = (MemberDescriptorType, type(vars(collections.namedtuple("Row", "field"))["field"]))
"""The types of a slot and of a named tuple's field."""

_ATTRIBUTES, _CONSTANTS = ("LOAD_ATTR", "LOAD_METHOD"), ("LOAD_CONST", "LOAD_SMALL_INT")
_DESCRIPTIONS = (
    "__len__", "shape", "dtype", "ndim", "size", "nbytes", "itemsize", "chunks", "device",
)  # fmt: skip
_METADATA = ("attrs", "sizes")  # properties that lead away from the data


class End(NamedTuple):
    value: Any
    """What the code gets hold of."""
    passed: list[tuple[Any, Any, Any]]
    """The holder, the key and the value of each entry that it has looked up on the way."""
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
            steps.append("__len__")
        is_variable = first.opname.endswith("DEREF")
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
            return follow(getattr(value, str(step))[rest[0][0]], rest[1:])
        entry = _entry(value, step)
    except Exception:
        entry = None  # a library's property may raise anything
    if entry is None:
        return End(value, [])
    end = follow(entry[-1], rest)
    return end._replace(passed=[entry, *end.passed])


def _entry(value: Any, step: Step) -> tuple[Any, Any, Any] | None:
    kind = type(value)
    if not isinstance(step, str):
        return (value, step[0], value[step[0]]) if kind in (dict, list, tuple) else None
    is_plain = isinstance(kind.__getattribute__, WrapperDescriptorType)
    if not is_plain or issubclass(kind, type | ModuleType):
        return None
    shared = type(inspect.getattr_static(kind, step, None))
    if shared in FIELDS:
        return value, step, getattr(value, step)
    is_own = kind.__dictoffset__ and not hasattr(shared, "__set__")
    return (vars(value), step, vars(value)[step]) if is_own else None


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
        elif steps[-1:] == ["get"] and _is_key(this) and _ends_call(instructions[at + 1 : at + 3]):
            steps[-1] = (this.argval,)
            break
        else:
            break
    return steps, at


def _is_key(instruction: dis.Instruction) -> bool:
    return instruction.opname in _CONSTANTS and isinstance(instruction.argval, str | int)


def _ends_call(rest: list[dis.Instruction]) -> bool:
    """Tell whether these end a call behind its first argument, with at most a constant between."""
    constants = int(rest[0].opname in _CONSTANTS)
    return _is_call(rest[constants : constants + 1], 1 + constants)


def _is_call(instructions: list[dis.Instruction], count: int) -> bool:
    return any(one.opname in ("PRECALL", "CALL") and one.arg == count for one in instructions)


def _is_len(before: dis.Instruction, behind: list[dis.Instruction]) -> bool:
    return _is_call(behind, 1) and (before.opname, before.argval) == ("LOAD_GLOBAL", "len")
