"""Traces a probe, and learns how a model couples its images and which of its modules can be run twice."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._engine import PagerSettings, RefusedError
from . import chunks, private
from .batch import tensors_in
from .devices import Device
from .paging import Paging
from .snapshot import Snapshot, generator_positions
from .trace_saves import SaveTracer
from .tracer import HIDDEN_WRITE, Record, Tracer

# Where saved-tensor hooks can be active. `torch.func.grad` allows none.
Hooks = Literal["everywhere", "in the model", "nowhere"]
_CONSTANTS = (bool, int, float, str, type(None))
_BATCH_NORMS = (nn.functional.batch_norm, torch.batch_norm, torch.native_batch_norm)
# Where `training` is among the arguments of each of those.
_TRAINING_AT = 5


def has_live_norms(model: nn.Module) -> bool:
    norms = (module for module in model.modules() if isinstance(module, private.BatchNorm))
    return any(norm.training or norm.running_mean is None for norm in norms)


def _state_of(module: nn.Module) -> object:
    """Differs after a call that changed something, which a second run would change again."""
    attributes = [len(value) if isinstance(value, (list, dict)) else id(value) for value in vars(module).values()]
    buffers = () if getattr(module, "track_running_stats", False) else module.buffers(recurse=False)
    versions = [(id(tensor), private.version(tensor)) for tensor in (*buffers, *module.parameters(recurse=False))]
    return attributes, versions, generator_positions()


class _Open(NamedTuple):
    """A call that has not returned."""

    position: int
    module: nn.Module
    state: object


class Profiler(TorchFunctionMode):
    """For one pass, which must run under `paging`."""

    def __init__(
        self, model: nn.Module, device: Device, settings: PagerSettings, snapshot: Snapshot, verifies: bool = False
    ) -> None:
        super().__init__()
        self._model, self._device, self._snapshot = model, device, snapshot
        self._tracer = Tracer(model, device)
        self._saves = SaveTracer(self._tracer, device.torch, verifies)
        self.paging = Paging(device, settings, partial(self._tracer.run, self._call))
        self._names = {module: name for name, module in model.named_modules()}
        self._hooked = {module for module in self._names if private.has_hooks(module)}
        self._calls: list[Record] = []
        self._hooks: Hooks = "everywhere"
        self._in_model = ExitStack()
        self._open: list[_Open] = []
        # For each call's input, what tells whether it is still as it was. None keeps an activation alive.
        self._inputs_intact: list[tuple[Record, Callable[[], bool]]] = []
        self._generators = device.random_state(), generator_positions()
        # Why the group cannot be cut.
        self.obstacle: str | None = None

    def _call(self, operation: private.Operation, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # Ranks run the loss different numbers of times, so a collective in it would never be answered.
        if private.is_collective(operation) and torch.distributed.get_world_size() > 1:
            raise RefusedError(
                "the loss or the model calls torch.distributed; return Mean, whose counts Step sums itself"
            )
        return (
            operation(*args, **kwargs) if self._tracer.is_backward else self._snapshot.record(operation, args, kwargs)
        )

    def _forbid_repeating_open_calls(self) -> None:
        for each in self._open:
            self._calls[each.position]["repeatable"] = False

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _BATCH_NORMS:
            in_a_norm = self._open and isinstance(self._open[-1].module, private.BatchNorm)
            syncs = in_a_norm and func is nn.functional.batch_norm
            if not syncs and (args[_TRAINING_AT] if len(args) > _TRAINING_AT else kwargs.get("training")):
                self.obstacle = "it takes batch statistics outside the model's BatchNorm modules"
        if kwargs.get("generator") is not None:
            self._forbid_repeating_open_calls()
        return func(*args, **kwargs)

    def _on_call(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        arguments = (*args, *kwargs.values())
        plain = all(isinstance(argument, (Tensor, *_CONSTANTS)) for argument in arguments)
        tensors = tensors_in(arguments) if plain else []
        call = {"module": self._names[module], "repeatable": plain, "inputs": list(map(self._saves.describe, tensors))}
        if module in self._hooked:
            self._forbid_repeating_open_calls()
        with self._tracer.paused():
            self._inputs_intact += [(call, private.watch_version(tensor)) for tensor in tensors]
        if not self._open and self._hooks == "in the model":
            self._in_model.enter_context(self._saves.active())
        self._tracer.note({"enter": len(self._calls)})
        self._open.append(_Open(len(self._calls), module, _state_of(module)))
        self._calls.append(call)

    def _on_return(self, module: nn.Module, args: tuple[Any, ...], output: object) -> None:
        # This also runs when a hook before `_on_call` has raised.
        if not self._open or self._open[-1].module is not module:
            return
        if _state_of(module) != self._open[-1].state:
            self._forbid_repeating_open_calls()
        position = self._open.pop().position
        self._calls[position]["repeatable"] &= bool(tensors_in(output))
        self._tracer.note({"exit": position})
        if not self._open:
            self._in_model.close()

    @contextmanager
    def forward(self, hooks: Hooks) -> Iterator[None]:
        """Around the forward pass of training."""
        self._hooks = hooks
        with ExitStack() as stack, self._in_model:
            for module in self._names:
                if not isinstance(module, torch.jit.ScriptModule):
                    stack.enter_context(module.register_forward_pre_hook(self._on_call, with_kwargs=True))
                    stack.enter_context(module.register_forward_hook(self._on_return, always_call=True))
            stack.enter_context(chunks.listening(self._tracer.on_chunk))
            if hooks == "everywhere":
                stack.enter_context(self._saves.active())
            else:
                self._saves.rebuild_obstacle = "the model or the loss does not allow saved-tensor hooks"
            with self:
                yield
        times_called = Counter(call["module"] for call in self._calls)
        for call in self._calls:
            call["once"] = times_called[call["module"]] == 1
            call["repeatable"] &= call["once"]
        for call, is_intact in self._inputs_intact:
            call["repeatable"] &= is_intact()
        self._tracer.note("backward")
        self._tracer.is_backward = True

    def to_json(self, images: int, fewest_images: int) -> str:
        """The engine's `Profile`."""
        tracer, saves, (torch_state, positions) = self._tracer, self._saves, self._generators
        trace = {"events": tracer.events, "operations": tracer.operations, "storages": tracer.storages}
        trace |= {"nodes": saves.nodes, "saved": saves.saved, "calls": self._calls}
        known = "BatchNorm" if has_live_norms(self._model) else "Counts"
        torch_drew = not all(map(torch.equal, torch_state, self._device.random_state()))
        return json.dumps(
            {
                "trace": trace,
                "images": images,
                "fewest_images": fewest_images,
                "enlargement": 1,
                "coupling": {"Unknown": self.obstacle} if self.obstacle else known,
                "random": torch_drew or positions != generator_positions(),
                "rebuild_obstacle": saves.rebuild_obstacle or (HIDDEN_WRITE if tracer.saw_hidden_write else None),
                "allows_hooks": self._hooks == "everywhere",
            }
        )
