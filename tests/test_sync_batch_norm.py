"""Synchronised BatchNorm against plain BatchNorm on the whole group, with the portable and the fused kernels."""

import contextlib
import copy
import weakref
from functools import partial

import cuda_kernels
import pytest
import torch
from anybatch.step.micro_batching import batch_norm_kernels
from anybatch.step.micro_batching.batch_norm import SyncBatchNormMode
from anybatch.step.micro_batching.batch_norm_kernels import Moments, Running
from anybatch.step.micro_batching.micro_batches import MicroBatchThreads
from anybatch.step.state.statistics import Statistics
from support import assert_same_step, randn, relative_error
from torch import nn

CPU = torch.device("cpu")


@pytest.fixture(params=["portable", "fused"])
def path(request):
    with cuda_kernels.fused() if request.param == "fused" else contextlib.nullcontext():
        yield request.param


def in_turns(model, inputs, work, around=contextlib.nullcontext):
    """Calls `work(index, input)` for each micro-batch, and differentiates its result unless that is `None`."""
    statistics = Statistics(model)

    def run(x, participant):
        with SyncBatchNormMode(participant, statistics, CPU).active() as norms, around():
            output, grad = work(participant.index, x)
        roots = [(norms.link, torch.empty(0)), *([] if grad is None else [(output, grad)])]
        with around():
            torch.autograd.backward(*zip(*roots, strict=True))
        return output

    return MicroBatchThreads().run([partial(run, x) for x in inputs], lambda: None, None)


def trained(norm):
    """With weights and statistics that are not the initial ones, which would hide errors."""
    for seed, tensor in enumerate(norm.double().state_dict().values()):
        if tensor.is_floating_point():
            tensor.copy_(randn(len(tensor), seed=seed).abs() + 0.5)
    return norm


def assert_plain(norm, x, sizes, ignoring=(), view=lambda x: x, tolerance=1e-9):
    reference = copy.deepcopy(norm)
    for seed in range(2):
        whole, cut = ((x + seed).requires_grad_() for _ in range(2))
        wanted = reference(view(whole))
        grad = randn(*wanted.shape, seed=seed + 5).to(x.dtype)
        grads = [part.zero_() if at in ignoring else part for at, part in enumerate(grad.split(sizes))]
        wanted.backward(grad)
        inputs = [part.detach().requires_grad_() for part in cut.split(sizes)]
        outputs = in_turns(
            norm, inputs, lambda at, x, grads=grads: (norm(view(x)), None if at in ignoring else grads[at])
        )
        assert {output.dtype for output in outputs} == {wanted.dtype}
        assert relative_error({0: torch.cat(outputs).detach()}, {0: wanted.detach()}) <= tolerance
        assert relative_error({0: torch.cat([each.grad for each in inputs])}, {0: whole.grad}) <= tolerance
        assert_same_step(norm, reference, tolerance)
    return outputs


X = randn(6, 4, 5, 3) * 2 + randn(6, 4, 1, 1, seed=1)
NORMS = {
    "2d": (lambda: nn.BatchNorm2d(4), X),
    "1d": (lambda: nn.BatchNorm1d(4), X[:, :, 0, 0]),
    "sequences": (lambda: nn.BatchNorm1d(4), X.flatten(2)),
    "3d": (lambda: nn.BatchNorm3d(4), randn(6, 4, 2, 3, 2).contiguous(memory_format=torch.channels_last_3d)),
    "one channel": (lambda: nn.BatchNorm2d(1), X[:, :1]),
    "no affine": (lambda: nn.BatchNorm2d(4, affine=False), X),
    "no running statistics": (lambda: nn.BatchNorm2d(4, track_running_stats=False), X),
    "cumulative": (lambda: nn.BatchNorm2d(4, momentum=None, eps=0.1), X),
}


@pytest.mark.usefixtures("path")
@pytest.mark.parametrize("sizes", [[6], [1, 3, 2], [0, 5, 0, 1, 0]], ids=str)
@pytest.mark.parametrize("kind", NORMS)
def test_it_equals_plain_batch_norm(kind, sizes):
    make, x = NORMS[kind]
    assert_plain(trained(make()), x, sizes)


@pytest.mark.usefixtures("path")
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("channels", [4, 2])
def test_layouts_are_kept_and_slices_accepted(layout, channels):
    x = X.contiguous(memory_format=layout)
    outputs = assert_plain(trained(nn.BatchNorm2d(channels)), x, [2, 4], view=lambda x: x[:, :channels])
    assert all(output.is_contiguous(memory_format=layout) for output in outputs)


