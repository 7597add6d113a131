"""MRC, against mrcfile."""

import numpy as np
import pytest
from support import assert_same, random_array

import gapless as gl

mrcfile = pytest.importorskip("mrcfile")

X = random_array((4, 5, 6), "f4")


def save(path, values=X, voxel=(1.1, 2.0, 3.0), angles=(90, 90, 90)):
    with mrcfile.new(path, values) as file:
        file.voxel_size, file.header.cellb = voxel, angles
    return path


def copied(source, out, fn=lambda x: x, **options):
    return gl.map(fn, source, out=out, device="cpu", **options)


def header_of(path):
    with mrcfile.open(path) as file:
        return file.header


def patch(path, at, data):
    with path.open("r+b") as file:
        file.seek(at)
        file.write(data)


@pytest.mark.parametrize("dtype", ["i1", "<i2", ">i2", "u2", "f2", ">f4", "c8"])
@pytest.mark.parametrize("shape", [(5, 6), (4, 5, 6), (2, 3, 5, 6)])
def test_each_mode_and_rank_is_read_by_the_mover(tmp_path, dtype, shape):
    x = np.arange(np.prod(shape)).reshape(shape).astype(dtype)
    stored = gl.open(save(tmp_path / "x.mrc", x))
    assert_same(stored[...], x)
    assert stored.span is not None
    assert stored.axes == ("t", "z", "y", "x")[-x.ndim :]


@pytest.mark.parametrize("suffix", [".map", ".mrcs", ".rec", ".ST", ".001"])
def test_voxel_sizes_are_the_spacing(tmp_path, suffix):
    stored = gl.open(save(tmp_path / f"x{suffix}"))
    assert stored.spacing == {"z": (3, "angstrom"), "y": (2, "angstrom"), "x": (1.1, "angstrom")}
    assert gl.open(save(tmp_path / "bare.mrc", voxel=0)).spacing == {}


@pytest.mark.parametrize("suffix", [".mrcs", ".st"])
def test_a_stack_of_one_image_keeps_its_first_axis(tmp_path, suffix):
    for name, images in (("a", X[:1]), ("b", X[1:])):
        with mrcfile.new(tmp_path / f"{name}{suffix}", images) as file:
            file.set_image_stack()
    assert_same(gl.open(tmp_path / f"*{suffix}", join="concat")[...], X)
    sums = gl.reduce(lambda images: images.sum(0), tmp_path / f"a{suffix}", device="cpu")
    assert_same(sums, X[0])
    assert_same(copied(X[:1], tmp_path / f"copy{suffix}")[...], X[:1])


def test_a_real_map_with_an_extended_header_and_its_axes_in_another_order(data, device):
    stored = gl.open(data / "EMD-3001.map")
    assert stored.axes == ("y", "x", "z")
    assert stored.spacing["x"] == (0.44825, "angstrom")
    assert "EMD-3001" in stored.attrs["labels"][0]
    result = gl.map(lambda x: x + x, stored, axis="z", chunk=20, device=device)
    assert_same(result, 2 * mrcfile.read(data / "EMD-3001.map"))


def test_a_file_without_a_signature_must_fit_its_header(tmp_path):
    patch(path := save(tmp_path / "x.st"), 208, bytes(8))
    assert_same(gl.open(path)[...], X)
    path.write_bytes(path.read_bytes() + b"more")
    with pytest.raises(ValueError, match="not an MRC file"):
        gl.open(path)


def test_sections_that_the_header_does_not_count_are_not_dropped(tmp_path):
    path = save(tmp_path / "x.mrc", X[:3])
    counted = path.read_bytes()
    path.write_bytes(counted + bytes(X[3].nbytes - 1))
    assert_same(gl.open(path)[...], X[:3])
    path.write_bytes(counted + X[3].tobytes())
    with pytest.raises(ValueError, match=r"dtype='<f4', offset=1024 and shape=\(4, 5, 6\)"):
        gl.open(path)
    assert_same(gl.open(path, dtype="<f4", offset=1024, shape=(4, 5, 6))[...], X)


