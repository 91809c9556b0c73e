"""A step that every rank takes, or that none does."""

from __future__ import annotations

import json
import operator
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial, reduce
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch import distributed as dist

from ..._engine import Plan, RunError, out_of_memory
from ..core import private
from ..micro_batching.micro_batches import DivergedError, RetryError
from ..state.gradients import Gradients
from ..state.statistics import Statistics
from ..strategies.group import Loss, Values
from ..strategies.runner import Part, Runner, release_graph
from .buckets import Buckets, Flat
from .communicator import Communicator, communicating
from .sync_group import SyncGroup

# A BatchNorm sends two values per channel, and a count. The loss's counts fit in the least size.
_VALUES_PER_CHANNEL, _LEAST_BYTES = 2, 512
_TIMED_REDUCTIONS = 15


class _Outcome(NamedTuple):
    again: bool
    divergence: str | None
    terms: dict[str, float]
    # `Buckets.used`, in hexadecimal, and `Buckets.order`.
    used: str
    order: int


@contextmanager
def past_retrying() -> Iterator[None]:
    """The other ranks have gone on, so a step taken again here would synchronise with their next step."""
    try:
        yield
    except Exception as error:
        if (cause := out_of_memory(error)) is None:
            raise
        raise RunError(f"memory ran out after the workers had finished a step ({cause}); raise --memory") from error


class DistributedStep:
    """Ranks go through one sequence whatever fails: reductions, leaving, buckets, outcomes, statistics."""

    def __init__(self, communicator: Communicator, runner: Runner) -> None:
        self._communicator, self._runner = communicator, runner
        self._buckets = Buckets(communicator, [each for each in runner.model.parameters() if each.requires_grad])
        self._norms = [layer for layer in runner.model.modules() if isinstance(layer, private.BatchNorm)]
        self._sync_groups: dict[tuple[int, ...], SyncGroup] = {}
        self._parts: list[Part] = []
        self._joined: list[SyncGroup] = []
        self._share = 0.0
        # Room for the running statistics, by their type and shapes.
        self._flats: dict[tuple[object, ...], Flat] = {}

    def _sync_group_of(self, ranks: tuple[int, ...]) -> SyncGroup | None:
        """`None` if this rank is not among `ranks`. Every rank must ask, since all take part in making the group."""
        group = self._communicator.group_of(ranks)
        if self._communicator.rank not in ranks:
            return None
        if ranks not in self._sync_groups:
            values = max((_VALUES_PER_CHANNEL * norm.num_features + 1 for norm in self._norms), default=0)
            is_double = any(each.dtype == torch.float64 for each in self._runner.model.parameters())
            size = max(values * (8 if is_double else 4), _LEAST_BYTES)
            slot = ranks.index(self._communicator.rank)
            self._sync_groups[ranks] = SyncGroup(group, slot, len(ranks), size, self._communicator.device)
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
                self._parts.append(Part(start, stop, (end - first) / batch, sync_group))
                self._joined += [sync_group] if sync_group else []
        return bool(self._joined)

    def backward(self, loss: Loss, plan: Plan, gradients: Gradients, scale: float = 1.0) -> Values:
        """As `Runner.backward`, for the whole batch. `loss` takes indices into this rank's share."""
        statistics, totals, failure = Statistics(self._runner.model), {}, None
        self._buckets.follow_strides()
        # NCCL can deadlock if ranks start two groups' collectives in different orders.
        last = nullcontext() if self._joined else self._buckets.overlapping()
        try:
            totals = self._runner.run(loss, self._parts, plan, gradients, scale, statistics, last)
        except Exception as error:
            if out_of_memory(error) is None and not isinstance(error, (DivergedError, RetryError)):
                raise
            # Concluding needs a little memory.
            release_graph(error)
            failure = error
        try:
            with past_retrying():
                own = json.dumps(self._conclude(totals, failure)).encode()
                outcomes = [_Outcome(*json.loads(each)) for each in self._communicator.exchange(own)]
                if is_scrambled := len({each.order for each in outcomes}) > 1:
                    self._buckets.make_contiguous()
                again = is_scrambled or any(each.again for each in outcomes)
                if not (again or any(each.divergence for each in outcomes)):
                    return self._adopt(outcomes, statistics)
            gradients.take()
            if failure is not None and not isinstance(failure, DivergedError):
                raise failure
            # A rank that gives up leaves the others' reductions out of step, which is no fault of the model.
            if again:
                raise RetryError
            raise DivergedError(next(each.divergence for each in outcomes if each.divergence))
        finally:
            # Its traceback holds this frame, and with it the graph.
            del failure

    def _conclude(self, totals: Values, failure: Exception | None) -> _Outcome:
        agreed = [sync_group.leave() for sync_group in self._joined]
        divergence = None if all(agreed) else "the ranks reached different BatchNorm layers, or gave different terms"
        is_summed, has_diverged = self._buckets.finish(), isinstance(failure, DivergedError)
        values = torch.stack(list(totals.values())).tolist() if totals else []
        return _Outcome(
            again=not is_summed or (failure is not None and not has_diverged),
            divergence=str(failure) if has_diverged else divergence,
            terms=dict(zip(totals, values, strict=True)),
            used=f"{self._buckets.used():x}",
            order=self._buckets.order,
        )

    def _adopt(self, outcomes: Sequence[_Outcome], statistics: Statistics) -> Values:
        self._buckets.deliver(reduce(operator.or_, (int(each.used, 16) for each in outcomes)))
        if statistics.buffers:
            self._average(statistics.buffers)
        like = next(self._runner.model.parameters())
        dtype = torch.promote_types(like.dtype, torch.float32)
        names = dict.fromkeys(name for each in outcomes for name in each.terms)
        sums = [sum(each.terms.get(name, 0.0) for each in outcomes) for name in names]
        return dict(zip(names, torch.tensor(sums, dtype=dtype, device=like.device).unbind(), strict=True))

    def _average(self, buffers: Sequence[Tensor]) -> None:
        """Over the ranks, by their shares of the batch. The number of operations does not grow with the buffers."""
        by_type: dict[torch.dtype, list[Tensor]] = {}
        for buffer in buffers:
            by_type.setdefault(buffer.dtype, []).append(buffer)
        flats = []
        for dtype, alike in by_type.items():
            if (key := (dtype, *(each.shape for each in alike))) not in self._flats:
                self._flats[key] = Flat(alike)
            flats.append(self._flats[key])
            private.copy_all(flats[-1].views, alike)
        weighted = torch.cat([each.flat.double() for each in flats]).mul_(self._share)
        with communicating():
            dist.all_reduce(weighted, group=self._communicator.everyone)
        means = weighted.split([len(each.flat) for each in flats])
        for alike, each, mean in zip(by_type.values(), flats, means, strict=True):
            each.flat.copy_(mean if each.flat.is_floating_point() else mean.round())
            private.copy_all(alike, each.views)

    def seconds(self) -> tuple[float, float]:
        """What this rank's reductions take per step, and what summing the gradient takes."""
        value = torch.zeros(1, dtype=torch.float32, device=self._communicator.device)

        def median(work: Callable[[], object], times: int) -> float:
            seconds = []
            for _ in range(times):
                started = time.perf_counter()
                work()
                # Waits for a GPU.
                value.item()
                seconds.append(time.perf_counter() - started)
            return sorted(seconds)[times // 2]

        reduction = sum(median(partial(each.sum, "timing", value), _TIMED_REDUCTIONS) for each in self._joined)
        return reduction * (2 * sum(norm.training for norm in self._norms) + 1), median(self._buckets.finish, 3)
