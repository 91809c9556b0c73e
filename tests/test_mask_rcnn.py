"""Mask R-CNN's head against torchvision's, and whole runs with it."""

import json

import anybatch
import numpy as np
import pytest
import torch
from anybatch import _engine
from anybatch.models.base.detector import Target
from anybatch.models.rcnn.mask_head import MaskHead
from anybatch.models.rcnn.pooling import pool
from anybatch.training.task import Prediction
from anybatch.training.trainer import Trainer
from support import command, randn, real_data, write_scenes
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads, MaskRCNNPredictor
from torchvision.models.detection.roi_heads import maskrcnn_loss

SMALL = {"rcnn.roi_regions": 8, "rcnn.proposals": 16, "rcnn.rpn_regions": 32, "eval.conf": 0.0, "eval.max_det": 4}
RECIPE = {"backbone": "resnet10t", "weights": "none", "imgsz": 96, "batch": 2, "steps": 2, "set": SMALL}


def test_the_head_and_its_loss_are_torchvisions():
    torch.manual_seed(0)
    head = MaskHead(3).double()
    torch.nn.init.normal_(head.predictor.weight)
    theirs = torch.nn.Sequential(MaskRCNNHeads(256, (256,) * 4, 1), MaskRCNNPredictor(256, 256, 3)).double()
    theirs.load_state_dict(dict(zip(theirs.state_dict(), head.state_dict().values(), strict=True)))
    assert [name for name, _ in head.named_children()] == [*(f"mask_fcn{n}" for n in "1234"), "deconv", "predictor"]

    # Regions of 28 whole pixels, so that torchvision's targets need no interpolation once it has its half-pixel shift.
    maps = [randn(1, 256, 16 >> level, 16 >> level, seed=level) for level in range(4)]
    boxes = torch.tensor([[2.0, 3, 30, 31], [20, 30, 48, 58], [4, 5, 32, 33]], dtype=torch.float64)
    masks = anybatch.Masks(_engine.Masks([[[2, 3, 30, 3, 2, 31]], [[20, 30, 48, 58, 20, 58]]], 64, 64))
    labels, owners = torch.tensor([2, 0]), torch.tensor([0, 1, 0])
    term = head.loss(maps, [boxes], [owners], [Target(boxes[:2], labels, (64, 64), 0, masks)])
    logits = theirs(pool(maps, [boxes], 14))
    wanted = maskrcnn_loss(logits, [boxes - 0.5], [masks.dense()], [labels], [owners])
    assert (term.total / term.count).item() == pytest.approx(wanted.item(), rel=1e-9)
    many = head.predict(maps, 0, boxes.repeat(7, 1), labels[owners].repeat(7))
    assert torch.allclose(many, logits[range(3), labels[owners]].sigmoid().repeat(7, 1, 1))


def test_mask_ap_follows_the_predicted_masks(tmp_path, monkeypatch):
    """The objects are rectangles, so a full grid in the true box is right, and one that is a third full is wrong."""
    data, scores = write_scenes(tmp_path / "data", polygons=True), []
    for filled in (28, 9):

        def predict(_, images, filled=filled, **__):
            ends, grid = np.cumsum(images.counts)[:-1], np.float32(np.arange(28) < filled)
            pairs = zip(np.split(images.boxes, ends), np.split(images.labels, ends), strict=True)
            return [
                Prediction((b, np.ones(len(b), np.float32), c), [(box, np.tile(grid, (28, 1))) for box in b.tolist()])
                for b, c in pairs
            ]

        monkeypatch.setattr(Trainer, "predict", predict)
        scores.append(anybatch.train(data, out=tmp_path / str(filled), **RECIPE | {"steps": 1}).metrics[-1]["eval"])
    assert [(each["box_ap"], each["mask_ap75"], each["mask_ap50"]) for each in scores] == [(1, 1, 1), (1, 0, 0)]


@pytest.mark.parametrize("name", ["tfrecord-masks", "coco-tiny"])
def test_data_with_masks_trains_mask_rcnn(tmp_path, name):
    run = anybatch.train(real_data(name), out=tmp_path / "run", **RECIPE)
    assert 'model = "mask-rcnn"' in (run.path / "recipe.toml").read_text()
    assert run.metrics[0]["mask_loss"] == pytest.approx(0.693, abs=0.1)
    assert run.metrics[-1]["eval"]["mask_ap"] is not None
    if name == "tfrecord-masks":
        assert json.loads(command("eval", run.path, "--json").out).items() > run.metrics[-1]["eval"].items()


def test_data_without_masks_is_refused(scenes, tmp_path):
    with pytest.raises(anybatch.RefusedError, match="add masks, or train --model faster-rcnn"):
        anybatch.train(scenes, out=tmp_path / "run", model="mask-rcnn", **RECIPE)
