"""From the names in a file to those of our models, which are the source tools' own."""

from __future__ import annotations

import re

import torch
from torch import Tensor

# What DataParallel and `torch.compile` put before every name.
_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+")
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


def renamed(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    tensors = {_WRAPPERS.sub("", name): tensor for name, tensor in tensors.items()}
    # Detectron2's ImageNet backbone, R-50.pkl.
    if "conv1_w" in tensors:
        return _with_statistics({_from_caffe2(name): tensor for name, tensor in tensors.items()})
    # pytorch-ssd's `--base-net`, which is MobileNet alone.
    if "13.3.weight" in tensors:
        return {f"base_net.{name}": tensor for name, tensor in tensors.items()}
    if "pixel_std" in tensors and (tensors["pixel_std"] != 1).any():
        raise ValueError("its network was trained with a PIXEL_STD other than 1, which R50-FPN has here")
    return {name: tensor for name, tensor in tensors.items() if not _DERIVED.fullmatch(name)}
