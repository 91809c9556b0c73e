"""Every use of PyTorch's private API. `tests/test_private.py` fails when a release changes one."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._python_dispatch import TorchDispatchMode

# The base of BatchNorm1d, 2d, 3d and SyncBatchNorm.
BatchNorm = _BatchNorm
Operation = Callable[..., Any]
Interceptor = Callable[[Operation, tuple[Any, ...], dict[str, Any]], Any]


class Intercept(TorchDispatchMode):
    """Hands every kernel call on this thread, in forward and backward, to `interceptor`."""

    def __init__(self, interceptor: Interceptor) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._interceptor = interceptor

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # The default wraps each call to hide it from torch.compile, which doubles the cost of an operation.
        return False

    def __torch_dispatch__(
        self, func: Operation, types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return self._interceptor(func, args, kwargs or {})


without_function_modes = torch._C.DisableTorchFunction


@contextmanager
def unobserved() -> Iterator[None]:
    """Hides this thread's calls from every mode."""
    with without_function_modes(), torch._C._DisableTorchDispatch():
        yield


class Argument(NamedTuple):
    position: int
    name: str


@cache
def written_arguments(operation: Any) -> tuple[Argument, ...]:
    """The arguments that a kernel changes in place."""
    arguments = enumerate(operation._schema.arguments)
    return tuple(Argument(at, arg.name) for at, arg in arguments if arg.alias_info and arg.alias_info.is_write)


@cache
def running_statistics(operation: Any) -> tuple[Argument, ...]:
    """BatchNorm's kernels change these in place too, and their schemas do not say so."""
    arguments = enumerate(operation._schema.arguments)
    return tuple(Argument(at, arg.name) for at, arg in arguments if arg.name in ("running_mean", "running_var"))


@cache
def name_of(operation: Any) -> str:
    """Without its namespace and overload, such as `add_`."""
    return str(operation._schema.name).rpartition("::")[2]


@cache
def is_collective(operation: Any) -> bool:
    return "c10d" in operation.namespace


@cache
def position_of(operation: Any, argument: str) -> int | None:
    return next((at for at, each in enumerate(operation._schema.arguments) if each.name == argument), None)


def version(tensor: Tensor) -> int:
    """Rises with each change in place."""
    return tensor._version


def leaf_of(node: object) -> Tensor | None:
    """The tensor whose `.grad` a node of the graph adds to, if it is such a node."""
    return node.variable if isinstance(node, torch._C._functions.AccumulateGrad) else None


def backward_under_modes(roots: list[Tensor]) -> None:
    """`torch.autograd.backward` leaves the function modes first, so they would miss a custom function's backward."""
    seeds = tuple(torch.ones_like(root) for root in roots)
    run = torch.autograd.graph._engine_run_backward
    run(tuple(roots), seeds, False, False, (), allow_unreachable=True, accumulate_grad=True)


def has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def channel_moments(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Mean and biased variance by channel, from BatchNorm's own kernel: four times as fast as `torch.var_mean`."""
    # These running statistics are scratch. Their type keeps the results of a half-precision input from being rounded.
    scratch = (None, None) if x.dtype == dtype else x.new_zeros(2, x.shape[1], dtype=dtype).unbind()
    return torch.batch_norm_update_stats(x, scratch[0], scratch[1], 0.0)


def channel_gradients(
    grad: Tensor, x: Tensor, weight: Tensor, mean: Tensor, variance: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    """Σ grad·x̂ and Σ grad by channel, in one pass and with no tensor of the input's size."""
    wanted = [False, True, True]
    sums = torch.ops.aten.native_batch_norm_backward(grad, x, weight, mean, variance, None, None, False, eps, wanted)
    return sums[1], sums[2]


# The undocumented CUDA kernels behind `nn.SyncBatchNorm`. `tests/cuda_kernels.py` states what each requires.
fused_moments = torch.batch_norm_stats
fused_merge = torch.batch_norm_gather_stats_with_counts
fused_normalise = torch.batch_norm_elemt
fused_gradient_sums = torch.batch_norm_backward_reduce
fused_input_gradient = torch.batch_norm_backward_elemt


def lerp_all(targets: list[Tensor], sources: list[Tensor], weight: float) -> None:
    """`lerp_` for many tensors, in a few kernel launches."""
    torch._foreach_lerp_(targets, sources, weight)


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(targets, sources)


def scale_all(tensors: list[Tensor], factor: float) -> None:
    torch._foreach_mul_(tensors, factor)
