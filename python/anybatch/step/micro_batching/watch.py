"""Watches what a user's code does while it runs in micro-batches, since a later step may do what no check has seen."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from ..core import private
from ..core.terms import Terms
from ..devices import Device
from ..state.gradients import nodes_behind
from ..state.reachable import Reachable, magnitude
from .calls import Rows
from .micro_batches import DivergedError

# How often each thing was done.
Behaviour = Counter[object]
DRAWS = "draws random numbers"


class Watch:
    """Sees nothing, as for a model and a loss of our own."""

    # PyTorch's generators that the code can reach, beside the default ones.
    generators: list[torch.Generator] = []  # noqa: RUF012

    def network(self, arguments: Rows) -> AbstractContextManager[None]:
        """Around all the micro-batches of one call."""
        return nullcontext()

    def loss(self, run: Callable[[], Terms]) -> Terms:
        """Runs one micro-batch of the network and the loss."""
        return run()


def _weight_of(node: Any) -> object:
    """The order of magnitude of a number that a term is multiplied by."""
    if node.name() != "MulBackward0" or private.output_of(node, 0).shape or node.next_functions[1][0] is not None:
        return None
    factor: Tensor = private.saved(node, "other")
    return magnitude(float(factor)) if factor.device.type == "cpu" and not factor.is_complex() else None


def _takes_all(node: Any) -> bool:
    """Whether it is a top-k of a vector that has no more than k values, which more images would have."""
    if node.name() != "TopkBackward0":
        return False
    made, given = private.output_of(node, 0), private.output_of(*node.next_functions[0])
    return len(made.shape) == 1 and made.shape == given.shape


def _versions(reachable: Reachable) -> dict[tuple[int, str], tuple[int, int]]:
    """Of every buffer."""
    buffers = ((module, *named) for module in reachable.modules for named in module.named_buffers(recurse=False))
    with private.unobserved():
        return {(id(module), name): (id(buffer), private.version(buffer)) for module, name, buffer in buffers}


class UserWatch(Watch):
    def __init__(
        self, model: nn.Module, loss: object, device: Device, start: Reachable, report: Callable[[Behaviour], None]
    ) -> None:
        """For one step, at whose `start` the state was taken."""
        self._model, self._loss, self._device, self._report = model, loss, device, report
        self.generators = start.torch_generators

    def _torch_positions(self) -> list[bytes]:
        with private.unobserved():
            states = (*self._device.random_state(), *(each.get_state() for each in self.generators))
            return [state.numpy().tobytes() for state in states]

    @contextmanager
    def _watching(self, subject: str) -> Iterator[Behaviour]:
        behaviour, before = Behaviour(), Reachable(self._model, self._loss)
        torch_positions = self._torch_positions()
        behaviour.update(before.settings())
        buffers = _versions(before)
        yield behaviour
        behaviour.update(("writes", *key) for key, version in _versions(before).items() if buffers.get(key) != version)
        if before.has_drawn():
            raise DivergedError(f"{subject} draws from Python's or NumPy's generator, which micro-batches cannot share")
        behaviour[DRAWS] = self._torch_positions() != torch_positions
        with private.unobserved():
            older = {id(leaf.value) for leaf in before.tensors()}
            kept = {leaf.name for leaf in Reachable(self._model, self._loss).tensors() if id(leaf.value) not in older}
        self._report(+behaviour + Behaviour(("keeps", name) for name in kept))

    @contextmanager
    def network(self, arguments: Rows) -> Iterator[None]:
        with self._watching("the model") as behaviour:
            behaviour[arguments.settings()] = 1
            yield

    def loss(self, run: Callable[[], Terms]) -> Terms:
        with self._watching("the loss or the model") as behaviour:
            terms = run()
            with private.unobserved():
                for node in nodes_behind(term.total for term in terms.values()):
                    if _takes_all(node):
                        raise DivergedError("the loss takes the top k of the whole batch")
                    behaviour[node.name(), _weight_of(node)] += 1
        return terms
