"""Follows the star of camera_sender.py: a Numba kernel smooths each frame, and Python finds it.

Frame n + 1 arrives while the GPU smooths frame n and the loop below looks at frame n - 1.
"""

import argparse
import time

import numba
import numpy as np
from numba import cuda

import gapless as gl

HEADER = np.dtype([("number", "<u8"), ("taken", "<f8")])


def box_mean(frame, row, column):
    rows, columns = frame.shape
    if row < 1 or column < 1 or row >= rows - 1 or column >= columns - 1:
        return 0
    total = 0
    for i in range(row - 1, row + 2):
        for j in range(column - 1, column + 2):
            total += np.int64(frame[i, j])
    return total // 9


box_mean_on_gpu, box_mean_on_cpu = cuda.jit(box_mean, device=True), numba.njit(box_mean)


@cuda.jit
def smooth_on_gpu(frame, out):
    column, row = cuda.grid(2)
    if row < frame.shape[0] and column < frame.shape[1]:
        out[row, column] = box_mean_on_gpu(frame, row, column)


@numba.njit(nogil=True)
def smooth_on_cpu(frame, out):
    for row in range(frame.shape[0]):
        for column in range(frame.shape[1]):
            out[row, column] = box_mean_on_cpu(frame, row, column)


def smooth(item):
    header, frame = item
    out = gl.empty_like(frame)
    if isinstance(frame, np.ndarray):
        smooth_on_cpu(frame, out)
    else:
        blocks = -(-frame.shape[1] // 32), -(-frame.shape[0] // 8)
        # Given CuPy's arrays as they are, Numba would wait on the host for the previous frame.
        smooth_on_gpu[blocks, (32, 8)](*(cuda.as_cuda_array(a, sync=False) for a in (frame, out)))
    return header, out


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("address", nargs="?", default="tcp://127.0.0.1:5000")
    parser.add_argument("--shape", type=int, nargs=2, default=(1080, 1920))
    parser.add_argument("--live", action="store_true", help="drop frames rather than fall behind")
    options = parser.parse_args()

    frames = gl.frames(options.address, options.shape, "<u2", header=HEADER, timeout=10)
    with gl.stream(smooth, frames, on_full="drop_oldest" if options.live else "block") as images:
        for header, image in images:
            row, column = np.unravel_index(image.argmax(), image.shape)
            age = (time.time() - header["taken"]) * 1e3
            print(f"frame {header['number']}: star at ({row}, {column}), {age:.1f} ms old")
    print(images.stats)


if __name__ == "__main__":
    main()
