"""Every use of PyTorch's private API. `tests/test_private.py` fails when a release changes one."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

# The base of BatchNorm1d, 2d, 3d and SyncBatchNorm.
BatchNorm = _BatchNorm
_MULTIPLIABLE = (torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int32)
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


def intercept_this_node(mode: Intercept) -> None:
    """Call from a node's pre-hook. The engine puts the thread's modes back once the node has run."""
    torch._C._push_on_torch_dispatch_stack(mode)


without_function_modes = torch._C.DisableTorchFunction


@contextmanager
def unobserved() -> Iterator[None]:
    """Hides this thread's calls from every mode."""
    with without_function_modes(), torch._C._DisableTorchDispatch():
        yield


class as_kernel:  # noqa: N801
    """Computes as a kernel's own code does: with no autocast, no gradient and no function mode."""

    def __enter__(self) -> None:
        self._guards: Any = without_function_modes(), torch._C._DisableAutocast(), torch.no_grad()
        for guard in self._guards:
            guard.__enter__()

    def __exit__(self, *failure: object) -> None:
        for guard in reversed(self._guards):
            guard.__exit__(*failure)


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


def is_view(operation: Any) -> bool:
    return bool(operation.is_view)


def syncs(operation: Any, args: tuple[Any, ...]) -> bool:
    """Whether the host needs values from the device to go on."""
    if name_of(operation) == "index":
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return torch.Tag.dynamic_output_shape in operation.tags or torch.Tag.data_dependent_output in operation.tags


def flops(operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: object) -> int:
    """Of a convolution, a matrix product or attention, and otherwise 0."""
    formula = flop_registry.get(operation.overloadpacket)
    return int(formula(*args, **kwargs, out_val=result)) if formula else 0


def tensors_on(storage: UntypedStorage) -> int:
    # The Python object has one reference itself.
    return int(torch._C._storage_Use_Count(storage._cdata)) - 1


def is_weight(tensor: Tensor) -> bool:
    """Whether it is a parameter, or a view of one."""
    return isinstance(tensor, nn.Parameter) or isinstance(tensor._base, nn.Parameter)


def counter_of(tensor: Tensor) -> int:
    """The same for tensors that are known to share a version counter."""
    return int((tensor if tensor._base is None else tensor._base)._cdata)


def watch_version(tensor: Tensor) -> Callable[[], bool]:
    """Tells whether the tensor is still unchanged, without keeping its memory alive."""
    if tensor.is_inference():
        return lambda: False
    watched, first = tensor.detach(), tensor._version
    if type(watched) is Tensor and watched.layout is torch.strided:
        watched.data = watched.new_empty(0)
    return lambda: watched._version == first


def version(tensor: Tensor) -> int:
    """Rises with each change in place."""
    return 0 if tensor.is_inference() else tensor._version


def leaf_of(node: object) -> Tensor | None:
    """The tensor whose `.grad` a node of the graph adds to, if it is such a node."""
    return node.variable if isinstance(node, torch._C._functions.AccumulateGrad) else None


def saved(node: object, name: str) -> Any:
    """What a node keeps for its backward."""
    value = getattr(node, f"_saved_{name}")
    # PyTorch gives some negative numbers, such as a `dim` of -1, as unsigned.
    if isinstance(value, tuple):
        return tuple(map(_signed, value))
    return _signed(value)


def _signed(value: Any) -> Any:
    return value - (1 << 64) if isinstance(value, int) and value >= 1 << 63 else value


def output_of(node: Any, output: int) -> Any:
    """The `shape` and `dtype` that one of a node's outputs had in forward."""
    return node._input_metadata[output]


def number_of(node: Any) -> int:
    """A thread numbers the nodes that it makes."""
    return int(node._sequence_nr())


def latest_node_number() -> int:
    return int(torch._C._autograd._get_sequence_nr()) - 1


def is_in_backward() -> bool:
    """Whether autograd's engine is running this code, as it also does for `torch.autograd.grad` inside a loss."""
    return backward_pass_number() != -1


def backward_pass_number() -> int:
    return int(torch._C._current_graph_task_id())


