"""CPU stand-ins for the five CUDA kernels of `nn.SyncBatchNorm`, so that the fused path runs without a GPU.

They follow ATen's `Normalization.cu` and `Normalization.cuh`. They assert what those kernels check or take on trust,
and they give NaN where those kernels do.
"""

import contextlib
from unittest import mock

import torch
from anybatch.step.core import private
from anybatch.step.micro_batching import batch_norm_kernels

_LIBRARY = torch.library.Library("aten", "IMPL")
_INT32_MAX = 2**31 - 1


def _kernel(function):
    _LIBRARY.impl(function.__name__, function, "CPU")
    return function


def _wide(dtype):
    """The type that CUDA accumulates in."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def _layouts(x):
    formats = {4: [torch.channels_last], 5: [torch.channels_last_3d]}.get(x.dim(), [])
    return {each for each in (torch.contiguous_format, *formats) if x.is_contiguous(memory_format=each)}


def _checked(x, *others):
    """`x` in the wide type, and the dimensions that are summed over."""
    assert x.numel(), "an empty input cannot be launched"
    assert set.intersection(*map(_layouts, (x, *others))), "inputs need one dense layout"
    assert all((each.dtype, each.shape) == (x.dtype, x.shape) for each in others)
    return x.to(_wide(x.dtype)), [0, *range(2, x.dim())]


def _by_channel(x, *vectors):
    """The channels-last kernels read these through bare pointers."""
    for vector in vectors:
        assert (vector.dtype, vector.shape, vector.is_contiguous()) == (_wide(x.dtype), x.shape[1:2], True)
    return [vector.view(-1, *[1] * (x.dim() - 2)) for vector in vectors]


@_kernel
def batch_norm_stats(x, eps):
    wide, dims = _checked(x)
    variance, mean = torch.var_mean(wide, dims, correction=0)
    return mean, (variance + eps).rsqrt()


@_kernel
def batch_norm_gather_stats_with_counts(x, means, inverse_stds, running_mean, running_var, momentum, eps, counts):
    dtype = x.dtype if running_mean is None else running_mean.dtype
    assert (counts.dtype, counts.shape) == (dtype, means.shape[:1])
    assert (means.dtype, inverse_stds.dtype, means.dim()) == (_wide(dtype), _wide(dtype), 2)
    assert means.shape == inverse_stds.shape
    # The kernel counts in an integer, whose width depends on the size of the input.
    seen = torch.zeros((), dtype=torch.int32 if x.numel() < _INT32_MAX else torch.int64)
    mean, squares = torch.zeros_like(means[0]), torch.zeros_like(means[0])
    for row_mean, inverse_std, count in zip(means, inverse_stds, counts, strict=True):
        fraction = count / (seen + count)
        squares = squares + (inverse_std**-2 - eps) * count + (row_mean - mean) ** 2 * seen * fraction
        mean = mean * (seen / (seen + count)) + row_mean * fraction
        seen = (seen + count).to(seen.dtype)
    if running_mean is not None:
        assert running_var.dtype == dtype
        running_mean.data.lerp_(mean.to(dtype), momentum)
        running_var.data.lerp_((squares / (seen - 1)).to(dtype), momentum)
    return mean, (squares / seen + eps).rsqrt()


@_kernel
def batch_norm_elemt(x, weight, bias, mean, inverse_std, _eps):
    (wide, _), (weight, bias, mean, inverse_std) = _checked(x), _by_channel(x, weight, bias, mean, inverse_std)
    return torch.empty_like(x).copy_((wide - mean) * inverse_std * weight + bias)


@_kernel
def batch_norm_backward_reduce(grad, x, mean, inverse_std, weight, for_input, for_weight, for_bias):
    (wide, dims), (mean, _, _) = _checked(x, grad), _by_channel(x, mean, inverse_std, weight)
    assert all([for_input, for_weight, for_bias]), "what is not asked for comes back undefined"
    total, product = grad.to(wide.dtype).sum(dims), (grad * (wide - mean)).sum(dims)
    return total, product, product * inverse_std, total.clone()


@_kernel
def batch_norm_backward_elemt(grad, x, mean, inverse_std, weight, total, product, counts):
    wide, _ = _checked(x, grad)
    mean, inverse_std, weight, total, product = _by_channel(x, mean, inverse_std, weight, total, product)
    assert (counts.dtype, counts.is_contiguous()) == (torch.int32, True)
    through_moments = (total + (wide - mean) * inverse_std**2 * product) / int(counts.sum())
    return torch.empty_like(x).copy_((grad - through_moments) * inverse_std * weight)


def fused():
    """While this is entered, the CPU takes CUDA's path."""
    return mock.patch.object(batch_norm_kernels, "kernels_for", return_value=batch_norm_kernels.FusedKernels())


@contextlib.contextmanager
def recording(operations):
    """Adds the name of each operation that this thread dispatches, views included."""

    def record(operation, args, kwargs):
        operations.append(private.name_of(operation))
        return operation(*args, **kwargs)

    with private.Intercept(record):
        yield


# Operations that make the host wait for a GPU, or upload to it.
HOST_SYNCS = {"_local_scalar_dense", "is_nonzero", "nonzero", "index", "masked_select", "lift_fresh", "_to_copy"}
