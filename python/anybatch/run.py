"""Using what was trained, from Python."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from . import _engine
from .callbacks import Callbacks

Location = str | os.PathLike[str]
Option = str | int | float | os.PathLike[str] | Sequence[str | int] | None


@dataclass(frozen=True)
class Predictions:
    """The folder that `Run.predict` wrote."""

    path: Path

    @property
    def results(self) -> list[dict[str, Any]]:
        """COCO results: `image_id`, `category_id`, `bbox`, `score` and any `segmentation`, in the image's own pixels.

        Each also has `file_name` and `category_name`, and in a video `frame`. Super-resolution has none.
        """
        results = self.path / "results.json"
        return json.loads(results.read_text("utf-8")) if results.exists() else []


@dataclass(frozen=True)
class Run:
    """A run folder."""

    path: Path
    # Whether `predict` and `export` may import the model's code that the folder names.
    trust_code: bool = field(default=False, compare=False, repr=False)

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The rows of `metrics.jsonl`: one per step, and one per evaluation, which has the key `eval`."""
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
        flags = _flags({"trust_code": self.trust_code, **options})
        return Predictions(Path(_call("predict", flags, self.path, *paths)).absolute())

    def export(self, format: str, **options: Option) -> Path:
        """Writes the best weights as `onnx` or in the format of the model's source tool, as `anybatch export` does.

        The keywords are `out`, `imgsz` and `opset`. Returns the model's file; any that go with it lie beside it.
        """
        flags = _flags({"format": format, "trust_code": self.trust_code, **options})
        return Path(_call("export", flags, self.path).split("\n")[0]).absolute()


def load(path: Location, *, trust_code: bool = False) -> Run:
    """The run in a folder that training wrote. Raises `RefusedError` if there is none.

    If the run's model is a user's own, predicting and exporting import its code, and need `trust_code=True`.
    """
    if not Path(path, "recipe.toml").is_file():
        raise _engine.RefusedError(f"{os.fspath(path)} has no recipe.toml; give the folder of a run")
    return Run(Path(path).absolute(), trust_code)


def _paths(given: object) -> list[Location]:
    paths: list[Any] = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not all(isinstance(path, (str, os.PathLike)) for path in paths):
        raise TypeError(f"predict takes paths, but got {type(given).__name__}; save the image to a file first")
    return paths


def _call(command: str, flags: Iterable[str], *paths: Location) -> str:
    return _engine.call([command, *flags, "--", *(os.fspath(path) for path in paths)], Callbacks())


def _flags(options: Mapping[str, Option]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, (list, tuple)):
            value = ("x" if name == "imgsz" else ",").join(map(str, value)) or None
        if isinstance(value, bool):
            yield from [f"--{name.replace('_', '-')}"] * value
        elif value is not None:
            yield f"--{name.replace('_', '-')}={os.fspath(value) if isinstance(value, os.PathLike) else value}"
