"""`gapless map` opens what `gl.open` does, and `gapless info FILE` describes it."""

import numpy as np
import pytest
from stored_kinds import assert_equal, numbers, save

from gapless._cli.main import main

X = numbers((4, 6, 8))


def info(capsys, *words):
    assert main(["info", *map(str, words)]) == 0
    return " ".join(capsys.readouterr().out.split())


def test_map_joins_views_and_cuts_by_name(tmp_path):
    for number in range(2):
        save(tmp_path, "plain.mrc", X + number, f"{number}_")
    flags = "--join concat --view -5:,::2 --axis y,x --chunk 2 --halo 1 --boundary edge,none"
    command = ["map", "numpy:negative", f"{tmp_path}/*.mrc", "-o", f"{tmp_path}/y.npy"]
    assert main([*command, *flags.split(), "--device", "cpu"]) == 0
    assert_equal(np.load(tmp_path / "y.npy"), -np.concatenate([X, X + 1])[-5:, ::2])


def test_a_url_takes_storage_options_and_is_shown_without_credentials(tmp_path, capsys):
    pytest.importorskip("aiohttp")
    from web_server import Server

    save(tmp_path, "c.npy", X)
    with Server(tmp_path) as server:
        server.fault = lambda request: None if request.headers["Key"] == "hunter2" else 401
        option = 'headers={"Key": "hunter2"}'
        said = info(capsys, f"{server.url}/c.npy?hunter2", "--storage-option", option)
        server.shutdown()
    assert "many ranges at once" in said
    assert "hunter2" not in said


def test_info_says_what_a_file_holds_and_how_it_is_read(tmp_path, capsys):
    pytest.importorskip("mrcfile").write(tmp_path / "x.mrc", X, voxel_size=1.5)
    said = info(capsys, tmp_path / "x.mrc")
    for fact in ("an MRC file", "(4, 6, 8)", "int16", "z, y, x", "x 1.5 angstrom", "by the mover"):
        assert fact in said
    said = info(capsys, save(tmp_path, "gzip.h5", X), "--device", "cpu")
    assert "coding zlib read decoded on all cores" in said


def test_info_lists_several_arrays_and_keeps_their_names_text(tmp_path, capsys):
    np.savez(tmp_path / "x.npz", **{"a\x1b[2J": X, "b": X[0]})
    assert "a?[2J int16 (4, 6, 8) b int16 (6, 8)" in info(capsys, tmp_path / "x.npz")


def test_info_gives_the_cause_for_a_file_that_cannot_be_read(tmp_path, capsys):
    (tmp_path / "x.mrc").touch()
    assert main(["info", f"{tmp_path}/x.mrc"]) == 1
    assert "it is empty" in capsys.readouterr().err


def test_a_view_that_does_not_fit_is_one_message(tmp_path, capsys):
    assert main(["info", str(save(tmp_path, "c.npy", X)), "--view", "9"]) == 1
    assert capsys.readouterr().err.startswith("gapless info: --view does not fit")
