"""YOLOv8, through Ultralytics' own model and loss."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from ..step.core.chunks import in_chunks
from ..step.core.terms import Mean, Terms
from .detector import Candidates, ClassLayer, Target
from .._ultralytics import ultralytics

_TERMS = ("box_loss", "cls_loss", "dfl_loss")
# More classes than this widen a class branch no further.
_MOST_CLASSES_WIDE = 100
# Where the target scores are among what Ultralytics' assigner returns.
_TARGET_SCORES_AT = 2
# The assigner has tables of images × objects × anchors, and needs about 20 bytes for each entry.
_ASSIGNER_ENTRIES = 1 << 24


def _network(name: str, classes: int) -> Any:
    tasks = ultralytics("nn.tasks")
    # A bare name would be looked for in the working directory first.
    layout = Path(str(tasks.__file__)).parents[1] / "cfg" / "models" / "v8" / f"{name}.yaml"
    return tasks.DetectionModel(str(layout), nc=classes, verbose=False)


class Yolo:
    scales_with_batch = True
    freezes_statistics = True

    def __init__(self, name: str, classes: int, *, box: float, cls: float, dfl: float) -> None:
        network = _network(name, classes)
        # Under autograd, an activation that runs in place first copies its input.
        for module in network.modules():
            if isinstance(module, nn.SiLU):
                module.inplace = False
        network.args = SimpleNamespace(box=box, cls=cls, dfl=dfl)
        self.network: nn.Module = network
        self.backbone = [f"model.{index}" for index in range(len(network.yaml["backbone"]))]
        self._name = name
        self._head = network.model[-1]
        self._score_sum = torch.zeros(())
        # `cv3` holds each level's class branch.
        self.class_layers = [
            ClassLayer(f"model.{len(network.model) - 1}.cv3.{level}.{len(branch) - 1}")
            for level, branch in enumerate(self._head.cv3)
        ]

    def resize_class_branches(self, width: int) -> None:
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

    @cached_property
    def _criterion(self) -> Any:
        """Made on first use, since it stays on the device where it finds the network."""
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
        images = images.div_(255)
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

    def predict(self, network: nn.Module, images: Tensor, sizes: Sequence[tuple[int, int]]) -> Candidates:
        decoded = network(images.div_(255))[0].transpose(1, 2)
        centre, size = decoded[..., :2], decoded[..., 2:4]
        return Candidates(torch.cat([centre - size / 2, centre + size / 2], dim=2), decoded[..., 4:])
