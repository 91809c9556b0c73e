"""A run's weights in the form for deployment, or for the tool that its model comes from."""

from __future__ import annotations

import json
from pathlib import Path

import torch

from ..models.base.export import Exported, ExportRequest, Size
from ..models.base.model import Recipe
from ..step.core.precision import computing_at
from .inference import trained_model
from .seeding import seeded


def serialise(
    recipe: Recipe,
    format: str,
    path: str,
    size: Size | None,
    trained_size: Size | None,
    opset: int | None,
    batch: int | None = None,
    description: str | None = None,
) -> Exported:
    """The weights that the recipe names. The arguments are those of the engine's `Export`, which has checked them."""
    cpu = torch.device("cpu")
    request = ExportRequest(format, Path(path), size, trained_size, opset, batch, json.loads(description or "{}"))
    with seeded(0, cpu), computing_at("fp32", cpu), torch.no_grad():
        return trained_model(recipe).export_as(request, recipe)
