"""`anybatch.wrap` in the user's own loop, against the same loop without it."""

import copy
import gc
import io
import pickle
import re
import weakref
from contextlib import nullcontext

import anybatch
import pytest
import torch
import torchvision
from anybatch import RefusedError, plan_of, wrap
from anybatch.step.core import private
from simulated_cuda import CONTEXT, SimulatedCuda
from support import MIB, ROOT, assert_same_step, python, randn, relative_error
from test_simulated_cuda import CARD, budget_for
from test_step import Function, classify, vision_transformer
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.filterwarnings("error:anybatch")
each_strategy = pytest.mark.parametrize("strategy", ["rebuild", "recompute", "offload"])


def network(norm=nn.BatchNorm2d, width=8):
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Conv2d(width, width, 1), norm(width), nn.SiLU(), nn.Dropout2d(0.0)) for _ in range(6)]
    return nn.Sequential(nn.Conv2d(3, width, 1), *blocks).double()


def images_of(step, side=32):
    return randn(8, 3, side, side, seed=step)


def contrastive(model, step):
    features = F.normalize(model(images_of(step)).mean((2, 3)) + randn(8, 8))
    (features @ features.T).logsumexp(1).mean().backward()


def assert_same_training(make, backward, steps=3, tolerance=1e-9, wrapped=wrap, **options):
    """`backward(model, step)` leaves a step's gradient. Returns the wrapped model."""
    models = make(), wrapped(make(), **options)
    for model in models:
        torch.manual_seed(1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(steps):
            optimizer.zero_grad()
            backward(model, step)
            optimizer.step()
    assert_same_step(models[1], models[0], tolerance)
    assert relative_error(*(dict(enumerate(each.state_dict().values())) for each in models)) <= tolerance
    return models[1]


def accumulating(model, step):
    for part in range(2):
        contrastive(model, 2 * step + part)


def two_views(model, step):
    (model(images_of(step)) * model(images_of(step).flip(3))).mean().backward()


def changing_shapes(model, step):
    model(images_of(step, (32, 33, 64, 30, 64)[step])).square().mean().backward()


def gradient_penalty(model, step):
    images = images_of(step).requires_grad_()
    (slope,) = torch.autograd.grad(model(images).square().sum(), images, create_graph=True)
    (slope.square().mean() + model(images_of(step + 9)).mean()).backward()


def twice_backward(model, step):
    outputs = model(images_of(step))
    outputs.square().mean().backward(retain_graph=True)
    outputs.abs().mean().backward()


def distilling(model, step):
    kept = []
    with model[3].register_forward_hook(lambda _, __, output: kept.append(output)):
        outputs = model(images_of(step))
    F.mse_loss(outputs, kept[0]).backward()


def with_a_pass_that_is_dropped(model, step):
    model(images_of(step + 9))
    contrastive(model, step)


def changing_the_model(model, step):
    first = model.train()(images_of(step))
    model[2][3].p = 0.5
    second = torch.func.functional_call(model, {"3.0.weight": model[3][0].weight * 2}, images_of(step))
    model[2][3].p = 0.0
    model.eval()
    (first * second).mean().backward()


LOOPS = [contrastive, accumulating, two_views, changing_shapes, gradient_penalty, twice_backward, distilling]


@each_strategy
@pytest.mark.parametrize("loop", [*LOOPS, with_a_pass_that_is_dropped, changing_the_model])
def test_any_loop_trains_as_without_it(loop, strategy):
    model = assert_same_training(network, loop, 5 if loop is changing_shapes else 3, strategy=strategy)
    assert plan_of(model).strategy == strategy


@pytest.mark.parametrize("strategy", ["auto", "rebuild", "recompute", "offload", "split"])
@pytest.mark.parametrize("kind", ["ResNet", "a transformer with dropout", "Faster R-CNN"])
def test_other_peoples_models(kind, strategy):
    def make():
        torch.manual_seed(0)
        if kind == "ResNet":
            return torchvision.models.resnet18(num_classes=3).double()
        if kind != "Faster R-CNN":
            return vision_transformer(drop_path_rate=0.2, attn_drop_rate=0.2).double()
        detection = torchvision.models.detection
        backbone = detection.backbone_utils.resnet_fpn_backbone(backbone_name="resnet18", weights=None)
        sizes = {"min_size": 64, "max_size": 64, "box_batch_size_per_image": 8, "rpn_post_nms_top_n_train": 16}
        return detection.FasterRCNN(backbone, 3, **sizes).double()

    def backward(model, step):
        images = randn(3, 3, *[32 if "transformer" in kind else 64] * 2, seed=step).sigmoid()
        if kind != "Faster R-CNN":
            return F.cross_entropy(model(images), torch.arange(3)).backward()
        target = {"boxes": torch.tensor([[4.0, 8, 40, 50]]).double(), "labels": torch.tensor([1])}
        return (sum(model(list(images), [target] * 3).values()) / 1000).backward()

    is_refused = (kind, strategy) == ("ResNet", "split")
    with pytest.warns(UserWarning, match="split does not apply") if is_refused else nullcontext():
        plan = plan_of(assert_same_training(make, backward, 2, strategy=strategy))
    if strategy != "split":
        assert plan.strategy == strategy.replace("auto", "whole")
    elif kind == "Faster R-CNN":
        assert {"backbone", "rpn.head"} <= set(plan.network)
    else:
        assert "" not in plan.network


@pytest.mark.parametrize(
    "coupling",
    [lambda x: x - x.mean(0), lambda x: x + x.mean(0) - x.mean(0).detach(), lambda x: x.flip(0), F.dropout],
    ids=["a mean", "only the gradient", "the order", "dropout"],
)
def test_only_a_module_that_passes_the_check_is_cut(coupling):
    def make():
        return nn.Sequential(
            network(nn.Identity), nn.Sequential(nn.Conv2d(8, 8, 1), Function(coupling), nn.Tanh())
        ).double()

    assert plan_of(assert_same_training(make, contrastive, strategy="split")).network == ["0"]


def test_a_cut_module_is_checked_again_when_a_setting_changes():
    def backward(model, step):
        model[2][3].p = step // 2 / 4
        contrastive(model, step)

    with pytest.warns(UserWarning, match="now runs uncut"):
        assert_same_training(lambda: network(nn.Identity), backward, strategy="split")


def test_an_input_from_inference_mode():
    def backward(model, step):
        with torch.inference_mode():
            images = images_of(step)
        model(images).square().mean().backward()

    assert_same_training(lambda: nn.Sequential(nn.Tanh(), network()), backward, strategy="recompute")


@each_strategy
def test_autocast_and_a_gradient_scaler(strategy):
    def backward(model, step):
        scaler = torch.amp.GradScaler("cpu", init_scale=64.0)
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(images_of(step).float()).float().square().mean()
        scaler.scale(loss).backward()
        scaler.unscale_(torch.optim.SGD(model.parameters()))

    model = assert_same_training(lambda: network().float(), backward, tolerance=1e-5, strategy=strategy)
    assert plan_of(model).strategy == strategy


def test_a_part_that_is_called_by_itself_is_wrapped_too():
    def backward(model, step):
        model["head"](model["body"](images_of(step))).square().mean().backward()

    model = assert_same_training(
        lambda: nn.ModuleDict({"body": network(), "head": network()[1:]}), backward, strategy="offload"
    )
    assert [plan_of(part).strategy for part in model.values()] == ["offload"] * 2


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_users_own_checkpointing_outside_and_inside(reentrant):
    class Own(nn.Sequential):
        def forward(self, x):
            return self[2](checkpoint(self[1], self[0](x), use_reentrant=reentrant))

    def outside(model, step):
        checkpoint(model, images_of(step).requires_grad_(), use_reentrant=reentrant).square().mean().backward()

    for backward in (outside, contrastive):
        assert_same_training(lambda: Own(*network()[:3]), backward, strategy="offload")


@pytest.mark.parametrize("order", ["wrap first", "compile first", "in place"])
def test_a_compiled_model(order):
    def wrapped(model, **options):
        if order == "in place":
            wrap(model, **options).compile(backend="eager", fullgraph=True)
            return model
        if order == "wrap first":
            return torch.compile(wrap(model, **options), backend="eager", fullgraph=True)
        return wrap(torch.compile(model, backend="eager", fullgraph=True), **options)

    for strategy in ("auto", "recompute"):
        models = network(), wrapped(network(), strategy=strategy)
        for model in models:
            for step in range(3):
                contrastive(model, step)
        assert_same_step(private.inside_compiled(models[1]), models[0])
        assert plan_of(models[1]).strategy == strategy.replace("auto", "whole")


def test_a_write_that_autograd_cannot_see_stops_rebuilding():
    def make():
        return nn.Sequential(*network()[:2], nn.Tanh(), nn.BatchNorm2d(8), Function(double), *network()[2:]).double()

    def double(x):
        x.data = x.data * 2
        return x

    with pytest.warns(UserWarning, match="rebuild does not fit or does not apply"):
        assert plan_of(assert_same_training(make, contrastive, strategy="rebuild")).strategy == "whole"


def test_it_is_the_same_module_and_copies_and_pickles_work():
    model = network()
    keys = list(model.state_dict())
    assert wrap(model, strategy="offload") is model
    contrastive(model, 0)
    assert (type(model), list(model.state_dict())) == (nn.Sequential, keys)
    assert not any("forward" in vars(each) or private.has_hooks(each) for each in model.modules())
    torch.save(model, file := io.BytesIO())
    assert b"anybatch." not in file.getvalue()
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    for each in (model, *copies):
        each.zero_grad()
        accumulating(each, 1)
    for each in copies:
        assert_same_step(each, model)
    assert [plan and plan.strategy for plan in map(plan_of, copies)] == ["offload", None]


def test_it_keeps_neither_a_model_nor_a_dropped_graph_alive():
    model = wrap(network())
    hidden = []
    with model[1].register_forward_hook(lambda *call: hidden.append(weakref.ref(call[2].untyped_storage()))):
        gc.disable()
        try:
            model(images_of(0))
            assert hidden[0]() is None
        finally:
            gc.enable()
    accumulating(model, 0)
    model = weakref.ref(model)
    gc.collect()
    assert model() is None


def operations_of(work):
    seen = []
    with private.Intercept(lambda operation, args, kwargs: seen.append(operation) or operation(*args, **kwargs)):
        work()
    return seen


def test_a_step_that_fits_and_evaluation_are_the_plain_ones():
    calls, plain, model = [], network(), wrap(network())
    model[1].register_forward_pre_hook(lambda *_: calls.append(private.can_hook_saved_tensors()))
    contrastive(plain, 0), contrastive(model, 0)
    assert operations_of(lambda: contrastive(model, 1)) == operations_of(lambda: contrastive(plain, 1))
    wrap(model, memory="1MiB").eval()(images_of(0))
    with torch.no_grad():
        model.train()(images_of(0))
    assert calls == [False, True, True, True]


def test_a_step_takes_over_from_it():
    model, reference = (nn.Sequential(network(), nn.AdaptiveAvgPool2d(1), nn.Flatten()) for _ in range(2))
    anybatch.Step(wrap(model, memory="1MiB"), classify, micro_batch=2)(images_of(0), torch.arange(8))
    F.cross_entropy(reference(images_of(0)), torch.arange(8)).backward()
    assert_same_step(model, reference)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: wrap(print), "takes an nn.Module"),
        (lambda: wrap(network(), memory="lots"), "write it like 3GiB"),
        (lambda: wrap(network(), strategy="page"), "use offload"),
        (lambda: wrap(network(), memory="1MiB")(images_of(0)), r"does not fit in 1 MiB.*should fit is memory \d+MiB"),
    ],
)
def test_refusals(attempt, message):
    with pytest.raises(RefusedError, match=message):
        attempt()


