"""The step alone, around a user's own model, loop and optimizer."""

from __future__ import annotations

import os
import warnings
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from .._engine import ActivePlan, AnybatchError, PagerSettings, Placement, Plan, RefusedError, out_of_memory
from ..ranks.communicator import Communicator, rank_and_count
from ..ranks.distributed_step import DistributedStep, RetryError
from .batch import Axis, Batch
from .device import Device, device_of
from .equivalence import EquivalenceCheck
from .gradients import Gradients
from .micro_batches import DivergedError
from .profile import Findings, survey
from .runner import Layout, Runner, Values
from .snapshot import Snapshot
from .terms import Terms
from .user_loss import PLAIN_LOSS, LossFunction, UserLoss

# An image or a spread of sizes may grow by this factor before it is measured or tried again.
_LEEWAY = 1.1
# Adam keeps two values for each weight, which a first step has yet to allocate.
_OPTIMIZER_COPIES = 2
# Cutting is tried on the first of these numbers of images that fits uncut.
_TRIAL_SIZES = (4, 3, 2)
# Cutting is tried again, on other images, whenever the number of steps has grown by this factor.
_TRIAL_SPACING = 8


class _Sized(NamedTuple):
    """A plan, and the most that it was made for."""

    batch: int
    image_values: int
    shared: bool
    fitting: ActivePlan


@dataclass
class _Regime:
    """What holds for as long as the modules' modes, the trained parameters and autocast stay the same."""

    key: object
    runner: Runner
    distributed: DistributedStep | None
    sizes: list[_Sized] = field(default_factory=list)
    steps: int = 0
    next_trial: int = 0
    # How ragged the images were that cutting has been tried on.
    spreads: dict[Axis, float] = field(default_factory=dict)


def _has_other_ranks() -> bool:
    return rank_and_count()[1] > 1


