"""Measures one of `anybatch doctor`'s checks. The engine chooses them and judges the figures."""

from __future__ import annotations

import platform
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..step.core.precision import computing_at, weight_type
from ..step.core.terms import Mean
from ..step.step import Step
from .measure import Record, describe, distance, from_rest, record
from .network import Network, images_of, total_loss
from .peak import Meter


class Case(NamedTuple):
    """What a check has in common with the plain step that it is compared with."""

    precision: str
    channels_last: bool
    frozen_norm: bool
    batch: int
    side: int
    width: int
    steps: int


def _loss(network: nn.Module, images: Tensor) -> Mean:
    return Mean(total_loss(network, images), len(images))


class Checks:
    def __init__(self, where: torch.device, meter: Meter) -> None:
        self._where, self._meter = where, meter
        self._references: dict[Case, Record] = {}
        self._is_warm = False

    def environment(self) -> dict[str, object]:
        is_gpu = self._where.type == "cuda"
        has_bf16 = not is_gpu or torch.cuda.is_bf16_supported(including_emulation=False)
        software = {"python": platform.python_version(), "torch": torch.__version__}
        gpu = None
        if is_gpu:
            card = torch.cuda.get_device_properties(self._where)
            gpu = {"name": f"{card.name} (sm_{card.major}{card.minor})", "total_bytes": card.total_memory}
            software |= {"cuda": torch.version.cuda or "none", "cudnn": str(torch.backends.cudnn.version())}
        return {
            "gpu": gpu,
            "threads": torch.get_num_threads(),
            "platform": platform.platform(),
            "versions": software,
            "precisions": ["fp64", "fp32", *["bf16"] * has_bf16, "fp16"],
            "memory_source": self._meter.source,
        }

    def _build(self, case: Case) -> tuple[nn.Module, list[Tensor]]:
        """Each step has other images, so that a tensor left over from the step before gives a wrong result."""
        torch.manual_seed(0)
        layout = torch.channels_last if case.channels_last else torch.contiguous_format
        place: dict[str, Any] = {"device": self._where, "dtype": weight_type(case.precision), "memory_format": layout}
        batches = [images_of(seed, case.batch, case.side).to(**place) for seed in range(case.steps)]
        return Network(case.width).to(**place).train(not case.frozen_norm), batches

    def _run(self, case: Case, network: nn.Module, batches: list[Tensor], step: Step | None) -> Record:
        def run(images: Tensor) -> None:
            with computing_at(case.precision, self._where):
                if step:
                    step(images)
                    return
                loss = total_loss(network, images) / len(images)
            # Backward runs outside autocast, but still without TF32.
            with computing_at("fp32", self._where):
                loss.backward()

        return record(network, [partial(run, images) for images in batches], self._meter)

    def _fixed_bytes(self, case: Case) -> int:
        """What the planner counts for a step on two small images. A GPU's driver may not say what is this process's."""
        network, (images, *_) = self._build(case._replace(batch=2, side=16))
        step = Step(network, _loss, strategy="whole")
        with computing_at(case.precision, self._where):
            step(images)
        assert step.plan is not None
        return step.plan.peak_bytes

    def _warm_up(self, case: Case) -> None:
        """Imports what `Step` imports on first use, which would otherwise count as the first check's memory."""
        if not self._is_warm:
            self._is_warm = True
            self._fixed_bytes(case)

    def _reference(self, case: Case) -> Record:
        exact = case._replace(precision="fp64", channels_last=False)
        if exact not in self._references:
            self._references[exact] = self._run(exact, *self._build(exact), None)
        return self._references[exact]

    def measure(self, case: dict[str, Any], options: dict[str, Any] | None) -> dict[str, object]:
        """`options` are `Step`'s keywords, but `room` is a budget beyond what is in use. `None` is the plain step."""
        own = Case(**case)
        self._warm_up(own)
        reference = self._reference(own)
        if not options:
            # Kernels that load for these shapes stay loaded, and are no part of any step's memory.
            self._run(own, *self._build(own._replace(batch=2, steps=2)), None)
        network, batches = self._build(own)
        with from_rest(self._where, self._meter) as resting:
            budget = None
            if options and (room := options.pop("room", None)):
                budget = self._fixed_bytes(own) + room
            step = Step(network, _loss, memory=budget, **options) if options else None
            found = self._run(own, network, batches, step)
            plan = describe(step) if step else None
            del step
        return {
            "gradient_error": distance(found.gradients, reference.gradients),
            "statistics_error": distance(found.statistics, reference.statistics),
            "seconds": found.seconds,
            "resting_bytes": resting,
            "peak_bytes": found.peak_bytes,
            "budget_bytes": budget if self._meter.is_own else None,
            "written_bytes": found.written_bytes,
            "plan": plan,
        }