@pytest.mark.usefixtures("path")
def test_a_micro_batch_that_ignores_a_layer_still_gets_its_gradient():
    assert_plain(trained(nn.BatchNorm2d(4)), X, [1, 3, 2], ignoring=(0, 2))


@pytest.mark.usefixtures("path")
def test_a_layer_that_all_ignore_gives_no_gradient():
    model = nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)).double()
    in_turns(model, X.split(3), lambda _, x: (model(x), None))
    assert [each.grad for each in model.parameters()] == [None] * 4


@pytest.mark.usefixtures("path")
def test_a_group_without_values_moves_nothing():
    assert_plain(trained(nn.BatchNorm2d(4)), X[:0], [0, 0])


@pytest.mark.usefixtures("path")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("kind", ["autocast", "bare", "half weights"])
def test_half_precision_with_more_values_than_float16_can_count(dtype, kind):
    norm = trained(nn.BatchNorm2d(2, affine=kind != "bare", track_running_stats=kind != "bare"))
    norm.to(dtype if kind == "half weights" else torch.float32)
    assert_plain(norm, (randn(3, 2, 260, 260) + 1).to(dtype), [1, 2], tolerance=4 * torch.finfo(dtype).eps)


@pytest.mark.usefixtures("path")
def test_float32_keeps_a_small_variance_beside_a_large_mean():
    norm, x = nn.BatchNorm2d(4, momentum=1.0), (X + 1000).float()
    in_turns(norm, x.split(2), lambda _, x: (norm(x), None))
    torch.testing.assert_close(norm.running_var.double(), x.double().var((0, 2, 3)), rtol=1e-4, atol=0)


def test_the_fused_merge_counts_past_32_bits():
    rows, counts = Moments(torch.tensor([[1.0], [3.0]]), torch.ones(2, 1)), torch.full((2,), 2.0**31)
    running = Running(torch.zeros(1), torch.zeros(1), 1.0)
    batch_norm_kernels.FusedKernels().merge(rows, counts, 0.0, running, 2**32)
    assert (running.mean.item(), running.variance.item()) == (2, 2)


def test_only_cuda_takes_the_fused_path():
    kinds = [type(batch_norm_kernels.kernels_for(torch.device(name))) for name in ("cpu", "cuda:1")]
    assert kinds == [batch_norm_kernels.Kernels, batch_norm_kernels.FusedKernels]


@pytest.mark.usefixtures("path")
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_the_node_normalises_again_without_holding_its_input(layout):
    norm, saved, unpacked = trained(nn.BatchNorm2d(4)).float(), [], []

    def pack(tensor):
        saved.append(tensor.detach().clone())
        return len(saved) - 1

    def work(_, leaf):
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda at: unpacked.append(at) or saved[at]):
            output = norm(x := leaf.neg())
        node, storage = output.grad_fn, weakref.ref(x.untyped_storage())
        assert (node.name(), node.next_functions[0][0]) == ("SyncBatchNormBackward", x.grad_fn)
        del x
        assert storage() is None
        # Only one micro-batch does this, so any communication would be a mismatch.
        for rebuilt in [leaf.neg(), leaf.neg().contiguous()] if len(leaf) == 4 else []:
            again = node.normalise(rebuilt)
            assert torch.equal(again, output)
            assert (again.stride(), again.requires_grad) == (output.stride(), False)
        return output, torch.ones_like(output)

    in_turns(norm, [x.requires_grad_() for x in X.float().contiguous(memory_format=layout).split(4)], work)
    assert sorted(unpacked) == list(range(len(saved)))


@pytest.mark.parametrize("micro_batches", [2, 4])
def test_operations_per_layer_and_micro_batch(path, micro_batches):
    norm, plain, synchronised = nn.BatchNorm2d(4), [], []
    inputs = [x.requires_grad_() for x in randn(micro_batches, 2, 4, 5, 3).float().unbind()]
    grad = torch.ones_like(inputs[0])
    # The first round makes the cached constants, and the gradients that later rounds add to.
    for operations in ([], synchronised):
        in_turns(norm, inputs, lambda _, x: (norm(x), grad), partial(cuda_kernels.recording, operations))
    with cuda_kernels.recording(plain):
        for x in inputs:
            norm(x).backward(grad)
    added = (len(synchronised) - len(plain)) / micro_batches
    print(f"{path}: {len(synchronised)} operations, and {len(plain)} in plain BatchNorm; {added} added per micro-batch")
    assert added <= {"fused": 8, "portable": 21}[path]
    assert not cuda_kernels.HOST_SYNCS & set(synchronised)
    assert synchronised.count("batch_norm_gather_stats_with_counts") == (path == "fused")
