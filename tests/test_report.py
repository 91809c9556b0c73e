"""What a run leaves to be looked at, in the programs that show it."""

import html
import json
import os
import shutil
import subprocess
from html.parser import HTMLParser

import anybatch
import pytest
from PIL import Image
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
    def __init__(self, page):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text)

    def all(self, wanted, kind=None):
        return [own for tag, own in self.tags if tag == wanted and kind in (None, own.get("class"))]


def assert_complete(page, run):
    assert set(NAMES) < set(page.texts)
    assert any(text.startswith("<b>1&amp;.png: 3 labels") for text in page.texts)
    assert any("train/1.txt" in text for text in page.texts)
    headings = {"Findings", "Overfitting", "Confusion matrix", "PR curves", "The images with the most errors"}
    assert {"finished", "Where the time went", "Memory", "Predictions and ground truth", *headings} < set(page.texts)
    assert not page.all("script")
    assert not [each for _, each in page.tags if "href" in each or not each.get("src", "data:").startswith("data:")]
    # Three validation images twice, three batches of three, and the worst images with their crops.
    assert len(page.all("img")) > 15 + 2
    assert sum(own.get("class") == "axis" for own in page.all("text")) == 2 * len(page.all("figure", "chart"))
    losses = [row["loss"] for row in run.metrics if "loss" in row]
    heights = [-float(point.split(",")[1]) for point in page.all("polyline")[0]["points"].split()]
    assert [height for _, height in sorted(zip(losses, heights, strict=True))] == sorted(heights)
    assert len(set(heights)) > 1


def test_the_report_is_one_file_in_which_names_stay_text(run):
    assert_complete(Parsed(run.report.read_text()), run)


needs_chromium = pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not installed")
# A window cannot be as narrow as a phone, but a frame can.
MEASURE = """
<iframe width="{width}" height="800" srcdoc="{page}" onload="
    const page = this.contentDocument, picture = page.querySelector('#worst .picture');
    const width = () => picture.querySelector('img').getBoundingClientRect().width, closed = width();
    const spare = page.documentElement.clientWidth - page.documentElement.scrollWidth;
    picture.querySelector('label').click();
    document.body.textContent = JSON.stringify([spare, closed, width()]);
"></iframe>
"""


def in_chromium(file, profile):
    quiet = ["gpu", "quic", "background-networking", "component-update", "sync"]
    flags = ["--headless", "--no-first-run", f"--user-data-dir={profile}", *(f"--disable-{each}" for each in quiet)]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)
    shown = subprocess.run(["chromium", *flags, "--dump-dom", file.as_uri()], capture_output=True, timeout=120)
    return Parsed(shown.stdout.decode())


@needs_chromium
def test_chromium_shows_the_same(run, tmp_path):
    assert_complete(in_chromium(run.report, tmp_path), run)


@pytest.fixture(scope="module")
def large_report(tmp_path_factory):
    """Of results with 5,000 classes, on a full-HD image."""
    folder = tmp_path_factory.mktemp("large")
    Image.new("RGB", (1920, 1080), "green").save(folder / "a.jpg")
    categories = [{"id": at, "name": f"{NAMES[at % 2]} {at}"} for at in range(5000)]
    boxes = [{"image_id": 0, "category_id": at, "bbox": [at % 100 * 19, at // 100 * 21, 9, 9]} for at in range(5000)]
    truth = {"images": [{"id": 0, "file_name": "a.jpg", "width": 1920, "height": 1080}], "categories": categories}
    (folder / "truth.json").write_text(json.dumps(truth | {"annotations": boxes}))
    results = [own | {"category_id": at // 2 * 2, "score": 0.9} for at, own in enumerate(boxes)]
    (folder / "results.json").write_text(json.dumps(results))
    files = [f"--{name}={folder / name}.json" for name in ("truth", "results")]
    anybatch._engine.call(["eval", *files, f"--report={folder / 'report.html'}"])
    return (folder / "report.html").read_text()


def test_thousands_of_classes_make_a_small_page(large_report):
    assert len(large_report) < 500_000
    assert "not found" not in large_report
    assert not Parsed(large_report).all("script")


@needs_chromium
@pytest.mark.parametrize(("width", "least"), [(1280, 1100), (390, 330)])
def test_the_page_fits_the_screen_and_its_pictures_open(large_report, run, tmp_path, width, least):
    for report in (run.report.read_text(), large_report):
        (tmp_path / "frame.html").write_text(MEASURE.format(width=width, page=html.escape(report)))
        spare, closed, opened = json.loads("".join(in_chromium(tmp_path / "frame.html", tmp_path).texts))
        assert spare == 0
    assert closed >= least
    assert opened >= max(closed, 900)


def test_tensorboard_reads_each_step_once(run):
    events = EventAccumulator(str(run.path)).Reload()
    steps = [row for row in run.metrics if "loss" in row]
    for tag, key in (("train/loss", "loss"), ("run/lr", "lr")):
        found = [(each.step, each.value) for each in events.Scalars(tag)]
        assert found == [(row["step"], pytest.approx(row[key])) for row in steps]
    assert [each.step for each in events.Scalars("val/loss")] == [3, 6]
    assert [each.step for each in events.Scalars(f"box_ap_by_class/{NAMES[1]}")] == [3, 6]
