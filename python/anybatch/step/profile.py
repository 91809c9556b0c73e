"""Watches a probe, to learn how a model couples its images and which of its modules can be run twice."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from .._engine import Pager, PagerSettings, RefusedError
from . import private
from .batch import tensors_in
from .device import Device
from .gradients import Gradients
from .paging import Page, Paging
from .runner import Layout, Loss, Runner
from .snapshot import generator_positions
from .terms import Terms

_CONSTANTS = (bool, int, float, str, type(None))
_BATCH_NORMS = (nn.functional.batch_norm, torch.batch_norm, torch.native_batch_norm)
# Where `training` is among the arguments of each of those.
_TRAINING_AT = 5


@dataclass
class Call:
    """The engine's `Call`: its documentation has the meanings."""

    module: str
    depth: int
    repeatable: bool
    held: int = 0
    live_after: int = 0
    seconds: float = 0.0


@dataclass
class Findings:
    pager: Pager
    images: int = 1
    calls: list[Call] = field(default_factory=list)
    has_norms: bool = False
    # Why the group cannot be cut.
    obstacle: str | None = None
    random: bool = False


def has_live_norms(model: nn.Module) -> bool:
    norms = (module for module in model.modules() if isinstance(module, private.BatchNorm))
    return any(norm.training or norm.running_mean is None for norm in norms)


def _state_of(module: nn.Module) -> object:
    """Differs after a call that changed something, which a second run would change again."""
    attributes = [len(value) if isinstance(value, (list, dict)) else id(value) for value in vars(module).values()]
    buffers = () if getattr(module, "track_running_stats", False) else module.buffers(recurse=False)
    versions = [(id(tensor), private.version(tensor)) for tensor in (*buffers, *module.parameters(recurse=False))]
    return attributes, versions, generator_positions()


@dataclass
class _Open:
    """A call that has not returned."""

    call: Call
    module: nn.Module
    # As they were when it began: `_state_of` the module, and the pager's seconds and bytes alive.
    state: object
    seconds: float
    live: int


def _sorted_shape(tensor: Tensor) -> tuple[int, ...]:
    """The same for a weight and its transpose."""
    return tuple(sorted(tensor.shape))


