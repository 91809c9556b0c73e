"""Dropout and denoising noise, keyed by image. So an image draws the same numbers in any micro-batch, on any worker."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode


class KeyedDraws(TorchFunctionMode):
    """For one forward pass. The first axis of what is drawn must have the images' rows, one image after another.

    The planner checkpoints no block that draws from a generator of its own, so nothing here has to be repeated.
    """

    def __init__(self, generators: Sequence[torch.Generator]) -> None:
        super().__init__()
        self._generators = generators

    def _drawn(self, like: Tensor, dtype: torch.dtype | None, fill: Callable[..., object]) -> Tensor:
        drawn = torch.empty(like.shape, dtype=dtype or like.dtype, device=like.device)
        for rows, generator in zip(drawn.unflatten(0, (len(self._generators), -1)), self._generators, strict=True):
            fill(rows, generator=generator)
        return drawn

    def _dropout(self, x: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
        if not (training and p):
            return x
        kept = self._drawn(x, torch.bool, lambda rows, generator: rows.bernoulli_(1 - p, generator=generator))
        return (x * kept).mul_(1 / (1 - p) if p < 1 else 0)

    def _attention(
        self, queries: Tensor, keys: Tensor, values: Tensor, *, dropout_p: float = 0, **settings: Any
    ) -> Tensor:
        """A fused kernel draws by itself, so with dropout the weights are made in full. transformers uses keywords."""
        if not dropout_p:
            return F.scaled_dot_product_attention(queries, keys, values, **settings)
        assert not settings.get("is_causal")
        logits = queries @ keys.mT * (settings.get("scale") or queries.shape[-1] ** -0.5)
        if (mask := settings.get("attn_mask")) is not None:
            logits = logits.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else logits + mask
        return self._dropout(logits.softmax(dim=-1), dropout_p) @ values

    def _rand_like(self, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return self._drawn(like, dtype, Tensor.uniform_)

    def _randint_like(self, like: Tensor, low: int, high: int, dtype: torch.dtype | None = None) -> Tensor:
        return self._drawn(like, dtype, lambda rows, generator: rows.random_(low, high, generator=generator))

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is F.dropout:
            func = self._dropout
        elif func is F.scaled_dot_product_attention and len(args) == 3:
            func = self._attention
        elif func is torch.rand_like:
            func = self._rand_like
        elif func is torch.randint_like:
            func = self._randint_like
        return func(*args, **(kwargs or {}))
