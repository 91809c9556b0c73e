"""A run's model with its weights, for any use but training."""

from __future__ import annotations

import torch

from .. import models
from .._engine import RefusedError
from ..models.base.model import Model, Recipe
from ..models.loading import load
from ..step.core.precision import computing_at
from .seeding import seeded


def trained_model(recipe: Recipe) -> Model:
    """With the weights that the recipe names: on the CPU, in float32 and in evaluation mode."""
    cpu = torch.device("cpu")
    with seeded(0, cpu), computing_at("fp32", cpu), torch.no_grad():
        model = models.build(recipe)
        if fresh := load(model, recipe["weights"], recipe["classes"]).fresh:
            raise RefusedError(f"{recipe['weights']} lacks {fresh[0]}; restore the run's own weights and recipe.toml")
    return model.eval()
