"""A user's own `anybatch.Detector`: what the engine needs to know about the class, and how it is built."""

from __future__ import annotations

import inspect
import json
import math
import os
import sys
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

from torch import Tensor, nn

from ... import _model_code
from ..._engine import RefusedError
from ..base.detector import Detector
from ..base.model import Model, Recipe

# What the engine reads from the class, with each attribute's type.
_DECLARED = {"stride": int, "masks": bool, "nms": bool, "resize": str}
_RESIZES = ("pad", "stretch")


def _class_of(name: str) -> type[Detector]:
    found = _model_code.find(name)
    if not (isinstance(found, type) and issubclass(found, Detector)):
        raise RefusedError(f"--model {name} is not a subclass of anybatch.Detector; see docs/models.md")
    for method in ("__init__", "loss", "predict"):
        if getattr(found, method) is getattr(Detector, method):
            raise RefusedError(f"--model {name} has no `{method}` method; see docs/models.md")
    return found


def _fits_recipe(value: object) -> bool:
    if isinstance(value, (list, tuple)):
        return all(map(_fits_recipe, value))
    return type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value))


def describe(name: str) -> str:
    """Imports the class, and returns what it declares, as the JSON of the engine's `Declared`."""
    detector = _class_of(name)
    declared = {key: getattr(detector, key) for key in _DECLARED}
    for key, kind in _DECLARED.items():
        if type(declared[key]) is not kind or (key == "resize" and declared[key] not in _RESIZES):
            wanted = " or ".join(_RESIZES) if key == "resize" else f"a plain {kind.__name__}"
            raise RefusedError(f"--model {name}: `{key}` is {declared[key]!r}; it must be {wanted}")
    options, open_options = {}, []
    # The first two are `self` and the number of classes.
    for each in list(inspect.signature(detector.__init__).parameters.values())[2:]:
        if _fits_recipe(each.default):
            options[each.name] = each.default
        elif each.kind is not each.VAR_POSITIONAL:
            open_options.append("*" if each.kind is each.VAR_KEYWORD else each.name)
    declared |= {"name": _model_code.absolute(name), "options": options, "open_options": open_options}
    try:
        return json.dumps(declared | {"defaults": dict(detector.defaults)}, default=os.fspath, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise RefusedError(f"--model {name}: `defaults` must map recipe keys to plain values ({error})") from None


def _unusable(model: Detector) -> str | None:
    if late := [key for key in _DECLARED if key in vars(model) and vars(model)[key] != getattr(type(model), key)]:
        return f"sets `self.{late[0]}`, which is read before the model is built; set it in the class's body"
    if any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
        return "has lazy modules; run one forward pass in `__init__`, so that they take their shapes"
    if any(isinstance(module, nn.SyncBatchNorm) for module in model.modules()):
        return "has SyncBatchNorm; use BatchNorm2d, which anybatch synchronises across micro-batches and devices"
    if extra := [key for key, value in model.state_dict().items() if not isinstance(value, Tensor)]:
        return f"has `{extra[0]}` in its state, which is not a tensor and cannot be saved; register a buffer instead"
    if not any(parameter.requires_grad for parameter in model.parameters()):
        return "has no parameter to train; keep its layers as attributes of `self`"
    return None


def build(recipe: Recipe) -> Detector:
    model = _class_of(recipe["model"]).from_recipe(recipe)
    if why := _unusable(model):
        raise RefusedError(f"--model {recipe['model']} {why}")
    return model


def fingerprint(model: Model) -> str:
    """Changes with the layers, with any file that defines one of them, and with the modules beside the model's."""
    digest, files = sha256(repr(model).encode()), set()
    for kind in {base for module in model.modules() for base in type(module).__mro__}:
        with suppress(TypeError, OSError):
            files.add(inspect.getfile(kind))
    if (own := _model_code.file_of(sys.modules.get(type(model).__module__))) is not None:
        loaded = map(_model_code.file_of, list(sys.modules.values()))
        files |= {str(file) for file in loaded if file and file.is_relative_to(own.parent)}
    # A class in a notebook has no file, so its methods stand for it.
    for method in vars(type(model)).values():
        if code := getattr(method, "__code__", None):
            digest.update(code.co_code + repr([each for each in code.co_consts if not inspect.iscode(each)]).encode())
    for file in filter(Path.is_file, map(Path, sorted(files))):
        digest.update(file.read_bytes())
    return digest.hexdigest()[:16]
