"""Holds back Ctrl-C, SIGTERM and SIGHUP until a run can save. Only Python can lend out its own handlers."""

from __future__ import annotations

import os
import select
import signal
import sys
import threading
from contextlib import suppress
from types import FrameType

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def discard_unread_output() -> None:
    """Sends stdout and stderr to /dev/null where their terminal or pipe has gone, so that printing raises nothing."""
    outputs = select.poll()
    for descriptor in (1, 2):
        outputs.register(descriptor, 0)
    for descriptor, events in outputs.poll(0):
        if events & (select.POLLERR | select.POLLHUP):
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), descriptor)


class Deferral:
    def __init__(self, speaks: bool) -> None:
        self.heard: set[int] = set()
        self._speaks = speaks
        numbers = _SIGNALS if threading.current_thread() is threading.main_thread() else ()
        # A signal that is ignored stays so, as under nohup. A handler that is not Python's could not be put back.
        lent = [number for number in numbers if signal.getsignal(number) not in (signal.SIG_IGN, None)]
        self._handlers = {number: signal.signal(number, self._hear) for number in lent}

    def _hear(self, number: int, _frame: FrameType | None) -> None:
        # A worker gets one Ctrl-C from the terminal and a SIGTERM from its parent, which are the same request.
        if number == signal.SIGINT and number in self.heard:
            raise KeyboardInterrupt
        discard_unread_output()
        if self._speaks and not self.heard:
            with suppress(OSError, RuntimeError):
                print("\nstopping after this step; Ctrl-C again stops without saving", file=sys.stderr, flush=True)
        self.heard.add(number)

    def end(self) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
