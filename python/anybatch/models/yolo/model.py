"""Ultralytics' network and loss, as a detector."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from ..._engine import RefusedError
from ..._ultralytics import TESTED_VERSION, ultralytics
from ...step.core.chunks import in_chunks
from ...step.core.terms import Mean, Terms
from ...weights.files import WeightsFile
from ..base.detector import Candidates, Detector, Target
from ..base.export import Exported, ExportRequest
from ..base.model import ClassLayer, Recipe

_TERMS = ("box_loss", "cls_loss", "dfl_loss")
# More classes than this widen a class branch no further.
_MOST_CLASSES_WIDE = 100
# Where the target scores are among what Ultralytics' assigner returns.
_TARGET_SCORES_AT = 2
# The assigner has tables of images × objects × anchors, and needs about 20 bytes for each entry.
_ASSIGNER_ENTRIES = 1 << 24
# Under MuSGD, Ultralytics multiplies the learning rate of the class branches by this.
_CLASS_BRANCH_LR_FACTOR = 3.0
# By the channels of the first convolution.
_SIZES = {16: "n", 32: "s", 48: "m", 64: "l", 80: "x"}
# The boxes in three small images. Their summed target scores are above Ultralytics' floor of 1, below it, and 0.
_CHECK_BOXES: Sequence[list[list[float]]] = ([[1.0, 1.0, 63.0, 63.0]], [[20.0, 20.0, 44.0, 44.0]], [])
_CHECK_SIDE = 64


def _network(name: str, classes: int) -> Any:
    tasks = ultralytics("nn.tasks")
    # A bare name would be looked for in the working directory first.
    layout = Path(str(tasks.__file__)).parents[1] / "cfg" / "models" / "v8" / f"{name}.yaml"
    return tasks.DetectionModel(str(layout), nc=classes, verbose=False)


class Yolo(Detector):
    scales_with_batch = True
    allows_channels_last = True

    def __init__(self, name: str, classes: int, *, box: float, cls: float, dfl: float) -> None:
        super().__init__()
        network = _network(name, classes)
        # Under autograd, an activation that runs in place first copies its input.
        for module in network.modules():
            if isinstance(module, nn.SiLU):
                module.inplace = False
        network.args = SimpleNamespace(box=box, cls=cls, dfl=dfl)
        self.network: Any = network
        self._name = name
        self._score_sum = torch.zeros(())
        # Found now, outside any step's trace, and raised only if the model is trained.
        self._loss_fault: str | None = None
        self._loss_fault = self._find_loss_fault()

    @classmethod
    def from_recipe(cls, recipe: Recipe) -> Yolo:
        return cls(recipe["model"], len(recipe["classes"]), **recipe["loss"])

    @property
    def _head(self) -> Any:
        return self.network.model[-1]

    @property
    def _class_branches(self) -> str:
        """The name of the list that holds each level's class branch."""
        return f"model.{len(self.network.model) - 1}.cv3"

    def saved_module(self) -> nn.Module:
        network: nn.Module = self.network
        return network

    def backbone_names(self) -> Sequence[str]:
        return self.layers_to_freeze(str(len(self.network.yaml["backbone"])))

    def layers_to_freeze(self, word: str) -> Sequence[str]:
        """A number stands for that many leading layers."""
        return [f"model.{index}" for index in range(int(word))] if word.isdigit() else super().layers_to_freeze(word)

    def lr_factors(self, optimizer: str) -> Mapping[str, float]:
        return {self._class_branches: _CLASS_BRANCH_LR_FACTOR} if optimizer == "musgd" else {}

    def class_output_layers(self) -> Sequence[ClassLayer]:
        branches = enumerate(self._head.cv3)
        return [ClassLayer(f"{self._class_branches}.{level}.{len(branch) - 1}") for level, branch in branches]

    def adapt_weights(self, file: WeightsFile) -> WeightsFile:
        weight = file.tensors.get(f"{self.class_output_layers()[0].name}.weight")
        # A run that began from safetensors without names had the usual width, and its checkpoints must still fit.
        if weight is not None and weight.dim() == 4 and not (file.is_safetensors and file.classes is None):
            self._resize_class_branches(weight.shape[1])
        return file

    @classmethod
    def recognise_weights(cls, tensors: Mapping[str, Tensor]) -> str | None:
        if (stem := tensors.get("model.0.conv.weight")) is None:
            return None
        size = _SIZES.get(len(stem)) if stem.dim() else None
        return f"a YOLO model as wide as yolov8{size}" if size else "a YOLO model"

    def export_as(self, request: ExportRequest, recipe: Recipe) -> Exported:
        from .export import as_checkpoint, as_onnx

        return (as_onnx if request.format == "onnx" else as_checkpoint)(self.network, request, recipe)

    def _resize_class_branches(self, width: int) -> None:
        """Gives them fresh layers of this width, if some number of classes would.

        A branch is as wide as there are classes, within limits. Fine-tuning keeps the width of the weights, as in
        Ultralytics, or `yolov8n` would lose all of COCO's branches to data with fewer classes.
        """
        last = self._head.cv3[0][-1]
        if width == last.in_channels or width > _MOST_CLASSES_WIDE:
            return
        branches = _network(self._name, width).model[-1].cv3
        if branches[0][-1].in_channels == width:
            for branch, own in zip(branches, self._head.cv3, strict=True):
                branch[-1] = nn.Conv2d(width, last.out_channels, 1)
                branch[-1].bias = own[-1].bias
            self._head.cv3 = branches.to(last.weight)

    @torch.no_grad()
    def _find_loss_fault(self) -> str | None:
        """If `loss` rightly undoes Ultralytics' normalisation, a batch's totals and counts are its images' sums."""
        images = torch.zeros(len(_CHECK_BOXES), 3, _CHECK_SIDE, _CHECK_SIDE)
        targets = [
            Target(torch.tensor(boxes).view(-1, 4), torch.zeros(len(boxes), dtype=torch.int64), (_CHECK_SIDE,) * 2, 0)
            for boxes in _CHECK_BOXES
        ]

        def sums(own: Sequence[Target]) -> Tensor:
            terms = self.loss(images[: len(own)], own).values()
            return torch.tensor([[float(term.total), float(term.count)] for term in terms])

        # The head must be in training mode, but BatchNorm must not couple the images.
        for module in self.network.modules():
            module.training = not isinstance(module, nn.BatchNorm2d)
        try:
            whole, parts = sums(targets), torch.stack([sums([each]) for each in targets]).sum(dim=0)
        # Another version can fail in any way.
        except Exception as error:
            return f"{type(error).__name__}: {error}"
        finally:
            self.network.train()
            vars(self).pop("_criterion", None)
        for name, found, wanted in zip(_TERMS, whole, parts, strict=True):
            if not torch.allclose(found, wanted, rtol=1e-3):
                return f"{name} totals {found[0]:.4g} for a batch, but {wanted[0]:.4g} for its images one by one"
        return None

    @cached_property
    def _criterion(self) -> Any:
        """Made on first use, since it stays on the device where it finds the network."""
        if self._loss_fault:
            version = sys.modules["ultralytics"].__version__
            raise RefusedError(
                f"Ultralytics {version} computes or normalises its loss in a way that anybatch does not know "
                f"({self._loss_fault}), so the gradient would be wrong; run `pip install ultralytics=={TESTED_VERSION}`"
            )
        criterion = ultralytics("utils.loss").v8DetectionLoss(self.network)
        criterion.assigner = partial(self._assign, criterion.assigner)
        return criterion

    def _assign(
        self, assigner: nn.Module, scores: Tensor, boxes: Tensor, anchors: Tensor, *objects: Tensor
    ) -> tuple[Tensor, ...]:
        """Ultralytics' assigner treats each image alone, so it can take a few at a time."""
        (count, anchor_count, _), most_objects = scores.shape, objects[0].shape[1]
        pieces = [
            assigner(scores[chunk], boxes[chunk], anchors, *(each[chunk] for each in objects))
            for chunk in in_chunks(count, _ASSIGNER_ENTRIES / (max(most_objects, 1) * anchor_count))
        ]
        assignment = tuple(pieces[0]) if len(pieces) == 1 else tuple(map(torch.cat, zip(*pieces, strict=True)))
        self._score_sum = assignment[_TARGET_SCORES_AT].sum()
        return assignment

    def loss(self, images: Tensor, targets: Sequence[Target]) -> Terms:
        height, width = images.shape[2:]
        # The first convolution would make this copy anyway, and the original is twice its size.
        if torch.is_autocast_enabled(images.device.type) and images.dtype == torch.float32:
            images = images.to(torch.get_autocast_dtype(images.device.type))
        outputs = self.network(images)
        del images
        start, end = torch.cat([target.boxes for target in targets]).split(2, dim=1)
        owners = [torch.full_like(target.labels, image) for image, target in enumerate(targets)]
        boxes = torch.cat([(start + end) / 2, end - start], dim=1)
        # Dividing by a tensor of the sides would upload it, and wait for the forward pass.
        boxes[:, 0::2] /= width
        boxes[:, 1::2] /= height
        batch = {
            "batch_idx": torch.cat(owners).to(start.dtype),
            "cls": torch.cat([target.labels for target in targets]).to(start.dtype),
            "bboxes": boxes,
        }
        # Ultralytics divides by these images' summed target scores, at least 1, and multiplies by their number.
        # Undoing both leaves totals, for the group's sum to divide.
        totals = self._criterion(outputs, batch)[0] * (self._score_sum.clamp(min=1) / len(targets))
        return {name: Mean(total, self._score_sum, min_count=1) for name, total in zip(_TERMS, totals, strict=True)}

    def predict(self, images: Tensor) -> Candidates:
        decoded = self.network(images)[0].transpose(1, 2)
        centre, size = decoded[..., :2], decoded[..., 2:4]
        return Candidates(torch.cat([centre - size / 2, centre + size / 2], dim=2), decoded[..., 4:])
