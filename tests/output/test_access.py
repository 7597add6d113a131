"""A draft and its result are open to those who could reach what they replace, and no others."""

import os
import stat
import struct
import tempfile
from pathlib import Path

import numpy as np
import pytest
from sample_files import SUFFIXES, save

import gapless as gl

X = np.arange(8.0).reshape(4, 2)
ACL, DEFAULT_ACL = "system.posix_acl_access", "system.posix_acl_default"
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root may give a file away")


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    usual = os.umask(0o002)
    yield
    os.umask(usual)


def mode(path):
    return stat.S_IMODE(os.stat(path).st_mode)


def write(out, look=mode):
    """Return what `look` saw of the draft's folder during the run."""

    def fn(x):
        seen.extend(map(look, Path().glob("*.gapless-partial")))
        return x

    seen = []
    gl.map(fn, X, chunk=1, out=out, device="cpu")
    (one,) = set(seen)
    return one


def set_attribute(path, name, value):
    try:
        os.setxattr(path, name, value)
    except OSError:
        pytest.skip(f"this file system has no {name}")


def acl_with(user, rights):
    """The owner may do anything, `user` has these rights, and nobody else has any."""
    entries = [(1, 7, -1), (2, rights, user), (4, 0, -1), (16, rights, -1), (32, 0, -1)]
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)


def acl_of(path):
    return os.getxattr(path, ACL) if ACL in os.listxattr(path) else None


@pytest.mark.parametrize(("file", "folder"), [(0o600, 0o700), (0o640, 0o750), (0o660, 0o770)])
@pytest.mark.parametrize("out", ["y.npy", "y.h5::another"])
def test_a_draft_is_as_private_as_its_file(out, file, folder):
    path = save(Path(out.partition("::")[0]), X)
    path.chmod(file)
    assert write(out) == folder
    assert mode(path) == file


def test_a_folder_is_private_before_anything_is_in_it(monkeypatch):
    def watch(path, *arguments, mkdir=os.mkdir):
        mkdir(path, *arguments)
        modes.append(mode(path))

    modes = []
    save(Path("y.npy"), X).chmod(0o600)
    monkeypatch.setattr(os, "mkdir", watch)
    write("y.npy")
    assert modes == [0o700]


def test_the_draft_of_an_array_in_a_private_store_is_private():
    pytest.importorskip("zarr")
    write("y.zarr::a")
    Path("y.zarr").chmod(0o700)
    assert write("y.zarr::a") == write("y.zarr::b") == 0o700


def test_a_new_file_gets_the_umask():
    assert write("y.npy") == 0o775
    assert mode("y.npy") == 0o664


def test_a_default_acl_reaches_new_files_and_not_those_that_lacked_it():
    save(Path("old.npy"), X).chmod(0o640)
    set_attribute(".", DEFAULT_ACL, acl_with(1234, 7))
    Path("plain").touch()
    assert write("new.npy", acl_of) == acl_with(1234, 7)
    assert acl_of("new.npy") == acl_of("plain")
    assert write("old.npy", acl_of) is acl_of("old.npy") is None


def test_a_files_acl_is_kept_and_guards_its_draft():
    set_attribute(save(Path("y.npy"), X), ACL, acl_with(1234, 6))
    assert write("y.npy", acl_of) == acl_with(1234, 7)
    assert acl_of("y.npy") == acl_with(1234, 6)


@pytest.mark.parametrize("out", [*(f"y{suffix}" for suffix in SUFFIXES), "y.h5::another"])
def test_extended_attributes_are_kept(out):
    save(path := Path(out.partition("::")[0]), X)
    set_attribute(path, "user.sample", b"7")
    write(out)
    assert os.getxattr(path, "user.sample") == b"7"


@as_root
@pytest.mark.parametrize("suffix", [".npy", SUFFIXES[-1]])
def test_owner_group_and_mode_are_kept_throughout(suffix):
    def all_of(path):
        return [path, *path.rglob("*")]

    out = save(Path(f"y{suffix}"), X)
    for path in all_of(out):
        os.chown(path, 1234, 4321)
        path.chmod(0o750 if path.is_dir() else 0o640)
    assert write(out, lambda folder: folder.stat().st_gid) == 4321
    for path in all_of(out):
        assert (path.stat().st_uid, path.stat().st_gid) == (1234, 4321)
        assert mode(path) == (0o750 if path.is_dir() else 0o640)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_series_and_its_draft_are_as_private_as_the_slices_that_they_replace(axis):
    def fn(x):
        drafts.update(map(mode, Path().glob("*.gapless-partial")))
        return x

    drafts, stack = set(), np.ones((3, 2, 2))
    gl.map(np.positive, stack[:2], out="y%d.npy", device="cpu")
    for path in Path().iterdir():
        path.chmod(0o640)
    gl.map(fn, stack, axis=axis, chunk=1, out="y%d.npy", device="cpu")
    assert drafts == {0o750}
    assert [mode(path) for path in Path().iterdir()] == [0o640] * 3


@pytest.mark.parametrize("suffix", [".npy", ".h5", ".zarr"])
def test_a_recording_keeps_the_rights_and_attributes_of_what_it_replaces(suffix):
    def rights():
        status = out.stat()
        return status.st_mode, status.st_gid, acl_of(out), os.getxattr(out, "user.sample")

    set_attribute(out := save(Path(f"y{suffix}"), X), ACL, acl_with(1234, 7))
    set_attribute(out, "user.sample", b"7")
    os.chown(out, -1, 4321 if os.geteuid() == 0 else -1)
    before = rights()
    gl.stream(np.negative, X, out=out, overwrite=True, device="cpu").run()
    assert rights() == before


def test_a_group_that_cannot_be_kept_passes_no_rights_to_another(monkeypatch):
    def refuse(*_):
        raise PermissionError

    others = [4321] if os.geteuid() == 0 else set(os.getgroups()) - {os.getegid()}
    if not others:
        pytest.skip("this user has one group")
    os.chown(save(Path("y.npy"), X), -1, min(others))
    Path("y.npy").chmod(0o660)
    monkeypatch.setattr(os, "chown", refuse)
    assert write("y.npy") == 0o700
    assert mode("y.npy") == 0o600


@pytest.mark.parametrize("suffix", [".npy", ".h5", ".zarr"])
def test_a_recording_goes_where_a_link_leads(suffix):
    link = Path(f"link{suffix}")
    link.symlink_to(save(Path(f"y{suffix}"), X))
    gl.stream(np.negative, X, out=link, overwrite=True, device="cpu").run()
    assert link.is_symlink()
    assert np.array_equal(gl.open(f"y{suffix}")[...], -X)


@as_root
@pytest.mark.parametrize(("name", "locked"), [("y.npy", "y.npy"), ("y%d.npy", "y1.npy")])
def test_a_file_that_the_user_may_not_write_is_refused_before_any_work(name, locked):
    with tempfile.TemporaryDirectory() as folder:  # pytest's own are closed to other users
        Path(folder).chmod(0o777)
        out = Path(folder, name)
        gl.map(np.positive, X[:, None], out=out, device="cpu")
        for path in Path(folder).iterdir():
            path.chmod(0o444 if path.name == locked else 0o666)
        os.seteuid(65534)
        try:
            with pytest.raises(PermissionError, match=f"out cannot be written.*{locked}"):
                gl.map(pytest.fail, X, out=out, device="cpu")
        finally:
            os.seteuid(0)
