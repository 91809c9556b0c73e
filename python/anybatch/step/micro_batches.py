"""Micro-batches that take turns on threads, and meet to add up what they share."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import TypeVar

from torch import Tensor

Result = TypeVar("Result")
# From a subject, this rank's sum and whether that is blank, to the sum over all ranks that hold the group.
AllReduce = Callable[[str, Tensor, bool], Tensor | None]
# Stands for the turn of a micro-batch that has left.
_GONE = threading.Semaphore(0)


class DivergedError(RuntimeError):
    """Micro-batches took different paths through the model, so their sums cannot be matched up."""


class _Abandoned(BaseException):
    """Unwinds a micro-batch after another has failed. Not an `Exception`, so that a model cannot swallow it."""


class _Table:
    """Only the micro-batch whose turn it is runs, so nothing here needs a lock, and sums have a fixed order."""

    def __init__(self, size: int, on_turn: Callable[[], None], all_reduce: AllReduce | None) -> None:
        self.turns = [threading.Semaphore(0) for _ in range(size)]
        self.on_turn, self.all_reduce = on_turn, all_reduce
        # The meeting under way: what it is about, the sum so far, and whether all that was brought is blank.
        self.subject = ""
        self.partial: Tensor | None = None
        self.is_blank = True
        # The last complete meeting's sum, which some have yet to read when the next begins.
        self.total: Tensor | None = None
        self.failure: BaseException | None = None


class Participant:
    """One micro-batch's place in the order of turns."""

    def __init__(self, table: _Table, index: int) -> None:
        self._table, self.index = table, index

    def sum(self, subject: str, value: Tensor | None, is_blank: bool = False) -> Tensor | None:
        """Waits for every micro-batch to bring its `value` for the same `subject`.

        A blank value is zeros that give only the shape. The sum is `None` if all are blank, or if all are `None`.
        """
        table = self._table
        if self.index == 0:
            table.subject, table.partial, table.is_blank = subject, value, is_blank
        elif subject != table.subject:
            raise DivergedError(f"one micro-batch reached {table.subject} where another reached {subject}")
        elif value is not None and table.partial is not None:
            table.partial = table.partial + value
            table.is_blank &= is_blank
        if self.index == len(table.turns) - 1:
            if table.all_reduce and table.partial is not None:
                table.total = table.all_reduce(subject, table.partial, table.is_blank)
            else:
                table.total = None if table.is_blank else table.partial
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

    def run(self, work: Callable[[Participant], Result]) -> Result | None:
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


class MicroBatchThreads:
    """The threads that micro-batches run on. They persist, because kernel libraries keep caches and pools a thread."""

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
        table = _Table(len(works), on_turn, all_reduce)
        running: list[Future[Result | None]] = []
        try:
            for index, work in enumerate(works):
                running.append(self._threads[index].submit(Participant(table, index).run, work))
        except BaseException as error:
            table.failure = error
        table.turns[0].release()
        while not all(future.done() for future in running):
            try:
                wait(running)
            except BaseException as interrupt:
                table.failure = table.failure or interrupt
        if table.failure is not None:
            raise table.failure
        return [result for future in running if (result := future.result()) is not None]
