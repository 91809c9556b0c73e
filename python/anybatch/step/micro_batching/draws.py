"""Random draws keyed by image: a micro-batch draws the whole group's numbers, and takes those of its own images.

So a cut group gets the very numbers that the plain step draws, however it is cut.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core import private
from ..devices import Device
from .micro_batches import RetryError

# These use the generator in the same way whatever their inputs' values, and treat each element alone.
_ELEMENTWISE = {"bernoulli", "uniform", "normal", "exponential", "random", "rand", "randn", "randint", "native_dropout"}
_this_thread = threading.local()


class UnkeyedError(RetryError):
    """A step drew other numbers than those that the rules were learnt on."""


class Draw(NamedTuple):
    name: str
    shape: tuple[int, ...]
    # Its axes, from the outermost in memory. Some kernels draw in that order, which one image does not show.
    order: tuple[int, ...] = ()


class Rule(NamedTuple):
    name: str
    # Along which the images lie, and its length for each. `None` if all images share the draw.
    axis: int | None = None
    length: int = 0
    order: tuple[int, ...] = ()


# For each cut call of a group, a rule for each of its draws.
Rules = list[list[Rule]]


def draw_of(operation: private.Operation, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Draw | None:
    """`None` if the call draws nothing."""
    if not private.is_random(operation):
        return None
    for switch in ("dropout_p", "dropout", "train", "training"):
        at = private.position_of(operation, switch)
        if at is not None and not (args[at] if at < len(args) else kwargs.get(switch)):
            return None
    name = private.name_of(operation).removesuffix("_").removesuffix("_like")
    if (at := private.position_of(operation, "size")) is not None:
        return Draw(name, tuple(args[at]))
    if (like := next((each for each in args if isinstance(each, Tensor)), None)) is None:
        return Draw(name, args[:1])
    return Draw(name, tuple(like.shape), tuple(sorted(range(like.dim()), key=lambda at: -like.stride()[at])))


def rules_from(uncut: Sequence[Sequence[Draw]], single: Sequence[Sequence[Draw]], rows: Sequence[int]) -> Rules | str:
    """From each call's draws on all its `rows` and on one of them. Or else why there are none."""
    if [[draw.name for draw in call] for call in uncut] != [[draw.name for draw in call] for call in single]:
        return "their number depends on the images"
    rules: Rules = []
    for wholes, parts, count in zip(uncut, single, rows, strict=True):
        rules.append([])
        for (name, whole, order), (_, part, _) in zip(wholes, parts, strict=True):
            grown = [(*part[:at], part[at] * count, *part[at + 1 :]) for at in range(len(part))]
            if whole == part:
                rules[-1].append(Rule(name))
            elif whole in grown and name in _ELEMENTWISE:
                rules[-1].append(Rule(name, axis := grown.index(whole), part[axis], order))
            else:
                return f"`{name}` does not draw separate random numbers for each image"
    return rules


class Draws:
    """Those of one group. Without `rules`, they are only recorded."""

    def __init__(self, device: Device, rules: Rules | None) -> None:
        self._device, self._rules = device, rules
        # For each call: its rows, and the draws of its first micro-batch.
        self.rows: list[int] = []
        self.recorded: list[list[Draw]] = []

    def next_call(self, rows: int) -> Callable[[int, int], AbstractContextManager[object]]:
        """Gives the context for the rows from a start to a stop. It may be entered again, and then draws the same."""
        index, states = len(self.rows), list[Any]()
        self.rows.append(rows)
        self.recorded.append([])
        if self._rules is None:
            return lambda start, _: _recording(self.recorded[index]) if start == 0 else nullcontext()
        rules = self._rules[index] if index < len(self._rules) else []
        return lambda start, stop: _Keyed(self._device, rules, states, range(start, stop), rows).active()


def _recording(draws: list[Draw]) -> AbstractContextManager[object]:
    def record(operation: private.Operation, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        draws.extend(filter(None, [draw_of(operation, args, kwargs)]))
        return operation(*args, **kwargs)

    draws.clear()
    return private.Intercept(record)


class _Keyed:
    """One run of one micro-batch."""

    def __init__(self, device: Device, rules: list[Rule], states: list[Any], own: range, rows: int) -> None:
        """`states` are the generator's before each draw, as the first micro-batch to get there found it."""
        self._device, self._rules, self._states, self._own, self._rows = device, rules, states, own, rows
        self._next = 0

    @contextmanager
    def active(self) -> Iterator[None]:
        earlier, _this_thread.keyed = getattr(_this_thread, "keyed", None), self
        try:
            with private.Intercept(self._run):
                yield
        finally:
            _this_thread.keyed = earlier

    def replay_from_here(self) -> Callable[[], AbstractContextManager[object]]:
        position = self._next

        def replay() -> AbstractContextManager[object]:
            again = _Keyed(self._device, self._rules, self._states, self._own, self._rows)
            again._next = position
            return again.active()

        return replay

    def _rewind(self, generator: torch.Generator | None) -> None:
        if self._next == len(self._states):
            self._states.append(generator.get_state() if generator else self._device.random_state())
        elif generator:
            generator.set_state(self._states[self._next])
        else:
            self._device.set_random_state(self._states[self._next])

    def _run(self, operation: private.Operation, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (draw := draw_of(operation, args, kwargs)) is None:
            return operation(*args, **kwargs)
        if self._next == len(self._rules) or (rule := self._rules[self._next]).name != draw.name:
            raise UnkeyedError
        with private.unobserved():
            self._rewind(kwargs.get("generator"))
        self._next += 1
        if (axis := rule.axis) is None:
            return operation(*args, **kwargs)
        start, length = self._own.start * rule.length, len(self._own) * rule.length
        if draw.shape[axis : axis + 1] != (length,) or len(draw.order) != len(rule.order):
            raise UnkeyedError
        shape = [*draw.shape[:axis], self._rows * rule.length, *draw.shape[axis + 1 :]]
        size_at = private.position_of(operation, "size")

        def widened(at: int, value: Any) -> Any:
            if not isinstance(value, Tensor) or value.shape != draw.shape:
                return shape if at == size_at else value
            whole = torch.empty_permuted(shape, rule.order, dtype=value.dtype, device=value.device).zero_()
            whole.narrow(axis, start, length).copy_(value)
            return whole

        result = operation(*(widened(at, value) for at, value in enumerate(args)), **kwargs)
        if private.written_arguments(operation):
            return kwargs.get("out", args[0]).copy_(result.narrow(axis, start, length))
        parts, layout = private.flatten(result)
        return private.unflatten([part.narrow(axis, start, length).clone() for part in parts], layout)


def draws_of_second_run() -> Callable[[], AbstractContextManager[object]]:
    """Call before a block's first run. The result makes it draw the same again."""
    keyed: _Keyed | None = getattr(_this_thread, "keyed", None)
    return keyed.replay_from_here() if keyed else nullcontext
