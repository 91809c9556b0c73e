"""Sums the ranks' gradients, in buckets that every rank sends in one order."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist

from ..step import private
from .communicator import Communicator, talking

# A bucket is about an eighth of the gradient, so that most of it travels during backward; within these bytes.
_BUCKETS, _SMALLEST, _LARGEST = 8, 1 << 20, 25 << 20


class _Bucket:
    def __init__(self, parameters: list[Tensor]) -> None:
        self.parameters, sizes = parameters, [each.numel() for each in parameters]
        self.flat = parameters[0].new_zeros(sum(sizes))
        self.views = [part.view(each.shape) for part, each in zip(self.flat.split(sizes), parameters, strict=True)]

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

    @torch.no_grad()
    def _send_next(self) -> None:
        bucket = self._buckets[len(self._sent)]
        bucket.fill()
        with talking():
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
        with talking():
            for work in self._sent:
                work.wait()
        is_right, self._sent, self._sent_too_soon = not self._sent_too_soon, [], False
        self._overlaps &= is_right
        return is_right

    def unused(self) -> set[int]:
        """The places of the parameters that have no gradient here."""
        return {place for place, parameter in enumerate(self._parameters) if parameter.grad is None}

    @torch.no_grad()
    def deliver(self, unused: Collection[int]) -> None:
        """Puts the sums in `.grad`. What no rank used keeps none, as on one device, so weight decay passes it by."""
        views, targets, sources = (view for bucket in self._buckets for view in bucket.views), [], []
        for place, (parameter, view) in enumerate(zip(self._parameters, views, strict=True)):
            if place not in unused:
                if parameter.grad is None or parameter.grad.is_sparse:
                    parameter.grad = torch.empty_like(parameter)
                targets.append(parameter.grad)
                sources.append(view)
        private.copy_all(targets, sources)
