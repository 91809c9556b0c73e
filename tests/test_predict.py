"""`predict` on pictures and videos.

An untrained detector finds nothing that could be checked. So in most of these the model's last step gives way to one
that finds the red pixels of the tensor it is handed, and what comes out must be where they are in the file.
"""

import json
import re
import shutil
import subprocess

import anybatch
import numpy as np
import pytest
import torch
from anybatch.models.base.detector import Candidates
from anybatch.models.rcnn import FasterRcnn
from anybatch.models.ssd import Ssd
from anybatch.models.tdan import Tdan
from anybatch.models.yolo import Yolo
from PIL import Image
from pycocotools import mask as rle
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from safetensors.torch import load_file, save_file
from support import MIB, command, write_clips, write_scenes

FEW_REGIONS = {"rcnn.roi_regions": 4, "rcnn.proposals": 4, "eval.max_det": 2}
RECIPES = {
    "yolo": {"model": "yolov8n", "imgsz": "128x96"},
    "ssd": {"model": "ssd-mobilenet", "imgsz": 96},
    "rcnn": {"model": "mask-rcnn", "backbone": "resnet10t", "min_size": 64, "max_size": 128, "set": FEW_REGIONS},
    "tdan": {"model": "tdan", "imgsz": 4},
}
needs_ffmpeg = pytest.mark.skipif(not shutil.which("ffmpeg"), reason="ffmpeg is not installed")


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("predict")
    clips, scenes = write_clips(root / "clips"), write_scenes(root / "scenes", polygons=True)

    def run(family):
        if not (root / family).exists():
            options = {"weights": "none", "batch": 1, "steps": 0, "eval_every": "never"} | RECIPES[family]
            anybatch.train(clips if family == "tdan" else scenes, out=root / family, **options)
        return anybatch.load(root / family)

    return run


