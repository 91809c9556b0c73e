"""Finds the tensors and the class names in a weights file, whose kind is told by its content."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, Any, NamedTuple, TypeVar

import torch
from safetensors import safe_open
from torch import Tensor

from .._engine import RefusedError, TensorFlowCheckpoint
from .pickles import Record, tensor_of, unpickle

# Under this key, our safetensors and our Detectron2 checkpoints name their classes.
CLASSES = "classes"
# Where a checkpoint keeps its weights. Ultralytics' EMA is better than its model.
_SECTIONS = ("ema", "model", "state_dict", "model_state_dict", "blobs")
_KINDS = "a .safetensors file, a PyTorch checkpoint such as .pt, .pth or .pkl, a TensorFlow checkpoint"
# What DataParallel and `torch.compile` put before every name.
_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+")

_Value = TypeVar("_Value")


class Guess(NamedTuple):
    """What the classes may be of a file that names none."""

    names: list[str]
    whose: str  # such as "COCO's"
    is_weak: bool = False  # whether the tool writes files of the same form for users' own classes


class WeightsFile(NamedTuple):
    path: str
    is_safetensors: bool
    tensors: dict[str, Tensor]
    classes: list[str] | None  # without a background
    author: object = None  # a checkpoint's `__author__`
    guesses: Sequence[Guess] = ()  # the likeliest first
    numbers: Mapping[str, float] = {}  # the attributes of a pickled module's layers, named as tensors are
    attributes: Mapping[str, object] = {}  # those of a pickled module itself


def _unwrapped(named: dict[str, _Value]) -> dict[str, _Value]:
    return {_WRAPPERS.sub("", name): value for name, value in named.items()}


def _unwrapped_tensors(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """A prefix that only some names have is a layer's own name."""
    return _unwrapped(tensors) if all(map(_WRAPPERS.match, tensors)) else tensors


def metadata_for(classes: Sequence[str]) -> dict[str, str] | None:
    return {CLASSES: json.dumps(list(classes))} if classes else None


def _names(stored: object) -> list[str] | None:
    """Ultralytics has a list, or a map from indices."""
    if isinstance(stored, dict):
        stored = [stored[index] for index in sorted(stored, key=int)]
    if isinstance(stored, list | tuple) and all(isinstance(name, str | int) for name in stored):
        return list(map(str, stored))
    return None


def _attributes(value: object) -> dict[str, Any]:
    return value.state if isinstance(value, Record) and isinstance(value.state, dict) else {}


def _state_of(value: object, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    """Of a state dict, or of a whole pickled module."""
    module = _attributes(value)
    for members in [value] if isinstance(value, dict) else (module.get("_parameters", {}), module.get("_buffers", {})):
        for name, member in members.items():
            if (tensor := tensor_of(member)) is not None:
                yield f"{prefix}{name}", tensor
    for name, child in module.get("_modules", {}).items():
        yield from _state_of(child, f"{prefix}{name}.")


def _numbers_of(value: object, prefix: str = "") -> Iterator[tuple[str, float]]:
    module = _attributes(value)
    yield from ((f"{prefix}{name}", each) for name, each in module.items() if isinstance(each, int | float))
    for name, child in module.get("_modules", {}).items():
        yield from _numbers_of(child, f"{prefix}{name}.")


def _from_pickle(path: str, file: IO[bytes]) -> WeightsFile:
    content = unpickle(file)
    top = content if isinstance(content, dict) else {}
    for section in [*(top.get(key) for key in _SECTIONS), content]:
        if tensors := dict(_state_of(section)):
            break
    else:
        raise ValueError("it holds no named tensors")
    classes = _names(_attributes(section).get("names", top.get(CLASSES)))
    numbers = _unwrapped(dict(_numbers_of(section)))
    found = WeightsFile(path, False, _unwrapped_tensors(tensors), classes, top.get("__author__"))
    return found._replace(numbers=numbers, attributes=_attributes(section))


def _from_safetensors(path: str) -> WeightsFile:
    with safe_open(path, "pt") as file:
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        classes = _names(json.loads((file.metadata() or {}).get(CLASSES, "null")))
    return WeightsFile(path, True, _unwrapped_tensors(tensors), classes)


def _from_tensorflow(path: str, checkpoint: TensorFlowCheckpoint) -> WeightsFile:
    tensors = {}
    for (name, kind, shape), raw in zip(checkpoint.entries, checkpoint.read(), strict=True):
        dtype = getattr(torch, kind)
        # `frombuffer` shares the bytes, but refuses an empty buffer.
        tensors[name] = (torch.frombuffer(raw, dtype=dtype) if raw.size else torch.empty(0, dtype=dtype)).view(shape)
    return WeightsFile(path, False, tensors, None)


def _likely_cause(start: bytes) -> str | None:
    if start.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer, so run `git lfs pull`"
    if start.startswith(b"\x1f\x8b"):
        return "it is a gzip file, but no whole .tar.gz"
    if start.lstrip().startswith(b"<"):
        return "it is a web page, so its download failed"
    return None if start else "it is empty"


def read(path: str) -> WeightsFile:
    if checkpoint := TensorFlowCheckpoint.open(path):
        return _from_tensorflow(path, checkpoint)
    cause = None
    try:
        with open(path, "rb") as file:
            start = file.read(32)
            # Safetensors begins with the length of its JSON, in eight bytes.
            if start[4:9] == b"\0\0\0\0{":
                return _from_safetensors(path)
            cause = _likely_cause(start)
            file.seek(0)
            return _from_pickle(path, file)
    # A damaged pickle can raise nearly anything.
    except Exception as error:
        raise RefusedError(
            f"cannot read {path} ({cause or str(error) or type(error).__name__}); --weights takes {_KINDS}, or none"
        ) from error
