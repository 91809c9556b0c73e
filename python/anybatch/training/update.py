"""Turns a gradient into new weights, at the rates that the engine's schedule gives."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._engine import Rates
from ..models.detector import Model
from .._ultralytics import ultralytics
from ..step.core import private

# Ultralytics' settings for MuSGD: the weights of its two updates, and the class head's faster rate.
_MUON_SHARE, _SGD_SHARE, _CLASS_HEAD_BOOST = 0.2, 1.0, 3.0


def within(name: str, modules: Iterable[str]) -> bool:
    return any(name == module or name.startswith(f"{module}.") for module in modules)


def _parameter_groups(model: Model, recipe: Mapping[str, Any]) -> list[dict[str, Any]]:
    groups: dict[tuple[bool, bool, float], list[nn.Parameter]] = defaultdict(list)
    for name, parameter in model.network.named_parameters():
        if parameter.requires_grad:
            factor = recipe["backbone_lr_factor"] if within(name, model.backbone) else 1.0
            if recipe["optimizer"] == "musgd" and not within(name, model.backbone) and ".cv3." in name:
                factor *= _CLASS_HEAD_BOOST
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
    optimizer: torch.optim.Optimizer = ultralytics("optim").MuSGD(groups, muon=_MUON_SHARE, sgd=_SGD_SHARE, **settings)
    return optimizer


def build_optimizer(model: Model, recipe: Mapping[str, Any]) -> torch.optim.Optimizer:
    """Its rate is 0 until `apply_rates`. Its state exists already, so that an update cannot run out of memory."""
    optimizer = _fresh_optimizer(model, recipe)
    for parameter in model.network.parameters():
        parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad else None
    # At rate 0 no weight moves, and zeros are where each of these optimizers starts.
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


def condition_gradients(gradients: list[Tensor], scaled_norm: float, loss_scale: float, clip_norm: float) -> bool:
    """Unscales and clips, once, after all micro-batches. `False` if the gradient is not finite."""
    norm = scaled_norm / loss_scale
    if not norm < float("inf"):
        return False
    factor = (min(clip_norm / (norm + 1e-6), 1.0) if clip_norm else 1.0) / loss_scale
    if factor != 1:
        private.scale_all(gradients, factor)
    return True


class WeightAverage:
    """An exponential moving average of weights and running statistics."""

    def __init__(self, network: nn.Module) -> None:
        self.network = copy.deepcopy(network).eval().requires_grad_(False)
        pairs = list(zip(self.network.state_dict().values(), network.state_dict().values(), strict=True))
        self._averaged = _unzip([pair for pair in pairs if pair[0].is_floating_point()])
        self._copied = _unzip([pair for pair in pairs if not pair[0].is_floating_point()])

    def update(self, decay: float) -> None:
        private.lerp_all(*self._averaged, 1 - decay)
        private.copy_all(*self._copied)


def _unzip(pairs: list[tuple[Tensor, Tensor]]) -> tuple[list[Tensor], list[Tensor]]:
    return [first for first, _ in pairs], [second for _, second in pairs]
