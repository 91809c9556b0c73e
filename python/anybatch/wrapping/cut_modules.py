"""Runs a module in micro-batches, such as a backbone whose tensors are too large even with all else offloaded.

Each micro-batch keeps its graph, and the outputs are joined. So backward takes one micro-batch after another by itself.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from .._engine import Plan
from ..step.core import private
from ..step.core.precision import tf32
from ..step.devices import Device
from ..step.micro_batching.calls import Rows, replacing_forward
from ..step.micro_batching.comparison import SteadyKernels, error, projection, thinned
from ..step.profiling.profile import Profiler, has_live_norms
from ..step.state.reachable import Reachable
from ..step.state.snapshot import Snapshot
from ..step.strategies.group import Surrounding
from ..step.strategies.offload import Offloader
from ..step.strategies.paging import strided_in
from ..step.strategies.saved_tensors import SavedTensors, Segment

# Shares of the room. A module is looked at if its inputs take the first, and cut if one of its tensors would take the
# second, since backward holds several such. A micro-batch's largest tensor then takes the third.
_LARGE_INPUT, _TOO_LARGE, _SMALL_ENOUGH = 1 / 128, 1 / 8, 1 / 32
# Whether a module can be cut, by its settings.
_verdicts: weakref.WeakKeyDictionary[nn.Module, dict[object, bool]] = weakref.WeakKeyDictionary()


def _in_pieces(pieces: int, _: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if (arguments := Rows.of((args, kwargs))) is None or len(arguments) == 1:
        return forward(*args, **kwargs)
    parts = []
    for tensors in zip(*(each.split(math.ceil(len(arguments) / pieces)) for each in arguments.tensors), strict=True):
        own_args, own_kwargs = arguments.holding(tensors)
        parts.append(Rows.of_output(forward(*own_args, **own_kwargs), len(tensors[0])))
    return parts[0].holding(Rows.gathered(parts))


class _Trial:
    """Runs a module on the first rows of its inputs."""

    def __init__(self, module: nn.Module, forward: Callable[..., Any], arguments: Rows) -> None:
        self._module, self._forward, self._arguments = module, forward, arguments
        self._kernels, self._largest = SteadyKernels(), 0

    def _first(self, count: int) -> list[Tensor]:
        return [each.detach()[:count].clone().requires_grad_(each.requires_grad) for each in self._arguments.tensors]

    def _run(self, operation: private.Operation, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = self._kernels(operation, args, kwargs)
        # What does not grow with the rows, such as a weight's cast, is mostly no larger than a weight.
        if not private.is_view(operation) and not any(map(private.is_weight, strided_in(args[:1]))):
            self._largest = max([self._largest, *(each.nbytes for each in strided_in((result,)))])
        return result

    def largest_per_row(self) -> int | None:
        """The bytes of its largest tensor. `None` if it draws random numbers, which pieces would draw otherwise."""
        args, kwargs = self._arguments.holding(self._first(1))
        with torch.no_grad(), private.Intercept(self._run):
            Rows.of_output(self._forward(*args, **kwargs), 1)
        return None if self._kernels.has_drawn else self._largest

    def _differentiate(self, pieces: int, hooks: Surrounding) -> tuple[dict[int, Tensor], dict[int, Tensor]]:
        args, kwargs = self._arguments.holding(inputs := self._first(2))
        leaves = [each for each in (*inputs, *self._module.parameters()) if each.requires_grad]
        with private.Intercept(self._kernels):
            with hooks():
                result = _in_pieces(pieces, self._module, self._forward, *args, **kwargs)
            outputs = Rows.of_output(result, 2).tensors
            gradients = torch.autograd.grad(projection(outputs), leaves, allow_unused=True)
        by_leaf = {at: thinned(each) for at, each in enumerate(gradients) if each is not None}
        return dict(enumerate(thinned(each.detach()) for each in outputs)), by_leaf

    def is_equivalent(self, hooks: Surrounding) -> bool:
        (outputs, gradients), (cut_outputs, cut_gradients) = (self._differentiate(count, hooks) for count in (1, 2))
        allowed = self._kernels.tolerances(next(self._module.parameters()).dtype)
        return error(cut_outputs, outputs) <= allowed.term and error(cut_gradients, gradients) <= allowed.gradient


def _settings(module: nn.Module, arguments: Rows) -> object:
    return Reachable(module).settings(), arguments.settings()


def _check(
    module: nn.Module, forward: Callable[..., Any], arguments: Rows, device: Device, hooks: Surrounding, least: float
) -> int | None:
    """The bytes of the uncut call's largest tensor, or `None` if the call cannot be cut. It leaves no trace.

    Below `least` bytes there is no need to cut, and so cutting is not tried.
    """
    trial, snapshot = _Trial(module, forward, arguments), Snapshot(module, device, Reachable(module))
    # Autocast would blur a mismatch.
    is_single = all(each.dtype == torch.float32 for each in arguments.tensors)
    precision = torch.autocast(device.torch.type, enabled=False) if is_single else nullcontext()
    try:
        with snapshot.recording():
            largest = trial.largest_per_row()
        torch.clear_autocast_cache()
        if largest is None or snapshot.has_changed():
            return None
        if (largest := largest * len(arguments)) < least:
            return largest
        with tf32(False), precision:
            is_equivalent = trial.is_equivalent(hooks)
    except Exception:
        # Whatever the fault is, the real call may not have it. If it has, that call raises it.
        return None
    finally:
        snapshot.restore()
        # Casts of the weights that were cached without a gradient would have none in the real call.
        torch.clear_autocast_cache()
    _verdicts.setdefault(module, {})[_settings(module, arguments)] = is_equivalent
    return largest if is_equivalent else None


def cutting(model: nn.Module, plan: Plan, device: Device, say: Callable[[str], None]) -> AbstractContextManager[None]:
    """A module is checked again when its arguments' form or its settings are new."""

    def call(module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if (arguments := Rows.of((args, kwargs))) is None or len(arguments) == 1 or not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        verdicts, settings = _verdicts.setdefault(module, {}), _settings(module, arguments)
        if settings not in verdicts:
            verdicts[settings] = _check(module, forward, arguments, device, nullcontext, 0) is not None
        if not verdicts[settings]:
            say(f"{type(module).__name__} now runs uncut, since cutting would change its result; it may not fit")
            return forward(*args, **kwargs)
        return _in_pieces(math.ceil(plan.group / plan.micro_batch), module, forward, *args, **kwargs)

    return replacing_forward(map(model.get_submodule, plan.network), call)


class CutFinder:
    """Decides during a traced pass, as each module is called."""

    def __init__(
        self, model: nn.Module, device: Device, profiler: Profiler, offloader: Offloader, room: int, always: bool
    ) -> None:
        self._device, self._profiler, self._offloader, self._room, self._always = (
            device,
            profiler,
            offloader,
            room,
            always,
        )
        hooked = {module for module in model.modules() if private.has_hooks(module)}

        def may_be_cut(module: nn.Module) -> bool:
            # A hook inside would see only a piece. Cutting a single layer would add copies and save nothing.
            inside = list(module.modules())[1:]
            is_script = isinstance(module, torch.jit.ScriptModule)
            return bool(inside) and hooked.isdisjoint(inside) and not has_live_norms(module) and not is_script

        self._names = {module: name for name, module in model.named_modules() if may_be_cut(module)}
        # By name: the rows of the call, and how many pieces it ran in.
        self._cut: dict[str, tuple[int, int]] = {}
        self.is_checking = self._is_settled = False

    def active(self) -> AbstractContextManager[None]:
        return replacing_forward(self._names, self._call)

    def _hooks(self) -> AbstractContextManager[object]:
        return SavedTensors(self._device.torch, [Segment("", offloads=True)], self._offloader).active()

    def _pieces(self, module: nn.Module, forward: Callable[..., Any], arguments: Rows) -> int | None:
        """`None` if the module cannot be cut."""
        least = 0 if self._always else _TOO_LARGE * self._room
        if (largest := _check(module, forward, arguments, self._device, self._hooks, least)) is None:
            return None
        return 1 if largest < least else min(max(math.ceil(largest / (_SMALL_ENOUGH * self._room)), 2), len(arguments))

    def _call(self, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        arguments = None if self._is_settled or not torch.is_grad_enabled() else Rows.of((args, kwargs))
        is_large = arguments and sum(each.nbytes for each in arguments.tensors) >= _LARGE_INPUT * self._room
        if not arguments or len(arguments) == 1 or not (is_large or self._always):
            return forward(*args, **kwargs)
        self._is_settled = self.is_checking = True
        try:
            with self._profiler.tracer.paused():
                pieces = self._pieces(module, forward, arguments)
            self._is_settled, self.is_checking = pieces is not None, False
            if pieces is None or pieces == 1:
                return forward(*args, **kwargs)
            self._cut[self._names[module]] = len(arguments), pieces
            self._profiler.forbid_repeating_open_calls()
            del arguments
            return _in_pieces(pieces, module, forward, *args, **kwargs)
        finally:
            self._is_settled = self.is_checking = False

    def found(self, rows: int) -> tuple[list[str], int, int]:
        """The modules that were cut, the rows of the batch, and those of a micro-batch. `rows` is a default."""
        rows, pieces = max(self._cut.values(), key=lambda each: each[1], default=(rows, 1))
        return list(self._cut), rows, max(rows // pieces, 1)
