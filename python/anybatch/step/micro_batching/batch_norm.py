"""Synchronised BatchNorm: the micro-batches and ranks of a group normalise by the whole group's statistics.

Each layer has one reduction in forward and one in backward. A rank first combines its own micro-batches, and then
sends one row to the other ranks, so ranks may cut their images differently.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.overrides import TorchFunctionMode

from ..state.statistics import Statistics
from . import batch_norm_kernels
from .batch_norm_kernels import GradientSums, Kernels, Layer, Moments, Running, constant, memory_format_of
from .micro_batches import Participant

# The count that a rank without values sends. It changes no sum, and the fused merge would divide by a count of 0.
_NEGLIGIBLE_COUNT = 1e-30
_this_thread = threading.local()


class _GroupMoments(NamedTuple):
    moments: Moments
    # Values per channel, above 0. Only the device knows a count that includes other ranks.
    values: float | Tensor


@dataclass(frozen=True)
class _Call:
    """One micro-batch's call of one layer. It holds no activation."""

    kernels: Kernels
    participant: Participant
    subject: str
    channels: int
    # The type of everything that has one value per channel.
    dtype: torch.dtype
    device: torch.device
    memory_format: torch.memory_format
    eps: float

    def filled(self, value: float) -> Tensor:
        return constant((value,), self.dtype, self.device, self.channels)

    def _vector(self, *values: float) -> Tensor:
        return constant(values, self.dtype, self.device)

    def _dense(self, tensor: Tensor) -> Tensor:
        return tensor.contiguous(memory_format=self.memory_format)

    @torch.no_grad()
    def group_moments(self, x: Tensor, running: Running | None) -> _GroupMoments:
        # An input can be empty, such as that of a head on the regions of an image that has none.
        count = x.numel() // self.channels
        own = (self.kernels.moments(self._dense(x), self.dtype, self.eps), count) if count else None
        return self.participant.reduce(self.subject, own, partial(self._merge_moments, running))

    def _merge_moments(self, running: Running | None, given: list[tuple[Moments, int] | None]) -> _GroupMoments:
        all_reduce, parts = self.participant.all_reduce, [part for part in given if part is not None]
        count = sum(each for _, each in parts)
        if not parts:
            own = Moments(self.filled(0.0), self.filled(1.0))
        elif len(parts) == 1 and all_reduce:
            own = parts[0][0]
        else:
            rows = Moments(*map(torch.stack, zip(*(moments for moments, _ in parts), strict=True)))
            counts = self._vector(*(each for _, each in parts))
            own = self.kernels.merge(rows, counts, self.eps, None if all_reduce else running, count)
        if not all_reduce:
            return _GroupMoments(own, count or _NEGLIGIBLE_COUNT)
        sent, row = [self._vector(count or _NEGLIGIBLE_COUNT), *own], (self.channels,)
        counts, means, spreads = all_reduce.gather(self.subject, sent, ((), row, row))
        moments = self.kernels.merge(Moments(means, spreads), counts, self.eps, running, count)
        return _GroupMoments(moments, counts.sum())

    @torch.no_grad()
    def normalise(self, layer: Layer, x: Tensor) -> Tensor:
        return self.kernels.normalise(self._dense(x), layer) if x.numel() else torch.empty_like(x)

    def gradients(
        self, layer: Layer, count: float | Tensor, x: Tensor, grad: Tensor | None, for_input: bool
    ) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        """Those of the input, the weight and the bias. `grad` is `None` if the micro-batch's loss ignores the layer."""
        own = None
        if grad is not None and x.numel():
            # The fast kernels need both in one layout, and a concatenation's gradient arrives as a slice.
            x, grad = self._dense(x), self._dense(grad)
            own = self.kernels.gradient_sums(grad, x, layer)
        elif grad is not None:
            zeros = self.filled(0.0)
            own = GradientSums((zeros, zeros), zeros.clone(), zeros.clone())
        subject = f"the gradient of {self.subject}"
        average = partial(self._average_sums, subject, layer, count)
        coefficients = self.participant.reduce(subject, own.shared if own else None, average)
        if coefficients is None or not for_input:
            grad_x = None
        elif x.numel():
            x = self._dense(x)
            grad_x = self.kernels.input_gradient(torch.zeros_like(x) if grad is None else grad, x, layer, coefficients)
        else:
            grad_x = torch.empty_like(x)
        return (grad_x, own.weight, own.bias) if own else (grad_x, None, None)

    def _average_sums(
        self, subject: str, layer: Layer, count: float | Tensor, given: list[tuple[Tensor, Tensor] | None]
    ) -> Sequence[Tensor] | None:
        """`None` if the whole group ignores the layer, so that earlier layers get no gradient, as in a plain step."""
        all_reduce, shape = self.participant.all_reduce, (2, self.channels)
        sums = [each for pair in given if pair is not None for each in pair]
        if all_reduce:
            if len(sums) > 2:
                sums = [torch.cat(sums).view(-1, 2 * self.channels).sum(0)]
            sent = [self._vector(bool(sums)), *(sums or [self.filled(0.0)] * 2)]
            is_used, rows = all_reduce.gather(subject, sent, ((), shape))
            # Only a rank that ignores the layer waits for its device here.
            if not sums and not is_used.any():
                return None
        elif sums:
            rows = torch.cat(sums).view(-1, *shape)
        else:
            return None
        return self.kernels.coefficients(rows.sum(0).div_(count), layer)


