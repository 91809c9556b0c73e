"""A micro-batch's labels in transformers' form, and the denoising queries that its whole group would give it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor

from ..base.detector import Target, group_objects, normalized_cxcywh
from .draws import KeyedDraws

_DENOISER = "get_contrastive_denoising_training_group"


class Labels(list[dict[str, Tensor]]):
    def __init__(self, targets: Sequence[Target]) -> None:
        super().__init__()
        for target in targets:
            # As fractions of the image without its padding.
            self.append({"class_labels": target.labels, "boxes": normalized_cxcywh(target.boxes, target.size)})
        # The number of objects in each image: of these, and of the whole group.
        self.own, self.group = [len(target.labels) for target in targets], group_objects(targets)
        self.generators = [torch.Generator(target.boxes.device).manual_seed(target.key) for target in targets]


def _for_the_group(denoise: Callable[..., Any]) -> Callable[..., Any]:
    """An image's queries depend on the batch's densest image. So one as dense joins the labels, and is then dropped."""

    @wraps(denoise)
    def denoise_part(targets: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(targets, Labels):
            return denoise(targets, *args, **kwargs)
        densest = {name: each.new_zeros(max(targets.group), *each.shape[1:]) for name, each in targets[0].items()}
        with KeyedDraws([*targets.generators, torch.Generator(densest["boxes"].device)]):
            classes, boxes, mask, facts = denoise([*targets, densest], *args, **kwargs)
        if facts is None:
            return classes, boxes, mask, facts
        return classes[:-1], boxes[:-1], mask, facts | {"dn_positive_idx": facts["dn_positive_idx"][:-1]}

    return denoise_part


@cache
def follow_group_in_denoising(module_name: str) -> None:
    """The model calls a function of its module, which has no other way in. Labels that are not ours pass unchanged."""
    module = sys.modules[module_name]
    setattr(module, _DENOISER, _for_the_group(getattr(module, _DENOISER)))
