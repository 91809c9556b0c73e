"""Runs a batch's groups, each as micro-batches, and computes the batch's gradient."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..._engine import Plan, out_of_memory
from ..core import private
from ..devices import Device
from ..micro_batching.draws import Draws
from ..micro_batching.micro_batches import AllReduce, MicroBatchThreads
from ..micro_batching.watch import Watch
from ..state.gradients import Gradients
from ..state.reachable import Reachable
from ..state.snapshot import Snapshot
from ..state.statistics import Statistics
from .gathered import GatheredGroup
from .group import Group, Loss, Values, add_values, spans_of
from .paging import Paging
from .uncut import UncutStrategies

# The runners that are in a step. `wrap` leaves what they call alone.
running: set[Runner] = set()


class Part(NamedTuple):
    """This rank's images of one group."""

    start: int
    stop: int
    # The whole group's share of the batch.
    share: float
    all_reduce: AllReduce | None = None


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
    def __init__(self, model: nn.Module, device: Device, user_loss: object = None) -> None:
        self.model, self.device, self.user_loss = model, device, user_loss
        self._draws: Callable[[], Draws | None] = lambda: None
        self._watch = Watch()
        # Older tensors that probes saw the user's code change in place, such as a teacher's weights.
        self.written: list[Tensor] = []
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

    def snapshot(self) -> Snapshot:
        reachable = Reachable(self.model, self.user_loss) if self.user_loss else None
        return Snapshot(self.model, self.device, reachable, self.written)

    @contextmanager
    def drawing(self, draws: Callable[[], Draws | None]) -> Iterator[None]:
        """Meanwhile, `draws` is asked for each group's."""
        earlier, self._draws = self._draws, draws
        try:
            yield
        finally:
            self._draws = earlier

    @contextmanager
    def watched_by(self, watch: Watch) -> Iterator[None]:
        earlier, self._watch = self._watch, watch
        try:
            yield
        finally:
            self._watch = earlier

    def backward(
        self, loss: Loss, batch: int, plan: Plan, gradients: Gradients, scale: float = 1.0, paging: Paging | None = None
    ) -> Values:
        """Leaves `scale` times the batch's gradient in `gradients`, and returns the batch's terms.

        Groups count by their size. If the step fails, it leaves no gradient, and the caller must restore the model's
        buffers. `paging` takes the place of the plan's.
        """
        groups = [Part(start, stop, (stop - start) / batch) for start, stop in spans_of(0, batch, plan.group)]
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
        paging, totals = paging or self._paging_for(plan), Values()
        strategies = UncutStrategies(self.model, self.device, plan)
        network = [self.model.get_submodule(name) for name in plan.network]
        if len(groups) > 1:
            statistics.remember()
        eager = private.eagerly() if plan.sync_batch_norm or paging or network else nullcontext()
        with eager, paged(paging), strategies.on_model():
            running.add(self)
            try:
                for start, stop, share, all_reduce in groups:
                    spans = spans_of(start, stop, plan.micro_batch)
                    means = gradients, paging, self.device, all_reduce, strategies.hooks, self._draws(), self._watch
                    group = Group(loss, spans, scale * share, *means)
                    if network:
                        threads = self._threads if plan.sync_batch_norm else None
                        values = GatheredGroup(group, network, plan.micro_batch, threads, statistics).run(start, stop)
                    elif plan.sync_batch_norm:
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
            finally:
                running.discard(self)
        if len(groups) > 1:
            statistics.adopt_mean()
        self.moved_bytes = strategies.moved_bytes + (paging.paged_bytes if paging else 0)
        return totals
