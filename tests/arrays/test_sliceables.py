"""A mask is never lost, whatever kind of array hides it."""

import numpy as np
import pytest
from support import assert_same

import gapless as gl

X = np.arange(10.0)


class Lazy:
    """Its slices are masked arrays, as those of netCDF4 are."""

    shape, dtype = X.shape, X.dtype

    def __init__(self, limit):
        self.values = np.ma.masked_greater(X, limit)

    def __getitem__(self, index):
        return self.values[index]


def behind_dask(limit):
    array = pytest.importorskip("dask.array")
    return array.ma.masked_greater(array.from_array(X, chunks=5), limit)


@pytest.mark.parametrize("make", [Lazy, behind_dask])
def test_masked_values_are_refused_and_an_empty_mask_is_not(make):
    for arrays in ([make(7)], [X, gl.whole(make(7))]):
        with pytest.raises(TypeError, match=r"array \d is a masked array"):
            gl.map(lambda x, *_: x, *arrays, chunk=3, device="cpu")
    assert_same(gl.map(np.negative, make(99), chunk=3, device="cpu"), -X)


class Quantity:
    """Like Pint's, which has Dask's methods whatever it wraps."""

    def __init__(self, values):
        self.values, self.shape, self.dtype = values, values.shape, values.dtype

    def __getitem__(self, index):
        return Quantity(self.values[index])

    def __array__(self, dtype=None, copy=None):
        return self.values

    def __dask_graph__(self):
        return None


def test_a_wrapper_that_could_hold_a_dask_array_need_not():
    assert_same(gl.map(np.negative, Quantity(X), chunk=3, device="cpu"), -X)


@pytest.mark.parametrize("in_place", [False, True])
def test_a_series_as_out_is_filled_by_position(in_place):
    series = pytest.importorskip("pandas").Series(X, index=np.arange(10)[::-1])
    gl.map(np.negative, series if in_place else X, out=series, chunk=3, device="cpu")
    assert_same(series.to_numpy(), -X)


@pytest.mark.parametrize(
    ("package", "make", "fix"),
    [
        ("scipy.sparse", lambda sparse: sparse.eye_array(3), "toarray"),
        ("torch", lambda torch: torch.eye(3).to_sparse(), "to_dense"),
        ("pandas", lambda pandas: pandas.DataFrame({"a": X}), "each column"),
        ("xarray", lambda xarray: xarray.Dataset({"a": ("x", X)}), "or variable"),
    ],
    ids=["matrix", "tensor", "table", "dataset"],
)
def test_what_is_nearly_an_array_is_told_how_to_become_one(package, make, fix):
    with pytest.raises(TypeError, match=f"^array 0 is a .*{fix}"):
        gl.map(pytest.fail, make(pytest.importorskip(package)), device="cpu")


def test_a_whole_sparse_tensor_reaches_fn_as_it_is():
    torch = pytest.importorskip("torch")
    x, w = torch.arange(12.0).reshape(4, 3), torch.eye(3).to_sparse()
    assert gl.map(lambda x, w: (w @ x.T).T, x, gl.whole(w), chunk=3, device="cpu").equal(x)


def test_so_is_another_librarys_masked_array():
    class Masked(np.ndarray):
        """As Astropy's, which does not derive from NumPy's."""

        _mask = X > 7

    with pytest.raises(TypeError, match="is a masked array"):
        gl.map(np.negative, X.view(Masked), device="cpu")
    with pytest.raises(TypeError, match="a result is a masked array"):
        gl.map(lambda x: x.view(Masked), X, chunk=3, device="cpu")
