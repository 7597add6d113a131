"""The products and fits that the check of the cut makes without BLAS."""

import numpy as np
import pytest

from gapless._arrays.cut.vectors import dot, fit, norm


@pytest.fixture(params=["real", "complex"])
def rows(request):
    real, imaginary = np.random.default_rng(0).normal(size=(2, 4, 1000))
    return real if request.param == "real" else real + 1j * imaginary


def test_products_are_numpys(rows):
    assert dot(rows[0], rows[1]) == pytest.approx(np.vdot(rows[0], rows[1]))
    assert norm(rows[0]) == pytest.approx(np.linalg.norm(rows[0]))


@pytest.mark.parametrize("size", [1e-200, 1, 1e200])
def test_a_fit_is_that_of_least_squares(rows, size):
    values, terms = rows[0] + 3 * rows[1], rows[1:] * size
    expected = np.linalg.lstsq(terms.T, values, rcond=None)[0]
    weights, fitted = fit(terms, values)
    np.testing.assert_allclose(weights, expected)
    np.testing.assert_allclose(fitted, expected @ terms)


def test_terms_that_are_blank_or_repeat_spoil_no_fit(rows):
    terms = np.stack([rows[0], rows[0], np.zeros(1000)])
    np.testing.assert_allclose(fit(terms, 2 * rows[0])[1], 2 * rows[0])
    assert not fit(terms[2:], rows[0])[1].any()
