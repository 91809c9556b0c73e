"""Rebuilding and offloading, rule by rule and trap by trap, against plain PyTorch."""

import copy
import weakref

import pytest
import torch
from anybatch import RefusedError, Step
from anybatch.step.devices import Device
from anybatch.step.strategies import rebuild
from anybatch.step.strategies.offload import Offloader
from anybatch.step.strategies.saved_tensors import SavedTensors, Segment
from support import ROOT, assert_same_step, randn
from test_private import recording
from test_step import IMAGES, LABELS, Function, assert_exact, classify, small
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

CPU = Device(torch.device("cpu"))


def hooks(rebuilds=True, offloads=False):
    offloader = Offloader(CPU.host_store(0, ROOT / "target"), 0) if offloads else None
    return SavedTensors(CPU.torch, [Segment("", rebuilds, offloads)], offloader).active()


def varied(module):
    for at, parameter in enumerate(module.parameters()):
        parameter.data = randn(*parameter.shape, seed=at)
    return module.double()


LAYERS = {
    "BatchNorm": nn.BatchNorm2d(8),
    "BatchNorm in evaluation": nn.BatchNorm2d(8).eval(),
    "BatchNorm without weights": nn.BatchNorm2d(8, affine=False),
    "GroupNorm": nn.GroupNorm(2, 8),
    "LayerNorm": nn.LayerNorm(32),
    "InstanceNorm": nn.InstanceNorm2d(8),
    **{kind.__name__: kind() for kind in (nn.GELU, nn.Sigmoid, nn.Tanh)},
    "GELU by tanh": nn.GELU("tanh"),
    **{
        f"{kind.__name__}{' in place' * inplace}": nn.Sequential(nn.BatchNorm2d(8), kind(inplace=inplace))
        for kind in (nn.ReLU, nn.ReLU6, nn.SiLU, nn.LeakyReLU, nn.ELU, nn.SELU, nn.Hardswish, nn.Hardsigmoid, nn.Mish)
        for inplace in (False, True)
    },
    "sum": Function(lambda x: torch.add(x, x.tanh(), alpha=2)),
    "sum in place": Function(lambda x: F.silu(x).add_(x).relu_()),
    "product": Function(lambda x: x * x.sigmoid()),
    "concatenation": Function(lambda x: torch.cat([x, x.tanh()], -3)),
    "split": Function(lambda x: torch.cat(x.tanh().chunk(2, -1)[::-1] + x.split([3, 29], 3), 3)),
    "slice": Function(lambda x: x.tanh()[:, -3:, 1::2]),
    "layout": Function(lambda x: x.permute(0, 2, 3, 1).transpose(1, -2).tanh().reshape(2, -1)),
    "nearest": nn.Upsample(scale_factor=1.7),
    "bilinear": nn.Upsample(scale_factor=2, mode="bilinear", align_corners=True),
    "pixel shuffle": nn.PixelShuffle(2),
    "casts": Function(lambda x: x.bfloat16().tanh().double()),
}


def gradient_through(layer, surrounding):
    """The input's gradient, and whether the layer's output had to be kept."""
    source, layer = randn(2, 8, 32, 32).requires_grad_(), copy.deepcopy(layer)
    with surrounding:
        # No rule covers the sine, so `x` is kept.
        x = source.sin()
        kept, y = x.cos().sum(), layer(x)
        loss, output = kept + y.cos().sum(), weakref.ref(y.untyped_storage())
        del y
    is_kept = output() is not None
    loss.backward()
    return source.grad, layer.state_dict(), is_kept


