"""Train vision models at any batch and any resolution, in the memory there is.

Importing this package does not import PyTorch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from . import _environment
from ._engine import VERSION as __version__  # noqa: N811
from ._engine import AnybatchError, LoaderReport, Plan, RefusedError, RunError
from .callbacks import StopTraining
from .run import Predictions, Run, load, train

_environment.prepare()

_NEEDING_TORCH = {
    "Batch": ".loader",
    "Loader": ".loader",
    "Masks": ".masks",
    "Mean": ".step.core.terms",
    "Step": ".step.step",
    "plan_of": ".wrapping.wrap",
    "wrap": ".wrapping.wrap",
}

if TYPE_CHECKING:
    from .loader import Batch, Loader
    from .masks import Masks
    from .step.step import Step
    from .step.core.terms import Mean
    from .wrapping.wrap import plan_of, wrap
else:

    def __getattr__(name: str) -> object:
        if module := _NEEDING_TORCH.get(name):
            return getattr(import_module(module, __name__), name)
        raise AttributeError(f"module 'anybatch' has no attribute {name!r}")


__all__ = [
    "AnybatchError",
    "Batch",
    "Loader",
    "LoaderReport",
    "Masks",
    "Mean",
    "Plan",
    "Predictions",
    "RefusedError",
    "Run",
    "RunError",
    "Step",
    "StopTraining",
    "__version__",
    "load",
    "plan_of",
    "train",
    "wrap",
]
