"""A module's call as rows that can be cut and gathered, and ways to step into such calls for a while."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import Tensor, nn

from ..core import private
from ..state.reachable import magnitude
from .micro_batches import DivergedError

# It gets the module, what it stands in for, and the call's arguments.
Replacement = Callable[..., Any]
CONSTANTS = (bool, int, float, str, type(None))


class Rows:
    """Nested containers of constants and of tensors, which all have one row for each image."""

    def __init__(self, leaves: list[Any], layout: object) -> None:
        self._leaves, self._layout = leaves, layout
        self.tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]

    @staticmethod
    def of(value: object) -> Rows | None:
        rows = Rows(*private.flatten(value))
        are_plain = all(isinstance(leaf, (Tensor, *CONSTANTS)) for leaf in rows._leaves)
        lengths = {tensor.shape[0] if tensor.dim() and tensor.layout is torch.strided else 0 for tensor in rows.tensors}
        return rows if are_plain and len(lengths) == 1 and 0 not in lengths else None

    def __len__(self) -> int:
        return len(self.tensors[0])

    def holding(self, tensors: Iterable[Tensor]) -> Any:
        """The same containers, with these tensors."""
        others = iter(tensors)
        leaves = [next(others) if isinstance(leaf, Tensor) else leaf for leaf in self._leaves]
        return private.unflatten(leaves, self._layout)

    def settings(self) -> object:
        """Its layout and constants, as far as a check has to be repeated when they change."""
        return str(self._layout), tuple(
            leaf.dim() if isinstance(leaf, Tensor) else (magnitude(leaf),) for leaf in self._leaves
        )

    def detached(self) -> Rows:
        return Rows([leaf.detach() if isinstance(leaf, Tensor) else leaf for leaf in self._leaves], self._layout)

    def _outline(self) -> object:
        leaves = [(leaf.shape[1:], leaf.dtype) if isinstance(leaf, Tensor) else leaf for leaf in self._leaves]
        return self._layout, leaves

    @staticmethod
    def of_output(value: object, length: int) -> Rows:
        if (rows := Rows.of(value)) is None or len(rows) != length:
            raise DivergedError("the model's outputs do not have one row for each image")
        return rows

    @staticmethod
    def gathered(parts: Sequence[Rows]) -> list[Tensor]:
        if any(part._outline() != parts[0]._outline() for part in parts):
            raise DivergedError("the model's outputs differ in form between micro-batches")
        return [torch.cat(pieces) for pieces in zip(*(part.tensors for part in parts), strict=True)]


@contextmanager
def _replacing(name: str, originals: dict[nn.Module, Callable[..., Any]], replacement: Replacement) -> Iterator[None]:
    own = {module: vars(module).get(name) for module in originals}
    # Some models read the signature of a module's `forward`.
    ours = {
        module: update_wrapper(partial(replacement, module, original), original, assigned=(), updated=())
        for module, original in originals.items()
    }
    try:
        for module, function in ours.items():
            vars(module)[name] = function
        yield
    finally:
        # Lightning sets `forward` itself during a call.
        for module in (module for module, function in ours.items() if vars(module).get(name) is function):
            del vars(module)[name]
            if own[module] is not None:
                vars(module)[name] = own[module]


def replacing_forward(modules: Iterable[nn.Module], replacement: Replacement) -> AbstractContextManager[None]:
    """Inside the modules' hooks. They are as they were afterwards."""
    return _replacing("forward", {module: module.forward for module in modules}, replacement)


def replacing_call(modules: Iterable[nn.Module], replacement: Replacement) -> AbstractContextManager[None]:
    """Outside their hooks."""
    calls = {module: vars(module).get(private.CALL_ATTRIBUTE) or private.plain_call(module) for module in modules}
    return _replacing(private.CALL_ATTRIBUTE, calls, replacement)
