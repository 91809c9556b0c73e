"""`anybatch.train`."""

from __future__ import annotations

import difflib
import inspect
import json
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NoReturn

from . import _engine, _model_code
from .callbacks import Callback, Callbacks
from .run import Location, Run

if TYPE_CHECKING:
    from .models.base.detector import Detector

Mark = Literal["crowds", "difficult"]
Devices = str | int | Sequence[str | int]
# From each alias to the keyword that it stands for.
_ALIASES = {"batch_size": "batch", "device": "devices", "gpu_devices": "devices"}
_SWITCHES = ("resume", "trust_code", "skip_bad", "no_cache", "balance", "tile_whole")


def train(
    data: Location | Sequence[Location],
    *,
    model: str | type[Detector] | None = None,
    backbone: str | None = None,
    weights: Location | None = None,
    batch: int | None = None,
    group: int | None = None,
    imgsz: int | str | tuple[int, int] | None = None,
    min_size: int | Sequence[int] | None = None,
    max_size: int | None = None,
    epochs: int | None = None,
    steps: int | None = None,
    patience: int | None = None,
    lr: float | None = None,
    lr_schedule: Literal["constant", "linear", "cosine", "step"] | None = None,
    warmup: str | Literal[0] | None = None,
    optimizer: Literal["auto", "sgd", "adam", "adamw", "musgd"] | None = None,
    weight_decay: float | None = None,
    freeze: str | int | Sequence[str] | None = None,
    seed: int | None = None,
    augment: Literal["default", "flip", "none"] | None = None,
    precision: Literal["fp32", "tf32", "bf16", "fp16", "fp64"] | None = None,
    skip_bad: bool = False,
    levels: str | tuple[float, float] | None = None,
    bands: int | Sequence[int] | None = None,
    train_on: Mark | Sequence[Mark] | None = None,
    val: Location | None = None,
    keep_classes: str | Sequence[str] | None = None,
    rename: Mapping[str, str] | Sequence[str] | None = None,
    fraction: float | None = None,
    balance: bool = False,
    tile: int | str | tuple[int, int] | None = None,
    tile_overlap: float | None = None,
    tile_whole: bool = False,
    transform: str | Callable[..., Any] | None = None,
    recipe: Location | None = None,
    set: Mapping[str, object] | None = None,
    devices: Devices | None = None,
    memory: str | Sequence[str] | None = None,
    host_memory: str | None = None,
    workers: int | None = None,
    strategy: Literal["auto", "whole", "rebuild", "recompute", "offload", "split", "page"] | None = None,
    micro_batch: int | None = None,
    page_dir: Location | None = None,
    no_cache: bool = False,
    out: Location | None = None,
    eval_every: str | None = None,
    checkpoint_every: str | None = None,
    resume: bool = False,
    trust_code: bool = False,
    callbacks: Iterable[Callback] = (),
    batch_size: int | None = None,
    device: Devices | None = None,
    gpu_devices: Devices | None = None,
    **unknown: NoReturn,
) -> Run:
    """Trains a model, as `anybatch train` does. Each keyword is one of that command's flags, and `None` is its default.

    Args:
        data: a dataset, a list of datasets to merge by class name, or with `resume=True` a run folder.
        model: a name from `anybatch models`, a subclass of `anybatch.Detector`, or `"file.py:Name"`.
        weights: `"pretrained"`, `"imagenet"`, `"none"`, a run folder, a file or a URL.
        batch: images per step, over all devices.
        group: images that share BatchNorm statistics and loss normalisation. By default, the whole batch.
        imgsz: the long side, `(width, height)`, `"1920x1080"` or `"native"`.
        lr: the learning rate.
        warmup: the length of the learning rate warm-up, such as `"3ep"`, `"500step"` or `"10%"`.
        levels: for images of more than 8 bits, the values that become 0 and 255: `(low, high)`, or `"auto"`.
        bands: the three bands to use as red, green and blue, counted from 1; or one band, as grey.
        train_on: marks that do not keep an object from being trained on and scored.
        rename: from old class names to new ones, such as `{"goalkeeper": "player"}`.
        tile: the size of the windows to train and predict on, for small objects in large images.
        transform: an Albumentations pipeline, a function that is called like one, or `"file.py:name"`.
        set: any recipe keys, such as `{"augment.mosaic": 0.5}`.
        devices: GPUs' indices, `"all"` or `"cpu"`.
        memory: the memory budget, such as `"4GiB"`: one size, or one per device.
        eval_every, checkpoint_every: an interval, such as `"5ep"`, `"500step"`, `"10min"` or `"never"`.
        trust_code: whether the model's code may be imported if a run folder or a recipe file names it.
        callbacks: each gets every row of `Run.metrics` as it is written, and may raise `StopTraining`.
        batch_size, device, gpu_devices: aliases of `batch` and `devices`.

    Raises `RefusedError` if the run cannot begin, and `RunError` if it fails later.
    """
    given = dict(locals())
    if place := _model_code.being_imported.get():
        raise _engine.RefusedError(
            f'importing {place} for its model started a run; put that call under `if __name__ == "__main__":`'
        )
    keywords, listeners = _keywords(given), Callbacks(callbacks)
    try:
        text = json.dumps(keywords, default=plain, allow_nan=False)
    except ValueError as error:
        raise _engine.RefusedError(f"a keyword of train is not a finite number ({error})") from None
    folder = _engine.train(text, listeners)
    listeners.raise_failure()
    return Run(Path(folder).absolute(), bool(trust_code) or "model" in keywords or "model" in (set or {}))


def renames(given: Mapping[str, str] | Sequence[str]) -> list[str]:
    """Each as `OLD=NEW`."""
    if isinstance(given, Mapping):
        if wrong := [new for new in given.values() if not isinstance(new, str)]:
            raise _engine.RefusedError(f"rename has the new name {wrong[0]!r}; map each old name to one new name")
        return [f"{old}={new}" for old, new in given.items()]
    return [given] if isinstance(given, str) else list(given)


def plain(value: Any) -> object:
    """For what JSON has no type for: a path, a NumPy number, a set, or a mapping of another kind."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, (set, frozenset)):
        return sorted(value)
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _keywords(given: dict[str, Any]) -> dict[str, Any]:
    """Those that the engine takes, without the ones that are left at their defaults."""
    for name, value in given.pop("unknown").items():
        if value is not None and value is not False:
            alike = difflib.get_close_matches(name, inspect.signature(train).parameters, n=1)
            remedy = f"did you mean `{alike[0]}`?" if alike else "any recipe key can be given in `set`"
            raise _engine.RefusedError(f"train has no keyword `{name}`; {remedy}")
    del given["callbacks"]
    keywords: dict[str, Any] = {}
    for name, value in given.items():
        if value is not None and value is not False and not (isinstance(value, (list, tuple)) and not value):
            keywords[_ALIASES.get(name, name)] = bool(value) if name in _SWITCHES else value
    if "rename" in keywords:
        keywords["rename"] = renames(keywords["rename"])
    if not isinstance(keywords.get("transform", ""), str):
        keywords["transform"] = _model_code.name_of_transform(keywords["transform"])
    if isinstance(model := keywords.get("model"), type):
        keywords["model"] = _model_code.name_of(model)
    elif not isinstance(model, (str, os.PathLike, type(None))):
        raise _engine.RefusedError(f"model is an instance of {type(model).__name__}; pass the class, or a model's name")
    return keywords
