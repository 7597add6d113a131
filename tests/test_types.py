"""A type checker, and so an editor, sees the options of every verb."""

import re
import subprocess
import sys

import pytest
from support import ROOT

PROGRAM = """
from fractions import Fraction
from pathlib import Path

import numpy as np

import gapless as gl

x, f, spec = np.ones((4, 4)), np.sqrt, gl.Spec(4, "f4")

gl.map(f, x, gl.whole(x), axis=(0, 1), halo=(1, (0, 2)), scale=Fraction(1, 2), out=Path("y.npy"))
gl.map(f, x, axis=(0, 1), chunk=(np.int64(2), "auto"), memory=2e9)
gl.stream(f, gl.open("x.npy"))
gl.reduce(f, gl.open("x.raw", (-1, 4), ">u2"), combine=np.maximum, memory="2GB", workers=(1, 2))
with gl.stream(f, gl.frames("x.raw", 4, "u1", tail="drop"), download=False) as results:
    print(next(results).shape, results.stats.delivered + 1)
for batch in gl.prefetch([x], using="torch"):
    print(batch, gl.current().index + 1)
with gl.Persistent(f, inputs=spec, outputs=(spec, spec), max_stay=None) as kernel:
    print(kernel(x, out=x), kernel.submit(x).result(timeout=1), kernel.launches + 1)
with gl.trace() as trace:
    print([finding.fix for finding in trace.report().findings])

gl.map(f, x, chunks=4)  # wrong
gl.map(f, x, boundary="nearest")  # wrong
gl.reduce(f, x, using="pytorch")  # wrong
gl.reduce(f, x, halo=3)  # wrong
gl.stream(f, [x], on_full="drop")  # wrong
gl.prefetch([x], after=f)  # wrong
gl.frames("x.raw", 4, "u1", tail="pad")  # wrong
gl.open("x.raw", order="Fortran")  # wrong
gl.Persistent(f, inputs=(4, "f4"), outputs=spec)  # wrong
kernel(x, output=x)  # wrong
gl.Map  # wrong
"""


@pytest.mark.slow
def test_correct_calls_pass_and_each_wrong_option_is_marked(tmp_path):
    pytest.importorskip("mypy")
    program = tmp_path / "program.py"
    program.write_text(PROGRAM)
    # Errors inside the package are for `make check`, as they are hidden from its users.
    mypy = [sys.executable, "-m", "mypy", "--follow-imports=silent", f"--cache-dir={tmp_path}"]
    done = subprocess.run([*mypy, program], cwd=ROOT, capture_output=True, text=True, check=False)
    marked = {int(line) for line in re.findall(r"program\.py:(\d+): error", done.stdout)}
    wrong = {n for n, line in enumerate(PROGRAM.splitlines(), 1) if line.endswith("# wrong")}
    assert marked == wrong, done.stdout + done.stderr