@pytest.mark.parametrize(("room", "loop"), [(64, contrastive), (14, contrastive), (8, contrastive), (16, two_views)])
def test_the_simulated_gpu_is_held_to_the_budget(room, loop, monkeypatch):
    """An activation is 1 MiB, and the plain step holds 19."""
    monkeypatch.setattr("test_wrap.images_of", lambda step: randn(8, 3, 32, 64, seed=step))
    gpu, model, reference = SimulatedCuda(CARD), network(), network()
    wrap(model, memory=budget_for(room), host_memory="64MiB")
    for step in range(3):
        gpu.peak, before = gpu.allocated, gpu.counts.copy()
        with gpu.installed():
            loop(model, step)
        loop(reference, step)
        # Tracing, and timing the bus, may use the margin that plans leave.
        assert gpu.peak <= (room + 48 * (step < 2)) * MIB
        assert_same_step(model, reference)
    assert (plan_of(model).strategy == "whole") == (room == 64)
    assert plan_of(model).peak_bytes <= CONTEXT + room * MIB
    assert not (gpu.counts - before)["syncs"]
    with gpu.installed():
        del model
        gc.collect()
        assert gpu.fraction == 1


LOOP = """
import sys, torch, anybatch
from torch import nn
torch.manual_seed(0)
kind, budget = sys.argv[1], int(sys.argv[2])
norm = nn.Identity if kind == "cut" else nn.BatchNorm2d
blocks = [nn.Sequential(nn.Conv2d(16, 16, 1), norm(16), nn.SiLU()) for _ in range(3 if kind == "cut" else 12)]
model = nn.Sequential(nn.Conv2d(3, 16, 1), *blocks, nn.AdaptiveAvgPool2d(1))
model = anybatch.wrap(model, memory=budget) if budget else model
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for side in {"growing": (64, 64, 128, 128, 132), "cut": (384, 384)}.get(kind, (128,) * 3):
    optimizer.zero_grad()
    images = torch.randn(16, 3, side, side)
    (model(images) * (model(-images) if kind == "two views" else 1)).square().mean().backward()
    optimizer.step()
print(sum(float(each.detach().abs().sum()) for each in model.parameters()), anybatch.plan_of(model))
"""


