"""Runs a batch's groups, each as micro-batches, and computes the batch's gradient."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .._engine import Plan, out_of_memory
from . import private
from .batch_norm import SyncBatchNormMode
from .device import Device
from .gradients import Gradients
from .micro_batches import AllReduce, DivergedError, MicroBatchThreads, Participant
from .paging import Paging
from .recompute import recomputing
from .statistics import Statistics
from .terms import Terms, common_ratio, counts_of, divisors_of, shares_of

# Images `start` to `stop` of the batch.
Span = tuple[int, int]
Loss = Callable[[int, int], Terms]
Values = dict[str, Tensor]


@dataclass(frozen=True)
class Layout:
    """How a batch runs."""

    group: int
    micro_batch: int
    # Whether micro-batches take turns and meet, or run one after another.
    meets: bool = False
    recomputed: Sequence[str] = ()
    paging: Paging | None = None

    @staticmethod
    def of(plan: Plan, device: Device) -> Layout:
        paging = Paging(device, plan._pager) if plan._pager else None
        return Layout(plan.group, plan.micro_batch, plan.meets, plan.recomputed, paging)


class Part(NamedTuple):
    """This rank's images of one group."""

    start: int
    stop: int
    # The whole group's share of the batch.
    share: float
    all_reduce: AllReduce | None = None


def _spans(start: int, stop: int, size: int) -> list[Span]:
    return [(first, min(first + size, stop)) for first in range(start, stop, size)]


def _add(totals: Values, values: Values, weight: float = 1.0) -> None:
    for name, value in values.items():
        totals[name] = totals.get(name, 0.0) + value * weight


def release_graph(error: BaseException) -> None:
    """Frees the activations that a failed step's traceback and autograd still hold."""
    traceback.clear_frames(error.__traceback__)
    # A cleared frame still holds its closure. Nobody reads a shortage's traceback, so that is taken apart.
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

    def backward(self, loss: Loss, batch: int, layout: Layout, gradients: Gradients, scale: float = 1.0) -> Values:
        """Leaves `scale` times the batch's gradient in `gradients`, and returns the batch's terms.

        Groups count by their size. If the step fails, it leaves no gradient, and has moved no running statistic.
        """
        groups = [Part(start, stop, (stop - start) / batch) for start, stop in _spans(0, batch, layout.group)]
        return self.run(loss, groups, layout, gradients, scale, Statistics(self.model), nullcontext())

    def run(
        self,
        loss: Loss,
        groups: Sequence[Part],
        layout: Layout,
        gradients: Gradients,
        scale: float,
        statistics: Statistics,
        last: AbstractContextManager[object],
    ) -> Values:
        """As `backward`. `last` surrounds the last group if its one backward leaves each gradient final."""
        totals: Values = {}
        # Compiled code would pass meetings and the pager by.
        needs_eager = layout.meets or layout.paging or layout.recomputed
        eager = torch.compiler.set_stance("force_eager") if needs_eager else nullcontext()
        with eager, paged(layout.paging), recomputing(self.model, layout.recomputed):
            try:
                for start, stop, share, all_reduce in groups:
                    spans = _spans(start, stop, layout.micro_batch)
                    group = _Group(loss, spans, scale * share, gradients, layout.paging, self.device, all_reduce)
                    if layout.meets:
                        values = group.in_turns(self._threads, statistics)
                    elif len(spans) == 1:
                        with last if stop == groups[-1].stop and not layout.paging else nullcontext():
                            values = group.uncut()
                    else:
                        values, self._counts_were_guessable = group.in_sequence(self._counts_were_guessable)
                    _add(totals, values, share)
                    if len(groups) > 1:
                        statistics.end_group(stop - start)
            except BaseException:
                gradients.take()
                statistics.rewind()
                raise
        if len(groups) > 1:
            statistics.adopt_mean()
        if layout.meets:
            self.device.note_libraries()
        return totals


def _counts_subject(terms: Terms) -> str:
    return f"the counts of {', '.join(terms)}"


class _Pass(NamedTuple):
    """What came of running a group's micro-batches one after another."""

    values: Values | None  # `None` if the divisors were wrong beyond mending, so that it left no gradient
    counts: Tensor
    guessable: bool  # whether the first micro-batch's counts would have served for the group's


