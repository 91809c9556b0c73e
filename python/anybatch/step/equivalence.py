"""Runs a few images cut and uncut, to catch a model that couples them in a way that synchronising does not carry."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from .._engine import AnybatchError, PagerSettings, Plan, out_of_memory
from . import private
from .gradients import Gradients
from .micro_batches import DivergedError
from .paging import Paging
from .precision import tf32
from .runner import Runner
from .snapshot import Snapshot
from .terms import Terms

_Key = TypeVar("_Key", bound=Hashable)


class _Tolerances(NamedTuple):
    """Relative errors that rounding explains."""

    term: float
    gradient: float

    @property
    def state(self) -> float:
        return 10 * self.term


# By the weights' type.
_TOLERANCES = {torch.float64: _Tolerances(1e-9, 1e-8), torch.float32: _Tolerances(1e-4, 1e-3)}
_HALF_TOLERANCES = _Tolerances(3e-2, 1e-1)
# A running mean can be all rounding, as it is after another norm, so its error is relative to at least this.
_STATE_FLOOR = 1e-2
# An ill-conditioned gradient may be off by this many times what reversing the images does, up to a limit.
_NOISE_FACTOR, _MOST_NOISE = 10, 5e-2
# What a random number is replaced by. Between them they take both sides of a branch such as `rand() < p`.
_HIGH_DRAW, _LOW_DRAW = 0.99, 0.01
# A value within rounding of 0 may fall on either side of a ReLU, and move the gradient by more than is allowed. So in
# both runs ReLU's derivative rises from 0 to 1 over this distance.
_RELU_RAMP = 0.1
# About this many of a large gradient's values are compared.
_GRADIENT_SAMPLE = 1 << 14


def _error(found: Mapping[_Key, Tensor], wanted: Mapping[_Key, Tensor], floor: float = 0.0) -> float:
    """Relative L2 error over all tensors. One that is missing counts as zeros."""
    difference, size = 0.0, floor**2
    for key in found.keys() | wanted.keys():
        one, other = (each.get(key, torch.zeros(())).to_dense() for each in (found, wanted))
        if key in found and key in wanted and one.shape != other.shape:
            return 1.0
        dtype = torch.promote_types(torch.result_type(one, other), torch.float32)
        # Equal infinities, as in a mask, are no difference.
        same = one.to(dtype) == other.to(dtype)
        difference += float(torch.linalg.vector_norm((one.to(dtype) - other.to(dtype)).masked_fill(same, 0))) ** 2
        size += float(torch.linalg.vector_norm(other.to(dtype))) ** 2
    return 0.0 if difference == 0 else float((difference / (size or difference)) ** 0.5)


def _without_dropout(
    operation: private.Operation, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments, with a rate of 0 if the kernel drops values by itself."""
    rate = "p" if private.name_of(operation) == "native_dropout" else "dropout_p"
    if (at := private.position_of(operation, rate)) is None:
        return args, kwargs
    if at < len(args):
        return (*args[:at], 0.0, *args[at + 1 :]), kwargs
    return args, kwargs | {rate: 0.0}


class _Result(NamedTuple):
    terms: dict[str, Tensor]
    # What the run left in the model, and in older tensors elsewhere, with how a message calls each.
    state: dict[Hashable, tuple[str, Tensor]]
    gradients: dict[Tensor, Tensor]


class Samples(NamedTuple):
    terms_of: Callable[[Sequence[int]], Terms]
    # A mismatch counts only if each of these sets of images shows it.
    image_sets: Sequence[Sequence[int]]


