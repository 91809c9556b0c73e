"""Joins the pyramid and the two stages into a detector."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial

from torch import Tensor, nn

from ...step.core.terms import Terms
from ...weights.files import WeightsFile
from ..base.detector import Candidates, Detector, Target
from ..base.export import Exported, ExportRequest
from ..base.model import ClassLayer, Recipe
from ..two_stage.sampling import Sampler
from . import weights
from .anchors import anchors_of
from .backbone import Backbone, resnet50
from .fpn import Pyramid
from .roi_heads import RoiHeads
from .rpn import Rpn, RpnSettings
from .timm_backbone import timm_backbone


class Network(nn.Module):
    def __init__(self, backbone: Backbone, rpn: Rpn, roi_heads: RoiHeads) -> None:
        super().__init__()
        self.backbone = Pyramid(backbone)
        self.proposal_generator = rpn
        self.roi_heads = roi_heads
        self.pixels = backbone.pixels

    def forward(self, images: Tensor, sizes: Sequence[tuple[int, int]]) -> list[Tensor]:
        """The pyramid's maps."""
        if self.pixels.bgr:
            images = images.flip(1)
        mean, std = images.new_tensor([self.pixels.mean, self.pixels.std])[:, :, None, None]
        images.sub_(mean).div_(std)
        for image, (width, height) in zip(images, sizes, strict=True):
            image[:, height:] = 0
            image[:, :, width:] = 0
        maps: list[Tensor] = self.backbone(images)
        return maps


class FasterRcnn(Detector):
    """With `masks`, Mask R-CNN."""

    freezes_statistics = False
    allows_channels_last = True

    def __init__(
        self,
        classes: int,
        backbone: str,
        pretrained: bool,
        *,
        masks: bool = False,
        anchor_scale: float,
        freeze_at: int,
        rpn_regions: int,
        rpn_positive_fraction: float,
        rpn_negative_iou: float,
        rpn_positive_iou: float,
        rpn_nms_iou: float,
        rpn_candidates: int,
        proposals: int,
        roi_regions: int,
        roi_positive_fraction: float,
        roi_positive_iou: float,
    ) -> None:
        """`backbone` is `resnet50`, for Detectron2's, or a timm name. `pretrained` takes timm's ImageNet weights."""
        super().__init__()
        bottom_up = resnet50(freeze_at) if backbone == "resnet50" else timm_backbone(backbone, pretrained, freeze_at)
        anchor_sampler = Sampler("anchors", rpn_regions, rpn_positive_fraction)
        self.network = Network(
            bottom_up,
            Rpn(RpnSettings(anchor_sampler, rpn_negative_iou, rpn_positive_iou, rpn_nms_iou, proposals)),
            RoiHeads(classes, Sampler("regions", roi_regions, roi_positive_fraction), roi_positive_iou, masks),
        )
        self.anchor_scale = anchor_scale
        self._candidates_in_training = rpn_candidates
        self.candidates_in_evaluation = max(rpn_candidates // 2, 1)

    @classmethod
    def from_recipe(cls, recipe: Recipe) -> FasterRcnn:
        pretrained, masks = recipe["weights"] == "imagenet", recipe["model"] == "mask-rcnn"
        return cls(len(recipe["classes"]), recipe["backbone"], pretrained, masks=masks, **recipe["rcnn"])

    def saved_module(self) -> nn.Module:
        return self.network

    def backbone_names(self) -> Sequence[str]:
        return ["backbone.bottom_up"]

    def class_output_layers(self) -> Sequence[ClassLayer]:
        return [
            ClassLayer("roi_heads.box_predictor.cls_score", background="last"),
            ClassLayer("roi_heads.box_predictor.bbox_pred", values=4),
            *[ClassLayer("roi_heads.mask_head.predictor")] * (self.network.roi_heads.mask_head is not None),
        ]

    def adapt_weights(self, file: WeightsFile) -> WeightsFile:
        return weights.adapted(file)

    @classmethod
    def recognise_weights(cls, tensors: Mapping[str, Tensor]) -> str | None:
        return "faster-rcnn or mask-rcnn, with its --backbone" if weights.are_ours(tensors) else None

    def export_as(self, request: ExportRequest, recipe: Recipe) -> Exported:
        from .detectron2 import as_checkpoint
        from .onnx import as_onnx

        return (as_onnx if request.format == "onnx" else as_checkpoint)(self, request, recipe)

    def loss(self, images: Tensor, targets: Sequence[Target]) -> Terms:
        rpn, heads = self.network.proposal_generator, self.network.roi_heads
        sizes = [each.size for each in targets]
        maps = self.network(images, sizes)
        anchors = anchors_of(maps, self.anchor_scale, images.dtype)
        # The loss comes first: autocast caches its copy of a weight, and one made while proposing has no gradient.
        rpn_terms = rpn.loss(maps, anchors, targets)
        proposals = rpn.propose(maps, anchors, sizes, self._candidates_in_training)
        samples = [heads.sample(each, target) for each, target in zip(proposals, targets, strict=True)]
        return {**rpn_terms, **heads.loss(maps, samples, targets)}

    def predict(self, images: Tensor, sizes: Sequence[tuple[int, int]] = ()) -> Candidates:
        """Boxes, N×regions×classes×4, and scores, N×regions×classes, which are 0 past an image's last region."""
        network, sizes = self.network, sizes or [(images.shape[3], images.shape[2])] * len(images)
        maps = network(images, sizes)
        anchors = anchors_of(maps, self.anchor_scale, images.dtype)
        proposals = network.proposal_generator.propose(maps, anchors, sizes, self.candidates_in_evaluation)
        heads = network.roi_heads
        segment = partial(heads.mask_head.predict, maps) if heads.mask_head else None
        return Candidates(*heads.predict(maps, proposals, sizes), segment)
