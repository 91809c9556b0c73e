"""Ultralytics' own losses, as totals and counts that add up over micro-batches."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ... import _engine
from ..._ultralytics import TESTED_VERSION
from ...masks import Masks
from ...step.core.chunks import in_chunks
from ...step.core.precision import keeping_float64
from ...step.core.terms import Mean, Terms
from ..base.detector import Target, group_objects, normalized_cxcywh

# Where the target scores are among what Ultralytics' assigner returns.
_TARGET_SCORES_AT = 2
# The assigner has tables of images × objects × anchors, and needs about 20 bytes for each entry.
_ASSIGNER_ENTRIES = 1 << 24
# Ultralytics' `mask_ratio`: a cell of the target masks is this many pixels wide.
_MASK_CELL = 4
# The boxes in three small images. Their summed target scores are above Ultralytics' floor of 1, below it, and 0.
_CHECK_BOXES: Sequence[list[list[float]]] = ([[1.0, 1.0, 63.0, 63.0]], [[20.0, 20.0, 44.0, 44.0]], [])
_CHECK_SIDE = 64


def _masks(targets: Sequence[Target], extent: tuple[int, int]) -> tuple[dict[str, Tensor], list[int]]:
    """One grid for each image, and the order of the batch's objects that the grids' numbers stand for."""
    grid, grids, order = (extent[0] // _MASK_CELL, extent[1] // _MASK_CELL), [], list[int]()
    has_mask = torch.zeros(len(targets), max(len(target.labels) for target in targets), dtype=torch.bool, device="cpu")
    for row, target in zip(has_mask, targets, strict=True):
        assert target.masks is not None
        cells, own = target.masks.overlaid(extent, grid)
        grids.append(cells)
        row[: len(own)] = target.masks.present[own]
        order += [len(order) + index for index in own]
    return {"masks": torch.stack(grids), "has_mask": has_mask}, order


def _batch(targets: Sequence[Target], extent: tuple[int, int], has_masks: bool) -> dict[str, Tensor]:
    """The labels in Ultralytics' form."""
    boxes, labels = (torch.cat([getattr(target, name) for target in targets]) for name in ("boxes", "labels"))
    batch = {}
    if has_masks:
        masks, order = _masks(targets, extent)
        boxes, labels, batch = boxes[order], labels[order], {key: each.to(boxes.device) for key, each in masks.items()}
    owners = [torch.full_like(target.labels, image) for image, target in enumerate(targets)]
    boxes = normalized_cxcywh(boxes, extent)
    return batch | {"batch_idx": torch.cat(owners).to(boxes.dtype), "cls": labels.to(boxes.dtype), "bboxes": boxes}


def _class_masks(batch: Mapping[str, Tensor], targets: Sequence[Target], like: Tensor) -> Tensor:
    """For each class, 1 in the cells of its objects."""
    labels = batch["cls"].split([len(target.labels) for target in targets])
    cells = [F.pad(own, (1, 0), value=-1)[grid] for own, grid in zip(labels, batch["masks"], strict=True)]
    resized = F.interpolate(torch.stack(cells)[:, None], like.shape[2:])
    return (resized == torch.arange(like.shape[1], device=like.device)[:, None, None]).to(resized.dtype)


