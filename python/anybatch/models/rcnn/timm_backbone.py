"""Backbones from timm, with their BatchNorm frozen."""

from __future__ import annotations

from typing import Any

import torch

from ..._engine import RefusedError
from ..two_stage.frozen_norm import FRESH_BRANCH_GAIN, FrozenNorm, freeze_norms
from .backbone import STAGE_STRIDES, Backbone, PixelFormat

_OTHER_BACKBONES = "choose `resnet50`, or a convolutional timm model such as `resnet18.a1_in1k` or `resnet50.a1_in1k`"
_OTHER_WEIGHTS = "pass --weights a file, or --weights none to train from scratch"
_PROBE_HEIGHT, _PROBE_WIDTH = 64, 96


def _timm(name: str) -> Any:
    try:
        import timm
    # Before 1.0.25, timm uses `torch.jit.interface`, which PyTorch has removed.
    except Exception as error:
        raise RefusedError(
            f"the backbone `{name}` needs timm, which cannot be imported with PyTorch {torch.__version__} ({error}); "
            "run `pip install --upgrade timm`"
        ) from error
    return timm


def _create(name: str, pretrained: bool) -> Any:
    return _timm(name).create_model(name, pretrained=pretrained, features_only=True, out_indices=(-4, -3, -2, -1))


def _fresh(name: str) -> Any:
    # timm has no error type of its own: each family of models fails in its own way.
    try:
        module = _create(name, pretrained=False)
    except RefusedError:
        raise
    except Exception as error:
        raise RefusedError(f"timm has no backbone `{name}` with four stages ({error}); {_OTHER_BACKBONES}") from error
    # A trial run also finds the models that take only one size of image, or put channels last.
    wanted = [
        (1, width, _PROBE_HEIGHT // stride, _PROBE_WIDTH // stride)
        for width, stride in zip(module.feature_info.channels(), STAGE_STRIDES, strict=False)
    ]
    unfit = f"the backbone `{name}` does not give N×C×H×W maps at strides 4, 8, 16 and 32 for any size of image"
    try:
        with torch.no_grad():
            shapes = [each.shape for each in module.eval()(torch.zeros(1, 3, _PROBE_HEIGHT, _PROBE_WIDTH))]
    except Exception as error:
        raise RefusedError(f"{unfit} ({error}); {_OTHER_BACKBONES}") from error
    if shapes != wanted or len(shapes) != len(STAGE_STRIDES):
        raise RefusedError(f"{unfit}; {_OTHER_BACKBONES}")
    return module.train()


def _downloaded(name: str, repository: str | None) -> Any:
    if not repository:
        raise RefusedError(f"the backbone `{name}` has no weights on the Hugging Face hub; {_OTHER_WEIGHTS}")
    try:
        return _create(name, pretrained=True)
    except Exception as error:
        raise RefusedError(
            f"cannot download the weights of `{name}` from https://huggingface.co/{repository} ({error}); run"
            f" `hf download {repository}` where the hub can be reached and copy its cache here, or {_OTHER_WEIGHTS}"
        ) from error


def _freeze_start(module: Any, name: str, freeze_at: int) -> None:
    """The stem is whatever comes before the first stage."""
    # timm flattens some paths, such as `stages.0` to `stages_0`, and still reports the original.
    stage = module.feature_info.module_name()[max(freeze_at - 2, 0)].replace(".", "_")
    for path, part in module.named_modules():
        if path and path.replace(".", "_") == stage:
            if freeze_at > 1:
                part.requires_grad_(False)
            return
        for parameter in part.parameters(recurse=False):
            parameter.requires_grad_(False)
    raise RefusedError(f"the backbone `{name}` does not say where its stages end; pass --set rcnn.freeze_at=0")


def timm_backbone(name: str, pretrained: bool, freeze_at: int) -> Backbone:
    """`freeze_at` counts the stem, then the stages."""
    # Built fresh first, so that an unfit backbone is refused before its download.
    module = _fresh(name)
    if pretrained:
        module = _downloaded(name, module.pretrained_cfg.get("hf_hub_id"))
    freeze_norms(module)
    if not pretrained:
        for norm in module.modules():
            if isinstance(norm, FrozenNorm) and not norm.weight.any():
                norm.weight.fill_(FRESH_BRANCH_GAIN)
    if freeze_at:
        _freeze_start(module, name, freeze_at)
    mean, std = (tuple(255 * value for value in module.pretrained_cfg[key]) for key in ("mean", "std"))
    return Backbone(module, tuple(module.feature_info.channels()), PixelFormat(False, mean, std))
