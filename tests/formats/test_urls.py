"""URLs, in fsspec's memory and on a server of the test's own."""

import base64
import itertools
import multiprocessing
import os
import pickle
import shutil
import ssl
import threading
import traceback

import numpy as np
import pytest
from stored_kinds import KINDS, assert_equal, mapped, numbers, save
from web_server import Server

import gapless as gl
from gapless._core import url_text
from gapless._formats import remote, url_failures, urls

fsspec = pytest.importorskip("fsspec")
pytest.importorskip("aiohttp")

X = numbers((9, 10, 12))
LARGE = numbers((40, 64, 64))
SECRET = "hunter2"


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setattr(urls, "_PAUSES", (0, 0))
    (tmp_path / "web").mkdir()
    with Server(tmp_path / "web") as server:
        yield server
        server.shutdown()


@pytest.fixture
def upload(tmp_path):
    """Copies a folder into fsspec's memory, and gives its URL."""
    store, root = fsspec.filesystem("memory"), f"/{tmp_path.name}"

    def upload(folder):
        for file in filter(os.path.isfile, folder.rglob("*")):
            store.pipe(f"{root}/{file.relative_to(folder)}", file.read_bytes())
        return f"memory:/{root}"

    yield upload
    store.rm(root, recursive=True)


def is_data(request):
    return request.command == "GET" and "/c/" in request.path


@pytest.mark.parametrize("kind", KINDS)
def test_each_format_is_read_from_a_url(server, upload, kind):
    save(server.folder, kind, X)
    for root in (server.url, upload(server.folder)):
        stored = gl.open(f"{root}/{kind}")
        assert_equal(mapped(stored, "sim", axis=1, chunk=4, halo=1), X)
        assert_equal(pickle.loads(pickle.dumps(stored.view[::-2, 3])), X[::-2, 3])
        assert stored.axes == gl.open(server.folder / kind).axes


@pytest.mark.parametrize("kind", ["c.npy", "fortran.npy", "deflate.tif", "gzip.h5"])
def test_a_large_file_is_read_in_ranges(server, kind, monkeypatch):
    monkeypatch.setattr(remote, "_RANGE", 20_000)
    monkeypatch.setattr(remote, "_GAP", 5_000)
    stored = gl.open(f"{server.url}/{save(server.folder, kind, LARGE).name}")
    for index in (np.s_[:], np.s_[3:9, 10:20], np.s_[:, :, 5]):
        assert_equal(stored[index], LARGE[index])


def test_patterns_folders_lists_and_raw_files(server, upload):
    for number, plane in enumerate(X):
        save(server.folder, "gzip.h5", plane, f"s{number}_")
    root = upload(server.folder)
    assert_equal(mapped(f"{root}/s*.h5::data", chunk=4), X)
    assert_equal(gl.open(root), X)
    assert_equal(mapped([f"{server.url}/s{n}_gzip.h5" for n in (4, 2)]), X[[4, 2]])
    X.tofile(server.folder / "x.raw")
    assert_equal(gl.open(f"{server.url}/x.raw", (-1, 10, 12), "i2"), X)


def test_a_group_is_listed_where_that_can_be_done(server, upload):
    group = pytest.importorskip("zarr").open_group(server.folder / "store", mode="w")
    group.create_array("a/b", data=X, dimension_names=("t", "y", "x"))
    group.create_array("a/t", data=np.arange(9) * 2, dimension_names=("t",))
    assert_equal(gl.open(f"{upload(server.folder)}/store"), X)
    for name in ("store::a/b", "store/a/b"):
        assert gl.open(f"{server.url}/{name}").spacing == {"t": (2, None)}
    with pytest.raises(ValueError, match="cannot list"):
        gl.open(f"{server.url}/store")


def test_a_store_may_be_all_that_a_server_has(server):
    zarr, asked = pytest.importorskip("zarr"), []
    zarr.create_array(server.folder, data=X, dimension_names=tuple("tyx"))
    stored = gl.open(server.url)
    server.fault = asked.append
    assert (stored.axes, asked) == (tuple("tyx"), [])
    assert_equal(stored, X)