@pytest.mark.parametrize("name", LAYERS)
def test_a_rebuilt_tensor_is_freed_and_gives_the_same_gradient(name):
    layer = varied(LAYERS[name])
    *wanted, was_kept = gradient_through(layer, torch.enable_grad())
    *found, is_kept = gradient_through(layer, hooks())
    assert (was_kept, is_kept) == (True, False)
    torch.testing.assert_close(found, wanted, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("layer", [nn.Dropout(), nn.MaxPool2d(2), nn.BatchNorm2d(8).requires_grad_(False)])
def test_what_has_no_rule_is_kept(layer):
    assert gradient_through(varied(layer), hooks())[2]


def test_cudnns_batch_norm_is_rebuilt():
    def on_cpu(x, weight, bias, mean, variance, training, momentum, eps):
        return *torch.native_batch_norm(x, weight, bias, mean, variance, training, momentum, eps), x.new_empty(0).byte()

    def backward_on_cpu(x, grad, weight, mean, variance, saved_mean, inverse_std, eps, _):
        arguments = grad, x, weight, mean, variance, saved_mean, inverse_std, True, eps, [True] * 3
        return torch.ops.aten.native_batch_norm_backward(*arguments)

    class Cudnn(nn.BatchNorm2d):
        def forward(self, x):
            y = torch.cudnn_batch_norm(x, self.weight, self.bias, self.running_mean, self.running_var, True, 0.1, 0.01)[
                0
            ]
            assert y.grad_fn.name() == "CudnnBatchNormBackward0"
            return y

    with torch.library._scoped_library("aten", "IMPL") as kernels:
        kernels.impl("cudnn_batch_norm", on_cpu, "CPU")
        kernels.impl("cudnn_batch_norm_backward", backward_on_cpu, "CPU")
        found, _, is_kept = gradient_through(varied(Cudnn(8)), hooks())
    assert not is_kept
    torch.testing.assert_close(found, gradient_through(varied(nn.BatchNorm2d(8, eps=0.01)), torch.enable_grad())[0])


def test_every_rule_names_a_node_that_pytorch_has():
    assert [name for name in rebuild.RULES if not hasattr(torch._C._functions, name)] == ["SyncBatchNormBackward"]


def test_a_tensor_is_rebuilt_once_for_all_its_readers():
    x, seen = randn(8).requires_grad_().sin(), []
    with hooks():
        y = F.silu(x)
        loss = y.cos().sum() + y.exp2().sum() + y.square().sum()
    with recording(seen):
        loss.backward()
    assert seen.count(torch.ops.aten.silu.default) == 1


@pytest.mark.parametrize("offloads", [False, True])
def test_a_saved_tensor_that_changes_in_place_fails_as_it_does_without_hooks(offloads):
    x = randn(20_000).requires_grad_().sin()
    with hooks(offloads=offloads):
        loss = F.silu(x).cos().sum()
        x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_an_offloaded_storage_is_freed_and_its_views_come_back():
    def gradient(surrounding):
        source = randn(200, 100).requires_grad_()
        with surrounding:
            x = source.sin()
            loss, storage = x.t().cos().sum() + x[50:, ::2].square().sum(), weakref.ref(x.untyped_storage())
            del x
        is_kept = storage() is not None
        loss.backward(retain_graph=True)
        loss.backward()
        return source.grad, is_kept

    (wanted, was_kept), (found, is_kept) = gradient(torch.enable_grad()), gradient(hooks(False, True))
    assert (was_kept, is_kept, torch.equal(found, wanted)) == (True, False, True)


def clamped_unseen(x):
    """It changes no value of a probe."""
    x.data.clamp_(-50, 50)
    return x


def replaced_unseen(x):
    x.data = x.data.clamp(-0.5, 0.5)
    return x


@pytest.mark.parametrize("change", [clamped_unseen, replaced_unseen, lambda x: torch.no_grad()(x.clamp_)(-50, 50)])
def test_a_change_that_autograd_cannot_see_turns_rebuilding_off(change):
    model = small(nn.BatchNorm2d(8), Function(change), nn.Tanh())
    with pytest.raises(RefusedError, match="changes a tensor in place where autograd cannot see it"):
        Step(model, classify, strategy="rebuild")(IMAGES, LABELS)
    assert not assert_exact(model, classify, IMAGES, LABELS, strategy="page").rebuilt


def test_a_change_under_no_grad_that_the_probe_missed_is_noticed():
    def forward(x):
        y = F.batch_norm(x, None, None, training=True)
        with torch.no_grad():
            y.clamp_(-0.5, 0.5)
        return y

    wanted, found = (gradient_through(Function(forward), each) for each in (torch.enable_grad(), hooks()))
    assert found[2]
    assert torch.equal(found[0], wanted[0])


def gradient_penalty(model, images, labels):
    (slope,) = torch.autograd.grad(model(images.requires_grad_()).sum(), images, create_graph=True)
    return slope.square().sum() + classify(model, images, labels).total


def own_checkpoint(model, images, labels):
    return classify(lambda x: model[3:](checkpoint(model[1:3], model[0](x).sin(), use_reentrant=False)), images, labels)


@pytest.mark.filterwarnings("ignore:anybatch")
@pytest.mark.parametrize("strategy", ["rebuild", "offload"])
@pytest.mark.parametrize("loss_fn", [gradient_penalty, own_checkpoint])
def test_losses_that_use_autograd_themselves(loss_fn, strategy):
    model = small(nn.BatchNorm2d(8), nn.SiLU(), nn.Conv2d(8, 8, 1))
    assert assert_exact(model, loss_fn, IMAGES, LABELS, strategy=strategy).strategy == strategy


def test_a_loss_that_forbids_hooks_still_runs():
    def loss_fn(model, images, labels):
        return classify(lambda x: torch.func.grad(lambda y: y.sin().sum())(model(x)), images, labels)

    blocks = [nn.Sequential(nn.Conv2d(8, 8, 1), nn.Tanh(), nn.Conv2d(8, 8, 1)) for _ in range(6)]
    assert assert_exact(small(*blocks), loss_fn, IMAGES, LABELS, strategy="recompute", micro_batch=2).recomputed
    with pytest.raises(RefusedError, match="does not allow saved-tensor hooks"):
        Step(small(), loss_fn, strategy="offload")(IMAGES, LABELS)


class Overwriting(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return ctx.saved_tensors[0].mul_(2 * grad)


class Recurrent(nn.Module):
    def __init__(self, cell):
        super().__init__()
        self.cell = cell(32, 32)

    def forward(self, x):
        state = self.cell(x.view(-1, 32))
        return state[0] if isinstance(state, tuple) else state


TRAPS = {
    "gates that count their changes apart": Recurrent(nn.LSTMCell),
    "a GRU's gates": Recurrent(nn.GRUCell),
    "noise that is saved before it is drawn": nn.RReLU(),
    "amax": nn.Sequential(nn.GroupNorm(2, 8), Function(lambda x: x.amax((2, 3)))),
    "max": nn.Sequential(nn.LayerNorm(32), Function(lambda x: x.max() + torch.linalg.vector_norm(x, torch.inf, 1))),
    "a clone that backward overwrites": nn.Sequential(
        nn.Tanh(), Function(lambda x: x.sin() + Overwriting.apply(x.clone()))
    ),
}


@pytest.mark.parametrize("trap", TRAPS)
@pytest.mark.parametrize(("rebuilds", "offloads"), [(True, False), (False, True), (True, True)])
def test_operations_that_save_in_unusual_ways(trap, rebuilds, offloads):
    def gradient(surrounding):
        torch.manual_seed(0)
        return gradient_through(varied(TRAPS[trap]), surrounding)[0]

    torch.testing.assert_close(
        gradient(hooks(rebuilds, offloads)), gradient(torch.enable_grad()), rtol=1e-11, atol=1e-11
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rebuilding_under_autocast_changes_no_bit(dtype):
    model = small(nn.BatchNorm2d(8), nn.SiLU(inplace=True), nn.Upsample(scale_factor=2), nn.Conv2d(8, 8, 1)).float()
    reference = copy.deepcopy(model)
    for network, surrounding in ((reference, torch.enable_grad()), (model, hooks())):
        with torch.autocast("cpu", dtype), surrounding:
            loss = classify(network, IMAGES.float(), LABELS).total
        loss.backward()
    assert_same_step(model, reference, tolerance=0)
