"""One device's budget: it traces or plans each forward pass, and shares the room among those before one backward."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from .._engine import LiveBudget, Placement, Plan, Traces, out_of_memory
from ..step.devices import Cuda, device_of
from ..step.strategies.uncut import UncutStrategies
from .cut_modules import cutting
from .inputs import Forward, tensors_within
from .traced_pass import TracedPass, Tracing

# A model whose modes change all the time, as with layers that are switched at random, keeps only the latest.
_MOST_MODES = 16


@dataclass
class _Known:
    """Of one module in one mode."""

    name: str
    traces: Traces = field(default_factory=Traces)
    # The largest that was traced.
    volume: int = 0
    # The bytes of gradients that existed during a trace, which therefore does not show them.
    gradient_bytes: int = 0
    # By how many passes were waiting for backward when it began: the traces and volumes of those that followed it.
    later: dict[int, list[tuple[Traces, int]]] = field(default_factory=dict)


@dataclass(eq=False)
class _Waiting:
    """A forward pass before its backward. Only its graph keeps this alive."""

    known: _Known
    volume: int
    position: int


class Budget:
    def __init__(
        self, placement: Placement, where: torch.device, is_command: bool, always_cuts: bool, say: Callable[[str], None]
    ) -> None:
        self._device, self._say = device_of(where), say
        self._engine = LiveBudget(placement, self._device, is_command)
        self._tracing = Tracing(self._engine, self._device, always_cuts)
        self._known: weakref.WeakKeyDictionary[nn.Module, dict[object, _Known]] = weakref.WeakKeyDictionary()
        self._waiting: weakref.WeakKeyDictionary[_Waiting, None] = weakref.WeakKeyDictionary()
        # The traced module with the largest step, until its plan has been told.
        self._untold: _Known | None = None
        self._told: list[str] = []
        self._will_tell = is_command and _is_first_rank()
        if isinstance(self._device, Cuda) and self._engine.cap is not None:
            self._device.cap(self._engine.cap)
            weakref.finalize(self, self._device.uncap).atexit = False
        for warning in self._engine.warnings:
            say(warning)

    def _known_of(self, forward: Forward) -> _Known:
        modes = self._known.setdefault(forward.module, {})
        if (known := modes.get(forward.mode)) is None:
            if len(modes) == _MOST_MODES:
                del modes[next(iter(modes))]
            known = modes[forward.mode] = _Known(type(forward.module).__name__)
        return known

    def plan_for(self, forward: Forward) -> Plan | None:
        """`None` if the pass has to be traced."""
        known = self._known_of(forward)
        if warning := self._engine.note_peak():
            self._say(warning)
        unallocated = known.gradient_bytes and max(known.gradient_bytes - forward.gradient_bytes(), 0)
        later = sum(traces.plain_peak(volume) for traces, volume in known.later.get(len(self._waiting), ()))
        if known is self._untold:
            self.tell_plan(later)
        plan = self._engine.plan(known.traces, forward.volume, unallocated, later)
        for note in plan.notes if plan and not self._will_tell else ():
            if note not in self._told:
                self._say(note)
        return plan

    def tell_plan(self, later: int = 0) -> None:
        """That of the largest traced batch, since the second may be an epoch's short last one."""
        if (known := self._untold) and (plan := self._engine.plan(known.traces, known.volume, 0, later)):
            self._untold, self._will_tell, self._told = None, False, plan.notes
            self._say(f"{known.name}, {plan}")

    def _learn(self, known: _Known, volume: int, gradient_bytes: int, profile: str, micro_batch: int) -> None:
        known.traces.add(volume, profile, micro_batch)
        known.volume, known.gradient_bytes = max(known.volume, volume), max(known.gradient_bytes, gradient_bytes)
        if self._will_tell:
            known = max(known, self._untold or known, key=lambda each: each.traces.plain_peak(each.volume))
            self._untold = known

    def _on_backward(self, _: _Waiting, *__: object) -> None:
        passes = list(self._waiting)
        self._waiting.clear()
        for at, each in enumerate(passes, 1):
            if len(passes) - at >= len(each.known.later.get(each.position, ())):
                each.known.later[each.position] = [(later.known.traces, later.volume) for later in passes[at:]]

    def _follow(self, forward: Forward, plan: Plan) -> Any:
        if plan.strategy == "whole":
            return forward.run()
        strategies = UncutStrategies(forward.module, self._device, plan)
        with cutting(forward.module, plan, self._device, self._say), strategies.on_model(), strategies.hooks():
            return forward.run()

    def run(self, forward: Forward, plan: Plan | None) -> Any:
        known = self._known_of(forward)
        waiting = _Waiting(known, forward.volume, len(self._waiting))
        if plan is None:
            learn = partial(self._learn, known, forward.volume, forward.gradient_bytes())
            output = TracedPass(self._tracing, forward, learn, is_first=not self._waiting).run()
        else:
            try:
                output = self._follow(forward, plan)
            except Exception as error:
                if out_of_memory(error) is not None:
                    # A loop that goes on after the error gets a new trace.
                    known.traces = Traces()
                raise
        self._waiting[waiting] = None
        for node in {tensor.grad_fn for tensor in tensors_within(output)}:
            if node is not None:
                node.register_prehook(partial(self._on_backward, waiting))
        return output


def _is_first_rank() -> bool:
    distributed = torch.distributed
    return not (distributed.is_available() and distributed.is_initialized()) or distributed.get_rank() == 0
