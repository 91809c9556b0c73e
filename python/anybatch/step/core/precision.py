"""A precision, in force only while anybatch computes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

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


class _KeepFloat64(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is Tensor.float or (func is Tensor.to and len(args) == 2 and args[1] is torch.float32):
            return args[0].double()
        return func(*args, **(kwargs or {}))


def keeping_float64() -> AbstractContextManager[object]:
    """Libraries cast to float32 where half precision would not do. Under fp64 that would round, or mix two types."""
    return _KeepFloat64() if torch.get_default_dtype() == torch.float64 else nullcontext()
