"""A name from a file cannot steer the terminal on which Python prints an error."""

import traceback

import h5py
import numpy as np
import pytest

import gapless as gl

RED = "\x1b[31m\x9b"
X = np.ones((4, 4), "i2")


def two_datasets(file):
    file["a" + RED] = file["b"] = X


def broken_link(file):
    file["data"] = h5py.ExternalLink("gone" + RED, "x")


def missing_source(file):
    layout = h5py.VirtualLayout(X.shape, X.dtype)
    layout[:] = h5py.VirtualSource("gone" + RED, "x", X.shape)
    file.create_virtual_dataset("data", layout)


def damaged_chunk(file):
    dataset = file.create_dataset("a" + RED, X.shape, X.dtype, compression="gzip")
    dataset.id.write_direct_chunk((0, 0), b"junkjunk")


@pytest.mark.parametrize("fill", [two_datasets, broken_link, missing_source, damaged_chunk])
def test_an_error_quotes_a_name_as_text(tmp_path, fill):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        fill(file)
    with pytest.raises(ValueError, match=r"\?\[31m\?") as caught:
        gl.map(np.copy, tmp_path / "x.h5", device="cpu")
    assert "\x1b" not in "".join(traceback.format_exception(caught.value))
