"""What an export gives the engine to write."""

from __future__ import annotations

import io
from typing import NamedTuple

import torch


class Exported(NamedTuple):
    model: bytes
    config: str | None = None  # YAML, for a tool that builds its model from one


def saved_by_pytorch(checkpoint: object) -> bytes:
    torch.save(checkpoint, buffer := io.BytesIO())
    return buffer.getvalue()
