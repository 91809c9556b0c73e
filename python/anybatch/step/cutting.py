"""Decides when the equivalence check runs, and keeps what it has found out about cutting."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Protocol

from .._engine import Plan, out_of_memory
from .core.batch import Axis
from .core.terms import Terms
from .equivalence import EquivalenceCheck, Samples
from .micro_batching.draws import Draws, Rules
from .micro_batching.micro_batches import RetryError
from .micro_batching.watch import DRAWS, Behaviour
from .strategies.runner import Runner

# A spread of sizes may grow by this factor before cutting is checked again.
_LEEWAY = 1.1
# Cutting is checked again, on other images, whenever the number of steps has grown by this factor.
_CHECK_SPACING = 8


class Input(Protocol):
    """This rank's part of a batch, with its loss."""

    @property
    def size(self) -> int: ...

    def terms(self, images: Sequence[int], is_cut: bool) -> Terms: ...

    def spreads(self) -> dict[Axis, float]:
        """How many times longer the longest image is than the shortest, along each axis where they differ."""

    def samples(self, count: int | None, step: int) -> Samples | str:
        """What to check cutting on, or why there is nothing. `count` images of the batch's own size would fit."""


class Cutting:
    """For one manner of cutting: the network alone, or the loss with it."""

    def __init__(self, runner: Runner, note: Callable[[str], None]) -> None:
        self._runner, self._note = runner, note
        self._next_check, self._is_just_checked = 0, False
        # How ragged the images were that cutting has been checked on, and what the code did in those steps.
        self._spreads: dict[Axis, float] = {}
        self._behaviour = Behaviour()
        # `None` if nothing is drawn, or else why draws cannot be keyed.
        self._rules: Rules | str | None = None
        self._is_unchecked = False

    def _has_checked(self, batch: Input, plan: Plan, step: int) -> bool:
        """False if the check should be tried again on the next batch."""
        samples, self._is_unchecked = batch.samples(plan._check[0], step), False
        try:
            if not isinstance(samples, str):
                check = EquivalenceCheck(self._runner, samples, plan)
                if (has_passed := check.passes()) and self._runner.user_loss and not isinstance(self._rules, str):
                    self._rules = check.draw_rules()
                return has_passed
        except Exception as error:
            if out_of_memory(error) is None:
                raise
            # No smaller plan would make room for the check.
            samples = "the check ran out of memory"
        trusted = f"anybatch assumes that the {'model' if plan.network else 'loss'} does not mix images"
        self._note(f"Cutting could not be checked, since {samples}; {trusted}")
        self._is_unchecked = True
        return True

    def check(self, batch: Input, plan: Plan, step: int) -> None:
        """Call before each cut step. Raises `DivergedError` if cutting would be inexact."""
        spreads = batch.spreads()
        is_more_ragged = any(spread > self._spreads.get(axis, 0) * _LEEWAY for axis, spread in spreads.items())
        self._is_just_checked = step >= self._next_check or is_more_ragged
        if not self._is_just_checked or not self._has_checked(batch, plan, step):
            return
        self._next_check = (step + 1) * _CHECK_SPACING - 1 if self._runner.user_loss else sys.maxsize
        self._spreads |= {axis: max(spread, self._spreads.get(axis, 0)) for axis, spread in spreads.items()}

    def observe(self, behaviour: Behaviour) -> None:
        """If the step does what no checked step has done, it is undone, checked and taken again."""
        if behaviour[DRAWS] and self._is_unchecked and self._rules is None:
            self.give_up_keys("that needs the equivalence check")
        if self._is_just_checked:
            self._behaviour |= behaviour
        elif behaviour - self._behaviour:
            self._next_check = 0
            raise RetryError

    def give_up_keys(self, why: str) -> None:
        self._rules = why
        self._note(
            "Dropout and other random layers draw other numbers in micro-batches than in a whole group. They cannot "
            f"be keyed by image, because {why}"
        )

    def draws(self, plan: Plan, shared: bool) -> Draws | None:
        """For one group."""
        if isinstance(self._rules, str):
            self.give_up_keys(self._rules)
        elif self._rules and shared:
            self.give_up_keys("the group is on several ranks")
        elif self._rules and not plan._keys_draws:
            self.give_up_keys("the whole group's numbers do not fit in the budget")
        elif self._rules:
            return Draws(self._runner.device, self._rules)
        return None
