"""A copy of the tree with an extension of its own, for checks that change the code or its build."""

import fcntl
import filecmp
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
_PARTS = ("src", "native", "tests", "tools", "examples", "CMakeLists.txt", "pyproject.toml")

# An editable install puts a finder ahead of sys.path, which would import the original instead.
_SITE = """import sys
sys.meta_path[:] = [f for f in sys.meta_path if "gapless" not in type(f).__module__]
"""


class Replica:
    """Lives in build/NAME. Only files that differ are copied, so a second build is quick."""

    def __init__(self, name: str, sanitizers: str = "") -> None:
        self.root = ROOT / "build" / name
        self._sanitizers = sanitizers
        self.root.mkdir(parents=True, exist_ok=True)
        # Held until the process ends. Two runs at once would undo each other's mutants.
        fcntl.flock(os.open(self.root, os.O_RDONLY), fcntl.LOCK_EX)
        self._mirror()
        (self.root / "sitecustomize.py").write_text(_SITE)
        self.environment = {
            **os.environ,
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": f"{self.root}{os.pathsep}{self.root / 'src'}",
            # Of the installed plugins only this one is needed, and the others are slow to load.
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "PYTEST_PLUGINS": "pytest_timeout",
            # With these, ccache shares its results between copies.
            "CCACHE_BASEDIR": str(self.root),
            "CCACHE_NOHASHDIR": "1",
        }
        self.environment.pop("PYTHONDONTWRITEBYTECODE", None)

    def build(self) -> None:
        out = self.root / "out"
        if not (out / "build.ninja").exists():
            nanobind = self._call(sys.executable, "-m", "nanobind", "--cmake_dir").strip()
            self._call(
                "cmake", "-S", self.root, "-B", out, "-G", "Ninja", "-DCMAKE_BUILD_TYPE=Debug",
                "-DCMAKE_CXX_FLAGS_DEBUG=-O0", f"-DGAPLESS_SANITIZE={self._sanitizers}",
                f"-DPython_EXECUTABLE={sys.executable}", f"-Dnanobind_DIR={nanobind}",
                f"-DCMAKE_CXX_COMPILER_LAUNCHER={shutil.which('ccache') or ''}",
            )  # fmt: skip
        self._call("cmake", "--build", out, "--parallel", len(os.sched_getaffinity(0)))
        shutil.copy(next(out.glob("_native*.so")), self.root / "src" / "gapless")

    def check_import(self) -> None:
        """Make sure that what runs here is this copy, or every check of it would be empty."""
        code = "import gapless; print(gapless.__file__); print(gapless._native.__file__)"
        for path in self._call(sys.executable, "-c", code).splitlines():
            if not Path(path).is_relative_to(self.root):
                sys.exit(f"{path} was imported in place of the copy in {self.root}.")

    def pytest(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        return self.run(sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *arguments)

    def run(self, *command: object) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            list(map(str, command)), cwd=self.root, env=self.environment, text=True, check=False,
            stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
        )  # fmt: skip

    def _call(self, *command: object) -> str:
        done = self.run(*command)
        if done.returncode:
            sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stdout}")
        return done.stdout

    def _mirror(self) -> None:
        wanted = _files(ROOT)
        for stale in _files(self.root) - wanted:
            (self.root / stale).unlink()
        for name in wanted:
            copy = self.root / name
            if not copy.exists() or not filecmp.cmp(ROOT / name, copy, shallow=False):
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(ROOT / name, copy)


def _files(root: Path) -> set[Path]:
    found = (path for part in _PARTS for path in (root / part, *(root / part).rglob("*")))
    return {
        path.relative_to(root)
        for path in found
        if path.is_file() and path.suffix not in (".pyc", ".so")
    }
