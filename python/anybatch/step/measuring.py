"""The passes that the planner asks for: traced ones for memory, and unobserved ones for time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial

import torch
from torch.utils.checkpoint import checkpoint

from .._engine import AnybatchError, PagerSettings, Plan, out_of_memory
from .gradients import Gradients
from .profile import Hooks, Profiler
from .runner import Runner, paged
from .snapshot import Snapshot
from .terms import Terms

TermsOf = Callable[[Sequence[int]], Terms]


class Measuring:
    """Until `close`, the parameters have gradients, so that those count as memory that every step needs."""

    def __init__(self, runner: Runner) -> None:
        self._runner, self._device = runner, runner.device
        trained = [parameter for parameter in runner.model.parameters() if parameter.requires_grad]
        zeros = [torch.zeros_like(parameter) for parameter in trained]
        self._snapshot = Snapshot(runner.model, runner.device)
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

    def _profiler(self, settings: PagerSettings) -> Profiler:
        return Profiler(self._runner.model, self._device, settings, self._snapshot, verifies=not self._has_verified)

    def _end_pass(self) -> None:
        self._snapshot.restore()
        self._device.note_libraries()

    def _trace(self, terms_of: TermsOf, count: int, settings: PagerSettings, obstacle: Callable[[], str | None]) -> str:
        profiler, count = self._profiler(settings), max(count, self._fewest_images)

        def loss(*_: int) -> Terms:
            with profiler.forward(self._hooks):
                return terms_of(range(count))

        try:
            self._runner.backward(loss, count, Plan._of(count, count), self._gradients, paging=profiler.paging)
            profiler.obstacle, self._has_verified = obstacle() or profiler.obstacle, True
            return profiler.to_json(count, self._fewest_images)
        finally:
            self._end_pass()

    def profile(
        self, terms_of: TermsOf, count: int, settings: PagerSettings, obstacle: Callable[[], str | None]
    ) -> str:
        """The engine's `Profile` of `count` images, as JSON. `obstacle` says afterwards why they cannot be cut.

        `terms_of` must also take one index more than `count`.
        """
        while True:
            try:
                return self._trace(terms_of, count, settings, obstacle)
            except Exception as error:
                if isinstance(error, AnybatchError) or out_of_memory(error) is not None:
                    raise
                if self._hooks != "nowhere" and "saved tensor hooks" in str(error):
                    self._hooks = "in the model" if self._hooks == "everywhere" else "nowhere"
                elif max(count, self._fewest_images) == 1:
                    # BatchNorm needs two values per channel. If this fails too, the number was not at fault.
                    self._fewest_images = 2
                else:
                    raise

    def profile_inference(self, work: Callable[[], object], count: int, settings: PagerSettings) -> str:
        profiler = self._profiler(settings)
        try:
            with paged(profiler.paging):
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
            with torch.compiler.set_stance("force_eager"):
                return self._device.seconds_of(partial(self._runner.backward, loss, count, plan, self._gradients))
        finally:
            self._end_pass()
