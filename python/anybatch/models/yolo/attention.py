"""Ultralytics' attention with a fused kernel, so that memory grows with the pixels and not with their square."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from ..._ultralytics import ultralytics


def _attend(layer: Any, x: Tensor, areas: int, key_width: int) -> Tensor:
    """Each head's channels are its queries, keys and values. Cells attend within one of `areas` runs of cells."""
    (count, _, height, width), heads, value_width = x.shape, layer.num_heads, layer.head_dim
    cells = layer.qkv(x).flatten(2).mT.reshape(count * areas, height * width // areas, heads, -1).transpose(1, 2)
    queries, keys, values = cells.contiguous().split([key_width, key_width, value_width], dim=3)
    if key_width < value_width:
        # The fused kernels need one width for all three. Zeros change no product.
        queries, keys = (F.pad(each, (0, value_width - key_width)) for each in (queries, keys))
    mixed = F.scaled_dot_product_attention(queries, keys, values, scale=key_width**-0.5)

    def as_map(each: Tensor) -> Tensor:
        channels_last = each.transpose(1, 2).reshape(count, height, width, -1).permute(0, 3, 1, 2)
        return channels_last if x.stride(1) == 1 else channels_last.contiguous()

    output: Tensor = layer.proj(as_map(mixed) + layer.pe(as_map(values)))
    return output


@cache
def _fused_classes() -> dict[type, type]:
    forwards: dict[str, Callable[[Any, Tensor], Tensor]] = {
        "Attention": lambda layer, x: _attend(layer, x, 1, layer.key_dim),
        "AAttn": lambda layer, x: _attend(layer, x, layer.area, layer.head_dim),
    }
    theirs = {getattr(ultralytics("nn.modules.block"), name): forward for name, forward in forwards.items()}
    return {kind: type(f"Fused{kind.__name__}", (kind,), {"forward": forward}) for kind, forward in theirs.items()}


def _change_classes(network: nn.Module, classes: dict[type, type]) -> None:
    for module in network.modules():
        if type(module) in classes:
            module.__class__ = classes[type(module)]


def fuse(network: nn.Module) -> None:
    _change_classes(network, _fused_classes())


def restore(network: nn.Module) -> None:
    """For a file that opens without anybatch, or at an old ONNX opset."""
    _change_classes(network, {ours: theirs for theirs, ours in _fused_classes().items()})