def test_scanimages_last_page_is_not_lost(server):
    with pytest.importorskip("tifffile").TiffWriter(server.folder / "x.tif") as file:
        for plane in X:
            file.write(plane, description="state.acq=1", metadata=None, contiguous=False)
    assert_equal(gl.open(server.folder / "x.tif"), X)
    assert_equal(gl.open(f"{server.url}/x.tif"), X)
    os.truncate(server.folder / "x.tif", 2000)
    with pytest.raises(ValueError, match="truncated"):
        gl.open(server.folder / "x.tif")


def test_links_lead_to_other_urls_and_virtual_datasets_are_refused(server):
    h5py = pytest.importorskip("h5py")
    save(server.folder, "gzip.h5", X)
    with h5py.File(server.folder / "master.h5", "w") as file:
        file["data"] = -X  # what HDF5 would find, if it looked for the link's name here
        for number in (1, 2):
            file[f"entry/data/data_{number:06}"] = h5py.ExternalLink("gzip.h5", "data")
        file["soft"] = h5py.SoftLink("entry/data/data_000001")
        file["abroad"] = h5py.ExternalLink(f"x::{server.url}/gzip.h5", "data")
        layout = h5py.VirtualLayout(X.shape, X.dtype)
        layout[:] = h5py.VirtualSource("gzip.h5", "data", X.shape)
        file.create_virtual_dataset("virtual", layout)
    assert_equal(gl.open(f"{server.url}/master.h5"), np.concatenate([X, X]))
    assert_equal(gl.open(f"{server.url}/master.h5::soft"), X)
    with pytest.raises(ValueError, match="another URL"):
        gl.open(f"{server.url}/master.h5::abroad")
    with pytest.raises(ValueError, match="in other files"):
        gl.open(f"{server.url}/master.h5::virtual")


def test_all_the_chunks_of_a_read_are_asked_for_at_once(server):
    stored = gl.open(f"{server.url}/{save(server.folder, 'v3.zarr', X).name}")
    all_there = threading.Barrier(27, timeout=30)
    server.fault = lambda request: (is_data(request) and all_there.wait() and None) or None
    assert_equal(stored, X)


def test_several_chunks_of_a_run_wait_for_the_server_together(server):
    stored = gl.open(f"{server.url}/{save(server.folder, 'v3.zarr', LARGE[:16, :4, :4]).name}")
    all_there = threading.Barrier(4, timeout=30)
    server.fault = lambda request: (is_data(request) and all_there.wait() and None) or None
    assert_equal(mapped(stored, chunk=4), LARGE[:16, :4, :4])


@pytest.mark.parametrize("fault", ["cut", "hang up", 503, 429])
def test_a_failure_that_passes_is_outlasted(server, fault):
    stored, seen = gl.open(f"{server.url}/{save(server.folder, 'v3.zarr', X).name}"), set()
    server.fault = lambda request: None if request.path in seen else seen.add(request.path) or fault
    assert_equal(stored, X)


@pytest.mark.parametrize("fault", ["cut", "hang up", 500, 403, 400])
def test_a_chunk_that_fails_is_not_taken_for_one_that_was_never_written(server, fault):
    stored = gl.open(f"{server.url}/{save(server.folder, 'v3.zarr', X).name}")
    server.fault = lambda request: fault if request.path.endswith("c/1/1/1") else None
    with pytest.raises(OSError, match="c/1/1/1"):
        mapped(stored)
    server.fault = lambda request: 404 if request.path.endswith("c/1/1/1") else None
    assert not stored[4:8, 4:8, 4:8].any()


def test_a_store_that_has_gone_gives_no_zeros(server):
    stored = gl.open(f"{server.url}/{save(server.folder, 'v3.zarr', X).name}")
    shutil.rmtree(server.folder / "v3.zarr")
    with pytest.raises(ValueError, match="changed or gone"):
        stored[:]


