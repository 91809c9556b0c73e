"""A run's weights in the form for deployment, or for the tool that its model comes from."""

from __future__ import annotations

from pathlib import Path

import torch

from .. import models
from .._engine import RefusedError
from ..models.base.export import Exported, ExportRequest, Size
from ..models.base.model import Recipe
from ..models.loading import load
from ..step.core.precision import computing_at
from .seeding import seeded


def serialise(
    recipe: Recipe, format: str, path: str, size: Size | None, trained_size: Size | None, opset: int | None
) -> Exported:
    """The weights that the recipe names. The arguments are those of the engine's `Export`, which has checked them."""
    cpu = torch.device("cpu")
    with seeded(0, cpu), computing_at("fp32", cpu), torch.no_grad():
        model = models.build(recipe)
        if fresh := load(model, recipe["weights"], recipe["classes"]).fresh:
            raise RefusedError(f"{recipe['weights']} lacks {fresh[0]}; restore the run's own weights and recipe.toml")
        return model.eval().export_as(ExportRequest(format, Path(path), size, trained_size, opset), recipe)
