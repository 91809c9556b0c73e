"""What differs between the `model_type`s of transformers that anybatch trains."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import nn

# RF-DETR's authors multiply the learning rate by the first for each backbone layer from the top. The decoder's is
# multiplied by the second, and the backbone's by its square.
_LAYER_DECAY, _COMPONENT_DECAY = 0.8, 0.7
_DEFORMABLE_PROJECTION_FACTOR = 0.1
_OF_RT_DETR = ("loss_vfl", "loss_bbox", "loss_giou")


def _deformable_lr_factors(network: nn.Module) -> Mapping[str, float]:
    names = (name for name, _ in network.named_modules() if name.endswith((".sampling_offsets", ".reference_points")))
    return dict.fromkeys(names, _DEFORMABLE_PROJECTION_FACTOR)


def _rf_lr_factors(network: Any) -> Mapping[str, float]:
    backbone, top = "model.backbone.backbone", network.config.backbone_config.out_indices[-1] + 1
    layers = {f"{backbone}.encoder.layer.{index}": _LAYER_DECAY ** (top - index) for index in range(top)}
    components = {backbone: _COMPONENT_DECAY**2, "model.decoder": _COMPONENT_DECAY}
    return layers | components | {f"{backbone}.embeddings": _LAYER_DECAY ** (top + 1)}


class Kind(NamedTuple):
    prefix: str  # of its classes' names
    processor: str  # the same, for its image processor
    spec_kinds: tuple[str, str]
    backbone: str = "model.backbone"
    # Whether classes have a softmax with a last "no object" class, and not a sigmoid each.
    has_background: bool = False
    terms: tuple[str, ...] = ("loss_ce", "loss_bbox", "loss_giou")
    # Whether it adds noisy copies of the objects as queries. These models' losses return weighted terms.
    denoises: bool = False
    lr_factors: Callable[[Any], Mapping[str, float]] = lambda _: {}

    @property
    def pads(self) -> bool:
        return self.spec_kinds[0] == "padded"


KINDS = {
    "detr": Kind("Detr", "Detr", ("padded", "detr"), has_background=True),
    "conditional_detr": Kind("ConditionalDetr", "ConditionalDetr", ("padded", "conditional_detr")),
    "deformable_detr": Kind(
        "DeformableDetr", "DeformableDetr", ("padded", "deformable_detr"), lr_factors=_deformable_lr_factors
    ),
    "rt_detr": Kind("RTDetr", "RTDetr", ("stretched", "rt_detr"), terms=_OF_RT_DETR, denoises=True),
    "rt_detr_v2": Kind("RTDetrV2", "RTDetr", ("stretched", "rt_detr"), terms=_OF_RT_DETR, denoises=True),
    "d_fine": Kind(
        "DFine", "RTDetr", ("stretched", "d_fine"), terms=(*_OF_RT_DETR, "loss_fgl", "loss_ddf"), denoises=True
    ),
    "rf_detr": Kind("RfDetr", "RfDetr", ("stretched", "rf_detr"), "model.backbone.backbone", lr_factors=_rf_lr_factors),
}