@pytest.fixture
def _finds_red(monkeypatch):
    """Class 1 for the red pixels' box, and 0 for it shifted a little. A mask is the box's left half."""

    def predict(model, images):
        boxes = []
        for red in images[:, 0] - images[:, 1] > (110 / 255 if isinstance(model, Yolo) else 110):
            rows, columns = (red.nonzero() if red.any() else torch.zeros(1, 2)).T
            boxes.append([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
        boxes = torch.tensor(boxes, dtype=torch.float32)[:, None] + torch.tensor([[0.0], [1.0], [3.0]])
        scores = torch.tensor([[0.15, 0.9], [0.0, 0.2], [0.1, 0.0]]).expand(len(images), 3, 2)
        half = (torch.arange(28) < 14).float().expand(28, 28)
        found = Candidates(boxes, scores, lambda _image, chosen, _classes: half.expand(len(chosen), 28, 28))
        return found if isinstance(model, FasterRcnn) else found._replace(segment=None)

    for model in (Yolo, Ssd, FasterRcnn):
        monkeypatch.setattr(model, "predict", predict)


def scene(size, box):
    picture = Image.new("RGB", size, (20, 20, 20))
    picture.paste((240, 20, 20), box)
    return picture


def corners(result):
    left, top, width, height = result["bbox"]
    return left, top, left + width, top + height


def write_video(path, frames, *options):
    shape = ["-f", "rawvideo", "-pix_fmt", "rgb24", "-s", "{}x{}".format(*frames[0].size), "-r", "10", "-i", "-"]
    pixels = b"".join(frame.tobytes() for frame in frames)
    subprocess.run(["ffmpeg", "-v", "error", *shape, *options, f"file:{path}"], input=pixels, check=True)
    return path


def read_video(path):
    """Its frames, and its streams as ffprobe has them."""
    listing = subprocess.check_output(["ffprobe", "-v", "error", "-show_streams", "-of", "json", f"file:{path}"])
    streams = json.loads(listing)["streams"]
    pixels = subprocess.check_output(
        ["ffmpeg", "-v", "error", "-i", f"file:{path}", "-f", "rawvideo", "-pix_fmt", "rgb24", "-"]
    )
    return np.frombuffer(pixels, np.uint8).reshape(-1, streams[0]["height"], streams[0]["width"], 3), streams


@pytest.mark.usefixtures("_finds_red")
@pytest.mark.parametrize("family", ["yolo", "ssd", "rcnn"])
def test_results_and_pictures_are_in_the_files_own_upright_pixels(runs, tmp_path, family):
    (tmp_path / "in" / "deeper").mkdir(parents=True)
    truth = {
        "1.png": ((384, 192), (240, 48, 336, 144)),
        "2.png": ((384, 192), (24, 72, 168, 168)),
        "turned.jpg": ((192, 288), (48, 168, 144, 264)),
        "deeper/small.webp": ((80, 60), (10, 20, 60, 50)),
    }
    for name, (size, box) in truth.items():
        picture, exif = scene(size, box), Image.Exif()
        if name == "turned.jpg":
            picture, exif[0x0112] = picture.rotate(90, expand=True), 6
        picture.save(tmp_path / "in" / name, exif=exif, lossless=True, quality=100)

    predictions = runs(family).predict(tmp_path / "in", out=tmp_path / "out")
    index = COCO(predictions.path / "images.json")
    loaded = index.loadRes(str(predictions.path / "results.json"))
    assert len(predictions.results) == len(truth)
    for image, (name, (size, box)) in zip(index.dataset["images"], truth.items(), strict=True):
        (result,) = loaded.imgToAnns[image["id"]]
        assert (image["file_name"], image["width"], image["height"]) == (str(tmp_path / "in" / name), *size)
        assert (index.cats[result["category_id"]]["name"], result["score"]) == ("green", 0.9)
        assert corners(result) == pytest.approx(box, abs=2)

        shown, plain = np.asarray(Image.open(predictions.path / image["annotated"]), int), scene(size, box)
        changed = np.abs(shown - np.asarray(plain)).max(axis=2) > 40
        left, top, right, bottom = map(round, corners(result))
        assert changed[bottom - 1, left:right].all()
        assert not changed[bottom + 3 :].any()
        assert not changed[bottom - 6, right - 6]
        assert changed[bottom - 6, left + 6] == (family == "rcnn")
        # The caption is dark letters on the class's green.
        caption = shown[top - 12 : top - 1, left : left + 40, 1]
        assert caption.max() - caption.min() > 120
        if family == "rcnn":
            half = rle.frPyObjects([[left, top, (right - left) / 2, bottom - top]] * np.ones((1, 4)), size[1], size[0])
            assert rle.iou([result["segmentation"]], half, [0]) > 0.92


def test_a_tiff_gives_what_its_png_gives(runs, tmp_path):
    (tmp_path / "in").mkdir()
    for name in ("a.png", "b.tif"):
        scene((96, 64), (20, 10, 60, 50)).save(tmp_path / "in" / name)
    found = runs("ssd").predict(tmp_path / "in", conf=0.0, max_det=3, out=tmp_path / "out").results
    assert [each["image_id"] for each in found] == [1, 1, 1, 2, 2, 2]
    assert np.allclose(*([each["bbox"] for each in own] for own in (found[:3], found[3:])), atol=0.01)


@pytest.mark.usefixtures("_finds_red")
def test_thresholds_and_ids(runs, tmp_path):
    scene((128, 96), (32, 32, 96, 80)).save(picture := tmp_path / "a.png")

    def scores(family, **options):
        return [each["score"] for each in runs(family).predict(picture, results_only=True, **options).results]

    assert scores("ssd", conf=0.05) == [0.9, 0.15]
    assert scores("ssd", conf=0.05, iou=0.99, max_det=3) == [0.9, 0.2, 0.15]
    assert scores("yolo", conf=0.05) == [0.9, 0.1]
    assert sorted(path.name for path in (runs("ssd").path / "predict-2").iterdir()) == ["images.json", "results.json"]

    truth = {
        "info": {},
        "images": [{"id": 2**40, "file_name": "val/a.png"}, {"id": 5, "file_name": "b.png"}],
        "categories": [{"id": 90, "name": "red"}, {"id": 17, "name": "green"}],
        "annotations": [
            {"id": 1, "image_id": 2**40, "category_id": 17, "bbox": [32, 32, 64, 48], "area": 3072, "iscrowd": 0}
        ],
    }
    (ids := tmp_path / "truth.json").write_text(json.dumps(truth))
    results = runs("yolo").predict([picture], ids=ids).path / "results.json"
    evaluation = COCOeval(COCO(ids), COCO(ids).loadRes(str(results)), "bbox")
    evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
    own = json.loads(anybatch._engine.call(["eval", f"--truth={ids}", f"--results={results}", "--json"]))
    assert evaluation.stats[0] == pytest.approx(1) == own["box_ap"]


@needs_ffmpeg
@pytest.mark.usefixtures("_finds_red")
def test_every_frame_of_a_video_is_found_drawn_and_keeps_its_sound(runs, tmp_path):
    boxes = [(8 + 6 * frame, 30, 40 + 6 * frame, 70) for frame in range(11)]
    sound = ["-f", "lavfi", "-i", "sine=d=1", "-c:v", "ffv1", "-c:a", "pcm_s16le"]
    video = write_video(tmp_path / "at 12:30.mkv", [scene((127, 95), box) for box in boxes], *sound)
    predictions = runs("yolo").predict(video, out=tmp_path / "out")
    assert [each["frame"] for each in predictions.results] == list(range(11))
    assert np.abs(np.array([corners(each) for each in predictions.results]) - boxes).max() <= 1
    frames, streams = read_video(tmp_path / "out" / "at 12:30.mp4")
    assert (frames.shape, streams[0]["avg_frame_rate"], streams[1]["codec_type"]) == ((11, 96, 128, 3), "10/1", "audio")
    for frame, (left, top, _, _) in zip(frames, boxes, strict=True):
        assert frame[top - 11 : top - 1, left : left + 20, 1].mean() > 120
        assert np.abs(frame[top + 20, left + 16] - np.array([240, 20, 20])).max() < 20


@pytest.fixture(scope="module")
def tdan(runs):
    """The run, with an output that is not saturated, and plain PyTorch on a list of frames."""
    state = load_file(runs("tdan").last)
    state["up.1.weight"] /= 700
    save_file(state, runs("tdan").last)
    (model := Tdan(output=1, alignment=1)).network.load_state_dict(state)

    @torch.no_grad()
    def enlarged(frames):
        padded = np.pad(np.stack(frames), [(2, 2), (0, 0), (0, 0), (0, 0)], "reflect")
        windows = torch.tensor(padded).permute(0, 3, 1, 2).float().unfold(0, 5, 1).movedim(-1, 1)
        return model.predict(windows).clamp(0, 255).permute(0, 2, 3, 1).numpy()

    return runs("tdan"), enlarged


def noise(count):
    return list(map(Image.fromarray, np.random.default_rng(count).integers(0, 256, (count, 6, 10, 3), np.uint8)))


def test_folders_of_frames_are_enlarged_as_in_plain_pytorch(tdan, tmp_path):
    run, enlarged = tdan
    for count in (1, 2, 8):
        (tmp_path / "in" / f"of-{count}").mkdir(parents=True)
        for number, frame in enumerate(noise(count), 7):
            frame.save(tmp_path / "in" / f"of-{count}" / f"{number}.png")
    out = run.predict(tmp_path / "in").path
    for count in (1, 2, 8):
        found = np.stack([Image.open(out / f"of-{count}" / f"{7 + frame}.png") for frame in range(count)])
        assert found.std() > 10
        assert np.abs(found - enlarged(noise(count))).max() < 0.6


@needs_ffmpeg
def test_a_video_is_enlarged_frame_for_frame(tdan, tmp_path):
    run, enlarged = tdan
    out = run.predict(write_video(tmp_path / "clip.mkv", noise(7), "-c:v", "ffv1")).path
    found, wanted = read_video(out / "clip.mp4")[0], enlarged(noise(7))
    assert found.shape == (7, 24, 40, 3)
    # The codec loses detail, but apart from the pattern that all share, each frame is nearest to its own.
    found, wanted = (frames - frames.mean(axis=0) for frames in (found, wanted))
    assert np.square(found[:, None] - wanted).mean(axis=(2, 3, 4)).argmin(axis=1).tolist() == list(range(7))


def test_nothing_is_written_over_an_input_into_a_dataset_or_for_a_bad_input(runs, tmp_path, monkeypatch):
    run, shots = runs("ssd"), tmp_path / "shots"
    (shots / "shots").mkdir(parents=True)
    scene((64, 64), (0, 0, 9, 9)).save(picture := shots / "shots" / "a.png")
    scene((32, 64), (0, 0, 9, 9)).save(other := shots / "shots" / "b.png")
    (cut := tmp_path / "cut.png").write_bytes(picture.read_bytes()[:-40])
    (spoilt := tmp_path / "spoilt.png").write_bytes(picture.read_bytes()[:-40] + bytes(28) + picture.read_bytes()[-12:])
    (video := tmp_path / "clip.mp4").write_bytes(b"")
    (notes := tmp_path / "notes.txt").write_text("no picture")
    before = sorted(tmp_path.rglob("*")), sorted(run.path.parent.rglob("*"))
    monkeypatch.setenv("PATH", "")
    for inputs, options, message in [
        (picture, {"out": picture.parent}, "a.png exists, and nothing is overwritten"),
        (shots, {"out": shots / "out"}, "inside the input"),
        (shots, {"out": tmp_path}, "is inside"),
        (picture, {"out": run.path.parent / "scenes" / "out"}, "inside the dataset"),
        ([picture, cut], {}, "cut.png: the file ends before the image does"),
        ([picture, spoilt], {}, "(?s)cannot be decoded.*spoilt.png"),
        (tmp_path / "gone.jpg", {}, "cannot read .*gone.jpg"),
        (notes, {}, "not a JPEG"),
        (video, {}, "install ffmpeg"),
        (picture, {"conf": 25}, "from 0 to 1"),
        (picture, {"devices": "cpu:0,cpu:1"}, "one device"),
    ]:
        with pytest.raises(anybatch.RefusedError, match=message):
            run.predict(inputs, **options)
    assert (sorted(tmp_path.rglob("*")), sorted(run.path.parent.rglob("*"))) == before
    with pytest.raises(anybatch.RefusedError, match=r"b\.png is 32x64.*one clip"):
        runs("tdan").predict(picture, other)
    with pytest.raises(anybatch.RefusedError, match=r"no recipe\.toml"):
        anybatch.load(tmp_path)


def test_the_budget_that_a_refusal_names_is_enough_for_large_photographs(runs, tmp_path):
    scene((6000, 4000), (9, 9, 99, 99)).save(picture := tmp_path / "large.png", compress_level=1)
    arguments = ["predict", runs("ssd").path, picture, "--memory"]
    refused = command(*arguments, "100MiB")
    assert refused.status == 2, refused.err
    budget = int(re.search(r"smallest budget that fits is --memory (\d+)MiB", refused.err)[1]) * MIB
    done = command(*arguments, f"{budget}B")
    assert done.status == 0, done.err
    assert 0.7 * budget < done.peak_bytes <= budget
