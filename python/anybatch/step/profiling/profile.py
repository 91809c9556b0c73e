"""Traces a probe, and learns how a model couples its images and which of its modules can be run twice."""

from __future__ import annotations

import json
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..core import chunks, private
from ..core.batch import tensors_in
from ..devices import Device
from ..micro_batching.calls import CONSTANTS, Rows
from ..state.reachable import generator_positions
from ..strategies.saved_tensors import SavedTensors
from .trace_saves import SaveTracer
from .tracer import HIDDEN_WRITE, Record, Tracer

# Where saved-tensor hooks can be active. `torch.func.grad` allows none.
Hooks = Literal["everywhere", "in the model", "nowhere"]
_BATCH_NORMS = (nn.functional.batch_norm, torch.batch_norm, torch.native_batch_norm)
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
# Where `training` is among the arguments of each of those.
_TRAINING_AT = 5


def has_live_norms(model: nn.Module) -> bool:
    norms = (module for module in model.modules() if isinstance(module, private.BatchNorm))
    return any(norm.training or norm.running_mean is None for norm in norms)


def _contents(value: object) -> object:
    if isinstance(value, (list, deque, dict)):
        return [id(each) for each in (value.values() if isinstance(value, dict) else value)]
    return id(value)


def _state_of(module: nn.Module) -> object:
    """Differs after a call that changed something, which a second run would change again."""
    attributes = [_contents(value) for name, value in vars(module).items() if name not in private.MODULE_ATTRIBUTES]
    buffers = () if getattr(module, "track_running_stats", False) else module.buffers(recurse=False)
    versions = [(id(tensor), private.version(tensor)) for tensor in (*buffers, *module.parameters(recurse=False))]
    return attributes, versions, generator_positions()


class _Open(NamedTuple):
    """A call that has not returned."""

    position: int
    module: nn.Module
    state: object


class Profiler(TorchFunctionMode):
    """For one pass, whose operations must run through `tracer`."""

    def __init__(self, model: nn.Module, device: Device, hooks: SavedTensors, verifies: bool = False) -> None:
        """`hooks` keep what autograd saves."""
        super().__init__()
        self._model, self._thread = model, threading.current_thread()
        self.tracer = Tracer(model, device)
        self._saves = SaveTracer(self.tracer, hooks, verifies)
        self._names = {module: name for name, module in model.named_modules()}
        self._hooked = {module for module in self._names if private.has_hooks(module)}
        self._calls: list[Record] = []
        self._hooks: Hooks = "everywhere"
        self._in_model = ExitStack()
        self._open: list[_Open] = []
        # For each call's input, what tells whether it is still as it was. None keeps an activation alive.
        self._inputs_intact: list[tuple[Record, Callable[[], bool]]] = []
        # For each module that is called from outside the model: whether all such calls could be cut and gathered.
        self._outermost: dict[str, bool] = {}
        self._outermost_rows = 0
        # Why the group cannot be cut.
        self._obstacle: str | None = None

    def forbid_repeating_open_calls(self) -> None:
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
                self._obstacle = "it takes batch statistics outside the model's BatchNorm modules"
        if func == _SET_DATA and args[0].grad_fn is not None:
            self.tracer.saw_hidden_write = True
        if kwargs.get("generator") is not None:
            self.forbid_repeating_open_calls()
        return func(*args, **kwargs)

    def _on_call(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self.tracer.is_paused or threading.current_thread() is not self._thread:
            return
        if not self._open:
            self._outermost_rows = len(Rows.of((args, kwargs)) or ())
        arguments = (*args, *kwargs.values())
        plain = all(isinstance(argument, (Tensor, *CONSTANTS)) for argument in arguments)
        tensors = tensors_in(arguments) if plain else []
        call = {"module": self._names[module], "repeatable": plain, "inputs": list(map(self._saves.describe, tensors))}
        if module in self._hooked:
            self.forbid_repeating_open_calls()
        with self.tracer.paused():
            self._inputs_intact += [(call, private.watch_version(tensor)) for tensor in tensors]
        if not self._open and self._hooks == "in the model":
            self._in_model.enter_context(self._saves.active())
        self.tracer.note({"enter": len(self._calls)})
        self._open.append(_Open(len(self._calls), module, _state_of(module)))
        self._calls.append(call)

    def _on_return(self, module: nn.Module, args: tuple[Any, ...], output: object) -> None:
        # This also runs when a hook before `_on_call` has raised.
        is_ours = not self.tracer.is_paused and threading.current_thread() is self._thread
        if not (is_ours and self._open and self._open[-1].module is module):
            return
        if _state_of(module) != self._open[-1].state:
            self.forbid_repeating_open_calls()
        position = self._open.pop().position
        self._calls[position]["repeatable"] &= bool(tensors_in(output))
        self.tracer.note({"exit": position})
        if not self._open:
            self._in_model.close()
            name, rows = self._names[module], len(Rows.of(output) or ())
            self._outermost[name] = self._outermost.get(name, True) and 0 < rows == self._outermost_rows

    @contextmanager
    def forward(self, hooks: Hooks) -> Iterator[None]:
        """Around the forward pass of training."""
        self._hooks = hooks
        with ExitStack() as stack, self._in_model:
            for module in self._names:
                if not isinstance(module, torch.jit.ScriptModule):
                    stack.enter_context(module.register_forward_pre_hook(self._on_call, with_kwargs=True))
                    stack.enter_context(module.register_forward_hook(self._on_return, always_call=True))
            stack.enter_context(chunks.listening(self.tracer.on_chunk))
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

    def place(self) -> str:
        """The module that is running, as a message calls it."""
        module = self._open[-1].module if self._open else self._model
        return f"`{type(self._model).__name__}.{self._names[module]}".removesuffix(".") + "`"

    def network(self) -> list[str]:
        """The modules whose calls can be cut while the loss runs once: none, unless they do nearly all the work."""
        names = [name for name, is_cuttable in self._outermost.items() if is_cuttable]
        others = (self._model.get_submodule(name) for name in self._outermost.keys() - names)
        return [] if any(next(other.children(), None) for other in others) else names

    def to_json(self, images: int, fewest_images: int, **facts: object) -> str:
        """The engine's `Profile`, with `facts` for some of its fields."""
        tracer, saves = self.tracer, self._saves
        trace = {"events": tracer.events, "operations": tracer.operations, "storages": tracer.storages}
        trace |= {"nodes": saves.nodes, "saved": saves.saved, "calls": self._calls}
        known = "BatchNorm" if has_live_norms(self._model) else "Counts"
        profile = {
            "trace": trace,
            "images": images,
            "fewest_images": fewest_images,
            "enlargement": 1,
            "coupling": {"Unknown": self._obstacle} if self._obstacle else known,
            "network": [],
            "loss_obstacle": None,
            "random": tracer.drawn_bytes > 0,
            "drawn_bytes": tracer.drawn_bytes,
            "rebuild_obstacle": saves.rebuild_obstacle or (HIDDEN_WRITE if tracer.saw_hidden_write else None),
            "allows_hooks": self._hooks == "everywhere",
        }
        return json.dumps(profile | facts)
