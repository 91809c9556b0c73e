"""Takes a step by a plan, for both `train` and `Step`: it checks, runs, and on failure rolls back.

The engine's `ActivePlan` calls `attempt`, and replans when that runs out of memory or finds cutting inexact.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

from torch import nn

from .._engine import InexactError, Plan
from .core.terms import Terms
from .cutting import Cutting, Input
from .devices import Device
from .distributed.communicator import Communicator
from .distributed.distributed_step import DistributedStep
from .micro_batching.draws import UnkeyedError
from .micro_batching.micro_batches import DivergedError, RetryError
from .micro_batching.watch import UserWatch
from .state.gradients import Gradients
from .state.snapshot import Snapshot
from .strategies.group import Values
from .strategies.runner import Runner

# Libraries load their kernels during a plan's first steps.
_STEPS_THAT_LOAD = 2


class Executor:
    def __init__(
        self, model: nn.Module, device: Device, communicator: Communicator | None, user_loss: object = None
    ) -> None:
        """A `user_loss`, unlike one of ours, may have parameters and state outside `model`, and may change."""
        self.model, self.device, self.runner = model, device, Runner(model, device, user_loss)
        self.distributed = DistributedStep(communicator, self.runner) if communicator else None
        self._trained = [each for each in model.parameters() if each.requires_grad]
        self.plan = Plan._of(1, 1)
        # Whether other ranks have images of a group of this one's.
        self.shared = False
        # Both are by whether the network alone is cut. An obstacle is why that is inexact, once a step has shown it.
        self.obstacles: dict[bool, str] = {}
        self.notes: set[str] = set()
        self._cuttings = {gathers: Cutting(self.runner, self.notes.add) for gathers in (False, True)}
        self._steps = self._adopted_at = 0

    def adopt(self, plan: Plan) -> None:
        self.plan, self._adopted_at = plan, self._steps

    def divide(self, shares: Sequence[int], group: int) -> None:
        """From now on, each rank has the next `shares[rank]` images of a batch."""
        self.shared = self.distributed is not None and self.distributed.divide(shares, group)

    def _run(self, batch: Input, snapshot: Snapshot, gradients: Gradients, scale: float) -> Values:
        plan, runner, cutting = self.plan, self.runner, self._cuttings[bool(self.plan.network)]
        is_cut = batch.size > 0 and (
            self.shared or plan.micro_batch < min(plan.group, batch.size) or bool(plan.network)
        )

        def loss(start: int, stop: int) -> Terms:
            return batch.terms(range(start, stop), is_cut and not plan.network)

        with ExitStack() as stack:
            if is_cut:
                cutting.check(batch, plan, self._steps)
                stack.enter_context(runner.drawing(partial(cutting.draws, plan, self.shared)))
            if is_cut and snapshot.reachable:
                watch = UserWatch(self.model, runner.user_loss, self.device, snapshot.reachable, cutting.observe)
                stack.enter_context(runner.watched_by(watch))
            try:
                if self.distributed:
                    return self.distributed.backward(loss, plan, gradients, scale)
                return runner.backward(loss, batch.size, plan, gradients, scale)
            except UnkeyedError:
                cutting.give_up_keys("the model draws differently from step to step")
                raise

    def attempt(self, batch: Input, scale: float = 1.0) -> tuple[Values, Snapshot]:
        """Adds `scale` times the batch's gradient to `.grad`. If it fails, it has changed nothing.

        Returns the terms, and a snapshot that undoes all but the gradient.
        """
        while True:
            snapshot = self.runner.snapshot()
            gradients = Gradients(self._trained, complete=self.runner.user_loss is None)
            try:
                values = self._run(batch, snapshot, gradients, scale)
            except BaseException as error:
                gradients.undo()
                snapshot.restore(tallies_too=isinstance(error, (RetryError, DivergedError)))
                if isinstance(error, RetryError):
                    continue
                if isinstance(error, DivergedError):
                    self.obstacles[bool(self.plan.network)] = str(error)
                    raise InexactError(str(error)) from None
                raise
            gradients.keep()
            self._steps += 1
            if self._steps <= self._adopted_at + _STEPS_THAT_LOAD:
                self.device.note_libraries()
            return values, snapshot
