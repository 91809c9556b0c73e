"""Holds back Ctrl-C and SIGTERM while a run gets to where it can save. Only Python can lend out its own handlers."""

from __future__ import annotations

import signal
import sys
import threading
from contextlib import suppress
from types import FrameType


class Deferral:
    def __init__(self, speaks: bool) -> None:
        self.heard: set[int] = set()
        self._speaks = speaks
        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        # A signal that is ignored stays so, and a handler that is not Python's could not be put back.
        lent = [number for number in numbers if signal.getsignal(number) not in (signal.SIG_IGN, None)]
        self._handlers = {number: signal.signal(number, self._hear) for number in lent}

    def _hear(self, number: int, _frame: FrameType | None) -> None:
        # A worker gets one Ctrl-C from the terminal and a SIGTERM from its parent, which are the same request.
        if number == signal.SIGINT and number in self.heard:
            raise KeyboardInterrupt
        if self._speaks and not self.heard:
            with suppress(OSError, RuntimeError):
                print("\nstopping after this step; Ctrl-C again stops without saving", file=sys.stderr, flush=True)
        self.heard.add(number)

    def end(self) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
