"""`gapless map`."""

import argparse
import contextlib
import functools
import importlib
import importlib.util
import os
import re
import shlex
import sys
import traceback
from collections.abc import Callable
from fractions import Fraction
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

import gapless
from gapless._arrays.geometry import BOUNDARIES
from gapless._arrays.tiles.grouping import BLENDS
from gapless._cli import inputs, storage
from gapless._cli.spelling import flag
from gapless._cluster import local, writing
from gapless._core.extras import require
from gapless._core.spelling import spelled_by
from gapless._formats import files, table
from gapless._frameworks.choice import FRAMEWORKS
from gapless._output.drafts import Draft

_PASSED_ON = (
    "axis", "chunk", "multiple_of", "boundary", "tail", "crop", "scale",
    "memory", "progress", "resume", "workers", "depth", "using", "device", "batch", "blend",
    "graph",
)  # fmt: skip
_OURS = str(Path(gapless.__file__).parent)
# Where the files that are not the user's own lie.
_FOREIGN = (_OURS, sys.prefix, sys.base_prefix, "<")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "For example: gapless map steps.py:smooth scan.h5::data -o smooth.tif --halo 4"
    add, integers = parser.add_argument, _listed(int, "an integer")
    add("function", metavar="FUNCTION", help="MODULE:FUNCTION or FILE.py:FUNCTION")
    add("inputs", metavar="INPUT", nargs="+", help=inputs.HELP)
    add(
        "-o",
        "--output",
        "--out",
        action="append",
        required=True,
        help="a .npy, .h5, .nc, .tif, .ome.tif, .zarr, .ome.zarr, .mrc or .raw path, or "
        "slice_%%04d.tif; once for each array of a tuple",
    )
    add("--whole", action="append", default=[], metavar="INPUT", help="a last, uncut argument")
    add("-f", "--force", action="store_true", help="overwrite what is there")
    add("--resume", action="store_true", help="keep a journal, and go on from an earlier one")
    add(
        "--resume-unchecked",
        dest="resume",
        action="store_const",
        const="unchecked",
        help="the same, without first computing two finished chunks again",
    )
    add("--progress", action=argparse.BooleanOptionalAction, help="default: on a terminal")
    add("--trace", type=Path, metavar="FILE", help="save a timeline: .html, or .json for Perfetto")

    add = parser.add_argument_group(
        "chunks", "For tiles, give one value per axis: 1,2"
    ).add_argument
    axes = _listed(_axis, "an integer or a name")
    add("--axis", type=axes, help="the axis to cut, by number or name (default: 0)")
    add("--chunk", type=_listed(_chunk, "a length or auto"), help="its length (default: auto)")
    add("--multiple-of", type=integers, metavar="N", help="auto picks a multiple of this")
    add("--halo", type=_each(_halo, "N or LOW:HIGH"), help="extra elements: N or LOW:HIGH")
    modes = ", ".join(filter(None, BOUNDARIES))
    add("--boundary", type=_listed(_boundary, f"one of {modes}"), help=f"at the ends: {modes}")
    add("--tail", choices=("short", "pad"), help="pad gives every chunk one shape")
    add("--crop", action=argparse.BooleanOptionalAction, help="cut the halo off (default: yes)")
    add("--scale", type=_listed(Fraction, "a ratio"), help="result over input length: 2 or 1/4")
    joining = "the axis to join along; once, or once for each output"
    add("--out-axis", type=axes, action="append", metavar="AXIS", help=joining)
    add("--batch", type=int, metavar="N", help="give the function so many at once, stacked")
    add("--blend", choices=BLENDS[1:], help="average the halos instead of cutting them off")
    add("--memory", metavar="SIZE", help="the most device memory for chunks, such as 2GB")

    storage.add_arguments(parser)

    add = parser.add_argument_group("stages").add_argument
    add("--before", metavar="FUNCTION", help="runs on the host, before the upload")
    add("--finish", metavar="FUNCTION", help="runs on the device, on finished parts")
    add("--graph", action="store_true", help="record the function's GPU work, and replay it")
    add("--after", metavar="FUNCTION", help="runs on the host, after the download")
    add("--workers", type=integers, metavar="N", help="threads for each of those, or N,M")
    add("--depth", type=int, metavar="N", help="the most chunks in flight")
    add("--using", choices=FRAMEWORKS, help="the arrays that the function takes")
    add("--device", help="auto, cuda, cuda:1, cpu or sim")

    add = parser.add_argument_group("many GPUs").add_mutually_exclusive_group().add_argument
    add("--scheduler", metavar="ADDRESS", help="run on a Dask cluster, such as tcp://head:8786")
    add("--gpus", type=_gpus, metavar="all", help="start a worker for each card, or for some: 0,2")

    inputs.add_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    with spelled_by(flag):
        arguments.output = storage.outputs(arguments)
        _check_outputs(arguments)
        arrays = _arrays(arguments)
    imported = set(sys.modules)
    fn = _load(arguments.function)
    given = vars(arguments)
    options = {name: given[name] for name in _PASSED_ON if given[name] is not None}
    if arguments.halo is not None:
        options["halo"] = _for_axes(arguments.halo, arguments.axis)
    if arguments.out_axis is not None:
        options["out_axis"] = _for_outputs(arguments.out_axis, len(arguments.output))
    options |= {name: _load(given[name]) for name in ("before", "finish", "after") if given[name]}
    out = arguments.output[0] if len(arguments.output) == 1 else tuple(arguments.output)
    tracing: Any = contextlib.nullcontext() if arguments.trace is None else gapless.trace()
    cluster = _cluster(arguments, out, imported)
    if arguments.gpus is not None:
        options["device"] = "auto"  # each worker's environment names its card
    try:
        with tracing as trace, cluster as client, spelled_by(flag):
            gapless.map(fn, *arrays, out=out, cluster=client, overwrite=arguments.force, **options)
    except KeyboardInterrupt:
        if arguments.resume:
            print("gapless map: interrupted. Run the same command to go on.", file=sys.stderr)
        raise
    except Exception as error:
        raise _in_one_message(error) from None
    if trace is not None:
        trace.save(arguments.trace)
        print(trace.report(), file=sys.stderr)
    return 0


