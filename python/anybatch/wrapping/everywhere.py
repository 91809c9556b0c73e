"""What `anybatch run` does in the script's process, once that has imported PyTorch."""

from __future__ import annotations

import atexit
import os
from contextlib import suppress

from .._engine import AnybatchError
from . import interception
from .settings import Settings


def _tell_plans(settings: Settings) -> None:
    if settings.has_passed_over and not settings.budgets:
        settings.say("no model got a budget, since each was in evaluation mode; if one was trained, call its train()")
    for (process, _), budget in settings.budgets.items():
        # There is no next step that a refusal would be about.
        with suppress(AnybatchError):
            if process == os.getpid():
                budget.tell_plan()


def wrap_every_model(
    memory: str | None = None, host_memory: str | None = None, page_dir: str | None = None, strategy: str = "auto"
) -> None:
    """Whatever module is called to be trained is wrapped, unless the script has wrapped it itself."""
    settings = Settings(memory, host_memory, page_dir, strategy, is_command=True)
    interception.include_all(settings)
    atexit.register(_tell_plans, settings)
