"""A first resident kernel: it is launched once, and sends back whatever it is sent."""

import time

import numpy as np

import gapless as gl


def echo(request, answer):
    for i in gl.spread(len(answer)):
        answer[i] = request[i]


def main():
    message = gl.Spec(256, "f4")
    requests = np.random.default_rng(0).random((10_000, 256), "f4")
    seconds = []
    with gl.Persistent(echo, inputs=message, outputs=message) as kernel:
        for request in requests:
            start = time.perf_counter()
            answer = kernel(request)
            seconds.append(time.perf_counter() - start)
            assert np.array_equal(answer, request)
        print(f"{len(requests):,} round trips of 1 KiB; launches: {kernel.launches}")
    median, tail = np.percentile(seconds, [50, 99]) * 1e6
    print(f"median {median:.1f} µs, 99th percentile {tail:.1f} µs")


if __name__ == "__main__":
    main()
