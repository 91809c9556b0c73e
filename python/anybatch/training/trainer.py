"""The engine's `Backend` trait: measure, step, predict and save."""

from __future__ import annotations

import json
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from .. import models
from .._engine import Images, Pager, PagerSettings, Rates, RefusedError
from ..models.detector import Detector, Target
from ..step.device import Device
from ..step.paging import Paging
from ..step.runner import Layout, Runner, Span, paged
from ..step.statistics import Statistics
from ..step.terms import Terms
from . import update, weights
from .precision import computing_at, weight_type

# The most boxes of one image that go on to suppression, as in Ultralytics.
_CANDIDATES = 30_000

Candidates = tuple[NDArray[np.float32], NDArray[np.float32], NDArray[np.int64]]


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
        self._recipe: dict[str, Any] = json.loads(recipe_json)
        self._device, self._dtype = device, weight_type(self._recipe["precision"])
        self._precision = partial(computing_at, self._recipe["precision"], device.torch)
        # Made on the CPU in float32, so that a seed gives the same weights on every device and at every precision.
        with torch.random.fork_rng(devices=[]), computing_at("fp32", torch.device("cpu")):
            torch.default_generator.manual_seed(self._recipe["seed"])
            self._detector = models.build(self._recipe["model"], len(self._recipe["classes"]), self._recipe["loss"])
        self._network = self._detector.network.to(device.torch, self._dtype)
        source = self._recipe["weights"]
        self.fresh_tensors = [] if source == "none" else weights.load(self._network, source)
        self._still = _freeze(self._detector, self._recipe["freeze"])
        self._average = update.WeightAverage(self._network) if self._recipe["ema_decay"] else None
        self._optimizer = update.build_optimizer(self._detector, self._recipe)
        self._runner = Runner(self._network, device)
        self._paging: Paging | None = None
        self._stand_in: torch.optim.Optimizer | None = None

    def _images(self, images: Images, start: int, stop: int) -> Tensor:
        # Bytes travel to the device, and become floats there. On a CPU, float32 BatchNorm in the channels-last
        # layout is too coarse for an exact step: its gradient is off by 4e-3.
        pixels = torch.from_numpy(images.pixels[start:stop]).to(self._device.torch)
        return pixels.permute(0, 3, 1, 2).to(self._dtype, memory_format=torch.contiguous_format)

    def _loss(self, images: Images, start: int, stop: int) -> Terms:
        first, counts = sum(images.counts[:start]), images.counts[start:stop]
        objects = slice(first, first + sum(counts))
        boxes = torch.from_numpy(images.boxes[objects]).to(self._device.torch, self._dtype).split(counts)
        labels = torch.from_numpy(images.labels[objects]).to(self._device.torch).split(counts)
        return self._detector.loss(self._images(images, start, stop), list(map(Target, boxes, labels)))

    def _start_step(self) -> Statistics:
        self._network.train()
        for module in self._still:
            module.eval()
        return Statistics(self._network)

    def _backward(self, images: Images, layout: Layout, scale: float, statistics: Statistics) -> dict[str, Tensor]:
        with self._precision(), torch.enable_grad():
            return self._runner.backward(partial(self._loss, images), layout, scale, statistics)

    def probe(self, images: Images, training: bool, settings: PagerSettings) -> Pager:
        paging = Paging(self._device, settings)
        if not training:
            with paged(paging):
                self._candidates(images)
            return paging.pager
        if self._stand_in is None:
            # Gradients and an optimizer's state must be in memory to be measured. At rate 0 no weight moves.
            self._stand_in = update.build_optimizer(self._detector, self._recipe)
            for parameter in self._network.parameters():
                parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad else None
            self._stand_in.step()
        statistics = self._start_step()
        self._backward(images, Layout([[(0, 1)]], paging, always_meet=True), 1.0, statistics)
        statistics.rewind()
        return paging.pager

    def adopt(self, settings: PagerSettings | None) -> None:
        self._stand_in = None
        self._paging = Paging(self._device, settings) if settings else None

    def step(self, images: Images, groups: list[list[Span]], rates: Rates) -> tuple[dict[str, float], bool]:
        """The batch's terms, and whether it made an update. A gradient that is not finite changes nothing."""
        self._optimizer.zero_grad()
        statistics = self._start_step()
        scale = rates.loss_scale * (len(images.counts) if self._detector.scales_with_batch else 1)
        terms = self._backward(images, Layout(groups, self._paging), scale, statistics)
        finite = update.condition_gradients(self._network, rates.loss_scale, self._recipe["clip_norm"])
        if finite:
            update.apply_rates(self._optimizer, rates)
            self._optimizer.step()
            if self._average:
                self._average.update(rates.ema_decay)
        else:
            statistics.rewind()
        return {name: float(value) for name, value in terms.items()}, finite

    def _final_network(self) -> nn.Module:
        return self._average.network if self._average else self._network

    def _candidates(self, images: Images) -> list[tuple[Tensor, Tensor, Tensor]]:
        # Boxes decoded in half precision would be pixels out, so evaluation never uses autocast.
        with self._precision(), torch.autocast(self._device.torch.type, enabled=False), torch.no_grad():
            pixels = self._images(images, 0, len(images.counts))
            boxes, scores = self._detector.predict(self._final_network().eval(), pixels)
            classes = scores.shape[2]
            best, places = scores.flatten(1).topk(min(_CANDIDATES, scores[0].numel()))
            kept = best > self._recipe["eval"]["conf"]
            return [
                (image_boxes[at[keep] // classes].float().cpu(), score[keep].float().cpu(), at[keep].cpu() % classes)
                for image_boxes, score, at, keep in zip(boxes, best, places, kept, strict=True)
            ]

    def predict(self, images: Images) -> list[Candidates]:
        """Each image's boxes, scores and classes, best first, before suppression."""
        return [(boxes.numpy(), scores.numpy(), classes.numpy()) for boxes, scores, classes in self._candidates(images)]

    def save(self, path: str) -> None:
        weights.save(self._final_network(), path)
