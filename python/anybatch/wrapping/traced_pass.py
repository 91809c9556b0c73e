"""A module's first pass, which is traced as it really runs, and kept in the budget by what memory is in use.

Saved tensors stay on the device while there is ample room. After that they are all rebuilt or offloaded.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._engine import AnybatchError, LiveBudget, out_of_memory
from ..step.core import private
from ..step.devices import Device
from ..step.profiling.profile import Profiler
from ..step.strategies.offload import DeferredOffloader
from ..step.strategies.paging import strided_in
from ..step.strategies.saved_tensors import SavedTensors, Segment
from .cut_modules import CutFinder
from .inputs import Forward, tensors_within

# Saved tensors may keep this share of the room. The rest is for the loss and for backward, which are not known yet.
_KEPT_SHARE = 0.4
# They also leave once the room is less than so many of the largest tensor.
_LARGEST_IN_RESERVE = 6
# Larger tensors than this share of the room are not rebuilt, since backward would hold the whole chain of them at once.
_REBUILT_SHARE = 1 / 16
# Before any operation has run, the largest tensor is guessed to be this many times the inputs.
_GUESSED_GROWTH = 8
# For each weight: its gradient, and Adam's two values.
_TRAINING_COPIES = 3


class Tracing:
    """What the traced passes on one device share."""

    def __init__(self, engine: LiveBudget, device: Device, always_cuts: bool) -> None:
        self.engine, self.device, self.always_cuts = engine, device, always_cuts
        self.passes: weakref.WeakSet[TracedPass] = weakref.WeakSet()
        # The most that the user's code has added to memory between a traced pass and whatever was traced next.
        self.outside = 0
        self._is_outside = False

    def leave(self) -> None:
        self.device.mark()
        self._is_outside = True

    def enter(self) -> None:
        if self._is_outside:
            self.outside, self._is_outside = max(self.outside, self.device.rise()), False

    def make_room(self) -> bool:
        """Returns whether anything was on the device to offload."""
        return sum(each.offload_all() for each in list(self.passes)) > 0


class _Nodes(TorchFunctionMode):
    """Gives each node that a forward pass makes a pre-hook. The loop's own `backward` has no other way in."""

    def __init__(self, hook: Callable[[tuple[Tensor | None, ...]], None]) -> None:
        super().__init__()
        self._hook, self._key, self._first = hook, object(), private.latest_node_number() + 1

    def hook_behind(self, tensors: list[Tensor]) -> None:
        waiting: list[Any] = [tensor.grad_fn for tensor in tensors]
        while waiting:
            node = waiting.pop()
            is_own = node is not None and self._first <= private.number_of(node) <= private.latest_node_number()
            if is_own and self._key not in node.metadata:
                node.metadata[self._key] = node.register_prehook(self._hook) is not None
                waiting += [earlier for earlier, _ in node.next_functions]

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        with private.without_function_modes():
            self.hook_behind(strided_in((result,)))
        return result


