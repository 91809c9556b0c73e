"""Turns a gradient into new weights, at the learning rates that the engine's schedule gives."""

from __future__ import annotations

import copy
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._engine import Rates, RefusedError
from .._ultralytics import ultralytics
from ..models.base.model import Model
from ..step.core import private

# Ultralytics' settings for MuSGD: the weights of its two updates.
_MUON_WEIGHT, _SGD_WEIGHT = 0.2, 1.0


def within(name: str, modules: Iterable[str]) -> bool:
    return any(name == module or name.startswith(f"{module}.") for module in modules)


def _parameter_groups(model: Model, recipe: Mapping[str, Any]) -> list[dict[str, Any]]:
    groups: dict[tuple[bool, bool, float], list[nn.Parameter]] = defaultdict(list)
    backbone, factors = model.backbone_names(), model.lr_factors(recipe["optimizer"])
    if recipe["backbone_lr_factor"] != 1 and not backbone:
        raise RefusedError("`backbone_lr_factor` is set, but the model has no layer named `backbone`; name one so")
    for name, parameter in model.saved_module().named_parameters():
        if parameter.requires_grad:
            factor = recipe["backbone_lr_factor"] if within(name, backbone) else 1.0
            factor *= math.prod(own for layer, own in factors.items() if within(name, [layer]))
            groups[name.endswith("bias"), parameter.dim() > 1, factor].append(parameter)
    return [
        {
            "params": parameters,
            "is_bias": is_bias,
            "lr_factor": factor,
            "use_muon": is_matrix,
            "weight_decay": recipe["weight_decay"] if is_matrix or recipe["decay_norms_and_biases"] else 0.0,
        }
        for (is_bias, is_matrix, factor), parameters in groups.items()
    ]


def _fresh_optimizer(model: Model, recipe: Mapping[str, Any]) -> torch.optim.Optimizer:
    groups, momentum = _parameter_groups(model, recipe), recipe["momentum"]
    if recipe["optimizer"] in ("adam", "adamw"):
        adam = torch.optim.Adam if recipe["optimizer"] == "adam" else torch.optim.AdamW
        return adam(groups, lr=0.0, betas=(momentum, 0.999), fused=True)
    settings = {"lr": 0.0, "momentum": momentum, "nesterov": recipe["nesterov"] and momentum > 0}
    if recipe["optimizer"] == "sgd":
        return torch.optim.SGD(groups, fused=True, **settings)
    optimizer: torch.optim.Optimizer = ultralytics("optim").MuSGD(
        groups, muon=_MUON_WEIGHT, sgd=_SGD_WEIGHT, **settings
    )
    return optimizer


def build_optimizer(model: Model, recipe: Mapping[str, Any]) -> torch.optim.Optimizer:
    """Its learning rate is 0 until `apply_rates`. Its state exists already, so an update cannot run out of memory."""
    optimizer = _fresh_optimizer(model, recipe)
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad else None
    # At learning rate 0 no weight moves, and zeros are where each of these optimizers starts.
    optimizer.step()
    for state in optimizer.state.values():
        for value in state.values():
            value.zero_()
    return optimizer


def apply_rates(optimizer: torch.optim.Optimizer, rates: Rates) -> None:
    for group in optimizer.param_groups:
        group["lr"] = (rates.bias_lr if group["is_bias"] else rates.lr) * group["lr_factor"]
        if "momentum" in group:
            group["momentum"] = rates.momentum


def condition_gradients(
    gradients: list[Tensor], scaled_norms: Sequence[float], loss_scale: float, recipe: Mapping[str, Any]
) -> bool:
    """Unscales and clips, once, after all micro-batches. `False` if the gradient is not finite.

    Clipping goes by each tensor's norm, then by the whole gradient's, and then by value.
    """
    norms = [norm / loss_scale for norm in scaled_norms]
    if not math.isfinite(sum(norms)):
        return False
    tensor_limit, limit = recipe["clip_tensor_norm"] or math.inf, recipe["clip_norm"] or math.inf
    whole = min(limit / (math.hypot(*(min(norm, tensor_limit) for norm in norms)) + 1e-6), 1.0) / loss_scale
    factors = [whole * (tensor_limit / norm if norm > tensor_limit else 1) for norm in norms]
    if any(factor != 1 for factor in factors):
        private.scale_all(gradients, factors)
    if recipe["clip_value"]:
        private.clamp_all(gradients, recipe["clip_value"])
    return True


class Ema:
    """An exponential moving average of weights and running statistics."""

    def __init__(self, model: Model) -> None:
        try:
            self.model = copy.deepcopy(model).eval().requires_grad_(False)
        except (RuntimeError, TypeError) as error:
            raise RefusedError(f"the EMA needs a deep copy of the model ({error}); pass --set ema_decay=0") from error
        own, followed = (each.saved_module().state_dict(keep_vars=True).values() for each in (self.model, model))
        # A tied weight has several names, and is averaged once.
        pairs = {id(one): (one.detach(), other.detach()) for one, other in zip(own, followed, strict=True)}.values()
        # Averaging would turn an infinite constant, such as an attention mask, into NaN.
        can_average = [one.is_floating_point() and bool(one.isfinite().all()) for one, _ in pairs]
        self._averaged = _unzip([pair for pair, can in zip(pairs, can_average, strict=True) if can])
        self._copied = _unzip([pair for pair, can in zip(pairs, can_average, strict=True) if not can])

    def update(self, decay: float) -> None:
        private.lerp_all(*self._averaged, 1 - decay)
        private.copy_all(*self._copied)


def _unzip(pairs: list[tuple[Tensor, Tensor]]) -> tuple[list[Tensor], list[Tensor]]:
    return [first for first, _ in pairs], [second for _, second in pairs]
