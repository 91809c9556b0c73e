"""Predicting on images in memory, and with an ONNX file alone. `anybatch predict` is the reference."""

import json
import runpy
from concurrent.futures import ThreadPoolExecutor

import anybatch
import numpy as np
import onnxruntime
import pytest
import torch
import trained
from PIL import Image
from pycocotools import mask as rle
from safetensors.torch import load_file, save_file
from support import ROOT, real_data, write_scenes

FEW_REGIONS = {"rcnn.roi_regions": 4, "rcnn.proposals": 8, "rcnn.anchor_scale": 0.5}
RECIPES = {
    "yolo": {"model": "yolov8n", "imgsz": "160x120"},
    "ssd": {"model": "ssd-mobilenet", "imgsz": 96},
    "rcnn": {"model": "mask-rcnn", "backbone": "resnet10t", "min_size": 64, "max_size": 128, "set": FEW_REGIONS},
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """With weights that find something."""
    root = tmp_path_factory.mktemp("predictor")
    scenes = write_scenes(root / "scenes", polygons=True)

    def run(family):
        if not (root / family).exists():
            options = {"weights": "none", "batch": 1, "steps": 0, "eval_every": "never"} | RECIPES[family]
            last = anybatch.train(scenes, out=root / family, **options).last
            state = trained.trained(trained.recipe_for(options["model"], ["red", "green"])).network.state_dict()
            save_file({name: each.clone() for name, each in state.items()}, last)
        return anybatch.load(root / family)

    return run


def picture(width, height, seed=0):
    return trained.pictures(1, width, height, seed)[0].permute(1, 2, 0).byte().numpy()


def assert_same(found, wanted):
    assert len(wanted) > 0
    for name in ("boxes", "scores", "labels"):
        assert getattr(found, name) == pytest.approx(getattr(wanted, name), abs=2e-3)


@pytest.mark.parametrize("family", RECIPES)
def test_it_gives_the_commands_detections(runs, family, tmp_path):
    run, images, limits = runs(family), [picture(200, 110), picture(90, 130, 1)], {"conf": 0.05, "max_det": 5}
    Image.fromarray(images[0]).save(photo := tmp_path / "photo.jpg")
    given, predictor = [images[0], Image.fromarray(images[1]), photo], run.predictor(**limits)
    results = run.predict(given, out=tmp_path / "out", **limits).results
    for number, found in enumerate(predictor(given), 1):
        wanted = [each for each in results if each["image_id"] == number]
        assert found.names.tolist() == [each["category_name"] for each in wanted] != []
        assert found.scores == pytest.approx([each["score"] for each in wanted], abs=1e-4)
        corner, size = np.hsplit(np.array([each["bbox"] for each in wanted]), 2)
        assert found.boxes == pytest.approx(np.hstack([corner, corner + size]), abs=0.02)
        if family == "rcnn":
            masks = np.array([rle.decode(each["segmentation"]) for each in wanted])
            assert (found.masks != masks).sum() <= masks.sum() / 1000 > 0
        else:
            assert found.masks is None


def test_threads_share_it_and_it_says_and_writes_nothing(runs, capfd, tmp_path, monkeypatch):
    run, images = runs("yolo"), [picture(100 + 16 * (seed % 3), 80, seed) for seed in range(12)]
    monkeypatch.chdir(tmp_path)
    before, _ = sorted(run.path.rglob("*")), capfd.readouterr()
    predictor = run.predictor(conf=0.05, max_det=5)
    with ThreadPoolExecutor(4) as pool:
        for found, image in zip(pool.map(predictor, images), images, strict=True):
            assert_same(found, predictor(image))
    assert (sorted(run.path.rglob("*")), list(tmp_path.iterdir()), capfd.readouterr()) == (before, [], ("", ""))


def test_arrays_as_people_hold_them(runs):
    predictor, image = runs("yolo").predictor(conf=0.05, max_det=5), picture(100, 80)
    wanted, turned = predictor(image), Image.fromarray(np.rot90(image))
    turned.getexif()[0x0112] = 6
    for same in (image[..., ::-1].copy()[..., ::-1], np.dstack([image, image[..., 0]]), turned, torch.tensor(image)):
        assert_same(predictor(same), wanted)
    assert_same(predictor(image[..., 0]), predictor(image[..., [0, 0, 0]]))
    assert_same(predictor(np.stack([image] * 9))[8], wanted)
    assert predictor([]) == []
    assert runs("yolo").predictor(conf=1)(image).boxes.shape == (0, 4)
    for wrong, words in [(image / 255, "float64"), (image.transpose(2, 0, 1), "channels last"), (None, "is None")]:
        with pytest.raises(anybatch.RefusedError, match=words):
            predictor(wrong)
    for keywords in ({"conf": 2}, {"device": "cuda:99"}, {"imgsz": "big"}, {"weights": "worst"}, {"max_det": 0}):
        with pytest.raises(anybatch.RefusedError):
            runs("yolo").predictor(**keywords)


def test_another_size_and_the_torch_module(runs, tmp_path):
    run, image = runs("yolo"), picture(200, 110)
    assert run.model is run.model
    torch.testing.assert_close(dict(run.model.state_dict()), load_file(run.best), rtol=0, atol=0)
    square = picture(96, 96)
    with torch.no_grad():
        decoded = run.model(torch.tensor(square).permute(2, 0, 1)[None] / 255)[0]
    assert run.predictor(conf=0.05, imgsz=96)(square).scores[0] == pytest.approx(decoded[0, 4:].max().item(), abs=1e-4)
    larger = run.predictor(conf=0.05, imgsz=(256, 160))(image).scores[0]
    assert run.predict(image, conf=0.05, imgsz=(256, 160), out=tmp_path).results[0]["score"] == pytest.approx(
        larger, 1e-3
    )
    with pytest.warns(UserWarning, match="only seen"), pytest.raises(anybatch.RefusedError, match="other priors"):
        runs("ssd").predictor(imgsz=300)


@pytest.mark.parametrize("family", RECIPES)
def test_the_example_needs_only_the_onnx_file(runs, family, tmp_path):
    # R-CNN's file pads to one size. YOLO's random weights would magnify OpenCV's rounding, so its image is only padded.
    run, image = runs(family), picture(*{"rcnn": (256, 128), "ssd": (320, 140), "yolo": (160, 70)}[family])
    session = onnxruntime.InferenceSession(run.export("onnx", out=tmp_path))
    found = runpy.run_path(ROOT / "examples" / "onnx_predict.py")["detect"](session, image, 0.06)
    wanted = run.predictor(conf=0.06, max_det=3)(image)
    assert len(wanted) == 3
    for name, score, box in zip(wanted.names, wanted.scores, wanted.boxes, strict=True):
        assert {"name": name, "score": pytest.approx(score, abs=0.01), "box": pytest.approx(box, abs=1)} in found


@pytest.mark.parametrize("batch", [4, "dynamic"])
def test_an_onnx_file_takes_a_batch(runs, batch, tmp_path):
    options = {"model": "yolov8n", "weights": "none", "imgsz": 64, "batch": 2, "steps": 0}
    case = anybatch.train(real_data("../cases/onnx-batch/data"), out=tmp_path / "run", **options)
    session = onnxruntime.InferenceSession(case.export("onnx", batch=batch))
    assert session.run(None, {"images": np.zeros((4, 3, 64, 64), np.float32)})[0].shape == (4, 6, 84)
    assert json.loads(session.get_modelmeta().custom_metadata_map["anybatch"])["classes"] == ["cat", "dog"]
    for family in ("yolo", "ssd"):
        files = [runs(family).export("onnx", batch=own, out=tmp_path / f"{family}{own}") for own in (batch, None)]
        many, one = map(onnxruntime.InferenceSession, files)
        (wanted,) = one.get_inputs()
        images = trained.pictures(4, *wanted.shape[:1:-1]).numpy() / 255
        last = one.run(None, {wanted.name: images[3:]})[0]
        assert many.run(None, {wanted.name: images})[0][3:] == pytest.approx(last, abs=1e-3)
    with pytest.raises(anybatch.RefusedError, match="takes one image"):
        runs("rcnn").export("onnx", batch=batch)


@pytest.mark.parametrize(("imgsz", "augment"), [("96x80", "none"), (64, {"flip": 1.0})])
def test_a_batch_leads_back_to_its_files(tmp_path, imgsz, augment):
    data = write_scenes(tmp_path)
    (batch,) = anybatch.Loader(data, split="val", batch=3, imgsz=imgsz, augment=augment)
    (native,) = anybatch.Loader(data, split="val", batch=3)
    assert batch.source_sizes == [(128, 96), (160, 80), (96, 128)]
    for boxes, scale, padding, wanted in zip(batch.boxes, batch.scales, batch.paddings, native.boxes, strict=True):
        corners = (boxes.view(-1, 2, 2) - torch.tensor(padding)) / torch.tensor(scale)
        torch.testing.assert_close(corners.sort(dim=1).values.view(-1, 4), wanted)
