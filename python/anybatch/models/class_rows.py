"""Which outputs of a class layer a file supplies."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from .._engine import pair_classes
from ..weights.files import WeightsFile
from .base.model import ClassLayer


class Pairing(NamedTuple):
    stored: int  # how many classes the file has
    sources: dict[int, int]  # from the index of each class that the file has too, to its index there
    note: str | None = None

    def rows(self, layer: ClassLayer, classes: int) -> tuple[list[int], list[int]]:
        """The layer's outputs that the file supplies, and where it has each. The background is one of them."""
        extra, shift = int(layer.background is not None), int(layer.background == "first")
        pairs = [(ours + shift, theirs + shift) for ours, theirs in self.sources.items()]
        pairs += [(0, 0) if shift else (classes, self.stored)] * extra

        def outputs(side: int, count: int) -> list[int]:
            places = (repeat * (count + extra) + pair[side] for repeat in range(layer.repeats) for pair in pairs)
            return [place * layer.values + value for place in places for value in range(layer.values)]

        return outputs(0, classes), outputs(1, self.stored)


def pair(file: WeightsFile, layer: ClassLayer, wanted: Sequence[str]) -> Pairing:
    """`layer` shows how many classes the file has."""
    if (bias := file.tensors.get(f"{layer.name}.bias")) is None:
        return Pairing(0, {})
    stored = bias.numel() // (layer.repeats * layer.values) - (layer.background is not None)
    sources, note = pair_classes(file.path, file.is_safetensors, max(stored, 0), file.classes, file.guesses, wanted)
    return Pairing(stored, dict(sources), note)
