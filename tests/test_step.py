"""`anybatch.Step` around models that this project did not write, against plain PyTorch."""

import copy
import itertools
import pickle
from contextlib import nullcontext

import pytest
import timm
import torch
import torchvision
from anybatch import Mean, RefusedError, Step
from anybatch.models.tdan import Tdan
from support import ROOT, assert_same_step, gradients_of, python, randn, relative_error
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.filterwarnings("error:anybatch")

CUT = [{"micro_batch": 2}, {"strategy": "page", "micro_batch": 1}]
CUT += [{"strategy": name} for name in ("rebuild", "recompute", "offload")]
IMAGES, LABELS = randn(5, 3, 32, 32), torch.tensor([0, 1, 2, 1, 0])


def classify(model, images, labels):
    return Mean(F.cross_entropy(model(images), labels, reduction="sum"), len(labels))


def value_of(result):
    terms = result.values() if isinstance(result, dict) else [result]
    return sum(each.total / max(each.count, each.min_count) if isinstance(each, Mean) else each for each in terms)


def assert_exact(model, loss_fn, *arguments, **options):
    """Returns the plan."""
    model = model.double()
    reference = copy.deepcopy(model)
    torch.manual_seed(1)
    wanted = value_of(loss_fn(reference, *copy.deepcopy(arguments)))
    wanted.backward()
    torch.manual_seed(1)
    step = Step(model, loss_fn, **options)
    assert float(value_of(step(*arguments))) == pytest.approx(wanted.item(), rel=1e-9)
    assert_same_step(model, reference)
    assert not dict(model.named_buffers()) or relative_error(model.state_dict(), reference.state_dict()) < 1e-9
    return step.plan


def small(*middle):
    torch.manual_seed(0)
    head = nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(32, 3)
    return nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), *middle, *head).double()


@pytest.mark.parametrize("options", [{}, *CUT])
def test_resnet_with_live_batch_norm(options):
    model = torchvision.models.resnet18(num_classes=3)
    plan = assert_exact(model, classify, randn(5, 3, 64, 64), LABELS, **options)
    assert plan.micro_batch == options.get("micro_batch", 5)
    assert plan.sync_batch_norm == plan.meets == ("micro_batch" in options)
    assert bool(plan.recomputed) == (options.get("strategy") == "recompute")
    assert type(pickle.loads(pickle.dumps(model))) is torchvision.models.ResNet
    assert not any("forward" in vars(module) or module._forward_hooks for module in model.modules())


def test_a_loss_may_change_a_tensor_that_it_made_from_a_list():
    def loss_fn(model, images, labels):
        weights = torch.tensor([1.0] * len(labels), dtype=torch.float64)
        weights += labels
        return Mean((F.cross_entropy(model(images), labels, reduction="none") * weights).sum(), len(labels))

    assert assert_exact(small(), loss_fn, IMAGES, LABELS, micro_batch=2).micro_batch == 2


def vision_transformer(**options):
    return timm.create_model("vit_tiny_patch16_224", img_size=32, patch_size=4, depth=5, num_classes=3, **options)


@pytest.mark.parametrize("options", CUT)
def test_vision_transformer(options):
    plan = assert_exact(vision_transformer(), classify, IMAGES, LABELS, **options)
    assert plan.strategy == options.get("strategy", "split")


def tdan(clips):
    """Its network, a loss function, and the arguments."""

    def loss_fn(network, low, high):
        model = copy.copy(built)
        model.network = network
        return model.loss(low, high)

    built = Tdan(output=1, alignment=0.25)
    return built.network, loss_fn, randn(clips, 5, 3, 6, 6).sigmoid() * 255, randn(clips, 3, 24, 24).sigmoid() * 255


@pytest.mark.parametrize("strategy", ["rebuild", "recompute", "offload", "page"])
def test_tdan(strategy):
    assert assert_exact(*tdan(2), strategy=strategy).strategy == strategy


@pytest.mark.parametrize("strategy", ["rebuild", "recompute", "offload", "page"])
def test_torchvision_faster_rcnn_is_never_cut(strategy):
    backbone = torchvision.models.detection.backbone_utils.resnet_fpn_backbone(backbone_name="resnet18", weights=None)
    model = torchvision.models.detection.FasterRCNN(backbone, 3, min_size=64, max_size=96, box_batch_size_per_image=8)
    images = [randn(3, 64, width, seed=width).sigmoid() for width in (64, 96, 80)]
    targets = [
        {"boxes": torch.tensor([[4.0, 8, 40, 50 + at]]).double(), "labels": torch.tensor([1])} for at in range(3)
    ]
    with pytest.warns(UserWarning, match="left uncut, because the loss is a plain tensor"):
        plan = assert_exact(
            model, lambda model, *batch: model(*batch), images, targets, strategy=strategy, micro_batch=1
        )
    assert (plan.strategy, plan.micro_batch) == (strategy, 3)


