"""Measures the demo's comparison: one step of its model on its scenes, plainly and within a budget."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn

from .. import models
from .._engine import out_of_memory
from ..loader import Loader
from ..models.base.detector import Detector, Target
from ..step.core.precision import computing_at
from ..step.core.terms import Terms
from ..step.step import Step
from .measure import describe, distance, from_rest, gradients_of
from .peak import Meter


def _use_silu(network: nn.Module) -> None:
    """With ReLU, a value within rounding of zero keeps or loses its whole gradient, and two exact steps can differ."""
    for parent in list(network.modules()):
        for name, child in parent.named_children():
            if isinstance(child, nn.ReLU):
                parent.add_module(name, nn.SiLU())


class Comparison:
    """Call `plain` first. The others use its model, its images and its gradient."""

    def __init__(self, where: torch.device, meter: Meter) -> None:
        self._where, self._meter = where, meter

    def _load(self, recipe: dict[str, Any], data: str, batch: int, side: int) -> None:
        torch.manual_seed(recipe["seed"])
        detector = models.build(recipe)
        assert isinstance(detector, Detector)
        _use_silu(detector)
        self._detector, self._network = detector, detector.saved_module().to(self._where)
        scenes = next(iter(Loader(data, batch=batch, imgsz=(side, side), cache=False, pin_memory=False)))
        self._images = scenes.images.contiguous().to(self._where)
        self._targets = [
            Target(boxes.to(self._where), labels.to(self._where), size, key)
            for boxes, labels, size, key in zip(scenes.boxes, scenes.labels, scenes.sizes, scenes.indices, strict=True)
        ]

    def _loss(self, _: nn.Module, images: Tensor, targets: list[Target]) -> Terms:
        return cast("Terms", self._detector.loss(images.float(), targets))

    def _plain_step(self, images: Tensor, targets: list[Target]) -> None:
        terms = self._loss(self._network, images, targets).values()
        torch.stack([term.total / term.count for term in terms]).sum().backward()

    def _run(self, step: Callable[[Tensor, list[Target]], object], images: int | None = None) -> None:
        # The gradients stay allocated, so that they count as memory at rest and not as activations.
        self._network.zero_grad(set_to_none=False)
        with computing_at("fp32", self._where):
            step(self._images[:images], self._targets[:images])

    def _whole_gradient(self) -> Tensor:
        return torch.cat([each.flatten() for each in gradients_of(self._network)])

    def plain(self, recipe: dict[str, Any], data: str, batch: int, side: int) -> dict[str, object]:
        """The plain step with no limit."""
        self._load(recipe, data, batch, side)
        # What PyTorch and `Step` load on first use counts as memory at rest too.
        self._run(self._plain_step, images=2)
        self._run(Step(self._network, self._loss, strategy="whole"), images=2)
        with from_rest(self._where, self._meter), self._meter.watching():
            self._run(self._plain_step)
        self._gradient = self._whole_gradient()
        with from_rest(self._where, self._meter) as resting:
            return {"resting_bytes": resting, "peak_bytes": self._meter.peak}

    def plain_within(self, budget: int) -> dict[str, object]:
        """The plain step under a limit that the kernel or CUDA's allocator enforces. The error is `None` if it fits."""
        try:
            with self._meter.limited_to(budget):
                self._run(self._plain_step)
        except (RuntimeError, MemoryError) as error:
            if (cause := out_of_memory(error)) is None:
                raise
            return {"error": cause}
        return {"error": None}

    def step_within(self, budget: int) -> dict[str, object]:
        """The peak includes planning."""
        step = Step(self._network, self._loss, memory=budget)
        with from_rest(self._where, self._meter), self._meter.watching():
            self._run(step)
        error = distance([self._whole_gradient()], [self._gradient])
        return {"peak_bytes": self._meter.peak, "gradient_error": error, "plan": describe(step)}
