"""Training from Python, and using what was trained."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import _engine
from .callbacks import Audience, Callback

Location = str | os.PathLike[str]
Option = str | int | float | os.PathLike[str] | Sequence[str | int] | None


@dataclass(frozen=True)
class Predictions:
    """The folder that `Run.predict` wrote."""

    path: Path

    @property
    def results(self) -> list[dict[str, Any]]:
        """COCO results: `image_id`, `category_id`, `bbox`, `score` and any `segmentation`, in the image's own pixels.

        Each also has `file_name` and `category_name`, and in a video `frame`. TDAN has none.
        """
        results = self.path / "results.json"
        return json.loads(results.read_text("utf-8")) if results.exists() else []


@dataclass(frozen=True)
class Run:
    """A run folder."""

    path: Path

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The rows of `metrics.jsonl`: one a step, and one an evaluation, which has the key `eval`."""
        # A row is whole once it has its line end.
        return [json.loads(line) for line in (self.path / "metrics.jsonl").read_bytes().split(b"\n")[:-1]]

    @property
    def last(self) -> Path:
        """The newest weights."""
        return self.path / "last.safetensors"

    @property
    def best(self) -> Path:
        """The weights with the highest mask AP, box AP or PSNR, or the newest if the run never evaluated."""
        best = self.path / "best.safetensors"
        return best if best.exists() else self.last

    @property
    def report(self) -> Path:
        """The page of curves and pictures."""
        return self.path / "report.html"

    def predict(self, *inputs: Location | Sequence[Location], **options: Option) -> Predictions:
        """Runs the best weights on images, videos and folders, as `anybatch predict` does.

        Each of that command's flags is a keyword, such as `out="shown"`, `conf=0.5` or `memory="2GiB"`.
        """
        paths = [path for each in inputs for path in _paths(each)]
        return Predictions(Path(_call("predict", _flags(options), self.path, *paths)).absolute())

    def export(self, format: str, **options: Option) -> Path:
        """Writes the best weights as `onnx`, `pytorch-ssd`, `ultralytics` or `detectron2`, as `anybatch export` does.

        The keywords are `out`, `imgsz` and `opset`. Returns the model's file; any that go with it lie beside it.
        """
        return Path(_call("export", _flags({"format": format, **options}), self.path).split("\n")[0]).absolute()


def load(path: Location) -> Run:
    """The run in a folder that training wrote. Raises `RefusedError` if there is none."""
    if not Path(path, "recipe.toml").is_file():
        raise _engine.RefusedError(f"{os.fspath(path)} has no recipe.toml; give the folder of a run")
    return Run(Path(path).absolute())


def _paths(given: object) -> list[Location]:
    paths: list[Any] = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not all(isinstance(path, (str, os.PathLike)) for path in paths):
        raise TypeError(f"predict takes paths, but got {type(given).__name__}; save the image to a file first")
    return paths


def _call(command: str, flags: Iterable[str], *paths: Location, callbacks: Iterable[Callback] = ()) -> str:
    audience = Audience(callbacks)
    result = _engine.call([command, *flags, "--", *(os.fspath(path) for path in paths)], audience)
    if audience.failure:
        raise audience.failure
    return result


def _flags(options: Mapping[str, Option]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, (list, tuple)):
            value = ("x" if name == "imgsz" else ",").join(map(str, value)) or None
        if isinstance(value, bool):
            yield from [f"--{name.replace('_', '-')}"] * value
        elif value is not None:
            yield f"--{name.replace('_', '-')}={os.fspath(value) if isinstance(value, os.PathLike) else value}"


def train(
    data: Location, *, set: Mapping[str, object] | None = None, callbacks: Iterable[Callback] = (), **options: Option
) -> Run:
    """Trains a model, as `anybatch train` does.

    Each of that command's flags is a keyword, such as `model="yolov8n"`, `memory="4GiB"` or `micro_batch=2`.
    `imgsz` may be `(width, height)`. `set` takes any recipe key: `set={"augment.mosaic": 0.5}`.
    Each of `callbacks` gets every row of `Run.metrics` as it is written, and may raise `StopTraining`.

    Raises `RefusedError` if the run cannot begin, and `RunError` if it fails later.
    """
    settings = [
        f"--set={key}={json.dumps(value, default=os.fspath, ensure_ascii=False)}" for key, value in (set or {}).items()
    ]
    return Run(Path(_call("train", [*_flags(options), *settings], data, callbacks=callbacks)).absolute())
