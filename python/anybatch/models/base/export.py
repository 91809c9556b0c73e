"""What the engine asks an export for, and what it gets to write."""

from __future__ import annotations

import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

Size = tuple[int, int]  # width and height


class ExportRequest(NamedTuple):
    format: str
    path: Path  # where the engine will write the model
    size: Size | None  # the input of an ONNX file
    trained_size: Size | None  # what the run resized images to fit in, if that was one size
    opset: int | None
    batch: int | None = None  # of an ONNX file: 0 for any number of images, and `None` if the user gave none
    description: Mapping[str, object] = {}  # for an ONNX file's metadata


class Exported(NamedTuple):
    model: bytes
    config: str | None = None  # YAML, for a tool that builds its model from one
    warning: str | None = None  # what the other tool cannot know or do
    texts: Sequence[tuple[str, str]] = ()  # in a format that is a folder, the name and text of each other file


def saved_by_pytorch(checkpoint: object) -> bytes:
    torch.save(checkpoint, buffer := io.BytesIO())
    return buffer.getvalue()