class _Head:
    """The loss of one head. Ultralytics keeps its divisors to itself, so they are read from the calls that it makes."""

    def __init__(self, criterion: Any) -> None:
        self._criterion, self.has_masks = criterion, hasattr(criterion, "calculate_segmentation_loss")
        self._score_sum = self._masked_anchors = self._has_mask = torch.zeros(())
        criterion.assigner = partial(self._assign, criterion.assigner)
        if self.has_masks:
            criterion.calculate_segmentation_loss = partial(self._mask_total, criterion.calculate_segmentation_loss)

    def _assign(
        self, assigner: nn.Module, scores: Tensor, boxes: Tensor, anchors: Tensor, *objects: Tensor, **more: Tensor
    ) -> tuple[Tensor, ...]:
        """Ultralytics' assigner treats each image alone, so it can take a few at a time."""
        (count, anchor_count, _), most_objects = scores.shape, objects[0].shape[1]
        pieces = [
            assigner(
                scores[chunk],
                boxes[chunk],
                anchors,
                *(each[chunk] for each in objects),
                **{name: each[chunk] for name, each in more.items()},
            )
            for chunk in in_chunks(count, _ASSIGNER_ENTRIES / (max(most_objects, 1) * anchor_count))
        ]
        assignment = tuple(pieces[0]) if len(pieces) == 1 else tuple(map(torch.cat, zip(*pieces, strict=True)))
        self._score_sum = assignment[_TARGET_SCORES_AT].sum()
        return assignment

    def _mask_total(
        self, mean: Callable[..., Tensor], foreground: Tensor, masks: Tensor, objects: Tensor, *rest: Tensor
    ) -> Tensor:
        """Over the foreground anchors. An object that has only a box must not teach an empty mask."""
        foreground = foreground & self._has_mask.gather(1, objects)
        self._masked_anchors = foreground.sum()
        if not self._masked_anchors:
            return torch.stack([(each * 0).sum() for each in rest]).sum()
        return mean(foreground, masks, objects, *rest) * self._masked_anchors

    def terms(self, outputs: dict[str, Any], batch: dict[str, Tensor], targets: Sequence[Target]) -> dict[str, Mean]:
        semantic, criterion, images = None, self._criterion, len(targets)
        if self.has_masks:
            self._has_mask, self._masked_anchors = batch["has_mask"], batch["cls"].new_zeros(())
            if isinstance(outputs["proto"], tuple):
                prototypes, semantic = outputs["proto"]
                outputs = outputs | {"proto": prototypes}
        # Ultralytics divides by these images' summed target scores, at least 1, and multiplies by their number.
        # Undoing both leaves totals, for the group's sum to divide.
        with keeping_float64() if self.has_masks else nullcontext():
            values = criterion(outputs, batch)[0]
        totals = zip(criterion.loss_names, values * (self._score_sum.clamp(min=1) / images), strict=True)
        terms = {name: Mean(total, self._score_sum, min_count=1) for name, total in totals}
        if self.has_masks:
            terms["seg_loss"] = Mean(values[criterion.loss_names.index("seg_loss")] / images, self._masked_anchors, 1)
            del terms["sem_loss"]
        if semantic is not None:
            # Ultralytics leaves this term out if a batch has no foreground, which a micro-batch must not decide.
            weight = criterion.hyp.box * images * any(group_objects(targets))
            mean = criterion.bcedice_loss(semantic, _class_masks(batch, targets, semantic))
            terms["sem_loss"] = Mean(mean * weight, images)
        return terms


class Criterion:
    def __init__(self, network: Any) -> None:
        self._theirs = network.init_criterion()
        is_end_to_end = hasattr(self._theirs, "one2one")
        self._head = _Head(self._theirs.one2many if is_end_to_end else self._theirs)
        self._one_to_one = _Head(self._theirs.one2one) if is_end_to_end else None

    def terms(self, outputs: dict[str, Any], targets: Sequence[Target], extent: tuple[int, int], epoch: int) -> Terms:
        batch = _batch(targets, extent, self._head.has_masks)
        if self._one_to_one is None:
            return self._head.terms(outputs, batch, targets)
        # The heads' weights follow from the epoch alone, so a resumed run has them too.
        self._theirs.updates = epoch - 1
        self._theirs.update()
        many = self._head.terms(outputs["one2many"], batch, targets)
        one = self._one_to_one.terms(outputs["one2one"], batch, targets)
        terms = {name: term * self._theirs.o2m for name, term in many.items()}
        return terms | {f"one2one_{name}": term * self._theirs.o2o for name, term in one.items()}


def _check_target(boxes: list[list[float]]) -> Target:
    triangles = [[[left, top, right, top, left, bottom]] for left, top, right, bottom in boxes]
    masks, labels = Masks(_engine.Masks(triangles, _CHECK_SIDE, _CHECK_SIDE)), torch.zeros(len(boxes), dtype=torch.long)
    return Target(torch.tensor(boxes).view(-1, 4), labels, (_CHECK_SIDE,) * 2, 0, masks, list(map(len, _CHECK_BOXES)))


@torch.no_grad()
def find_fault(network: Any) -> str | None:
    """If `Criterion` rightly undoes Ultralytics' normalisation, a batch's totals and counts are its images' sums."""
    targets, side = list(map(_check_target, _CHECK_BOXES)), max(_CHECK_SIDE, int(network.stride.max()))

    def sums(own: Sequence[Target]) -> dict[str, Tensor]:
        terms = criterion.terms(network(torch.zeros(len(own), 3, side, side)), own, (side, side), 0)
        return {name: torch.tensor([float(term.total), float(term.count)]) for name, term in terms.items()}

    # The head must be in training mode, but BatchNorm and dropout must not make the images differ.
    for module in network.modules():
        module.training = not isinstance(module, (nn.BatchNorm2d, nn.Dropout, nn.Dropout2d))
    try:
        criterion = Criterion(network)
        whole, parts = sums(targets), [sums([each]) for each in targets]
    # Another version can fail in any way.
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    finally:
        network.train()
    for name, found in whole.items():
        if not torch.allclose(found, wanted := torch.stack([part[name] for part in parts]).sum(dim=0), rtol=1e-3):
            return f"{name} totals {found[0]:.4g} for a batch, but {wanted[0]:.4g} for its images one by one"
    return None


def refusal(fault: str) -> _engine.RefusedError:
    return _engine.RefusedError(
        f"Ultralytics {sys.modules['ultralytics'].__version__} computes or normalises its loss in a way that anybatch "
        f"does not know ({fault}), so the gradient would be wrong; run `pip install ultralytics=={TESTED_VERSION}`"
    )
