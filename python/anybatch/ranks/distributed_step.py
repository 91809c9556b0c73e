"""A step that every rank takes, or that none does."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import distributed as dist

from .._engine import RunError, out_of_memory
from ..step import private
from ..step.gradients import Gradients
from ..step.micro_batches import DivergedError
from ..step.runner import Layout, Loss, Part, Runner, Values, release_graph
from ..step.statistics import Statistics
from .buckets import Buckets
from .communicator import Communicator, talking
from .sync_group import SyncGroup

# A BatchNorm's meeting has three values a channel. Counts and narrow layers fit in the least.
_VALUES_A_CHANNEL, _LEAST_VALUES = 3, 64
_TIMED_MEETINGS = 15


class RetryError(Exception):
    """Another rank ran out of memory. Nothing has changed here, and the step must be taken again."""


class _Outcome(NamedTuple):
    again: bool
    divergence: str | None
    terms: dict[str, float]
    unused: set[int]


@contextmanager
def past_retrying() -> Iterator[None]:
    """The other ranks have gone on, so a step taken again here would meet their next one."""
    try:
        yield
    except Exception as error:
        if (cause := out_of_memory(error)) is None:
            raise
        raise RunError(f"memory ran out after the workers had finished a step ({cause}); raise --memory") from error


class DistributedStep:
    """Ranks go through one sequence whatever befalls them: meetings, leaving, buckets, outcomes, statistics."""

    def __init__(self, communicator: Communicator, runner: Runner) -> None:
        self._communicator, self._runner = communicator, runner
        self._buckets = Buckets(communicator, [each for each in runner.model.parameters() if each.requires_grad])
        self._norms = [layer for layer in runner.model.modules() if isinstance(layer, private.BatchNorm)]
        self._sync_groups: dict[tuple[int, ...], SyncGroup] = {}
        self._parts: list[Part] = []
        self._joined: list[SyncGroup] = []
        self._share = 0.0

    def _sync_group_of(self, ranks: tuple[int, ...]) -> SyncGroup:
        if ranks not in self._sync_groups:
            values = max([_LEAST_VALUES, *(_VALUES_A_CHANNEL * norm.num_features for norm in self._norms)])
            self._sync_groups[ranks] = SyncGroup(
                self._communicator.group_of(ranks), len(ranks), values, self._communicator.device
            )
        return self._sync_groups[ranks]

    def divide(self, shares: Sequence[int], group: int) -> bool:
        """Each rank has the next `shares[rank]` images. Returns whether a group of this one's has images elsewhere."""
        spans, batch = list(pairwise(accumulate(shares, initial=0))), sum(shares)
        own_start, own_stop = spans[self._communicator.rank]
        self._parts, self._joined, self._share = [], [], (own_stop - own_start) / batch
        for first in range(0, batch, group):
            end = min(first + group, batch)
            ranks = tuple(rank for rank, (start, stop) in enumerate(spans) if max(start, first) < min(stop, end))
            sync_group = self._sync_group_of(ranks) if len(ranks) > 1 else None
            if self._communicator.rank in ranks:
                start, stop = max(first, own_start) - own_start, min(end, own_stop) - own_start
                self._parts.append(Part(start, stop, (end - first) / batch, sync_group.sum if sync_group else None))
                self._joined += [sync_group] if sync_group else []
        return bool(self._joined)

    def backward(self, loss: Loss, layout: Layout, gradients: Gradients, scale: float = 1.0) -> Values:
        """As `Runner.backward`, for the whole batch. `loss` takes indices into this rank's share."""
        statistics, totals, failure = Statistics(self._runner.model), {}, None
        # NCCL can deadlock if ranks start two groups' collectives in different orders.
        last = nullcontext() if self._joined else self._buckets.overlapping()
        try:
            totals = self._runner.run(loss, self._parts, layout, gradients, scale, statistics, last)
        except Exception as error:
            if out_of_memory(error) is None and not isinstance(error, DivergedError):
                raise
            # Concluding needs a little memory.
            release_graph(error)
            failure = error
        try:
            with past_retrying():
                outcomes = self._communicator.exchange(self._conclude(totals, failure))
                if not any(each.again or each.divergence for each in outcomes):
                    return self._adopt(outcomes, statistics)
            gradients.take()
            statistics.rewind()
            if failure is not None and not isinstance(failure, DivergedError):
                raise failure
            # A rank that gives up leaves the others' meetings out of step, which is no fault of the model.
            if any(each.again for each in outcomes):
                raise RetryError
            raise DivergedError(next(each.divergence for each in outcomes if each.divergence))
        finally:
            # Its traceback holds this frame, and with it the graph.
            del failure

    def _conclude(self, totals: Values, failure: Exception | None) -> _Outcome:
        agreed = [sync_group.leave() for sync_group in self._joined]
        divergence = None if all(agreed) else "the ranks reached different BatchNorm layers, or gave different terms"
        is_summed, has_diverged = self._buckets.finish(), isinstance(failure, DivergedError)
        return _Outcome(
            again=not is_summed or (failure is not None and not has_diverged),
            divergence=str(failure) if has_diverged else divergence,
            terms={name: float(value) for name, value in totals.items()},
            unused=self._buckets.unused(),
        )

    def _adopt(self, outcomes: Sequence[_Outcome], statistics: Statistics) -> Values:
        self._buckets.deliver(set.intersection(*(each.unused for each in outcomes)))
        if buffers := statistics.buffers:
            weighted = torch.cat([buffer.flatten() for buffer in buffers]).double() * self._share
            with talking():
                dist.all_reduce(weighted, group=self._communicator.everyone)
            for buffer, mean in zip(buffers, weighted.split([each.numel() for each in buffers]), strict=True):
                buffer.copy_((mean if buffer.is_floating_point() else mean.round()).view_as(buffer))
        like = next(self._runner.model.parameters())
        dtype = torch.promote_types(like.dtype, torch.float32)
        names = (name for each in outcomes for name in each.terms)
        sums = {name: sum(each.terms.get(name, 0.0) for each in outcomes) for name in dict.fromkeys(names)}
        return {name: torch.tensor(total, dtype=dtype, device=like.device) for name, total in sums.items()}

    def seconds(self) -> tuple[float, float]:
        """What this rank's meetings take a step, and what summing the gradient takes."""
        value = torch.zeros(1, device=self._communicator.device)

        def median(work: Callable[[], object], times: int) -> float:
            seconds = []
            for _ in range(times):
                started = time.perf_counter()
                work()
                # Waits for a GPU.
                value.item()
                seconds.append(time.perf_counter() - started)
            return sorted(seconds)[times // 2]

        meeting = sum(median(partial(sync_group.sum, "timing", value), _TIMED_MEETINGS) for sync_group in self._joined)
        return meeting * (2 * sum(norm.training for norm in self._norms) + 1), median(self._buckets.finish, 3)
