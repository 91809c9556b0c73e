"""Rules for making a cheap operation's output again, from its inputs and its node in autograd's graph.

A node that has no rule here is never rebuilt. No rule moves a running statistic or draws a random number.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ..core import private

Function = Callable[..., Tensor]
Node = Any
_aten = torch.ops.aten


class Rule(NamedTuple):
    # From a node and the index of one of its outputs. It gives `None` where the node does not say enough.
    function_of: Callable[[Node, int], Function | None]
    # How many of the node's edges are the function's arguments. `None` is all of them.
    inputs: int | None = 1
    is_view: bool = False
    # Whether the forward pass may have run it in place.
    may_overwrite: bool = False
    # Whether it reads tensors that the node saved, which under checkpointing would run a block again.
    reads_saved: bool = False
    operations: int = 1


def _with_settings(function: Function, *names: str) -> Callable[[Node, int], Function]:
    def function_of(node: Node, _: int) -> Function:
        settings = [private.saved(node, name) for name in names]
        return lambda x: function(x, *settings)

    return function_of


def _activation(function: Function, *names: str) -> Rule:
    return Rule(_with_settings(function, *names), may_overwrite=True)


def _view(function: Function, *names: str) -> Rule:
    return Rule(_with_settings(function, *names), is_view=True)


def _affine(node: Node) -> tuple[Tensor | None, Tensor | None] | None:
    """A norm's weight and bias. Most nodes do not save the bias, so it is known only if it is trained."""
    weight, bias = (private.leaf_of(edge) for edge, _ in node.next_functions[1:3])
    if weight is not None and bias is not None:
        return weight, bias
    return (None, None) if private.saved(node, "weight") is None and node.next_functions[2][0] is None else None


def _batch_norm(epsilon: str, node: Node, _: int) -> Function | None:
    if (affine := _affine(node)) is None:
        return None
    (weight, bias), eps = affine, private.saved(node, epsilon)
    if not private.saved(node, "training"):
        running = private.saved(node, "running_mean"), private.saved(node, "running_var")
        return lambda x: torch.batch_norm(x, weight, bias, *running, False, 0.0, eps, torch.backends.cudnn.enabled)
    mean, inverse_std = private.saved(node, "result1"), private.saved(node, "result2")

    def normalise(x: Tensor) -> Tensor:
        # Evaluation's kernel reads `x` once. With a variance of 1 it does the arithmetic of training's.
        gain = inverse_std if weight is None else weight * inverse_std
        shift = None if bias is None else bias.to(gain.dtype)
        return torch.native_batch_norm(x, gain, shift, mean, torch.ones_like(mean), False, 0.0, 0.0)[0]

    return normalise


def _sync_batch_norm(node: Node, _: int) -> Function | None:
    # PyTorch's own SyncBatchNorm has a node of the same name.
    return getattr(node, "normalise", None)


def _standardised(x: Tensor, mean: Tensor, inverse_std: Tensor) -> Tensor:
    return (x - mean).mul_(inverse_std)


def _layer_norm(node: Node, _: int) -> Function:
    weight, bias, *moments = (private.saved(node, name) for name in ("weight", "bias", "result1", "result2"))

    def normalise(x: Tensor) -> Tensor:
        # The node does not save eps, so the kernel itself cannot be called.
        y = _standardised(x.to(torch.promote_types(x.dtype, torch.float32)), *moments)
        y = y if weight is None else y.mul_(weight)
        return y if bias is None else y.add_(bias)

    return normalise


