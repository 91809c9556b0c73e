"""Loss terms, in the form that lets a batch be cut."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Mean:
    """`total / max(count, min_count)` over a whole group of images, and 0 where that would divide by 0.

    Totals and counts are summed over micro-batches before dividing. The count carries no gradient. Returning a
    `Mean` asserts that images interact only through BatchNorm and these counts.
    """

    total: Tensor
    count: Tensor | float
    min_count: float = 0


Terms = Mapping[str, Mean]


def counts_of(terms: Terms) -> Tensor:
    """The counts in the terms' order, as float64."""
    counts = (torch.as_tensor(term.count, dtype=torch.float64, device=term.total.device) for term in terms.values())
    return torch.stack([count.detach().reshape(()) for count in counts])


def shares_of(terms: Terms, group_counts: Tensor) -> dict[str, Tensor]:
    """What a micro-batch adds to each of its group's terms."""
    shares = {}
    for (name, term), count in zip(terms.items(), group_counts, strict=True):
        divisor = count.clamp(min=term.min_count)
        shares[name] = term.total * torch.where(divisor == 0, 0.0, 1 / divisor)
    return shares
