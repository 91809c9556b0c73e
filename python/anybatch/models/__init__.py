"""Models: the mathematics, with no word of placement. Each family is one folder, which its spec.toml describes."""

from __future__ import annotations

import json
from contextlib import nullcontext
from functools import cache
from pkgutil import resolve_name
from typing import Any

from .._engine import model_specs
from . import custom
from .base.model import Model, Recipe, refusing


@cache
def built_in() -> dict[str, dict[str, Any]]:
    """The specs, by the value of `--model`."""
    return {spec["name"]: spec for spec in json.loads(model_specs())}


def families() -> list[type[Model]]:
    return [resolve_name(entry) for entry in dict.fromkeys(spec["entry"] for spec in built_in().values())]


def is_users_own(recipe: Recipe) -> bool:
    return recipe["model"] not in built_in() and not recipe.get("architecture")


def describe_source(entry: str, name: str, config: str | None) -> str:
    """The JSON of the engine's `Source`. A stored `config` stands for what the source held."""
    family: type[Model] = resolve_name(entry)
    with refusing(name):
        source = family.read_source(name, config and json.loads(config))
    architecture = {"kinds": source.kinds, "stride": source.stride, "config": json.dumps(source.config)}
    return json.dumps({"name": source.name, "architecture": architecture, "defaults": source.defaults})


def build(recipe: Recipe) -> Model:
    """The recipe's model. If it is the user's own, the engine has checked that its code may be imported."""
    if is_users_own(recipe):
        return custom.build(recipe)
    family: type[Model] = resolve_name((built_in().get(recipe["model"]) or recipe["spec"])["entry"])
    with refusing(recipe["model"]) if recipe.get("architecture") else nullcontext():
        return family.from_recipe(recipe)
