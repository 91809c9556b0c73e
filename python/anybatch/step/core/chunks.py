"""How a model tells the planner that a part's memory does not grow with the batch, or with the pixels."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

_this_thread = threading.local()


class Chunk(NamedTuple):
    """The engine's `Chunk`."""

    images: int
    room: float


def in_chunks(images: int, room: float) -> Iterator[slice]:
    """Slices of as many images as there is `room` for, and at least one. `room` must fall as the pixels rise.

    The planner then knows that what is made and freed within one chunk stops growing there.
    """
    size, listener = max(int(room), 1), getattr(_this_thread, "listener", None) or (lambda _: None)
    for start in range(0, images, size):
        listener(Chunk(min(size, images - start), room))
        try:
            yield slice(start, start + size)
        finally:
            listener(None)


@contextmanager
def listening(listener: Callable[[Chunk | None], None]) -> Iterator[None]:
    """It hears when a chunk begins, and `None` when it ends."""
    _this_thread.listener = listener
    try:
        yield
    finally:
        _this_thread.listener = None


@contextmanager
def per_region() -> Iterator[None]:
    """For work on a bounded number of regions, whose tensors have one size for any image.

    The planner finds that out from probes of two sizes, but only if both fit the budget and do the same operations.
    """
    before, _this_thread.is_per_region = is_per_region(), True
    try:
        yield
    finally:
        _this_thread.is_per_region = before


def is_per_region() -> bool:
    return getattr(_this_thread, "is_per_region", False)
