"""Joins the two stages into a detector."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from ...step.core.chunks import per_region
from ...step.core.terms import Terms
from ...weights.files import WeightsFile
from ..base.detector import Candidates, Detector, Target
from ..base.export import Exported, ExportRequest
from ..base.model import ClassLayer, Recipe
from ..two_stage.boxes import clipped
from ..two_stage.regions import sample_regions
from ..two_stage.sampling import Sampler
from . import inference, weights
from .network import Network
from .region_loss import region_loss
from .rpn import Rpn
from .settings import MaskSettings, Settings

_FOREGROUND_IOU = 0.5
# Predicting this many regions at a time holds about 60 MiB.
_REGIONS_A_CHUNK = 64


class InceptionRcnn(Detector):
    """With `mask`, Mask R-CNN."""

    allows_channels_last = True

    def __init__(
        self, classes: int, settings: Settings, mask: MaskSettings | None, loss_weights: Mapping[str, float]
    ) -> None:
        super().__init__()
        self.network = Network(classes, settings, mask)
        self._loss_weights = loss_weights

    @classmethod
    def from_recipe(cls, recipe: Recipe) -> InceptionRcnn:
        mask = MaskSettings(**recipe["mask"]) if "mask" in recipe else None
        return cls(len(recipe["classes"]), Settings(**recipe["rcnn"]), mask, recipe["loss"])

    def saved_module(self) -> nn.Module:
        return self.network

    def backbone_names(self) -> Sequence[str]:
        return [weights.IMAGE_SCOPE, weights.REGION_SCOPE]

    def class_output_layers(self) -> Sequence[ClassLayer]:
        network = self.network
        layers = [ClassLayer("SecondStageBoxPredictor.ClassPredictor", background="first")]
        if not network.settings.class_agnostic_boxes:
            layers.append(ClassLayer("SecondStageBoxPredictor.BoxEncodingPredictor", values=4))
        if network.mask and not network.mask.class_agnostic:
            layers.append(ClassLayer(network.mask_layers[-1]))
        return layers

    def adapt_weights(self, file: WeightsFile) -> WeightsFile:
        return weights.adapted(file, self.network.settings.checkpoint_classes)

    @classmethod
    def recognise_weights(cls, tensors: Mapping[str, Tensor]) -> str | None:
        return "faster-rcnn-inception-v2 or mask-rcnn-inception-v2" if weights.are_ours(tensors) else None

    def export_as(self, request: ExportRequest, recipe: Recipe) -> Exported:
        from .onnx import as_onnx

        return as_onnx(self.network, request, recipe)

    def loss(self, images: Tensor, targets: Sequence[Target]) -> Terms:
        network, settings, extent = self.network, self.network.settings, (images.shape[3], images.shape[2])
        features = network(images)
        rpn = Rpn(network, features, extent, training=True)
        # The loss comes first: autocast caches its copy of a weight, and one made while proposing has no gradient.
        rpn_terms = rpn.loss(targets)
        proposals = rpn.propose([each.size for each in targets])
        sampler = Sampler("regions", settings.roi_regions, settings.roi_positive_fraction)
        # The objects' own boxes are not candidates.
        samples = [sample_regions(*pair, sampler, _FOREGROUND_IOU) for pair in zip(proposals, targets, strict=True)]
        terms = {**rpn_terms, **region_loss(network, features, samples, targets, extent)}
        return {name: term * self._loss_weights[name.removesuffix("_loss")] for name, term in terms.items()}

    def predict(self, images: Tensor, sizes: Sequence[tuple[int, int]] = ()) -> Candidates:
        """Boxes, N×regions×classes×4, and scores, N×regions×classes, which are 0 past an image's last region."""
        network, extent = self.network, (images.shape[3], images.shape[2])
        features, sizes = network(images), sizes or [extent] * len(images)
        maps, boxes, scores = features.split(1), [], []
        for own, proposals in zip(maps, Rpn(network, features, extent, training=False).propose(sizes), strict=True):
            chunks = [inference.refine(network, own, some, extent) for some in proposals.boxes.split(_REGIONS_A_CHUNK)]
            boxes.append(torch.cat([some for some, _ in chunks]))
            scores.append(torch.cat([some for _, some in chunks]))

        def select(image: int, conf: float, iou: float, max_det: int) -> tuple[Tensor, Tensor]:
            limits = network.settings.max_per_class, conf, iou, max_det
            return inference.select(boxes[image], scores[image], sizes[image], *limits)

        def segment(image: int, found: Tensor, classes: Tensor) -> Tensor:
            chunks = zip(found.split(_REGIONS_A_CHUNK), classes.split(_REGIONS_A_CHUNK), strict=True)
            grids = [inference.masks_of(network, maps[image], *chunk, extent) for chunk in chunks]
            with per_region():
                return torch.cat(grids)

        inside = pad_sequence(list(map(clipped, boxes, sizes)), batch_first=True)
        return Candidates(
            inside, pad_sequence(scores, batch_first=True), segment if network.mask else None, select=select
        )
