"""A CPU function runs beside a GPU function that it has nothing to do with.

The GPU estimates the largest eigenvalue of one matrix after another. The loop's body counts primes
in pure Python. Neither waits for the other, and there is no thread or stream to manage.
"""

import argparse
import math
import time

import gapless as gl


def largest_eigenvalue(size):
    """Of the matrix min(i, j), by power iteration. Nothing here makes the host wait."""
    xp = gl.current().xp
    index = xp.arange(1, size + 1, dtype="f8")
    matrix, vector = xp.minimum(index[:, None], index), xp.ones(size)
    for _ in range(20):
        vector = matrix @ (vector / xp.sqrt(vector @ vector))
    return xp.sqrt(vector @ vector)


def count_primes(limit):
    return sum(all(n % d for d in range(2, math.isqrt(n) + 1)) for n in range(2, limit))


def rounds(sizes, **options):
    for number, eigenvalue in enumerate(gl.stream(largest_eigenvalue, sizes, **options)):
        yield sizes[number], float(eigenvalue), count_primes(5000 + number)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", type=int, default=2000, help="try 12000 on a GPU")
    parser.add_argument("--rounds", type=int, default=10)
    options = parser.parse_args()

    sizes = range(options.size, options.size - options.rounds, -1)
    for size, eigenvalue, primes in rounds(sizes):
        print(f"size {size}: eigenvalue {eigenvalue:.4f}; {primes} primes")
    for name, depth in (("one after the other", 1), ("side by side", None)):
        start = time.perf_counter()
        list(rounds(sizes, depth=depth))
        print(f"{name}: {time.perf_counter() - start:.3f} s")


if __name__ == "__main__":
    main()
