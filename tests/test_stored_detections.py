"""Predictions against those that Detectron2 and pytorch-ssd gave for the same checkpoint and picture.

Neither tool is needed. Where one is at hand, as for test_detectron2.py and test_pytorch_ssd.py, it is asked again.
"""

import math
import os
import pickle
import subprocess
from importlib import import_module
from pathlib import Path

import anybatch
import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools import mask as rle
from stored_values import IS_STORING, seeded, store, stored
from support import write_scenes

DETECTRON2, PYTORCH_SSD = (os.environ.get(f"ANYBATCH_TEST_{tool}") for tool in ("DETECTRON2", "PYTORCH_SSD"))
# Those of `write_scenes`.
CLASSES = ["red", "green"]
DETECTIONS, PROPOSALS, LEAST_SCORE = 24, 100, 0.05
# Nothing is scaled, since each tool has its own filter. R-CNN's size is no multiple of 32, so that it is padded.
SIZES = {"ssd-mobilenet": (300, 300), "faster-rcnn": (200, 150), "mask-rcnn": (300, 270)}
FILES = {"ssd-mobilenet": "mb1-ssd-Epoch-0-Loss-4.2.pth", "faster-rcnn": "model.pkl", "mask-rcnn": "model_final.pth"}
# Pixels of a box, a score, and pixels of a mask whose probability is all but a half.
BOX_TOLERANCE, SCORE_TOLERANCE, MASK_TOLERANCE = 0.005, 2e-5, 4

# By part of a name. These keep activations near 1, scores spread out, and boxes near their anchors.
GAINS = {
    "stem.conv1.weight": 0.02,
    "conv3.norm.weight": 0.25,
    "shortcut.weight": 0.7,
    "fpn_": 0.6,
    "fpn_output2": 0.3,
    "fpn_output3": 0.45,
    "fpn_output4": 0.7,
    "anchor_deltas.weight": 0.2,
    "regression_headers": 0.5,
    "classification_headers": 0.5,
}
# What follows a ReLU is positive, so these would favour one answer everywhere unless their weights sum to 0.
BALANCED = ("classification_headers", "objectness", "roi_heads")


def weights_for(name, shape):
    values = seeded(name, shape)
    if len(shape) > 1 and any(part in name for part in BALANCED):
        values -= values.mean(axis=1, keepdims=True)
    return values * math.prod(gain for part, gain in GAINS.items() if part in name)


def write_checkpoint(model, layout, folder):
    """In each of the forms that the tools save or publish."""
    arrays, path = {name: np.asarray(weights_for(name, shape)) for name, shape in layout}, folder / FILES[model]
    tensors = {name: torch.from_numpy(each) for name, each in arrays.items()}
    if model == "ssd-mobilenet":
        torch.save(tensors, path)
        (folder / "labels.txt").write_text("\n".join(["BACKGROUND", *CLASSES]))
    elif path.suffix == ".pkl":
        path.write_bytes(pickle.dumps({"model": arrays, "__author__": "Detectron2 Model Zoo"}, 4))
    else:
        torch.save({"model": tensors, "iteration": 0}, path)
    return path


