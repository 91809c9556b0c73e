"""The passes that the planner asks for: traced ones for memory, and unobserved ones for time."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch.utils.checkpoint import checkpoint

from .._engine import AnybatchError, PagerSettings, Plan, out_of_memory
from .gradients import Gradients
from .profile import Profiler
from .runner import Runner, paged
from .snapshot import Snapshot
from .terms import Terms

TermsOf = Callable[[Sequence[int]], Terms]


class Measuring:
    """Until `close`, the parameters have gradients, so that those count as memory that every step needs."""

    def __init__(self, runner: Runner) -> None:
        self._runner, self._device = runner, runner.device
        trained = [parameter for parameter in runner.model.parameters() if parameter.requires_grad]
        self._gradients = Gradients(trained, complete=False)
        for parameter in trained:
            parameter.grad = torch.zeros_like(parameter)
        # It learns from the traced passes what a loss overwrites, and puts that back after the unobserved ones too.
        self._snapshot = Snapshot(runner.model, runner.device)
        self._fewest_images, self._sees_saves, self._has_verified = 1, True, False
        # Its first call imports a good deal, which should be in memory when that is measured.
        checkpoint(torch.neg, torch.zeros(1, device="cpu"), use_reentrant=False)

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
            with profiler.forward(self._sees_saves):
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
                if self._sees_saves and "saved tensor hooks" in str(error):
                    # As under `torch.func.grad`.
                    self._sees_saves = False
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
        def work() -> None:
            self._runner.backward(lambda start, stop: terms_of(range(start, stop)), count, plan, self._gradients)

        try:
            return self._device.seconds_of(work)
        finally:
            self._end_pass()
