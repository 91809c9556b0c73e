"""The second stage, which classifies and refines regions."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from ...step.core.terms import Mean, Terms
from ..base.detector import Target
from ..two_stage.boxes import Coder, clipped, widened
from ..two_stage.regions import Proposals, Regions, sample_regions
from ..two_stage.sampling import Sampler
from .fpn import WIDTH, with_spread, with_unit_gain
from .mask_head import MaskHead
from .pooling import pool

REGION_CODER = Coder(shift_gain=10, stretch_gain=5)
BOX_CROP_SIDE = 7
_HIDDEN = 1024


class BoxHead(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.fc1 = with_unit_gain(nn.Linear(WIDTH * BOX_CROP_SIDE**2, _HIDDEN))
        self.fc2 = with_unit_gain(nn.Linear(_HIDDEN, _HIDDEN))

    def forward(self, crops: Tensor) -> Tensor:
        hidden: Tensor = self.fc2(self.fc1(crops.flatten(1)).relu_())
        return hidden.relu_()


class BoxPredictor(nn.Module):
    def __init__(self, classes: int) -> None:
        super().__init__()
        self.cls_score = with_spread(nn.Linear(_HIDDEN, classes + 1), 0.01)
        self.bbox_pred = with_spread(nn.Linear(_HIDDEN, classes * 4), 0.001)

    def forward(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Logits, with the background last, and deltas, regions × classes × 4."""
        return widened(self.cls_score(hidden)), widened(self.bbox_pred(hidden)).unflatten(1, (-1, 4))


class RoiHeads(nn.Module):
    def __init__(self, classes: int, sampler: Sampler, positive_iou: float, masks: bool) -> None:
        super().__init__()
        self.box_head = BoxHead()
        self.box_predictor = BoxPredictor(classes)
        self.mask_head = MaskHead(classes) if masks else None
        # The background's label comes after the classes'.
        self._background = classes
        self._sampler, self._positive_iou = sampler, positive_iou

    def sample(self, proposals: Proposals, target: Target) -> Regions:
        # The objects are candidates too, so that there is a foreground before the proposals are any good.
        boxes = torch.cat([proposals.boxes, target.boxes])
        # Their identities are negative, which no anchor's is.
        identities = torch.cat([proposals.identities, -1 - torch.arange(len(target.boxes), device=boxes.device)])
        return sample_regions(Proposals(boxes, identities), target, self._sampler, self._positive_iou)

    def loss(self, maps: Sequence[Tensor], samples: Sequence[Regions], targets: Sequence[Target]) -> Terms:
        logits, deltas = self.box_predictor(self.box_head(pool(maps, [each.boxes for each in samples], BOX_CROP_SIDE)))
        classes, wanted = [], []
        for regions, target in zip(samples, targets, strict=True):
            negatives = len(regions.boxes) - len(regions.owners)
            classes.append(F.pad(target.labels[regions.owners], (0, negatives), value=self._background))
            wanted.append(REGION_CODER.encode(target.boxes[regions.owners], regions.foreground))
        labels = torch.cat(classes)
        foreground = (labels != self._background).nonzero()[:, 0]
        distance = (deltas[foreground, labels[foreground]] - torch.cat(wanted)).abs().sum()
        terms = {
            "cls_loss": Mean(F.cross_entropy(logits, labels, reduction="sum"), len(labels)),
            "box_loss": Mean(distance, len(labels)),
        }
        if self.mask_head:
            boxes, owners = [each.foreground for each in samples], [each.owners for each in samples]
            terms["mask_loss"] = self.mask_head.loss(maps, boxes, owners, targets)
        return terms

    def predict(
        self, maps: Sequence[Tensor], proposals: Sequence[Proposals], sizes: Sequence[tuple[int, int]]
    ) -> tuple[Tensor, Tensor]:
        references = [each.boxes for each in proposals]
        counts = [len(each) for each in references]
        logits, deltas = self.box_predictor(self.box_head(pool(maps, references, BOX_CROP_SIDE)))
        boxes = REGION_CODER.decode(deltas, torch.cat(references)[:, None])
        scores = logits.softmax(dim=1)[:, :-1]
        broken = ~(boxes.isfinite().flatten(1).all(dim=1) & scores.isfinite().all(dim=1))
        boxes, scores = boxes.masked_fill(broken[:, None, None], 0), scores.masked_fill(broken[:, None], 0)
        by_image = [clipped(each, size) for each, size in zip(boxes.split(counts), sizes, strict=True)]
        return pad_sequence(by_image, batch_first=True), pad_sequence(list(scores.split(counts)), batch_first=True)
