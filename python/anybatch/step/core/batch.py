"""A user's arguments, as a batch that can be cut along its first axis."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence, Sized
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._engine import RefusedError

_Column = Tensor | np.ndarray[Any, Any] | list[Any] | tuple[Any, ...]
# An argument's place, and an axis of the tensors there.
Axis = tuple[str, int]


def _is_record(value: object) -> bool:
    return isinstance(value, Mapping) or (isinstance(value, tuple) and hasattr(value, "_fields"))


def _entries(container: Any) -> Iterator[tuple[Any, Any]]:
    return iter(container.items()) if isinstance(container, Mapping) else enumerate(container)


def _rebuilt(container: Any, change: Callable[[Any, Any], Any]) -> Any:
    """A container of the same type, with `change(key, value)` for each value."""
    changed = {key: change(key, value) for key, value in _entries(container)}
    if isinstance(container, MutableMapping):
        same_type = copy.copy(container)
        same_type.update(changed)
        return same_type
    if isinstance(container, Mapping):
        return changed
    return type(container)(*changed.values()) if _is_record(container) else type(container)(changed.values())


def _with_tensors(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """A copy of the containers and arrays in `value`, with `change(tensor)` for each tensor."""
    if isinstance(value, (Mapping, list, tuple)):
        return _rebuilt(value, lambda _, inner: _with_tensors(inner, change))
    if isinstance(value, np.ndarray):
        return value.copy()
    return change(value) if isinstance(value, Tensor) else value


def _placed_tensors(value: object, place: str) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield place, value
    elif isinstance(value, (Mapping, list, tuple)):
        for key, inner in _entries(value):
            yield from _placed_tensors(inner, f"{place}[{key!r}]")


def tensors_in(value: object) -> list[Tensor]:
    return [tensor for _, tensor in _placed_tensors(value, "")]


def _with_columns(value: Any, place: str, change: Callable[[str, _Column], Any]) -> Any:
    """A column has an entry for each image. Whatever has no length is a setting, and is passed whole."""
    if _is_record(value):
        return _rebuilt(value, lambda key, inner: _with_columns(inner, f"{place}[{key!r}]", change))
    if isinstance(value, (Tensor, np.ndarray)):
        return change(place, value) if value.ndim else value
    if isinstance(value, (list, tuple)):
        return change(place, value)
    if isinstance(value, Sized) and not isinstance(value, (str, bytes)) and not callable(value):
        raise RefusedError(f"Step cannot cut {place}, a {type(value).__name__}; pass tensors, lists, and dicts of them")
    return value


def _common_length(columns: Mapping[str, _Column], may_be_empty: bool) -> int:
    lengths = {len(column) for column in columns.values()}
    if len(lengths) != 1 or (0 in lengths and not may_be_empty):
        found = ", ".join(f"{place} has {len(column)}" for place, column in columns.items()) or "there are none"
        raise RefusedError(
            f"Step needs arguments with one entry for each image, but {found}; give ragged data, such as boxes, "
            "as a list with one entry per image, and keep constants inside the loss function"
        )
    return lengths.pop()


def _shapes_of(columns: Mapping[str, _Column], image: int) -> dict[str, Sequence[int]]:
    """The shape of each of an image's tensors, by place."""
    shapes: dict[str, Sequence[int]] = {}
    for place, column in columns.items():
        if isinstance(column, (Tensor, np.ndarray)):
            shapes[place] = column.shape[1:]
        else:
            shapes.update((inner, tensor.shape) for inner, tensor in _placed_tensors(column[image], place))
    return shapes


class Batch:
    def __init__(self, args: Sequence[Any], kwargs: Mapping[str, Any], may_be_empty: bool = False) -> None:
        # A graph that made an argument is differentiated once, by `pass_gradients_back`.
        self._detached: list[tuple[Tensor, Tensor]] = []
        self._args = {f"argument {at}": _with_tensors(value, self._detach) for at, value in enumerate(args, 1)}
        self._kwargs = {name: _with_tensors(value, self._detach) for name, value in kwargs.items()}
        columns: dict[str, _Column] = {}
        for place, value in (self._args | self._kwargs).items():
            _with_columns(value, place, columns.setdefault)
        self.size = _common_length(columns, may_be_empty)
        self._shapes = [_shapes_of(columns, image) for image in range(self.size)]
        # For each image, how many numbers its tensors hold.
        self.values = [sum(int(np.prod(shape)) for shape in shapes.values()) for shapes in self._shapes]

    def _detach(self, tensor: Tensor) -> Tensor:
        if tensor.is_leaf:
            return tensor
        leaf = tensor.detach().requires_grad_()
        self._detached.append((tensor, leaf))
        return leaf

    def pass_gradients_back(self) -> None:
        if reached := [(tensor, leaf.grad) for tensor, leaf in self._detached if leaf.grad is not None]:
            torch.autograd.backward([tensor for tensor, _ in reached], [grad for _, grad in reached])

    def take(self, images: Sequence[int]) -> tuple[list[Any], dict[str, Any]]:
        """Copies, so that a loss that changes its arguments in place can be run again."""

        def cut(_: str, column: _Column) -> Any:
            if isinstance(column, (list, tuple)):
                return type(column)(_with_tensors(column[image], Tensor.clone) for image in images)
            if isinstance(column, Tensor) and isinstance(images, range):
                return column[images.start : images.stop].clone()
            return column[list(images)]

        args = [_with_columns(value, place, cut) for place, value in self._args.items()]
        return args, {name: _with_columns(value, name, cut) for name, value in self._kwargs.items()}

    def largest_first(self) -> list[int]:
        return sorted(range(self.size), key=lambda image: -self.values[image])

    def _lengths(self) -> dict[Axis, list[tuple[int, int]]]:
        """Along each axis, each image's length and index."""
        lengths: dict[Axis, list[tuple[int, int]]] = {}
        for image, shapes in enumerate(self._shapes):
            for place, shape in shapes.items():
                for axis, length in enumerate(shape):
                    lengths.setdefault((place, axis), []).append((length, image))
        return lengths

    def spreads(self) -> dict[Axis, float]:
        """How many times longer the longest image is than the shortest, along each axis where they differ."""
        spreads = {axis: (max(each)[0] + 1) / (min(each)[0] + 1) for axis, each in self._lengths().items()}
        return {axis: spread for axis, spread in spreads.items() if spread > 1}

    def most_varied(self, count: int, first: int) -> list[int]:
        """Images that would show any padding: the shortest and longest along each axis, then from `first`."""
        lengths = self._lengths()
        extremes = [pick(lengths[axis])[1] for axis in self.spreads() for pick in (min, max)]
        in_order = [(first + at) % self.size for at in range(self.size)]
        return list(dict.fromkeys(extremes + in_order))[:count]
