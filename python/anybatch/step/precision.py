"""A precision, in force only while anybatch computes."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

_AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}


def weight_type(precision: str) -> torch.dtype:
    return torch.float64 if precision == "fp64" else torch.float32


@contextmanager
def tf32(allowed: bool) -> Iterator[None]:
    backends: list[Any] = [torch.backends.cuda.matmul, torch.backends.cudnn]
    before = [backend.allow_tf32 for backend in backends]
    for backend in backends:
        backend.allow_tf32 = allowed
    try:
        yield
    finally:
        for backend, was_allowed in zip(backends, before, strict=True):
            backend.allow_tf32 = was_allowed


@contextmanager
def computing_at(precision: str, device: torch.device) -> Iterator[None]:
    default_type = torch.get_default_dtype()
    # Ultralytics' loss makes its tensors in the default type.
    torch.set_default_dtype(weight_type(precision))
    try:
        autocast = torch.autocast(device.type, _AUTOCAST.get(precision), enabled=precision in _AUTOCAST)
        with tf32(precision not in ("fp32", "fp64")), autocast:
            yield
    finally:
        torch.set_default_dtype(default_type)
