"""A slice that was saved in another format is not left out of its series."""

import numpy as np
import pytest
import tifffile

import gapless as gl

Image = pytest.importorskip("PIL.Image")

X = np.arange(4 * 30, dtype="u1").reshape(4, 5, 6)


def save(path, image):
    if path.suffix == ".npy":
        np.save(path, image)
    elif path.suffix == ".png":
        Image.fromarray(image).save(path)
    else:
        tifffile.imwrite(path, image)


def series(folder, odd=None, suffix=".tif"):
    paths = [folder / f"s_{8 + n}{suffix if n == odd else '.tif'}" for n in range(len(X))]
    for path, image in zip(paths, X, strict=True):
        save(path, image)
    return paths


@pytest.mark.parametrize("pattern", ["s_*", ""])
@pytest.mark.parametrize("odd", [0, 1, 3])
@pytest.mark.parametrize("suffix", [".png", ".npy", ".tmp", ""])
def test_a_slice_in_another_format_is_named(tmp_path, suffix, odd, pattern):
    paths = series(tmp_path, odd, suffix)
    with pytest.raises(ValueError, match=f"has {paths[odd].name}, which is named like a slice"):
        gl.open(tmp_path / pattern)
    if suffix != ".png":
        assert np.array_equal(gl.open(paths), X)
    if odd != 1:
        assert np.array_equal(gl.open(tmp_path / "*.tif"), np.delete(X, odd, 0))


@pytest.mark.parametrize("suffix", [".tiff", ".TIF"])
def test_any_suffix_of_tiff_is_a_slice(tmp_path, suffix):
    series(tmp_path, 3, suffix)
    assert np.array_equal(gl.open(tmp_path / "s_*"), X)


def test_side_files_previews_and_other_arrays_are_ignored(tmp_path):
    series(tmp_path)
    for name in ("s_12.xml", "s_7.txt", "s_13.json", "._s_12.png", "s_8.tif.xml", "s_14.log"):
        (tmp_path / name).write_text("<notes/>")
    for name in ("s_8.png", "s_009.png", "s_10.npy", "s_mean.png", "s.png", "dark_12.npy"):
        save(tmp_path / name, X[0])
    (tmp_path / "s_15").mkdir()
    for pattern in ("", "*", "s_*"):
        assert np.array_equal(gl.open(tmp_path / pattern), X)
