"""Using what was trained, from Python."""

from __future__ import annotations

import json
import os
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from . import _engine
from ._images import Image, as_rgb, is_one, is_path, size_text
from .callbacks import Callbacks

if TYPE_CHECKING:
    import torch

    from .predictor import Predictor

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
    # Whether predicting and exporting may import the model's code that the folder names.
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

    @cached_property
    def model(self) -> torch.nn.Module:
        """The network with the best weights, on the CPU and in evaluation mode."""
        from .training.inference import trained_model

        return trained_model(json.loads(_engine.trained_recipe(self.path, self.trust_code))).saved_module()

    def predictor(
        self,
        *,
        conf: float | None = None,
        iou: float | None = None,
        max_det: int | None = None,
        imgsz: str | int | tuple[int, int] | None = None,
        tile: str | int | tuple[int, int] | None = None,
        tile_overlap: float | None = None,
        tile_whole: bool = False,
        weights: Literal["best", "last"] = "best",
        device: str | int | torch.device | None = None,
    ) -> Predictor:
        """Loads the detector once, for a camera loop or a server. It prints nothing, and writes nothing.

        The keywords are as for `predict`. `device` is `"cpu"` or a GPU's index; by default, GPU 0 if there is one.
        """
        if max_det is not None and max_det < 1:
            raise _engine.RefusedError(f"max_det is {max_det}; it must be at least 1")
        settings = {"conf": conf, "iou": iou, "max_det": max_det, "imgsz": size_text(imgsz), "weights": weights}
        tiles = {"tile": size_text(tile), "tile_overlap": tile_overlap, "tile_whole": bool(tile_whole)}
        engine = _engine.Predictor(self.path, {**settings, **tiles, "trust_code": self.trust_code})
        for warning in engine.warnings:
            warnings.warn(warning, stacklevel=2)
        from .predictor import Predictor

        return Predictor(engine, device)

    def predict(self, *inputs: Image | Sequence[Image], **options: Option) -> Predictions:
        """Runs the best weights on images, videos and folders, as `anybatch predict` does.

        An RGB array or a PIL image counts as a file `image-N.png`, where N is its place among the inputs, from 0.
        Each of that command's flags is a keyword, such as `out="shown"`, `conf=0.5` or `memory="2GiB"`.
        """
        given: list[Image] = [image for each in inputs for image in ([each] if is_one(each) else each)]
        flags = _flags({"trust_code": self.trust_code, **options})
        with tempfile.TemporaryDirectory(prefix="anybatch-") as folder:
            paths = [each if is_path(each) else _saved(each, folder, number) for number, each in enumerate(given)]
            return Predictions(Path(_call("predict", flags, self.path, *paths)).absolute())

    def export(self, format: str, **options: Option) -> Path:
        """Writes the best weights as `onnx` or in the format of the model's source tool, as `anybatch export` does.

        The keywords are `out`, `imgsz`, `batch` and `opset`. Returns the model's file; any others lie beside it.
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


def _saved(image: Image, folder: str, number: int) -> Path:
    _engine.write_image(path := Path(folder, f"image-{number}.png"), as_rgb(image))
    return path


def _call(command: str, flags: Iterable[str], *paths: Location) -> str:
    return _engine.call([command, *flags, "--", *(os.fspath(path) for path in paths)], Callbacks())


def _flags(options: Mapping[str, Option]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, (list, tuple)):
            value = ("x" if name in ("imgsz", "tile") else ",").join(map(str, value)) or None
        if isinstance(value, bool):
            yield from [f"--{name.replace('_', '-')}"] * value
        elif value is not None:
            yield f"--{name.replace('_', '-')}={os.fspath(value) if isinstance(value, os.PathLike) else value}"
