"""Activation checkpointing: blocks that drop their activations, and run again in backward."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint

from ..core import private
from ..micro_batching.batch_norm import norms_of_second_run
from ..micro_batching.calls import replacing_forward
from ..micro_batching.draws import draws_of_second_run
from ..state.snapshot import Attributes
from ..state.statistics import Statistics


class _SecondRun:
    """Moves no running statistic. It can be entered again, since a loss may differentiate a block by itself."""

    def __init__(self, block: nn.Module) -> None:
        # The loop may change the block before backward: its mode, a rate, or by `functional_call` its weights.
        self._block, self._attributes = block, Attributes(block)
        self._norms, self._draws = norms_of_second_run(), draws_of_second_run()

    @contextmanager
    def _active(self) -> Iterator[None]:
        with self._attributes.as_then():
            statistics = Statistics(self._block)
            statistics.remember()
            try:
                with private.eagerly(), self._norms(), self._draws():
                    yield
            finally:
                statistics.rewind()

    def __enter__(self) -> None:
        self._entered = self._active()
        self._entered.__enter__()

    def __exit__(self, *failure: Any) -> None:
        self._entered.__exit__(*failure)


def _checkpointed(block: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    contexts = nullcontext(), _SecondRun(block)
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False, context_fn=lambda: contexts)


def recomputing(model: nn.Module, names: Iterable[str]) -> AbstractContextManager[None]:
    """The model is as it was afterwards."""
    return replacing_forward(map(model.get_submodule, names), _checkpointed)