def _cluster(arguments: argparse.Namespace, out: Any, imported: set[str]) -> Any:
    """Return a context that gives a client, or None. `imported` was there before the functions."""
    if arguments.scheduler is None and arguments.gpus is None:
        return contextlib.nullcontext()
    if arguments.trace is not None:
        raise ValueError(
            "--trace records this process, and on a cluster the work is done in others. "
            "Trace a run without --scheduler and --gpus."
        )
    writing.require_shareable(out)
    _send_by_value(arguments, imported)
    if arguments.scheduler is not None:
        return local.connect(arguments.scheduler)
    kind = arguments.device or os.environ.get("GAPLESS_DEVICE", "").strip() or "auto"
    if kind not in ("auto", "cuda", "sim"):
        raise ValueError(f"--gpus chooses the cards, and the device is {kind!r}. Pass only one.")
    ordinals = None if arguments.gpus == "all" else arguments.gpus
    return local.start(local.card_environments("cuda" if kind == "auto" else kind, ordinals))


def _send_by_value(arguments: argparse.Namespace, imported: set[str]) -> None:
    """Workers cannot import the user's own files, or would keep an earlier version of them."""
    cloudpickle = require("cloudpickle", "dask", "A cluster")
    named = filter(None, (arguments.before, arguments.function, arguments.finish, arguments.after))
    folders = [Path(name.rpartition(":")[0]).expanduser().resolve().parent for name in named]
    for module in [sys.modules[name] for name in set(sys.modules) - imported]:
        file = getattr(module, "__dict__", {}).get("__file__") or ""
        installed = file.startswith(_FOREIGN) or "-packages/" in file
        if file.endswith(".py") and not installed and any(map(Path(file).is_relative_to, folders)):
            cloudpickle.register_pickle_by_value(module)


