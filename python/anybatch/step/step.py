"""The step alone, around a user's own model, loop and optimizer."""

from __future__ import annotations

import os
import warnings
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from .._engine import ActivePlan, AnybatchError, InexactError, PagerSettings, Placement, Plan, RefusedError
from .core.batch import Axis, Batch
from .core.terms import Terms
from .devices import Device, device_of
from .distributed.communicator import Communicator, rank_and_count
from .equivalence import Samples
from .executor import Executor
from .profiling.measuring import Measuring
from .strategies.group import Values
from .user_loss import LossFunction, UserLoss

# An image may grow by this factor before it is measured again.
_GROWTH = 1.1
# Adam keeps two values for each weight, which a first step has yet to allocate.
_OPTIMIZER_COPIES = 2


class _Input(NamedTuple):
    """The executor's `Input`."""

    batch: Batch
    loss: UserLoss

    @property
    def size(self) -> int:
        return self.batch.size

    def terms(self, images: Sequence[int], is_cut: bool = False) -> Terms:
        return self.loss.terms(self.batch, images, is_cut)

    def spreads(self) -> dict[Axis, float]:
        return self.batch.spreads()

    def samples(self, count: int | None, step: int) -> Samples | str:
        if self.size == 1 or count is None:
            return "this rank has one image" if self.size == 1 else "two images uncut exceed the budget"
        return Samples(self.terms, [self.batch.most_varied(count, first=step * (count + 1))])


class _Measuring:
    """What the engine's `ActivePlan` measures: the batch's largest images."""

    def __init__(self, executor: Executor, batch: _Input) -> None:
        self._executor, self._input, self._order = executor, batch, batch.batch.largest_first()
        self.passes = Measuring(executor.runner, max(batch.size, 2))

    def _terms(self, images: Sequence[int]) -> Terms:
        return self._input.terms([self._order[image % len(self._order)] for image in images])

    def _obstacles(self) -> dict[bool, str]:
        return self._executor.obstacles | self._input.loss.obstacles()

    def profile(self, count: int, settings: PagerSettings) -> str:
        return self.passes.profile(self._terms, count, settings, self._obstacles)

    def time(self, count: int, plan: Plan) -> float:
        return self.passes.time(self._terms, count, plan)


class _CachedPlan(NamedTuple):
    """A plan, and the most that it was made for."""

    batch: int
    image_values: int
    shared: bool
    active: ActivePlan


@dataclass
class _PlanCache:
    """What holds for as long as the modules' modes, the trained parameters and autocast stay the same."""

    key: object
    executor: Executor
    plans: list[_CachedPlan] = field(default_factory=list)


def _has_other_ranks() -> bool:
    return rank_and_count()[1] > 1


class Step:
    """Adds a whole batch's gradient to `.grad`, in the memory there is.

    `loss_fn(model, *arguments)` returns a `Mean`, a plain loss, or a dict of them, whose sum is differentiated.
    It may be called several times a step, on any of the images. Trial runs are undone.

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
        self._cache: _PlanCache | None = None
        self._device: Device | None = None
        self._communicator: Communicator | None = None
        self._active: ActivePlan | None = None
        self._has_stepped = False
        self._said: set[str] = set()

    @property
    def plan(self) -> Plan | None:
        """What was chosen for the last batch."""
        return self._cache.executor.plan if self._cache and self._active else None

    @property
    def moved_bytes(self) -> int:
        """The bytes that left the device for the last batch."""
        return self._cache.executor.runner.moved_bytes if self._cache else 0

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Returns the batch's loss, detached, in the form that `loss_fn` gives it: a tensor or a dict of them."""
        if not torch.is_grad_enabled():
            raise RefusedError("Step computes a gradient; call it outside torch.no_grad(), or call the model itself")
        batch = _Input(Batch(args, kwargs, may_be_empty=_has_other_ranks()), self._loss)
        cache = self._present_cache()
        shares = self._communicator.exchange(batch.size) if self._communicator else [batch.size]
        if not sum(shares):
            raise RefusedError("no rank has an image; Step needs at least one")
        cache.executor.divide(shares, self._group or sum(shares))
        values, notes = self._step(cache, batch) if batch.size else (self._stand_by(cache.executor, batch), [])
        batch.batch.pass_gradients_back()
        for note in notes:
            if note not in self._said:
                self._said.add(note)
                warnings.warn(f"anybatch: {note}", stacklevel=2)
        return self._loss.in_own_form(values)

    def _present_cache(self) -> _PlanCache:
        trainable = [parameter for parameter in self._model.parameters() if parameter.requires_grad]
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
        if self._cache is None or self._cache.key != key:
            if self._device is None or self._device.torch != where:
                self._device = device_of(where)
            if self._communicator is None and _has_other_ranks():
                self._join_ranks(self._device)
            executor = Executor(self._model, self._device, self._communicator, self._loss.function)
            executor.obstacles = self._cache.executor.obstacles if self._cache else {}
            self._cache, self._active = _PlanCache(key, executor), None
        return self._cache

    def _join_ranks(self, device: Device) -> None:
        if any(isinstance(module, nn.SyncBatchNorm) for module in self._model.modules()):
            raise RefusedError("Step synchronises BatchNorm across ranks itself; leave out SyncBatchNorm")
        self._communicator = Communicator(device)
        self._communicator.follow_leader([*self._model.parameters(), *self._model.buffers()])

    @staticmethod
    def _stand_by(executor: Executor, batch: _Input) -> Values:
        """The step of a rank that has no images. It has no plan to change when another rank replans."""
        while True:
            with suppress(InexactError):
                return executor.attempt(batch)[0]

    def _plan_for(self, cache: _PlanCache, batch: _Input) -> _CachedPlan:
        """The tightest earlier plan that has room for the batch, or else a new one."""
        executor, largest = cache.executor, max(batch.batch.values)
        alike = [each for each in cache.plans if each.shared == executor.shared]
        if roomy := [each for each in alike if batch.size <= each.batch and largest <= each.image_values * _GROWTH]:
            return min(roomy, key=lambda each: each.batch * each.image_values)
        weights = sum(each.nbytes for each in self._model.parameters() if each.requires_grad)
        unallocated = 0 if self._has_stepped else _OPTIMIZER_COPIES * weights
        measuring, group = _Measuring(executor, batch), min(self._group or batch.size, batch.size)
        with closing(measuring.passes):
            active = ActivePlan(self._placement, executor, measuring, batch.size, group, executor.shared, unallocated)
        cache.plans.append(_CachedPlan(batch.size, largest, executor.shared, active))
        return cache.plans[-1]

    def _step(self, cache: _PlanCache, batch: _Input) -> tuple[Values, list[str]]:
        """The terms, and what the user should be told."""
        executor, chosen = cache.executor, self._plan_for(cache, batch)
        if self._active is not chosen.active:
            executor.adopt(chosen.active.plan)
        self._active, first_plan = chosen.active, executor.plan
        try:
            (values, _), notes = chosen.active.run(partial(executor.attempt, batch))
        except AnybatchError:
            # No plan is left, so the next call plans again.
            self._active, cache.plans = None, []
            raise
        if executor.plan is not first_plan:
            # The other plans were made on the same mistake.
            cache.plans = [chosen]
        self._has_stepped = True
        return values, [*notes, *executor.notes, *executor.plan.notes]
