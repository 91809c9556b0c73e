"""The passes that the planner asks for: traced ones for memory, and unobserved ones for time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from ..._engine import AnybatchError, PagerSettings, Plan, RefusedError, out_of_memory
from ..core import private
from ..core.terms import Terms
from ..state.gradients import Gradients
from ..strategies.paging import Paging
from ..strategies.runner import Runner, paged, release_graph
from ..strategies.saved_tensors import SavedTensors, Segment
from .profile import Hooks, Profiler

TermsOf = Callable[[Sequence[int]], Terms]
# Says after a probe why the batch cannot be cut, as the executor's `obstacles` do.
Obstacles = Callable[[], dict[bool, str]]


class Measuring:
    """Until `close`, the parameters have gradients, so that those count as memory that every step needs."""

    def __init__(self, runner: Runner, most_images: int = 2) -> None:
        """A probe may need up to `most_images`, for a model or a loss that fails on fewer."""
        self._runner, self._device, self._most_images = runner, runner.device, most_images
        trained = [parameter for parameter in runner.model.parameters() if parameter.requires_grad]
        zeros = [torch.zeros_like(parameter) for parameter in trained]
        runner.written = []
        self._snapshot = runner.snapshot()
        self._fewest_images, self._has_verified = 1, False
        self._hooks: Hooks = "everywhere"
        # Its first call imports a good deal, which should be in memory when that is measured.
        checkpoint(torch.neg, torch.zeros(1, device="cpu"), use_reentrant=False)
        # Nothing after this can fail, and so lose the gradients that it sets aside.
        self._gradients = Gradients(trained, complete=False)
        for parameter, zero in zip(trained, zeros, strict=True):
            parameter.grad = zero

    def close(self) -> None:
        self._gradients.undo()
        if self._runner.user_loss:
            self._runner.written = [tensor for tensor, _ in self._snapshot.overwritten.values()]

    def _profiler(self, settings: PagerSettings) -> tuple[Profiler, Paging]:
        hooks = SavedTensors(self._device.torch, [Segment("")])
        profiler = Profiler(self._runner.model, self._device, hooks, verifies=not self._has_verified)

        def call(operation: private.Operation, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            # Ranks run the loss different numbers of times, so a collective in it would never be answered.
            if private.is_collective(operation) and torch.distributed.get_world_size() > 1:
                raise RefusedError(
                    "the loss or the model calls torch.distributed; return Mean, whose counts Step sums itself"
                )
            if profiler.tracer.is_backward:
                return operation(*args, **kwargs)
            return self._snapshot.record(operation, args, kwargs)

        return profiler, Paging(self._device, settings, partial(profiler.tracer.run, call))

    def _end_pass(self) -> None:
        self._snapshot.restore()
        self._device.note_libraries()

    def _trace(self, terms_of: TermsOf, count: int, settings: PagerSettings, obstacles: Obstacles) -> str:
        (profiler, paging), count = self._profiler(settings), max(count, self._fewest_images)

        def loss(*_: int) -> Terms:
            with profiler.forward(self._hooks):
                terms = terms_of(range(count))
            profiler.tracer.begin_backward()
            return terms

        try:
            self._runner.backward(loss, count, Plan._of(count, count), self._gradients, paging=paging)
            self._has_verified, known = True, obstacles()
            network = profiler.network() if self._runner.user_loss and True not in known else []
            return profiler.to_json(count, self._fewest_images, network=network, loss_obstacle=known.get(False))
        finally:
            self._end_pass()

    def profile(self, terms_of: TermsOf, count: int, settings: PagerSettings, obstacles: Obstacles = dict) -> str:
        """The engine's `Profile` of `count` images, as JSON. `terms_of` must also take more indices than `count`."""
        first_failure = None
        while True:
            try:
                return self._trace(terms_of, count, settings, obstacles)
            except Exception as error:
                if isinstance(error, AnybatchError) or (out_of_memory(error) is not None and not first_failure):
                    raise
                if self._hooks != "nowhere" and "saved tensor hooks" in str(error):
                    self._hooks = "in the model" if self._hooks == "everywhere" else "nowhere"
                    continue
                # BatchNorm needs two values per channel, and a top-k needs k. If all fail, the number was not at fault.
                first_failure = first_failure or error
                if (tried := max(count, self._fewest_images)) >= self._most_images or out_of_memory(error) is not None:
                    raise first_failure from None
                release_graph(error)
                self._fewest_images = min(2 * tried, self._most_images)

    def profile_inference(self, work: Callable[[], object], count: int, settings: PagerSettings) -> str:
        profiler, paging = self._profiler(settings)
        try:
            with paged(paging):
                work()
            return profiler.to_json(count, 1)
        finally:
            self._end_pass()

    def time(self, terms_of: TermsOf, count: int, plan: Plan) -> float:
        def loss(start: int, stop: int) -> Terms:
            # A loss that overwrites older tensors has to be observed after all, since more images may write more.
            with self._snapshot.recording() if self._snapshot.overwritten else nullcontext():
                return terms_of(range(start, stop))

        try:
            # A compiled model would otherwise compile for the probe's shape.
            with private.eagerly():
                return self._device.seconds_of(partial(self._runner.backward, loss, count, plan, self._gradients))
        finally:
            self._end_pass()