class Awkward(nn.Module):
    """In-place operations, a layer and a norm that are used twice, tied weights, and a layer that is never used."""

    def __init__(self):
        super().__init__()
        self.first, self.unused = small(nn.ReLU(inplace=True))[:2], nn.Linear(2, 2)
        self.shared, self.tied = (
            nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.SiLU()) for _ in "ab"
        )
        self.tied[0].weight = self.shared[0].weight
        self.tail = nn.Sequential(*(nn.Sequential(nn.Conv2d(8, 8, 1), nn.Tanh(), nn.Conv2d(8, 8, 1)) for _ in range(4)))
        self.head = small()[1:]

    def forward(self, x):
        x = self.shared(self.shared(self.first(x.mul_(2))))
        x += 1
        return self.head(self.tail(self.tied(x)))


@pytest.mark.parametrize("options", [*CUT, {"strategy": "recompute", "micro_batch": 2}])
def test_awkward_model(options):
    model = Awkward()
    assert assert_exact(model, classify, IMAGES, LABELS, **options).micro_batch == options.get("micro_batch", 5)
    assert model.unused.weight.grad is None


NORMS = {
    "1d": lambda: [nn.Flatten(2), nn.BatchNorm1d(8), nn.Unflatten(2, (32, 32))],
    "1d of one value an image": lambda: [
        nn.AdaptiveMaxPool2d(1),
        nn.Flatten(),
        nn.BatchNorm1d(8),
        nn.Unflatten(1, (8, 1, 1)),
    ],
    "3d": lambda: [nn.Unflatten(1, (4, 2)), nn.BatchNorm3d(4), nn.Flatten(1, 2)],
    "sync": lambda: [nn.SyncBatchNorm(8)],
    "timm": lambda: [timm.layers.BatchNormAct2d(8)],
    "cumulative": lambda: [nn.BatchNorm2d(8, momentum=None)],
    "bare": lambda: [nn.BatchNorm2d(8, affine=False, track_running_stats=False)],
}


@pytest.mark.parametrize("kind", NORMS)
def test_every_batch_norm_is_synchronised(kind):
    plan = assert_exact(small(*NORMS[kind]()), classify, IMAGES, LABELS, micro_batch=1)
    assert (plan.meets, plan.micro_batch) == (True, 1)


@pytest.mark.parametrize("options", CUT)
@pytest.mark.parametrize("make", [Awkward, vision_transformer])
def test_autocast(make, options):
    model = make().float()
    exact, plain = copy.deepcopy(model).double(), copy.deepcopy(model)
    value_of(classify(exact, IMAGES.clone(), LABELS)).backward()
    with torch.autocast("cpu", torch.bfloat16):
        loss = value_of(classify(plain, IMAGES.float(), LABELS))
        Step(model, classify, **options)(IMAGES.float(), LABELS)
    loss.backward()
    error, plain_error = (relative_error(gradients_of(each), gradients_of(exact)) for each in (model, plain))
    assert 1e-4 < error <= 2 * plain_error


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class OwnLoss(nn.Module):
    """Its loss can be cut only with it."""

    def __init__(self, network, loss):
        super().__init__()
        self.network, self.loss = network, loss

    def forward(self, *batch, **named):
        return self.loss(self.network, *batch, **named)


def info_nce(model, images, _):
    first, second = F.normalize(model(images)), F.normalize(model(images.flip(3)))
    return Mean(F.cross_entropy(first @ second.T * 10, torch.arange(len(images)), reduction="sum"), len(images))


def padding(model, images, labels):
    width = max(image.shape[2] for image in images)
    return classify(model, torch.stack([F.pad(image, (0, width - image.shape[2])) for image in images]), labels)


