"""CUDA forbids some calls to every thread while one captures a graph, unless they opt out."""

import shutil
import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
def test_a_thread_may_look_at_an_event_during_a_capture_and_gets_its_mode_back(tmp_path):
    program, native = tmp_path / "capture", HERE.parent.parent / "native"
    build = ["g++", "-std=c++17", f"-I{native}", HERE / "capture.cpp", "-pthread", "-ldl"]
    subprocess.run([*build, "-o", program], check=True)
    assert subprocess.check_output(program, text=True) == "done 1, mode 0"