@pytest.fixture(scope="module")
def base():
    return python("-c", "import torch, torch._dynamo").peak_bytes


@pytest.mark.parametrize("kind", ["growing", "two views", "cut"])
def test_the_process_keeps_a_budget_that_the_plain_loop_passes(kind, base):
    budget = base + 400 * MIB
    plain, wrapped = python("-c", LOOP, kind, 0), python("-c", LOOP, kind, budget)
    assert (wrapped.status, wrapped.err) == (0, "")
    assert wrapped.peak_bytes <= budget < plain.peak_bytes - 150 * MIB
    assert float(wrapped.out.split()[0]) == pytest.approx(float(plain.out.split()[0]), rel=1e-5)
    assert ("micro-batches" in wrapped.out) == (kind == "cut")


def test_a_refusal_names_the_operation_and_a_budget_that_fits(base):
    script = LOOP.replace("(128,) * 3", "(320,) * 2").replace("else 12", "else 2")
    refused = python("-c", script, "large", budget := base + 300 * MIB)
    assert refused.peak_bytes <= budget
    enough = re.search(r"RefusedError: the operation `\w+` in \S+ does not fit.* is memory (\d+)MiB", refused.err)
    done = python("-c", script, "large", budget := int(enough[1]) * MIB)
    assert (done.status, done.err) == (0, "")
    assert done.peak_bytes <= budget


