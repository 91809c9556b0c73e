"""Chooses the anchors and regions that an image's loss sees."""

from __future__ import annotations

import hashlib
from typing import NamedTuple

import torch
from torch import Tensor

# The multipliers of SplitMix64's finaliser, as signed integers.
_MULTIPLIERS = (0xBF58476D1CE4E5B9 - (1 << 64), 0x94D049BB133111EB - (1 << 64))


def generator_of(key: int, purpose: str) -> torch.Generator:
    # PyTorch's CPU generator reads only 32 bits of a seed, so the whole key is hashed into those.
    digest = hashlib.blake2b(f"{key} {purpose}".encode(), digest_size=4).digest()
    return torch.Generator().manual_seed(int.from_bytes(digest, "little"))


def _lots(identities: Tensor, key: int, purpose: str) -> Tensor:
    """A random int64 for each identity, that depends on no other candidate. Distinct identities never tie."""
    salts = torch.randint(1 << 62, (len(_MULTIPLIERS),), generator=generator_of(key, purpose), device="cpu")
    lots = identities
    # Each step is a bijection of 64-bit integers, whose arithmetic is the same on every device.
    for salt, multiplier in zip(salts, _MULTIPLIERS, strict=True):
        lots = (lots ^ int(salt)).mul_(multiplier)
        lots ^= (lots >> 32) & 0xFFFFFFFF
    return lots


class Sampler(NamedTuple):
    """Takes up to `positive_fraction` of `regions` from the positives, and fills up with negatives.

    The lowest lots win. So a candidate that comes or goes, with more padding or by rounding in NMS, changes
    at most one other choice of its kind, where a random permutation would change them all.
    """

    purpose: str
    regions: int
    positive_fraction: float

    def draw(self, positive: Tensor, negative: Tensor, identities: Tensor, key: int) -> tuple[Tensor, Tensor]:
        """The indices of the chosen positives, and of the chosen negatives."""
        lots = _lots(identities, key, self.purpose)

        def winners(eligible: Tensor, most: int) -> Tensor:
            indices = eligible.nonzero()[:, 0]
            return indices[lots[indices].topk(min(most, len(indices)), largest=False).indices]

        positives = winners(positive, int(self.regions * self.positive_fraction))
        return positives, winners(negative, self.regions - len(positives))
