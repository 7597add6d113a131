"""A camera: sends numbered frames of a drifting star to the first peer that connects.

python camera_sender.py --port 5000 &
python camera_receiver.py tcp://127.0.0.1:5000
"""

import argparse
import socket
import struct
import time

import numpy as np

HEADER = struct.Struct("<Qd")  # the frame's number, and when it was taken


def pictures(shape):
    """Yield noise with a few hot pixels, and a 3 x 3 star that moves one column a frame."""
    rng = np.random.default_rng(0)
    sky = rng.integers(100, 200, shape, "<u2")
    sky[::17, ::17] = 4000
    while True:
        for column in range(1, shape[1] - 1):
            frame = sky.copy()
            frame[9:12, column - 1 : column + 2] = 2000
            yield frame


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--port", type=int, default=5000, help="0 picks a free one")
    parser.add_argument("--shape", type=int, nargs=2, default=(1080, 1920))
    parser.add_argument("--count", type=int, default=300)
    parser.add_argument("--rate", type=float, default=100, help="frames a second")
    options = parser.parse_args()

    with socket.create_server(("127.0.0.1", options.port)) as listener:
        print(f"tcp://127.0.0.1:{listener.getsockname()[1]}", flush=True)
        connection, _ = listener.accept()
    with connection:
        start = time.monotonic()
        for number, frame in zip(range(options.count), pictures(options.shape), strict=False):
            time.sleep(max(0, start + number / options.rate - time.monotonic()))
            connection.sendall(HEADER.pack(number, time.time()))
            connection.sendall(frame)


if __name__ == "__main__":
    main()
