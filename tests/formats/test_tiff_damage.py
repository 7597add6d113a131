"""A TIFF file that lacks something is refused, whatever tifffile logs or fills in."""

import logging
import os

import numpy as np
import pytest
from support import assert_same

import gapless as gl

tifffile = pytest.importorskip("tifffile")

X = np.random.default_rng(0).integers(1, 256, (3, 2, 20, 24), "u1")
IMAGE = np.random.default_rng(1).integers(1, 256, (40, 56), "u1")
SWEEP_STEP = 61


@pytest.fixture(autouse=True)
def silence():
    logging.disable()
    yield
    logging.disable(logging.NOTSET)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "x.tif"


def change(path, name, edit):
    """Edit the last strip's or tile's entry in "Offsets" or "ByteCounts"."""
    with tifffile.TiffFile(path, mode="r+") as file:
        page = file.pages[0]
        tag = page.tags[("Tile" if page.is_tiled else "Strip") + name]
        tag.overwrite([*tag.value[:-1], edit(tag.value[-1])])


@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize(
    "storage",
    [
        {},
        {"metadata": None, "rowsperstrip": 4},
        {"bigtiff": True, "tile": (16, 16)},
        {"imagej": True},
        {"ome": True},
        {"metadata": None, "software": "SI.4"},
        {"imagej": True, "truncate": True},
        {"truncate": True},
    ],
    ids=str,
)
def test_a_file_cut_at_any_length_is_refused_or_read_whole(path, storage, compression):
    if compression and "truncate" in storage:
        storage = storage | {"truncate": False, "byteorder": ">"}
    tifffile.imwrite(path, X, compression=compression, **storage)
    whole = gl.open(path)[...]
    assert_same(whole.reshape(X.shape), X)
    for size in range(path.stat().st_size - 1, 0, -SWEEP_STEP):
        os.truncate(path, size)
        try:
            outcome = np.array_equal(gl.open(path), whole)
        except ValueError as error:
            outcome = "truncated" in str(error)
        assert outcome, size


@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize("pages", [1, 3, 5])
@pytest.mark.parametrize(
    "description",
    [
        "ImageJ=1.54\nimages=6\nslices=6\n",
        "ImageJ=1.54\nimages=6\nchannels=2\nframes=3\nhyperstack=true\n",
        '{"shape": [3, 2, 4, 6]}',
        '<OME><Image><Pixels DimensionOrder="XYCZT" SizeX="6" SizeY="4" SizeC="2" SizeZ="3" '
        'SizeT="1"><TiffData/></Pixels></Image></OME>',
    ],
    ids=["stack", "hyperstack", "shaped", "ome"],
)
def test_a_recording_that_stopped_early_is_refused(path, description, pages, compression):
    with tifffile.TiffWriter(path) as file:
        for number in range(pages):
            text = None if number else description
            file.write(IMAGE[:4, :6], description=text, metadata=None, compression=compression)
    with pytest.raises(ValueError, match="describes 6 images"):
        gl.open(path)


def test_an_ome_set_needs_all_of_its_files(tmp_path):
    images = "".join(
        '<Image><Pixels DimensionOrder="XYCZT" SizeX="24" SizeY="20" SizeC="1" SizeZ="2" SizeT="1">'
        f'<TiffData PlaneCount="2"><UUID FileName="{n}.tif">id{n}</UUID></TiffData>'
        "</Pixels></Image>"
        for n in range(3)
    )
    for n in range(3):
        text = f'<OME UUID="id{n}">{images}</OME>'
        tifffile.imwrite(tmp_path / f"{n}.tif", X[n], description=text, metadata=None)
    assert_same(gl.open(tmp_path / "0.tif")[...], X)
    assert_same(gl.open(f"{tmp_path}/0.tif::1")[...], X[1])
    (tmp_path / "2.tif").unlink()
    with pytest.raises(ValueError, match="describes 6 images, and only 4"):
        gl.open(tmp_path / "0.tif")
    for several in (tmp_path, tmp_path / "*.tif"):
        with pytest.raises(ValueError, match=r"lacks 2\.tif.*a list"):
            gl.open(several)
    assert_same(gl.open(tmp_path / "[01].tif")[...], X[:2])
    for n in range(2):
        (tmp_path / f"{n}.tif").rename(tmp_path / f"renamed_{n}.tif")
    assert_same(gl.open(tmp_path)[...], X[:2])


@pytest.mark.parametrize(
    "description", ['{"shape": [40, 56], "axes": "Z"}', '{"shape": [80, 112]}']
)
def test_a_stale_description_is_no_damage_even_in_a_file_called_corrupt(tmp_path, description):
    logging.disable(logging.NOTSET)
    tifffile.imwrite(tmp_path / "corrupt.tif", IMAGE, description=description, metadata=None)
    assert_same(gl.open(tmp_path / "corrupt.tif")[...], IMAGE)


