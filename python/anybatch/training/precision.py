"""The recipe's precision, in force only while the trainer computes."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch

_AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}


def weight_type(precision: str) -> torch.dtype:
    return torch.float64 if precision == "fp64" else torch.float32


@contextmanager
def computing_at(precision: str, device: torch.device) -> Iterator[None]:
    backends = torch.backends.cuda.matmul, torch.backends.cudnn
    default_type, tf32 = torch.get_default_dtype(), [backend.allow_tf32 for backend in backends]
    # Ultralytics' loss makes its tensors in the default type.
    torch.set_default_dtype(weight_type(precision))
    for backend in backends:
        backend.allow_tf32 = precision not in ("fp32", "fp64")
    try:
        with torch.autocast(device.type, _AUTOCAST.get(precision), enabled=precision in _AUTOCAST):
            yield
    finally:
        torch.set_default_dtype(default_type)
        for backend, allowed in zip(backends, tf32, strict=True):
            backend.allow_tf32 = allowed
