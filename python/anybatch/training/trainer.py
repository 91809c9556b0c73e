"""The engine's `Backend` trait: measure, step, predict and save."""

from __future__ import annotations

import json
from collections.abc import Sequence
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from .. import models
from .._engine import Images, PagerSettings, Plan, Rates, RefusedError
from ..models.detector import Detector
from ..step.device import Device
from ..step.gradients import Gradients
from ..step.paging import Paging
from ..step.precision import computing_at, weight_type
from ..step.runner import Layout, Runner, paged
from ..step.statistics import Statistics
from ..step.survey import Findings, has_live_norms, survey
from ..step.terms import Terms
from . import update, weights
from .detections import Detections, detections_of
from .inputs import pixels_of, targets_of


def _freeze(detector: Detector, patterns: Sequence[str]) -> list[nn.Module]:
    """Returns the modules whose statistics must stay as they are."""
    modules = dict(detector.network.named_modules())
    frozen = []
    for pattern in patterns:
        names = [pattern] if pattern != "backbone" else detector.backbone
        if pattern.isdigit() and "model" in modules:
            names = [f"model.{index}" for index in range(int(pattern))]
        if unknown := [name for name in names if name not in modules]:
            example = detector.backbone[0]
            raise RefusedError(
                f"--freeze {pattern}: there is no layer `{unknown[0]}`; give `backbone`, or a name like `{example}`"
            )
        frozen += [modules[name].requires_grad_(False) for name in names]
    if not any(parameter.requires_grad for parameter in detector.network.parameters()):
        raise RefusedError(f"--freeze {' '.join(patterns)} leaves nothing to train; freeze fewer layers")
    return frozen if detector.freezes_statistics else []


class Trainer:
    def __init__(self, recipe_json: str, device: Device) -> None:
        recipe: dict[str, Any] = json.loads(recipe_json)
        self._recipe, self._device = recipe, device
        self._precision = partial(computing_at, recipe["precision"], device.torch)
        self._like = torch.empty(0, device=device.torch, dtype=weight_type(recipe["precision"]))
        # Made on the CPU in float32, so that a seed gives the same weights on every device and at every precision.
        with torch.random.fork_rng(devices=[]), computing_at("fp32", torch.device("cpu")):
            torch.default_generator.manual_seed(recipe["seed"])
            self._detector = models.build(recipe)
        self._network = self._detector.network.to(self._like)
        is_file = recipe["weights"] not in ("none", "imagenet")
        self.fresh_tensors = weights.load(self._network, recipe["weights"]) if is_file else []
        self._still = _freeze(self._detector, recipe["freeze"])
        self._average = update.WeightAverage(self._network) if recipe["ema_decay"] else None
        self._optimizer = update.build_optimizer(self._detector, recipe)
        self._runner = Runner(self._network, device)
        self._layout = Layout(recipe["group"], recipe["group"])
        self._stand_ins: list[Tensor] = []

    def _loss(self, images: Images, start: int, stop: int) -> Terms:
        # Padding belongs to the group: a micro-batch padded by itself would see other anchors and other borders.
        first = start - start % self._recipe["group"]
        pixels = pixels_of(images, start, stop, images.extent(first, first + self._recipe["group"]), self._like)
        return self._detector.loss(pixels, targets_of(images, start, stop, self._like))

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
                self.predict(images, conf=-1.0)
            return Findings(paging.pager)
        statistics, gradients = self._start_step()
        trained = [parameter for parameter in self._network.parameters() if parameter.requires_grad]
        # Gradients count as memory that every step needs. A group that is split keeps its own beside the batch's.
        for parameter in trained:
            parameter.grad = torch.zeros_like(parameter)
        if self._recipe["group"] < self._recipe["batch"] and not has_live_norms(self._network):
            self._stand_ins = self._stand_ins or [torch.ones_like(parameter) for parameter in trained]
        with self._precision(), torch.enable_grad():
            findings = survey(self._runner, partial(self._loss, images), len(images.counts), settings, gradients)
        statistics.rewind()
        return findings

    def adopt(self, plan: Plan) -> None:
        self._stand_ins, self._layout = [], Layout.of(plan, self._device)

    def differentiate(self, images: Images, loss_scale: float) -> tuple[dict[str, float], bool]:
        """The batch's terms, and whether its gradient is finite. One that is not changes nothing."""
        (statistics, gradients), batch = self._start_step(), len(images.counts)
        scale, finite = loss_scale * (batch if self._detector.scales_with_batch else 1), False
        try:
            with self._precision(), torch.enable_grad():
                terms = self._runner.backward(partial(self._loss, images), batch, self._layout, gradients, scale)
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

    def predict(self, images: Images, **overrides: float) -> list[Detections]:
        network, found = self._final_network().eval(), list[Detections]()
        # No image is padded for another's sake, so the scores do not depend on how many are predicted at once.
        for extent, run in groupby(range(len(images.counts)), lambda image: images.extent(image, image + 1)):
            alike = list(run)
            start, stop = alike[0], alike[-1] + 1
            # Boxes decoded in half precision would be pixels out, so evaluation never uses autocast.
            with self._precision(), torch.autocast(self._device.torch.type, enabled=False), torch.no_grad():
                pixels = pixels_of(images, start, stop, extent, self._like)
                candidates = self._detector.predict(network, pixels, images.sizes[start:stop])
                found += detections_of(candidates, **self._recipe["eval"] | overrides)
            del pixels, candidates
        return found

    def save(self, path: str) -> None:
        weights.save(self._final_network(), path)
