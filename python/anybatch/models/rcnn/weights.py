"""Detectron2's checkpoints, and the Caffe2 files of its backbones."""

from __future__ import annotations

import re
from collections.abc import Mapping

import torch
from torch import Tensor

from ...weights.files import Guess, WeightsFile
from ..two_stage.coco import COCO_NAMES

# The first weight of Detectron2's ImageNet backbone, R-50.pkl.
_CAFFE2_STEM = "conv1_w"
# Older versions of Detectron2 stored these, though they follow from its config.
_DERIVED = re.compile(r"pixel_mean|pixel_std|proposal_generator\.anchor_generator\.cell_anchors\.\d+")

_CAFFE2_NAME = re.compile(
    r"(?:(?:res_)?conv1|(?P<stage>res\d)_(?P<block>\d+)_(?P<branch>branch\w+?))_(?P<kind>w|bn_\w+)"
)
_CAFFE2_BRANCHES = {"branch1": "shortcut", "branch2a": "conv1", "branch2b": "conv2", "branch2c": "conv3"}
_CAFFE2_KINDS = {
    "w": "weight",
    "bn_gamma": "norm.weight",
    "bn_beta": "norm.bias",
    "bn_s": "norm.weight",
    "bn_b": "norm.bias",
    "bn_running_mean": "norm.running_mean",
    "bn_running_var": "norm.running_var",
}


def _from_caffe2(name: str) -> str:
    found = _CAFFE2_NAME.fullmatch(name)
    if not found or found["kind"] not in _CAFFE2_KINDS or found["branch"] not in (None, *_CAFFE2_BRANCHES):
        return name
    layer = "{stage}.{block}.".format_map(found) + _CAFFE2_BRANCHES[found["branch"]] if found["stage"] else "stem.conv1"
    return f"backbone.bottom_up.{layer}.{_CAFFE2_KINDS[found['kind']]}"


def _with_statistics(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Caffe2 files may fold a norm's statistics into its gain and bias. Detectron2 then takes these."""
    neutral: dict[str, Tensor] = {}
    for name, gain in tensors.items():
        if name.endswith(".norm.weight"):
            norm = name.removesuffix("weight")
            neutral |= {f"{norm}running_mean": torch.zeros_like(gain), f"{norm}running_var": torch.ones_like(gain)}
    return neutral | tensors


def are_ours(tensors: Mapping[str, Tensor]) -> bool:
    return _CAFFE2_STEM in tensors or any(name.startswith("backbone.bottom_up.") for name in tensors)


def adapted(file: WeightsFile) -> WeightsFile:
    tensors = file.tensors
    if _CAFFE2_STEM in tensors:
        return file._replace(tensors=_with_statistics({_from_caffe2(name): each for name, each in tensors.items()}))
    if "pixel_std" in tensors and (tensors["pixel_std"] != 1).any():
        raise ValueError("its network was trained with a PIXEL_STD other than 1, which R50-FPN has here")
    guesses = [Guess(COCO_NAMES, "COCO's")] if file.author == "Detectron2 Model Zoo" else []
    tensors = {name: tensor for name, tensor in tensors.items() if not _DERIVED.fullmatch(name)}
    return file._replace(tensors=tensors, guesses=guesses)
