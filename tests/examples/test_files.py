"""The examples on files, each against a reference that takes the whole array at once."""

import runpy
import sys

import numpy as np
import pytest
from scipy import ndimage, signal
from scipy.io import wavfile
from support import ROOT, assert_same

h5py, tifffile = pytest.importorskip("h5py"), pytest.importorskip("tifffile")


@pytest.fixture
def example(device, tmp_path, monkeypatch):
    """Runs an example as a program, in an empty folder, and returns its names."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GAPLESS_DEVICE", device)

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        return runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")

    return run


@pytest.fixture(params=["generated", "real"])
def real(request):
    """The folder of real files, or None for the example's own data."""
    return request.getfixturevalue("data") if request.param == "real" else None


def assert_close(actual, expected, tolerance=1e-5):
    assert actual.shape == expected.shape
    assert np.abs(actual - expected).max() <= tolerance * np.abs(expected).max()


def test_tomography_finds_the_densities_of_the_discs(example):
    example("tomography.py", "slices.tif")
    slices = tifffile.imread("slices.tif")
    y, x = np.indices((128, 128)) - 63.5
    assert slices.shape == (4, 128, 128)
    for centre, density in ((-25, 0.01), (25, 0.02)):
        inside = slices[:, np.hypot(x - centre, y) < 16]
        assert np.allclose(inside.mean(axis=1), density, rtol=0.01)
        assert inside.std() < 5e-4  # sampling a sharp edge leaves ripples
    assert abs(slices[:, np.hypot(x, y - 45) < 10].mean()) < 1e-4


@pytest.mark.slow
def test_tomography_of_the_tooth_equals_scipys_convolution_and_interpolation(example, data):
    example("tomography.py", "slices.tif", "--scan", data / "tooth.h5", "--centre", 295)
    with h5py.File(data / "tooth.h5") as file:
        scan = {name: dataset[()] for name, dataset in file["exchange"].items()}
    dark, white = (scan[name].mean(axis=0, dtype="f8") for name in ("data_dark", "data_white"))
    sinograms = -np.log((scan["data"] - dark) / (white - dark)).transpose(1, 0, 2)
    n = np.arange(-639, 640)
    kernel = np.sinc(n) / 2 - np.sinc(n / 2) ** 2 / 4
    y, x = np.mgrid[:640:7, :640:7] - 319.5
    for sinogram, actual in zip(sinograms, tifffile.imread("slices.tif"), strict=True):
        expected = sum(
            ndimage.map_coordinates(
                signal.convolve(projection, kernel, "same"),
                [295 + x * np.cos(angle) + y * np.sin(angle)],
                order=1,
                mode="grid-constant",
            )
            for projection, angle in zip(sinogram, np.deg2rad(scan["theta"]), strict=True)
        )
        assert_close(actual[::7, ::7], expected * np.pi / 181, 1e-3)


def test_the_tiled_image_has_no_seams(example, real):
    names = example("tiled_image.py", "y.tif", *(["--image", real / "img2d.tif"] if real else []))
    image = tifffile.imread(real / "img2d.tif") if real else names["generate"]()
    smooth = ndimage.gaussian_filter(image.astype("f8"), 2)
    expected = ndimage.zoom(smooth, 2, order=1, mode="nearest", grid_mode=True)
    assert_close(tifffile.imread("y.tif"), expected)


def test_the_filtered_volume_equals_scipys(example, real):
    names = example("volume_filter.py", "y.h5", *(["--map", real / "EMD-3001.map"] if real else []))
    volume = names["generate"]()
    if real:
        volume = np.fromfile(real / "EMD-3001.map", "<f4", offset=1184).reshape(25, 43, 73)
    with h5py.File("y.h5") as file:
        assert_same(file["data"][...], ndimage.median_filter(volume, size=3))


def test_decimation_equals_scipys_polyphase_resampling(example, real):
    names = example("decimate.py", "y.npy", *(["--wav", real / "ao73.wav"] if real else []))
    samples = wavfile.read(real / "ao73.wav")[1] if real else names["generate"]()
    assert_close(np.load("y.npy"), signal.resample_poly(samples.astype("f8"), 1, 6))
