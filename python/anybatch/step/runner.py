"""Runs a batch's groups, each as micro-batches, and computes the batch's gradient."""

from __future__ import annotations

import traceback
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple

import torch
from torch import nn

from .._engine import Plan, out_of_memory
from .devices import Device
from .gradients import Gradients
from .group import Group, Loss, Span, Values, add_values
from .micro_batches import AllReduce, MicroBatchThreads
from .offload import Offloader
from .paging import Paging
from .recompute import recomputing
from .saved_tensors import SavedTensors, Segment, marking
from .statistics import Statistics
from .terms import Terms


class Part(NamedTuple):
    """This rank's images of one group."""

    start: int
    stop: int
    # The whole group's share of the batch.
    share: float
    all_reduce: AllReduce | None = None


def _spans(start: int, stop: int, size: int) -> list[Span]:
    return [(first, min(first + size, stop)) for first in range(start, stop, size)]


def release_graph(error: BaseException) -> None:
    """Frees the activations that a failed step's traceback and autograd still hold."""
    traceback.clear_frames(error.__traceback__)
    # A cleared frame still holds its closure. Nobody reads an out-of-memory traceback, so that is taken apart.
    entry = error.__traceback__ if out_of_memory(error) is not None else None
    while entry is not None:
        following = entry.tb_next
        entry.tb_next = None
        entry = following
    # A failed backward leaves tasks in this thread's queue, with their graph, until another backward drops them.
    torch.zeros((), device="cpu", requires_grad=True).backward()


@contextmanager
def paged(paging: Paging | None) -> Iterator[None]:
    """One step under `paging`, if there is one."""
    if paging is None:
        yield
        return
    try:
        with paging.active():
            yield
    except BaseException as error:
        # Restoring all of the graph could take many times the budget.
        release_graph(error)
        raise
    finally:
        paging.finish()


class Runner:
    def __init__(self, model: nn.Module, device: Device) -> None:
        self.model, self.device = model, device
        self._threads = MicroBatchThreads()
        self._counts_were_guessable = True
        # A pager learns from one step for the next, so it lasts as long as its plan.
        self._paging: tuple[Plan, Paging] | None = None
        # Bytes that left the device in the last step.
        self.moved_bytes = 0

    def _paging_for(self, plan: Plan) -> Paging | None:
        if (settings := plan._pager) is None:
            return None
        if self._paging is None or self._paging[0] is not plan:
            self._paging = plan, Paging(self.device, settings)
        return self._paging[1]

    def _with_hooks(self, loss: Loss, plan: Plan, segments: Sequence[Segment], offloaders: list[Offloader]) -> Loss:
        """Each call gets saved-tensor hooks of its own, on its own thread."""
        host_bytes, file_bytes, folder = plan._stores
        store = self.device.host_store(host_bytes, folder) if any(each.offloads for each in segments) else None
        together = plan.group / plan.micro_batch if plan.sync_batch_norm else 1

        def hooked(start: int, stop: int) -> Terms:
            offloader = Offloader(store, int(file_bytes / together)) if store else None
            offloaders.extend([offloader] if offloader else [])
            with SavedTensors(self.device.torch, segments, offloader).active():
                return loss(start, stop)

        return hooked

    def backward(
        self, loss: Loss, batch: int, plan: Plan, gradients: Gradients, scale: float = 1.0, paging: Paging | None = None
    ) -> Values:
        """Leaves `scale` times the batch's gradient in `gradients`, and returns the batch's terms.

        Groups count by their size. If the step fails, it leaves no gradient, and the caller must restore the model's
        buffers. `paging` takes the place of the plan's.
        """
        groups = [Part(start, stop, (stop - start) / batch) for start, stop in _spans(0, batch, plan.group)]
        return self.run(loss, groups, plan, gradients, scale, Statistics(self.model), nullcontext(), paging)

    def run(
        self,
        loss: Loss,
        groups: Sequence[Part],
        plan: Plan,
        gradients: Gradients,
        scale: float,
        statistics: Statistics,
        last: AbstractContextManager[object],
        paging: Paging | None = None,
    ) -> Values:
        """As `backward`. `last` surrounds the last group if its one backward leaves each gradient final."""
        paging, segments = paging or self._paging_for(plan), [Segment(*each) for each in plan._segments]
        totals: Values = {}
        offloaders: list[Offloader] = []
        if segments:
            loss = self._with_hooks(loss, plan, segments, offloaders)
        if len(groups) > 1:
            statistics.remember()
        # Compiled code would pass synchronised BatchNorm, the modules' hooks and the pager by.
        needs_eager = plan.sync_batch_norm or paging or plan.recomputed or segments
        eager = torch.compiler.set_stance("force_eager") if needs_eager else nullcontext()
        with eager, paged(paging), marking(self.model, segments), recomputing(self.model, plan.recomputed):
            try:
                for start, stop, share, all_reduce in groups:
                    spans = _spans(start, stop, plan.micro_batch)
                    group = Group(loss, spans, scale * share, gradients, paging, self.device, all_reduce)
                    if plan.sync_batch_norm:
                        values = group.in_turns(self._threads, statistics)
                    elif len(spans) == 1:
                        with last if stop == groups[-1].stop and not paging else nullcontext():
                            values = group.uncut()
                    else:
                        values, self._counts_were_guessable = group.in_sequence(self._counts_were_guessable)
                    add_values(totals, values, share)
                    if len(groups) > 1:
                        statistics.end_group(stop - start)
            except BaseException:
                gradients.take()
                raise
        if len(groups) > 1:
            statistics.adopt_mean()
        self.moved_bytes = sum(each.moved_bytes for each in offloaders) + (paging.paged_bytes if paging else 0)
        return totals
