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
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    backends: list[Any]
    value: str | bool
    # PyTorch 2.9 brought a second switch, and raises if the first is read once the second has been used.
    if hasattr(cudnn, "conv"):
        backends = [matmul, *(getattr(cudnn, kind) for kind in ("conv", "rnn"))]
        switch, value = "fp32_precision", "tf32" if allowed else "ieee"
    else:
        backends = [matmul, cudnn]
        switch, value = "allow_tf32", allowed
    before = [getattr(backend, switch) for backend in backends]
    try:
        for backend in backends:
            setattr(backend, switch, value)
        yield
    finally:
        for backend, earlier in zip(backends, before, strict=True):
            setattr(backend, switch, earlier)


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