@pytest.mark.parametrize(("flags", "dtype"), [(0, "u1"), (1, "i1")])
def test_imods_bytes_have_the_sign_that_it_states(tmp_path, flags, dtype):
    x = np.array([[-100, 100]], "i1")
    patch(path := save(tmp_path / "x.rec", x), 152, b"IMOD" + bytes([flags]))
    assert_same(gl.open(path)[...], x.view(dtype))


@pytest.mark.parametrize("kept", [500, 1024, 1500])
def test_a_truncated_map_says_so(tmp_path, kept):
    path = save(tmp_path / "x.mrc")
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(ValueError, match="truncated"):
        gl.open(path)


@pytest.mark.parametrize(
    ("index", "angles"),
    [
        (np.s_[...], (80, 100, 120)),
        (np.s_[1:, ::2], (80, 100, 120)),
        (np.s_[..., ::-1], (80, 80, 60)),
        (np.s_[::-1, :, ::-1], (100, 100, 60)),
        (np.s_[:, 0], (90, 90, 100)),
    ],
)
def test_a_skewed_cell_keeps_its_angles(tmp_path, index, angles):
    stored = gl.open(save(tmp_path / "x.mrc", angles=(80, 100, 120)))
    assert stored.attrs["cell_angles"] == [80, 100, 120]
    copied(stored.view[index], tmp_path / "y.mrc")
    assert header_of(tmp_path / "y.mrc").cellb.item() == angles


def test_angles_outlast_resampling_and_a_spacing_that_is_given(tmp_path):
    path = save(tmp_path / "x.mrc", angles=(80, 100, 120))
    out = gl.output(tmp_path / "y.mrc", spacing={"x": (2.2, "angstrom")})
    found = copied(path, out, lambda x: x.repeat(2, 0)[..., ::2], scale=2)
    assert [found.spacing[name][0] for name in "zyx"] == [1.5, 2, 2.2]
    assert header_of(out.path).cellb.item() == (80, 100, 120)
    copied(path, tmp_path / "s%d.mrc")
    assert header_of(tmp_path / "s0.mrc").cellb.item() == (90, 90, 120)


def test_the_origin_of_a_skewed_cell_is_cartesian(tmp_path):
    stored = gl.open(save(tmp_path / "x.mrc", angles=(90, 90, 120)))
    once = copied(stored.view[:, 2:], tmp_path / "y.mrc")
    copied(once.view[:, 1:, 1:], tmp_path / "z.mrc")
    root = 3**0.5
    assert header_of(tmp_path / "y.mrc").origin.item() == pytest.approx((-2, 2 * root, 0))
    assert header_of(tmp_path / "z.mrc").origin.item() == pytest.approx((1.1 - 3, 3 * root, 0))


def test_a_real_map_keeps_its_angles(data, tmp_path):
    copied(data / "EMD-3001.map", tmp_path / "y.mrc")
    angles = header_of(tmp_path / "y.mrc").cellb.item()
    assert angles == header_of(data / "EMD-3001.map").cellb.item() != (90, 90, 90)


@pytest.mark.parametrize("name", ["y.ome.tif", "y.h5", "y.zarr", "y.nc"])
def test_a_format_without_angles_gets_no_spacing_for_skewed_axes(tmp_path, name):
    stored = gl.open(save(tmp_path / "x.mrc", angles=(90, 100, 90)))
    assert copied(stored, tmp_path / name).spacing == {"y": (2, "angstrom")}
    assert copied(stored.view[0], tmp_path / f"plane_{name}").spacing.keys() == {"y", "x"}


def test_joined_maps_whose_angles_differ_have_no_spacing_along_those_axes(tmp_path):
    skewed, upright = save(tmp_path / "a.mrc", angles=(90, 100, 90)), save(tmp_path / "b.mrc")
    assert gl.open([skewed, skewed]).spacing.keys() == {"z", "y", "x"}
    assert gl.open([skewed, upright]).spacing.keys() == {"y"}
    assert gl.open([upright, skewed]).spacing.keys() == {"y"}


@pytest.mark.parametrize("angles", [(0, 0, 0), (90, 90, 0), (130, 130, 130), (np.nan, 90, 90)])
def test_angles_that_make_no_cell_count_as_right_ones(tmp_path, angles):
    found = copied(save(tmp_path / "x.mrc", angles=angles), tmp_path / "y.h5")
    assert found.spacing.keys() == {"z", "y", "x"}
