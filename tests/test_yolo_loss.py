"""An Ultralytics that normalises its loss in another way is noticed."""

import anybatch
import pytest
import torch
from anybatch import RefusedError, models
from anybatch._ultralytics import TESTED_VERSION, ultralytics
from anybatch.models.base.detector import Target
from support import ROOT
from trained import recipe_for

# From the three terms, the batch's summed target scores and its number of images, to what a later version returns.
CHANGES = {
    "not times the batch": lambda terms, scores, images: terms / images,
    "not divided": lambda terms, scores, images: terms * scores.clamp(min=1),
    "another floor": lambda terms, scores, images: terms * scores.clamp(min=1) / scores.clamp(min=0.5),
    "plus one": lambda terms, scores, images: terms * scores.clamp(min=1) / (scores + 1),
    "only the box term": lambda terms, scores, images: terms * torch.tensor([scores.clamp(min=1), 1, 1]),
    "summed": lambda terms, scores, images: terms.sum(),
    "a fourth term": lambda terms, scores, images: torch.cat([terms, terms[:1]]),
}


def change_loss(monkeypatch, change):
    criterion = ultralytics("utils.loss").v8DetectionLoss
    call = criterion.__call__

    def changed(self, outputs, batch):
        assigner, assignments = self.assigner, []
        self.assigner = lambda *arguments: assignments.append(assigner(*arguments)) or assignments[0]
        terms, shown = call(self, outputs, batch)
        self.assigner = assigner
        scores = assignments[0][2]
        return change(terms, scores.sum(), len(scores)), shown

    monkeypatch.setattr(criterion, "__call__", changed)


def loss_of(model):
    target = Target(torch.tensor([[4.0, 4, 60, 60]]), torch.tensor([0]), (64, 64), 0)
    return model.loss(torch.rand(2, 3, 64, 64), [target, target])


@pytest.mark.parametrize("name", CHANGES)
def test_another_normalisation_is_refused(monkeypatch, name):
    change_loss(monkeypatch, CHANGES[name])
    model = models.build(recipe_for("yolov8n"))
    with pytest.raises(RefusedError, match=r"Ultralytics 8\..* normalises its loss.*pip install ultralytics=="):
        loss_of(model)


def test_another_gain_is_followed_and_the_loss_is_checked_once(monkeypatch):
    calls = []
    change_loss(monkeypatch, lambda terms, *_: calls.append(None) or terms * 2)
    model = models.build(recipe_for("yolov8n"))
    assert all(layer.training for layer in model.modules())
    assert not any(each.any() for name, each in model.named_buffers() if name.endswith("num_batches_tracked"))
    calls.clear()
    loss_of(model)
    assert len(calls) == 1


def test_only_training_is_refused(scenes, tmp_path, monkeypatch):
    options = {"model": "yolov8n", "weights": "none", "imgsz": 64, "batch": 2, "eval_every": "never"}
    run = anybatch.train(scenes, steps=0, out=tmp_path / "before", **options)
    change_loss(monkeypatch, CHANGES["not times the batch"])
    with pytest.raises(RefusedError, match="normalises its loss"):
        anybatch.train(scenes, steps=1, out=tmp_path / "after", **options)
    assert anybatch._engine.call(["eval", str(run.path)])


def test_the_version_that_the_refusal_names_is_the_tested_one():
    assert f"ultralytics=={TESTED_VERSION}" in (ROOT / "constraints.txt").read_text().splitlines()
