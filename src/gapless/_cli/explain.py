"""`gapless explain`: say why a program's copies and kernels do not overlap."""

import argparse
import contextlib
import gc
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from rich.console import Console

from gapless._cli.terminal import Parser
from gapless._core.printing import printable, say
from gapless._diagnosis import chart, page, profile_rules, run_rules, saving
from gapless._diagnosis.profile import Profile
from gapless._diagnosis.readers import cupti, files
from gapless._diagnosis.report import Report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _add_options(parser)
    parser.add_argument(
        "file",
        type=Path,
        help="a Python program to run; or a gapless trace, a PyTorch profiler trace "
        "or an SQLite export of Nsight Systems",
    )
    parser.add_argument(
        "rest", nargs=argparse.REMAINDER, metavar="...", help="the program's own arguments"
    )


def _add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write a timeline")


def run(arguments: argparse.Namespace) -> int:
    with _no_collection():
        recording, status = files.load(arguments.file), 0
    if recording is not None:
        # A profile takes no arguments, so what follows it is for this command.
        parser = Parser(prog="gapless explain FILE")
        _add_options(parser)
        parser.parse_args(arguments.rest, arguments)
    if arguments.html is not None:
        _check_target(arguments.html, arguments.file)
    if recording is None:
        recording, status = _record(arguments.file, arguments.rest, arguments.json)
        if status and not recording.work:
            return status
    with _no_collection():
        report = _report(recording, arguments.file)
        if arguments.json:
            say(json.dumps(report.to_dict(), indent=2))
        else:
            _print(report)
        if arguments.html is not None:
            saving.write(arguments.html, page.render(report, _chart(recording)).encode())
    return status


def _check_target(target: Path, source: Path) -> None:
    if target.exists() and target.samefile(source):
        raise ValueError(f"--html {target} is the file being explained. Name another.")
    saving.check_page(target)


def _report(recording: files.Recording, file: Path) -> Report:
    if isinstance(recording, Profile):
        return profile_rules.report_on(recording, printable(file.name))
    return run_rules.report_on(*recording)


def _chart(recording: files.Recording) -> chart.Chart:
    if isinstance(recording, Profile):
        return chart.of_profile(recording)
    return chart.of_runs(recording[0])


def _print(report: Report) -> None:
    console = Console()
    if console.is_terminal:
        console.print(report, width=min(100, console.width))
    else:
        say(report)


def _record(script: Path, rest: list[str], quiet: bool) -> tuple[Profile, int]:
    """Run a program under CUPTI. With `quiet`, what it prints goes to stderr."""
    for option in sorted({"--json", "--html"}.intersection(rest)):
        _warn(f"{option} goes to {script.name}. If it is meant for gapless, put it first.")
    with tempfile.NamedTemporaryFile("r", encoding="utf-8", prefix="gapless-") as records:
        recorder = [sys.executable, "-P", "-m", "gapless._diagnosis.recorder", records.name]
        with subprocess.Popen([*recorder, script, *rest], stdout=2 if quiet else None) as program:
            try:
                status = program.wait()
            except KeyboardInterrupt:
                # The terminal has told the program too. What it did until then is worth a report.
                status = _wait_or_kill(program)
        with _no_collection():
            profile = cupti.read(records)
    if status:
        how = f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"
        _warn(f"{script.name} {how}.")
    return profile, 128 - status if status < 0 else status


def _wait_or_kill(program: subprocess.Popen[bytes]) -> int:
    try:
        return program.wait(timeout=10)
    except (KeyboardInterrupt, subprocess.TimeoutExpired):
        program.kill()
        return program.wait()


def _warn(message: str) -> None:
    say(f"gapless explain: {message}", file=sys.stderr)


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    """None of a profile's millions of objects is garbage, and looking doubles the time."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
