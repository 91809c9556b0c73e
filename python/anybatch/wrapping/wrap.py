"""`anybatch.wrap`."""

from __future__ import annotations

import os
import weakref
from collections import OrderedDict
from typing import Any, TypeVar

from torch import nn

from .._engine import Plan, RefusedError
from . import interception
from .settings import Settings, settings_of

Model = TypeVar("Model", bound=nn.Module)
_MARK = "_anybatch"


class _Mark:
    """An attribute of a wrapped model. It wraps a deep copy too, and is pickled as an empty dict."""

    def __init__(self, model: nn.Module, settings: Settings) -> None:
        self._model, self._settings = weakref.ref(model), settings

    def __deepcopy__(self, memo: dict[int, Any]) -> _Mark | None:
        if (model := self._model()) is None or id(model) not in memo:
            return None
        # The copy has yet to get its attributes, but its submodules are made.
        interception.include((memo[id(each)] for each in model.modules() if id(each) in memo), self._settings)
        return _Mark(memo[id(model)], self._settings)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return OrderedDict, ()


def wrap(
    model: Model,
    *,
    memory: str | int | None = None,
    host_memory: str | int | None = None,
    page_dir: str | os.PathLike[str] | None = None,
    strategy: str = "auto",
) -> Model:
    """Returns `model` itself, whose training from now on keeps to `memory`, in any loop and with any loss.

    `memory` is the most to use, such as `"4GiB"`: the GPU's, or on a CPU the whole process's; by default, what is
    free. The others are as the flags of `anybatch train`.
    """
    if not isinstance(model, nn.Module):
        raise RefusedError(f"wrap takes an nn.Module, and this is a {type(model).__name__}; pass the module inside it")
    settings = settings_of(memory, host_memory, page_dir, strategy)
    interception.include(model.modules(), settings)
    vars(model).pop(_MARK, None)
    vars(model)[_MARK] = _Mark(model, settings)
    return model


def plan_of(model: nn.Module) -> Plan | None:
    """The plan of a wrapped model's latest forward pass. `None` if that was traced, as the first one is."""
    plans = [plan for module in model.modules() if (plan := interception.latest_plans.get(module))]
    return max(plans, key=lambda plan: plan.whole_peak_bytes, default=None)
