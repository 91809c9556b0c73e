"""YOLOv8, through Ultralytics' own model and loss."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from ..step.terms import Mean, Terms
from .detector import Candidates, ClassLayer, Target
from .ultralytics_import import ultralytics

_TERMS = ("box_loss", "cls_loss", "dfl_loss")
# More classes than this widen a class branch no further.
_MOST_CLASSES_WIDE = 100
# Where the target scores are among what Ultralytics' assigner returns.
_TARGET_SCORES_AT = 2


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
        criterion.assigner.register_forward_hook(self._note_score_sum)
        return criterion

    def _note_score_sum(self, _assigner: nn.Module, _inputs: object, assignment: tuple[Tensor, ...]) -> None:
        self._score_sum = assignment[_TARGET_SCORES_AT].sum()

    def loss(self, images: Tensor, targets: Sequence[Target]) -> Terms:
        height, width = images.shape[2:]
        outputs = self.network(images.div_(255))
        start, end = torch.cat([target.boxes for target in targets]).split(2, dim=1)
        owners = [torch.full_like(target.labels, image) for image, target in enumerate(targets)]
        batch = {
            "batch_idx": torch.cat(owners).to(start.dtype),
            "cls": torch.cat([target.labels for target in targets]).to(start.dtype),
            "bboxes": torch.cat([(start + end) / 2, end - start], dim=1) / start.new_tensor([width, height] * 2),
        }
        # Ultralytics divides by these images' summed target scores, at least 1, and multiplies by their number.
        # Undoing both leaves totals, for the group's sum to divide.
        totals = self._criterion(outputs, batch)[0] * (self._score_sum.clamp(min=1) / len(images))
        return {name: Mean(total, self._score_sum, min_count=1) for name, total in zip(_TERMS, totals, strict=True)}

    def predict(self, network: nn.Module, images: Tensor, sizes: Sequence[tuple[int, int]]) -> Candidates:
        decoded = network(images.div_(255))[0].transpose(1, 2)
        centre, size = decoded[..., :2], decoded[..., 2:4]
        return Candidates(torch.cat([centre - size / 2, centre + size / 2], dim=2), decoded[..., 4:])
