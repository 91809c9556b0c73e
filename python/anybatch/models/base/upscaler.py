"""The base class of models for video super-resolution."""

from __future__ import annotations

from torch import Tensor

from ...step.core.terms import Terms
from .model import Model

# The loader's clips have this many low-resolution frames. The middle one is upscaled by this factor.
FRAMES, CENTRE, SCALE = 5, 2, 4


class Upscaler(Model):
    """Frames are RGB from 0 to 255: `low` is N×5×3×H×W, and `high` N×3×4H×4W."""

    def loss(self, low: Tensor, high: Tensor) -> Terms:
        raise NotImplementedError

    def predict(self, low: Tensor) -> Tensor:
        """An estimate of `high`."""
        raise NotImplementedError
