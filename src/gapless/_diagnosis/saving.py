"""Writing traces and timelines to files."""

import errno
import gzip
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from gapless._diagnosis import chart, page, perfetto
from gapless._diagnosis.run_rules import report_on
from gapless._diagnosis.runs import RunLog

_PAGE, _JSON = (".html", ".htm"), (".json", ".json.gz")


def check_path(path: Path) -> None:
    if not path.name.lower().endswith(_PAGE + _JSON):
        raise ValueError(
            f"The suffix of {str(path)!r} does not say what to save. Use .html for a timeline, "
            "or .json or .json.gz for Perfetto and gapless explain."
        )
    check_folder(path)


def check_page(path: Path) -> None:
    """Whoever takes `--html` for a flag gives it the name of a program or of a trace."""
    check_folder(path)
    is_other = path.is_file() and path.stat().st_size and not path.name.lower().endswith(_PAGE)
    # guard: page-replaces-only-a-page
    if is_other:
        raise ValueError(
            f"{str(path)!r} is not named as a web page, and the timeline would replace it. "
            "Pass a name that ends in .html."
        )


def check_folder(path: Path) -> None:
    if not path.parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, "There is no such folder", str(path.parent))
    if path.is_dir():
        raise IsADirectoryError(errno.EISDIR, "This is a folder, not a file", str(path))


def save_runs(path: Path, logs: Sequence[RunLog], omitted: int) -> None:
    check_path(path)
    name = path.name.lower()
    if name.endswith(_PAGE):
        content = page.render(report_on(logs, omitted), chart.of_runs(logs)).encode()
    else:
        content = perfetto.dumps(logs, omitted).encode()
    write(path, gzip.compress(content, 6) if name.endswith(".gz") else content)


def write(path: Path, content: bytes) -> None:
    """Write a whole file or none, so that a full disk spares the one that was there."""
    if path.exists() and not path.is_file():  # a pipe or a terminal
        path.write_bytes(content)
        return
    path = path.resolve()
    partial = path.with_name(f".gapless-{os.getpid()}-{id(content):x}.partial")
    try:
        with partial.open("wb") as file:
            # guard: saved-trace-stays-private
            if path.exists():
                shutil.copymode(path, partial)
            file.write(content)
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        partial.unlink(missing_ok=True)
