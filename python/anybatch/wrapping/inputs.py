"""One forward pass of a wrapped module, and what about it decides its memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..step.core import private

# Tensors are looked for this deep in containers and objects.
_DEEPEST = 5


def tensors_within(value: object, depth: int = _DEEPEST) -> list[Tensor]:
    """Also those in objects, such as an `ImageList` or a dataclass."""
    if isinstance(value, Tensor):
        return [value]
    if not depth or value is None or isinstance(value, (str, int, float)) or callable(value):
        return []
    if not isinstance(value, (list, tuple, Mapping)):
        value = getattr(value, "__dict__", ())
    inner: Any = value.values() if isinstance(value, Mapping) else value
    return [tensor for each in inner for tensor in tensors_within(each, depth - 1)]


def _volume(tensors: list[Tensor]) -> int:
    """Their bytes, if each were padded to the largest of its kind, as a list of images will be."""
    kinds: dict[tuple[int, int], list[torch.Size]] = {}
    for tensor in (tensor for tensor in tensors if not tensor.is_nested):
        kinds.setdefault((tensor.dim(), tensor.itemsize), []).append(tensor.shape)
    return sum(
        size * len(shapes) * math.prod(map(max, zip(*shapes, strict=True))) for (_, size), shapes in kinds.items()
    )


class Forward(NamedTuple):
    module: nn.Module
    run: Callable[[], Any]
    device: torch.device
    # One trace serves the passes that are alike in this, and near in volume.
    mode: object
    volume: int
    # The length of the first input, which is mostly the batch's.
    rows: int
    trained: list[nn.Parameter]

    @staticmethod
    def of(
        module: nn.Module, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Forward | None:
        """`None` if the call trains nothing on a CPU or a GPU."""
        (modules, parameters), inputs = private.parts_of(module), tensors_within((args, kwargs))
        trained, modes = [each for each in parameters if each.requires_grad], [each.training for each in modules]
        passed_on = [each for each in inputs if each.requires_grad]
        # A loss or an activation that stands alone is too small to plan.
        if not (trained and any(modes)) and not (passed_on and parameters):
            return None
        if (where := (trained or passed_on)[0].device).type not in ("cpu", "cuda"):
            return None
        autocast = torch.is_autocast_enabled(where.type) and torch.get_autocast_dtype(where.type)
        hooked = tuple(map(private.has_hooks, modules))
        weights = len(trained), parameters[0].dtype
        mode = tuple(map(id, modules)), tuple(modes), hooked, weights, bool(passed_on), autocast
        rows = len(inputs[0]) if inputs and inputs[0].dim() and not inputs[0].is_nested else 1
        return Forward(module, lambda: function(*args, **kwargs), where, mode, _volume(inputs), max(rows, 1), trained)

    def gradient_bytes(self) -> int:
        """Of the gradients that exist now."""
        return sum(each.nbytes for each in self.trained if each.grad is not None)