RAGGED = [image[:, :, :width] for image, width in zip(IMAGES, (32, 32, 32, 32, 20), strict=True)]
COUPLED = {
    "a mean passed as a total": (small, lambda model, x, y: Mean(F.cross_entropy(model(x), y), 1), IMAGES, "not a sum"),
    "mixing now and then": (
        lambda: small(Function(lambda x: x + x.flip(0) if torch.rand(1) < 0.1 else x)),
        classify,
        IMAGES,
        "changed",
    ),
    "InfoNCE": (small, info_nce, IMAGES, "changed the term"),
    "padding": (small, padding, RAGGED, "changed the term"),
    "functional BatchNorm": (
        lambda: small(Function(lambda x: F.batch_norm(x, None, None, training=True))),
        classify,
        IMAGES,
        "batch statistics",
    ),
    "a mean over the batch": (lambda: small(Function(lambda x: x - x.mean(0))), classify, IMAGES, "changed the"),
    "only the gradient": (
        lambda: small(Function(lambda x: x + x.mean(0) - x.mean(0).detach())),
        classify,
        IMAGES,
        "changed the gradient",
    ),
    "mixing at random": (lambda: small(Function(lambda x: x + x[torch.randperm(len(x))])), classify, IMAGES, "changed"),
    "state": (lambda: small(nn.InstanceNorm2d(8, track_running_stats=True)), classify, IMAGES, "changed the buffer"),
}


@pytest.mark.parametrize("kind", COUPLED)
def test_other_couplings_are_caught_and_left_uncut(kind):
    make, loss_fn, images, why = COUPLED[kind]
    with pytest.warns(UserWarning, match=f"left uncut, because .*{why}"):
        assert assert_exact(OwnLoss(make(), loss_fn), OwnLoss.__call__, images, LABELS, micro_batch=1).micro_batch == 5
    with pytest.raises(RefusedError, match="split would not give this step's gradient"):
        Step(OwnLoss(make(), loss_fn), OwnLoss.__call__, strategy="split")(images, LABELS)


@pytest.mark.parametrize("kind", COUPLED)
def test_only_a_coupling_inside_the_network_stops_cutting_it(kind):
    make, loss_fn, images, _ = COUPLED[kind]
    with nullcontext() if make is small else pytest.warns(UserWarning, match="left uncut"):
        assert assert_exact(make(), loss_fn, images, LABELS, micro_batch=1).micro_batch == (1 if make is small else 5)


@pytest.mark.parametrize("options", CUT[:2])
@pytest.mark.parametrize("make", [vision_transformer, lambda: small(nn.BatchNorm2d(8))])
def test_a_loss_that_is_cut_with_the_network(make, options):
    plan = assert_exact(OwnLoss(make(), classify), OwnLoss.__call__, IMAGES, LABELS, **options)
    assert (plan.network, plan.micro_batch) == ([], options["micro_batch"])


