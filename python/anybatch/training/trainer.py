"""The engine's `Backend` trait: measure, step, predict and save."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import models
from .._engine import Images, PagerSettings, Plan, Rates, RefusedError
from ..models.detector import Model
from ..models.tdan import Tdan
from ..step.distributed.communicator import Communicator
from ..step.distributed.distributed_step import past_retrying
from ..step.core.batch import Axis
from ..step.devices import Device
from ..step.equivalence import Samples
from ..step.executor import Executor
from ..step.profiling.measuring import Measuring
from ..step.core.precision import computing_at, weight_type
from ..step.profiling.profile import has_live_norms
from ..step.core.terms import Terms
from ..weights import Loaded, load
from . import update, weights
from .clips import Enlarging
from .detections import Detecting
from .inputs import Uploader

# Rounding can change which proposal or anchor a detector picks, so only a mismatch on all of these sets counts.
_SAMPLE_SETS = [[0, 1, 2], [3, 4, 5], [6, 7, 8]]


class _Input(NamedTuple):
    """The executor's `Input`."""

    task: Detecting | Enlarging
    images: Images

    @property
    def size(self) -> int:
        return len(self.images.counts)

    def terms(self, images: Sequence[int], is_cut: bool = False) -> Terms:
        """`images` are consecutive. A probe may ask for more than there are."""
        if images[-1] >= self.size:
            return self._sample_terms(images)
        return self.task.loss(self.images, images[0], images[-1] + 1)

    def _sample_terms(self, seeds: Sequence[int]) -> Terms:
        return self.task.loss(self.images.samples(seeds), 0, len(seeds))

    def spreads(self) -> dict[Axis, float]:
        """Images are padded to their group's size, whatever the micro-batch."""
        return {}

    def samples(self, count: int | None, step: int) -> Samples:
        """Small made-up images, so that the check takes a moment whatever the recipe's size."""
        return Samples(self._sample_terms, _SAMPLE_SETS)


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
        upload = Uploader(device, weight_type(recipe["precision"]), device.memory_format(recipe["precision"]))
        # Made on the CPU in float32, so that a seed gives the same weights on every device and at every precision.
        with torch.random.fork_rng(devices=[]), computing_at("fp32", torch.device("cpu")):
            torch.default_generator.manual_seed(recipe["seed"])
            self._model = model = models.build(recipe)
            self._network = model.network.to(device.torch, upload.dtype)
            is_file = recipe["weights"] not in ("none", "imagenet")
            self.loaded = load(model, recipe["weights"], recipe["classes"]) if is_file else Loaded([], [])
        self._network.to(memory_format=upload.memory_format)
        self._task = Enlarging(model, upload) if isinstance(model, Tdan) else Detecting(model, upload, recipe)
        self._still = _freeze(self._model, recipe["freeze"])
        self._average = update.WeightAverage(self._network) if recipe["ema_decay"] else None
        self._optimizer = update.build_optimizer(self._model, recipe)
        self.executor = Executor(self._network, device, communicator)
        self._measuring: Measuring | None = None
        self._stand_ins: list[Tensor] = []

    def _set_training_mode(self) -> None:
        self._network.train()
        for module in self._still:
            module.eval()

    def _passes(self) -> Measuring:
        """It lasts until a plan is adopted."""
        self._set_training_mode()
        if self._measuring is None:
            self._optimizer.zero_grad()
            self._measuring = Measuring(self.executor.runner)
            # A group that is split keeps its own gradient beside the batch's.
            if self._recipe["group"] < self._recipe["batch"] and not has_live_norms(self._network):
                self._stand_ins = [torch.ones_like(each) for each in self._network.parameters() if each.requires_grad]
        return self._measuring

    def profile(self, images: Images, training: bool, settings: PagerSettings) -> str:
        batch = _Input(self._task, images)
        if not training:
            # An untrained model is sure of nothing, but a trained one may fill every place.
            return self._passes().profile_inference(partial(self.predict, images, True), batch.size, settings)
        with self._precision(), torch.enable_grad():
            return self._passes().profile(batch.terms, batch.size, settings)

    def time(self, images: Images, plan: Plan) -> float:
        with self._precision(), torch.enable_grad():
            return self._passes().time(_Input(self._task, images).terms, len(images.counts), plan)

    def adopt(self, plan: Plan) -> None:
        if self._measuring:
            self._measuring.close()
        self._measuring, self._stand_ins = None, []
        self.executor.adopt(plan)

    def differentiate(self, images: Images, loss_scale: float) -> tuple[dict[str, float], bool]:
        """The batch's terms, and whether its gradient is finite. One that is not changes nothing."""
        scale, finite = loss_scale * (self._recipe["batch"] if self._model.scales_with_batch else 1), False
        self._optimizer.zero_grad()
        self._set_training_mode()
        with self._precision(), torch.enable_grad():
            terms, snapshot = self.executor.attempt(_Input(self._task, images), scale)
        try:
            with past_retrying() if self._communicator else nullcontext():
                gradients = [each.grad for each in self._network.parameters() if each.grad is not None]
                # The step's one wait for the device.
                norm, *values = torch.stack([nn.utils.get_total_norm(gradients), *terms.values()]).tolist()
                finite = update.condition_gradients(gradients, norm, loss_scale, self._recipe["clip_norm"])
        finally:
            if not finite:
                snapshot.restore()
        return dict(zip(terms, values, strict=True)), finite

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
        self._optimizer.zero_grad()
        self._set_training_mode()
        return self.executor.distributed.seconds() if self.executor.distributed else (0.0, 0.0)

    def divide(self, shares: Sequence[int]) -> None:
        self.executor.divide(shares, self._recipe["group"])
