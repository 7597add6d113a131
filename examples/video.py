"""Finds the edges in a video. One ffmpeg decodes, the GPU filters and another encodes, all at once.

python video.py film.mp4 edges.mkv
"""

import argparse
import json
import subprocess

import gapless as gl

RAW = ["-f", "rawvideo", "-pix_fmt", "gray"]


def edges(frame):
    xp = gl.current().xp
    level = frame.astype("i2")
    across = xp.abs(level - xp.roll(level, 1, axis=1))
    down = xp.abs(level - xp.roll(level, 1, axis=0))
    return xp.minimum(across + down, 255).astype("u1")


def describe(video):
    entries = ["-select_streams", "v:0", "-show_entries", "stream=width,height,r_frame_rate"]
    answer = subprocess.check_output(["ffprobe", "-v", "error", *entries, "-of", "json", video])
    (stream,) = json.loads(answer)["streams"]
    return stream["height"], stream["width"], stream["r_frame_rate"]


def ffmpeg(*arguments, **pipes):
    return subprocess.Popen(["ffmpeg", "-v", "error", "-nostdin", *arguments], **pipes)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("video")
    parser.add_argument("out", help="a new .mkv file")
    options = parser.parse_args()

    # The prefix keeps ffmpeg from reading a name as an option or a protocol.
    video, out = f"file:{options.video}", f"file:{options.out}"
    height, width, rate = describe(video)
    layout = ["-s", f"{width}x{height}", "-r", rate]
    with (
        ffmpeg("-noautorotate", "-i", video, *RAW, "-", stdout=subprocess.PIPE) as decoder,
        ffmpeg(*RAW, *layout, "-i", "-", "-c:v", "ffv1", out, stdin=subprocess.PIPE) as encoder,
    ):
        frames = gl.frames(decoder.stdout, (height, width), "u1")
        stats = gl.stream(edges, frames, after=encoder.stdin.write).run()
    if decoder.returncode or encoder.returncode:
        raise SystemExit("ffmpeg failed")
    print(f"{stats.delivered} frames in {options.out}")


if __name__ == "__main__":
    main()
