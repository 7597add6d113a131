import shutil
import subprocess

import pytest
from support import ROOT


@pytest.mark.slow
def test_the_protocol_passes_thread_sanitizer(tmp_path):
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    sources = [
        "tests/persistent/race.cpp",
        "native/mailbox/mailbox.cpp",
        "native/mailbox/stand_in.cpp",
    ]
    flags = ["-std=c++17", "-O1", "-g", "-fsanitize=thread", "-pthread", "-Inative", "-Isrc"]
    subprocess.run(["g++", *flags, *sources, "-o", tmp_path / "race"], cwd=ROOT, check=True)
    done = subprocess.run(
        [tmp_path / "race"], capture_output=True, text=True, timeout=90, check=False
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.splitlines() == ["9000 steps, 0 wrong"] * 2
