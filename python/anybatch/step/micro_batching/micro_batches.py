"""Micro-batches that take turns on threads, and synchronise to combine what they share."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

Result = TypeVar("Result")
Value = TypeVar("Value")
Shape = tuple[int, ...]
NOT_RETURNED = "the model keeps a tensor that needs a gradient, and does not return it"
# Stands for the turn of a micro-batch that has left.
_GONE = threading.Semaphore(0)


class AllReduce(Protocol):
    """Reaches the other ranks that hold images of a group. Every rank must name the same subjects, in one order."""

    def sum(self, subject: str, value: Tensor) -> Tensor:
        """The sum of every rank's `value`."""

    def gather(self, subject: str, parts: Sequence[Tensor], shapes: tuple[Shape, ...]) -> Sequence[Tensor]:
        """Joins the vectors in `parts`, and cuts the result into `shapes`. Returns each piece with a row per rank.

        The parts are all float32 or all float64. The next call overwrites the pieces.
        """


class DivergedError(RuntimeError):
    """Micro-batches took different paths through the model, so their sums cannot be matched up."""


class RetryError(Exception):
    """The step must be undone and taken again, as when another rank has run out of memory."""


class _Abandoned(BaseException):
    """Unwinds a micro-batch after another has failed. Not an `Exception`, so that a model cannot swallow it."""


class _Shared:
    """Only the micro-batch whose turn it is runs, so nothing here needs a lock, and sums have a fixed order."""

    def __init__(self, size: int, on_turn: Callable[[], None]) -> None:
        self.turns = [threading.Semaphore(0) for _ in range(size)]
        self.on_turn = on_turn
        # The reduction under way: what it is about, and the values so far.
        self.subject = ""
        self.values: list[Any] = []
        # The result of the last complete reduction, which some participants have yet to read when the next begins.
        self.result: Any = None
        self.failure: BaseException | None = None


class Participant:
    """One micro-batch's place in the order of turns."""

    def __init__(self, shared: _Shared, index: int, all_reduce: AllReduce | None) -> None:
        self._shared, self.index, self.all_reduce = shared, index, all_reduce

    def reduce(self, subject: str, value: Value, combine: Callable[[list[Value]], Result]) -> Result:
        """Waits until every micro-batch of this rank has given its `value` for the same `subject`.

        Only the last participant's `combine` runs, and all get its result. It alone may use `all_reduce`.
        """
        shared = self._shared
        if shared.turns[self.index] is _GONE:
            raise DivergedError(NOT_RETURNED)
        if self.index == 0:
            shared.subject = subject
        elif subject != shared.subject:
            raise DivergedError(f"one micro-batch reached {shared.subject} where another reached {subject}")
        shared.values.append(value)
        if self.index == len(shared.turns) - 1:
            shared.result, shared.values = combine(shared.values), []
        self._pass_turn()
        self._await_turn()
        result: Result = shared.result
        return result

    def sum(self, subject: str, value: Tensor) -> Tensor:
        """Over every micro-batch of the group, on every rank."""

        def add(values: list[Tensor]) -> Tensor:
            total = torch.stack(values).sum(0)
            return self.all_reduce.sum(subject, total) if self.all_reduce else total

        return self.reduce(subject, value, add)

    def continue_as(self, later: Participant) -> None:
        """A graph that was made in one run of the micro-batches is differentiated in another."""
        self._shared = later._shared

    def _pass_turn(self) -> None:
        self._shared.turns[(self.index + 1) % len(self._shared.turns)].release()

    def _await_turn(self) -> None:
        self._shared.turns[self.index].acquire()
        if self._shared.failure is not None:
            raise _Abandoned
        self._shared.on_turn()

    def run(self, work: Callable[[Participant], Result]) -> Result | None:
        """Takes part until `work` is done. After a failure the others unwind one at a time, in their turns."""
        try:
            self._await_turn()
            result = work(self)
            self.reduce("the end of the step", None, len)
        except _Abandoned:
            return None
        except BaseException as error:
            self._shared.failure = self._shared.failure or error
            return None
        else:
            return result
        finally:
            self._leave()

    def _leave(self) -> None:
        turns = self._shared.turns
        present = [turn for turn in turns[self.index + 1 :] + turns[: self.index] if turn is not _GONE]
        turns[self.index] = _GONE
        if present:
            present[0].release()


class MicroBatchThreads:
    """The threads that micro-batches run on. They persist, because kernel libraries keep caches per thread."""

    def __init__(self) -> None:
        self._threads: list[ThreadPoolExecutor] = []

    def run(
        self,
        works: Sequence[Callable[[Participant], Result]],
        on_turn: Callable[[], None],
        all_reduce: AllReduce | None,
    ) -> list[Result]:
        """Runs the micro-batches in turns. The first failure, or an interrupt, stops them all and is raised here."""
        self._threads += [ThreadPoolExecutor(1, "anybatch-step") for _ in works[len(self._threads) :]]
        shared = _Shared(len(works), on_turn)
        running: list[Future[Result | None]] = []
        try:
            for index, work in enumerate(works):
                running.append(self._threads[index].submit(Participant(shared, index, all_reduce).run, work))
        except BaseException as error:
            shared.failure = error
        shared.turns[0].release()
        while not all(future.done() for future in running):
            try:
                wait(running)
            except BaseException as interrupt:
                shared.failure = shared.failure or interrupt
        if shared.failure is not None:
            raise shared.failure
        return [result for future in running if (result := future.result()) is not None]
