"""Run the long checks that the changes since the last full run call for, or all of them."""

import argparse
import subprocess
import sys
import time

from changes import RECORD, Changes, git
from mutate import changed
from replica import ROOT


def package(*names: str) -> tuple[str, ...]:
    return tuple(f"src/gapless/{name}" for name in names)


SANITIZED = (
    "native/",
    "CMakeLists.txt",
    "tools/sanitize.py",
    *package("_persistent/protocol.h", "_codecs/kernel/"),
)
PACKAGED = ("pyproject.toml", "CMakeLists.txt", "tools/package.sh")
# What the slow tests under each path cover. Any others cover all of the package.
COVERED = {
    "tests/bench/": package("_bench/"),
    "tests/benchmarks/": ("benchmarks/",),
    "tests/cli/": package("_cli/"),
    "tests/cluster/": package("_cluster/", "_arrays/run.py"),
    "tests/diagnosis/": package("_diagnosis/"),
    "tests/examples/": ("examples/",),
    "tests/persistent/": ("tests/persistent/", "native/", "examples/", *package("_persistent/")),
    "tests/test_types.py": package("__init__.py", "_api/"),
}
THE_PACKAGE = ("src/", "native/")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--all", action="store_true", help=f"also record the commit in {RECORD}")
    parser.add_argument("--list", action="store_true", help="only say what would be run")
    options = parser.parse_args()
    commit = clean_commit() if options.all else None
    steps = everything() if options.all else called_for(Changes(ROOT))
    if options.list:
        print(*(" ".join(["make", *step]) for step in steps), sep="\n")
        return 0
    # Stopping at a failure leaves its report at the end of the log, where it is looked for.
    if not all(map(passes, steps)):
        return 1
    if commit is not None and commit == clean_commit():
        (ROOT / RECORD).write_text(f"{commit}\n")
        print(f"Changes now count from {commit[:7]}. Commit {RECORD}.")
    elif options.all:
        print(f"All passed, but not on one clean commit, so {RECORD} stays as it was.")
    return 0


def everything() -> list[list[str]]:
    return [[name] for name in ("check", "coverage", "test-slow", "mutate", "sanitize", "package")]


def called_for(changes: Changes) -> list[list[str]]:
    print(f"Changes count from {changes.since or 'the start'}.", flush=True)
    slow = [test for test in files_with_slow_tests() if bears_on(changes, test)]
    steps = [
        (slow, ["test-slow", f"TESTS={' '.join(slow)}"]),
        (changed(changes), ["mutate", "WORDS=--changed"]),
        (changes.touch(SANITIZED), ["sanitize"]),
        (changes.touch(PACKAGED), ["package"]),
    ]
    return [step for wanted, step in steps if wanted]


def files_with_slow_tests() -> list[str]:
    # Those that lie deeper are run by one of these, in a process of their own.
    files = sorted([*ROOT.glob("tests/test_*.py"), *ROOT.glob("tests/*/test_*.py")])
    return [str(path.relative_to(ROOT)) for path in files if "mark.slow" in path.read_text()]


def bears_on(changes: Changes, test: str) -> bool:
    covered = next((paths for at, paths in COVERED.items() if test.startswith(at)), THE_PACKAGE)
    return changes.touch(covered) or changes.touch_test(test)


def clean_commit() -> str | None:
    if git(ROOT, "status", "--porcelain", "--", f":!{RECORD}"):
        return None
    return git(ROOT, "rev-parse", "HEAD").strip()


def passes(step: list[str]) -> bool:
    start = time.monotonic()
    good = subprocess.call(["make", "--no-print-directory", *step], cwd=ROOT) == 0
    print(
        f"{step[0]}: {'passed' if good else 'FAILED'} ({time.monotonic() - start:.0f} s)",
        flush=True,
    )
    return good


if __name__ == "__main__":
    sys.exit(main())
