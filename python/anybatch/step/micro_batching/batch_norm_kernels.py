"""The arithmetic of synchronised BatchNorm: with CUDA's fused kernels, or with kernels that every device has."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core import private


@lru_cache(maxsize=2048)
def constant(values: tuple[float, ...], dtype: torch.dtype, device: torch.device, repeats: int = 1) -> Tensor:
    """Each value, `repeats` times. Callers share the result, and must not change it."""
    # The device fills it, because an upload would wait for the device. It outlives the step, so it must not be paged.
    with private.unobserved(), torch.inference_mode(False):
        return torch.cat([torch.full((repeats,), value, dtype=dtype, device=device) for value in values])


def memory_format_of(x: Tensor) -> torch.memory_format:
    """The dense layout that `x` has, or that it is a slice of."""
    if x.dim() in (4, 5) and x.stride(1) == 1 and not x.is_contiguous():
        return torch.channels_last if x.dim() == 4 else torch.channels_last_3d
    return torch.contiguous_format


class Moments(NamedTuple):
    """By channel, in float32 or float64. Stacked moments have a row and a count for each part of a group."""

    mean: Tensor
    # The biased variance for `Kernels`, and 1 / sqrt(variance + eps) for `FusedKernels`.
    spread: Tensor


class Running(NamedTuple):
    """A layer's running statistics."""

    mean: Tensor
    variance: Tensor
    momentum: float


class Layer(NamedTuple):
    """What a layer normalises with. All the tensors have one type, and one value per channel."""

    weight: Tensor
    bias: Tensor
    mean: Tensor
    spread: Tensor
    eps: float


class GradientSums(NamedTuple):
    """One micro-batch's sums by channel."""

    # The two sums that are averaged over the group, for `Kernels.coefficients`.
    shared: tuple[Tensor, Tensor]
    weight: Tensor
    bias: Tensor


class Kernels:
    """For any device. Inputs are dense and not empty, and a gradient has its input's layout."""

    def moments(self, x: Tensor, dtype: torch.dtype, eps: float) -> Moments:
        return Moments(*private.channel_moments(x, dtype))

    def merge(self, rows: Moments, counts: Tensor, eps: float, running: Running | None, at_least: int) -> Moments:
        """The moments of all rows together, which also move `running`.

        Every count is above 0. The host knows only that the counts add up to `at_least` or more.
        """
        total = counts.sum()
        fractions = (counts / total).unsqueeze(1)
        mean = (rows.mean * fractions).sum(0)
        offsets = rows.mean - mean
        variance = torch.addcmul(rows.spread, offsets, offsets).mul_(fractions).sum(0)
        if running is not None:
            dtype, degrees = running.mean.dtype, total - 1
            momentum: Any = running.momentum
            if at_least < 2:
                # A group without values moves nothing. A branch on that would wait for the device.
                momentum, degrees = (total >= 1).to(dtype) * momentum, degrees.clamp(min=1)
            running.mean.lerp_(mean.to(dtype), momentum)
            running.variance.lerp_((variance * (total / degrees)).to(dtype), momentum)
        return Moments(mean, variance)

    def normalise(self, x: Tensor, layer: Layer) -> Tensor:
        return torch.batch_norm(x, layer.weight, layer.bias, layer.mean, layer.spread, False, 0.0, layer.eps, False)

    def gradient_sums(self, grad: Tensor, x: Tensor, layer: Layer) -> GradientSums:
        weight, bias = private.channel_gradients(grad, x, layer.weight, layer.mean, layer.spread, layer.eps)
        return GradientSums((weight, bias), weight, bias)

    def coefficients(self, means: Tensor, layer: Layer) -> Sequence[Tensor]:
        """What `input_gradient` needs, from the group's means of `GradientSums.shared`, stacked."""
        gain = (layer.spread + layer.eps).rsqrt_().mul_(layer.weight)
        return gain, *(means * gain).neg_().unbind()

    def input_gradient(self, grad: Tensor, x: Tensor, layer: Layer, coefficients: Sequence[Tensor]) -> Tensor:
        # gain·(grad - mean(grad) - x̂·mean(grad·x̂)), in which the last two terms are an affine map of x̂.
        gain, slope, offset = coefficients
        through_moments = self.normalise(x, layer._replace(weight=slope, bias=offset))
        return through_moments.addcmul_(grad, gain.view(-1, *[1] * (x.dim() - 2)))


@cache
def _large_input(dtype: torch.dtype, device: torch.device) -> Tensor:
    """Stands for the input in the merging kernel, which reads only its type and size.

    The real input would make that kernel count in half precision, or in 32 bits, and a group can overflow both.
    """
    with private.unobserved():
        return constant((0.0,), dtype, device).expand(1 << 31)


class FusedKernels(Kernels):
    """The kernels of `nn.SyncBatchNorm`, which only CUDA has."""

    def moments(self, x: Tensor, dtype: torch.dtype, eps: float) -> Moments:
        return Moments(*private.fused_moments(x, eps))

    def merge(self, rows: Moments, counts: Tensor, eps: float, running: Running | None, at_least: int) -> Moments:
        # The fused kernel divides by the count less one, and takes counts only in the running statistics' type.
        if at_least < 2 or (running is not None and running.mean.dtype != counts.dtype):
            variances = rows.spread.pow(-2).sub_(eps).clamp_(min=0)
            mean, variance = super().merge(Moments(rows.mean, variances), counts, eps, running, at_least)
            return Moments(mean, (variance + eps).rsqrt_())
        stand_in = _large_input(counts.dtype, counts.device)
        running_mean, running_variance, momentum = running or (None, None, 0.0)
        return Moments(*private.fused_merge(stand_in, *rows, running_mean, running_variance, momentum, eps, counts))

    def normalise(self, x: Tensor, layer: Layer) -> Tensor:
        return private.fused_normalise(x, *layer)

    def gradient_sums(self, grad: Tensor, x: Tensor, layer: Layer) -> GradientSums:
        sums = private.fused_gradient_sums(grad, x, layer.mean, layer.spread, layer.weight, True, True, True)
        return GradientSums(sums[:2], *sums[2:])

    def coefficients(self, means: Tensor, layer: Layer) -> Sequence[Tensor]:
        return means.unbind()

    def input_gradient(self, grad: Tensor, x: Tensor, layer: Layer, coefficients: Sequence[Tensor]) -> Tensor:
        # The kernel divides sums by an int32 count, which a group can overflow. So it gets means, and a count of 1.
        first, second = coefficients
        one = constant((1,), torch.int32, x.device)
        return private.fused_input_gradient(grad, x, layer.mean, layer.spread, layer.weight, first, second, one)


def kernels_for(device: torch.device) -> Kernels:
    """The ranks of a sync group must all get the same answer, since they exchange `Moments`."""
    return FusedKernels() if device.type == "cuda" else Kernels()