def _unless_collective(operation: private.Operation, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Ranks run the loss different numbers of times, so a collective in it would never be answered."""
    if private.is_collective(operation) and torch.distributed.get_world_size() > 1:
        raise RefusedError("the loss or the model calls torch.distributed; return Mean, whose counts Step sums itself")
    return operation(*args, **kwargs)


class _Survey(TorchFunctionMode):
    def __init__(self, model: nn.Module, device: Device, settings: PagerSettings) -> None:
        super().__init__()
        self.paging = Paging(device, settings, self._on_operation, call=_unless_collective)
        self.findings = Findings(self.paging.pager, has_norms=has_live_norms(model))
        self._names = {module: name for name, module in model.named_modules()}
        self._hooked = {module for module in self._names if private.has_hooks(module)}
        self._open: list[_Open] = []
        # For each call, what tells whether its inputs are still as they were. None keeps an activation alive.
        self._inputs_intact: list[tuple[Call, Callable[[], bool]]] = []
        self._in_backward = False
        # A leading 1 marks a table that is added to every image, whose shape one image's activations share.
        self._weight_shapes = {_sorted_shape(each) for each in model.parameters() if each.dim() > 1 and len(each) > 1}
        weights = [tensor for tensor in (*model.parameters(), *model.buffers()) if tensor.layout is torch.strided]
        self._from_weights = {id(tensor.untyped_storage()) for tensor in weights}

    def _on_operation(self, inputs: list[int], made: list[tuple[Page, Tensor]]) -> None:
        keys = {page.key for page, _ in made}
        from_weights = bool(inputs) and self._from_weights.issuperset(inputs)
        if from_weights:
            self._from_weights |= keys
        else:
            self._from_weights -= keys
        if from_weights or self._in_backward:
            shaped = [at for at, (_, tensor) in enumerate(made) if _sorted_shape(tensor) in self._weight_shapes]
            self.paging.pager.note_weights(shaped)

    def _forbid_repeating_open_calls(self) -> None:
        for each in self._open:
            each.call.repeatable = False

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _BATCH_NORMS:
            in_a_norm = self._open and isinstance(self._open[-1].module, private.BatchNorm)
            meets = in_a_norm and func is nn.functional.batch_norm
            if not meets and (args[_TRAINING_AT] if len(args) > _TRAINING_AT else kwargs.get("training")):
                self.findings.obstacle = "it takes batch statistics outside the model's BatchNorm modules"
        if kwargs.get("generator") is not None:
            self._forbid_repeating_open_calls()
        return func(*args, **kwargs)

    def _intact(self, tensor: Tensor) -> Callable[[], bool]:
        if (page := self.paging.page_of(tensor)) is not None:
            writes = page.writes
            return lambda: page.writes == writes
        version = private.version(tensor)
        return lambda: private.version(tensor) == version

    def _on_call(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        arguments = (*args, *kwargs.values())
        plain = all(isinstance(argument, (Tensor, *_CONSTANTS)) for argument in arguments)
        call = Call(self._names[module], len(self._open), repeatable=plain)
        if module in self._hooked:
            self._forbid_repeating_open_calls()
        if plain:
            self._inputs_intact += [(call, self._intact(tensor)) for tensor in tensors_in(arguments)]
        self.findings.calls.append(call)
        self._open.append(_Open(call, module, _state_of(module), *self.paging.reading()))

    def _on_return(self, module: nn.Module, args: tuple[Any, ...], output: object) -> None:
        if _state_of(module) != self._open[-1].state:
            self._forbid_repeating_open_calls()
        opened = self._open.pop()
        seconds, live = self.paging.reading()
        given, returned = self._sizes_in(args), self._sizes_in(output)
        made = sum(size for key, size in returned.items() if key not in given)
        call = opened.call
        call.repeatable &= bool(returned)
        call.held = max(live - opened.live - made, 0)
        call.live_after = live
        call.seconds = seconds - opened.seconds

    def _sizes_in(self, value: object) -> dict[int, int]:
        """The bytes of each page that a tensor in `value` lies on, by key."""
        return {page.key: page.size for tensor in tensors_in(value) if (page := self.paging.page_of(tensor))}

    def forward(self, loss: Loss, start: int, stop: int) -> Terms:
        with ExitStack() as hooks:
            for module in self._names:
                if not isinstance(module, torch.jit.ScriptModule):
                    hooks.enter_context(module.register_forward_pre_hook(self._on_call, with_kwargs=True))
                    hooks.enter_context(module.register_forward_hook(self._on_return, always_call=True))
            with self:
                terms = loss(start, stop)
        times_called = Counter(call.module for call in self.findings.calls)
        for call, is_intact in self._inputs_intact:
            call.repeatable &= is_intact() and times_called[call.module] == 1
        self._inputs_intact = []
        self._in_backward = True
        return terms


def survey(
    runner: Runner, loss: Loss, images: int, settings: PagerSettings, gradients: Gradients, meets: bool = True
) -> Findings:
    """Runs `images` through forward and backward. The caller puts gradients, buffers and generators back.

    With meetings, the probe costs what a micro-batch does, and one image is enough for BatchNorm.
    """
    # Its first call imports a good deal, which should be in memory when that is measured.
    checkpoint(torch.neg, torch.zeros(1), use_reentrant=False)
    watch = _Survey(runner.model, runner.device, settings)
    torch_state, positions = runner.device.random_state(), generator_positions()
    layout = Layout(images, images, meets, paging=watch.paging)
    runner.backward(lambda start, stop: watch.forward(loss, start, stop), images, layout, gradients)
    watch.findings.images = images
    torch_drew = not all(map(torch.equal, torch_state, runner.device.random_state()))
    watch.findings.random = torch_drew or positions != generator_positions()
    return watch.findings
