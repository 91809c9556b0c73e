"""The engine's `Backend` trait: measure, step, predict and save."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .. import models
from .._engine import Images, PagerSettings, Plan, Rates, RefusedError
from ..models.detector import Model
from ..models.tdan import Tdan
from ..ranks.communicator import Communicator
from ..ranks.distributed_step import DistributedStep, RetryError, past_retrying
from ..step.device import Device
from ..step.gradients import Gradients
from ..step.paging import Paging
from ..step.precision import computing_at, weight_type
from ..step.profile import Findings, has_live_norms, survey
from ..step.runner import Layout, Runner, Values, paged
from ..step.statistics import Statistics
from ..weights import Loaded, load
from . import update, weights
from .clips import Enlarging
from .detections import Detecting


def _freeze(model: Model, patterns: Sequence[str]) -> list[nn.Module]:
    """Returns the modules whose statistics must stay as they are."""
    modules = dict(model.network.named_modules())
    frozen = []
    for pattern in patterns:
        names = [pattern] if pattern != "backbone" else model.backbone
        if pattern.isdigit() and "model" in modules:
            names = [f"model.{index}" for index in range(int(pattern))]
        if unknown := [name for name in names if name not in modules]:
            example = model.backbone[0]
            raise RefusedError(
                f"--freeze {pattern}: there is no layer `{unknown[0]}`; give `backbone`, or a name like `{example}`"
            )
        frozen += [modules[name].requires_grad_(False) for name in names]
    if not any(parameter.requires_grad for parameter in model.network.parameters()):
        raise RefusedError(f"--freeze {' '.join(patterns)} leaves nothing to train; freeze fewer layers")
    return frozen if model.freezes_statistics else []


class Trainer:
    def __init__(self, recipe_json: str, device: Device, communicator: Communicator | None) -> None:
        recipe: dict[str, Any] = json.loads(recipe_json)
        self._recipe, self._device, self._communicator = recipe, device, communicator
        self._precision = partial(computing_at, recipe["precision"], device.torch)
        self._like = torch.empty(0, device=device.torch, dtype=weight_type(recipe["precision"]))
        # Made on the CPU in float32, so that a seed gives the same weights on every device and at every precision.
        with torch.random.fork_rng(devices=[]), computing_at("fp32", torch.device("cpu")):
            torch.default_generator.manual_seed(recipe["seed"])
            self._model = model = models.build(recipe)
            self._network = model.network.to(self._like)
            is_file = recipe["weights"] not in ("none", "imagenet")
            self.loaded = load(model, recipe["weights"], recipe["classes"]) if is_file else Loaded([], [])
        self._task = Enlarging(model, self._like) if isinstance(model, Tdan) else Detecting(model, self._like, recipe)
        self._still = _freeze(self._model, recipe["freeze"])
        self._average = update.WeightAverage(self._network) if recipe["ema_decay"] else None
        self._optimizer = update.build_optimizer(self._model, recipe)
        self._runner = Runner(self._network, device)
        self._distributed = DistributedStep(communicator, self._runner) if communicator else None
        self._layout = Layout(recipe["group"], recipe["group"])
        self._stand_ins: list[Tensor] = []

    def _start_step(self) -> tuple[Statistics, Gradients]:
        self._optimizer.zero_grad()
        self._network.train()
        for module in self._still:
            module.eval()
        return Statistics(self._network), Gradients(self._network.parameters(), complete=True)

    def probe(self, images: Images, training: bool, settings: PagerSettings) -> Findings:
        if not training:
            with paged(paging := Paging(self._device, settings)):
                # An untrained model is sure of nothing, but a trained one may fill every place.
                self.predict(images, fills_every_place=True)
            return Findings(paging.pager)
        statistics, gradients = self._start_step()
        trained = [parameter for parameter in self._network.parameters() if parameter.requires_grad]
        # Gradients count as memory that every step needs. A group that is split keeps its own beside the batch's.
        for parameter in trained:
            parameter.grad = torch.zeros_like(parameter)
        if self._recipe["group"] < self._recipe["batch"] and not has_live_norms(self._network):
            self._stand_ins = self._stand_ins or [torch.ones_like(parameter) for parameter in trained]
        with self._precision(), torch.enable_grad():
            findings = survey(self._runner, partial(self._task.loss, images), len(images.counts), settings, gradients)
        statistics.rewind()
        return findings

    def adopt(self, plan: Plan) -> None:
        self._stand_ins, self._layout = [], Layout.of(plan, self._device)

    def _backward(self, images: Images, scale: float) -> tuple[Values, Statistics]:
        loss = partial(self._task.loss, images)
        while True:
            statistics, gradients = self._start_step()
            with suppress(RetryError), self._precision(), torch.enable_grad():
                if self._distributed:
                    return self._distributed.backward(loss, self._layout, gradients, scale), statistics
                return self._runner.backward(loss, len(images.counts), self._layout, gradients, scale), statistics

    def differentiate(self, images: Images, loss_scale: float) -> tuple[dict[str, float], bool]:
        """The batch's terms, and whether its gradient is finite. One that is not changes nothing."""
        scale, finite = loss_scale * (self._recipe["batch"] if self._model.scales_with_batch else 1), False
        terms, statistics = self._backward(images, scale)
        try:
            with past_retrying() if self._distributed else nullcontext():
                finite = update.condition_gradients(self._network, loss_scale, self._recipe["clip_norm"])
        finally:
            if not finite:
                statistics.rewind()
        return {name: float(value) for name, value in terms.items()}, finite

    def update(self, rates: Rates) -> None:
        update.apply_rates(self._optimizer, rates)
        self._optimizer.step()
        if self._average:
            self._average.update(rates.ema_decay)

    def _final_network(self) -> nn.Module:
        return self._average.network if self._average else self._network

    def predict(self, images: Images, fills_every_place: bool = False) -> list[object]:
        # Boxes decoded in half precision would be pixels out, so evaluation never uses autocast.
        with self._precision(), torch.autocast(self._device.torch.type, enabled=False), torch.no_grad():
            return list(self._task.predict(self._final_network().eval(), images, fills_every_place))

    def save(self, path: str) -> None:
        weights.save(self._final_network().state_dict(), path, self._recipe["classes"])

    def _state(self) -> dict[str, dict[str, Tensor]]:
        """All that a step changes, in sections no larger than the weights, since a file is made in memory."""
        sections = {"network": self._network.state_dict()}
        if self._average:
            sections["average"] = self._average.network.state_dict()
        for name, parameter in self._network.named_parameters():
            for key, value in self._optimizer.state.get(parameter, {}).items():
                sections.setdefault(f"optimizer-{key}", {})[name] = value
        return sections

    def save_state(self, folder: str) -> None:
        for name, tensors in self._state().items():
            weights.save(tensors, os.path.join(folder, f"{name}.safetensors"))

    def load_state(self, folder: str) -> None:
        for name, tensors in self._state().items():
            weights.restore(tensors, os.path.join(folder, f"{name}.safetensors"))

    def exchange(self, message: bytes) -> list[bytes]:
        return self._communicator.exchange(message) if self._communicator else [message]

    def follow_leader(self) -> None:
        if self._communicator:
            self._communicator.follow_leader(
                tensor for section in self._state().values() for tensor in section.values()
            )

    def link_seconds(self) -> tuple[float, float]:
        self._start_step()
        return self._distributed.seconds() if self._distributed else (0.0, 0.0)

    def divide(self, shares: Sequence[int]) -> None:
        if self._distributed:
            self._distributed.divide(shares, self._recipe["group"])
