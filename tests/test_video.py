"""Videos through each ffmpeg at hand: the one on the PATH, and the one in ANYBATCH_TEST_FFMPEG."""

import json
import os
import shutil
import subprocess

import anybatch
import pytest


@pytest.fixture(params=["PATH", "ANYBATCH_TEST_FFMPEG"], autouse=True)
def _each_ffmpeg(request, monkeypatch):
    if not (program := shutil.which("ffmpeg", path=os.environ.get(request.param, ""))):
        pytest.skip(f"{request.param} has no ffmpeg")
    monkeypatch.setenv("PATH", os.path.dirname(program), prepend=os.pathsep)


@pytest.fixture(scope="module")
def run(scenes, tmp_path_factory):
    recipe = {"model": "ssd-mobilenet", "weights": "none", "imgsz": 64, "batch": 2, "steps": 0}
    return anybatch.train(scenes, out=tmp_path_factory.mktemp("video"), **recipe)


def ffmpeg(*arguments):
    subprocess.run(["ffmpeg", "-v", "error", *arguments], check=True)


def probe(path):
    entries = "frame=media_type,best_effort_timestamp_time:stream=codec_type,start_time,duration,avg_frame_rate,level"
    return json.loads(
        subprocess.check_output(["ffprobe", "-v", "error", "-show_entries", entries, "-of", "json", path])
    )


def frame_times(path):
    """From the start of the sound."""
    listing = probe(path)
    start = float(listing["streams"][1]["start_time"])
    return [
        float(each["best_effort_timestamp_time"]) - start for each in listing["frames"] if each["media_type"] == "video"
    ]


@pytest.mark.parametrize(("name", "rate"), [("clip.mp4", "30000/1001"), ("clip.avi", "10/1"), ("clip.mpg", "25/1")])
def test_a_constant_rate_stays_as_it_is(run, tmp_path, name, rate):
    ffmpeg("-f", "lavfi", "-i", f"testsrc=size=80x60:rate={rate}", "-frames:v", "4", video := tmp_path / name)
    out = run.predict(video, out=tmp_path / "out").path
    images = json.loads((out / "images.json").read_text())["images"]
    assert [(each["width"], each["height"]) for each in images] == [(80, 60)] * 4
    (stream,) = probe(out / "clip.mp4")["streams"]
    assert (stream["avg_frame_rate"], stream["level"] <= 31) == (rate, True)


@pytest.mark.parametrize(("name", "delay"), [("clip.mkv", 0), ("clip.mkv", 0.5), ("clip.mov", 0), ("clip.ts", 0)])
def test_a_variable_rate_keeps_each_frame_with_its_sound(run, tmp_path, name, delay):
    pictures = ["-f", "lavfi", "-i", "testsrc=size=80x60:rate=10:duration=3,select='lt(n,4)+not(mod(n+1,10))'"]
    sound = ["-f", "lavfi", "-i", "sine=duration=3", "-c:a", "mp2" if name == "clip.ts" else "pcm_s16le"]
    pacing = "-fps_mode" if b"-fps_mode" in subprocess.check_output(["ffmpeg", "-v", "0", "-h", "long"]) else "-vsync"
    ffmpeg("-itsoffset", str(delay), *pictures, *sound, pacing, "vfr", "-c:v", "mpeg4", video := tmp_path / name)
    wanted = [delay + time for time in (0, 0.1, 0.2, 0.3, 0.9, 1.9, 2.9)]
    assert frame_times(video) == pytest.approx(wanted, abs=0.03)
    assert frame_times(run.predict(video, out=tmp_path / "out").path / "clip.mp4") == pytest.approx(wanted, abs=0.03)
