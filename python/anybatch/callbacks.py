"""Following a run from Python."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable, Iterable
from typing import Any

Callback = Callable[[dict[str, Any]], object]


class StopTraining(Exception):  # noqa: N818
    """A callback raises it to end the run, which saves and returns as a finished one does."""


class Callbacks:
    """Takes the engine's rows and messages. A callback's exception stops the run, and waits in `failure`."""

    def __init__(self, callbacks: Iterable[Callback] = ()) -> None:
        if callable(callbacks):
            raise TypeError("callbacks takes a list of functions; write callbacks=[function]")
        self._callbacks = list(callbacks)
        if wrong := [callback for callback in self._callbacks if not callable(callback)]:
            raise TypeError(f"a callback must be a function of one row, but got {wrong[0]!r}")
        # A notebook replaces `sys.stderr`, and may never see the process's own.
        self.has_screen = sys.stderr is not sys.__stderr__
        self.failure: BaseException | None = None

    def raise_failure(self) -> None:
        if self.failure:
            raise self.failure

    def show(self, line: str) -> None:
        print(line, file=sys.stderr, flush=True)

    def on_row(self, row: str) -> bool:
        """Whether to stop."""
        stops = self.failure is not None
        for callback in () if stops else self._callbacks:
            try:
                callback(json.loads(row))
            except StopTraining:
                stops = True
            except BaseException as failure:
                self.failure = failure
                return True
        return stops
