"""Takes a step by a plan, for both `train` and `Step`: it checks, runs, and on failure rolls back.

The engine's `ActivePlan` calls `attempt`, and replans when that runs out of memory or finds cutting inexact.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Protocol

from torch import nn

from .._engine import InexactError, Plan, out_of_memory
from ..ranks.communicator import Communicator
from ..ranks.distributed_step import DistributedStep, RetryError
from .batch import Axis
from .devices import Device
from .equivalence import EquivalenceCheck, Samples
from .gradients import Gradients
from .group import Values
from .micro_batches import DivergedError
from .runner import Runner
from .snapshot import Snapshot
from .terms import Terms

# A spread of sizes may grow by this factor before cutting is checked again.
_LEEWAY = 1.1
# Cutting is checked again, on other images, whenever the number of steps has grown by this factor.
_CHECK_SPACING = 8
# Libraries load their kernels during a plan's first steps.
_STEPS_THAT_LOAD = 2


class Input(Protocol):
    """This rank's part of a batch, with its loss."""

    @property
    def size(self) -> int: ...

    def terms(self, images: Sequence[int], is_cut: bool) -> Terms: ...

    def spreads(self) -> dict[Axis, float]:
        """How many times longer the longest image is than the shortest, along each axis where they differ."""

    def samples(self, count: int | None, step: int) -> Samples | str:
        """What to check cutting on, or why there is nothing. `count` images of the batch's own size would fit."""


class Executor:
    def __init__(self, model: nn.Module, device: Device, communicator: Communicator | None, owns_loss: bool) -> None:
        """Unless it `owns_loss`, the loss may have parameters outside `model`, and may change from step to step."""
        self.model, self.device, self.runner = model, device, Runner(model, device)
        self.distributed = DistributedStep(communicator, self.runner) if communicator else None
        self._trained, self._owns_loss = [each for each in model.parameters() if each.requires_grad], owns_loss
        self.plan = Plan._of(1, 1)
        # Whether other ranks have images of a group of this one's.
        self.shared = False
        # Why a group cannot be cut, once a step has shown it.
        self.obstacle: str | None = None
        self.notes: set[str] = set()
        self._steps = self._adopted_at = self._next_check = 0
        # How ragged the images were that cutting has been checked on.
        self._spreads: dict[Axis, float] = {}

    def adopt(self, plan: Plan) -> None:
        self.plan, self._adopted_at = plan, self._steps

    def divide(self, shares: Sequence[int], group: int) -> None:
        """From now on, each rank has the next `shares[rank]` images of a batch."""
        self.shared = self.distributed is not None and self.distributed.divide(shares, group)

    def _has_checked(self, batch: Input) -> bool:
        """False if the check should be tried again on the next batch."""
        count, settings = self.plan._check
        samples = batch.samples(count, self._steps)
        try:
            if not isinstance(samples, str):
                return EquivalenceCheck(self.runner, samples, settings, self.plan.sync_batch_norm).passes()
        except Exception as error:
            if out_of_memory(error) is None:
                raise
            # No smaller plan would make room for the check.
            samples = "the check ran out of memory"
        self.notes.add(f"Cutting could not be checked, since {samples}; Mean is taken on trust")
        return True

    def _check_cutting(self, batch: Input) -> None:
        """Raises `DivergedError` if cutting would be inexact."""
        spreads = batch.spreads()
        is_more_ragged = any(spread > self._spreads.get(axis, 0) * _LEEWAY for axis, spread in spreads.items())
        if self._steps < self._next_check and not is_more_ragged:
            return
        if not self._has_checked(batch):
            return
        self._next_check = sys.maxsize if self._owns_loss else (self._steps + 1) * _CHECK_SPACING - 1
        self._spreads |= {axis: max(spread, self._spreads.get(axis, 0)) for axis, spread in spreads.items()}

    def _run(self, batch: Input, gradients: Gradients, scale: float) -> Values:
        is_cut = batch.size > 0 and (self.shared or self.plan.micro_batch < min(self.plan.group, batch.size))

        def loss(start: int, stop: int) -> Terms:
            return batch.terms(range(start, stop), is_cut)

        if is_cut:
            self._check_cutting(batch)
        if self.distributed:
            return self.distributed.backward(loss, self.plan, gradients, scale)
        return self.runner.backward(loss, batch.size, self.plan, gradients, scale)

    def attempt(self, batch: Input, scale: float = 1.0) -> tuple[Values, Snapshot]:
        """Adds `scale` times the batch's gradient to `.grad`. If it fails, it has changed nothing.

        Returns the terms, and a snapshot that undoes all but the gradient.
        """
        while True:
            snapshot = Snapshot(self.model, self.device)
            gradients = Gradients(self._trained, complete=self._owns_loss)
            try:
                values = self._run(batch, gradients, scale)
            except BaseException as error:
                gradients.undo()
                snapshot.restore()
                if isinstance(error, RetryError):
                    continue
                if isinstance(error, DivergedError):
                    self.obstacle = str(error)
                    raise InexactError(self.obstacle) from None
                raise
            gradients.keep()
            self._steps += 1
            if self._steps <= self._adopted_at + _STEPS_THAT_LOAD:
                self.device.note_libraries()
            return values, snapshot
