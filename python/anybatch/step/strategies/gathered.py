"""Cuts the network and not the loss: the model's calls run in micro-batches, and the loss runs once on their outputs.

With synchronised BatchNorm, the micro-batches keep their graphs until backward. Without it they keep nothing, and each
runs forward again just before its own backward.
"""

from __future__ import annotations

import gc
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..core import private
from ..core.terms import values_of
from ..micro_batching.batch_norm import SyncBatchNormMode
from ..micro_batching.calls import Rows, replacing_call
from ..micro_batching.comparison import real_valued
from ..micro_batching.draws import Draws
from ..micro_batching.micro_batches import NOT_RETURNED, DivergedError, MicroBatchThreads, Participant
from ..state.gradients import nodes_behind
from ..state.snapshot import Attributes
from ..state.statistics import Statistics
from .group import Group, Span, Surrounding, Values, entered, spans_of

# Two runs on the same rows may differ by this many roundings of their type, since some kernels add in any order.
_ROUNDINGS = 16


class _Pass(NamedTuple):
    """One micro-batch's forward pass."""

    inputs: list[Tensor]
    outputs: Rows
    link: Tensor | None = None


class _Dropped:
    """Stands for a saved tensor in a graph that is never differentiated."""


def _refuse(_: _Dropped) -> Tensor:
    raise DivergedError("the model computes gradients in its forward pass")


def _size(tensor: Tensor) -> Tensor:
    size: Tensor = torch.linalg.vector_norm(tensor.detach(), dtype=torch.promote_types(tensor.dtype, torch.float32))
    return size


