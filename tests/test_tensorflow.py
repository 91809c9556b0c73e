"""The Inception v2 models against the TensorFlow Object Detection API, from its config and its checkpoint.

The API's outputs are stored. With ANYBATCH_TEST_TENSORFLOW, an interpreter that has the API, they are also made anew.
"""

import json
import os
import shutil
import subprocess
from pathlib import Path
from unittest import mock

import anybatch
import numpy as np
import pytest
import torch
from anybatch import _engine
from anybatch.models.base.detector import Target
from anybatch.models.inception.weights import adapted
from anybatch.models.two_stage import sampling
from anybatch.training.detection import Limits, predictions_of
from anybatch.training.inference import trained_model
from anybatch.weights.files import WeightsFile
from inception_cases import CLASSES, CONFIGS, HEIGHT, MASK_CELLS, WIDTH, scenes, uniform, variable
from safetensors.numpy import save_file
from stored_values import IS_STORING, STORED
from support import call, write_scenes

PYTHON = os.environ.get("ANYBATCH_TEST_TENSORFLOW")
LIVE = pytest.param("live", marks=pytest.mark.skipif(not PYTHON, reason="ANYBATCH_TEST_TENSORFLOW is not set"))


@pytest.fixture(scope="module", params=CONFIGS)
def case(request):
    return request.param


@pytest.fixture(scope="module", params=[LIVE, "stored"])
def sides(request, case, tmp_path_factory):
    """TensorFlow's outputs, and the recipe of a run that `compat tf` has made from the same config and weights."""
    folder, stored = tmp_path_factory.mktemp(case), STORED / f"tensorflow-{case}.npz"
    config = folder / "pipeline.config"
    if request.param == "live":
        config.write_text(CONFIGS[case])
        subprocess.run([PYTHON, Path(__file__).with_name("tensorflow_side.py"), config, folder], check=True)
        theirs = dict(np.load(folder / "outputs.npz"))
        if IS_STORING:
            shutil.copy(folder / "outputs.npz", stored)
    else:
        config.write_text(CONFIGS[case].replace("model.ckpt", "variables.safetensors"))
        theirs = dict(np.load(stored))
        layout = json.loads(theirs["layout"].item())
        save_file({name: variable(name, shape) for name, shape in layout.items()}, folder / "variables.safetensors")
    data = write_scenes(folder / "data", polygons=True)
    (data / "data.yaml").write_text(f"train: images/train\nval: images/val\nnames: {CLASSES}\n")
    model = f"{'mask' if 'masks' in theirs else 'faster'}-rcnn-inception-v2"
    run = call(
        "compat", "tf", config, "--", data, f"--model={model}", "--steps=0", "--batch=1", "--out", folder / "run"
    )
    return theirs, json.loads(_engine.trained_recipe(run, False))


def images():
    return torch.tensor(np.float32([pixels for pixels, *_ in scenes()])).permute(0, 3, 1, 2)


def test_boxes_scores_and_masks_are_tensorflows(sides):
    theirs, recipe = sides
    with torch.no_grad():
        found = trained_model(recipe).predict(images())
        predictions = list(predictions_of(found, [(WIDTH, HEIGHT)] * 3, Limits.of(recipe)))
    for image, prediction in enumerate(predictions):
        (boxes, scores, classes), count = prediction.detections, int(theirs["counts"][image])
        assert len(scores) == count > 0
        np.testing.assert_allclose(scores, theirs["scores"][image, :count], atol=5e-6)
        # Scores that differ by rounding may come in either order.
        corners = np.hstack([theirs["boxes"][image, :count], theirs["classes"][image, :count, None] * 1e3])
        distances = np.abs(corners[:, None] - np.hstack([boxes, classes[:, None] * 1e3])).max(axis=2)
        ours = distances.argmin(axis=1)
        assert distances.min(axis=1).max() < 1e-3
        np.testing.assert_allclose(scores[ours], theirs["scores"][image, :count], atol=5e-6)
        assert bool(prediction.masks) == ("masks" in theirs)
        if prediction.masks:
            grids = np.stack([grid[MASK_CELLS, MASK_CELLS] for _, grid in prediction.masks])
            np.testing.assert_allclose(grids[ours], theirs["masks"][image, :count], atol=5e-6)


def targets():
    for _, boxes, classes, masks in scenes():
        compact = anybatch.Masks(_engine.Masks.of_pixels(list(masks), WIDTH, HEIGHT))
        boxes = torch.tensor(boxes) * torch.tensor([WIDTH, HEIGHT] * 2)
        yield Target(boxes, torch.tensor(classes), (WIDTH, HEIGHT), 0, compact)


def test_losses_and_gradients_are_tensorflows_for_the_same_sample(sides):
    theirs, recipe = sides
    model = trained_model(recipe).train()
    # Both sides take the first candidates.
    with mock.patch.object(sampling, "_lots", lambda identities, *_: torch.arange(len(identities))):
        terms = model.loss(images(), list(targets()))
    losses = {name: term.total / term.count for name, term in terms.items()}
    wanted = {name: float(value) for name, value in theirs.items() if name.endswith("_loss")}
    assert min(wanted.values()) > 0
    has_live_norms = recipe["rcnn"]["train_batch_norm"]
    found = {name: loss.item() for name, loss in losses.items()}
    assert found == pytest.approx(wanted, rel=1e-4 if has_live_norms else 1e-5)

    sum(losses.values()).backward()
    layout = {
        name: shape for name, shape in sorted(json.loads(theirs["layout"].item()).items()) if "moving" not in name
    }
    probes = {name: torch.tensor(uniform(f"{name}/gradient", shape)) for name, shape in layout.items()}
    probes = adapted(WeightsFile("", False, probes, None)).tensors
    gradients = {name: own.grad.double() for name, own in model.network.named_parameters()}
    assert gradients.keys() == probes.keys()
    ours = np.array([[gradients[name].norm(), (gradients[name] * probe).sum()] for name, probe in probes.items()])
    # Where rounding changes a ReLU's sign or a pool's choice, a gradient changes by more than rounding. Between
    # float32 and float64, anybatch's own differ by up to 0.002, and by 0.04 with live norms.
    tolerance = 0.15 if has_live_norms else 0.02
    assert (np.abs(ours - theirs["gradients"]) / theirs["gradients"][:, :1]).max() < tolerance
