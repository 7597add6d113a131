"""TIFF files as GDAL and other programs save them, where tifffile alone reads other values."""

import numpy as np
import pytest
from support import assert_same, random_array

import gapless as gl

tifffile = pytest.importorskip("tifffile")
imagecodecs = pytest.importorskip("imagecodecs")

X = random_array((12, 32, 48), "u2")
DEFLATE = {"compression": "zlib"}


def read(path):
    return gl.map(lambda x: x, path, chunk=5, device="cpu")


def no_data(text):
    return [(42113, "s", 0, text, True)]


def overwrite(path, **tags):
    with tifffile.TiffFile(path, mode="r+") as file:
        for name, value in tags.items():
            file.pages.first.tags[name].overwrite(value)


@pytest.mark.parametrize("description", [None, "ImageJ=1.54\nimages=12\nslices=12\n"])
@pytest.mark.parametrize("odd", [4, 11])
@pytest.mark.parametrize(
    ("usual", "other"),
    [
        ({}, DEFLATE),
        (DEFLATE, {**DEFLATE, "predictor": True}),
        ({**DEFLATE, "rowsperstrip": 16}, {**DEFLATE, "rowsperstrip": 20}),
    ],
    ids=["compression", "predictor", "strips"],
)
def test_one_page_of_a_stack_may_be_stored_in_another_way(tmp_path, usual, other, odd, description):
    with tifffile.TiffWriter(tmp_path / "x.tif") as file:
        for number, page in enumerate(X):
            storage = other if number == odd else usual
            file.write(page, metadata=None, description=None if number else description, **storage)
    assert_same(read(tmp_path / "x.tif"), X)


def test_a_page_with_more_strips_is_no_damage(tmp_path):
    with tifffile.TiffWriter(tmp_path / "x.tif") as file:
        for number, page in enumerate(X):
            file.write(page, metadata=None, rowsperstrip=4 if number == 4 else 16, **DEFLATE)
    assert_same(read(tmp_path / "x.tif"), X)


@pytest.mark.parametrize("odd", [X[4].view("i2"), X[4, :20]], ids=["type", "height"])
def test_a_page_of_another_kind_is_not_read_as_the_others(tmp_path, odd):
    with tifffile.TiffWriter(tmp_path / "x.tif") as file:
        for page in (*X[:4], odd, *X[5:]):
            file.write(page, metadata=None)
    with pytest.raises(ValueError, match="several shapes or types"):
        gl.open(tmp_path / "x.tif")


@pytest.mark.parametrize(
    ("dtype", "text", "value"),
    [
        ("f4", "-3.4028234663852886e+38", np.finfo("f4").min),
        ("f4", "3.4e+38", 3.4e38),
        ("f4", "nan", np.nan),
        ("i2", "-9999.0", -9999),
        ("i2", "255", 255),
        ("u8", "18446744073709551614", 2**64 - 2),
        ("u1", "nan", 0),
        ("u1", "-9999", 0),
    ],
)
def test_a_tile_that_was_left_out_has_the_no_data_value(tmp_path, dtype, text, value):
    expected = np.ones((16, 32), dtype)
    expected[:, 16:] = value
    tifffile.imwrite(
        tmp_path / "x.tif", iter([expected[:, :16], None]), shape=(16, 32), dtype=dtype,
        tile=(16, 16), extratags=no_data(text),
    )  # fmt: skip
    np.testing.assert_array_equal(read(tmp_path / "x.tif"), expected, strict=True)


def test_an_image_whose_only_strip_was_left_out_has_the_no_data_value(tmp_path):
    tifffile.imwrite(tmp_path / "x.tif", X[0], metadata=None, extratags=no_data("7"))
    overwrite(tmp_path / "x.tif", StripOffsets=0, StripByteCounts=0)
    assert_same(read(tmp_path / "x.tif"), np.full_like(X[0], 7))


def test_a_mask_is_no_second_image(tmp_path):
    with tifffile.TiffWriter(tmp_path / "x.tif") as file:
        file.write(X[0], metadata=None)
        file.write(X[0] > 99, metadata=None, subfiletype=4, photometric="mask")
    assert_same(read(tmp_path / "x.tif"), X[0])
    assert_same(read(f"{tmp_path}/x.tif::1"), X[0] > 99)


