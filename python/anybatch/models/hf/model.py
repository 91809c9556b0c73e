"""A detector of transformers."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..._engine import RefusedError
from ...step.core.precision import keeping_float64
from ...step.core.terms import Terms
from ...weights.files import WeightsFile
from ..base.detector import Candidates, Detector, Target
from ..base.export import Exported, ExportRequest, Size
from ..base.model import ClassLayer, Recipe, Source, refusing
from . import loss, source
from .draws import KeyedDraws
from .kinds import Kind
from .labels import Labels, follow_group_in_denoising

# The names of layers with a row for each class. Most are lists, with a layer for each of the decoder's.
_CLASS_LAYERS = {"class_labels_classifier", "class_embed", "enc_score_head", "enc_out_class_embed"}
_DENOISING_EMBEDDING = "model.denoising_class_embed"
# The short side that the models which pad were trained for, with the spec's range of smaller ones.
_USUAL_SHORT_SIDE = 800


def _side_multiple(config: Any) -> int:
    """Of a model that stretches its images."""
    if config.model_type == "rf_detr":
        return int(config.backbone_config.patch_size * config.backbone_config.num_windows)
    return int(max(config.feat_strides))


def _size_keys(size: object, kind: Kind, config: Any) -> dict[str, object]:
    """The recipe's keys for an image processor's `size`."""
    match size:
        case {"width": int(width), "height": int(height)} | {"max_width": int(width), "max_height": int(height)}:
            return {"imgsz": f"{width}x{height}"}
        case {"shortest_edge": int(short), "longest_edge": int(long)} if kind.pads:
            return {"max_size": long} | ({} if short == _USUAL_SHORT_SIDE else {"min_size": [short]})
    if config.model_type == "rf_detr" and isinstance(side := config.backbone_config.image_size, int):
        return {"imgsz": str(side + -side % _side_multiple(config))}
    return {}


class HubDetector(Detector):
    def __init__(self, settings: object, classes: Sequence[str]) -> None:
        """`settings` are what `source.read` gave."""
        super().__init__()
        config, self.processor = source.parts_of(settings)
        self.kind = source.kind_of(config)
        self.network: Any = source.network(source.configuration(config, classes))
        self.network.loss_function = partial(loss.of_finite_outputs, self.network.loss_function)
        self._has_dropout = source.has_dropout(self.network.config)
        if self.kind.denoises:
            follow_group_in_denoising(type(self.network).__module__)
            loss.follow_group_in_distillation()

    @classmethod
    def from_recipe(cls, recipe: Recipe) -> HubDetector:
        model = cls(json.loads(recipe["architecture"]["config"]), recipe["classes"])
        if not model.kind.pads:
            model._check_size(tuple(recipe["size_limit"]) if recipe["size_limit"] else None)
        return model

    @classmethod
    def read_source(cls, name: str, config: Any) -> Source:
        name, settings = (name, config) if config else source.read(name)
        own, processor = source.parts_of(settings)
        kind, configured = source.kind_of(own), source.configuration(own, ["object"])
        return Source(name, settings, kind.spec_kinds, 1, _size_keys(processor["size"], kind, configured))

    def _check_size(self, size: Size | None) -> None:
        config = self.network.config
        multiple = _side_multiple(config)
        if size is None or size[0] % multiple or size[1] % multiple:
            nearest = f", such as {'x'.join(str(side + -side % multiple) for side in size)}" if size else ""
            raise RefusedError(f"this model needs an --imgsz whose sides are multiples of {multiple}{nearest}")
        strides = getattr(config, "feat_strides", None) or [config.backbone_config.patch_size]
        if (cells := sum(size[0] * size[1] // stride**2 for stride in strides)) < config.num_queries:
            raise RefusedError(
                f"this model picks {config.num_queries} queries from its feature maps, which have {cells} cells at "
                f"{size[0]}x{size[1]}; raise --imgsz"
            )

    def fetch_published(self, recipe: Recipe) -> WeightsFile:
        with refusing(recipe["model"]):
            return source.weights(recipe["model"])

    def saved_module(self) -> nn.Module:
        network: nn.Module = self.network
        return network

    def backbone_names(self) -> Sequence[str]:
        return [self.kind.backbone]

    def lr_factors(self, optimizer: str) -> Mapping[str, float]:
        return self.kind.lr_factors(self.network)

    def class_output_layers(self) -> Sequence[ClassLayer]:
        modules = dict(self.network.named_modules(remove_duplicate=False))
        layers = [
            ClassLayer(name, background="last" if self.kind.has_background else None)
            for name, module in modules.items()
            if isinstance(module, nn.Linear) and not _CLASS_LAYERS.isdisjoint(name.split("."))
        ]
        # Its last row pads an image's denoising queries.
        return layers + [ClassLayer(_DENOISING_EMBEDDING, background="last")] * (_DENOISING_EMBEDDING in modules)

    def export_as(self, request: ExportRequest, recipe: Recipe) -> Exported:
        from .export import as_folder, as_onnx

        if request.size and not self.kind.pads:
            self._check_size(request.size)
        return as_onnx(self, request) if request.size else as_folder(self, request, recipe)

    def _inputs(self, images: Tensor, sizes: Sequence[Size]) -> dict[str, Tensor]:
        """As the image processor gives them: normalised, and then padded with zeros."""
        if self.processor["do_normalize"]:
            # Numbers, since uploading a tensor would wait for a GPU.
            statistics = zip(images.unbind(1), self.processor["image_mean"], self.processor["image_std"], strict=True)
            images = torch.stack([(channel - mean) / deviation for channel, mean, deviation in statistics], dim=1)
        if all(size == (images.shape[3], images.shape[2]) for size in sizes):
            return {"pixel_values": images}
        mask = torch.zeros_like(images[:, 0], dtype=torch.bool)
        for own, (width, height) in zip(mask, sizes, strict=True):
            own[:height, :width] = True
        return {"pixel_values": images * mask[:, None], "pixel_mask": mask}

    def loss(self, images: Tensor, targets: Sequence[Target]) -> Terms:
        labels, inputs = Labels(targets), self._inputs(images, [target.size for target in targets])
        del images
        with keeping_float64(), KeyedDraws(labels.generators) if self._has_dropout else nullcontext():
            parts = self.network(**inputs, labels=labels, return_dict=True).loss_dict
        return loss.terms(parts, labels, self.kind, self.network.config)

    def predict(self, images: Tensor, sizes: Sequence[Size] = ()) -> Candidates:
        sizes = sizes or [(int(images.shape[3]), int(images.shape[2]))] * len(images)
        outputs = self.network(**self._inputs(images, sizes), return_dict=True)
        centre, size = outputs.pred_boxes.split(2, dim=2)
        # One row for images of one size, so that a traced graph takes any number of them.
        sides = centre.new_tensor(sizes if len(set(sizes)) > 1 else sizes[:1]).repeat(1, 2)[:, None]
        boxes = torch.cat([centre - size / 2, centre + size / 2], dim=2) * sides
        if not self.kind.has_background:
            return Candidates(boxes, outputs.logits.sigmoid())
        # Each query stands for its most likely class alone.
        scores = outputs.logits.softmax(dim=2)[..., :-1]
        return Candidates(boxes, scores * (scores == scores.amax(dim=2, keepdim=True)))