def _thinned(gradient: Tensor) -> Tensor:
    """Evenly spaced values, since two whole gradients may not fit in the budget."""
    values = gradient.to_dense().flatten()
    return values[:: len(values) // _GRADIENT_SAMPLE | 1].clone()


class EquivalenceCheck:
    def __init__(self, runner: Runner, samples: Samples, settings: PagerSettings, sync_batch_norm: bool) -> None:
        self._runner, self._settings, self._sync_batch_norm = runner, settings, sync_batch_norm
        self._terms_of, self._image_sets = samples
        self._draw = _HIGH_DRAW
        self._has_drawn = False
        self._keeps_autocast = False
        # Whether any operation gave a half-precision result.
        self._has_halves = False

    def _without_chance(self, operation: private.Operation, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Draws constants, so that dropout neither hides a mismatch nor passes for one."""
        if private.name_of(operation) == "threshold_backward":
            gradient, value, threshold = args
            return gradient * (value - threshold).div_(_RELU_RAMP).clamp_(0, 1)
        args, kwargs = _without_dropout(operation, args, kwargs)
        result = operation(*args, **kwargs)
        name = private.name_of(operation).removesuffix("_").removesuffix("_like")
        if name == "bernoulli":
            result.fill_(1)
        elif name in ("rand", "randn", "uniform", "normal"):
            self._has_drawn = True
            result.fill_(self._draw)
        elif name == "randperm":
            # Not the identity, which would hide a loss that mixes images.
            result.copy_(result.sort(descending=True).values)
        self._has_halves |= isinstance(result, Tensor) and result.dtype in (torch.float16, torch.bfloat16)
        return result

    def _state(self, snapshot: Snapshot) -> dict[Hashable, tuple[str, Tensor]]:
        model = self._runner.model
        state: dict[Hashable, tuple[str, Tensor]] = {
            name: (f"the buffer `{name}`", buffer.clone()) for name, buffer in model.named_buffers()
        }
        for prefix, module in model.named_modules():
            for name, value in vars(module).items():
                if isinstance(value, (int, float)):
                    state[prefix, name] = f"the attribute `{name}`", torch.tensor(float(value))
        for place, (tensor, _) in snapshot.overwritten.items():
            state[place] = "a tensor that the loss overwrites", tensor.clone()
        return state

    def _run(self, images: Sequence[int], micro_batch: int) -> _Result:
        model, device = self._runner.model, self._runner.device
        snapshot = Snapshot(model, device)
        gradients = Gradients(model.parameters(), complete=False)

        def loss(start: int, stop: int) -> Terms:
            with snapshot.recording():
                return self._terms_of(images[start:stop])

        paging = Paging(device, self._settings, call=self._without_chance)
        plan = Plan._of(len(images), micro_batch, self._sync_batch_norm and micro_batch < len(images))
        try:
            with tf32(False), torch.autocast(device.torch.type, enabled=self._keeps_autocast):
                terms = self._runner.backward(loss, len(images), plan, gradients, paging=paging)
            return _Result(
                terms, self._state(snapshot), {leaf: _thinned(each) for leaf, each in gradients.take().items()}
            )
        finally:
            gradients.undo()
            snapshot.restore()

    def _uncut(self, images: Sequence[int]) -> _Result:
        """Without autocast, which would blur a mismatch, unless the inputs need it."""
        try:
            return self._run(images, len(images))
        except RuntimeError as error:
            if out_of_memory(error) is not None or not torch.is_autocast_enabled(self._runner.device.torch.type):
                raise
        self._keeps_autocast = True
        return self._run(images, len(images))

    def _compare(self, images: Sequence[int], uncut: _Result, micro_batch: int) -> None:
        try:
            cut = self._run(images, micro_batch)
        except Exception as failure:
            if isinstance(failure, (AnybatchError, DivergedError)) or out_of_memory(failure) is not None:
                raise
            # Some models need two images, or run BatchNorm twice, as their own checkpointing does.
            raise DivergedError(f"it fails on a micro-batch ({type(failure).__name__}: {failure!s:.200})") from None
        weight_type = next(self._runner.model.parameters()).dtype
        allowed = _HALF_TOLERANCES if self._has_halves else _TOLERANCES.get(weight_type, _HALF_TOLERANCES)

        def require(what: str, error: float, tolerance: float) -> None:
            if not error <= tolerance:
                raise DivergedError(
                    f"cutting {len(images)} images into {micro_batch}s changed {what} by {error:.1e}, so they "
                    "interact in some other way, or a Mean's total is not a sum"
                )

        for name, term in uncut.terms.items():
            error = _error({name: cut.terms.get(name, torch.zeros(()))}, {name: term})
            require(f"the term `{name}`", error, allowed.term)
        for key, (what, value) in uncut.state.items():
            error = _error({key: cut.state.get(key, (what, value))[1]}, {key: value}, _STATE_FLOOR)
            require(what, error, allowed.state)
        error = _error(cut.gradients, uncut.gradients)
        # Unlike `>`, this holds for a NaN.
        if not error <= allowed.gradient:
            del cut
            noise = _error(self._run(images[::-1], len(images)).gradients, uncut.gradients)
            require("the gradient", error, min(_NOISE_FACTOR * noise, _MOST_NOISE))

    def passes(self) -> bool:
        """Raises `DivergedError` on a mismatch. False if a loss that is not finite leaves nothing to compare."""
        for images in self._image_sets[:-1]:
            with suppress(DivergedError):
                return self._passes_on(images)
        return self._passes_on(self._image_sets[-1])

    def _passes_on(self, images: Sequence[int]) -> bool:
        for draw in (_HIGH_DRAW, _LOW_DRAW):
            self._draw = draw
            uncut = self._uncut(images)
            if not all(each.to_dense().isfinite().all() for each in (*uncut.terms.values(), *uncut.gradients.values())):
                return False
            # Single images show any padding. Only an uneven cut shows a total that is really a mean.
            for micro_batch in sorted({1, len(images) - 1}):
                self._compare(images, uncut, micro_batch)
            if not self._has_drawn:
                break
        return True
