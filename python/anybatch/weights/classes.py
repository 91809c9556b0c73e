"""Which of a file's classes each of the data's classes is."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ..models.detector import ClassLayer
from .files import WeightsFile
from .messages import some_of

# pytorch-ssd's name for its class 0, which its labels.txt begins with.
BACKGROUND = "BACKGROUND"
_VOC = (
    *("aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow", "diningtable", "dog"),
    *("horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train", "tvmonitor"),
)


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


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.casefold())


def _are_numbers(names: Sequence[str]) -> bool:
    """As where a dataset gives only how many classes it has."""
    return all(name == str(index) for index, name in enumerate(names))


def _coco() -> list[str]:
    from torchvision.models.detection import MaskRCNN_ResNet50_FPN_Weights  # type: ignore[import-untyped]

    return [name for name in MaskRCNN_ResNet50_FPN_Weights.COCO_V1.meta["categories"][1:] if name != "N/A"]


def _labels_beside(path: str) -> list[str]:
    try:
        first, *names = Path(path).with_name("labels.txt").read_text("utf-8-sig").strip().splitlines()
    except (OSError, ValueError):
        return []
    return names if first.strip() == BACKGROUND else []


def _implied_names(file: WeightsFile, stored: int, wanted: Sequence[str]) -> tuple[Sequence[str], str] | None:
    """For a file that names no classes: what they must be, and whose they are."""
    if file.kind == "detectron2-zoo" and stored == len(coco := _coco()):
        return coco, "COCO's"
    if file.kind == "pickle" and "classification_headers.0.bias" in file.tensors:
        if stored == len(labels := _labels_beside(file.path)):
            return labels, "those of the labels.txt beside it"
        # With twenty other classes in the data, the file is more likely for those.
        if stored == len(_VOC) and (len(wanted) != stored or set(map(_plain, wanted)) == set(_VOC)):
            return _VOC, "Pascal VOC's"
    return None


def _by_name(names: Sequence[str], wanted: Sequence[str]) -> dict[int, int]:
    exact, plain = ({form(name): index for index, name in enumerate(names)} for form in (str, _plain))
    found = (exact.get(name, plain.get(_plain(name))) for name in wanted)
    return {ours: theirs for ours, theirs in enumerate(found) if theirs is not None}


def pair(file: WeightsFile, layer: ClassLayer, wanted: Sequence[str]) -> Pairing:
    """`layer` shows how many classes the file has."""
    if (bias := file.tensors.get(f"{layer.name}.bias")) is None:
        return Pairing(0, {})
    stored = bias.numel() // (layer.repeats * layer.values) - (layer.background is not None)
    in_order = {index: index for index in range(stored)} if stored == len(wanted) else {}
    names: Sequence[str] | None = file.classes if file.classes and len(file.classes) == stored else None
    if names == list(wanted):
        return Pairing(stored, in_order)
    subject = f"the {stored} classes of {file.path}"
    if names is None and (implied := _implied_names(file, stored, wanted)):
        names, subject = implied[0], f"{subject}, taken to be {implied[1]}"
    if names is None or _are_numbers(names) or _are_numbers(wanted):
        # Our earlier runs stored no names, and are scored through here.
        is_news = in_order and (file.kind != "safetensors" or names is not None)
        return Pairing(stored, in_order, f"with no names to go by, {subject} are kept in order" if is_news else None)
    sources = _by_name(names, wanted)
    if sources and sources == in_order:
        return Pairing(stored, sources)
    if not sources:
        return Pairing(stored, sources, f"of {subject}, the data has none: {some_of(names)}")
    return Pairing(stored, sources, f"of {subject}, these are kept by name: {some_of([wanted[i] for i in sources])}")
