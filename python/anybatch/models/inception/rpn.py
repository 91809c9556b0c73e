"""The first stage: the region proposal network."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...step.core.chunks import per_region
from ...step.core.terms import Mean, Terms
from ..base.detector import Target
from ..base.export import Size
from ..two_stage.boxes import best_candidates, clipped, has_area, match, widened
from ..two_stage.nms import survivors
from ..two_stage.regions import Proposals
from ..two_stage.sampling import Sampler
from ..two_stage.windows import windows
from .geometry import CODER, Anchors, anchors_of, padded, x_first
from .network import Network

_NEGATIVE_IOU, _POSITIVE_IOU = 0.3, 0.7


class Rpn:
    """For one batch's feature map, and the size of the tensor that it came from."""

    def __init__(self, network: Network, features: Tensor, extent: Size, training: bool) -> None:
        self._network, self._settings, self._features = network, network.settings, features
        boxes, identities = anchors_of(features, network.settings)
        inside = clipped(boxes, extent)
        # Training leaves out the anchors that cross an edge, and inference clips them.
        drops = training and not network.settings.clip_anchors
        self._usable = ((inside == boxes).all(dim=1) if drops else has_area(inside)).nonzero()[:, 0]
        self._anchors = Anchors(inside[self._usable], identities[self._usable])

    def _sample(self, target: Target) -> tuple[Tensor, Tensor]:
        """The indices of the chosen anchors, positives first, and the deltas that the positives should give."""
        (anchors, identities), objects = self._anchors, target.boxes
        matches = match(objects, anchors)
        # Each object takes its best anchor, however little they overlap. Of two that want one anchor, the first wins.
        best = best_candidates(objects, anchors)
        takers = torch.arange(len(best), device=best.device)
        owners = matches.owner.scatter_reduce(0, best, takers, "amin", include_self=False)
        positive = (matches.iou >= _POSITIVE_IOU).index_fill_(0, best, True)
        sampler = Sampler("anchors", self._settings.rpn_regions, self._settings.rpn_positive_fraction)
        positives, negatives = sampler.draw(positive, (matches.iou < _NEGATIVE_IOU) & ~positive, identities, target.key)
        return torch.cat([positives, negatives]), CODER.encode(objects[owners[positives]], anchors[positives])

    @per_region()
    def _at(self, images: Tensor, anchors: Tensor) -> tuple[Tensor, Tensor]:
        """The logits and the deltas of some anchors. This spares nearly all of the head's activations and backward."""

        def linear(conv: nn.Conv2d, inputs: Tensor) -> Tensor:
            return F.linear(inputs, conv.weight.flatten(1), conv.bias)

        predictor, count = self._network.FirstStageBoxPredictor, self._settings.anchors_per_cell
        hidden = F.relu6(linear(self._network.Conv, windows(self._features, images, anchors // count)))
        own = torch.arange(len(anchors), device=anchors.device), anchors % count
        logits = widened(linear(predictor.ClassPredictor, hidden)).unflatten(1, (count, 2))
        return logits[own], x_first(linear(predictor.BoxEncodingPredictor, hidden))[own]

    def loss(self, targets: Sequence[Target]) -> Terms:
        """Each image's sums are divided by its own number of sampled anchors."""
        samples = [self._sample(target) for target in targets]
        quota, errors, distances = self._settings.rpn_regions, [], []
        anchors = padded([self._usable[chosen] for chosen, _ in samples], quota).flatten()
        logits, deltas = self._at(torch.arange(len(anchors), device=anchors.device) // quota, anchors)
        for own_logits, own_deltas, (chosen, wanted) in zip(
            logits.split(quota), deltas.split(quota), samples, strict=True
        ):
            count, positives = len(chosen), len(wanted)
            labels = (torch.arange(count, device=logits.device) < positives).long()
            errors.append(F.cross_entropy(own_logits[:count], labels, reduction="sum") / max(count, 1))
            distances.append(F.huber_loss(own_deltas[:positives], wanted, reduction="sum") / max(count, 1))
        return {
            "rpn_cls_loss": Mean(torch.stack(errors).sum(), len(targets)),
            "rpn_box_loss": Mean(torch.stack(distances).sum(), len(targets)),
        }

    @torch.no_grad()
    def propose(self, sizes: Sequence[Size]) -> list[Proposals]:
        """NMS takes every anchor, and compares the boxes before they are clipped."""
        settings, predictor = self._settings, self._network.FirstStageBoxPredictor
        hidden = F.relu6(self._network.Conv(self._features))
        logits, deltas = (
            layer(hidden).permute(0, 2, 3, 1).flatten(1)
            for layer in (predictor.ClassPredictor, predictor.BoxEncodingPredictor)
        )
        scores = widened(logits).unflatten(1, (-1, 2))[:, self._usable].softmax(dim=2)[:, :, 1]
        boxes = CODER.decode(x_first(deltas)[:, self._usable], self._anchors.boxes)
        scores = scores.masked_fill(~(boxes.sum(dim=2) + scores).isfinite(), 0)
        images, kept = survivors(boxes, scores, settings.proposals, settings.rpn_nms_iou, 0)
        inside = torch.minimum(boxes[images, kept].clamp(min=0), boxes.new_tensor([size * 2 for size in sizes])[images])
        visible = has_area(inside).nonzero()[:, 0]
        found = Proposals(inside[visible], self._anchors.identities[kept[visible]])
        # An export would take the counts for constants, and has one image.
        if len(sizes) == 1:
            return [found]
        counts = images[visible].cpu().bincount(minlength=len(sizes)).tolist()
        return list(map(Proposals, found.boxes.split(counts), found.identities.split(counts)))
