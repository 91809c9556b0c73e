"""What a run leaves to be looked at, in the programs that show it."""

import json
import os
import shutil
import subprocess
from html.parser import HTMLParser

import anybatch
import pytest
from support import write_scenes
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

NAMES = ["<script>document.title='run'</script>", '"><img src=x onerror=alert(1)> 足球']


def stop_after_three(row):
    if "eval" in row:
        raise anybatch.StopTraining


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Resumed from step 2, after step 3 had been logged."""
    folder = tmp_path_factory.mktemp("report")
    data = write_scenes(folder / "data")
    (data / "data.yaml").write_text(f"train: images/train\nval: images/val\nnames: {json.dumps(NAMES)}\n")
    (data / "labels" / "train" / "1.txt").write_text("0 0.5 0.5 1.02 0.5\n")
    for kind, suffix in (("images", "png"), ("labels", "txt")):
        (data / kind / "val" / f"1.{suffix}").rename(data / kind / "val" / f"<b>1&amp;.{suffix}")
    options = {"model": "ssd-mobilenet", "weights": "none", "imgsz": 64, "batch": 3, "steps": 6, "out": folder / "run"}
    anybatch.train(data, checkpoint_every="2step", callbacks=[stop_after_three], **options)
    shutil.rmtree(folder / "run" / "checkpoints" / "step-3")
    return anybatch.train(data, resume=True, **options)


class Parsed(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text)

    def all(self, wanted):
        return [attributes for tag, attributes in self.tags if tag == wanted]


def assert_complete(page, run):
    assert set(NAMES) < set(page.texts)
    assert any(text.startswith("<b>1&amp;.png: 3 labels") for text in page.texts)
    assert any("train/1.txt" in text for text in page.texts)
    assert {"finished", "Where the time went", "Memory, in GiB", "Predictions and ground truth"} < set(page.texts)
    assert not page.all("script")
    assert not [each for _, each in page.tags if "href" in each or not each.get("src", "data:").startswith("data:")]
    # Three validation images twice, and three batches of three.
    assert len(page.all("img")) == 15
    losses = [row["loss"] for row in run.metrics if "loss" in row]
    heights = [-float(point.split(",")[1]) for point in page.all("polyline")[0]["points"].split()]
    assert [height for _, height in sorted(zip(losses, heights, strict=True))] == sorted(heights)
    assert len(set(heights)) > 1


def test_the_report_is_one_file_in_which_names_stay_text(run):
    assert_complete(Parsed(run.report.read_text()), run)


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not installed")
def test_chromium_shows_the_same(run, tmp_path):
    quiet = ["gpu", "quic", "background-networking", "component-update", "sync"]
    flags = ["--headless", "--no-first-run", f"--user-data-dir={tmp_path}", *(f"--disable-{each}" for each in quiet)]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)
    shown = subprocess.run(["chromium", *flags, "--dump-dom", run.report.as_uri()], capture_output=True, timeout=120)
    assert_complete(Parsed(shown.stdout.decode()), run)


def test_tensorboard_reads_each_step_once(run):
    events = EventAccumulator(str(run.path)).Reload()
    steps = [row for row in run.metrics if "loss" in row]
    for tag, key in (("train/loss", "loss"), ("run/lr", "lr")):
        found = [(each.step, each.value) for each in events.Scalars(tag)]
        assert found == [(row["step"], pytest.approx(row[key])) for row in steps]
    assert [each.step for each in events.Scalars(f"box_ap_by_class/{NAMES[1]}")] == [3, 6]
