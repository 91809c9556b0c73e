"""The second stage's losses."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from ...step.core.terms import Mean, Terms
from ..base.detector import Target
from ..base.export import Size
from ..two_stage.regions import Regions
from ..two_stage.sampling import generator_of
from .geometry import CODER, padded, sample_points
from .network import Network


def _dropout(regions: Tensor, rate: float, targets: Sequence[Target]) -> Tensor:
    """2 × regions × channels. Each image's draws follow from its key, and so are the same in any micro-batch."""
    shape = 2, len(regions) // len(targets), regions.shape[1]
    generators = [generator_of(target.key, "dropout") for target in targets]
    draws = [torch.rand(shape, generator=own, dtype=torch.float32, device="cpu") for own in generators]
    return (torch.cat(draws, dim=1) >= rate).to(regions.device).to(regions.dtype) / (1 - rate)


def _mask_loss(
    network: Network, regions: Tensor, samples: Sequence[Regions], targets: Sequence[Target], extent: Size
) -> Mean:
    """Over the foreground whose objects have masks. `regions` has each image's in turn, and padding."""
    assert network.mask is not None
    most, side = int(network.settings.roi_regions * network.settings.roi_positive_fraction), network.mask.size
    counts, wanted, counted = [len(each.owners) for each in samples], [], []
    # The whole micro-batch's foreground goes to the host at once.
    owners = torch.cat([each.owners for each in samples]).cpu().split(counts)
    boxes = torch.cat([each.foreground for each in samples]).cpu().double().split(counts)
    for own_boxes, objects, target in zip(boxes, owners, targets, strict=True):
        assert target.masks is not None
        columns, rows = sample_points(own_boxes, extent, side)
        wanted.append(target.masks.sample(columns * (extent[0] - 1), rows * (extent[1] - 1), objects))
        counted.append(target.masks.present[objects])
    classes = [target.labels[each.owners] for each, target in zip(samples, targets, strict=True)]
    foreground = regions.unflatten(0, (len(targets), -1))[:, :most].flatten(0, 1)
    logits, weights = network.segment(foreground, padded(classes, most).flatten()), padded(counted, most).flatten()
    errors = F.binary_cross_entropy_with_logits(
        logits, padded(wanted, most).flatten(0, 1).to(logits), weights.to(logits)[:, None, None], reduction="sum"
    )
    return Mean(errors, int(weights.sum()) * side * side, min_count=1)


def region_loss(
    network: Network, features: Tensor, samples: Sequence[Regions], targets: Sequence[Target], extent: Size
) -> Terms:
    """Class and box losses are divided by each image's own number of regions. The mask loss is the group's mean."""
    quota, rate = network.settings.roi_regions, network.dropout.p
    regions = network.regions(features, padded([each.boxes for each in samples], quota), extent)
    dropout = _dropout(regions, rate, targets) if rate and network.dropout.training else None
    logits, deltas = (each.split(quota) for each in network.classify(regions, dropout))
    errors, distances = [], []
    for own_logits, own_deltas, (boxes, owners), target in zip(logits, deltas, samples, targets, strict=True):
        count, classes = len(boxes), target.labels[owners]
        labels = F.pad(classes + 1, (0, count - len(owners)))
        errors.append(F.cross_entropy(own_logits[:count], labels, reduction="sum") / max(count, 1))
        found = own_deltas[torch.arange(len(owners), device=owners.device), classes]
        wanted = CODER.encode(target.boxes[owners], boxes[: len(owners)])
        distances.append(F.huber_loss(found, wanted, reduction="sum") / max(count, 1))
    terms = {
        "cls_loss": Mean(torch.stack(errors).sum(), len(targets)),
        "box_loss": Mean(torch.stack(distances).sum(), len(targets)),
    }
    if network.mask:
        terms["mask_loss"] = _mask_loss(network, regions, samples, targets, extent)
    return terms
