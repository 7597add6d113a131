"""Prices a call option: the GPU simulates batch n + 1 while the CPU folds batch n into the mean.

The source never ends. The loop stops when the standard error is small enough.
"""

import argparse
import itertools
import math

import numpy as np

import gapless as gl

SPOT, STRIKE, RATE, VOLATILITY, YEARS = 100.0, 105.0, 0.03, 0.2, 1.0
STEPS, PATHS = 16, 100_000


def final_prices(seed):
    xp = gl.current().xp
    dt = YEARS / STEPS
    shocks = xp.random.default_rng(seed).standard_normal((STEPS, PATHS))
    returns = (RATE - VOLATILITY**2 / 2) * dt + VOLATILITY * math.sqrt(dt) * shocks
    return SPOT * xp.exp(returns.sum(axis=0))


def black_scholes():
    def normal(x):
        return (1 + math.erf(x / math.sqrt(2))) / 2

    spread = VOLATILITY * math.sqrt(YEARS)
    d = (math.log(SPOT / STRIKE) + RATE * YEARS) / spread + spread / 2
    return SPOT * normal(d) - STRIKE * math.exp(-RATE * YEARS) * normal(d - spread)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--error", type=float, default=0.005, help="the standard error to reach")
    options = parser.parse_args()

    count = total = squares = 0
    with gl.stream(final_prices, itertools.count()) as batches:
        for prices in batches:
            payoffs = math.exp(-RATE * YEARS) * np.maximum(prices - STRIKE, 0)
            count += len(payoffs)
            total += payoffs.sum()
            squares += (payoffs**2).sum()
            mean = total / count
            error = math.sqrt((squares / count - mean**2) / count)
            if error < options.error:
                break
    print(f"price {mean:.4f} +- {error:.4f} from {count} paths; exact {black_scholes():.4f}")


if __name__ == "__main__":
    main()