@pytest.mark.parametrize("storage", [{}, {"rowsperstrip": 16}, {"tile": (32, 32)}], ids=str)
@pytest.mark.parametrize(
    "codec",
    [None, "zlib", "lzw", "packbits", "zstd", "lzma", "lerc", "png", "jpeg", "jpeg2000", "jpegxr"],
)
def test_a_short_strip_or_tile_is_refused_in_any_codec(path, codec, storage):
    pytest.importorskip("imagecodecs")
    tifffile.imwrite(path, np.tile(IMAGE, (2, 2))[:64, :64], compression=codec, **storage)
    assert_same(gl.open(path)[...], tifffile.imread(path))
    change(path, "ByteCounts", lambda count: count * 3 // 4)
    with pytest.raises(ValueError, match=r"x\.tif (is truncated|that starts at .* is damaged)"):
        gl.open(path)[...]


def test_a_short_segment_is_named(path):
    tifffile.imwrite(path, IMAGE, tile=(32, 32))
    change(path, "ByteCounts", lambda count: count - 1)
    with pytest.raises(ValueError, match="tile 3 of a page ends before its last pixel"):
        gl.open(path)[...]


@pytest.mark.parametrize(
    ("dtype", "storage"),
    [
        ("?", {}),
        ("u2", {"bitspersample": 12}),
        ("f4", {"compression": "lzw", "predictor": True, "byteorder": ">"}),
    ],
    ids=str,
)
def test_packed_and_predicted_strips_are_not_taken_for_short_ones(path, dtype, storage):
    pytest.importorskip("imagecodecs")
    x = (IMAGE[:, :51] // 100).astype(dtype)
    tifffile.imwrite(path, x, rowsperstrip=16, **storage)
    assert_same(gl.open(path)[...], x)


@pytest.mark.parametrize("name", ["Offsets", "ByteCounts"])
@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize("storage", [{"rowsperstrip": 16}, {"tile": (32, 32)}], ids=str)
def test_a_segment_with_no_offset_or_no_count_is_refused(path, storage, compression, name):
    tifffile.imwrite(path, IMAGE, compression=compression, **storage)
    change(path, name, lambda _: 0)
    with pytest.raises(ValueError, match="lacks some of its strips or tiles"):
        gl.open(path)


def test_a_lone_plain_strip_needs_an_offset_but_no_count(path):
    tifffile.imwrite(path, IMAGE)
    change(path, "ByteCounts", lambda _: 0)
    assert_same(gl.open(path)[...], IMAGE)
    change(path, "Offsets", lambda _: 0)
    with pytest.raises(ValueError, match="lacks some of its strips"):
        gl.open(path)


def test_strips_are_left_out_only_by_gdal(path):
    def leave_out(tags):
        tifffile.imwrite(path, IMAGE, rowsperstrip=16, extratags=tags)
        change(path, "Offsets", lambda _: 0)
        change(path, "ByteCounts", lambda _: 0)
        return gl.open(path)[...]

    nodata = (42113, "s", 0, "7", True)
    assert_same(leave_out([nodata]), np.vstack([IMAGE[:32], np.full((8, 56), 7, "u1")]))
    with pytest.raises(ValueError, match="lacks some of its strips"):
        leave_out([])


def test_tiles_that_were_left_out_are_empty(path):
    tile = IMAGE[:16, :16]
    tifffile.imwrite(path, iter([tile, None]), shape=(16, 32), dtype="u1", tile=(16, 16))
    assert_same(gl.open(path)[...], np.hstack([tile, 0 * tile]))


def test_a_fax_strip_that_lacks_rows_is_refused(path):
    pytest.importorskip("imagecodecs", minversion="2026.3.6")
    # In CCITT group 4, these bits are a row of 3 white and 5 black, and a 1 repeats each edge.
    bits = "001" + "1000" + "0011" + "11" * 63
    coded = np.packbits([int(bit) for bit in bits]).tobytes()
    tifffile.imwrite(path, np.zeros((64, 8), bool))
    with tifffile.TiffFile(path, mode="r+") as file:
        file.pages[0].tags["Compression"].overwrite(4)
        file.filehandle.seek(file.pages[0].dataoffsets[0])
        file.filehandle.write(coded)
    change(path, "ByteCounts", lambda _: len(coded))
    assert_same(gl.open(path)[...], np.tile(np.arange(8) >= 3, (64, 1)))
    change(path, "ByteCounts", lambda count: count // 2)
    with pytest.raises(ValueError, match=r"x\.tif (is truncated|that starts at .* is damaged)"):
        gl.open(path)[...]


@pytest.mark.parametrize("whole_pages", [0, 1, 3])
@pytest.mark.parametrize("metadata", [{}, None], ids=["shaped", "bare"])
def test_a_file_whose_writer_was_killed_in_a_page_is_damaged(path, whole_pages, metadata):
    def tiles(writer):
        yield IMAGE[:16, :16]
        writer.filehandle.flush()
        left.append(path.read_bytes())
        yield IMAGE[:16, 16:32]

    left, options = [], {"tile": (16, 16), "metadata": metadata, "maxworkers": 1}
    with tifffile.TiffWriter(path) as writer:
        for _ in range(whole_pages):
            writer.write(IMAGE[:16, :32], **options)
        writer.write(tiles(writer), shape=(16, 32), dtype="u1", **options)
    path.write_bytes(left[0])
    with pytest.raises(ValueError, match="its writer was killed"):
        gl.open(path)


def test_an_empty_header_at_the_very_end_loses_nothing(path):
    tifffile.imwrite(path, IMAGE, metadata=None)
    with tifffile.TiffFile(path) as file:
        link = file.pages.next_page_offset
    data = bytearray(path.read_bytes())
    data[link : link + 4] = len(data).to_bytes(4, "little")
    path.write_bytes(data + bytes(6))
    assert_same(gl.open(path)[...], IMAGE)
