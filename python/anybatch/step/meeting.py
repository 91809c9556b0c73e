"""Micro-batches that take turns on threads, and meet to add up what they share."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import TypeVar

from torch import Tensor

Result = TypeVar("Result")


class DivergedError(RuntimeError):
    """Micro-batches took different paths through the model, so their sums cannot be matched up."""


class _Abandoned(BaseException):
    """Unwinds a micro-batch after another has failed. Not an `Exception`, so that a model cannot swallow it."""


class _Table:
    """Only the micro-batch whose turn it is runs, so nothing here needs a lock, and sums have a fixed order."""

    def __init__(self, size: int, on_turn: Callable[[], None]) -> None:
        self.turns = [threading.Semaphore(0) for _ in range(size)]
        self.on_turn = on_turn
        self.subject: Hashable = None
        self.partial: Tensor | None = None
        self.total: Tensor | None = None
        self.failure: BaseException | None = None


class Seat:
    """One micro-batch's place in the order of turns."""

    def __init__(self, table: _Table, index: int) -> None:
        self._table, self.index = table, index

    def sum(self, subject: Hashable, value: Tensor | None) -> Tensor | None:
        """Waits for every micro-batch to bring its `value` for the same `subject`. `None` if all brought `None`."""
        table = self._table
        if self.index == 0:
            table.subject, table.partial = subject, value
        elif subject != table.subject:
            raise DivergedError(f"one micro-batch reached {table.subject} where another reached {subject}")
        elif value is not None:
            table.partial = value if table.partial is None else table.partial + value
        if self.index == len(table.turns) - 1:
            table.total = table.partial
        self._pass_turn()
        self._await_turn()
        return table.total

    def _pass_turn(self) -> None:
        self._table.turns[(self.index + 1) % len(self._table.turns)].release()

    def _await_turn(self) -> None:
        self._table.turns[self.index].acquire()
        if self._table.failure is not None:
            raise _Abandoned
        self._table.on_turn()

    def run(self, work: Callable[[Seat], Result]) -> Result | None:
        """Takes part until `work` is done. After a failure the others unwind one at a time, in their turns."""
        try:
            self._await_turn()
            result = work(self)
            self.sum("the end of the step", None)
        except _Abandoned:
            return None
        except BaseException as error:
            self._table.failure = self._table.failure or error
            return None
        else:
            return result
        finally:
            self._leave()

    def _leave(self) -> None:
        turns = self._table.turns
        present = [turn for turn in turns[self.index + 1 :] + turns[: self.index] if turn is not _GONE]
        turns[self.index] = _GONE
        if present:
            present[0].release()


_GONE = threading.Semaphore(0)


class Crew:
    """The threads that micro-batches run on. They persist, because kernel libraries keep caches and pools a thread."""

    def __init__(self) -> None:
        self._threads: list[ThreadPoolExecutor] = []

    def run(self, works: Sequence[Callable[[Seat], Result]], on_turn: Callable[[], None]) -> list[Result]:
        """Runs the micro-batches in turns. The first failure, or an interrupt, stops them all and is raised here."""
        self._threads += [ThreadPoolExecutor(1, "anybatch-step") for _ in works[len(self._threads) :]]
        table = _Table(len(works), on_turn)
        running: list[Future[Result | None]] = []
        first_turn = table.turns[0]
        try:
            for index, work in enumerate(works):
                running.append(self._threads[index].submit(Seat(table, index).run, work))
        except BaseException as error:
            table.failure = error
        first_turn.release()
        while not all(future.done() for future in running):
            try:
                wait(running)
            except BaseException as interrupt:
                table.failure = table.failure or interrupt
        if table.failure is not None:
            raise table.failure
        return [result for future in running if (result := future.result()) is not None]