def _gpus(text: str) -> str | list[int]:
    if not re.fullmatch(r"all|\d+(,\d+)*", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not all, or numbers of cards such as 0,2")
    return text if text == "all" else [int(number) for number in text.split(",")]


def _each(read: Callable[[str], Any], what: str) -> Callable[[str], tuple[Any, ...]]:
    def parse(text: str) -> tuple[Any, ...]:
        try:
            return tuple(read(entry.strip()) for entry in text.split(","))
        except (ValueError, ZeroDivisionError):
            problem = f"{text!r} is not {what}, or several with commas between them"
            raise argparse.ArgumentTypeError(problem) from None

    return parse


def _listed(read: Callable[[str], Any], what: str) -> Callable[[str], Any]:
    """Do as `_each` does, but give a single value by itself."""
    parse = _each(read, what)
    return lambda text: values if len(values := parse(text)) > 1 else values[0]


def _axis(text: str) -> int | str:
    return text if text[:1].isalpha() else int(text)


def _boundary(text: str) -> str | None:
    return BOUNDARIES[BOUNDARIES.index(None if text == "none" else text)]


def _chunk(text: str) -> int | str:
    return text if text == "auto" else int(text)


def _halo(text: str) -> int | tuple[int, int]:
    low, colon, high = text.partition(":")
    return (int(low), int(high)) if colon else int(low)


def _for_axes(halos: tuple[Any, ...], axis: Any) -> Any:
    """A lone LOW:HIGH would look like one halo for each of two axes."""
    if len(halos) > 1:
        return halos
    is_pair_for_tiles = isinstance(halos[0], tuple) and isinstance(axis, tuple)
    return halos * len(axis) if is_pair_for_tiles else halos[0]


def _for_outputs(out_axes: list[Any], outputs: int) -> Any:
    if len(out_axes) not in (1, outputs):
        raise ValueError(
            f"--out-axis is given {len(out_axes)} times, and -o {outputs}. Pass it once, or once "
            "for each -o, with commas between the axes of tiles."
        )
    # A tuple of the axes of two tables would look like the axes of one image.
    return dict(enumerate(out_axes)) if len(out_axes) > 1 else out_axes[0]


def _check_outputs(arguments: argparse.Namespace) -> None:
    drafts, trace = [Draft(path) for path in arguments.output], arguments.trace
    if trace is not None:
        trace = arguments.trace = trace.expanduser()
        if trace.suffix.lower() not in (".html", ".json"):
            raise ValueError(f"--trace {trace} is of no known format. End it in .html or .json.")
        if not os.access(trace.parent, os.W_OK) or not trace.parent.is_dir() or trace.is_dir():
            raise ValueError(
                f"--trace {trace} cannot be written. Name a file in a folder of yours."
            )
    if arguments.force:
        return
    for draft in drafts:
        if arguments.resume and draft.was_published:
            continue
        if draft.replaces or (not draft.named and draft.place.is_file()):
            taken = draft.target if draft.named else draft.place
            # Alone, --force would drop the saved work too.
            force = (
                "--resume --force to go on with the saved work and"
                if draft.journal.exists()
                else "--force to"
            )
            raise ValueError(f"{taken} exists. Pass {force} overwrite it, or another output.")
    if trace is not None and trace.exists():
        raise ValueError(f"{trace} exists. Pass --force to overwrite it, or another --trace.")


def _arrays(arguments: argparse.Namespace) -> list[Any]:
    for path in filter(files.is_raw, arguments.whole):
        _refuse_raw_whole(path)
    cut = inputs.open_all(arguments.inputs, arguments)
    return [*cut, *(gapless.whole(inputs.open_one(path, arguments)) for path in arguments.whole)]


def _refuse_raw_whole(path: str) -> NoReturn:
    source = table.locate_input(path).path
    converted = re.sub(r"[][*?]", "", source.name).rsplit(".", 1)[0] + ".npy"
    raise ValueError(
        f"--whole {source} is raw numbers, and --dtype and --shape describe only the inputs that "
        f"are cut. Pass --whole {shlex.quote(converted)}, and make that file first: gapless map "
        f"numpy:copy {shlex.quote(str(source))} --dtype DTYPE --shape SHAPE --device cpu "
        f"-o {shlex.quote(converted)}"
    )


def _load(reference: str) -> Any:
    source, _, name = reference.rpartition(":")
    if not source or not name:
        raise ValueError(f"{reference!r} names no function. Write MODULE:NAME or FILE.py:NAME.")
    try:
        module = _import(source)
    except (Exception, SystemExit) as error:
        raise ValueError(f"{source} cannot be imported: {_in_one_message(error)}") from None
    try:
        found = functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        own = [key for key, value in vars(module).items() if _is_defined_in(module, value)]
        listed = f" It has: {', '.join(own[:20])}." if own else ""
        raise ValueError(f"{source} has no function {name!r}.{listed}") from None
    if not callable(found):
        raise TypeError(f"{reference} is of type {type(found).__name__}. Name a function.")
    return found


def _is_defined_in(module: ModuleType, value: Any) -> bool:
    return callable(value) and getattr(value, "__module__", None) == module.__name__


def _import(source: str) -> ModuleType:
    """Find neighbours as `python FILE.py` and `python -m MODULE` would."""
    if not source.endswith(".py"):
        sys.path.insert(0, os.getcwd())
        return importlib.import_module(source)
    path = Path(source).expanduser().resolve()
    for module in list(sys.modules.values()):
        if getattr(module, "__dict__", {}).get("__file__") == str(path):
            return module
    # The file may be called numpy.py, and must not take that module's place.
    name = f"gapless_script_{len(sys.modules)}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    sys.path.append(str(path.parent))
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _in_one_message(error: BaseException) -> gapless.Error:
    """In place of a traceback, name the last line of the user's own code that it went through."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(_FOREIGN)]
    text = str(error)
    if own or not isinstance(error, gapless.Error | OSError | ValueError | TypeError):
        text = f"{type(error).__name__}: {text}"
    if own:
        text += f" (at {own[-1].filename}, line {own[-1].lineno})"
    return gapless.Error("\n".join([text, *getattr(error, "__notes__", ())]))
