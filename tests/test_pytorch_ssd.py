"""SSD against pytorch-ssd itself. ANYBATCH_TEST_PYTORCH_SSD names a checkout of dusty-nv/pytorch-ssd."""

import os
from importlib import import_module

import pytest
import torch
from anybatch import models
from anybatch.models.base.detector import Target
from anybatch.models.loading import load
from anybatch.models.ssd.priors import priors
from support import gradients_of, relative_error
from trained import CLASSES, exported, pictures, recipe_for, saved, trained

CHECKOUT = os.environ.get("ANYBATCH_TEST_PYTORCH_SSD")
pytestmark = pytest.mark.skipif(not CHECKOUT, reason="ANYBATCH_TEST_PYTORCH_SSD names no checkout of pytorch-ssd")
RECIPE = recipe_for("ssd-mobilenet", imgsz="300")


@pytest.fixture
def tool(monkeypatch):
    monkeypatch.syspath_prepend(CHECKOUT)
    return import_module("vision.ssd.mobilenetv1_ssd")


def assert_same_predictions(ours, theirs):
    images = pictures(2, 300, 300, seed=1)
    with torch.no_grad():
        scores, boxes = theirs.eval()((images - 127) / 128)
        found = ours.eval().predict(images)
    torch.testing.assert_close([found.scores, found.boxes / 300], [scores[..., 1:], boxes], rtol=0, atol=1e-5)


def test_an_export_has_its_keys_shapes_and_predictions(tool, tmp_path):
    ours, theirs = trained(RECIPE), tool.create_mobilenetv1_ssd(len(CLASSES) + 1, is_test=True)
    path = exported(saved(ours, RECIPE, tmp_path), "pytorch-ssd", tmp_path / "ssd.pth")
    layouts = [
        [(name, each.shape, each.dtype) for name, each in state.items()]
        for state in (torch.load(path), theirs.state_dict())
    ]
    assert layouts[0] == layouts[1]
    theirs.load(path)
    assert_same_predictions(ours, theirs)


def test_its_checkpoint_predicts_the_same_here(tool, tmp_path):
    torch.manual_seed(0)
    ours, theirs = models.build(RECIPE), tool.create_mobilenetv1_ssd(len(CLASSES) + 1, is_test=True)
    with torch.no_grad():
        for _ in range(8):
            theirs(pictures(2, 300, 300) / 128 - 1)
    theirs.save(tmp_path / "mb1-ssd-Epoch-0-Loss-4.2.pth")
    (tmp_path / "labels.txt").write_text("\n".join(["BACKGROUND", *CLASSES]))
    assert load(ours, str(tmp_path / "mb1-ssd-Epoch-0-Loss-4.2.pth"), CLASSES) == ([], [])
    assert_same_predictions(ours, theirs)


def test_priors_are_the_same(tool):
    assert torch.equal(priors(300, 300, torch.float32, torch.device("cpu")), tool.config.priors)


@pytest.mark.filterwarnings("ignore:size_average")
def test_losses_and_gradients_are_the_same(tool):
    ours, theirs = trained(RECIPE), tool.create_mobilenetv1_ssd(len(CLASSES) + 1)
    theirs.load_state_dict(ours.network.train().state_dict())
    images, targets = pictures(3, 300, 300), []
    for count in (1, 7, 150):
        corner, size = torch.rand(2, count, 2) * 145
        targets.append(Target(torch.cat([corner, corner + size + 5], dim=1), torch.randint(3, (count,)), (300, 300), 0))
    centred = tool.config.priors
    match = import_module("vision.ssd.ssd").MatchPrior(centred, 0.1, 0.2, 0.5)
    offsets, labels = map(
        torch.stack, zip(*(match(each.boxes / 300, each.labels + 1) for each in targets), strict=True)
    )
    criterion = import_module("vision.nn.multibox_loss").MultiboxLoss(centred, 0.5, 3, 0.1, 0.2, "cpu")
    wanted = torch.stack(criterion(*theirs((images - 127) / 128), labels, offsets))
    found = torch.stack([term.total / term.count for term in ours.loss(images, targets).values()])
    wanted.sum().backward()
    found.sum().backward()
    torch.testing.assert_close(found, wanted, rtol=1e-6, atol=0)
    assert relative_error(gradients_of(ours.network), gradients_of(theirs)) < 1e-4
