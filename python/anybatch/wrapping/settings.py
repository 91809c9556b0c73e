"""What the user asked for. Models that were wrapped with the same settings share a budget on each device."""

from __future__ import annotations

import os
import sys
import warnings
import weakref

import torch

from .._engine import Placement, RefusedError
from .budget import Budget

_in_use: weakref.WeakValueDictionary[object, Settings] = weakref.WeakValueDictionary()


class Settings:
    def __init__(
        self,
        memory: str | int | None,
        host_memory: str | int | None,
        page_dir: str | os.PathLike[str] | None,
        strategy: str,
        is_command: bool = False,
    ) -> None:
        if strategy == "page":
            raise RefusedError("the strategy page needs the whole step, as anybatch.Step has it; use offload")
        self._placement, self._is_command = Placement(memory, host_memory, strategy, None, page_dir), is_command
        self._always_cuts = strategy == "split"
        # By process too, since a forked child has neither its parent's threads nor its memory.
        self.budgets: dict[tuple[int, torch.device], Budget] = {}
        # Whether a model in evaluation mode has been called with its gradient on.
        self.has_passed_over = False
        self.say = _Messages(is_command).say

    def budget_on(self, where: torch.device) -> Budget:
        if (key := (os.getpid(), where)) not in self.budgets:
            self.budgets[key] = Budget(self._placement, where, self._is_command, self._always_cuts, self.say)
        return self.budgets[key]


class _Messages:
    def __init__(self, is_command: bool) -> None:
        self._is_command, self._said = is_command, set[str]()

    def say(self, message: str) -> None:
        """Each message is given once. A script's own filters must not turn one of `anybatch run` into an error."""
        if message in self._said:
            return
        self._said.add(message)
        if self._is_command:
            # On a terminal, the script's progress bar may have the line.
            print("\n" * sys.stderr.isatty() + f"anybatch: {message}", file=sys.stderr, flush=True)
        else:
            warnings.warn(f"anybatch: {message}", stacklevel=1)


def settings_of(
    memory: str | int | None, host_memory: str | int | None, page_dir: str | os.PathLike[str] | None, strategy: str
) -> Settings:
    return _in_use.setdefault(key := (memory, host_memory, page_dir, strategy), Settings(*key))
