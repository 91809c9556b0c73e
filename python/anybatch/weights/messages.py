"""Telling the user what was assumed or left out."""

from __future__ import annotations

import sys
from collections.abc import Sequence

_NAMED_AT_MOST = 6


def warn(*notes: str) -> None:
    """In the form of the engine's own warnings."""
    for note in notes:
        print(f"warning: {note}", file=sys.stderr, flush=True)


def some_of(names: Sequence[str]) -> str:
    more = len(names) - _NAMED_AT_MOST
    return ", ".join(names[:_NAMED_AT_MOST]) + (f" and {more} more" if more > 0 else "")
