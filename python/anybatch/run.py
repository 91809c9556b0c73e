"""Training from Python."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import _engine

Option = str | int | float | os.PathLike[str] | Sequence[str | int] | None


@dataclass(frozen=True)
class Run:
    """A run folder."""

    path: Path

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The rows of `metrics.jsonl`: one a step, and one an evaluation, which has the key `eval`."""
        return [json.loads(line) for line in (self.path / "metrics.jsonl").read_text("utf-8").splitlines()]

    @property
    def last(self) -> Path:
        """The newest weights."""
        return self.path / "last.safetensors"

    @property
    def best(self) -> Path:
        """The weights with the highest mask AP, box AP or PSNR, or the newest if the run never evaluated."""
        best = self.path / "best.safetensors"
        return best if best.exists() else self.last


def _flags(options: Mapping[str, Option]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, (list, tuple)):
            value = ("x" if name == "imgsz" else ",").join(map(str, value)) or None
        if isinstance(value, bool):
            yield from [f"--{name.replace('_', '-')}"] * value
        elif value is not None:
            yield f"--{name.replace('_', '-')}={os.fspath(value) if isinstance(value, os.PathLike) else value}"


def train(data: str | os.PathLike[str], *, set: Mapping[str, object] | None = None, **options: Option) -> Run:
    """Trains a model, as `anybatch train` does.

    Each of that command's flags is a keyword, such as `model="yolov8n"`, `memory="4GiB"` or `micro_batch=2`.
    `imgsz` may be `(width, height)`. `set` takes any recipe key: `set={"augment.mosaic": 0.5}`.

    Raises `RefusedError` if the run cannot begin, and `RunError` if it fails later.
    """
    settings = [
        f"--set={key}={json.dumps(value, default=os.fspath, ensure_ascii=False)}" for key, value in (set or {}).items()
    ]
    return Run(_engine.train([*_flags(options), *settings, "--", os.fspath(data)]).absolute())
