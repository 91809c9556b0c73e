"""Whole runs, from Python and from the command line."""

import json
import shutil
import subprocess
import sys

import anybatch
import pytest
import timm
import torch
from anybatch.training.trainer import Trainer
from safetensors.torch import load_file
from support import command, real_data, relative_error

SMALL_RCNN = {"rcnn.roi_regions": 8, "rcnn.proposals": 16, "rcnn.rpn_regions": 32, "eval.conf": 0.0}
RECIPES = {
    "yolo": {"model": "yolov8n", "imgsz": "96x64", "optimizer": "sgd", "warmup": 0},
    "ssd": {"model": "ssd-mobilenet", "imgsz": 64, "optimizer": "sgd", "warmup": 0},
    "rcnn": {"backbone": "resnet10t", "min_size": [64, 72], "max_size": 100, "warmup": 0, "set": SMALL_RCNN},
}


def train(data, out, family, **options):
    return anybatch.train(data, out=out, **{"weights": "none", "batch": 3, "steps": 2} | RECIPES[family] | options)


def change(run, start):
    before = load_file(start.last)
    return {name: each - before[name] for name, each in load_file(run.last).items()}


@pytest.mark.parametrize(
    ("family", "placement"),
    [
        ("yolo", {"strategy": "page", "micro_batch": 2, "workers": 1}),
        ("ssd", {"strategy": "recompute", "micro_batch": 1}),
        ("rcnn", {"strategy": "split", "micro_batch": 1}),
    ],
)
def test_placement_does_not_change_the_result(scenes, tmp_path, family, placement):
    start = train(scenes, tmp_path / "start", family, precision="fp64", steps=0)
    whole, placed = (
        train(scenes, tmp_path / name, family, precision="fp64", **options)
        for name, options in (("whole", {}), ("placed", placement))
    )
    assert (whole.metrics[0]["strategy"], placed.metrics[0]["strategy"]) == ("whole", placement["strategy"])
    assert relative_error(change(whole, start), change(start, start)) > 1e-3
    assert relative_error(change(placed, start), change(whole, start)) < 1e-9
    assert placed.metrics[-1]["eval"] == whole.metrics[-1]["eval"]
    assert placed.metrics[-1]["val_loss"] == pytest.approx(whole.metrics[-1]["val_loss"], rel=1e-9)
    assert (placed.path / "recipe.toml").read_text() == (whole.path / "recipe.toml").read_text()


@pytest.mark.parametrize("name", ["sgd", "adamw"])
def test_updates_are_those_of_a_fresh_pytorch_optimizer(scenes, tmp_path, monkeypatch, name):
    state = {}

    def update(trainer, rates, update=Trainer.update):
        parameters = list(trainer._network.parameters())
        if not state:
            twins = state["twins"] = [each.detach().clone() for each in parameters]
            sgd = torch.optim.SGD(twins, lr=0.01, momentum=0.9, weight_decay=0.1)
            state["optimizer"] = sgd if name == "sgd" else torch.optim.AdamW(twins, lr=0.01, weight_decay=0.1)
        for twin, parameter in zip(state["twins"], parameters, strict=True):
            twin.grad = parameter.grad.clone()
        state["optimizer"].step()
        update(trainer, rates)
        state["error"] = relative_error(
            dict(enumerate(each.data for each in parameters)), dict(enumerate(state["twins"]))
        )

    monkeypatch.setattr(Trainer, "update", update)
    options = {"optimizer": name, "lr": 0.01, "weight_decay": 0.1, "lr_schedule": "constant", "precision": "fp64"}
    train(scenes, tmp_path / "run", "ssd", **options)
    assert state["error"] < 1e-12


@pytest.mark.parametrize("options", [{"precision": "bf16", "group": 2}, {"precision": "fp16", "optimizer": "musgd"}])
def test_mixed_precision_keeps_float32_weights(scenes, tmp_path, options):
    run = train(scenes, tmp_path / "run", "yolo", micro_batch=1, **options)
    assert [row.get("skipped", False) for row in run.metrics if "loss" in row] == [False, False]
    assert load_file(run.best)["model.0.conv.weight"].dtype == torch.float32


def test_a_run_can_be_repeated_scored_and_fine_tuned(scenes, tmp_path):
    first = train(scenes, tmp_path / "first", "rcnn", epochs=1, steps=None)
    assert [row["step"] for row in first.metrics] == [1, 2, 3, 3]
    assert {"epoch", "images", "loss", "rpn_cls_loss", "lr", "step_seconds", "peak_bytes"} < first.metrics[0].keys()
    again = anybatch.train(scenes, recipe=first.path / "recipe.toml", out=tmp_path / "again")
    assert relative_error(load_file(again.last), load_file(first.last)) == 0
    assert json.loads(command("eval", first.path, "--json").out).items() > first.metrics[-1]["eval"].items()
    tuned = train(scenes, tmp_path / "tuned", "rcnn", weights=first.best, freeze="backbone", steps=1)
    moved = {name.split(".")[1] for name, each in change(tuned, first).items() if each.any()}
    assert "box_head" in moved
    assert "bottom_up" not in moved


def test_a_timm_backbone_starts_from_its_imagenet_weights(scenes, tmp_path):
    try:
        wanted = timm.create_model("resnet18.a1_in1k", pretrained=True).layer4[1].conv2.weight
    except OSError as error:
        pytest.skip(f"the Hugging Face hub cannot be reached: {error}")
    run = train(scenes, tmp_path / "run", "rcnn", backbone="resnet18.a1_in1k", weights=None, steps=0)
    assert torch.equal(load_file(run.last)["backbone.bottom_up.layer4.1.conv2.weight"], wanted)


def test_a_bad_label_is_refused_before_pytorch_loads(scenes, tmp_path):
    data = shutil.copytree(scenes, tmp_path / "data")
    (data / "labels" / "train" / "4.txt").write_text("0 .5 .5 .1 .1\n2 .5 .5 .1 .1\n")
    arguments = ["-X", "importtime", "-m", "anybatch", "train", data, "--weights", "none", "--out", tmp_path / "run"]
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    assert done.returncode == 2
    assert "4.txt:2" in done.stderr
    assert "torch" not in done.stderr
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"strategy": "split"}, "BatchNorm would see only a micro-batch"),
        ({"devices": "0"}, "there is no GPU 0"),
        ({"weights": "coco"}, "pass --weights none"),
        ({"freeze": "neck"}, "there is no layer `neck`"),
        ({"set": {"augment.mosiac": 0}}, "did you mean `augment.mosaic`"),
    ],
)
def test_refusals(scenes, tmp_path, options, message):
    with pytest.raises(anybatch.RefusedError, match=message):
        train(scenes, tmp_path / "run", "ssd", **options)
    assert not (tmp_path / "run").exists()


def test_divergence_names_the_images(scenes, tmp_path):
    with pytest.raises(anybatch.RunError, match=r"(?s)lower --lr.*\.png"):
        train(scenes, tmp_path / "run", "ssd", lr=1e9, steps=9, eval_every="never", batch=1)


def test_eval_gives_pycocotools_twelve_statistics():
    folder = real_data("coco-eval")
    truth, results = folder / "instances_val2014_100.json", folder / "instances_val2014_fakebbox100_results.json"
    scores = json.loads(command("eval", "--truth", truth, "--results", results, "--json").out)
    expected = json.loads((folder / "expected_stats.json").read_text())["bbox"]
    assert list(scores.values())[:12] == pytest.approx(expected, abs=1e-9)