class TwoDomains(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.norms = small(), nn.ModuleList(nn.BatchNorm1d(3) for _ in "ab")

    def forward(self, images, domains):
        hidden = self.body(images)
        return torch.cat([norm(hidden[domains == at]) for at, norm in enumerate(self.norms) if at in domains])


def test_different_norms_are_not_synchronised_as_one():
    def loss_fn(model, images, domains):
        return Mean(model(images, domains).exp().sum(), len(images))

    with pytest.warns(UserWarning, match="left uncut, because one micro-batch reached BatchNorm"):
        assert_exact(TwoDomains(), loss_fn, randn(8, 3, 8, 8), torch.arange(8) // 4, micro_batch=2)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_models_own_checkpointing(reentrant):
    def loss_fn(model, images, labels):
        return classify(lambda x: checkpoint(model[1:], model[0](x), use_reentrant=reentrant), images, labels)

    assert assert_exact(small(nn.Tanh()), loss_fn, IMAGES, LABELS, micro_batch=2).micro_batch == 2
    with pytest.warns(UserWarning, match="left uncut"):
        assert_exact(small(nn.BatchNorm2d(8)), loss_fn, IMAGES, LABELS, micro_batch=2)


def test_a_compiled_model_still_synchronises():
    model = small(nn.BatchNorm2d(8))
    reference = copy.deepcopy(model)
    value_of(classify(reference, IMAGES, LABELS)).backward()
    Step(torch.compile(model, backend="eager"), classify, micro_batch=2)(IMAGES, LABELS)
    assert_same_step(model, reference)


def test_probes_leave_no_trace_inside_the_model_or_out():
    model, critic, teacher = small(), small(nn.BatchNorm2d(8)), torch.zeros(3)
    model.calls = 0

    def loss_fn(model, images, labels):
        model.calls += 1
        teacher.add_(1)
        return classify(lambda x: model(x) + critic(x), images, labels)

    Step(model, loss_fn)(IMAGES, LABELS)
    assert (model.calls, teacher[0], critic[1].num_batches_tracked) == (1, 1, 1)
    own = OwnLoss(model, lambda *batch: (teacher.add_(1), classify(*batch))[1])
    with pytest.warns(UserWarning, match="changed a tensor that the loss overwrites"):
        Step(own, OwnLoss.__call__, micro_batch=2)(IMAGES, LABELS)
    assert teacher[0] == 2


def test_timing_more_images_than_were_traced_leaves_no_trace_either():
    bank, model = torch.zeros(64), small()
    model.register_buffer("table", torch.zeros(2, dtype=torch.float8_e4m3fn), persistent=False)

    def loss_fn(model, images, labels):
        bank[: len(images)] += 1
        return classify(model, images, labels)

    Step(model, loss_fn)(randn(64, 3, 4, 4), torch.zeros(64, dtype=torch.int64))
    assert bank.tolist() == [1] * 64


def test_a_compiled_model_is_compiled_for_the_real_batch_only():
    shapes = []

    def backend(graph, inputs):
        shapes.extend(tuple(each.shape) for each in inputs if each.shape[1:] == IMAGES.shape[1:])
        return graph

    Step(torch.compile(small(), backend=backend), classify)(IMAGES, LABELS)
    assert shapes == [IMAGES.shape]


def test_half_precision_and_bad_batches_raise_no_false_alarm():
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cpu", torch.bfloat16):
            Step(small().float(), classify, micro_batch=2)(IMAGES.bfloat16(), LABELS)
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")
    step = Step(small().float(), torch.autocast("cpu", torch.bfloat16)(classify), micro_batch=2)
    assert step(IMAGES.float() * torch.nan, LABELS).isnan()
    step(IMAGES.float(), LABELS)
    assert step.plan.micro_batch == 2


def test_each_size_is_measured_once():
    calls = itertools.count()
    step = Step(small(), lambda *batch: (next(calls), classify(*batch))[1])
    for _ in range(2):
        before = next(calls)
        step(IMAGES[:2], LABELS[:2])
        step(IMAGES[:, :, :8], LABELS)
    assert next(calls) - before - 1 == 2


def test_padding_is_caught_when_it_first_matters():
    step = Step(OwnLoss(small(), padding), OwnLoss.__call__, micro_batch=1)
    step(list(IMAGES), LABELS)
    assert step.plan.micro_batch == 1
    with pytest.warns(UserWarning, match="left uncut"):
        step(RAGGED, LABELS)
    assert step.plan.micro_batch == 5


def test_dropout_is_cut_and_recomputed_exactly():
    model = vision_transformer(drop_path_rate=0.3, attn_drop_rate=0.2)
    assert assert_exact(model, classify, IMAGES, LABELS, micro_batch=2).micro_batch == 2
    assert assert_exact(
        vision_transformer(proj_drop_rate=0.3), classify, IMAGES, LABELS, strategy="recompute"
    ).recomputed


def test_a_block_with_state_is_not_recomputed():
    blocks = [nn.Sequential(nn.Conv2d(8, 8, 1), nn.Tanh(), nn.Conv2d(8, 8, 1)) for _ in range(6)]
    nn.utils.parametrizations.spectral_norm(blocks[2][0])
    plan = assert_exact(small(*blocks), classify, IMAGES, LABELS, strategy="recompute")
    assert "2" in plan.recomputed
    assert "3" not in plan.recomputed


def test_switching_batch_norm_on_makes_a_new_plan():
    model = small(nn.BatchNorm2d(8)).eval()
    step = Step(model, classify, micro_batch=2)
    step(IMAGES, LABELS)
    assert not step.plan.meets
    model.train()
    step(IMAGES, LABELS)
    assert step.plan.meets


def two_counts(model, images, labels):
    errors = F.cross_entropy(model(images), labels, reduction="none")
    hard = errors.detach() > errors.new_tensor(1.05)
    return {
        "odd": Mean(errors[labels == 1].sum(), (labels == 1).sum(), 1),
        "hard": Mean(errors[hard].sum(), hard.sum(), 3),
    }


def test_counts_that_differ_between_terms_over_several_steps():
    model = small()
    reference, step = copy.deepcopy(model), Step(OwnLoss(model, two_counts), OwnLoss.__call__, micro_batch=2)
    for size in (5, 5, 3):
        wanted = two_counts(reference, IMAGES[-size:], LABELS[-size:])
        value_of(wanted).backward()
        found = step(IMAGES[-size:], labels=LABELS[-size:])
        assert float(found["hard"]) == pytest.approx(value_of(wanted["hard"]).item(), rel=1e-9)
        assert_same_step(model, reference)


def test_a_count_of_zero_gives_zero():
    model = small()
    assert Step(model, lambda model, images: Mean(model(images).sum(), 0), micro_batch=2)(IMAGES) == 0
    assert not any(each.grad.any() for each in model.parameters())


def test_gradients_reach_a_losss_own_parameters_and_an_earlier_graph():
    def gradients(run):
        model, temperature, gain = small(), torch.tensor(2.0).double().requires_grad_(), randn(1).requires_grad_()
        run(model, lambda model, batch: classify(lambda x: model(x) * temperature, **batch), IMAGES * gain.exp())
        return gradients_of(model) | {"temperature": temperature.grad * 100, "gain": gain.grad * 100}

    wanted = gradients(
        lambda model, loss, images: value_of(loss(model, {"images": images, "labels": LABELS})).backward()
    )
    found = gradients(
        lambda model, loss, images: Step(model, loss, micro_batch=2)({"images": images, "labels": LABELS})
    )
    assert relative_error(found, wanted) < 1e-9


def test_a_norm_in_a_branch_that_some_images_skip():
    def loss_fn(model, images, labels):
        chosen = images[labels == 1]
        return Mean(model(chosen).square().sum(), len(chosen), min_count=1)

    assert assert_exact(small(nn.BatchNorm2d(8)), loss_fn, IMAGES, LABELS, micro_batch=1).meets


@pytest.mark.parametrize("failure", [ValueError, KeyboardInterrupt])
def test_a_failure_in_one_micro_batch_changes_nothing(failure):
    def loss_fn(model, images, labels):
        terms = classify(model, images, labels.clamp(max=2))
        if 9 in labels:
            raise failure
        return terms

    model = small(nn.BatchNorm2d(8))
    step = Step(model, loss_fn, strategy="page", micro_batch=2)
    step(IMAGES, LABELS)
    before = copy.deepcopy(model.state_dict()), gradients_of(model)
    with pytest.raises(failure):
        step(IMAGES, torch.tensor([0, 1, 9, 1, 0]))
    assert (relative_error(model.state_dict(), before[0]), relative_error(gradients_of(model), before[1])) == (0, 0)
    step(IMAGES, LABELS)
    assert relative_error(gradients_of(model), {name: 2 * each for name, each in before[1].items()}) < 1e-9


def test_a_mean_is_weighted_by_a_number_only():
    model, plain = small(), small()
    plain.load_state_dict(model.state_dict())
    Step(model, lambda *arguments: 0.25 * classify(*arguments), micro_batch=2)(IMAGES, LABELS)
    (0.25 * nn.functional.cross_entropy(plain(IMAGES), LABELS)).backward()
    assert relative_error(gradients_of(model), gradients_of(plain)) < 1e-9
    with pytest.raises(TypeError):
        classify(model, IMAGES, LABELS) * IMAGES.mean()


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: Step(small(), classify)(IMAGES, LABELS[:4]), "argument 1 has 5, argument 2 has 4"),
        (lambda: Step(small(), classify)(IMAGES, {1, 2}), "cannot cut argument 2, a set"),
        (lambda: Step(small(), lambda model, images: model(images))(IMAGES), r"has shape \(1, 3\)"),
        (lambda: Step(small(), classify, memory="lots"), "write it like 3GiB"),
        (lambda: Step(small(), classify, memory=2), 'write it like "2GiB"'),
        (lambda: Step(small(), nn.CrossEntropyLoss()), r"loss_fn\(model, \*batch\)"),
        (lambda: Step(small(), classify, strategy="fast"), "choose from auto"),
        (lambda: Step(nn.LazyLinear(2), classify), "run one forward pass first"),
        (lambda: Step(small(), classify, group=0), "group is 0"),
        (lambda: Step(small(), classify, memory="1MiB")(IMAGES, LABELS), r"smallest budget that fits is memory \d+MiB"),
        (lambda: torch.no_grad()(Step(small(), classify))(IMAGES, LABELS), "outside torch.no_grad"),
    ],
)
def test_refusals(attempt, message):
    with pytest.raises(RefusedError, match=message):
        attempt()


def test_the_example_learns_inside_its_budget():
    done = python(ROOT / "examples" / "own_model.py", "--steps", 4)
    assert done.status == 0, done.err
    assert done.peak_bytes <= 1.25 * (1 << 30)
    assert "where the plain step needs" in done.out
    losses = [float(line.split()[-1]) for line in done.out.splitlines() if line.startswith("step")]
    assert losses[-1] < losses[0]
