"""Models: the mathematics, with no word of placement. Each family is one folder, which its spec.toml describes."""

from __future__ import annotations

import json
from functools import cache
from pkgutil import resolve_name
from typing import Any

from .._engine import model_specs
from . import custom
from .base.model import Model, Recipe


@cache
def built_in() -> dict[str, dict[str, Any]]:
    """The specs, by the value of `--model`."""
    return {spec["name"]: spec for spec in json.loads(model_specs())}


def families() -> list[type[Model]]:
    return [resolve_name(entry) for entry in dict.fromkeys(spec["entry"] for spec in built_in().values())]


def build(recipe: Recipe) -> Model:
    """The recipe's model. If it is the user's own, the engine has checked that its code may be imported."""
    if recipe["model"] not in built_in():
        return custom.build(recipe)
    family: type[Model] = resolve_name(built_in()[recipe["model"]]["entry"])
    return family.from_recipe(recipe)
