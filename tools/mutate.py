"""Disable each ordering point in turn, in a copy of the tree. The tests must catch every one."""

import argparse
import sys
import time

from ordering_points import POINTS, Point
from replica import Replica

FAILED = 1  # pytest's status when tests ran and some failed
# A missing wait may also let the process write over its own memory.
CRASHED = (-6, -7, -11)
# Some races need the host's threads to fall a certain way, so a survivor gets more schedules.
TRIES = 4


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="only points whose name or path has one of these")
    words = parser.parse_args().words or [""]
    points = [p for p in POINTS if any(word in f"{p.name} {p.path}" for word in words)]
    if not points:
        parser.error(f"no ordering point matches {words}")

    replica = Replica("mutants")
    replica.build()
    replica.check_import()
    for tests in dict.fromkeys(point.tests for point in points):
        if (done := replica.pytest(*tests)).returncode:
            sys.exit(f"These tests fail before anything is disabled:\n{done.stdout}")

    # Those that need no build first: a native mutant stays in the extension until the next build.
    points.sort(key=lambda point: point.needs_build)
    missed = [point for point in points if not is_caught(replica, point)]
    print(f"{len(points) - len(missed)} of {len(points)} ordering points are guarded by a test.")
    return bool(missed)


def is_caught(replica: Replica, point: Point) -> bool:
    start, path = time.monotonic(), replica.root / point.path
    original = path.read_text()
    if original.count(point.text) != 1:
        print(f"STALE    {point.name}: {point.path} does not have its text exactly once")
        return False
    disabled = original.replace(point.text, point.disabled)
    try:
        path.write_text(disabled)
        if path.suffix == ".py":
            compile(disabled, path, "exec")
        elif point.needs_build:
            replica.build()
        runs = (replica.pytest("-x", "--tb=line", *point.tests) for _ in range(TRIES))
        failure = next((run for run in runs if run.returncode), None)
    finally:
        path.write_text(original)
        # Python trusts cached code by its source's size and second, which two edits may share.
        for cached in path.parent.glob(f"__pycache__/{path.stem}.*"):
            cached.unlink()
    # A mistake in the edit itself fails every test, and shows nothing.
    caught = (
        failure and failure.returncode in (FAILED, *CRASHED) and "NameError" not in failure.stdout
    )
    verdict = "caught" if caught else "BROKEN" if failure else "MISSED"
    print(f"{verdict:8} {point.name} ({time.monotonic() - start:.0f} s)", flush=True)
    if failure and not caught:
        print(failure.stdout)
    return bool(caught)


if __name__ == "__main__":
    sys.exit(main())
