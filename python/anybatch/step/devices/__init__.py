"""The little that differs between a CPU and a GPU."""

from __future__ import annotations

import torch

from ..._engine import RefusedError
from .cpu import Device
from .cuda import Cuda, gpu_named

__all__ = ["Cuda", "Device", "choose", "device_of"]


def device_of(where: torch.device) -> Device:
    if where.type not in ("cpu", "cuda"):
        raise RefusedError(f"the model is on {where}; anybatch runs on a CPU or a CUDA GPU")
    return Cuda(where) if where.type == "cuda" else Device(where)


def choose(name: str) -> Device:
    """`cpu`, `cuda:N`, or a GPU's UUID."""
    return Device(torch.device(name)) if name == "cpu" else gpu_named(name)
