"""Computes one group's gradient: uncut, as micro-batches in sequence, or as micro-batches that take turns."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from typing import NamedTuple

import torch
from torch import Tensor

from ..core import private
from ..core.terms import Terms, common_ratio, counts_of, divisors_of, shares_of, values_of
from ..devices import Device
from ..micro_batching.batch_norm import SyncBatchNormMode
from ..micro_batching.draws import Draws
from ..micro_batching.micro_batches import AllReduce, DivergedError, MicroBatchThreads, Participant
from ..micro_batching.watch import Watch
from ..state.gradients import Gradients
from ..state.statistics import Statistics
from .paging import Paging

# Images `start` to `stop` of the batch.
Span = tuple[int, int]
Loss = Callable[[int, int], Terms]
Values = dict[str, Tensor]
Surrounding = Callable[[], AbstractContextManager[object]]


def spans_of(start: int, stop: int, size: int) -> list[Span]:
    return [(first, min(first + size, stop)) for first in range(start, stop, size)]


@contextmanager
def entered(surroundings: Sequence[Surrounding]) -> Iterator[None]:
    with ExitStack() as stack:
        for surrounding in surroundings:
            stack.enter_context(surrounding())
        yield


def add_values(totals: Values, values: Values, weight: float = 1.0) -> None:
    for name, value in values.items():
        weighted = value if weight == 1 else value * weight
        totals[name] = totals[name] + weighted if name in totals else weighted


def _counts_subject(terms: Terms) -> str:
    return f"the counts of {', '.join(terms)}"


class _Pass(NamedTuple):
    """What came of running a group's micro-batches one after another."""

    values: Values | None  # `None` if the divisors were wrong beyond mending, so that it left no gradient
    counts: Tensor
    guessable: bool  # whether the first micro-batch's counts would have served for the group's


@dataclass
class Group:
    loss: Loss
    spans: Sequence[Span]
    # What the gradient is multiplied by.
    weight: float
    gradients: Gradients
    paging: Paging | None
    device: Device
    all_reduce: AllReduce | None
    # Gives the saved-tensor hooks for one forward pass.
    hooks: Surrounding
    draws: Draws | None
    watch: Watch
    # What other ranks add to the counts. They are asked once, however often this one runs the group.
    _remote_counts: Tensor | None = None

    def _whole_counts(self, terms: Terms, own: Tensor) -> Tensor:
        if self.all_reduce and self._remote_counts is None:
            self._remote_counts = self.all_reduce.sum(_counts_subject(terms), own) - own
        return own if self._remote_counts is None else own + self._remote_counts

    def next_turn(self) -> None:
        if self.paging:
            self.paging.pager.next_turn()

    @cached_property
    def _drawing(self) -> Callable[[int, int], AbstractContextManager[object]]:
        return self.draws.next_call(self.spans[-1][1] - self.spans[0][0]) if self.draws else lambda *_: nullcontext()

    def _terms(self, span: Span) -> Terms:
        def run() -> Terms:
            with self.hooks(), self._drawing(span[0] - self.spans[0][0], span[1] - self.spans[0][0]):
                return self.loss(*span)

        return self.watch.loss(run) if span == self.spans[0] else run()

    def backward(
        self, seeded: Sequence[tuple[Tensor, Tensor | None]], gradients: Gradients, link: Tensor | None = None
    ) -> None:
        """From tensors, each with its gradient unless it is one number."""
        pairs = [pair for pair in (*seeded, *([] if link is None else [(link.sum(), None)])) if pair[0].requires_grad]
        roots, seeds = [root for root, _ in pairs], [seed for _, seed in pairs]
        gradients.expect(roots)
        self.next_turn()
        # The pager serves one thread at a time, and a waiting micro-batch would block autograd's device thread.
        is_threaded = torch.autograd.is_multithreading_enabled() and self.paging is None and link is None
        with (
            torch.autograd.set_multithreading_enabled(is_threaded),
            torch.autocast(self.device.torch.type, enabled=False),
        ):
            if roots:
                (private.backward_under_modes if self.paging else torch.autograd.backward)(roots, seeds)

    def differentiate(self, shares: Values, gradients: Gradients, link: Tensor | None = None) -> Values:
        total = reduce(torch.add, shares.values())
        self.backward([(total if self.weight == 1 else total * self.weight, None)], gradients, link)
        return {name: share.detach() for name, share in shares.items()}

    def uncut(self) -> Values:
        self.next_turn()
        terms = self._terms(self.spans[0])
        if self.all_reduce is None:
            return self.differentiate(values_of(terms), self.gradients)
        counts = self._whole_counts(terms, counts_of(terms))
        return self.differentiate(shares_of(terms, divisors_of(terms, counts)), self.gradients)

    def _each_terms(self) -> Iterator[Terms]:
        names = None
        for span in self.spans:
            self.next_turn()
            terms = self._terms(span)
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
            add_values(totals, self.differentiate(shares_of(terms, used), gradients))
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
        def work(span: Span, surroundings: list[Surrounding], participant: Participant) -> Values:
            with entered(surroundings):
                with SyncBatchNormMode(participant, statistics, self.device.torch).active() as norms:
                    terms = self._terms(span)
                counts = participant.sum(_counts_subject(terms), counts_of(terms))
                return self.differentiate(shares_of(terms, divisors_of(terms, counts)), self.gradients, norms.link)

        totals: Values = {}
        works = [partial(work, span, [*self.surroundings(), self.paged]) for span in self.spans]
        for values in threads.run(works, self.next_turn, self.all_reduce):
            add_values(totals, values)
        return totals

    def paged(self) -> AbstractContextManager[object]:
        return self.paging.active() if self.paging else nullcontext()

    def surroundings(self) -> list[Surrounding]:
        """This thread's state, which neither a micro-batch's thread nor backward inherits."""
        default = torch.get_default_device()
        kind = self.device.torch.type
        dtype, enabled = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        return [
            self.device.as_current(),
            lambda: nullcontext() if default.type == "cpu" else default,
            partial(torch.set_grad_enabled, torch.is_grad_enabled()),
            # A cached cast of a weight would join the micro-batches' graphs.
            partial(torch.autocast, kind, dtype, enabled, cache_enabled=False),
        ]
