"""Running statistics that move once a step, however the step is run."""

from __future__ import annotations

from functools import cached_property

from torch import Tensor, nn

from . import private


class Statistics:
    """The running statistics of a model's training-mode norm layers, as they were when a step began."""

    def __init__(self, model: nn.Module) -> None:
        norms = [layer for layer in model.modules() if layer.training and getattr(layer, "track_running_stats", False)]
        buffers = [buffer for norm in norms for buffer in norm.buffers(recurse=False)]
        self._model = model
        # The `id` of each `num_batches_tracked`.
        self.counters = {id(buffer) for buffer in buffers if not buffer.is_floating_point()}
        # Autograd keeps these for backward without needing them, and would object to changes that it could see.
        self.buffers = [buffer.data for buffer in buffers]
        self._start = [buffer.clone() for buffer in self.buffers]
        self._mean: list[Tensor] = []
        self._images = 0

    @cached_property
    def owners(self) -> dict[int, str]:
        """Modules' names, which are the same on every rank, by the `id` of their parameters and buffers."""
        tensors = (*self._model.named_parameters(), *self._model.named_buffers())
        return {id(tensor): name.rpartition(".")[0] for name, tensor in tensors}

    def rewind(self) -> None:
        private.copy_all(self.buffers, self._start)

    def end_group(self, images: int) -> None:
        """Adds a group's statistics to the mean, and lets the next group start from where this one did."""
        self._images += images
        self._mean = self._mean or [buffer.clone() for buffer in self.buffers]
        for mean, buffer in zip(self._mean, self.buffers, strict=True):
            if mean.is_floating_point():
                mean.lerp_(buffer, images / self._images)
        self.rewind()

    def adopt_mean(self) -> None:
        private.copy_all(self.buffers, self._mean)
