"""Runs a batch's groups, each as micro-batches, and adds the batch's gradient to the model's."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from .batch_norm import MeetingNorms
from .device import Device
from .meeting import Crew, Seat
from .paging import Paging
from .statistics import Statistics
from .terms import Terms, counts_of, shares_of

# Images `start` to `stop` of the batch.
Span = tuple[int, int]
Loss = Callable[[int, int], Terms]
Values = dict[str, Tensor]


@dataclass(frozen=True)
class Layout:
    """How one batch runs."""

    groups: Sequence[Sequence[Span]]
    paging: Paging | None = None
    # A probe's one image must cost what a micro-batch does, and may be too small for BatchNorm alone.
    always_meet: bool = False


def _add(totals: Values, values: Values, weight: float = 1.0) -> None:
    for name, value in values.items():
        totals[name] = totals.get(name, 0.0) + value * weight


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
        # The frames hold the graph, and restoring all of it could take many times the budget.
        traceback.clear_frames(error.__traceback__)
        raise
    finally:
        paging.finish()


class Runner:
    def __init__(self, model: nn.Module, device: Device) -> None:
        self._model, self._device = model, device
        self._crew = Crew()

    def backward(self, loss: Loss, layout: Layout, scale: float, statistics: Statistics) -> Values:
        """Adds `scale` times the batch's gradient to `.grad`, and returns the batch's terms.

        Groups count by their size. If the step fails, the running statistics are left as they were.
        """
        batch = layout.groups[-1][-1][1]
        totals: Values = {}
        try:
            with paged(layout.paging):
                for spans in layout.groups:
                    images = spans[-1][1] - spans[0][0]
                    share = images / batch
                    if len(spans) == 1 and not layout.always_meet:
                        values = self._uncut(loss, spans[0], scale * share, layout.paging)
                    else:
                        values = self._in_turns(loss, spans, scale * share, layout.paging, statistics)
                    _add(totals, values, share)
                    if images < batch:
                        statistics.end_group(images)
        except BaseException:
            statistics.rewind()
            raise
        if len(layout.groups) > 1:
            statistics.adopt_mean()
        return totals

    def _differentiate(self, shares: Values, weight: float, link: Tensor | None = None) -> Values:
        total = torch.stack([*shares.values()]).sum() * weight
        roots = [
            root for root in (total, None if link is None else link.sum()) if root is not None and root.requires_grad
        ]
        with torch.autocast(self._device.torch.type, enabled=False):
            if roots:
                torch.autograd.backward(roots)
        return {name: share.detach() for name, share in shares.items()}

    def _uncut(self, loss: Loss, span: Span, weight: float, paging: Paging | None) -> Values:
        terms = loss(*span)
        if paging is not None:
            paging.pager.next_turn()
        # The pager serves one thread at a time.
        with torch.autograd.set_multithreading_enabled(paging is None):
            return self._differentiate(shares_of(terms, counts_of(terms)), weight)

    def _in_turns(
        self, loss: Loss, spans: Sequence[Span], weight: float, paging: Paging | None, statistics: Statistics
    ) -> Values:
        counters = statistics.counters()

        def work(span: Span, surroundings: list[Callable[[], AbstractContextManager[object]]], seat: Seat) -> Values:
            with ExitStack() as stack:
                for surrounding in surroundings:
                    stack.enter_context(surrounding())
                with MeetingNorms(seat, counters, self._device.torch) as norms:
                    terms = loss(*span)
                counts = seat.sum(f"the counts of {', '.join(terms)}", counts_of(terms))
                assert counts is not None
                return self._differentiate(shares_of(terms, counts), weight, norms.link)

        works = [partial(work, span, self._surroundings(paging)) for span in spans]
        totals: Values = {}
        for values in self._crew.run(works, paging.pager.next_turn if paging else lambda: None):
            _add(totals, values)
        return totals

    def _surroundings(self, paging: Paging | None) -> list[Callable[[], AbstractContextManager[object]]]:
        """This thread's state, which a micro-batch's thread does not inherit."""
        kind, current = self._device.torch.type, self._device.as_current()
        dtype, enabled = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        return [
            lambda: current,
            partial(torch.set_grad_enabled, torch.is_grad_enabled()),
            # A cached cast of a weight would join the micro-batches' graphs.
            partial(torch.autocast, kind, dtype, enabled, cache_enabled=False),
            # Backward stays on its micro-batch's thread: a meeting would block autograd's one thread for the device.
            partial(torch.autograd.set_multithreading_enabled, False),
            paging.active if paging else nullcontext,
        ]
