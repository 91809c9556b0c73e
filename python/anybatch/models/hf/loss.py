"""transformers' own losses, as each micro-batch's share of its group's loss.

No such loss takes a divisor from outside. But every divisor follows from the numbers of objects, which are known before
the step. So the loss runs unchanged, and each term is then moved from its own divisor to the group's.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist
from torch.overrides import TorchFunctionMode

from ...step.core.terms import Mean, Terms
from .kinds import Kind
from .labels import Labels
from .source import library

_DISTILLATION = "loss_ddf"
_OF_DISTILLATION = ("pred_corners", "ref_points", "pred_boxes", "teacher_corners", "teacher_logits")


class _WithoutAllReduce(TorchFunctionMode):
    """RF-DETR's loss averages its count over the workers, which run it different numbers of times. It keeps its own."""

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is dist.all_reduce:
            args[0].mul_(dist.get_world_size())
            return None
        return func(*args, **(kwargs or {}))


def _roots(objects: Sequence[int], sets: int, queries: int) -> tuple[float, float]:
    """√P and √U, for images with so many objects. Each object is matched in each of the `sets` of queries."""
    matched = sum(min(each * sets, queries) for each in objects)
    return math.sqrt(matched), math.sqrt(len(objects) * queries - matched)


@cache
def follow_group_in_distillation() -> None:
    """D-FINE's distillation term has two sums, each with a divisor of its own. Labels that are not ours pass unchanged.

    With P matched and U other queries, and sums S and T over them, it is (S / √P + T / √U) / (√P + √U).
    """
    module = library("loss.loss_d_fine")

    class DFineLoss(module.DFineLoss):  # type: ignore[name-defined,misc]
        # The matches of the denoising queries, and how many sets of those there are.
        _denoising: tuple[object, int] = None, 0

        def get_cdn_matched_indices(self, facts: Any, targets: Any) -> Any:
            self._denoising = super().get_cdn_matched_indices(facts, targets), facts["dn_num_group"]
            return self._denoising[0]

        def _matched_mean(self, outputs: Any, targets: Labels, indices: Any) -> Any:
            """The term of one image that has only the matched queries, which is S / P."""
            rows = self._get_source_permutation_idx(indices)
            boxes = torch.cat([target["boxes"][own] for target, (_, own) in zip(targets, indices, strict=True)])
            matched, places = {key: outputs[key][rows][None] for key in _OF_DISTILLATION}, torch.arange(len(boxes))
            return super().loss_local(matched, [{"boxes": boxes}], [(places, places)], 1)[_DISTILLATION]

        def loss_local(self, outputs: Any, targets: Any, indices: Any, *args: Any, **kwargs: Any) -> Any:
            losses = super().loss_local(outputs, targets, indices, *args, **kwargs)
            if not (losses and isinstance(targets, Labels) and len(targets.own) < len(targets.group)):
                return losses
            sets, queries = self._denoising[1] if indices is self._denoising[0] else 1, outputs["pred_boxes"].shape[1]
            (own_p, own_u), (p, u) = _roots(targets.own, sets, queries), _roots(targets.group, sets, queries)
            # These are S / √P and T / √U, for the micro-batch.
            matched = self._matched_mean(outputs, targets, indices) * own_p if own_p else 0
            others = losses[_DISTILLATION] * (own_p + own_u) - matched
            share = (matched * (own_p / p if p else 0) + others * (own_u / u if u else 0)) / (p + u)
            return losses | {_DISTILLATION: share}

    module.DFineLoss = DFineLoss


def _divisor(name: str, objects: Sequence[int], kind: Kind, config: Any) -> float:
    if name == _DISTILLATION:
        return 1
    if name == "loss_ce" and kind.has_background:
        matched = sum(min(each, config.num_queries) for each in objects)
        return float(matched + config.eos_coefficient * (len(objects) * config.num_queries - matched))
    # RF-DETR matches several sets of queries.
    return max(sum(objects) * int(getattr(config, "group_detr", 1)), 1)


def _weight(name: str, kind: Kind, config: Any) -> float:
    coefficient = {"loss_ce": "class_loss", "loss_bbox": "bbox_loss", "loss_giou": "giou_loss"}
    return 1 if kind.denoises else getattr(config, f"{coefficient[name]}_coefficient", 1)


def of_finite_outputs(loss: Callable[..., Any], logits: Tensor, labels: Labels, *args: Any, **kwargs: Any) -> Any:
    """Stands for a model's `loss_function`, which raises on boxes that are not finite. The step reports those."""
    try:
        with _WithoutAllReduce():
            return loss(logits, labels, *args, **kwargs)
    except ValueError:
        outputs = [each for each in (logits, *args, *kwargs.values()) if isinstance(each, Tensor)]
        if all(each.isfinite().all() for each in outputs):
            raise
        return None, {"loss_bbox": sum(each.sum() for each in outputs) * torch.nan}, None


def terms(parts: dict[str, Tensor], labels: Labels, kind: Kind, config: Any) -> Terms:
    """From the loss's parts, such as `loss_bbox` and `loss_bbox_aux_2`. A term is the sum over layers."""
    by_term: dict[str, list[Tensor]] = defaultdict(list)
    for name, part in parts.items():
        if name.startswith("loss_"):
            by_term["_".join(name.split("_")[:2])].append(part)
    result = {}
    # Every micro-batch must give the same terms, also one whose outputs are not finite.
    for name in kind.terms:
        own, whole = (_divisor(name, objects, kind, config) for objects in (labels.own, labels.group))
        factor = _weight(name, kind, config) * own / whole * len(labels.group)
        total = torch.stack(by_term[name]).sum() if by_term[name] else parts["loss_bbox"] * 0
        # The count is that of the images, which the step can tell from the first micro-batch.
        result[name] = Mean(total * factor, len(labels.own))
    return result
