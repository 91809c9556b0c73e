"""TensorFlow's variables, under PyTorch's names and in its layouts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import zip_longest

from torch import Tensor

from ...weights.files import Guess, WeightsFile
from ..two_stage.coco import COCO_NAMES

IMAGE_SCOPE, REGION_SCOPE = "FirstStageFeatureExtractor", "SecondStageFeatureExtractor"
# The last part of a variable's name. Any other is the trainer's: an optimizer's slot, the EMA or the step.
_KINDS = {
    "weights": "weight",
    "biases": "bias",
    "depthwise_weights": "depthwise",
    "pointwise_weights": "weight",
    "gamma": "weight",
    "beta": "bias",
    "moving_mean": "running_mean",
    "moving_variance": "running_var",
}
_CLASS_BIASES = "SecondStageBoxPredictor/ClassPredictor/biases"
# The model zoo's classes are COCO's category ids from 1 to 90, of which these have no category.
_UNUSED_IDS = (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)


def _by_id(names: Sequence[str], count: int) -> list[str]:
    return [str(name or f"unused id {number}") for number, name in zip_longest(range(1, count + 1), names)]


def _zoo_classes() -> list[str]:
    names = iter(COCO_NAMES)
    return _by_id(["" if number in _UNUSED_IDS else next(names) for number in range(1, 91)], 90)


def _converted(name: str, tensor: Tensor) -> tuple[str, Tensor]:
    *scopes, kind = name.split("/")
    if scopes[:1] == ["InceptionV2"]:
        # A classifier's checkpoint has both stages' blocks in one scope.
        scopes.insert(0, REGION_SCOPE if "Mixed_5" in name else IMAGE_SCOPE)
    if tensor.dim() == 4 and kind == "depthwise_weights":
        tensor = tensor.flatten(2).permute(2, 0, 1)[:, None]
    elif tensor.dim() == 4:
        tensor = tensor.permute(3, 2, 0, 1)
    elif tensor.dim() == 2:
        tensor = tensor.T
    return ".".join([*scopes, _KINDS[kind]]), tensor


def are_ours(tensors: Mapping[str, Tensor]) -> bool:
    return any(name.replace("/", ".").startswith(f"{IMAGE_SCOPE}.InceptionV2.") for name in tensors)


def adapted(file: WeightsFile, classes: Sequence[str] = ()) -> WeightsFile:
    """`classes` are the checkpoint's, by id, if the user knows them."""
    variables = {name: each for name, each in file.tensors.items() if "/" in name and name.split("/")[-1] in _KINDS}
    if not variables:
        return file
    converted = file._replace(tensors=dict(_converted(name, tensor) for name, tensor in variables.items()))
    if classes and _CLASS_BIASES in variables:
        if len(classes) > (count := variables[_CLASS_BIASES].numel() - 1):
            raise ValueError(f"it has {count} classes, and `rcnn.checkpoint_classes` has {len(classes)}")
        return converted._replace(classes=_by_id(classes, count))
    # The model zoo's checkpoints have no slots. One that has is from a user's training, whatever its number of classes.
    has_slots = any(name.startswith(f"{_CLASS_BIASES}/") for name in file.tensors)
    return converted if has_slots else converted._replace(guesses=[Guess(_zoo_classes(), "COCO's", is_weak=True)])
