import pytest

from gapless._cli.spelling import as_flags

OPTIONS = ("axis", "chunk", "resume", "scale", "device", "out_axis")


@pytest.mark.parametrize(
    ("message", "respelled"),
    [
        ("Pass resume=True.", "Pass --resume."),
        ("at scale=1/2, or axis=-1; so", "at --scale 1/2, or --axis -1; so"),
        ("device='cuda:1' does not exist", "--device cuda:1 does not exist"),
        ("for axis=(0,) and out_axis=(0, -1)", "for --axis 0 and --out-axis 0,-1"),
    ],
)
def test_options_become_flags(message, respelled):
    assert as_flags(message, OPTIONS) == respelled


@pytest.mark.parametrize(
    "message",
    ["a chunk along the axis", "chunk=4.npy", "runs/chunk=4 is a folder", "keepdims=True"],
)
def test_words_paths_and_other_options_stay(message):
    assert as_flags(message, OPTIONS) == message
