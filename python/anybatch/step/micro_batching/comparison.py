"""What it takes to compare a cut run with an uncut one: kernels without chance, errors, and what rounding explains."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ..core import private
from .draws import draw_of

_Key = TypeVar("_Key", bound=Hashable)


class Tolerances(NamedTuple):
    """Relative errors that rounding explains."""

    term: float
    gradient: float

    @property
    def state(self) -> float:
        return 10 * self.term


# By the weights' type.
_TOLERANCES = {torch.float64: Tolerances(1e-9, 1e-8), torch.float32: Tolerances(1e-4, 1e-3)}
_HALF_TOLERANCES = Tolerances(3e-2, 1e-1)
# What a random number is replaced by. Between them they take both sides of a branch such as `rand() < p`.
HIGH_DRAW, LOW_DRAW = 0.99, 0.01
# A value within rounding of 0 may fall on either side of a ReLU, and move the gradient by more than is allowed. So in
# both runs ReLU's derivative rises from 0 to 1 over this distance.
_RELU_RAMP = 0.1
# About this many of a large gradient's values are compared.
_GRADIENT_SAMPLE = 1 << 14
# These sum in an order that depends on the batch's size. A noisy run moves their results by so many roundings.
_SUMMING, _NOISE_ROUNDINGS = {"convolution", "addmm", "mm", "bmm"}, 4


def error(found: Mapping[_Key, Tensor], wanted: Mapping[_Key, Tensor], floor: float = 0.0) -> float:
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


def thinned(gradient: Tensor) -> Tensor:
    """Evenly spaced values, since two whole gradients may not fit in the budget."""
    values = gradient.to_dense().flatten()
    return values[:: len(values) // _GRADIENT_SAMPLE | 1].clone()


def real_valued(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Those that can have a gradient, with complex numbers as pairs."""
    real = (torch.view_as_real(each.resolve_conj()) if each.is_complex() else each for each in tensors)
    return [each for each in real if each.is_floating_point()]


def projection(outputs: Sequence[Tensor]) -> Tensor:
    """A loss that changes with any output and with the order of any rows, and in which nothing cancels."""
    total = torch.zeros((), device=outputs[0].device)
    for output in real_valued(outputs):
        dtype = torch.promote_types(output.dtype, torch.float32)
        targets = torch.arange(output.numel(), dtype=dtype, device=output.device).cos_().view(output.shape)
        total = total + (output.to(dtype).nan_to_num(torch.nan, 0, 0) - targets).square().mean()
    return total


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


class SteadyKernels:
    """Runs the operations of the runs that are compared."""

    def __init__(self) -> None:
        # What random numbers are replaced by, so that dropout neither hides a mismatch nor passes for one. With
        # `None` they are left as they are.
        self.draw: float | None = HIGH_DRAW
        # If there is one, it rounds sums differently.
        self.noise: torch.Generator | None = None
        # Whether any operation drew, drew a number that a branch may depend on, or gave a half-precision result.
        self.has_drawn = self.may_branch = self._has_halves = False

    def tolerances(self, weight_type: torch.dtype) -> Tolerances:
        return _HALF_TOLERANCES if self._has_halves else _TOLERANCES.get(weight_type, _HALF_TOLERANCES)

    def __call__(self, operation: private.Operation, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (name := private.name_of(operation)) == "threshold_backward":
            gradient, value, threshold = args
            return gradient * (value - threshold).div_(_RELU_RAMP).clamp_(0, 1)
        draw = draw_of(operation, args, kwargs)
        self.has_drawn |= draw is not None
        if self.draw is not None:
            args, kwargs = _without_dropout(operation, args, kwargs)
        result = operation(*args, **kwargs)
        if draw and self.draw is not None:
            self._replace(draw.name, result, self.draw)
        if self.noise and name in _SUMMING and result.is_floating_point():
            spread = _NOISE_ROUNDINGS * torch.finfo(result.dtype).eps
            result.addcmul_(result, torch.empty_like(result).normal_(0, spread, generator=self.noise))
        self._has_halves |= isinstance(result, Tensor) and result.dtype in (torch.float16, torch.bfloat16)
        return result

    def _replace(self, name: str, result: Tensor, constant: float) -> None:
        if name == "bernoulli":
            result.fill_(1)
        elif name in ("rand", "randn", "uniform", "normal", "exponential"):
            self.may_branch = True
            result.fill_(constant)
        elif name == "randperm":
            # Not the identity, which would hide a loss that mixes images.
            result.copy_(result.sort(descending=True).values)