def write_picture(model, folder):
    """Blocks of several sizes, with no flat part, which would give equal scores."""
    (width, height), generator = SIZES[model], np.random.default_rng(0)
    rows, columns = np.ogrid[:height, :width]
    layers = (
        generator.integers(0, levels, (height // side + 1, width // side + 1, 3))[rows // side, columns // side]
        for side, levels in [(83, 128), (29, 64), (7, 40), (1, 24)]
    )
    Image.fromarray(sum(layers).astype(np.uint8)).save(path := folder / "picture.png")
    return path


def layout_of(model):
    """The names and shapes in the tool's own model."""
    layout = stored("layouts.json", "pytorch-ssd" if model == "ssd-mobilenet" else "detectron2")
    return [row for row in layout if model == "mask-rcnn" or "mask_head" not in row[0]]


def assert_same(model, found, wanted):
    assert len(wanted) == DETECTIONS
    assert [each["class"] for each in found] == [each["class"] for each in wanted]
    width, height = SIZES[model]
    for own, theirs in zip(found, wanted, strict=True):
        assert own["score"] == pytest.approx(theirs["score"], abs=SCORE_TOLERANCE)
        # pytorch-ssd lets a box leave the picture.
        boxes = [np.clip(each["box"], 0, [width, height] * 2) for each in (own, theirs)]
        assert boxes[0] == pytest.approx(boxes[1], abs=BOX_TOLERANCE)
        assert ("mask" in own) == ("mask" in theirs) == (model == "mask-rcnn")
        if "mask" in own:
            masks = [{"size": [height, width], "counts": each["mask"]} for each in (own, theirs)]
            either, both = (int(rle.area(rle.merge(masks, intersect))) for intersect in (False, True))
            assert either - both <= MASK_TOLERANCE


def assert_stored(model, answer):
    if IS_STORING:
        store("detections.json", model, answer)
    assert_same(model, answer, stored("detections.json", model))


@pytest.mark.skipif(not DETECTRON2, reason="ANYBATCH_TEST_DETECTRON2 names no Python with Detectron2")
@pytest.mark.parametrize("model", ["mask-rcnn", "faster-rcnn"])
def test_detectron2_gives_the_stored_detections(model, tmp_path):
    def ask(job, *arguments):
        side = Path(__file__).with_name("detectron2_side.py")
        # Our own PYTHONPATH is for another Python.
        subprocess.run([DETECTRON2, "-E", side, job, tmp_path, model, str(len(CLASSES)), *arguments], check=True)
        return torch.load(tmp_path / "answer.pt")

    layout = ask("layout")
    if IS_STORING and model == "mask-rcnn":
        store("layouts.json", "detectron2", layout)
    assert layout == layout_of(model)
    weights, picture = write_checkpoint(model, layout, tmp_path), write_picture(model, tmp_path)
    assert_stored(model, ask("detections", weights, picture, str(PROPOSALS), str(DETECTIONS)))


@pytest.mark.skipif(not PYTORCH_SSD, reason="ANYBATCH_TEST_PYTORCH_SSD names no checkout of pytorch-ssd")
def test_pytorch_ssd_gives_the_stored_detections(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(PYTORCH_SSD)
    model, tool = "ssd-mobilenet", import_module("vision.ssd.mobilenetv1_ssd")
    network = tool.create_mobilenetv1_ssd(len(CLASSES) + 1, is_test=True)
    layout = [[name, list(each.shape)] for name, each in network.state_dict().items()]
    if IS_STORING:
        store("layouts.json", "pytorch-ssd", layout)
    assert layout == layout_of(model)
    network.load(write_checkpoint(model, layout, tmp_path))
    pixels = np.array(Image.open(write_picture(model, tmp_path)))
    boxes, labels, scores = tool.create_mobilenetv1_ssd_predictor(network).predict(pixels, prob_threshold=LEAST_SCORE)
    answer = [
        {"class": int(labels[index]) - 1, "score": float(scores[index]), "box": boxes[index].tolist()}
        for index in scores.topk(DETECTIONS).indices
    ]
    assert_stored(model, answer)


def in_the_tools_form(result):
    left, top, width, height = result["bbox"]
    found = {"class": CLASSES.index(result["category_name"]), "score": result["score"]}
    mask = {"mask": result["segmentation"]["counts"]} if "segmentation" in result else {}
    return found | {"box": [left, top, left + width, top + height]} | mask


@pytest.mark.parametrize("model", SIZES)
def test_a_tools_checkpoint_gives_its_detections(model, tmp_path):
    data, weights = write_scenes(tmp_path / "data", polygons=True), write_checkpoint(model, layout_of(model), tmp_path)
    # Planning is quicker for few regions and detections, and `predict` uses neither number.
    keys = {"rcnn.proposals": PROPOSALS, "rcnn.roi_regions": 4, "eval.max_det": 1}
    own = {"imgsz": 300} if model == "ssd-mobilenet" else {"imgsz": "native", "set": keys}
    never = {"eval_every": "never", "checkpoint_every": "never"}
    run = anybatch.train(data, model=model, weights=weights, steps=0, batch=1, out=tmp_path / "run", **own, **never)
    found = run.predict(write_picture(model, tmp_path), conf=LEAST_SCORE, max_det=DETECTIONS, results_only=True)
    assert_same(model, list(map(in_the_tools_form, found.results)), stored("detections.json", model))
