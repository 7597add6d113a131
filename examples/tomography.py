"""Filtered back-projection: cut the projections along axis 1, join the slices along axis 0.

    python examples/tomography.py slices.tif                      # a generated scan of two discs
    python examples/tomography.py slices.tif --scan tooth.h5 --centre 295

A scan is a Data Exchange file, whose `exchange/data` has the axes (angle, row, column).
"""

import argparse
import tempfile
from pathlib import Path

import h5py
import numpy as np

import gapless as gl


def reconstruct(scan, out, centre=None):
    data, dark, white = (f"{scan}::exchange/data{part}" for part in ("", "_dark", "_white"))
    angles = np.deg2rad(gl.open(f"{scan}::exchange/theta")[:])
    width = gl.open(data).shape[2]
    centre = (width - 1) / 2 if centre is None else centre

    def slices(data, dark, white, ramp):
        xp = gl.current().xp
        dark, white = (frames.mean(axis=0, dtype="f4") for frames in (dark, white))
        absorption = -xp.log(xp.maximum((data - dark) / (white - dark), 1e-6))
        spectrum = xp.fft.rfft(absorption, 2 * width) * ramp
        return back_project(xp.fft.irfft(spectrum)[..., :width], angles, centre)

    # A slice is larger than the row that it comes from, so the chunk is given, not guessed.
    rows = max(1, 2**24 // width**2)
    ramp = gl.whole(ramp_filter(2 * width))
    return gl.map(slices, data, dark, white, ramp, axis=1, chunk=rows, out_axis=0, out=out)


def ramp_filter(length):
    """The spectrum of the Ram-Lak kernel."""
    distance = np.minimum(np.arange(length), length - np.arange(length))
    kernel = np.where(distance % 2, -1 / (np.pi * np.maximum(distance, 1)) ** 2, 0)
    kernel[0] = 1 / 4
    return np.fft.rfft(kernel).real.astype("f4")


def back_project(filtered, angles, centre):
    xp = gl.current().xp
    _, rows, width = filtered.shape
    # Rays that miss the detector land on these zeros.
    filtered = xp.pad(filtered, ((0, 0), (0, 0), (1, 2)))
    x = xp.arange(width, dtype="f4") - (width - 1) / 2
    image = xp.zeros((rows, width, width), "f4")
    for projection, angle in zip(filtered, angles, strict=True):
        column = x * float(np.cos(angle)) + x[:, None] * float(np.sin(angle)) + (centre + 1)
        column = column.clip(0, width + 1)
        left = column.astype("i4")
        weight = column - xp.floor(column)
        image += projection[:, left] * (1 - weight) + projection[:, left + 1] * weight
    return image * (np.pi / len(angles))


def generate(scan, width=128, rows=4):
    """Two discs that absorb 0.01 and 0.02 a pixel, 25 pixels left and right of the axis."""
    theta = np.arange(180.0)
    column = np.arange(width) - (width - 1) / 2
    absorption = 0
    for x, density in ((-25, 0.01), (25, 0.02)):
        distance = column - x * np.cos(np.deg2rad(theta))[:, None]
        absorption += 2 * density * np.sqrt(np.maximum(20**2 - distance**2, 0))
    with h5py.File(scan, "w") as file:
        counts = 100 + 1000 * np.exp(-absorption, dtype="f4")
        file["exchange/data"] = counts[:, None].repeat(rows, axis=1)
        file["exchange/data_dark"] = np.full((2, rows, width), 100, "f4")
        file["exchange/data_white"] = np.full((2, rows, width), 1100, "f4")
        file["exchange/theta"] = theta
    return scan


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", nargs="?", default="slices.tif")
    parser.add_argument("--scan", help="default: a generated one")
    parser.add_argument("--centre", type=float, help="the column of the axis of rotation")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        scan = arguments.scan or generate(Path(folder, "scan.h5"))
        print(reconstruct(scan, arguments.out, arguments.centre))
