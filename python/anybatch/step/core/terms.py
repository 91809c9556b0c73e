"""Loss terms, in the form that lets a batch be cut."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

# Well inside the tolerance of an exact step in float64.
_SAME_RATIO = 1e-12


@dataclass(frozen=True)
class Mean:
    """`total / max(count, min_count)` over a whole group of images, and 0 where that would divide by 0.

    Totals and counts are summed over micro-batches before dividing. The count carries no gradient. Returning a
    `Mean` asserts that images interact only through BatchNorm and these counts.
    """

    total: Tensor
    count: Tensor | float
    min_count: float = 0

    def __mul__(self, weight: float) -> Mean:
        """The same term, weighted."""
        # A tensor made from a micro-batch's images would weight each micro-batch differently.
        return (
            Mean(self.total * weight, self.count, self.min_count)
            if isinstance(weight, (int, float))
            else NotImplemented
        )

    __rmul__ = __mul__


Terms = Mapping[str, Mean]


def counts_of(terms: Terms) -> Tensor:
    """The counts in the terms' order, as float64."""
    # Filling a tensor does not wait for a GPU, as uploading a number would.
    counts = [
        term.count.detach().to(term.total.device, torch.float64).reshape(())
        if isinstance(term.count, Tensor)
        else term.total.new_full((), term.count, dtype=torch.float64)
        for term in terms.values()
    ]
    return torch.stack(counts)


def values_of(terms: Terms) -> dict[str, Tensor]:
    """The terms of a whole group, in at least float32, and in hardly more operations than dividing takes."""
    factors: dict[object, Tensor] = {}
    values = {}
    for name, term in terms.items():
        total, count = term.total if term.total.dim() == 0 else term.total.reshape(()), term.count
        total = total.to(torch.promote_types(total.dtype, torch.float32))
        if not isinstance(count, Tensor):
            divisor = float(max(count, term.min_count))
            values[name] = total if divisor == 1 else total * (1 / divisor if divisor else 0)
            continue
        if (key := (id(count), term.min_count, total.dtype)) not in factors:
            clamped = count.detach().to(total).clamp(min=term.min_count)
            factors[key] = clamped.reciprocal_().nan_to_num_(math.nan, 0).reshape(())
        values[name] = total * factors[key]
    return values


def divisors_of(terms: Terms, group_counts: Tensor) -> Tensor:
    pairs = zip(terms.values(), group_counts, strict=True)
    return torch.stack([count.clamp(min=term.min_count) for term, count in pairs])


def shares_of(terms: Terms, divisors: Tensor) -> dict[str, Tensor]:
    """What a micro-batch adds to each of its group's terms, in at least float32."""
    factors = torch.where(divisors == 0, 0.0, 1 / divisors)
    shares = {}
    for (name, term), factor in zip(terms.items(), factors, strict=True):
        shares[name] = term.total.reshape(()) * factor.to(torch.promote_types(term.total.dtype, torch.float32))
    return shares


def common_ratio(used: Tensor, wanted: Tensor) -> float | None:
    """What turns shares over the divisors `used` into shares over those `wanted`, if one number does."""
    pairs = [(one, other) for one, other in zip(used.tolist(), wanted.tolist(), strict=True) if one or other]
    ratios = [one / other if other else 0.0 for one, other in pairs] or [1.0]
    agree = all(math.isclose(ratio, ratios[0], rel_tol=_SAME_RATIO) for ratio in ratios)
    # A term that was left out cannot be scaled back in. A NaN is let through, for the caller to find in the loss.
    return ratios[0] if (agree and all(one for one, _ in pairs)) or math.isnan(sum(ratios)) else None
