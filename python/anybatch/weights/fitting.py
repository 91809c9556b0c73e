"""Puts what fits of a weights file into a model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from .._engine import RefusedError, some_of
from ..models.detector import ClassLayer, Model
from ..models.yolo import Yolo
from .classes import Pairing, pair
from .files import WeightsFile, read

# BatchNorm's count of steps changes no result here, and older files lack it.
_STEP_COUNT = "num_batches_tracked"
# The start of a name that only one family of models has.
_FAMILIES = {
    "base_net.": "ssd-mobilenet",
    "model.0.conv.": "a YOLO model",
    "backbone.bottom_up.": "faster-rcnn or mask-rcnn, with its --backbone",
    "recon_layer.": "tdan",
}
# By the channels of the first convolution.
_YOLO_SIZES = {16: "n", 32: "s", 48: "m", 64: "l", 80: "x"}


class Loaded(NamedTuple):
    fresh: list[str]  # what keeps its fresh values
    notes: list[str]  # what was assumed of the file, or left unused


def _take_class_width(model: Yolo, file: WeightsFile) -> None:
    # A run that began from safetensors without names had the usual width, and its checkpoints must still fit.
    if file.kind == "safetensors" and file.classes is None:
        return
    if (weight := file.tensors.get(f"{model.class_layers[0].name}.weight")) is not None and weight.dim() == 4:
        model.resize_class_branches(weight.shape[1])


def _class_layer(
    layer: ClassLayer, state: Mapping[str, Tensor], stored: Mapping[str, Tensor], pairing: Pairing, classes: int
) -> dict[str, Tensor]:
    """Its fresh weight and bias, with the file's rows for the classes that both have. Nothing if there are none."""
    names = [f"{layer.name}.weight", f"{layer.name}.bias"]
    outputs = layer.repeats * (pairing.stored + (layer.background is not None)) * layer.values
    fits = all(name in stored and stored[name].shape == (outputs, *state[name].shape[1:]) for name in names)
    if not fits or not pairing.sources:
        return {}
    ours, theirs = pairing.rows(layer, classes)
    merged = {name: state[name].clone() for name in names}
    for name, tensor in merged.items():
        tensor[ours] = stored[name][theirs].to(tensor)
    return merged


def _too_little(file: WeightsFile, usable: int, needed: int) -> RefusedError:
    owners = [owner for start, owner in _FAMILIES.items() if any(name.startswith(start) for name in file.tensors)]
    hint = f"it looks like {owners[0]}" if owners else f"its names are like `{next(iter(file.tensors), '')}`"
    if (stem := file.tensors.get("model.0.conv.weight")) is not None and stem.dim() and len(stem) in _YOLO_SIZES:
        hint += f" as wide as yolov8{_YOLO_SIZES[len(stem)]}"
    return RefusedError(
        f"{file.path} has only {usable} of this model's {needed} tensors; pass the --model that it is for: {hint}"
    )


def load(model: Model, path: str, classes: Sequence[str]) -> Loaded:
    """Tensors go by name and shape, and classes by name. A YOLO model may get new layers, from PyTorch's generator."""
    file = read(path)
    if isinstance(model, Yolo):
        _take_class_width(model, file)
    state, stored = model.network.state_dict(), file.tensors
    of_classes = {f"{layer.name}.{part}" for layer in model.class_layers for part in ("weight", "bias")}
    usable = {name: stored[name] for name in state.keys() & stored.keys() if stored[name].shape == state[name].shape}
    usable = {name: tensor for name, tensor in usable.items() if name not in of_classes}

    pairing = pair(file, model.class_layers[0], classes) if model.class_layers else Pairing(0, {})
    for layer in model.class_layers:
        usable |= _class_layer(layer, state, stored, pairing, len(classes))

    needed = [name for name in state if not name.endswith(_STEP_COUNT)]
    fresh = [name for name in needed if name not in usable]
    if len(fresh) * 2 > len(needed):
        raise _too_little(file, len(needed) - len(fresh), len(needed))
    if broken := [name for name in needed if name in usable and not usable[name].isfinite().all()]:
        raise RefusedError(f"{path}: {broken[0]} is not finite; take a checkpoint from before its run diverged")
    model.network.load_state_dict(usable, strict=False)

    merged = [layer.name for layer in model.class_layers if f"{layer.name}.bias" in usable]
    if merged and (new := [f"`{name}`" for index, name in enumerate(classes) if index not in pairing.sources]):
        fresh.append(f"the rows for {', '.join(new)} in {', '.join(merged)}")
    notes = [pairing.note] if pairing.note else []
    if unused := [name for name in stored if name not in state and not name.endswith(_STEP_COUNT)]:
        notes.append(f"this model has no place for {len(unused)} of the tensors in {path}: {some_of(unused)}")
    return Loaded(fresh, notes)
