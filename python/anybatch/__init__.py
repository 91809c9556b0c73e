"""Train vision models at any batch and any resolution, in the memory there is.

Importing this package does not import PyTorch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from . import _environment
from ._engine import VERSION as __version__  # noqa: N811
from ._engine import AnybatchError, DivergenceError, LoaderReport, Plan, RefusedError, RunError
from ._train import train
from .callbacks import StopTraining
from .run import Predictions, Run, load

_environment.prepare()

_NEEDING_TORCH = {
    "Batch": ".loader",
    "Candidates": ".models.base.detector",
    "Detections": ".predictor",
    "Detector": ".models.base.detector",
    "Loader": ".loader",
    "Masks": ".masks",
    "Mean": ".step.core.terms",
    "Predictor": ".predictor",
    "Step": ".step.step",
    "Target": ".models.base.detector",
    "plan_of": ".wrapping.wrap",
    "wrap": ".wrapping.wrap",
}

if TYPE_CHECKING:
    from .loader import Batch, Loader
    from .masks import Masks
    from .models.base.detector import Candidates, Detector, Target
    from .predictor import Detections, Predictor
    from .step.core.terms import Mean
    from .step.step import Step
    from .wrapping.wrap import plan_of, wrap
else:

    def __getattr__(name: str) -> object:
        if module := _NEEDING_TORCH.get(name):
            return getattr(import_module(module, __name__), name)
        raise AttributeError(f"module 'anybatch' has no attribute {name!r}")


__all__ = [
    "AnybatchError",
    "Batch",
    "Candidates",
    "Detections",
    "Detector",
    "DivergenceError",
    "Loader",
    "LoaderReport",
    "Masks",
    "Mean",
    "Plan",
    "Predictions",
    "Predictor",
    "RefusedError",
    "Run",
    "RunError",
    "Step",
    "StopTraining",
    "Target",
    "__version__",
    "load",
    "plan_of",
    "train",
    "wrap",
]
