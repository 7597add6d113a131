"""Products and fits of long vectors, without BLAS. Pure.

After one call of BLAS on so many values, its threads spin on every core for a tenth of a second.
The copies need those cores, and are far slower meanwhile.
"""

import math

import numpy as np

from gapless._core.dtypes import Array


def dot(first: Array, second: Array) -> complex:
    """Do as `np.vdot` does."""
    return complex(np.einsum("n,n", first.conj(), second))


def norm(vector: Array) -> float:
    return math.sqrt(dot(vector, vector).real)


def fit(terms: Array, values: Array) -> tuple[Array, Array]:
    """Return the weights with which the few rows of `terms` come nearest, and that weighted sum."""
    # Scaled so, the products of very large or very small terms stay finite.
    scale = np.abs(terms).max(initial=0) or 1.0
    scaled = terms / scale
    products = np.einsum("an,bn->ab", scaled.conj(), scaled)
    weights = np.linalg.lstsq(products, np.einsum("an,n->a", scaled.conj(), values), rcond=None)[0]
    return weights / scale, np.einsum("a,an->n", weights, scaled)
