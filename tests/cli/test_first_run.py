"""What someone who has just cloned the project meets."""

import numpy as np
import pytest
from support import random_array

import gapless as gl
from gapless._cli import demo
from gapless._cli.main import main


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_bare_command_lists_the_others(capsys):
    assert main([]) == 2
    listed = {line.split()[0] for line in capsys.readouterr().err.splitlines() if line}
    assert {"demo", "info", "bench", "map", "explain"} <= listed


def test_the_demo_gives_the_loop_chunks_as_large_as_those_of_gapless(monkeypatch, capsys):
    lengths = {"loop": [], "gapless": []}

    def note_the_length(xp, chunk):
        try:
            gl.current()
        except RuntimeError:
            lengths["loop"].append(len(chunk))
        else:
            lengths["gapless"].append(len(chunk))
        return chunk[2:-2]

    monkeypatch.setattr(demo, "smooth_and_compress", note_the_length)
    assert main(["demo", "--device", "cpu"]) == 0
    assert max(lengths["loop"]) == pytest.approx(max(lengths["gapless"]), rel=0.01)
    assert "one chunk" not in capsys.readouterr().out


def test_the_demo_says_when_a_file_is_too_small_to_show_overlap(capsys):
    np.save("x.npy", random_array((64, 8), "f4"))
    assert main(["demo", "x.npy", "--device", "cpu"]) == 0
    assert "one chunk, so nothing can overlap" in capsys.readouterr().out