def test_a_store_that_refuses_what_it_lacks_is_read(server):
    save(server.folder, "v2.zarr", X)
    server.fault = lambda request: None if (server.folder / request.path[1:]).exists() else 403
    assert_equal(gl.open(f"{server.url}/v2.zarr"), X)


def test_a_server_that_ignores_ranges_gives_no_wrong_numbers(server):
    stored = gl.open(f"{server.url}/{save(server.folder, 'c.npy', LARGE).name}")
    server.fault = lambda _: "short"
    with pytest.raises(OSError, match="bytes for a part of"):
        stored[3]
    server.honours_ranges = False
    with pytest.raises(OSError, match="ignores ranges"):
        stored[3]
    with pytest.raises(ValueError, match="does not send parts"):
        gl.open(f"{server.url}/c.npy")


@pytest.mark.parametrize("name", ["x.npy", "x.zarr", "x"])
def test_what_is_missing_is_told_from_what_is_refused(server, name):
    with pytest.raises(FileNotFoundError, match=name):
        gl.open(f"{server.url}/{name}")
    server.fault = lambda _: 403
    with pytest.raises(PermissionError, match="403 Forbidden"):
        gl.open(f"{server.url}/{name}")


def test_a_file_that_changes_is_noticed(server):
    path = save(server.folder, "c.npy", X)
    stored = gl.open(f"{server.url}/c.npy")
    with pytest.raises(ValueError, match="changed while"):
        gl.map(lambda x: os.utime(path, (0, 0)) or x, stored, chunk=3, device="cpu")
    asked = set()
    server.fault = lambda request: asked.add(request.command)
    with pytest.raises(ValueError, match="changed since it was opened"):
        mapped(stored)
    assert asked == {"HEAD"}


@pytest.mark.parametrize("kind", ["c.npy", "v3.zarr"])
def test_a_run_resumes_only_on_the_same_numbers(server, upload, tmp_path, kind):
    def run(root, fails_at):
        def fn(x):
            assert gl.current().start != fails_at
            return x

        out = tmp_path / f"{root[:4]}.npy"
        return gl.map(fn, f"{root}/{kind}", chunk=2, out=out, resume="unchecked", device="cpu")

    save(server.folder, kind, X)
    roots = server.url, upload(server.folder)
    for root in roots:
        with pytest.raises(AssertionError):
            run(root, 6)
        assert_equal(run(root, 0), X)
        with pytest.raises(AssertionError):
            run(root, 6)
    save(server.folder, kind, -X)
    upload(server.folder)
    for root in roots:
        with pytest.raises(ValueError, match="resume"):
            run(root, None)