def _output_bytes(operation: private.Operation, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
    """Of an operation that could not run. 0 if its shapes depend on values."""
    leaves, layout = private.flatten((args, kwargs))
    meta = torch.device("meta")
    shapes = [
        each.to(meta) if isinstance(each, Tensor) else meta if isinstance(each, torch.device) else each
        for each in leaves
    ]
    args, kwargs = private.unflatten(shapes, layout)
    try:
        return sum(each.nbytes for each in strided_in((operation(*args, **kwargs),)))
    except RuntimeError:
        return 0


class TracedPass:
    def __init__(self, tracing: Tracing, forward: Forward, learn: Callable[[str, int], None], is_first: bool) -> None:
        """After backward, `learn` gets the profile and the micro-batch. It `is_first` if no pass waits for backward."""
        tracing.enter()
        tracing.outside = 0 if is_first else tracing.outside
        tracing.passes.add(self)
        engine, device, stores = tracing.engine, tracing.device, tracing.engine.stores
        self._tracing, self._forward, self._learn, self._rows = tracing, [forward], learn, forward.rows
        self._at_start, self._room, self._largest = engine.usage(), engine.room(), 0
        weights = sum(each.nbytes for each in forward.trained if not torch.nn.parameter.is_lazy(each))
        self._unallocated = _TRAINING_COPIES * weights
        self._store = device.host_store(stores.host, stores.folder)
        self._offloader, self._segments = DeferredOffloader(self._store), [Segment("", offloads=True)]
        self._hooks = SavedTensors(device.torch, self._segments, self._offloader)
        self._profiler = Profiler(forward.module, device, self._hooks)
        self._tracer = self._profiler.tracer
        self._cuts = CutFinder(forward.module, device, self._profiler, self._offloader, self._room, tracing.always_cuts)
        self._backward_pass: int | None = None
        self._no_file: AnybatchError | None = None

    def offload_all(self) -> int:
        """And all that is saved from now on. Returns the bytes that left."""
        try:
            _ = self._store.file
        except AnybatchError as error:
            # The step may well fit without a file.
            self._no_file = error
            return 0
        with self._tracer.paused():
            return self._offloader.start()

    def _watch_room(self) -> None:
        if not self._offloader.has_started and not self._no_file:
            keeps_much = not self._tracer.is_backward and self._offloader.moved_bytes > _KEPT_SHARE * self._room
            if keeps_much or self._tracing.engine.room() < _LARGEST_IN_RESERVE * self._largest:
                self._tracing.make_room()

    def _note_result(self, size: int) -> None:
        self._largest = max(self._largest, size)
        may_rebuild = self._offloader.has_started and not self._tracer.saw_hidden_write
        self._segments[0] = Segment("", may_rebuild and size <= _REBUILT_SHARE * self._room, offloads=True)

    def _refusal(self, subject: str, largest: int) -> AnybatchError:
        return self._no_file or self._tracing.engine.refusal(subject, self._at_start, largest, self._unallocated)

    def _enforced(self, operation: private.Operation, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._tracing.engine.enforce(True)
        try:
            return operation(*args, **kwargs)
        finally:
            self._tracing.engine.enforce(False)

    def _run(self, operation: private.Operation, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with private.without_function_modes():
            if not self._tracer.is_paused or self._cuts.is_checking:
                self._watch_room()
            while True:
                try:
                    result = self._tracer.run(self._enforced, operation, args, kwargs)
                    break
                except Exception as error:
                    if out_of_memory(error) is None:
                        raise
                # It may have moved its statistics, or drawn, before it failed.
                is_pure = not (private.running_statistics(operation) or private.is_random(operation))
                if not (self._tracing.make_room() and is_pure):
                    largest = max(self._largest, _output_bytes(operation, args, kwargs))
                    place = "backward" if self._tracer.is_backward else self._profiler.place()
                    raise self._refusal(f"the operation `{private.name_of(operation)}` in {place}", largest)
            if not private.is_view(operation) and not self._tracer.is_paused:
                self._note_result(max((each.nbytes for each in strided_in((args, result))), default=0))
            return result

    def _before_node(self, gradients: tuple[Tensor | None, ...]) -> None:
        given = [each for each in gradients if each is not None and each.device == self._tracing.device.torch]
        outside = 0
        # A loss that differentiates the model by itself may do so during the forward pass.
        if self._forward:
            return
        if self._backward_pass != (number := private.backward_pass_number()):
            self._backward_pass = number
            self._tracing.enter()
            private.after_backward(self._finish)
            if not self._tracer.is_backward:
                self._tracer.begin_backward()
                outside = self._tracing.outside
        self._tracer.note_outside(outside, given)
        private.intercept_this_node(private.Intercept(self._run))

    def _finish(self) -> None:
        network, rows, micro_batch = self._cuts.found(self._rows)
        self._tracing.device.note_libraries()
        self._learn(self._profiler.to_json(rows, 1, coupling="Counts", network=network), micro_batch)

    def run(self) -> Any:
        (forward,), nodes = self._forward, _Nodes(self._before_node)
        if not self._room:
            raise self._refusal("the step", _GUESSED_GROWTH * forward.volume)
        try:
            with private.eagerly(), self._cuts.active(), private.Intercept(self._run), nodes:
                with self._profiler.forward("everywhere"):
                    output = forward.run()
                self._hooks.end_forward()
        finally:
            # It holds the inputs.
            self._forward.clear()
        nodes.hook_behind(tensors_within(output))
        self._watch_room()
        self._tracing.leave()
        return output
