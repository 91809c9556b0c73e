"""Ultralytics' network, as a detector."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from ...step.core.terms import Terms
from ...weights.files import WeightsFile
from ..base.detector import Candidates, Detector, Target
from ..base.export import Exported, ExportRequest
from ..base.model import ClassLayer, Recipe, Source
from . import attention, layouts
from .loss import Criterion, find_fault, refusal

# More classes than this widen a class branch no further.
_MOST_CLASSES_WIDE = 100
# Under MuSGD, Ultralytics multiplies the learning rate of the class branches by this.
_CLASS_BRANCH_LR_FACTOR = 3.0
# By the channels of the first convolution.
_SIZES = {16: "n", 32: "s", 48: "m", 64: "l", 80: "x"}
# The lists in a head that hold each level's class branch, and YOLO26's branch for semantic masks.
_CLASS_BRANCHES, _SEMANTIC_BRANCH = ("cv3", "one2one_cv3"), "proto.semseg"


def _of_image(outputs: Any, image: int) -> Any:
    """A head's outputs, as for a batch of that image alone."""
    if isinstance(outputs, dict):
        return {name: _of_image(each, image) for name, each in outputs.items()}
    if isinstance(outputs, (list, tuple)):
        return type(outputs)(_of_image(each, image) for each in outputs)
    return outputs[image : image + 1]


