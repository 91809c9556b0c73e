"""The head that gives each region a mask."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...step.core.terms import Mean
from ..base.detector import Target
from ..two_stage.boxes import widened
from .fpn import WIDTH, with_spread
from .pooling import pool

MASK_CROP_SIDE = 14
MASK_SIDE = 2 * MASK_CROP_SIDE
# Predicting this many regions at a time holds about 30 MiB.
_REGIONS_A_CHUNK = 16


class MaskHead(nn.Module):
    def __init__(self, classes: int) -> None:
        super().__init__()
        for number in range(1, 5):
            self.add_module(f"mask_fcn{number}", nn.Conv2d(WIDTH, WIDTH, 3, padding=1))
        self.deconv = nn.ConvTranspose2d(WIDTH, WIDTH, 2, stride=2)
        for name, parameter in self.named_parameters():
            if name.endswith("weight"):
                nn.init.kaiming_normal_(parameter, mode="fan_out", nonlinearity="relu")
            else:
                nn.init.zeros_(parameter)
        self.predictor = with_spread(nn.Conv2d(WIDTH, classes, 1), 0.001)

    def forward(self, crops: Tensor, classes: Tensor) -> Tensor:
        """Each region's logits for its own class: regions × 28 × 28."""
        *layers, predictor = self.children()
        for layer in layers:
            crops = layer(crops).relu_()
        return widened(predictor(crops)[torch.arange(classes.shape[0], device=classes.device), classes])

    def loss(
        self, maps: Sequence[Tensor], boxes: Sequence[Tensor], owners: Sequence[Tensor], targets: Sequence[Target]
    ) -> Mean:
        """Over each image's foreground `boxes` whose objects have masks. Targets are cut from their compact form."""
        regions, classes, wanted = [], [], []
        for own_boxes, own_owners, target in zip(boxes, owners, targets, strict=True):
            assert target.masks is not None
            kept = target.masks.present.to(own_owners.device)[own_owners]
            regions.append(own_boxes[kept])
            classes.append(target.labels[own_owners[kept]])
            wanted.append(target.masks.crop(regions[-1], MASK_SIDE, own_owners[kept]))
        logits = self(pool(maps, regions, MASK_CROP_SIDE), torch.cat(classes))
        errors = F.binary_cross_entropy_with_logits(logits, torch.cat(wanted).to(logits.dtype), reduction="sum")
        return Mean(errors, logits.numel())

    def predict(self, maps: Sequence[Tensor], image: int, boxes: Tensor, classes: Tensor) -> Tensor:
        """Probabilities inside the `boxes` of one image of `maps`."""
        own = [level[image : image + 1] for level in maps]
        chunks = zip(boxes.split(_REGIONS_A_CHUNK), classes.split(_REGIONS_A_CHUNK), strict=True)
        return torch.cat([self(pool(own, [some], MASK_CROP_SIDE), kinds).sigmoid() for some, kinds in chunks])