class _Call:
    """One call of a module. A subclass runs its micro-batches."""

    def __init__(
        self, network: GatheredGroup, module: nn.Module, function: Callable[..., Any], arguments: Rows
    ) -> None:
        self._network, self._group, self._function, self._arguments = network, network.group, function, arguments
        self._spans = spans_of(0, len(arguments), network.micro_batch)
        self._drawing = network.draws.next_call(len(arguments)) if network.draws else lambda *_: nullcontext()
        self._surroundings = self._group.surroundings()
        self._versions = [private.version(tensor) for tensor in arguments.tensors]
        self._attributes = Attributes(module)
        # For each output, whether it needs a gradient in any micro-batch.
        self.is_differentiable: list[bool] = []

    def _note_outputs(self, outputs: Rows) -> None:
        earlier = self.is_differentiable or [False] * len(outputs.tensors)
        self.is_differentiable = [
            was or each.requires_grad for was, each in zip(earlier, outputs.tensors, strict=False)
        ]

    def _run(self, span: Span, hooks: Surrounding) -> _Pass:
        start, stop = span
        inputs = [each.detach()[start:stop].requires_grad_(each.requires_grad) for each in self._arguments.tensors]
        copies = [each.clone() for each in inputs]
        args, kwargs = self._arguments.holding(copies)
        with hooks(), self._drawing(start, stop):
            outputs = Rows.of_output(self._function(*args, **kwargs), stop - start)
        if any(map(private.version, copies)):
            raise DivergedError("the model changes its inputs in place")
        return _Pass(inputs, outputs)

    def _differentiate(self, span: Span, done: _Pass, gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
        """Returns the gradients of the micro-batch's inputs."""
        pairs = zip(done.outputs.tensors, gradients, strict=True)
        seeded = [(output, gradient[slice(*span)]) for output, gradient in pairs if gradient is not None]
        self._group.backward(seeded, self._group.gradients, done.link)
        self._group.gradients.forget(done.inputs)
        return [each.grad for each in done.inputs]

    def forward(self) -> list[Rows]:
        raise NotImplementedError

    def _backward(self, gradients: Sequence[Tensor | None]) -> list[list[Tensor | None]]:
        raise NotImplementedError

    def backward(self, gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
        """From the gradients of the gathered outputs, adds to the weights' and returns those of the arguments."""
        if not self._network.is_differentiating:
            raise DivergedError("the loss function computes gradients through the model")
        with self._network.inside():
            by_argument = list(zip(*self._backward(gradients), strict=True))

        def joined(argument: Tensor, pieces: Sequence[Tensor | None]) -> Tensor:
            pairs = zip(pieces, self._spans, strict=True)
            return torch.cat(
                [torch.zeros_like(argument[slice(*span)]) if each is None else each for each, span in pairs]
            )

        pairs = zip(self._arguments.tensors, by_argument, strict=True)
        return [
            joined(argument, pieces) if any(each is not None for each in pieces) else None for argument, pieces in pairs
        ]


class _InSequence(_Call):
    def _outputs(self, span: Span) -> Rows:
        """It makes a graph that saves nothing. Any of that graph that lives on has left the model by another way."""
        saved: weakref.WeakSet[_Dropped] = weakref.WeakSet()

        def drop(_: Tensor) -> _Dropped:
            saved.add(dropped := _Dropped())
            return dropped

        with entered(self._surroundings):
            outputs = self._run(span, partial(torch.autograd.graph.saved_tensors_hooks, drop, _refuse)).outputs
        self._note_outputs(outputs)
        outputs = outputs.detached()
        if saved:
            gc.collect()
        if saved:
            raise DivergedError(NOT_RETURNED)
        return outputs

    def forward(self) -> list[Rows]:
        self._generators, self._trained, parts = [], self._network.trained(), []
        for span in self._spans:
            self._group.next_turn()
            self._generators.append(self._network.generator_states())
            parts.append(self._outputs(span))
        self._sizes = [_size(each) for part in parts for each in real_valued(part.tensors)]
        return parts

    def _backward(self, gradients: Sequence[Tensor | None]) -> list[list[Tensor | None]]:
        changed = DivergedError("the loss changes the model or its inputs after calling it")
        versions = [private.version(tensor) for tensor in self._arguments.tensors]
        if versions != self._versions or self._trained != self._network.trained():
            raise changed
        latest, results, sizes, rounding = self._network.generator_states(), [], [], self._network.rounding
        with self._attributes.as_then():
            for span, rewind in zip(self._spans, self._generators, strict=True):
                self._group.next_turn()
                rewind()
                with entered(self._surroundings):
                    done = self._run(span, self._group.hooks)
                for output in real_valued(done.outputs.tensors):
                    sizes.append(_size(output))
                    rounding = max(rounding, _ROUNDINGS * torch.finfo(output.dtype).eps)
                results.append(self._differentiate(span, done, gradients))
                del done, output
        latest()
        now, then = (torch.stack([size.to(self._group.device.torch) for size in each]) for each in (sizes, self._sizes))
        if not torch.allclose(now, then, rounding, 0, equal_nan=True):
            raise changed
        return results


class _InTurns(_Call):
    def __init__(self, threads: MicroBatchThreads, *call: Any) -> None:
        super().__init__(*call)
        self._threads = threads

    def forward(self) -> list[Rows]:
        def work(span: Span, participant: Participant) -> tuple[Participant, _Pass]:
            norms = SyncBatchNormMode(participant, self._network.statistics, self._group.device.torch)
            with entered([*self._surroundings, self._group.paged]), norms.active():
                return participant, self._run(span, self._group.hooks)._replace(link=norms.link)

        works = [partial(work, span) for span in self._spans]
        self._passes = self._threads.run(works, self._group.next_turn, None)
        for _, done in self._passes:
            self._note_outputs(done.outputs)
            self._network.inner_nodes.update(each for each in nodes_behind(done.outputs.tensors) if each.next_functions)
        return [done.outputs for _, done in self._passes]

    def _backward(self, gradients: Sequence[Tensor | None]) -> list[list[Tensor | None]]:
        def work(span: Span, earlier: Participant, done: _Pass, participant: Participant) -> list[Tensor | None]:
            earlier.continue_as(participant)
            with entered([*self._surroundings, self._group.paged]):
                return self._differentiate(span, done, gradients)

        passes, self._passes = self._passes, []
        works = [partial(work, span, *each) for span, each in zip(self._spans, passes, strict=True)]
        return self._threads.run(works, self._group.next_turn, None)


class _Gathered(torch.autograd.Function):
    """Joins gathered outputs to the loss's graph. `anchor` makes them need a gradient even if no argument does."""

    @staticmethod
    def forward(ctx: Any, call: _Call, outputs: list[Tensor], anchor: Tensor, *arguments: Tensor) -> tuple[Tensor, ...]:
        ctx.call = call
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(
            *(each for each, may in zip(outputs, call.is_differentiable, strict=True) if not may)
        )
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        if (call := ctx.call) is None:
            raise RuntimeError(
                "an output of an earlier step is being differentiated again; detach it before you keep it"
            )
        ctx.call = None
        return None, None, None, *call.backward(gradients)


class GatheredGroup:
    def __init__(
        self,
        group: Group,
        modules: Sequence[nn.Module],
        micro_batch: int,
        threads: MicroBatchThreads | None,
        statistics: Statistics,
    ) -> None:
        """The calls of `modules` are cut. With `threads`, their micro-batches synchronise BatchNorm."""
        self.group, self._modules, self.micro_batch, self.statistics = group, modules, micro_batch, statistics
        self._kind: Callable[..., _Call] = partial(_InTurns, threads) if threads else _InSequence
        # Of the micro-batches' graphs, which the loss must reach only through gathered outputs.
        self.inner_nodes: set[object] = set()
        self.draws: Draws | None = group.draws
        self._is_inside = self.is_differentiating = False
        # Of a type that the network computes in, although its outputs may have a finer one.
        self.rounding = 0.0

    def trained(self) -> list[bool]:
        return [each.requires_grad for module in self._modules for each in private.parts_of(module)[1]]

    def generator_states(self) -> Callable[[], None]:
        """The result rewinds every generator of PyTorch's to where it is now."""
        device, generators = self.group.device, self.group.watch.generators
        with private.unobserved():
            default, others = device.random_state(), [each.get_state() for each in generators]

        def rewind() -> None:
            with private.unobserved():
                device.set_random_state(default)
                for generator, state in zip(generators, others, strict=True):
                    generator.set_state(state)

        return rewind

    @contextmanager
    def inside(self) -> Iterator[None]:
        self._is_inside = True
        try:
            yield
        finally:
            self._is_inside = False

    def _call(self, module: nn.Module, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._is_inside:
            return function(*args, **kwargs)
        if self.is_differentiating or not private.can_hook_saved_tensors():
            raise DivergedError("the loss checkpoints or transforms the model's call")
        if (arguments := Rows.of((args, kwargs))) is None:
            return function(*args, **kwargs)
        kind = self.group.device.torch.type
        if torch.is_autocast_enabled(kind):
            self.rounding = torch.finfo(torch.get_autocast_dtype(kind)).eps
        call = self._kind(self, module, function, arguments)
        with self.inside(), self.group.watch.network(arguments):
            parts = call.forward()
        with torch.no_grad():
            outputs = Rows.gathered(parts)
        self.group.next_turn()
        if any(call.is_differentiable):
            anchor = torch.empty(0, device=outputs[0].device, requires_grad=True)
            outputs = list(_Gathered.apply(call, outputs, anchor, *arguments.tensors))
        return parts[0].holding(outputs)

    def run(self, start: int, stop: int) -> Values:
        with replacing_call(self._modules, self._call):
            self.group.next_turn()
            values = values_of(self.group.loss(start, stop))
            if self.inner_nodes and not self.inner_nodes.isdisjoint(nodes_behind(values.values())):
                raise DivergedError(NOT_RETURNED)
            self.inner_nodes, self.is_differentiating = set(), True
            # The micro-batches' own backward passes start inside this one, and need this thread's state.
            with torch.autograd.set_multithreading_enabled(False):
                return self.group.differentiate(values, self.group.gradients)