class SyncBatchNorm(torch.autograd.Function):
    """Normalises by the group's statistics, and in backward adds the gradient that flows through them.

    `link` chains these nodes to one another and to the loss. A micro-batch whose loss ignores a layer still owes that
    layer its share of the others' gradient, and the chain brings every micro-batch to every reduction, in one order.

    The node's `normalise(x)` makes the output again, bit for bit, with no autograd and no communication.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, link: Tensor, call: _Call, group: _GroupMoments
    ) -> tuple[Tensor, Tensor]:
        ctx.call, ctx.group = call, group
        ctx.normalise = partial(call.normalise, Layer(weight, bias, *group.moments, call.eps))
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, weight)
        return ctx.normalise(x), link.new_empty(0)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor | None, _: Tensor | None) -> Any:
        (x, weight), call, (moments, count) = ctx.saved_tensors, ctx.call, ctx.group
        # No gradient depends on the bias.
        layer = Layer(weight, call.filled(0.0), moments.mean, moments.spread, call.eps)
        return *call.gradients(layer, count, x, grad, ctx.needs_input_grad[0]), None, None, None


class SyncBatchNormMode(TorchFunctionMode):
    """While active on a micro-batch's thread, BatchNorm in training mode sees the whole group.

    It works on the function that every BatchNorm module calls, so the model itself is never altered.
    """

    def __init__(self, participant: Participant, statistics: Statistics, device: torch.device) -> None:
        super().__init__()
        self._participant, self._statistics = participant, statistics
        # Each layer's, in the order of the forward pass.
        self._moments: list[_GroupMoments] = []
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
        """Makes modes for running the coming layers again. They reuse the group's moments, and never synchronise."""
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
        dtype = torch.float64 if x.dtype == torch.float64 else torch.float32
        kernels = batch_norm_kernels.kernels_for(x.device)
        call = _Call(kernels, self._participant, subject, x.shape[1], dtype, x.device, memory_format_of(x), eps)
        if self._layers_reached > len(self._moments):
            running = (
                None if running_mean is None or running_var is None else Running(running_mean, running_var, momentum)
            )
            self._moments.append(call.group_moments(x, running))
        group = self._moments[self._layers_reached - 1]
        weight = call.filled(1.0) if weight is None else weight.to(dtype).contiguous()
        bias = call.filled(0.0) if bias is None else bias.to(dtype).contiguous()
        if not (torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad or bias.requires_grad)):
            return call.normalise(Layer(weight, bias, *group.moments, eps), x)
        outputs: tuple[Tensor, Tensor] = SyncBatchNorm.apply(x, weight, bias, self.link, call, group)
        normalised, self.link = outputs
        return normalised


def norms_of_second_run() -> Callable[[], AbstractContextManager[object]]:
    """Call before a block's first run. The result makes its BatchNorms compute the same again."""
    norms: SyncBatchNormMode | None = getattr(_this_thread, "norms", None)
    return norms.replay_from_here() if norms else nullcontext
