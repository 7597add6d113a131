"""Low-pass a recording of any length, and keep every sixth sample.

python examples/decimate.py slow.npy                          # a generated signal
python examples/decimate.py slow.npy --wav ao73.wav
"""

import argparse
import wave
from fractions import Fraction

import numpy as np
from scipy import signal

import gapless as gl

FACTOR = 6
REACH = 10 * FACTOR


def open_wav(path):
    with open(path, "rb") as file, wave.open(file) as sound:
        if (sound.getnchannels(), sound.getsampwidth()) != (1, 2):
            raise ValueError(f"{path} is not one channel of 16-bit samples.")
        return gl.open(path, shape=sound.getnframes(), dtype="<i2", offset=file.tell())


def low_pass_and_thin(samples, taps):
    # "valid" consumes the halo, so map has nothing to crop.
    return gl.current().xp.convolve(samples.astype("f4"), taps, "valid")[::FACTOR]


def decimate(samples, out, chunk=60_000):
    taps = signal.firwin(2 * REACH + 1, 1 / FACTOR, window=("kaiser", 5.0)).astype("f4")
    return gl.map(
        low_pass_and_thin,
        samples,
        gl.whole(taps),
        chunk=chunk,
        halo=REACH,
        boundary="constant",
        crop=False,
        scale=Fraction(1, FACTOR),
        out=out,
    )


def generate():
    seconds = np.arange(200_003) / 48_000
    return (10_000 * signal.chirp(seconds, 100, seconds[-1], 12_000)).astype("i2")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", nargs="?", default="slow.npy")
    parser.add_argument("--wav", help="default: a generated signal")
    arguments = parser.parse_args()
    print(decimate(open_wav(arguments.wav) if arguments.wav else generate(), arguments.out))