def _group_norm(node: Node, _: int) -> Function | None:
    if (affine := _affine(node)) is None:
        return None
    (weight, bias), mean, inverse_std = affine, private.saved(node, "result1"), private.saved(node, "result2")

    def normalise(x: Tensor) -> Tensor:
        dtype, spread = torch.promote_types(x.dtype, torch.float32), (*x.shape[:2], *[1] * (x.dim() - 2))
        own_mean, gain = (
            each.to(dtype).repeat_interleave(x.shape[1] // mean.shape[1], 1) for each in (mean, inverse_std)
        )
        gain = gain if weight is None else gain * weight
        shift = -own_mean * gain if bias is None else bias - own_mean * gain
        return torch.addcmul(shift.view(spread), x, gain.view(spread))

    return normalise


def _sum(node: Node, _: int) -> Function:
    return partial(torch.add, alpha=private.saved(node, "alpha"))


def _concatenation(node: Node, _: int) -> Function:
    dim = private.saved(node, "dim")
    return lambda *parts: torch.cat(parts, dim)


def _split(sizes: str, node: Node, output: int) -> Function:
    settings = private.saved(node, sizes), private.saved(node, "dim")
    return lambda x: x.split(*settings)[output]


def _reshape(node: Node, output: int) -> Function:
    shape = private.output_of(node, output).shape
    return lambda x: x.reshape(shape)


def _same(x: Tensor) -> Tensor:
    return x


_SCALES = ("scales_h", "scales_w")
_NORM = partial(Rule, reads_saved=True)

# Whoever applies a rule converts the result to the type that the node's output had, which is all that a cast needs.
RULES = {
    "NativeBatchNormBackward0": _NORM(partial(_batch_norm, "eps"), operations=3),
    "CudnnBatchNormBackward0": _NORM(partial(_batch_norm, "epsilon"), operations=3),
    "MiopenBatchNormBackward0": _NORM(partial(_batch_norm, "epsilon"), operations=3),
    "SyncBatchNormBackward": Rule(_sync_batch_norm),
    "NativeLayerNormBackward0": _NORM(_layer_norm, operations=4),
    "NativeGroupNormBackward0": _NORM(_group_norm, operations=8),
    "ReluBackward0": _activation(torch.relu),
    "SiluBackward0": _activation(F.silu),
    "GeluBackward0": _activation(lambda x, approximate: F.gelu(x, approximate=approximate), "approximate"),
    "LeakyReluBackward0": _activation(F.leaky_relu, "negative_slope"),
    "LeakyReluBackward1": _activation(F.leaky_relu, "negative_slope"),
    "EluBackward0": _activation(_aten.elu, "alpha", "scale", "input_scale"),
    "EluBackward1": _activation(_aten.elu, "alpha", "scale", "input_scale"),
    "HardtanhBackward0": _activation(F.hardtanh, "min_val", "max_val"),
    "HardswishBackward0": _activation(F.hardswish),
    "HardsigmoidBackward0": _activation(F.hardsigmoid),
    "MishBackward0": _activation(F.mish),
    "SigmoidBackward0": _activation(torch.sigmoid),
    "TanhBackward0": _activation(torch.tanh),
    "AddBackward0": Rule(_sum, inputs=2, may_overwrite=True),
    "MulBackward0": Rule(lambda *_: torch.mul, inputs=2, may_overwrite=True),
    "CatBackward0": Rule(_concatenation, inputs=None),
    "UpsampleNearest2DBackward0": Rule(_with_settings(_aten.upsample_nearest2d, "output_size", *_SCALES)),
    "UpsampleBilinear2DBackward0": Rule(
        _with_settings(_aten.upsample_bilinear2d, "output_size", "align_corners", *_SCALES)
    ),
    "PixelShuffleBackward0": Rule(_with_settings(F.pixel_shuffle, "upscale_factor")),
    "ToCopyBackward0": Rule(_with_settings(_same)),
    "CloneBackward0": Rule(_with_settings(torch.clone)),
    "SplitBackward0": Rule(partial(_split, "split_size"), is_view=True),
    "SplitWithSizesBackward0": Rule(partial(_split, "split_sizes"), is_view=True),
    "SliceBackward0": _view(_aten.slice, "dim", "start", "end", "step"),
    "PermuteBackward0": _view(torch.permute, "dims"),
    "TransposeBackward0": _view(torch.transpose, "dim0", "dim1"),
    "ViewBackward0": Rule(_reshape, is_view=True),
    "UnsafeViewBackward0": Rule(_reshape, is_view=True),
    "ReshapeAliasBackward0": Rule(_reshape, is_view=True),
}
# Their backward finds the winning input by comparing it with the result, so a rounding in the input would lose it.
_COMPARING: tuple[str, ...] = (
    "Amax",
    "Amin",
    "MaxBackward1",
    "MinBackward1",
    "Median",
    "Nanmedian",
    "LinalgVectorNorm",
    "NormBackward",
)
_COMPARING += ("Dist", "Cdist", "Pdist", "ScatterReduce", "IndexReduce", "SegmentReduce")


def rule_of(node: Node) -> Rule | None:
    # An activation that runs in place saves a clone of its input, made after its own node. Nothing else can reach that.
    if (name := node.name()) == "CloneBackward0" and private.number_of(node) == private.latest_node_number():
        return _view(_same)
    return RULES.get(name)


def needs_exact_inputs(saved: Tensor) -> bool:
    """Whether this is the result of the present operation, and that operation's inputs must not be rebuilt."""
    node = saved.grad_fn
    return (
        node is not None
        and node.name().startswith(_COMPARING)
        and private.number_of(node) == private.latest_node_number()
    )
