"""When memory runs out, the same batch is done again in less, and the result does not change."""

import copy
import itertools

import pytest
import torch
from anybatch import RunError, Step
from anybatch.training.detection import Detection
from anybatch.training.trainer import Trainer
from safetensors.torch import load_file
from support import ROOT, assert_same_step, python, relative_error
from test_step import IMAGES, LABELS, classify, small, value_of
from test_train import change, train
from torch import nn


def failing(function, calls):
    """Runs out of memory after doing the work of these calls, counted from 1."""
    count = itertools.count(1)

    def wrapped(*arguments):
        result = function(*arguments)
        if next(count) in calls:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        return result

    return wrapped


def test_a_run_recovers_in_a_step_and_in_evaluation(scenes, tmp_path, monkeypatch, capfd):
    options = {"precision": "fp64", "steps": 3, "imgsz": 160}
    start, calm = (train(scenes, tmp_path / str(steps), "ssd", **options | {"steps": steps}) for steps in (0, 3))
    # The measurements are cached by now, so every call is a step's.
    monkeypatch.setattr(Detection, "loss", failing(Detection.loss, {2, 3}))
    monkeypatch.setattr(Trainer, "predict", failing(Trainer.predict, {1}))
    troubled = train(scenes, tmp_path / "troubled", "ssd", **options)
    messages = capfd.readouterr().err
    assert (messages.count("doing the same batch again"), messages.count("evaluating again")) == (2, 1)
    assert [row["strategy"] == "whole" for row in troubled.metrics[:3]] == [True, False, False]
    assert relative_error(change(troubled, start), change(calm, start)) < 1e-9
    assert troubled.metrics[-1]["eval"] == calm.metrics[-1]["eval"]


def test_a_step_recovers_with_earlier_gradients_and_generators_intact():
    model = small(nn.BatchNorm2d(8), nn.Dropout())
    reference, loss_fn = copy.deepcopy(model), [classify]
    step = Step(model, lambda *arguments: loss_fn[0](*arguments), group=5)
    torch.manual_seed(0)
    step(IMAGES, LABELS)
    loss_fn[0] = failing(classify, {1})
    with pytest.warns(UserWarning, match="memory ran out"):
        step(IMAGES, LABELS)
    torch.manual_seed(0)
    for _ in range(2):
        value_of(classify(reference, IMAGES, LABELS)).backward()
    assert_same_step(model, reference)

    loss_fn[0] = failing(classify, range(1000))
    with pytest.raises(RunError, match="out of memory even with the smallest plan"):
        step(IMAGES, LABELS)
    assert_same_step(model, reference)


LIMITED_RUN = """
import re, resource, sys
from anybatch.__main__ import main
from anybatch.training.trainer import Trainer

def adopt(trainer, plan, adopt=Trainer.adopt):
    # Once the plan is made, the kernel allows far less than it counts on.
    adopt(trainer, plan)
    Trainer.adopt = adopt
    used = int(re.search(r"VmData:\\s+(\\d+)", open("/proc/self/status").read())[1]) * 1024
    resource.setrlimit(resource.RLIMIT_DATA, (used + (350 << 20), resource.RLIM_INFINITY))

Trainer.adopt = adopt
sys.exit(main())
"""


def test_a_run_recovers_from_a_real_limit(scenes, tmp_path):
    recipe = {"model": "yolov8n", "imgsz": "320x256", "batch": 8, "precision": "fp64", "optimizer": "sgd", "warmup": 0}
    start, calm = (train(scenes, tmp_path / str(steps), "yolo", steps=steps, **recipe) for steps in (0, 2))
    flags = [f"--{name}={value}" for name, value in recipe.items()]
    done = python("-c", LIMITED_RUN, "train", scenes, *flags, "--weights=none", "--steps=2", "--out", tmp_path / "run")
    assert done.status == 0, done.err
    assert done.err.count("memory ran out") >= 2
    before, after = load_file(start.last), load_file(tmp_path / "run" / "last.safetensors")
    assert relative_error({name: after[name] - before[name] for name in after}, change(calm, start)) < 1e-9


GREEDY_STEP = """
import copy, sys, torch, anybatch
sys.path.insert(0, sys.argv[1])
from support import MIB, assert_same_step
from torch import nn

class Zoom(nn.Module):
    factor = 1
    def forward(self, x):
        return nn.functional.interpolate(x, scale_factor=Zoom.factor)

def loss_fn(model, images):
    return anybatch.Mean(model(images).square().mean((1, 2, 3)).sum(), len(images))

model = nn.Sequential(Zoom(), *(layer for _ in range(8) for layer in (nn.Conv2d(8, 8, 1), nn.Tanh()))).double()
reference, images = copy.deepcopy(model), torch.rand(32, 8, 64, 64, dtype=torch.float64)
step = anybatch.Step(model, loss_fn, memory=int(sys.argv[2]))
for Zoom.factor in (1, 4):
    step(images)
    print(step.plan.strategy)
    for image in images.split(1):
        (loss_fn(reference, image).total / 32).backward()
assert_same_step(model, reference)
"""


def test_a_step_that_outgrows_its_measurements_still_keeps_the_budget():
    budget = python("-c", "import torch, torch._dynamo").peak_bytes + (400 << 20)
    done = python("-c", GREEDY_STEP, ROOT / "tests", budget)
    assert done.status == 0, done.err
    assert done.out.split()[0] == "whole" != done.out.split()[1]
    assert done.peak_bytes <= budget