class Yolo(Detector):
    scales_with_batch = True
    allows_channels_last = True

    def __init__(
        self, layout: str | layouts.Layout, classes: int, *, box: float, cls: float, dfl: float, nms_free: bool = False
    ) -> None:
        """`layout` may be a built-in model's name."""
        super().__init__()
        self._layout = layouts.built_in(layout) if isinstance(layout, str) else layout
        self.network: Any = layouts.network(self._layout, classes)
        # Under autograd, an activation that runs in place first copies its input.
        for module in self.network.modules():
            if isinstance(module, nn.SiLU):
                module.inplace = False
        attention.fuse(self.network)
        self.network.args = SimpleNamespace(box=box, cls=cls, dfl=dfl, overlap_mask=True, epochs=1)
        self._epoch, self._is_nms_free = 0, nms_free
        # Found now, outside any step's trace, and raised only if the model is trained.
        self._loss_fault = find_fault(self.network)

    @classmethod
    def from_recipe(cls, recipe: Recipe) -> Yolo:
        layout = json.loads(stored["config"]) if (stored := recipe.get("architecture")) else recipe["model"]
        nms_free = bool(recipe.get("options", {}).get("nms_free"))
        model = cls(layout, len(recipe["classes"]), **recipe["loss"], nms_free=nms_free)
        model.network.names = dict(enumerate(recipe["classes"]))
        return model

    @classmethod
    def read_source(cls, name: str, config: Any) -> Source:
        name, layout = (name, config) if config else layouts.read(name)
        network = layouts.network(layout, 1)
        has = {"end-to-end": hasattr(network.model[-1], "one2one_cv3"), "segment": hasattr(network.model[-1], "proto")}
        defaults = {"weights": name} if layouts.is_checkpoint(name) else {}
        return Source(name, layout, [kind for kind in has if has[kind]], int(network.stride.max()), defaults)

    def assumptions(self) -> Sequence[str]:
        notes = []
        if not self._layout.get("scale") and len(scales := list(self._layout.get("scales", ()))) > 1:
            notes.append(
                f"the layout has the sizes {', '.join(scales)}, and its name gives none, so it is built at size "
                f"{scales[0]}, as in Ultralytics; to choose, add a line such as `scale: {scales[1]}` to the file"
            )
        if unused := layouts.unused_layers(self._layout):
            notes.append(
                f"nothing reads layer {unused[0]} of the layout; check the numbers of the later layers' inputs"
            )
        if layouts.torchvision_layers(self._layout):
            notes.append(
                "the layout's TorchVision layer starts from random weights, since a layout causes no download; to "
                "start from torchvision's, save the model with Ultralytics and give that .pt as --model"
            )
        return notes

    def set_schedule_position(self, epoch: int, epochs: int) -> None:
        self._epoch, self.network.args.epochs = epoch, epochs

    @property
    def _head(self) -> Any:
        return self.network.model[-1]

    def _in_head(self, names: Sequence[str]) -> dict[str, Any]:
        """Those of these modules that the head has, by their names in the network."""
        modules = dict(self._head.named_modules())
        return {f"model.{len(self.network.model) - 1}.{name}": modules[name] for name in names if name in modules}

    def saved_module(self) -> nn.Module:
        network: nn.Module = self.network
        return network

    def backbone_names(self) -> Sequence[str]:
        return self.layers_to_freeze(str(len(self.network.yaml["backbone"])))

    def layers_to_freeze(self, word: str) -> Sequence[str]:
        """A number stands for that many leading layers."""
        return [f"model.{index}" for index in range(int(word))] if word.isdigit() else super().layers_to_freeze(word)

    def lr_factors(self, optimizer: str) -> Mapping[str, float]:
        branches = self._in_head([*_CLASS_BRANCHES, _SEMANTIC_BRANCH]) if optimizer == "musgd" else {}
        return dict.fromkeys(branches, _CLASS_BRANCH_LR_FACTOR)

    def class_output_layers(self) -> Sequence[ClassLayer]:
        levels = self._in_head([f"{name}.{level}" for name in _CLASS_BRANCHES for level in range(self._head.nl)])
        branches = levels | self._in_head([_SEMANTIC_BRANCH])
        return [ClassLayer(f"{name}.{len(branch) - 1}") for name, branch in branches.items()]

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

        attention.restore(self.network)
        if self._is_nms_free:
            self.network.end2end = True
        return (as_onnx if request.format == "onnx" else as_checkpoint)(self.network, request, recipe)

    def _resize_class_branches(self, width: int) -> None:
        """Gives them fresh layers of this width, if some number of classes would.

        A branch is as wide as there are classes, within limits. Fine-tuning keeps the width of the weights, as in
        Ultralytics, or `yolov8n` would lose all of COCO's branches to data with fewer classes.
        """
        last = self._head.cv3[0][-1]
        if width == last.in_channels or width > _MOST_CLASSES_WIDE:
            return
        wider = layouts.network(self._layout, width).model[-1]
        if wider.cv3[0][-1].in_channels != width:
            return
        for name in (name for name in _CLASS_BRANCHES if hasattr(wider, name)):
            for branch, own in zip(getattr(wider, name), getattr(self._head, name), strict=True):
                branch[-1] = nn.Conv2d(width, last.out_channels, 1)
                branch[-1].bias = own[-1].bias
            setattr(self._head, name, getattr(wider, name).to(last.weight))

    @cached_property
    def _criterion(self) -> Criterion:
        """Made on first use, since it stays on the device where it finds the network."""
        if self._loss_fault:
            raise refusal(self._loss_fault)
        return Criterion(self.network)

    def loss(self, images: Tensor, targets: Sequence[Target]) -> Terms:
        height, width = images.shape[2:]
        # The first convolution would make this copy anyway, and the original is twice its size.
        if torch.is_autocast_enabled(images.device.type) and images.dtype == torch.float32:
            images = images.to(torch.get_autocast_dtype(images.device.type))
        outputs = self.network(images)
        del images
        return self._criterion.terms(outputs, targets, (width, height), self._epoch)

    def predict(self, images: Tensor) -> Candidates:
        decoded, heads = self.network(images)
        decoded, prototypes = decoded if isinstance(decoded, tuple) else (decoded, None)
        if self._is_nms_free:
            # The network has decoded its other head, and would keep only 300 boxes of this one.
            decoded = self._head._inference(heads["one2one"])
        centre, size, scores, rest = decoded.transpose(1, 2).tensor_split([2, 4, 4 + self._head.nc], dim=2)
        boxes = torch.cat([centre - size / 2, centre + size / 2], dim=2)
        losses = partial(self._losses, heads, (images.shape[3], images.shape[2]))
        return Candidates(boxes, scores, prototypes=None if prototypes is None else (rest, prototypes), losses=losses)

    def _losses(self, heads: dict[str, Any], extent: tuple[int, int], targets: Sequence[Target]) -> list[Terms]:
        of = self._criterion.terms
        return [of(_of_image(heads, image), [target], extent, self._epoch) for image, target in enumerate(targets)]

    def fuse_for_inference(self) -> None:
        for block in self.network.modules():
            if isinstance(getattr(block, "bn", None), nn.BatchNorm2d) and type(block).__name__ in ("Conv", "DWConv"):
                block.conv, block.bn = nn.utils.fuse_conv_bn_eval(block.conv, block.bn), nn.Identity()
            # Ultralytics shares one SiLU among all models in the process, so that one stays as it is.
            if isinstance(getattr(block, "act", None), nn.SiLU):
                block.act = nn.SiLU(inplace=True)