@dataclass
class _Group:
    loss: Loss
    spans: Sequence[Span]
    # What the gradient is multiplied by.
    weight: float
    gradients: Gradients
    paging: Paging | None
    device: Device
    all_reduce: AllReduce | None
    # What other ranks add to the counts. They are asked once, however often this one runs the group.
    _remote_counts: Tensor | None = None

    def _whole_counts(self, terms: Terms, own: Tensor) -> Tensor:
        if self.all_reduce and self._remote_counts is None:
            self._remote_counts = self.all_reduce.sum(_counts_subject(terms), own) - own
        return own if self._remote_counts is None else own + self._remote_counts

    def _next_turn(self) -> None:
        if self.paging:
            self.paging.pager.next_turn()

    def _differentiate(self, shares: Values, gradients: Gradients, link: Tensor | None = None) -> Values:
        total = torch.stack([*shares.values()]).sum() * self.weight
        roots = [root for root in ([total] if link is None else [total, link.sum()]) if root.requires_grad]
        gradients.expect(roots)
        self._next_turn()
        # The pager serves one thread at a time, and a meeting would block autograd's one thread for the device.
        threaded = torch.autograd.set_multithreading_enabled(self.paging is None and link is None)
        with threaded, torch.autocast(self.device.torch.type, enabled=False):
            if roots:
                (private.backward_under_modes if self.paging else torch.autograd.backward)(roots)
        return {name: share.detach() for name, share in shares.items()}

    def uncut(self) -> Values:
        self._next_turn()
        terms = self.loss(*self.spans[0])
        counts = self._whole_counts(terms, counts_of(terms))
        return self._differentiate(shares_of(terms, divisors_of(terms, counts)), self.gradients)

    def _each_terms(self) -> Iterator[Terms]:
        names = None
        for span in self.spans:
            self._next_turn()
            terms = self.loss(*span)
            names = names or list(terms)
            if list(terms) != names:
                raise DivergedError(f"one micro-batch's terms were {names} and another's {list(terms)}")
            yield terms

    def _count(self) -> Tensor:
        """The group's counts, from a pass that keeps no activation."""
        random = self.device.random_state()
        with torch.no_grad():
            each = list(self._each_terms())
            counts = self._whole_counts(each[0], torch.stack([counts_of(terms) for terms in each]).sum(dim=0))
        self.device.set_random_state(random)
        # Casts of the weights that were cached just now have no gradient.
        torch.clear_autocast_cache()
        return counts

    def _accumulate(self, counts: Tensor | None) -> _Pass:
        """Without `counts`, the divisors are guessed from the first micro-batch.

        If all turn out wrong by one ratio, as when the terms share a count, scaling the gradient mends it.
        """
        start, first_stop = self.spans[0]
        _, stop = self.spans[-1]
        gradients = self.gradients.nested()
        seen: list[Tensor] = []
        totals: Values = {}
        for terms in self._each_terms():
            seen.append(counts_of(terms))
            if len(seen) == 1:
                guess = divisors_of(terms, seen[0] * (stop - start) / (first_stop - start))
                guess = guess.masked_fill(guess == 0, 1)
                known = None if counts is None else divisors_of(terms, counts)
                # A guess that works is used even if the counts are known, so that earlier steps change no rounding.
                used = guess if known is None or common_ratio(guess, known) is not None else known
            _add(totals, self._differentiate(shares_of(terms, used), gradients))
        counts = self._whole_counts(terms, torch.stack(seen).sum(dim=0))
        divisors = divisors_of(terms, counts)
        guessable = common_ratio(guess, divisors) is not None
        if (ratio := common_ratio(used, divisors)) is None:
            gradients.undo()
            return _Pass(None, counts, guessable)
        gradients.keep(ratio)
        return _Pass({name: total * ratio for name, total in totals.items()}, counts, guessable)

    def in_sequence(self, guess: bool) -> tuple[Values, bool]:
        """Also returns whether the next group should `guess` its counts, or count them first."""
        random = self.device.random_state()
        values, counts, guessable = self._accumulate(None if guess else self._count())
        if values is None:
            self.device.set_random_state(random)
            values, _, guessable = self._accumulate(counts)
        if values is None:
            raise DivergedError("the loss's counts changed between two runs on the same images")
        return values, guessable

    def in_turns(self, threads: MicroBatchThreads, statistics: Statistics) -> Values:
        def work(
            span: Span, surroundings: list[Callable[[], AbstractContextManager[object]]], participant: Participant
        ) -> Values:
            with ExitStack() as stack:
                for surrounding in surroundings:
                    stack.enter_context(surrounding())
                with SyncBatchNormMode(participant, statistics, self.device.torch).active() as norms:
                    terms = self.loss(*span)
                counts = participant.sum(_counts_subject(terms), counts_of(terms))
                return self._differentiate(shares_of(terms, divisors_of(terms, counts)), self.gradients, norms.link)

        totals: Values = {}
        works = [partial(work, span, self._surroundings()) for span in self.spans]
        for values in threads.run(works, self._next_turn, self.all_reduce):
            _add(totals, values)
        return totals

    def _surroundings(self) -> list[Callable[[], AbstractContextManager[object]]]:
        """This thread's state, which a micro-batch's thread does not inherit."""
        current = self.device.as_current()
        default = torch.get_default_device()
        kind = self.device.torch.type
        dtype, enabled = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        return [
            lambda: current,
            lambda: nullcontext() if default.type == "cpu" else default,
            partial(torch.set_grad_enabled, torch.is_grad_enabled()),
            # A cached cast of a weight would join the micro-batches' graphs.
            partial(torch.autocast, kind, dtype, enabled, cache_enabled=False),
            self.paging.active if self.paging else nullcontext,
        ]
