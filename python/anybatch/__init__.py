"""Train vision models at any batch and any resolution, in the memory there is.

Importing this package does not import PyTorch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from . import _environment
from ._engine import VERSION as __version__  # noqa: N811
from ._engine import AnybatchError, Plan, RefusedError, RunError
from .run import Run, train

_environment.prepare()

if TYPE_CHECKING:
    from .step.step import Step
    from .step.terms import Mean
else:

    def __getattr__(name: str) -> object:
        if module := {"Step": ".step.step", "Mean": ".step.terms"}.get(name):
            return getattr(import_module(module, __name__), name)
        raise AttributeError(f"module 'anybatch' has no attribute {name!r}")


__all__ = ["AnybatchError", "Mean", "Plan", "RefusedError", "Run", "RunError", "Step", "__version__", "train"]
