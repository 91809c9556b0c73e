"""Steps into the outermost call of a wrapped module.

No module is changed for this. So its class, hooks and `forward`, its pickles and its replicas all stay as they were.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import nn

from .._engine import Plan
from ..step.core import private
from ..step.strategies import runner
from .inputs import Forward
from .settings import Settings

latest_plans: weakref.WeakKeyDictionary[nn.Module, Plan | None] = weakref.WeakKeyDictionary()


class _ThisThread(threading.local):
    is_inside = False


class _Interception:
    """Stands in `nn.Module` for the function that a module's call goes through."""

    def __init__(self) -> None:
        self.wrapped: weakref.WeakKeyDictionary[nn.Module, Settings] = weakref.WeakKeyDictionary()
        # For all other modules.
        self.default: Settings | None = None

    def __get__(self, module: nn.Module | None, _: type | None = None) -> Callable[..., Any] | None:
        if module is None:
            return None
        own: Callable[..., Any] | None = module.__dict__.get(private.CALL_ATTRIBUTE)
        if torch.compiler.is_compiling() or _this_thread.is_inside or not torch.is_grad_enabled():
            return own
        settings = self.wrapped.get(private.inside_compiled(module)) or self.wrapped.get(module) or self.default
        return partial(_call, settings, module, own or private.plain_call(module)) if settings else own

    def __set__(self, module: nn.Module, function: Callable[..., Any] | None) -> None:
        vars(module)[private.CALL_ATTRIBUTE] = function


_this_thread, _interception = _ThisThread(), _Interception()


def include(modules: Iterable[nn.Module], settings: Settings) -> None:
    _interception.wrapped.update(dict.fromkeys(modules, settings))
    setattr(nn.Module, private.CALL_ATTRIBUTE, _interception)


def include_all(settings: Settings) -> None:
    _interception.default = settings
    include((), settings)


def _is_someone_elses() -> bool:
    """Whether the call belongs to a `Step`, a data loader, a backward pass, a checkpoint or a tracer."""
    return (
        bool(runner.running)
        or private.is_in_backward()
        or not private.can_hook_saved_tensors()
        or torch.jit.is_tracing()  # type: ignore[attr-defined,no-untyped-call]
        or torch.utils.data.get_worker_info() is not None
    )


def _call(settings: Settings, module: nn.Module, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if isinstance(module, (nn.DataParallel, nn.parallel.DistributedDataParallel)):
        # The module inside is the outermost one.
        return function(*args, **kwargs)
    _this_thread.is_inside = True
    try:
        if private.is_replica(module):
            settings.say("DataParallel on several GPUs is left without a budget; use DistributedDataParallel")
        elif not _is_someone_elses():
            if forward := Forward.of(module, function, args, kwargs):
                budget = settings.budget_on(forward.device)
                latest_plans[module] = plan = budget.plan_for(forward)
                return budget.run(forward, plan)
            settings.has_passed_over |= not module.training and any(each.requires_grad for each in module.parameters())
        return function(*args, **kwargs)
    finally:
        _this_thread.is_inside = False
