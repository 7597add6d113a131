"""`gapless bench`."""

import argparse
import dataclasses
import fnmatch
import gc
import importlib
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.text import Text

from gapless import __version__
from gapless._bench.harness import Bench, Measure, Row, Skipped
from gapless._core.printing import printable_lines, say
from gapless._devices import machine
from gapless._devices.choice import choose

_FEATURES = (
    "link",
    "arrays",
    "compute",
    "corners",
    "streams",
    "batches",
    "tiles",
    "live",
    "persistent",
    "files",
    "compressed",
    "formats",
    "interrupts",
    "tracing",
    "cluster",
)

Case = Callable[[Bench], None]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("cases", nargs="*", help="features, cases or patterns (default: all)")
    parser.add_argument("--list", action="store_true", help="list the cases")
    parser.add_argument("--data", type=Path, metavar="DIR", help="a folder of real files")
    parser.add_argument("--json", action="store_true", help="print the results as JSON")
    parser.add_argument(
        "--repeats", type=int, default=5, help="timed runs of each case (default: 5)"
    )
    parser.add_argument("--quick", action="store_true", help="tiny sizes, only to check the cases")
    parser.add_argument("--device", default="auto")


def run(arguments: argparse.Namespace) -> int:
    cases = _chosen(arguments.cases)
    if arguments.list:
        say("\n".join(cases))
        return 0
    if arguments.repeats < 1:
        raise ValueError(f"--repeats {arguments.repeats} measures nothing. Pass 1 or more.")
    if arguments.data is not None and not arguments.data.is_dir():
        raise ValueError(f"--data {arguments.data} is not a folder. Pass the folder of the files.")
    device = choose(arguments.device)
    # Without a GPU there is no link to measure, and the full sizes would only fill the memory.
    quick = arguments.quick or device.kind != "cuda"
    bench = Bench(device, arguments.data, quick, arguments.repeats)
    console = Console(stderr=arguments.json, highlight=False, markup=False, soft_wrap=True)
    console.print(
        f"gapless {__version__} on {device.name} ({device.description}); {machine.cores()} cores"
    )
    if quick:
        console.print("Tiny sizes: this checks the cases, and its figures mean nothing.")
    results = [_run_case(name, case, bench, console) for name, case in cases.items()]
    if arguments.json:
        about = {"version": __version__, "device": device.name, "card": device.description}
        record = {**about, "cores": machine.cores(), "quick": quick, "cases": results}
        say(json.dumps(record, indent=1, default=lambda number: number.item()))
    return int(any(result["status"] == "failed" for result in results))


def _chosen(patterns: list[str]) -> dict[str, Case]:
    cases: dict[str, Case] = {}
    for feature in _FEATURES:
        if not patterns or any(fnmatch.fnmatch(feature, p.partition(".")[0]) for p in patterns):
            table = importlib.import_module(f"gapless._bench.{feature}").CASES
            cases.update({f"{feature}.{name}": case for name, case in table.items()})
    wanted = set() if patterns else set(cases)
    for pattern in patterns:
        matches = fnmatch.filter(cases, pattern if "." in pattern else f"{pattern}.*")
        if not matches:
            raise ValueError(f"No case matches {pattern!r}. See gapless bench --list.")
        wanted.update(matches)
    return {name: case for name, case in cases.items() if name in wanted}


def _run_case(name: str, case: Case, bench: Bench, console: Console) -> dict[str, Any]:
    bench.rows, status, reason, start = [], "ok", None, time.perf_counter()
    try:
        case(bench)
    except Skipped as skipped:
        status, reason = "skipped", str(skipped)
    except Exception as error:
        # The other cases still count, and the exit status tells of this one.
        status, reason = "failed", f"{type(error).__name__}: {error}"
    gc.collect()
    console.print(Text(f"{name} ({time.perf_counter() - start:.1f} s)", "bold"))
    for row in bench.rows:
        console.print(_line(row, judged=not bench.quick))
    if reason is not None:
        style = "red" if status == "failed" else "dim"
        console.print(Text(printable_lines(f"  {status}: {reason}"), style))
    return {
        "name": name,
        "status": status,
        "reason": reason,
        "rows": [_record(row, judged=not bench.quick) for row in bench.rows],
    }


def _line(row: Row, judged: bool) -> Text:
    figure = row.figure
    shown = (
        ""
        if figure is None
        else f"{figure.median:>9.4g} {figure.unit:<5} ±{figure.spread / 2:<4.0%}"
    )
    line = Text(f"  {printable_lines(row.name):<52}{shown:<22}")
    return line + Text("; ").join(_verdict(measure, judged) for measure in row.measures)


def _verdict(measure: Measure, judged: bool) -> Text:
    text = Text(f"{measure.value:.4g} {measure.name}")
    if judged and measure.met is not None:
        bound = f"≤ {measure.at_most:g}" if measure.at_least is None else f"≥ {measure.at_least:g}"
        text.append(
            f" ({bound}: {'met' if measure.met else 'MISSED'})", "green" if measure.met else "red"
        )
    return text


def _record(row: Row, judged: bool) -> dict[str, Any]:
    record: dict[str, Any] = {"name": row.name}
    if (figure := row.figure) is not None:
        record |= {"median": figure.median, "spread": figure.spread, "unit": figure.unit}
        record["samples"] = len(figure.samples)
    record["measures"] = [
        {**dataclasses.asdict(measure), "met": measure.met if judged else None}
        for measure in row.measures
    ]
    return record