def lerc(path, expected, stored, masks, **options):
    """Write one strip as libtiff does."""
    strip = imagecodecs.lerc_encode(
        np.ascontiguousarray(stored), masks=masks, planar=masks is not None and masks.ndim == 3
    )
    tifffile.imwrite(
        path, iter([strip]), shape=expected.shape, dtype=expected.dtype, compression="lerc",
        photometric="rgb" if expected.ndim == 3 else None, **options,
    )  # fmt: skip
    return path


@pytest.mark.parametrize("samples", ["one", "with one mask", "with a mask each"])
def test_lerc_keeps_nan(tmp_path, samples):
    planes = X[:3].astype("f4")
    planes[:, 3:9] = np.nan
    if samples == "with a mask each":
        planes[1, 20] = np.nan
    expected = planes[0] if samples == "one" else np.moveaxis(planes, 0, -1)
    stored, masked = (planes, planes) if samples == "with a mask each" else (expected, planes[0])
    path = lerc(tmp_path / "x.tif", expected, np.nan_to_num(stored), ~np.isnan(masked))
    np.testing.assert_array_equal(read(path), expected, strict=True)


@pytest.mark.parametrize("clear_rows", [0, 5])
def test_lerc_keeps_alpha(tmp_path, clear_rows):
    expected = random_array((32, 48, 4), "u1")
    expected[..., 3], expected[:clear_rows] = 255, 0
    masks = expected[..., 3] > 0 if clear_rows else None
    assert_same(read(lerc(tmp_path / "x.tif", expected, expected[..., :3], masks)), expected)


def test_colours_in_jpeg_planes_of_their_own(tmp_path):
    planes = [imagecodecs.jpeg8_encode(plane) for plane in X[:3].astype("u1")]
    # libtiff leaves out JFIF's segment, which follows the first marker.
    strips = [plane[:2] + plane[20:] for plane in planes]
    tifffile.imwrite(
        tmp_path / "x.tif", iter(strips), shape=(3, 32, 48), dtype="u1", compression="jpeg",
        photometric="rgb", planarconfig="separate",
    )  # fmt: skip
    assert_same(read(tmp_path / "x.tif"), np.stack(list(map(imagecodecs.jpeg8_decode, planes))))


@pytest.mark.parametrize(
    ("tags", "cause"),
    [({"Compression": 32909}, "compression PIXARLOG"), ({"SampleFormat": 5}, "complex numbers")],
    ids=["compression", "predictor"],
)
def test_a_coding_without_a_decoder_is_not_called_damage(tmp_path, tags, cause):
    tifffile.imwrite(tmp_path / "x.tif", X[0].astype("i4"), predictor=True, **DEFLATE)
    overwrite(tmp_path / "x.tif", **tags)
    with pytest.raises(ValueError, match=f"{cause}, which .* cannot decode"):
        gl.open(tmp_path / "x.tif")


def test_complex_floats_may_have_a_predictor(tmp_path):
    values = (X + 1j / (1.0 + X)).astype("c8")
    tifffile.imwrite(tmp_path / "x.tif", values, predictor=3, **DEFLATE)
    assert_same(read(tmp_path / "x.tif"), values)


@pytest.mark.parametrize("bigtiff", [False, True])
def test_colour_pages_that_are_alike_are_not_parsed_each(tmp_path, monkeypatch, bigtiff):
    values = random_array((12, 8, 8, 5), "i2")
    options = {"photometric": "rgb", "planarconfig": "contig", "bigtiff": bigtiff}
    tifffile.imwrite(tmp_path / "x.tif", values, **options, **DEFLATE)
    monkeypatch.delattr(tifffile.TiffFrame, "aspage")
    assert_same(read(tmp_path / "x.tif"), values)


@pytest.mark.parametrize("dtype", ["i4", "f2"], ids=["format", "bits"])
def test_a_colour_page_of_another_type_is_not_read_as_the_others(tmp_path, dtype):
    with tifffile.TiffWriter(tmp_path / "x.tif") as file:
        for number in range(12):
            file.write(np.ones((8, 8, 3), dtype if number == 4 else "f4"), photometric="rgb",
                       metadata=None, **DEFLATE)  # fmt: skip
    with pytest.raises(ValueError, match="several shapes or types"):
        gl.open(tmp_path / "x.tif")
