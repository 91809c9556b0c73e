"""Puts what fits of a weights file into a model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from .._engine import RefusedError, some_of
from ..weights.files import WeightsFile, read
from . import families
from .base.model import ClassLayer, Model, Recipe
from .class_rows import Pairing, pair

# BatchNorm's count of steps changes no result here, and older files lack it.
_STEP_COUNT = "num_batches_tracked"


class Loaded(NamedTuple):
    fresh: list[str]  # what keeps its fresh values
    notes: list[str]  # what was assumed of the file, or left unused


def _class_layer(
    layer: ClassLayer, state: Mapping[str, Tensor], stored: Mapping[str, Tensor], pairing: Pairing, classes: int
) -> dict[str, Tensor]:
    """Its fresh weight and bias, with the file's rows for the classes that both have. Nothing if there are none."""
    names = [name for part in ("weight", "bias") if (name := f"{layer.name}.{part}") in state]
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
    owner = next(filter(None, (family.recognise_weights(file.tensors) for family in families())), None)
    hint = f"it looks like {owner}" if owner else f"its names are like `{next(iter(file.tensors), '')}`"
    return RefusedError(
        f"{file.path} has only {usable} of this model's {needed} tensors; pass the --model that it is for: {hint}"
    )


def load_initial(model: Model, recipe: Recipe) -> Loaded:
    """What the recipe's `weights` names, once the engine has downloaded those that have an address."""
    weights, classes = recipe["weights"], recipe["classes"]
    if weights == "none":
        return Loaded([], list(model.assumptions()))
    if weights not in (published["name"] for published in recipe["spec"]["weights"]):
        return load(model, weights, classes)
    file = model.fetch_published(recipe)
    return _load_file(model, file, classes) if file else Loaded([], [])


def load(model: Model, path: str, classes: Sequence[str]) -> Loaded:
    return _load_file(model, read(path), classes)


def _load_file(model: Model, file: WeightsFile, classes: Sequence[str]) -> Loaded:
    """Tensors go by name and shape, and classes by name. A model may get new layers, from PyTorch's generator."""
    path = file.path
    try:
        file = model.adapt_weights(file)
    except ValueError as error:
        raise RefusedError(f"cannot use {path}: {error}; pass other --weights") from error
    network, class_layers = model.saved_module(), model.class_output_layers()
    state, stored = network.state_dict(), file.tensors
    of_classes = {f"{layer.name}.{part}" for layer in class_layers for part in ("weight", "bias")}
    usable = {name: stored[name] for name in state.keys() & stored.keys() if stored[name].shape == state[name].shape}
    usable = {name: tensor for name, tensor in usable.items() if name not in of_classes}

    pairing = pair(file, class_layers[0], classes) if class_layers else Pairing(0, {})
    for layer in class_layers:
        usable |= _class_layer(layer, state, stored, pairing, len(classes))

    needed = [name for name in state if not name.endswith(_STEP_COUNT)]
    fresh = [name for name in needed if name not in usable]
    backbone = tuple(f"{name}." for name in model.backbone_names())
    has_backbone = backbone and not any(name.startswith(backbone) for name in fresh)
    if len(fresh) * 2 > len(needed) and not has_backbone:
        raise _too_little(file, len(needed) - len(fresh), len(needed))
    finite = [name for name in needed if name in usable and state[name].isfinite().all()]
    if broken := [name for name in finite if not usable[name].isfinite().all()]:
        raise RefusedError(f"{path}: {broken[0]} is not finite; take a checkpoint from before its run diverged")
    network.load_state_dict(usable, strict=False)

    merged = [layer.name for layer in class_layers if f"{layer.name}.weight" in usable]
    if merged and (new := [f"`{name}`" for index, name in enumerate(classes) if index not in pairing.sources]):
        fresh.append(f"the rows for {', '.join(new)} in {some_of(merged)}")
    notes = [pairing.note] if pairing.note else []
    if not class_layers and file.classes not in (None, list(classes)):
        notes.append(
            f"{path} was trained on other classes ({some_of(file.classes or [])}); classes are not matched by name, "
            "so each layer that has the same shape is loaded as it is"
        )
    if unused := [name for name in stored if name not in state and not name.endswith(_STEP_COUNT)]:
        notes.append(f"this model does not use {len(unused)} of the tensors in {path}: {some_of(unused)}")
    return Loaded(fresh, notes)
