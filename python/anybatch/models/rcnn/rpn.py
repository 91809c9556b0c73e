"""The region proposal network."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import nms  # type: ignore[import-untyped]

from ...step.core.terms import Mean, Terms
from ..base.detector import Target
from ..two_stage.boxes import Coder, clipped, has_area, match, widened
from ..two_stage.regions import Proposals
from ..two_stage.sampling import Sampler
from ..two_stage.windows import windows
from .anchors import ASPECTS, Anchors
from .fpn import WIDTH, with_spread

ANCHOR_CODER = Coder(shift_gain=1, stretch_gain=1)


class RpnSettings(NamedTuple):
    sampler: Sampler
    negative_iou: float
    positive_iou: float
    nms_iou: float
    proposals: int  # per image, after NMS


class RpnHead(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv = with_spread(nn.Conv2d(WIDTH, WIDTH, 3, padding=1), 0.01)
        self.objectness_logits = with_spread(nn.Conv2d(WIDTH, len(ASPECTS), 1), 0.01)
        self.anchor_deltas = with_spread(nn.Conv2d(WIDTH, len(ASPECTS) * 4, 1), 0.01)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """One level's logits, N×anchors, and deltas, N×anchors×4."""
        hidden = self.conv(features).relu_()
        logits, deltas = (
            widened(layer(hidden)).permute(0, 2, 3, 1).flatten(1)
            for layer in (self.objectness_logits, self.anchor_deltas)
        )
        return logits, deltas.unflatten(1, (-1, 4))

    def at(self, features: Tensor, images: Tensor, anchors: Tensor) -> tuple[Tensor, Tensor]:
        """What `forward` gives at `[images, anchors]`.

        The loss sees about one anchor in a thousand, so this spares nearly all of the head's activations and backward.
        """
        cells, aspects = anchors // len(ASPECTS), anchors % len(ASPECTS)
        hidden = F.linear(windows(features, images, cells), self.conv.weight.flatten(1), self.conv.bias).relu_()
        logits, deltas = (
            widened(F.linear(hidden, layer.weight.flatten(1), layer.bias))
            for layer in (self.objectness_logits, self.anchor_deltas)
        )
        each = torch.arange(len(anchors), device=anchors.device)
        return logits[each, aspects], deltas.unflatten(1, (-1, 4))[each, aspects]


def _best_first(logits: Tensor, most: int) -> Tensor:
    # Flat parts of an image give equal logits. Ranking in float32, first come first, keeps float64's rounding, which
    # varies with the micro-batch's size, from choosing among them.
    return logits.float().argsort(dim=-1, descending=True, stable=True)[..., :most]


class Rpn(nn.Module):
    def __init__(self, settings: RpnSettings) -> None:
        super().__init__()
        self.rpn_head = RpnHead()
        self.settings = settings

    def _sample(self, anchors: Anchors, target: Target) -> tuple[Tensor, Tensor, Tensor]:
        """The chosen anchors' indices, whether each is positive, and its wanted deltas, which are 0 if it is not."""
        settings = self.settings
        matches = match(target.boxes, anchors.boxes)
        positive = ((matches.iou >= settings.positive_iou) & (matches.iou > 0)) | matches.closest
        negative = (matches.iou < settings.negative_iou) & ~positive
        positives, negatives = settings.sampler.draw(positive, negative, anchors.identities, target.key)
        wanted = ANCHOR_CODER.encode(target.boxes[matches.owner[positives]], anchors.boxes[positives])
        chosen = torch.cat([positives, negatives])
        return chosen, positive[chosen], F.pad(wanted, (0, 0, 0, len(negatives)))

    def loss(self, maps: Sequence[Tensor], anchors: Anchors, targets: Sequence[Target]) -> Terms:
        samples = [self._sample(anchors, target) for target in targets]
        images = torch.cat([torch.full_like(chosen, image) for image, (chosen, _, _) in enumerate(samples)])
        chosen, positive, wanted = (torch.cat(each) for each in zip(*samples, strict=True))
        errors, distances = [], []
        first = 0
        for features, count in zip(maps, anchors.counts, strict=True):
            here = ((chosen >= first) & (chosen < first + count)).nonzero()[:, 0]
            logits, deltas = self.rpn_head.at(features, images[here], chosen[here] - first)
            errors.append(F.binary_cross_entropy_with_logits(logits, positive[here].to(logits.dtype), reduction="none"))
            distances.append((deltas - wanted[here]).abs().sum(dim=1) * positive[here])
            first += count
        quota = self.settings.sampler.regions * len(targets)
        return {
            "rpn_cls_loss": Mean(torch.cat(errors).sum(), quota),
            "rpn_box_loss": Mean(torch.cat(distances).sum(), quota),
        }

    def _suppress(self, boxes: Tensor, logits: Tensor, size: tuple[int, int]) -> Tensor:
        """The indices of the survivors among one level's candidates in one image, which come best first."""
        inside = clipped(boxes, size)
        usable = boxes.isfinite().all(dim=1) & logits.isfinite() & has_area(inside)
        indices = usable.nonzero()[:, 0]
        # Ranks stand in for the scores, so that equal logits keep their order.
        kept: Tensor = nms(inside[indices], -indices.to(boxes.dtype), self.settings.nms_iou)
        return indices[kept]

    @torch.no_grad()
    def propose(
        self, maps: Sequence[Tensor], anchors: Anchors, sizes: Sequence[tuple[int, int]], candidates: int
    ) -> list[Proposals]:
        """`candidates` is how many anchors of each level enter NMS."""
        survivors: list[list[tuple[Tensor, Tensor, Tensor]]] = [[] for _ in sizes]
        levels = zip(maps, anchors.boxes.split(anchors.counts), anchors.identities.split(anchors.counts), strict=True)
        for features, references, identities in levels:
            logits, deltas = self.rpn_head(features)
            best = _best_first(logits, candidates)
            logits = logits.gather(1, best)
            boxes = ANCHOR_CODER.decode(deltas.take_along_dim(best[:, :, None], dim=1), references[best])
            for image, size in enumerate(sizes):
                kept = self._suppress(boxes[image], logits[image], size)
                survivors[image].append((boxes[image, kept], logits[image, kept], identities[best[image, kept]]))
        proposals = []
        for by_level, size in zip(survivors, sizes, strict=True):
            boxes, logits, identities = (torch.cat(each) for each in zip(*by_level, strict=True))
            best = _best_first(logits, self.settings.proposals)
            proposals.append(Proposals(clipped(boxes[best], size), identities[best]))
        return proposals