class Step:
    """Adds a whole batch's gradient to `.grad`, in the memory there is.

    `loss_fn(model, *arguments)` returns a `Mean`, a plain loss, or a dict of them, whose sum is differentiated.
    It may be called several times a step, on any of the images, and should have no other effect.

    `memory` is the most to use, such as `"2GiB"`: the GPU's, or on a CPU the whole process's; by default, what is
    free. `group` is how many consecutive images share BatchNorm and counts; by default, the batch. The others are as
    the flags of `anybatch train`.

    Under `torchrun`, each rank passes its own part of the batch, and gets the gradient and the loss of all of it.
    """

    def __init__(
        self,
        model: nn.Module,
        loss_fn: LossFunction,
        *,
        memory: str | int | None = None,
        group: int | None = None,
        strategy: str = "auto",
        micro_batch: int | None = None,
        host_memory: str | int | None = None,
        page_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        for name, images in (("group", group), ("micro_batch", micro_batch)):
            if images is not None and not (isinstance(images, int) and images >= 1):
                raise RefusedError(f"{name} is {images!r}; give a number of images, from 1")
        if isinstance(model, (nn.DataParallel, nn.parallel.DistributedDataParallel)):
            raise RefusedError(
                f"Step does that wrapper's work itself; pass the model inside the {type(model).__name__}"
            )
        if any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
            raise RefusedError("the model has lazy modules; run one forward pass first, so that they take their shapes")
        self._model, self._group = model, group
        self._loss = UserLoss(model, loss_fn)
        self._placement = Placement(memory, host_memory, strategy, micro_batch, page_dir)
        self._regime: _Regime | None = None
        self._communicator: Communicator | None = None
        self._following: tuple[ActivePlan, Layout] | None = None
        # Why a group cannot be cut, once a probe or a step has shown it.
        self._obstacle: str | None = None
        self._can_meet = True
        self._has_stepped = False
        self._said: set[str] = set()

    @property
    def plan(self) -> Plan | None:
        """What was chosen for the last batch."""
        return self._following[0].plan if self._following else None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Returns the batch's loss, detached, in the form that `loss_fn` gives it: a tensor or a dict of them."""
        if not torch.is_grad_enabled():
            raise RefusedError("Step computes a gradient; call it outside torch.no_grad(), or call the model itself")
        batch = Batch(args, kwargs, may_be_empty=_has_other_ranks())
        regime = self._present_regime()
        shared = self._share_out(regime, batch)
        if regime.distributed and not batch.size:
            return self._loss.in_own_form(self._stand_by(regime.distributed))
        sized = self._fit(regime, batch, shared)
        notes: list[str] = []
        while (values := self._attempt(regime, sized, batch, notes)) is None:
            pass
        regime.steps += 1
        self._has_stepped = True
        batch.pass_gradients_back()
        for note in (*notes, *sized.fitting.plan.notes):
            if note not in self._said:
                self._said.add(note)
                warnings.warn(f"anybatch: {note}", stacklevel=2)
        return self._loss.in_own_form(values)

    def _trainable(self) -> list[nn.Parameter]:
        return [parameter for parameter in self._model.parameters() if parameter.requires_grad]

    def _present_regime(self) -> _Regime:
        trainable = self._trainable()
        if len(devices := {parameter.device for parameter in trainable}) != 1:
            raise RefusedError(
                f"the model's trainable parameters are on {len(devices)} devices; Step needs them on one"
            )
        (where,) = devices
        key = (
            [module.training for module in self._model.modules()],
            [(id(parameter), parameter.dtype) for parameter in trainable],
            where,
            torch.is_autocast_enabled(where.type) and torch.get_autocast_dtype(where.type),
        )
        if self._regime is None or self._regime.key != key:
            runner = Runner(self._model, device_of(where))
            if self._communicator is None and _has_other_ranks():
                self._join_ranks(runner.device)
            self._regime = _Regime(
                key, runner, DistributedStep(self._communicator, runner) if self._communicator else None
            )
        return self._regime

    def _join_ranks(self, device: Device) -> None:
        if any(isinstance(module, nn.SyncBatchNorm) for module in self._model.modules()):
            raise RefusedError("Step makes BatchNorm meet across ranks itself; leave out SyncBatchNorm")
        self._communicator = Communicator(device)
        self._communicator.follow_leader([*self._model.parameters(), *self._model.buffers()])

    def _share_out(self, regime: _Regime, batch: Batch) -> bool:
        """Returns whether other ranks have images of a group of this one's."""
        shares = self._communicator.exchange(batch.size) if self._communicator else [batch.size]
        if not sum(shares):
            raise RefusedError("no rank has an image; Step needs at least one")
        return regime.distributed is not None and regime.distributed.divide(shares, self._group or sum(shares))

    def _stand_by(self, distributed: DistributedStep) -> Values:
        """The step of a rank that has no images."""
        gradients = Gradients(self._trainable(), complete=True)
        try:
            while True:
                with suppress(RetryError, DivergedError):
                    return distributed.backward(lambda *_: {}, Layout(1, 1), gradients)
        finally:
            gradients.keep()

    def _fit(self, regime: _Regime, batch: Batch, shared: bool) -> _Sized:
        """The tightest earlier plan that has room for the batch, or else a new one."""
        largest = max(batch.values)
        alike = [each for each in regime.sizes if each.shared == shared]
        if roomy := [each for each in alike if batch.size <= each.batch and largest <= each.image_values * _LEEWAY]:
            return min(roomy, key=lambda each: each.batch * each.image_values)
        trainable, device = self._trainable(), regime.runner.device
        gradients = Gradients(trainable, complete=False)
        try:
            for parameter in trainable:
                parameter.grad = torch.zeros_like(parameter)
            unallocated = 0 if self._has_stepped else _OPTIMIZER_COPIES * sum(each.nbytes for each in trainable)
            probe = partial(self._probe, regime.runner, batch, gradients)
            group = min(self._group or batch.size, batch.size)
            fitting = ActivePlan(self._placement, device, probe, batch.size, group, shared, unallocated)
        finally:
            gradients.undo()
        regime.sizes.append(_Sized(batch.size, largest, shared, fitting))
        return regime.sizes[-1]

    def _probe(
        self, runner: Runner, batch: Batch, gradients: Gradients, count: int, settings: PagerSettings
    ) -> Findings:
        images = batch.largest_first()[: count if self._can_meet else max(count, 2)]
        snapshot = Snapshot(self._model, runner.device)

        def loss(*_: int) -> Terms:
            with snapshot.recording():
                return self._loss.terms(batch, images)

        try:
            findings = survey(runner, loss, len(images), settings, gradients, meets=self._can_meet)
        except Exception as error:
            if not self._can_meet or isinstance(error, AnybatchError) or out_of_memory(error) is not None:
                raise
            failure = f"it fails on a micro-batch ({type(error).__name__}: {error!s:.200})"
        else:
            findings.obstacle = PLAIN_LOSS if self._loss.has_been_plain else self._obstacle or findings.obstacle
            return findings
        finally:
            snapshot.restore()
        # Some models need two images, or run BatchNorm twice, as their own checkpointing does. If this fails too,
        # the fault is not in cutting.
        self._can_meet, self._obstacle = False, failure
        try:
            return self._probe(runner, batch, gradients, count, settings)
        except BaseException:
            self._can_meet, self._obstacle = True, None
            raise

    def _try_cutting(self, regime: _Regime, fitting: ActivePlan, batch: Batch, notes: list[str]) -> None:
        """Raises `DivergedError` if cutting would be inexact."""
        spreads = batch.spreads()
        more_ragged = any(spread > regime.spreads.get(axis, 0) * _LEEWAY for axis, spread in spreads.items())
        if regime.steps < regime.next_trial and not more_ragged:
            return
        if batch.size == 1:
            notes.append("Cutting could not be checked, since this rank has one image; Mean is taken on trust")
            return
        for count in _TRIAL_SIZES:
            if settings := fitting.pager_for(count):
                trial = EquivalenceCheck(regime.runner, partial(self._loss.terms, batch), settings, fitting.plan.meets)
                if not trial.passes(batch.most_varied(count, first=regime.steps * (count + 1))):
                    return
                break
        else:
            notes.append(
                "Cutting could not be checked, since two images uncut exceed the budget; Mean is taken on trust"
            )
        regime.next_trial = (regime.steps + 1) * _TRIAL_SPACING - 1
        regime.spreads |= {axis: max(spread, regime.spreads.get(axis, 0)) for axis, spread in spreads.items()}

    def _attempt(self, regime: _Regime, sized: _Sized, batch: Batch, notes: list[str]) -> Values | None:
        """`None` if it changed nothing but the plan, and must be made again."""
        fitting, device = sized.fitting, regime.runner.device
        if self._following is None or self._following[0] is not fitting:
            self._following = fitting, Layout.of(fitting.plan, device)
        layout = self._following[1]
        is_cut = sized.shared or layout.micro_batch < min(layout.group, batch.size)
        snapshot = Snapshot(self._model, device)
        gradients = Gradients(self._trainable(), complete=False)

        def loss(start: int, stop: int) -> Terms:
            return self._loss.terms(batch, range(start, stop), is_cut)

        try:
            if is_cut:
                self._try_cutting(regime, fitting, batch, notes)
            fitting.enforce(True)
            try:
                if regime.distributed:
                    values = regime.distributed.backward(loss, layout, gradients)
                else:
                    values = regime.runner.backward(loss, batch.size, layout, gradients)
            finally:
                fitting.enforce(False)
        except BaseException as error:
            gradients.undo()
            snapshot.restore()
            if isinstance(error, RetryError):
                return None
            cause = out_of_memory(error)
            obstacle = str(error) if isinstance(error, DivergedError) else None
            if cause is None and obstacle is None:
                raise
        else:
            gradients.keep()
            fitting.succeeded()
            return values

        # The other plans were made on the same mistake. If none is left, the next call starts afresh.
        self._following = None
        regime.sizes = []
        if cause is not None:
            device.free_caches()
            fitting.replan(cause)
            notes.append(f"Memory ran out, so the batch was done again: {fitting.plan}")
        elif obstacle is not None:
            self._obstacle = obstacle
            fitting.forbid_cutting(obstacle)
        regime.sizes = [sized]
        return None
