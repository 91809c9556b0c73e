"""The base class of detectors. `docs/models.md` explains it to users."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar, Literal, NamedTuple

import torch
from torch import Tensor

from ..._engine import RefusedError
from ...masks import Masks
from ...step.core.terms import Mean, Terms
from .export import Exported, ExportRequest
from .model import Model, Recipe


class Target(NamedTuple):
    """One image's objects."""

    boxes: Tensor  # objects × 4: left, top, right, bottom in pixels
    labels: Tensor  # int64, from 0, with no background class
    size: tuple[int, int]  # width and height at the top left of the tensor; the rest is padding
    key: int  # seeds whatever is drawn at random for this image
    masks: Masks | None = None
    # The number of objects in each image of the whole group, if the model's spec has `needs_group_objects`.
    group_objects: Sequence[int] = ()

    @property
    def region(self) -> tuple[int, int, int, int]:
        """The rectangle of the tensor that is not padding: left, top, right, bottom."""
        return 0, 0, *self.size


def group_objects(targets: Sequence[Target]) -> Sequence[int]:
    """Targets that say nothing of their group are the whole group."""
    return targets[0].group_objects or [len(target.labels) for target in targets]


def normalized_cxcywh(boxes: Tensor, size: tuple[int, int]) -> Tensor:
    """Corner boxes as centre, width and height, in fractions of `size`, which is (width, height)."""
    start, end = boxes.split(2, dim=1)
    boxes = torch.cat([(start + end) / 2, end - start], dim=1)
    # Dividing by a tensor of the sides would upload it, and wait for the forward pass.
    boxes[:, 0::2] /= size[0]
    boxes[:, 1::2] /= size[1]
    return boxes


class Candidates(NamedTuple):
    """Every box of a batch with its score for every class, before NMS."""

    boxes: Tensor  # as in `Target`: N×candidates×4, or N×candidates×classes×4
    scores: Tensor  # N×candidates×classes
    # From an image's index and some boxes and their classes, to a grid of probabilities inside each box.
    segment: Callable[[int, Tensor, Tensor], Tensor] | None = None
    # Or else each candidate's coefficients, N×candidates×K, and the prototypes that they weight, N×K×h×w. The sum is
    # a mask's logits over the whole tensor, which count inside the candidate's box.
    prototypes: tuple[Tensor, Tensor] | None = None
    # From the images' targets to each image's own loss. Without it, the validation loss takes a second forward pass.
    losses: Callable[[Sequence[Target]], Sequence[Terms]] | None = None
    # The model's own NMS. From an image's index, `eval.conf`, `eval.iou` and `eval.max_det`, to the index and the
    # class of each detection, best first.
    select: Callable[[int, float, float, int], tuple[Tensor, Tensor]] | None = None


Loss = Tensor | Mean | Mapping[str, Tensor | Mean]
Found = Sequence[Mapping[str, Tensor]] | Candidates


class Detector(Model):
    """Subclass it, and write `__init__(self, classes: int)`, `loss` and `predict`.

    Further keywords of `__init__` are the recipe's `options`. `images` is N×3×H×W, RGB from 0 to 1, and may be changed
    in place. A built-in detector's spec.toml takes the place of the attributes below.
    """

    # The sides of `images` are multiples of this.
    stride: ClassVar[int] = 32
    # Recipe keys, such as `{"imgsz": 512, "augment.hue": 0.1}`.
    defaults: ClassVar[Mapping[str, object]] = {}
    # Whether the model trains on masks, and predicts them.
    masks: ClassVar[bool] = False
    # Whether anybatch runs NMS on what `predict` returns.
    nms: ClassVar[bool] = False
    # `pad` keeps each image's aspect ratio. `stretch` gives every image exactly `imgsz`.
    resize: ClassVar[Literal["pad", "stretch"]] = "pad"

    @classmethod
    def from_recipe(cls, recipe: Recipe) -> Detector:
        signature, options = inspect.signature(cls.__init__), dict(recipe.get("options", {}))
        for name in options.keys() & signature.parameters.keys():
            # TOML has no tuples.
            if isinstance(signature.parameters[name].default, tuple) and isinstance(options[name], list):
                options[name] = tuple(options[name])
        try:
            signature.bind(None, len(recipe["classes"]), **options)
        except TypeError as error:
            raise RefusedError(
                f"{cls.__name__}(classes, **options) cannot be called ({error}); its first argument is the number of "
                "classes, and each keyword comes from --set options.NAME=VALUE"
            ) from None
        return cls(len(recipe["classes"]), **options)

    def loss(self, images: Tensor, targets: Sequence[Target]) -> Loss:
        """A tensor, a `Mean`, or a dict of them, which are summed."""
        raise NotImplementedError

    def predict(self, images: Tensor) -> Found:
        """For each image, a dict of `boxes`, `scores`, `labels` and maybe `masks`; or the batch's `Candidates`.

        If the method has a parameter `sizes`, it gets each image's width and height without the padding.
        """
        raise NotImplementedError

    def fuse_for_inference(self) -> None:
        """May change the layers, so that `predict` is faster. The model is then never trained or saved."""

    def export_as(self, request: ExportRequest, recipe: Recipe) -> Exported:
        # Importing onnx takes time and memory that training has no use for.
        from .onnx import traced_predictions

        return traced_predictions(self, lambda images: run_predict(self, images), self.masks, request)


def run_predict(detector: Detector, images: Tensor, sizes: Sequence[tuple[int, int]] | None = None) -> Found:
    """Without `sizes`, the images have no padding."""
    predict: Callable[..., Found] = detector.predict
    if "sizes" not in inspect.signature(predict).parameters:
        return predict(images)
    return predict(images, sizes=sizes or [(int(images.shape[3]), int(images.shape[2]))] * len(images))