def after_backward(callback: Callable[[], None]) -> None:
    """It runs when the backward pass under way has ended well."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def backward_under_modes(roots: Sequence[Tensor], seeds: Sequence[Tensor | None]) -> None:
    """`torch.autograd.backward` leaves the function modes first, so they would miss a custom function's backward."""
    filled = tuple(torch.ones_like(root) if seed is None else seed for root, seed in zip(roots, seeds, strict=True))
    run = torch.autograd.graph._engine_run_backward
    run(tuple(roots), filled, False, False, (), allow_unreachable=True, accumulate_grad=True)


def can_hook_saved_tensors() -> bool:
    """False inside `torch.func`, and inside someone else's hooks, such as a checkpoint's."""
    # PyTorch before 2.8 does not show whether there are hooks.
    outer = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", lambda _: None)
    is_enabled = torch._C._autograd._saved_tensors_hooks_is_enabled()  # type: ignore[attr-defined]
    return is_enabled and torch._C._functorch.maybe_current_level() is None and outer(True) is None


def eagerly() -> AbstractContextManager[object]:
    """Compiled code would pass modules' hooks and modes by. Nothing is compiled before Dynamo is imported."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()


def hooks_of(module: nn.Module) -> list[Callable[..., Any]]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def parts_of(model: nn.Module) -> tuple[list[nn.Module], list[nn.Parameter]]:
    """`modules()` and `parameters()` in a fraction of their time. A shared parameter comes more than once."""
    modules, seen, parameters = [model], {None, model}, []
    for module in modules:
        for child in module._modules.values():
            if child not in seen:
                seen.add(child)
                modules.append(child)  # type: ignore[arg-type]
        if module._parameters:
            parameters += [each for each in module._parameters.values() if each is not None]
    return modules, parameters


def tables_of(module: nn.Module) -> tuple[dict[str, Any], ...]:
    """Where a module keeps its attributes, its parameters and its buffers. A scripted one has only the first."""
    return tuple(each for each in (vars(module), module._parameters, module._buffers) if isinstance(each, dict))


# The attributes that every module has.
MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))
# A module that has a function here is called through it, outside its hooks. Copies and pickles leave it out.
CALL_ATTRIBUTE = "_compiled_call_impl"


def plain_call(module: nn.Module) -> Callable[..., Any]:
    """Runs the hooks and `forward`, whatever is in `CALL_ATTRIBUTE`."""
    return module._call_impl


def inside_compiled(module: nn.Module) -> nn.Module:
    """What `torch.compile` was given, if it made `module`."""
    inner: nn.Module = module.__dict__.get("_modules", {}).get("_orig_mod", module)
    return inner


def is_replica(module: nn.Module) -> bool:
    """Whether `DataParallel` made it."""
    return bool(vars(module).get("_is_replica"))


def flatten(value: object) -> tuple[list[Any], Any]:
    """The leaves of nested containers, such as transformers' outputs, and their layout."""
    return _pytree.tree_flatten(value)


def unflatten(leaves: Sequence[Any], layout: Any) -> Any:
    return _pytree.tree_unflatten(leaves, layout)


@cache
def is_random(operation: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in operation.tags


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


def clone_all(tensors: Sequence[Tensor]) -> list[Tensor]:
    """In one operation for each type."""
    clones: dict[int, Tensor] = {}
    with torch.no_grad():
        for dtype in {tensor.dtype for tensor in tensors}:
            alike = [tensor for tensor in tensors if tensor.dtype == dtype]
            made = torch._foreach_mul(alike, 1) if dtype in _MULTIPLIABLE else [tensor.clone() for tensor in alike]
            clones.update(zip(map(id, alike), made, strict=True))
    return [clones[id(tensor)] for tensor in tensors]


def scale_all(tensors: list[Tensor], factor: float | list[float]) -> None:
    """By one factor, or each by its own."""
    torch._foreach_mul_(tensors, factor)


def clamp_all(tensors: list[Tensor], limit: float) -> None:
    torch._foreach_clamp_min_(tensors, -limit)
    torch._foreach_clamp_max_(tensors, limit)


def norms_of(tensors: list[Tensor]) -> Sequence[Tensor]:
    return torch._foreach_norm(tensors)
