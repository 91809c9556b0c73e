"""Sums the ranks' gradients, in buckets that every rank sends in one order."""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist

from ..core import private
from .communicator import Communicator, communicating

# A bucket is about an eighth of the gradient, so that most of it travels during backward; within these bytes.
_BUCKETS, _SMALLEST, _LARGEST = 8, 1 << 20, 25 << 20


class Flat:
    """One vector with room for some tensors of one type, and a view of the vector for each tensor."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._shapes, self._sizes = [each.shape for each in tensors], [each.numel() for each in tensors]
        self.flat = tensors[0].new_zeros(sum(self._sizes))
        self.lay_out(None)

    def lay_out(self, like: Sequence[Tensor] | None) -> None:
        """Gives the views the strides of `like`, or contiguous ones.

        CUDA copies many tensors in one launch only if every source has its target's strides.
        """
        self.views = [part.view(shape) for part, shape in zip(self.flat.split(self._sizes), self._shapes, strict=True)]
        for at, tensor in enumerate(like or ()):
            # `empty_like` keeps dense strides, and closes the gaps in others.
            self.views[at] = self.views[at].as_strided(tensor.shape, torch.empty_like(tensor, device="meta").stride())


class _Bucket(Flat):
    def __init__(self, parameters: list[Tensor]) -> None:
        super().__init__(parameters)
        self.parameters = parameters

    def fill(self) -> None:
        pairs = [(view, each.grad) for view, each in zip(self.views, self.parameters, strict=True)]
        if any(grad is None for _, grad in pairs):
            self.flat.zero_()
        present = [(view, grad.to_dense()) for view, grad in pairs if grad is not None]
        private.copy_all([view for view, _ in present], [grad for _, grad in present])


def _packed(parameters: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Last layers first, as backward reaches them."""
    limit = min(max(sum(each.nbytes for each in parameters) // _BUCKETS, _SMALLEST), _LARGEST)
    held, size = list[Tensor](), 0
    for parameter in reversed(parameters):
        if held and (size >= limit or parameter.dtype != held[0].dtype):
            yield held
            held, size = [], 0
        held.append(parameter)
        size += parameter.nbytes
    yield held


class Buckets:
    """They are allocated once, so that a rank that has run out of memory can still send them."""

    def __init__(self, communicator: Communicator, parameters: Sequence[Tensor]) -> None:
        self._group, self._buckets = communicator.everyone, [_Bucket(each) for each in _packed(parameters)]
        self._parameters = [parameter for bucket in self._buckets for parameter in bucket.parameters]
        self._sent: list[Any] = []
        self._overlaps, self._sent_too_soon = True, False
        # The parameters' strides when the buckets were last laid out, and whether buckets may follow those strides.
        self._strides: list[tuple[int, ...]] = []
        self._follows_strides = True
        # A checksum of the order of the values in the buckets. Sums are right only if all ranks have the same.
        self.order = 0

    def follow_strides(self) -> None:
        """Call before each step. Lays the buckets out as the parameters are, such as channels-last."""
        strides = [parameter.stride() for parameter in self._parameters]
        if self._follows_strides and strides != self._strides:
            for bucket in self._buckets:
                bucket.lay_out(bucket.parameters)
            views = [view for bucket in self._buckets for view in bucket.views]
            order = [[view.stride(dim) for dim in range(view.dim()) if view.shape[dim] > 1] for view in views]
            self._strides, self.order = strides, zlib.crc32(repr(order).encode())

    def make_contiguous(self) -> None:
        """For good. All ranks call this when they find that their parameters are laid out differently."""
        for bucket in self._buckets:
            bucket.lay_out(None)
        self._follows_strides, self.order = False, 0

    @torch.no_grad()
    def _send_next(self) -> None:
        bucket = self._buckets[len(self._sent)]
        bucket.fill()
        with communicating():
            self._sent.append(dist.all_reduce(bucket.flat, group=self._group, async_op=True))

    @contextmanager
    def overlapping(self) -> Iterator[None]:
        """Around the step's last backward: each bucket is sent as soon as it and those before it are whole."""
        awaited = [set(bucket.parameters) for bucket in self._buckets]
        place = {parameter: index for index, each in enumerate(awaited) for parameter in each}

        def arrived(parameter: Tensor) -> None:
            # A model's own checkpointing can add to a shared weight's gradient twice.
            self._sent_too_soon |= place[parameter] < len(self._sent)
            awaited[place[parameter]].discard(parameter)
            while len(self._sent) < len(awaited) and not awaited[len(self._sent)]:
                self._send_next()

        with ExitStack() as hooks:
            for parameter in self._parameters if self._overlaps else ():
                hooks.enter_context(parameter.register_post_accumulate_grad_hook(arrived))
            yield

    def finish(self) -> bool:
        """Sends the rest, and waits. If it returns `False` the sums are wrong, and those of another try will not be."""
        while len(self._sent) < len(self._buckets):
            self._send_next()
        with communicating():
            for work in self._sent:
                work.wait()
        is_right, self._sent, self._sent_too_soon = not self._sent_too_soon, [], False
        self._overlaps &= is_right
        return is_right

    def used(self) -> int:
        """A bit for each parameter, which is set if the parameter has a gradient on this rank."""
        return sum(1 << place for place, parameter in enumerate(self._parameters) if parameter.grad is not None)

    @torch.no_grad()
    def deliver(self, used: int) -> None:
        """Puts the sums in `.grad`. What no rank used keeps none, as on one device, so weight decay passes it by."""
        views, targets, sources = (view for bucket in self._buckets for view in bucket.views), [], []
        for place, (parameter, view) in enumerate(zip(self._parameters, views, strict=True)):
            if used >> place & 1:
                if parameter.grad is None or parameter.grad.is_sparse:
                    parameter.grad = torch.empty_like(parameter)
                targets.append(parameter.grad)
                sources.append(view)
        private.copy_all(targets, sources)
