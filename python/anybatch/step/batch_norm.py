"""BatchNorm over a whole group, computed by micro-batches that meet."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.overrides import TorchFunctionMode

from . import private
from .micro_batches import Participant
from .statistics import Statistics

# The group's mean, biased variance and count of values, by channel.
_Moments = tuple[Tensor, Tensor, Tensor]
_this_thread = threading.local()


def _group_moments(x: Tensor, dtype: torch.dtype, participant: Participant, subject: str) -> _Moments:
    if x.numel() == 0:
        # Such as a head on the regions of an image that has none.
        mean = variance = x.new_zeros(x.shape[1], dtype=torch.float64)
    else:
        mean, variance = (moment.double() for moment in private.channel_moments(x, dtype))
    moments = torch.stack([mean, torch.addcmul(variance, mean, mean), torch.ones_like(mean)])
    sums = participant.sum(subject, moments * (x.numel() // x.shape[1]))
    assert sums is not None
    mean, square, _ = sums / sums[2].clamp(min=1)
    return mean, torch.addcmul(square, mean, mean, value=-1).clamp_(min=0), sums[2]


def _normalised(x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, eps: float) -> Tensor:
    """`weight`·x̂ + `bias` by the given statistics, through BatchNorm's kernel for evaluation."""
    return torch.batch_norm(x, weight, bias, mean, variance, False, 0.0, eps, True)


class _Normalise(torch.autograd.Function):
    """Normalises by the group's statistics, and in backward adds the gradient that flows through them.

    `link` chains these nodes to one another and to the loss. A micro-batch whose loss ignores a layer still owes
    that layer its share of the others' gradient, and the chain brings every micro-batch to every meeting, in one order.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, link: Tensor, *constants: Any) -> Any:
        mean, variance, ctx.count, ctx.eps, ctx.participant, ctx.subject = constants
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, weight, mean, variance)
        return _normalised(x, weight, bias, mean, variance, ctx.eps), link.new_empty(0)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor | None, _: Tensor | None) -> Any:
        x, weight, mean, variance = ctx.saved_tensors
        inverse_std = (variance + ctx.eps).rsqrt()
        own = None
        if grad is not None and x.numel():
            # The fast kernel needs both in one layout; a concatenation's gradient arrives as a slice.
            if grad.stride() != x.stride():
                grad = torch.empty_like(x).copy_(grad)
            own = private.channel_gradients(grad, x, weight, mean, inverse_std)
        brought = weight.new_zeros(2, len(weight)) if own is None else own
        sums = ctx.participant.sum(f"the gradient of {ctx.subject}", brought, is_blank=own is None)
        grad_x = None
        if sums is not None and ctx.needs_input_grad[0]:
            # grad_x = gain·(grad - mean(grad) - x̂·mean(grad·x̂)). The last two terms are an affine map of x̂.
            gain = weight * inverse_std
            slope, offset = (sums * -gain / ctx.count).to(gain.dtype)
            grad_x = _normalised(x, slope, offset, mean, variance, ctx.eps)
            if grad is not None:
                grad_x.addcmul_(grad, gain.view(-1, *[1] * (x.dim() - 2)))
        grad_weight, grad_bias = (None, None) if own is None else own
        # The link and the six constants have no gradient.
        return grad_x, grad_weight, grad_bias, *[None] * 7


class SyncBatchNormMode(TorchFunctionMode):
    """While active on a micro-batch's thread, BatchNorm in training mode sees the whole group.

    It works on the function that every BatchNorm module calls, so the model itself is never altered.
    """

    def __init__(self, participant: Participant, statistics: Statistics, device: torch.device) -> None:
        super().__init__()
        self._participant, self._statistics = participant, statistics
        # Each layer's, in the order of the forward pass.
        self._moments: list[_Moments] = []
        self._layers_reached = 0
        self.link = torch.empty(0, device=device)

    @contextmanager
    def active(self) -> Iterator[SyncBatchNormMode]:
        _this_thread.norms = self
        try:
            with self:
                yield self
        finally:
            _this_thread.norms = None

    def replay_from_here(self) -> Callable[[], SyncBatchNormMode]:
        """Makes modes for running the coming layers again. They reuse the group's moments, and never meet."""
        # Holding `self` would tie the graph to itself through `link`.
        fresh = partial(SyncBatchNormMode, self._participant, self._statistics, self.link.device)
        moments, layers_reached = self._moments, self._layers_reached

        def replay() -> SyncBatchNormMode:
            norms = fresh()
            norms._moments, norms._layers_reached = moments, layers_reached
            return norms

        return replay

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is nn.functional.batch_norm and kwargs and kwargs["training"]:
            return self._batch_norm(*args, **kwargs)
        # Only the first micro-batch advances `num_batches_tracked`.
        if func is Tensor.add_ and self._participant.index > 0 and id(args[0]) in self._statistics.counters:
            return args[0]
        return func(*args, **(kwargs or {}))

    def _batch_norm(
        self,
        x: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        *,
        weight: Tensor | None,
        bias: Tensor | None,
        training: bool,
        momentum: float,
        eps: float,
    ) -> Tensor:
        self._layers_reached += 1
        # Two modules of one width, such as those of two domains, must not be taken for the same.
        owner = self._statistics.owners.get(id(weight if running_mean is None else running_mean), "unnamed")
        subject = f"BatchNorm {self._layers_reached} ({owner}, {x.shape[1]} channels)"
        dtype = torch.promote_types(x.dtype, torch.float32)
        if self._layers_reached > len(self._moments):
            with torch.no_grad():
                mean, variance, count = _group_moments(x, dtype, self._participant, subject)
                if self._participant.index == 0 and running_mean is not None and running_var is not None:
                    # A group that brought no values moves nothing. A branch on that would wait for the device.
                    share = ((count > 0).double() * momentum).to(running_mean.dtype)
                    running_mean.lerp_(mean.to(running_mean.dtype), share)
                    running_var.lerp_((variance * count / (count - 1).clamp(min=1)).to(running_var.dtype), share)
                self._moments.append((mean.to(dtype), variance.to(dtype), count))
        mean, variance, count = self._moments[self._layers_reached - 1]
        weight = torch.ones_like(mean) if weight is None else weight.to(dtype)
        bias = torch.zeros_like(mean) if bias is None else bias.to(dtype)
        if not (torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad or bias.requires_grad)):
            return _normalised(x, weight, bias, mean, variance, eps)
        constants = mean, variance, count, eps, self._participant, subject
        outputs: tuple[Tensor, Tensor] = _Normalise.apply(x, weight, bias, self.link, *constants)
        normalised, self.link = outputs
        return normalised


def norms_of_second_run() -> Callable[[], AbstractContextManager[object]]:
    """Call before a block's first run. The result makes its BatchNorms compute the same again."""
    norms: SyncBatchNormMode | None = getattr(_this_thread, "norms", None)
    return norms.replay_from_here() if norms else nullcontext
