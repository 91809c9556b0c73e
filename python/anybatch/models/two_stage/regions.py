"""From the first stage's proposals to the regions that the second stage's loss sees."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ..base.detector import Target
from .boxes import match
from .sampling import Sampler


class Proposals(NamedTuple):
    """One image's, best first. All are finite, have an area and lie inside the image."""

    boxes: Tensor
    identities: Tensor  # of the anchors that they came from


class Regions(NamedTuple):
    """One image's sample. The foreground comes first."""

    boxes: Tensor
    owners: Tensor  # the index of each foreground region's object

    @property
    def foreground(self) -> Tensor:
        return self.boxes[: len(self.owners)]


def sample_regions(proposals: Proposals, target: Target, sampler: Sampler, positive_iou: float) -> Regions:
    matches = match(target.boxes, proposals.boxes)
    positive = (matches.iou >= positive_iou) & (matches.iou > 0)
    positives, negatives = sampler.draw(positive, ~positive, proposals.identities, target.key)
    return Regions(proposals.boxes[torch.cat([positives, negatives])], matches.owner[positives])
