"""`gapless map` with batches and blended tiles."""

import numpy as np
import pytest
from support import random_array
from tile_loops import looped, scores

from gapless._cli.main import main

STEPS = """
from tile_loops import scores

def net(batch):
    assert batch.ndim == 3
    return scores(2)(batch)

def labels(p):
    return p.argmax(0)
"""


def test_the_flags_are_the_options(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x = random_array((30, 20), "f4")
    np.save("x.npy", x)
    (tmp_path / "steps.py").write_text(STEPS)
    flags = "--axis -2,-1 --chunk 6 --halo 2 --boundary edge --batch 4 --blend gaussian --graph"
    words = f"map steps.py:net x.npy -o y.npy --finish steps.py:labels {flags} --device cpu"
    assert main(words.split()) == 0
    expected, _ = looped(scores(2), x, (6, 6), [(2, 2)] * 2, "edge", blend="gaussian")
    np.testing.assert_array_equal(np.load("y.npy"), expected.argmax(0))


@pytest.mark.parametrize(
    ("halo", "shape"), [("2:1", (7, 7)), ("2,1", (8, 6)), ("2:1,0", (7, 4)), ("2", (8, 8))]
)
def test_one_uneven_halo_holds_for_every_axis(tmp_path, monkeypatch, halo, shape):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", np.ones((4, 4)))
    (tmp_path / "steps.py").write_text(
        "def count(x):\n    return x * 0 + x.shape[0] * 10 + x.shape[1]"
    )
    flags = f"--axis 0,1 --chunk 4 --halo {halo} --boundary edge --device cpu"
    assert main(f"map steps.py:count x.npy -o y.npy {flags}".split()) == 0
    assert divmod(np.load("y.npy")[0, 0], 10) == shape


def test_each_output_may_have_its_own_out_axis(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", x := np.arange(64).reshape(8, 8))
    (tmp_path / "steps.py").write_text("def both(x):\n    return x, x[0, :1]")
    words = "map steps.py:both x.npy --axis 0,1 --chunk 4 --out-axis 0,1 --out-axis 0 --device cpu"
    assert main(f"{words} -o image.npy -o table.npy".split()) == 0
    np.testing.assert_array_equal(np.load("image.npy"), x)
    assert np.load("table.npy").tolist() == [0, 4, 32, 36]
    assert main(f"{words} -o one.npy".split()) == 1
    assert "--out-axis is given 2 times, and -o 1" in capsys.readouterr().err
