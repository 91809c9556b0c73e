"""Fails when a PyTorch release changes the private API that `anybatch.step.core.private` wraps."""

import copy
import re

import torch
from anybatch.step.core import private
from support import ROOT, randn
from torch import nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode


def recording(seen):
    return private.Intercept(lambda operation, args, kwargs: seen.append(operation) or operation(*args, **kwargs))


def test_kernels_are_intercepted_in_forward_and_backward():
    seen, x = [], torch.ones(2, requires_grad=True)
    with recording(seen):
        x.tanh().sum().backward()
    assert {"tanh", "tanh_backward"} <= set(map(private.name_of, seen))


def test_unobserved_calls_reach_no_mode():
    class Refusing(TorchFunctionMode):
        def __torch_function__(self, *_):
            raise AssertionError

    seen, x = [], torch.ones(2)
    with Refusing(), recording(seen), private.unobserved():
        x.neg()
    assert seen == []


def test_schemas():
    aten = torch.ops.aten
    assert private.written_arguments(aten.add_.Tensor) == ((0, "self"),)
    assert private.written_arguments(aten.add.out) == ((3, "out"),)
    assert private.written_arguments(aten.add.Tensor) == ()
    assert private.position_of(aten.native_dropout.default, "p") == 1


def test_graph_and_module_state():
    x = torch.ones(2, requires_grad=True)
    y = x.neg()
    assert private.leaf_of(y.grad_fn) is None
    assert private.leaf_of(y.grad_fn.next_functions[0][0]) is x
    assert private.version(y) + 1 == private.version(y.add_(1))
    layer = nn.SyncBatchNorm(1)
    assert isinstance(layer, private.BatchNorm)
    assert not private.has_hooks(layer)
    layer.register_forward_hook(print)
    assert private.has_hooks(layer)


def test_backward_is_told_from_forward():
    seen, x = [private.is_in_backward()], torch.ones((), requires_grad=True)
    x.register_hook(lambda _: seen.append(private.is_in_backward()))
    torch.autograd.grad(x.neg(), x)
    assert seen == [False, True]


def test_batch_norm_kernels():
    x, grad = randn(2, 2, 3, 4, 5)
    mean, variance = private.channel_moments(x, x.dtype)
    torch.testing.assert_close((variance, mean), torch.var_mean(x, (0, 2, 3), correction=0))
    weight, bias = (each.requires_grad_() for each in randn(2, 3))
    F.batch_norm(x, None, None, weight, bias, training=True, eps=0.1).backward(grad)
    sums = private.channel_gradients(grad, x, weight, mean, variance, 0.1)
    torch.testing.assert_close(sums, (weight.grad, bias.grad))


def test_fused_batch_norm_kernels_take_their_arguments_in_this_order():
    wanted = {
        private.fused_moments: "input eps",
        private.fused_merge: "input mean invstd running_mean running_var momentum eps counts",
        private.fused_normalise: "input weight bias mean invstd eps",
        private.fused_gradient_sums: "grad_out input mean invstd weight input_g weight_g bias_g",
        private.fused_input_gradient: "grad_out input mean invstd weight sum_dy sum_dy_xmu count",
    }
    for kernel, names in wanted.items():
        operation = getattr(torch.ops.aten, kernel.__name__).default
        assert [private.position_of(operation, name) for name in names.split()] == list(range(len(names.split())))


def test_operations_on_many_tensors():
    tensors = [torch.zeros(1)]
    private.copy_all(tensors, [torch.ones(1)])
    private.scale_all(tensors, 2)
    private.lerp_all(tensors, [torch.full((1,), 6.0)], 0.25)
    assert tensors[0] == 3
    tensors.append(torch.tensor([3.0, -4]))
    private.scale_all(tensors, [1, 2])
    assert list(private.norms_of(tensors)) == [3, 10]
    private.clamp_all(tensors, 5)
    assert [each.tolist() for each in tensors] == [[3], [5, -5]]


def test_no_other_module_reaches_into_pytorch():
    sources = [path for path in (ROOT / "python").rglob("*.py") if path.name != "private.py"]
    assert [path.name for path in sources if re.search(r"\btorch(\.\w+)*\._[A-Za-z]", path.read_text())] == []


def test_a_mode_that_a_pre_hook_sets_lasts_for_its_node_only():
    seen, ended, x = [], [], torch.ones((), requires_grad=True)
    y = x.sigmoid().tanh()

    def hook(_):
        private.intercept_this_node(recording(seen))
        private.after_backward(lambda: ended.append(x.grad is not None))

    y.grad_fn.register_prehook(hook)
    y.backward()
    x.neg()
    assert (list(map(private.name_of, seen))[-1], ended) == ("tanh_backward", [True])


def test_a_modules_call_goes_through_an_attribute_that_copies_leave_out():
    module = nn.Identity()
    vars(module)[private.CALL_ATTRIBUTE] = lambda x: private.plain_call(module)(x) + 1
    assert (module(1), copy.deepcopy(module)(1)) == (2, 1)
    assert private.inside_compiled(torch.compile(module)) is private.inside_compiled(module) is module
    assert [private.is_replica(each) for each in (module, module._replicate_for_data_parallel())] == [False, True]


def test_other_saved_tensor_hooks_are_noticed():
    seen = [private.can_hook_saved_tensors()]
    with torch.autograd.graph.save_on_cpu():
        seen.append(private.can_hook_saved_tensors())
    torch.func.vmap(lambda x: seen.append(private.can_hook_saved_tensors()) or x)(torch.ones(1))
    assert seen == [True, False, False]


def test_a_models_parts():
    model = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Sequential(nn.BatchNorm1d(1)))
    assert list(map(set, private.parts_of(model))) == [set(model.modules()), set(model.parameters())]
