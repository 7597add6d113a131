"""The flags that say how inputs are opened, which `gapless map` and `gapless info` share."""

import argparse
import json
import re
from collections.abc import Callable, Sequence
from typing import Any

import gapless
from gapless._core.url_text import SCHEME
from gapless._formats import files, table
from gapless._formats.stored import StoredArray

HELP = "a file, FILE::NAME, a folder, a pattern in quotes, or a URL"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.parse_known_args = _with_negative_values(parser.parse_known_args)  # type: ignore[method-assign]
    add = parser.add_argument_group("inputs").add_argument
    add("--join", choices=("stack", "concat"), default="stack", help="of several files as one")
    add("--view", type=_index, metavar="INDEX", help="read only a part, such as :,0,100:900")
    add(
        "--unpack",
        action=argparse.BooleanOptionalAction,
        help="apply the inputs' scale_factor, add_offset and fill values (default: for netCDF)",
    )
    add(
        "--decode",
        choices=("auto", "host", "device"),
        default="auto",
        help="where the inputs' compressed chunks are decoded (default: auto)",
    )
    add(
        "--storage-option",
        type=_storage_option,
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="one of fsspec's, for URLs; the value may be JSON, as in anon=true",
    )
    add = parser.add_argument_group("raw inputs", "For inputs of no other format").add_argument
    add("--dtype", help="such as f4 or '>u2'")
    add("--shape", type=_shape, help="such as -1,512,512")
    add("--offset", type=int, metavar="BYTES", help="where the numbers start")


def _with_negative_values(parse: Callable[..., Any]) -> Callable[..., Any]:
    """Read `--axis -2,-1` as `--axis=-2,-1`. Otherwise argparse takes the value for an option."""

    def parse_joined(words: Sequence[str], namespace: Any = None) -> Any:
        joined: list[str] = []
        for word in words:
            option = joined[-1] if joined and "--" not in joined else ""
            if option.startswith("--") and "=" not in option and re.match(r"-\d", word):
                joined[-1] += f"={word}"
            else:
                joined.append(word)
        return parse(joined, namespace)

    return parse_joined


def open_all(paths: Sequence[str], arguments: argparse.Namespace) -> list[StoredArray]:
    layout = (arguments.shape, arguments.dtype, arguments.offset)
    raw = [path for path in paths if files.is_raw(path)]
    if not raw and any(value is not None for value in layout):
        raise ValueError("--dtype, --shape and --offset are for raw inputs, and none is raw.")
    if raw and arguments.dtype is None:
        raise ValueError(
            f"{table.locate_input(raw[0])} is no .npy, HDF5 or TIFF file, nor of another known "
            "format. To read it as raw numbers, pass --dtype, and --shape and --offset where they "
            "apply."
        )
    arrays = [open_one(path, arguments, *(layout if path in raw else ())) for path in paths]
    try:
        return [one if arguments.view is None else one.view[arguments.view] for one in arrays]
    except IndexError as error:
        raise ValueError(f"--view does not fit an input. {error}") from None


def open_one(path: str, arguments: argparse.Namespace, *layout: Any) -> StoredArray:
    return gapless.open(
        path, *layout, unpack=arguments.unpack, decode=arguments.decode, join=arguments.join,
        storage_options=storage_options(path, arguments),
    )  # fmt: skip


def storage_options(path: str, arguments: argparse.Namespace) -> dict[str, Any] | None:
    return dict(arguments.storage_option) if SCHEME.match(path) else None


def _storage_option(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError("it lacks '='. Write KEY=VALUE")  # it may be a secret
    try:
        return key, json.loads(value)
    except ValueError:
        return key, value


def _shape(text: str) -> tuple[int, ...]:
    try:
        return tuple(map(int, text.split(",")))
    except ValueError:
        problem = f"{text!r} is not an integer, or several with commas between them"
        raise argparse.ArgumentTypeError(problem) from None


def _index(text: str) -> tuple[Any, ...]:
    def entry(word: str) -> Any:
        if ":" in word:
            return slice(*(int(end) if end.strip() else None for end in word.split(":")))
        return ... if word.strip() == "..." else int(word)

    try:
        return tuple(map(entry, text.split(",")))
    except (ValueError, TypeError):
        problem = f"{text!r} is not integers and slices with commas between them"
        raise argparse.ArgumentTypeError(problem) from None
