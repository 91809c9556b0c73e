"""The loss of each validation image by itself, so that their sum does not depend on batches or on workers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice

import torch
from torch import nn

from .._engine import Images, out_of_memory
from ..models.base.model import Model
from ..step.core.terms import Terms, counts_of
from ..step.state.snapshot import Snapshot
from .seeding import seeded
from .task import LossTerm, Prediction

_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout)


@contextmanager
def _giving_losses(model: Model) -> Iterator[None]:
    """Many detectors give a loss only in training mode. Norms and dropout stay in evaluation mode."""
    model.train()
    for module in model.modules():
        if getattr(module, "track_running_stats", False) or isinstance(module, _DROPOUTS):
            module.eval()
    try:
        yield
    finally:
        model.eval()


def _as_numbers(losses: Sequence[Terms]) -> list[list[LossTerm]]:
    """With one wait for a GPU."""
    totals = torch.stack([term.total.reshape(()).double() for terms in losses for term in terms.values()])
    pairs = iter(torch.stack([totals, torch.cat([counts_of(terms) for terms in losses])], dim=1).tolist())
    return [
        [
            (name, total, count, term.min_count)
            for (name, term), (total, count) in zip(terms.items(), islice(pairs, len(terms)), strict=True)
        ]
        for terms in losses
    ]


class ValidationLoss:
    def __init__(
        self,
        model: Model,
        device: torch.device,
        loss: Callable[[Images, int], Terms],
        snapshot: Callable[[], Snapshot | None],
        warn: Callable[[str], None],
    ) -> None:
        """`loss` is of the image at an index. A `snapshot` undoes what a user's loss changes."""
        self._model, self._device, self._loss, self._snapshot, self._warn = model, device, loss, snapshot, warn

    def _of_each(self, images: Images) -> Iterator[Terms]:
        with _giving_losses(self._model):
            snapshot = self._snapshot()
            for index, seed in enumerate(images.seeds):
                try:
                    with seeded(seed, self._device):
                        terms = self._loss(images, index)
                finally:
                    if snapshot:
                        snapshot.restore()
                yield terms

    def added_to(self, predictions: list[Prediction], images: Images) -> list[Prediction]:
        try:
            losses = [each.terms for each in predictions if each.terms] or list(self._of_each(images))
        # A loss that trains may still fail on one image alone, or without gradients. The scores do not need it.
        except Exception as error:
            if out_of_memory(error) is not None:
                raise
            reason = f"{type(error).__name__}: {error}".partition("\n")[0]
            self._warn(f"there is no validation loss, since the model's loss fails on a single image ({reason})")
            return predictions
        return [each._replace(loss=loss) for each, loss in zip(predictions, _as_numbers(losses), strict=True)]
