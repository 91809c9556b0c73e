"""Detectors whose random weights behave like trained ones: every layer matters, and scores are spread out."""

import numpy as np
import torch
from anybatch import models
from anybatch.models.base.detector import run_predict
from anybatch.models.two_stage.frozen_norm import FrozenNorm
from anybatch.training.detection import Limits, predictions_of
from anybatch.training.export import serialise
from anybatch.weights import saving
from torch import nn
from torch.nn import functional as F

CLASSES = ["ball", "player", "referee"]
_RCNN = {
    "anchor_scale": 0.5,
    "freeze_at": 2,
    "rpn_regions": 64,
    "rpn_positive_fraction": 0.5,
    "rpn_negative_iou": 0.3,
    "rpn_positive_iou": 0.7,
    "rpn_nms_iou": 0.6,
    "rpn_candidates": 100,
    "proposals": 40,
    "roi_regions": 24,
    "roi_positive_fraction": 0.25,
    "roi_positive_iou": 0.5,
}
_LOSSES = {
    "ssd-mobilenet": {"box": 1, "cls": 1, "match_iou": 0.5, "neg_pos_ratio": 3},
    "yolov8n": {"box": 7.5, "cls": 0.5, "dfl": 1.5},
    "tdan": {"output": 1, "alignment": 0.25},
}


def recipe_for(model, classes=CLASSES, **changes):
    """The keys that building and exporting read."""
    return {
        "model": model,
        "classes": list(classes),
        "weights": "none",
        "backbone": "resnet10t",
        "imgsz": "128",
        "min_size": None,
        "max_size": None,
        "loss": _LOSSES.get(model),
        "rcnn": _RCNN,
        "eval": {"conf": 0.3, "iou": 0.4, "max_det": 12},
    } | changes


def pictures(count, width, height, seed=0):
    """Whole levels from 0 to 255, with detail at several scales and no flat part, which would give equal scores."""
    generator = torch.Generator().manual_seed(seed)
    layers = (torch.rand(count, 3, side, side, generator=generator) for side in (3, 8, 24, 100))
    mixed = sum(F.interpolate(layer, (height, width), mode="bilinear") for layer in layers) / 4
    return ((mixed - 0.5) * 400 + 128).clamp(0, 255).round()


@torch.no_grad()
def _spread(network):
    for name, layer in network.named_modules():
        if isinstance(layer, FrozenNorm):
            layer.weight.mul_(torch.rand_like(layer.weight) * 0.4 + 0.8)
            layer.running_var.mul_(torch.rand_like(layer.weight) + 0.5)
            layer.bias.normal_(std=0.1)
            layer.running_mean.normal_(std=0.1)
        elif isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
            layer.bias.add_(1)
        elif isinstance(layer, nn.Conv2d | nn.Linear | nn.ConvTranspose2d) and layer.bias is not None:
            layer.bias.normal_(mean=-2.0 if ".cv3." in name else 0.0, std=0.1)
            if name.endswith(("cls_score", "bbox_pred", "mask_head.predictor")):
                layer.weight.normal_(std=0.03)


def trained(recipe, seed=0):
    torch.manual_seed(seed)
    model = models.build(recipe)
    _spread(model.network)
    if any(isinstance(layer, nn.BatchNorm2d) for layer in model.network.modules()):
        with torch.no_grad():
            model.network.train()(
                pictures(4, 128, 128) / 255 if "yolo" in recipe["model"] else pictures(4, 128, 128) / 128 - 1
            )
    model.network.eval()
    return model


def saved(model, recipe, folder):
    """The recipe of a run that ended with these weights."""
    saving.save(model.network.state_dict(), path := str(folder / "last.safetensors"), recipe["classes"])
    return recipe | {"weights": path}


def exported(recipe, format, path, size=None, opset=None, trained_size=None, batch=None):
    """Writes the model to `path`, and any config beside it, as the engine would."""
    model, config, *_ = serialise(recipe, format, str(path), size, trained_size or size, opset, batch)
    path.write_bytes(model)
    if config:
        path.with_suffix(".yaml").write_text(config)
    return str(path)


def scaled(model, images):
    """A copy of pixel values from 0 to 255, in the range that the model's spec gives it."""
    spec = next(each for each in models.built_in().values() if each["entry"].endswith(f":{type(model).__name__}"))
    return images / (255 / spec["input"]["pixel_max"])


@torch.no_grad()
def detect(model, images, sizes, settings):
    """Each image's boxes, scores, classes and masks, as evaluation finds them."""
    found = predictions_of(run_predict(model, scaled(model, images), sizes), sizes, Limits(**settings))
    return [[*map(torch.from_numpy, (*own.detections, np.float32([grid for _, grid in own.masks])))] for own in found]


def caffe2_backbone(has_statistics):
    """Random arrays under the names in Detectron2's R-50.pkl, or in Detectron's, which folds its statistics away."""
    shapes = {"conv1": (64, 3, 7, 7)}
    for stage, blocks in enumerate((3, 4, 6, 3)):
        middle = 64 << stage
        for block in range(blocks):
            prefix, inputs = f"res{stage + 2}_{block}_branch", middle * (4 if block else 2 if stage else 1)
            shapes |= {f"{prefix}2a": (middle, inputs, 1, 1), f"{prefix}2b": (middle, middle, 3, 3)}
            shapes |= {
                f"{prefix}{branch}": (middle * 4, width, 1, 1)
                for branch, width in [("2c", middle), ("1", inputs)][: 2 - bool(block)]
            }
    arrays = {"fc1000_b": torch.rand(1000).numpy()}
    for name, shape in shapes.items():
        arrays[f"{name}_w"] = torch.rand(shape).numpy()
        for kind in ("gamma", "beta", "running_mean", "running_var") if has_statistics else "sb":
            arrays[f"{name.replace('conv1', 'res_conv1')}_bn_{kind}"] = torch.rand(shape[0]).numpy()
    return arrays
