import re
import runpy

import pytest
from support import ROOT


def run(name, monkeypatch, capsys):
    pytest.importorskip("numba")
    monkeypatch.setenv("GAPLESS_DEVICE", "cpu")
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
    return capsys.readouterr().out


def test_the_echo_comes_back(monkeypatch, capsys):
    assert "10,000 round trips" in run("echo.py", monkeypatch, capsys)


@pytest.mark.slow
def test_each_change_to_the_controller_sharpens_the_image(monkeypatch, capsys):
    printed = run("adaptive_optics.py", monkeypatch, capsys)
    cautious, bolder, best = map(float, re.findall(r"residual ([\d.]+)", printed))
    assert 1 > cautious > bolder > best
