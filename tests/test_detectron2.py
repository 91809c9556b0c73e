"""R-CNN against Detectron2 itself. ANYBATCH_TEST_DETECTRON2 names a Python that has it."""

import os
import pickle
import subprocess
from pathlib import Path

import anybatch
import pytest
import torch
from anybatch import _engine, models
from anybatch.models.base.detector import Target
from anybatch.models.loading import load
from anybatch.models.two_stage.sampling import Sampler
from support import gradients_of, relative_error
from torch.nn import functional as F
from trained import CLASSES, caffe2_backbone, detect, exported, pictures, recipe_for, saved, trained

PYTHON = os.environ.get("ANYBATCH_TEST_DETECTRON2")
pytestmark = pytest.mark.skipif(not PYTHON, reason="ANYBATCH_TEST_DETECTRON2 names no Python with Detectron2")

# Neither is a multiple of 32, and each pads the other. The first has room for regions of every level.
SIZES, CANVAS = [(500, 470), (300, 490)], (512, 512)
TERMS = {
    "rpn_cls_loss": "loss_rpn_cls",
    "rpn_box_loss": "loss_rpn_loc",
    "cls_loss": "loss_cls",
    "box_loss": "loss_box_reg",
    "mask_loss": "loss_mask",
}


def ask(job, folder, *arguments):
    side = Path(__file__).with_name("detectron2_side.py")
    # Our own PYTHONPATH is for another Python.
    subprocess.run([PYTHON, "-E", side, job, folder, *arguments], check=True)
    return torch.load(folder / "answer.pt")


@pytest.fixture
def inputs(tmp_path):
    generator, images, objects = torch.Generator().manual_seed(0), [], []
    for seed, size in enumerate(SIZES):
        images.append(pictures(1, *size, seed)[0])
        sides = torch.tensor(size) * torch.tensor([[0.97], [0.6], [0.3], [0.15], [0.05]])
        corners = (torch.tensor(size) - sides) * torch.rand(5, 2, generator=generator)
        rings = corners[:, None] + sides[:, None] * torch.tensor([[0, 0.2], [0.7, 0], [0.55, 0.4], [1, 1], [0.1, 0.8]])
        boxes, labels = torch.cat([corners, corners + sides], dim=1), torch.randint(3, (5,), generator=generator)
        objects.append({"boxes": boxes, "labels": labels, "polygons": rings.flatten(1)[:, None].tolist()})
    torch.save(inputs := {"images": images, "objects": objects}, tmp_path / "inputs.pt")
    return inputs


@pytest.fixture(autouse=True)
def _sample_as_the_other_side_does(monkeypatch):
    def draw(sampler, positive, negative, *_):
        positives = positive.nonzero()[: int(sampler.regions * sampler.positive_fraction), 0]
        negatives = negative.nonzero()[:, 0]
        return positives, negatives[:: max(len(negatives) // sampler.regions, 1)][: sampler.regions - len(positives)]

    monkeypatch.setattr(Sampler, "draw", draw)


def assert_agreement(model, recipe, inputs, answer):
    padded = [
        F.pad(each, (0, CANVAS[0] - each.shape[2], 0, CANVAS[1] - each.shape[1]), value=114)
        for each in inputs["images"]
    ]
    images = torch.stack(padded)
    for found, wanted in zip(detect(model, images, SIZES, recipe["eval"]), answer["detections"], strict=True):
        assert len(wanted[1]) > 5
        torch.testing.assert_close(found[0], wanted[0], rtol=0, atol=0.005)
        torch.testing.assert_close(found[1:], wanted[1:], rtol=0, atol=1e-4)

    targets = [
        Target(each["boxes"], each["labels"], size, 0, anybatch.Masks(_engine.Masks(each["polygons"], *size)))
        for each, size in zip(inputs["objects"], SIZES, strict=True)
    ]
    losses = {TERMS[name]: term.total / term.count for name, term in model.loss(images, targets).items()}
    sum(losses.values()).backward()
    assert {name: each.item() for name, each in losses.items()} == pytest.approx(answer["losses"], rel=1e-5)
    assert relative_error(gradients_of(model.network), answer["gradients"]) < 1e-3


def test_its_weights_give_its_detections_and_losses_under_our_defaults(inputs, tmp_path):
    answer = ask("theirs", tmp_path)
    settings = {"anchor_scale": 1, "rpn_regions": 256, "rpn_nms_iou": 0.7, "rpn_candidates": 2000, "proposals": 1000}
    recipe = recipe_for("mask-rcnn", answer["classes"], backbone="resnet50")
    recipe |= {"rcnn": recipe["rcnn"] | settings | {"roi_regions": 512}}
    recipe |= {"eval": {"conf": 0.05, "iou": 0.5, "max_det": 100}}
    model, twin = models.build(recipe), models.build(recipe)
    assert load(model, str(tmp_path / "model_final.pth"), recipe["classes"]).fresh == []
    assert load(twin, str(tmp_path / "zoo.pkl"), recipe["classes"]) == ([], [])
    assert relative_error(twin.network.state_dict(), model.network.state_dict()) == 0
    assert_agreement(model, recipe, inputs, answer)


@pytest.mark.parametrize(("name", "file"), [("mask-rcnn", "model.pth"), ("faster-rcnn", "model.pkl")])
def test_an_export_gives_our_detections_and_losses(inputs, tmp_path, name, file):
    model = trained(recipe := recipe_for(name, backbone="resnet50"))
    path = exported(saved(model, recipe, tmp_path), "detectron2", tmp_path / file, (128, 128))
    assert_agreement(model, recipe, inputs, ask("ours", tmp_path, tmp_path / "model.yaml"))
    assert load(model, path, CLASSES) == ([], [])


@pytest.mark.parametrize("has_statistics", [True, False])
def test_its_imagenet_backbone_is_read_as_it_reads_it(tmp_path, has_statistics):
    model = models.build(recipe_for("faster-rcnn", backbone="resnet50"))
    (tmp_path / "R-50.pkl").write_bytes(pickle.dumps(caffe2_backbone(has_statistics), 2))
    load(model, str(tmp_path / "R-50.pkl"), CLASSES)
    wanted = ask("backbone", tmp_path)
    torch.testing.assert_close(model.network.backbone.bottom_up.state_dict(), wanted, rtol=0, atol=2e-5)
