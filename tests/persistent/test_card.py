import os
import subprocess
import sys

import pytest
from support import ROOT


@pytest.mark.timeout(600)
@pytest.mark.usefixtures("build")
@pytest.mark.parametrize("marks", ["not slow", pytest.param("slow", marks=pytest.mark.slow)])
def test_the_code_for_a_real_card_passes_on_an_emulated_one(marks):
    folder = "tests/persistent/emulated"
    # The conftest files above it would load the real driver, and so may another package's plugin.
    options = ["-p", "pytest_timeout", "-p", "no:cacheprovider", "--confcutdir", folder]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", *options, "-m", marks, folder],
        env={**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        cwd=ROOT, capture_output=True, text=True, check=False,
    )  # fmt: skip
    assert done.returncode == 0, done.stdout + done.stderr
