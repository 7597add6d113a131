"""Low-pass filters a recording and makes its spectrogram, a frame at a time.

Each frame repeats the samples that the filter and the last window still need, so the result is that
of the whole signal, however long it is. The recording is a mono, 16-bit WAV file.
"""

import argparse
import functools
import wave

import numpy as np

import gapless as gl

TAPS, WINDOW, HOP = 129, 1024, 256
OVERLAP = (TAPS - 1) + (WINDOW - HOP)
FRAME = OVERLAP + 256 * HOP


@functools.cache
def weights(xp, cutoff):
    """A windowed-sinc filter and a Hann window, put on the device once."""
    taps = np.sinc(2 * cutoff * (np.arange(TAPS) - TAPS // 2)) * np.hamming(TAPS)
    return xp.asarray(taps / taps.sum()), xp.asarray(np.hanning(WINDOW + 1)[:-1])


def spectra(samples, cutoff):
    if len(samples) < OVERLAP + HOP:
        return gl.SKIP  # the end of the recording, too short for another window
    xp = gl.current().xp
    taps, window = weights(xp, cutoff)
    filtered = xp.convolve(samples.astype("f8"), taps, "valid")
    starts = xp.arange(0, len(filtered) - WINDOW + 1, HOP)
    windows = filtered[starts[:, None] + xp.arange(WINDOW)] * window
    return (xp.abs(xp.fft.rfft(windows)) ** 2).astype("f4")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("recording")
    parser.add_argument("out", nargs="?", default="spectrogram.npy")
    parser.add_argument("--cutoff", type=float, default=4000, help="in Hz")
    options = parser.parse_args()

    with open(options.recording, "rb") as file, wave.open(file) as header:
        if (header.getnchannels(), header.getsampwidth()) != (1, 2):
            parser.error(f"{options.recording} is not mono and 16-bit")
        rate = header.getframerate()
        # `wave` has left the file at the first sample.
        frames = gl.frames(file, FRAME, "<i2", overlap=OVERLAP, tail="short")
        parts = list(gl.stream(lambda samples: spectra(samples, options.cutoff / rate), frames))
    if not parts:
        parser.error(f"{options.recording} has fewer than {OVERLAP + HOP} samples")
    power = np.concatenate(parts)
    np.save(options.out, power)
    loudest = power.mean(axis=0).argmax() * rate / WINDOW
    print(f"{len(power)} spectra in {options.out}; loudest at {loudest:.0f} Hz")


if __name__ == "__main__":
    main()