@pytest.mark.parametrize("kind", ["c.npy", "gzip.h5", "v3.zarr", "deflate.tif"])
@pytest.mark.parametrize("way", ["user", "query", "options"])
def test_credentials_reach_the_server_and_nothing_else(server, tmp_path, kind, way):
    save(server.folder, kind, X)
    url, options = f"{server.url}/{kind}", None
    match way:
        case "user":
            url = url.replace("//", f"//me:{SECRET}@")
        case "query":
            url += f"?token={SECRET}"
        case _:
            options = {"headers": {"Authorization": SECRET}}
    keys = SECRET, base64.b64encode(f"me:{SECRET}".encode()).decode()

    def guard(request):
        return None if any(key in f"{request.path}{request.headers}" for key in keys) else 401

    server.fault = guard
    stored = gl.open(url, storage_options=options)
    with gl.trace() as trace:
        assert_equal(mapped(pickle.loads(pickle.dumps(stored)), chunk=4), X)
    trace.save(tmp_path / "trace.json")
    with pytest.raises(ZeroDivisionError):
        gl.map(lambda x: x * (1 // (8 - gl.current().start)), stored, chunk=4, device="cpu",
               out=tmp_path / "y.npy", resume=True)  # fmt: skip
    texts = [repr(stored), repr(stored.view[0].reopen), repr(vars(stored))]
    texts += [path.read_text() for path in (tmp_path / "trace.json", *tmp_path.glob("y*/*.json"))]
    for fault, call in itertools.product(
        (403, 500, "hang up", 404),
        (lambda: stored[:], lambda: gl.open(url, storage_options=options)),
    ):
        server.fault = lambda _, fault=fault: fault
        with pytest.raises((OSError, ValueError)) as caught:
            call()
        error = caught.value
        while error is not None:
            texts += [repr(error), *traceback.format_exception_only(error)]
            error = error.__cause__ or error.__context__
    with pytest.raises(ValueError, match="does not write") as caught:
        mapped(X, out=url)
    assert not [text for text in [*texts, str(caught.value)] if any(key in text for key in keys)]


@pytest.mark.parametrize(
    ("text", "shown", "name"),
    [
        ("https://me:pw@host:8/x.h5?sig=pw#pw", "https://host:8/x.h5", None),
        ("hf://a/b@main/x.h5", "hf://a/b@main/x.h5", None),
        ("https://host/x.h5?sig=pw::a/b", "https://host/x.h5", "a/b"),
        ("https://host/x.h5::a/b?sig=pw", "https://host/x.h5", "a/b"),
        ("https://host/x.h5?sig=p::w&to=me@host", "https://host/x.h5", None),
        ("http://[::1]:8/x.h5", "http://[::1]:8/x.h5", None),
        ("ftp://me:p::w@host/x.h5", "ftp://host/x.h5", None),
        ("ftp://me:p/w@host/x.h5", "ftp://…", None),
        ("ftp://me:12?w@host/x.h5", "ftp://…", None),
        ("zip://x.h5::ftp://me:pw@host/x.zip::a", "zip://x.h5::ftp://host/x.zip", "a"),
    ],
)
def test_how_a_url_is_split_and_shown(text, shown, name):
    url, found = url_text.split_name(text)
    assert (url_text.shown(url), found) == (shown, name)


def test_options_without_a_url_and_unknown_protocols_are_refused(tmp_path):
    with pytest.raises(ValueError, match="is for a URL"):
        gl.open(save(tmp_path, "c.npy", X), storage_options={"key": SECRET})
    with pytest.raises(ValueError, match="knows no pigeon://"):
        gl.open("pigeon://x.npy")
    assert gl.open(f"file://{tmp_path}/c.npy").span is not None


def test_chunks_from_a_url_are_decoded_on_the_device(server, card):
    zarr = pytest.importorskip("zarr")
    blosc = zarr.codecs.BloscCodec(cname="lz4")
    zarr.create_array(server.folder / "x.zarr", data=X, chunks=(2, 10, 12), compressors=blosc)
    shutil.make_archive(server.folder / "x.zarr", "zip", server.folder / "x.zarr")
    for path in (f"{server.url}/x.zarr", server.folder / "x.zarr.zip"):
        assert_equal(mapped(gl.open(path, decode="device"), card, chunk=4), X)


def sharded(folder):
    zarr = pytest.importorskip("zarr")
    zarr.create_array(folder / "x.zarr", data=LARGE, chunks=(5, 32, 64), shards=(20, 64, 64))
    return "x.zarr"


@pytest.mark.parametrize("kind", ["c.npy", "gzip.h5", "deflate.tif", "plain.h5"])
@pytest.mark.parametrize("new", ["as long", "shorter"])
def test_a_file_that_was_replaced_is_not_sliced_by_its_old_header(server, kind, new):
    path = save(server.folder, kind, LARGE)
    os.utime(path, (0, 0))
    stored = gl.open(f"{server.url}/{kind}")
    save(server.folder, kind, LARGE.view("f4") if new == "as long" else X)
    with pytest.raises(ValueError, match="changed since it was opened"):
        stored[30]


def test_an_archive_that_was_replaced_is_not_called_damaged(server):
    store = server.folder / sharded(server.folder)
    os.utime(shutil.make_archive(store, "zip", store), (0, 0))
    stored = gl.open(f"{server.url}/x.zarr.zip")
    shutil.make_archive(store, "zip", server.folder, "x.zarr")
    with pytest.raises(ValueError, match="changed since it was opened"):
        stored[30]


def test_a_file_with_the_same_etag_has_not_changed(server):
    save(server.folder, "c.npy", X)
    stored, count = gl.open(f"{server.url}/c.npy"), itertools.count()
    server.labels = lambda etag: {"ETag": f"W/{etag}", "Last-Modified": next(count)}
    assert_equal(mapped(stored, chunk=4), X)


def test_a_server_that_likes_to_compress_is_read(server):
    server.compresses = True
    for name in (save(server.folder, "c.npy", LARGE).name, sharded(server.folder)):
        assert_equal(gl.open(f"{server.url}/{name}"), LARGE)


def test_shards_are_read_from_a_server_that_cannot_count_from_the_end(server):
    server.fault = lambda request: "all" if "=-" in request.headers.get("Range", "") else None
    assert_equal(gl.open(f"{server.url}/{sharded(server.folder)}"), LARGE)


def test_a_whole_shard_is_not_fetched_for_its_table(server):
    stored = gl.open(f"{server.url}/{sharded(server.folder)}")
    server.honours_ranges = False
    # Whoever reads the body finds it cut.
    server.fault = lambda request: "cut" if is_data(request) else None
    with pytest.raises(OSError, match="The server ignores ranges"):
        stored[0]


@pytest.mark.parametrize("kind", ["c.npy", "v3.zarr"])
@pytest.mark.parametrize("redirected", [False, True])
def test_a_signed_query_arrives_as_it_was_spelled(server, kind, redirected):
    query = "?name=a%2Fb%3B%20c%2A&signature=d%2Be%3D"

    def guard(request):
        if "?" not in request.path:
            return request.path + query
        return None if request.path.endswith(query) else 403

    save(server.folder, kind, X)
    server.fault = guard
    assert_equal(gl.open(f"{server.url}/{kind}{'' if redirected else query}"), X)


@pytest.mark.parametrize("kind", ["c.npy", "v3.zarr"])
def test_a_url_may_have_spaces_and_a_fragment(server, kind):
    name = save(server.folder, kind, X, "é +").name
    assert_equal(gl.open(f"{server.url}/{name}#top"), X)
    assert_equal(gl.open(f"{server.url}/{name}?for=é b"), X)


def test_options_may_stand_under_the_protocols_name(server):
    save(server.folder, "c.npy", X)
    server.fault = lambda request: None if SECRET in str(request.headers) else 401
    options = {"http": {"client_kwargs": {"headers": {"Authorization": SECRET}}}}
    assert_equal(gl.open(f"{server.url}/c.npy", storage_options=options), X)


@pytest.mark.timeout(60)
def test_a_server_that_stalls_is_given_up(server, monkeypatch):
    save(server.folder, "v3.zarr", X)
    monkeypatch.setattr("gapless._formats.web._PATIENCE", 1)
    stored = gl.open(f"{server.url}/v3.zarr", storage_options={"headers": {"A": "new session"}})
    over = threading.Event()
    server.fault = lambda request: "hang up" if is_data(request) and over.wait() else None
    try:
        with pytest.raises(OSError, match="stopped answering"):
            stored[0, 0, 0]
    finally:
        over.set()


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("kind", ["c.npy", "v3.zarr"])
def test_a_forked_child_reads_what_its_parent_opened(server, kind):
    stored = gl.open(f"{server.url}/{save(server.folder, kind, X).name}")
    child = multiprocessing.get_context("fork").Process(target=assert_equal, args=(stored, X))
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0
    assert_equal(stored, X)


@pytest.mark.parametrize("name", ["x.h5", "x.zarr/zarr.json"])
def test_a_login_page_is_called_one(server, name):
    (server.folder / name).parent.mkdir(exist_ok=True)
    (server.folder / name).write_text("\n<!DOCTYPE html><title>Sign in</title>")
    with pytest.raises(ValueError, match="a web page"):
        gl.open(f"{server.url}/{name.partition('/')[0]}")


def test_a_failure_of_tls_is_called_one(server):
    with pytest.raises(OSError, match="no https"):
        gl.open(f"{server.url.replace('http', 'https')}/x.npy")
    untrusted = url_failures.failure(server.url, ssl.SSLCertVerificationError(1, "self-signed"))
    assert "SSL_CERT_FILE" in str(untrusted)


def logged(server, fault=lambda request: None):
    """Return a list that gains the method and the range of each request."""
    log = []

    def note(request):
        log.append((request.command, request.headers.get("Range")))
        return fault(request)

    server.fault = note
    return log


def refuse_head(request):
    return 403 if request.command == "HEAD" else None


@pytest.mark.parametrize("kind", ["c.npy", "gzip.h5", "deflate.tif"])
def test_a_read_needs_no_request_for_the_version(server, kind):
    stored = gl.open(f"{server.url}/{save(server.folder, kind, LARGE).name}")
    log = logged(server)
    assert_equal(stored[30], LARGE[30])
    assert ("HEAD", None) not in log
    assert_equal(mapped(stored, chunk=1), LARGE)
    assert log.count(("HEAD", None)) <= 3


def test_a_url_that_is_signed_only_for_get_is_not_fetched_for_its_version(server):
    path, log = save(server.folder, "c.npy", LARGE), logged(server, refuse_head)
    stored = gl.open(f"{server.url}/c.npy")
    assert_equal(mapped(stored, chunk=8), LARGE)
    os.utime(path, (0, 0))
    with pytest.raises(ValueError, match="changed since it was opened"):
        stored[30]
    assert ("GET", None) not in log


def test_an_empty_file_has_a_size_though_it_has_no_first_byte(server):
    server.fault = lambda request: refuse_head(request) or 416
    assert urls.Url(f"{server.url}/x", {}).stat().st_size == 0


@pytest.mark.parametrize("label", ["Last-Modified", "Unknown"])
def test_a_file_without_an_etag_is_seen_to_change(server, label):
    server.labels = lambda etag: {label: etag}
    os.utime(save(server.folder, "c.npy", X), (0, 0))
    stored = gl.open(f"{server.url}/c.npy")
    save(server.folder, "c.npy", X + 1 if label == "Last-Modified" else LARGE)
    with pytest.raises(ValueError, match="changed since it was opened"):
        stored[3]


def test_a_read_that_fetches_nothing_sees_a_change(server):
    with pytest.importorskip("h5py").File(server.folder / "x.h5", "w") as file:
        file.create_dataset("data", X.shape, X.dtype, chunks=True, compression="gzip")
    stored = gl.open(f"{server.url}/x.h5")
    os.utime(server.folder / "x.h5", (0, 0))
    with pytest.raises(ValueError, match="changed since it was opened"):
        stored[3]


@pytest.mark.parametrize("samples", [(), (3,)], ids=["grey", "colour"])
def test_the_directories_of_a_tiff_are_fetched_once(server, monkeypatch, samples):
    monkeypatch.setattr(urls, "_BLOCKS_KEPT", 2)
    pages = np.random.default_rng(0).integers(0, 256, (12, 400, 400, *samples), "u1")
    pytest.importorskip("tifffile").imwrite(server.folder / "x.tif", pages, compression="zlib")
    log = logged(server)
    stored = gl.open(f"{server.url}/x.tif")
    assert len(log) < 1.5 * len(pages)
    assert_equal(stored[7], pages[7])


@pytest.mark.parametrize(
    ("location", "sent"),
    [("/a b.npy", "/a%20b.npy"), ("/a%20b.npy?n=a b&s=%2F%2a|", "/a%20b.npy?n=a%20b&s=%2F%2a|")],
    ids=["path", "query"],
)
def test_a_redirect_may_have_spaces(server, location, sent):
    np.save(server.folder / "a b.npy", X)
    server.fault = lambda request: {"/x.npy": location, sent: None}.get(request.path, 403)
    assert_equal(gl.open(f"{server.url}/x.npy"), X)
