"""The step alone, around a user's own model, loop and optimizer."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .. import _engine
from .._engine import Fitting, PagerSettings, Placement, Plan, RefusedError
from .batch import Axis, Batch
from .device import device_of
from .gradients import Gradients
from .meeting import DivergedError
from .runner import Layout, Runner, Values
from .snapshot import Snapshot
from .survey import Findings, survey
from .terms import Mean, Terms
from .trial import Trial

Term = Mean | Tensor

# An image or a spread of sizes may grow by this factor before it is measured or tried again.
_LEEWAY = 1.1
# Adam keeps two values for each weight, which a first step has yet to allocate.
_OPTIMIZER_COPIES = 2
_TRIAL_SIZES = (4, 3, 2)
_ONLY_TERM = "loss"
_PLAIN_LOSS = "the loss is a plain tensor, of unknown form (return anybatch.Mean to allow it)"


@dataclass
class _Fitted:
    """A plan, and what it was made for."""

    regime: object
    batch: int
    image_values: int
    runner: Runner
    fitting: Fitting
    layout: Layout
    # How ragged the images were that cutting has been tried on. `None` before the first trial.
    tried: dict[Axis, float] | None = None

    def follow_plan(self) -> None:
        self.layout = Layout.of(self.fitting.plan, self.runner.device)


class Step:
    """Adds a whole batch's gradient to `.grad`, in the memory there is.

    `loss_fn(model, *arguments)` returns a `Mean`, a plain loss, or a dict of them, whose sum is differentiated.
    It may be called several times a step, on any of the images, and should have no other effect.

    `memory` is the most to use, such as `"2GiB"`: the GPU's, or on a CPU the whole process's; by default, what is
    free. `group` is how many consecutive images share BatchNorm and counts; by default, the batch. The others are as
    the flags of `anybatch train`.
    """

    def __init__(
        self,
        model: nn.Module,
        loss_fn: Callable[..., Term | Mapping[str, Term]],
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
            raise RefusedError(f"Step runs on one device; pass the model inside the {type(model).__name__}")
        self._model, self._loss_fn, self._group = model, loss_fn, group
        self._placement = Placement(memory, host_memory, strategy, micro_batch, page_dir)
        self._fitted: _Fitted | None = None
        self._obstacle: str | None = None
        self._has_stepped = self._returns_dict = False
        self._said: set[str] = set()

    @property
    def plan(self) -> Plan | None:
        """What was chosen. `None` before the first batch."""
        return self._fitted.fitting.plan if self._fitted else None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Returns the batch's loss, detached, in the form that `loss_fn` gives it: a tensor or a dict of them."""
        if not torch.is_grad_enabled():
            raise RefusedError("Step computes a gradient; call it outside torch.no_grad(), or call the model itself")
        batch = Batch(args, kwargs)
        fitted = self._fit(batch)
        while (values := self._attempt(fitted, batch)) is None:
            pass
        self._has_stepped = True
        batch.pass_gradients_back()
        for note in fitted.fitting.plan.notes:
            self._say(note)
        return values if self._returns_dict else values[_ONLY_TERM]

    def _say(self, note: str) -> None:
        if note not in self._said:
            self._said.add(note)
            warnings.warn(f"anybatch: {note}", stacklevel=3)

    def _terms(self, batch: Batch, images: Sequence[int], is_cut: bool = False) -> Terms:
        args, kwargs = batch.take(images)
        result = self._loss_fn(self._model, *args, **kwargs)
        self._returns_dict = isinstance(result, Mapping)
        terms = {}
        for name, term in (result if isinstance(result, Mapping) else {_ONLY_TERM: result}).items():
            total = term.total if isinstance(term, Mean) else term
            if not isinstance(total, Tensor) or total.numel() != 1:
                found = f"has shape {tuple(total.shape)}" if isinstance(total, Tensor) else f"is {total!r:.40}"
                raise RefusedError(f"the term `{name}` {found}; return one number as a tensor, or a Mean of one")
            if not isinstance(term, Mean):
                self._obstacle = _PLAIN_LOSS
                if is_cut:
                    raise DivergedError(_PLAIN_LOSS)
            terms[name] = term if isinstance(term, Mean) else Mean(term, 1)
        if not terms:
            raise RefusedError("the loss function returned an empty dict; return at least one term")
        return terms

    def _fit(self, batch: Batch) -> _Fitted:
        trainable = [parameter for parameter in self._model.parameters() if parameter.requires_grad]
        if not trainable:
            raise RefusedError("the model has no parameter that requires a gradient")
        where = trainable[0].device
        regime = (
            [module.training for module in self._model.modules()],
            [(id(parameter), parameter.dtype, parameter.device) for parameter in trainable],
            torch.is_autocast_enabled(where.type) and torch.get_autocast_dtype(where.type),
        )
        old, largest = self._fitted, max(batch.values)
        if old and old.regime == regime and batch.size <= old.batch and largest <= old.image_values * _LEEWAY:
            return old
        if len({parameter.device for parameter in trainable}) > 1:
            raise RefusedError("the model's parameters are on several devices; move it to one")

        device = device_of(where)
        runner, snapshot = Runner(self._model, device), Snapshot(self._model, device)
        gradients = Gradients(trainable, complete=False)
        try:
            for parameter in trainable:
                parameter.grad = torch.zeros_like(parameter)
            unallocated = 0 if self._has_stepped else _OPTIMIZER_COPIES * sum(each.nbytes for each in trainable)
            probe = partial(self._probe, batch, runner, gradients, snapshot)
            group = min(self._group or batch.size, batch.size)
            fitting = Fitting(self._placement, device, probe, batch.size, group, unallocated)
        finally:
            gradients.undo()
        self._fitted = _Fitted(regime, batch.size, largest, runner, fitting, Layout.of(fitting.plan, device))
        return self._fitted

    def _probe(
        self,
        batch: Batch,
        runner: Runner,
        gradients: Gradients,
        snapshot: Snapshot,
        count: int,
        settings: PagerSettings,
    ) -> Findings:
        def attempt(images: list[int]) -> Findings:
            try:
                return survey(runner, lambda *_: self._terms(batch, images), len(images), settings, gradients)
            finally:
                snapshot.restore()

        order = batch.largest_first()
        try:
            findings = attempt(order[:count])
        except Exception as error:
            if (
                batch.size == 1
                or count > 1
                or isinstance(error, _engine.AnybatchError)
                or _engine.shortage(error) is not None
            ):
                raise
            findings = attempt(order[:2])
            self._obstacle = f"the loss cannot be computed on one image ({error})"
        findings.obstacle = self._obstacle or findings.obstacle
        return findings

    def _try_cutting(self, fitted: _Fitted, batch: Batch) -> None:
        """Raises `DivergedError` if cutting would be inexact. It runs again when images first differ more in size."""
        spreads, tried = batch.spreads(), fitted.tried
        if tried is not None and all(spread <= tried.get(axis, 0) * _LEEWAY for axis, spread in spreads.items()):
            return
        for count in _TRIAL_SIZES:
            if settings := fitted.fitting.pager_for(count):
                trial = Trial(fitted.runner, partial(self._terms, batch), settings)
                if mismatch := trial.mismatch(batch.most_varied(count), fitted.layout.meets):
                    raise DivergedError(mismatch)
                break
        else:
            self._say("Cutting could not be checked, since two images uncut exceed the budget; Mean is taken on trust")
        fitted.tried = (tried or {}) | {axis: max(each, (tried or {}).get(axis, 0)) for axis, each in spreads.items()}

    def _attempt(self, fitted: _Fitted, batch: Batch) -> Values | None:
        """`None` if it changed nothing but the plan, and must be made again."""
        fitting, layout = fitted.fitting, fitted.layout
        is_cut = layout.micro_batch < min(layout.group, batch.size)
        snapshot, gradients = Snapshot(self._model, fitted.runner.device), Gradients((), complete=False)

        def loss(start: int, stop: int) -> Terms:
            return self._terms(batch, range(start, stop), is_cut)

        try:
            if is_cut:
                self._try_cutting(fitted, batch)
            fitting.enforce(True)
            try:
                values = fitted.runner.backward(loss, batch.size, layout, gradients)
            finally:
                fitting.enforce(False)
        except BaseException as error:
            gradients.undo()
            snapshot.restore()
            shortage, obstacle = _engine.shortage(error), str(error) if isinstance(error, DivergedError) else None
            if shortage is None and obstacle is None:
                raise
        else:
            gradients.keep()
            fitting.succeeded()
            return values

        # If no plan is left, the next call starts afresh.
        self._fitted = None
        if shortage is not None:
            fitted.runner.device.free_caches()
            fitting.retreat(shortage)
            self._say(f"Memory ran out, so the batch was done again: {fitting.plan}")
        elif obstacle is not None:
            self._obstacle = obstacle
            fitting.forbid_cutting(obstacle)
        fitted.follow_plan()
        self._fitted = fitted
        return None
