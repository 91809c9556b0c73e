"""Train vision models at any batch and any resolution, in the memory there is.

Importing this package does not import PyTorch.
"""

from . import _environment
from ._engine import VERSION as __version__  # noqa: N811
from ._engine import AnybatchError, RefusedError, RunError
from .run import Run, train

_environment.prepare()

__all__ = ["AnybatchError", "RefusedError", "Run", "RunError", "__version__", "train"]