DISTRIBUTED = """
import sys, torch, anybatch
from torch import distributed as dist
sys.path.insert(0, sys.argv[1])
from test_wrap import assert_same_training, contrastive, network
dist.init_process_group("gloo")
parallel = torch.nn.parallel.DistributedDataParallel
for strategy in ("rebuild", "recompute", "offload"):
    def loop(model, step):
        with model.no_sync():
            contrastive(model, 9 + step + dist.get_rank())
        contrastive(model, 2 * step + dist.get_rank())
    model = assert_same_training(lambda: parallel(network(), find_unused_parameters=True), loop, strategy=strategy)
    assert anybatch.plan_of(model).strategy == strategy
dist.destroy_process_group()
"""


def test_distributed_data_parallel(tmp_path):
    (script := tmp_path / "train.py").write_text(DISTRIBUTED)
    done = python(
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
        script,
        ROOT / "tests",
    )
    assert done.status == 0, done.err


def test_run_says_when_evaluation_mode_left_every_model_without_a_budget(tmp_path):
    (script := tmp_path / "train.py").write_text("import torch; torch.nn.Linear(1, 1).eval()(torch.ones(1)).backward()")
    done = python("-m", "anybatch", "run", script)
    assert (done.status, done.err.count("anybatch: no model got a budget")) == (0, 1)
