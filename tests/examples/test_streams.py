import math
import os
import re
import shutil
import subprocess
import sys
import wave

import numpy as np
import pytest
from support import ROOT

EXAMPLES = ROOT / "examples"


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def run(device, tmp_path):
    def run(name, *arguments):
        done = subprocess.run(
            [sys.executable, EXAMPLES / name, *map(str, arguments)],
            env={**os.environ, "GAPLESS_DEVICE": device},
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=100,
            check=False,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


def test_the_receiver_follows_the_senders_star(run):
    pytest.importorskip("numba.cuda")
    shape = ["--shape", "400", "500"]
    command = [sys.executable, EXAMPLES / "camera_sender.py", "--port=0", "--count=20", *shape]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as sender:
        try:
            printed = run("camera_receiver.py", sender.stdout.readline().strip(), *shape)
        finally:
            sender.kill()
    found = re.findall(r"frame (\d+): star at \((\d+), (\d+)\)", printed)
    assert [tuple(map(int, star)) for star in found] == [(n, 10, n + 1) for n in range(20)]


def test_side_by_side_gets_both_answers(run):
    printed = run("side_by_side.py", "--size=300", "--rounds=3")
    found = re.findall(r"size (\d+): eigenvalue ([\d.]+); (\d+) primes", printed)
    assert [int(size) for size, _, _ in found] == [300, 299, 298]
    for size, eigenvalue, primes in found:
        exact = 1 / (4 * math.sin(math.pi / (4 * int(size) + 2)) ** 2)
        assert (float(eigenvalue), primes) == (pytest.approx(exact), "669")


def test_monte_carlo_stops_when_it_has_converged(run):
    printed = run("monte_carlo.py", "--error=0.02")
    price, error, paths, exact = map(float, re.findall(r"\d+\.?\d*", printed))
    assert error < 0.02 < error * math.sqrt(paths / (paths - 100_000))
    assert abs(price - exact) < 4 * error


@pytest.fixture(params=["noise", "ao73.wav"])
def recording(request, tmp_path):
    if request.param != "noise":
        return request.getfixturevalue("data").resolve() / request.param
    with wave.open(str(tmp_path / "noise.wav"), "wb") as file:
        file.setparams((1, 2, 48000, 0, "NONE", ""))
        file.writeframes(np.random.default_rng(0).integers(-999, 999, 132_000, "<i2").tobytes())
    return tmp_path / "noise.wav"


def test_the_spectrogram_is_scipys_of_the_whole_signal(run, recording, tmp_path):
    signal = pytest.importorskip("scipy.signal")
    run("spectrogram.py", recording)
    samples = np.fromfile(recording, "<i2", offset=44)
    filtered = signal.lfilter(signal.firwin(129, 4000, fs=48000), 1, samples)[128:]
    *_, spectra = signal.stft(filtered, nperseg=1024, noverlap=768, boundary=None, padded=False)
    expected = np.abs(spectra.T * 512) ** 2  # SciPy divides by the window's sum
    np.testing.assert_allclose(np.load(tmp_path / "spectrogram.npy"), expected, 1e-4, 1e-3)


@pytest.mark.slow
def test_training_lowers_the_loss(run, device):
    pytest.importorskip("torch")
    losses = list(map(float, re.findall(r"loss (\S+)", run("training.py", "--device", device))))
    assert len(losses) == 3
    assert losses[2] < losses[1] < losses[0] < math.log(10)


@pytest.mark.skipif(not shutil.which("ffmpeg"), reason="no ffmpeg")
def test_the_video_comes_out_with_the_edges_of_every_frame(run, tmp_path):
    def ffmpeg(*arguments):
        command = ["ffmpeg", "-v", "error", "-nostdin", *arguments]
        return subprocess.check_output(command, cwd=tmp_path, timeout=60)

    def decode(name):
        raw = ffmpeg("-i", name, "-f", "rawvideo", "-pix_fmt", "gray", "-")
        return np.frombuffer(raw, "u1").reshape(-1, 480, 640).astype(int)

    ffmpeg("-f", "lavfi", "-i", "testsrc=size=640x480:rate=10:d=1", "-c:v", "ffv1", "in.mkv")
    assert run("video.py", "in.mkv", "out.mkv") == "10 frames in out.mkv\n"
    film = decode("in.mkv")
    edges = sum(abs(film - np.roll(film, 1, axis)) for axis in (1, 2)).clip(max=255)
    assert np.array_equal(decode("out.mkv"), edges)
