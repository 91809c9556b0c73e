"""Running statistics that move once per step, however the step is run."""

from __future__ import annotations

from functools import cached_property

from torch import Tensor, nn

from ..core import private


class Statistics:
    """The running statistics of a model's training-mode norm layers. A step that asks nothing of it pays nothing."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._start: list[Tensor] = []
        self._mean: list[Tensor] = []
        self._images = 0

    @cached_property
    def buffers(self) -> list[Tensor]:
        norms = [
            each for each in self._model.modules() if each.training and getattr(each, "track_running_stats", False)
        ]
        return [buffer for norm in norms for buffer in norm.buffers(recurse=False)]

    @cached_property
    def counters(self) -> set[int]:
        """The `id` of each `num_batches_tracked`."""
        return {id(buffer) for buffer in self.buffers if not buffer.is_floating_point()}

    @cached_property
    def owners(self) -> dict[int, str]:
        """Modules' names, which are the same on every rank, by the `id` of their parameters and buffers."""
        tensors = (*self._model.named_parameters(), *self._model.named_buffers())
        return {id(tensor): name.rpartition(".")[0] for name, tensor in tensors}

    def _assign(self, values: list[Tensor]) -> None:
        # Autograd keeps the buffers for backward without needing them, and would object to changes that it could see.
        private.copy_all([buffer.data for buffer in self.buffers], values)

    def remember(self) -> None:
        self._start = private.clone_all(self.buffers)

    def rewind(self) -> None:
        """To where they were at `remember`."""
        self._assign(self._start)

    def end_group(self, images: int) -> None:
        """Adds a group's statistics to the mean, and lets the next group start from where this one did."""
        self._images += images
        self._mean = self._mean or private.clone_all(self.buffers)
        if pairs := [pair for pair in zip(self._mean, self.buffers, strict=True) if pair[0].is_floating_point()]:
            private.lerp_all([mean for mean, _ in pairs], [buffer for _, buffer in pairs], images / self._images)
        self.rewind()

    def adopt_mean(self) -> None:
        self._assign(self._mean)
