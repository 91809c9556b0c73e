"""`Step` with losses that tie a batch's images together, over several steps, against plain PyTorch."""

import copy
import random
import threading
import warnings
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torchvision
from anybatch import Mean, Step
from support import assert_same_step, randn, relative_error
from test_step import Function, OwnLoss, classify, info_nce, small, value_of
from torch import nn
from torch.nn import functional as F

BATCH = 16
MIDDLES = {"in sequence": lambda: [nn.Tanh()], "in turns": lambda: [nn.BatchNorm2d(8), nn.Tanh()]}
each_middle = pytest.mark.parametrize("middle", MIDDLES.values(), ids=MIDDLES)


def batch_of(step):
    return randn(BATCH, 3, 8, 8, seed=step), (torch.arange(BATCH) + step) % 3


def seed_all(seed):
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


def assert_same_training(build, steps=2, state_of=lambda model: {}, **options):
    """`build` gives a model and its loss function, which also gets the step's number. Returns the plan and warnings."""
    (model, loss_fn), (reference, plain_loss) = (torch.manual_seed(0) and build() for _ in range(2))
    step = Step(model, loss_fn, **{"micro_batch": 3} | options)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        for number in range(steps):
            model.zero_grad(), reference.zero_grad()
            seed_all(number)
            wanted = value_of(plain_loss(reference, *batch_of(number), number))
            wanted.backward()
            next_draws = torch.rand(1), random.random(), np.random.rand()
            seed_all(number)
            assert float(value_of(step(*batch_of(number), number))) == pytest.approx(wanted.item(), rel=1e-9)
            assert_same_step(model, reference)
            assert relative_error(state_of(model), state_of(reference)) <= 1e-9
            assert (torch.rand(1), random.random(), np.random.rand()) == next_draws
    return step.plan, " ".join(str(each.message) for each in said)


def dice(model, images, labels, _):
    scores, truth = model(images).softmax(1), F.one_hot(labels, 3)
    return 1 - 2 * (scores * truth).sum() / (scores.square().sum() + truth.sum())


def hardest(model, images, labels, _):
    return Mean(F.cross_entropy(model(images), labels, reduction="none").topk(8).values.sum(), 8)


def at_most_eight(model, images, labels, _):
    count = min(8, len(labels))
    return Mean(F.cross_entropy(model(images), labels, reduction="none").topk(count).values.sum(), count)


def contrast(outputs):
    return (F.normalize(outputs) @ F.normalize(outputs).T).logsumexp(1).sum()


def late(outputs, labels, step):
    terms = {"class": Mean(F.cross_entropy(outputs, labels, reduction="sum"), len(labels))}
    return terms | ({"contrast": Mean(contrast(outputs), len(labels))} if step >= 2 else {})


def ramp(outputs, labels, step):
    return Mean(
        F.cross_entropy(outputs, labels, reduction="sum") + max(step - 1, 0) / 10 * contrast(outputs), len(labels)
    )


def mixup(model, images, labels, _):
    share = np.random.beta(2, 2) if random.random() < 0.5 else 1.0
    outputs = model(share * images + (1 - share) * images.roll(1, 0))
    losses = (F.cross_entropy(outputs, each, reduction="sum") for each in (labels, labels.roll(1)))
    return Mean(share * next(losses) + (1 - share) * next(losses), len(labels))


def chained(model, images, labels, _):
    first = model(images)
    return F.cross_entropy(model(images * first.mean(0).view(3, 1, 1)), labels) + first.std()


def with_teacher(model, images, labels, _):
    with torch.no_grad():
        target = model(images.flip(2)).softmax(0)
    return F.mse_loss(model(torch.cat([images, -images])).mul_(2)[: len(images)], target)


COUPLED = {
    "InfoNCE": lambda model, images, labels, _: info_nce(model, images, labels),
    "batch Dice": dice,
    "top-k": hardest,
    "top-k of what there is": at_most_eight,
    "a term that comes later": lambda model, images, labels, step: late(model(images), labels, step),
    "a weight that starts at 0": lambda model, images, labels, step: ramp(model(images), labels, step),
    "mixup": mixup,
    "one call's result in the next": chained,
    "a teacher, two views and a change in place": with_teacher,
}


@each_middle
@pytest.mark.parametrize("loss_fn", COUPLED.values(), ids=COUPLED)
def test_the_network_is_cut_and_the_loss_runs_once(loss_fn, middle):
    rows = []

    def build():
        model = small(*middle())
        rows.clear()
        model[0].register_forward_pre_hook(lambda _, inputs: rows.append((model, len(inputs[0]))))
        return model, loss_fn

    plan, said = assert_same_training(build, steps=3)
    assert (plan.network, plan.micro_batch, said) == ([""], 3, "")
    by_model = {model: max(count for other, count in rows if other is model) for model, _ in rows}
    assert sorted(by_model.values())[0] == 3


@pytest.mark.parametrize("strategy", ["rebuild", "recompute", "offload", "page"])
@each_middle
def test_a_cut_network_takes_every_strategy(middle, strategy):
    def build():
        blocks = (nn.Sequential(nn.Conv2d(8, 8, 1), *middle(), nn.Conv2d(8, 8, 1)) for _ in range(6))
        return small(nn.Upsample(scale_factor=4), *blocks), dice

    plan, _ = assert_same_training(build, strategy=strategy, micro_batch=8)
    assert (plan.strategy, plan.network) == (strategy, [""])


def test_mixup_survives_micro_batches_of_one():
    assert assert_same_training(lambda: (small(), mixup), steps=4, micro_batch=1)[0].micro_batch == 1


def test_parts_of_a_model_are_cut_and_their_outputs_keep_their_form():
    class Heads(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(nn.Linear(3, 3) for _ in "ab")

        def forward(self, x, *, gain):
            return {"scores": [layer(x) * gain for layer in self.layers], "best": x.argmax(1), "none": None}

    def loss_fn(model, images, labels, _):
        found = model["heads"](model["body"](images), gain=2.0)
        return contrast(found["scores"][0]) + F.cross_entropy(found["scores"][0], found["best"])

    plan, _ = assert_same_training(lambda: (nn.ModuleDict({"body": small(), "heads": Heads()}).double(), loss_fn))
    assert plan.network == ["body", "heads"]


def own(loss_fn):
    return lambda: (OwnLoss(small(), loss_fn), lambda model, *batch: model(*batch))


def test_a_model_that_computes_its_own_mean_is_cut_with_it():
    plan, said = assert_same_training(own(lambda model, images, labels, _: classify(model, images, labels)))
    assert (plan.network, plan.micro_batch, said) == ([], 3, "")


@pytest.mark.parametrize("kind", list(COUPLED)[:7])
def test_a_model_that_computes_a_coupled_loss_is_left_uncut(kind):
    plan, said = assert_same_training(own(COUPLED[kind]), steps=3)
    assert plan.micro_batch == BATCH
    assert "left uncut" in said


class Bank:
    def __init__(self):
        self.entries = []


BANKS = {
    "list": (list, lambda bank: bank),
    "deque": (lambda: deque(maxlen=2), lambda bank: bank),
    "dict": (lambda: {"keys": [], "other": 1}, lambda bank: bank["keys"]),
    "object": (Bank, lambda bank: bank.entries),
    "namespace": (lambda: SimpleNamespace(entries=[]), lambda bank: bank.entries),
}


@pytest.mark.parametrize("micro_batch", [None, 3])
@pytest.mark.parametrize("place", ["the model, in the loss", "the model, in forward", "a closure"])
@pytest.mark.parametrize("kind", BANKS)
def test_a_memory_bank_sees_each_batch_once(kind, place, micro_batch):
    (make, entries_of), banks = BANKS[kind], {}

    class Remembering(nn.Sequential):
        def forward(self, x):
            outputs = super().forward(x)
            if "forward" in place:
                entries_of(self.bank).append(outputs.detach())
            return outputs

    def build():
        model, bank = Remembering(*small()), make()
        model.bank = None if "closure" in place else bank
        banks[id(model)] = lambda: dict(enumerate(entries_of(bank)))

        def loss_fn(model, images, labels, _):
            negatives, outputs = list(entries_of(bank)), model(images)
            if "forward" not in place:
                entries_of(bank).append(outputs.detach())
            return Mean(outputs.square().sum() + sum((outputs @ each.T).exp().sum() for each in negatives), len(images))

        return model, loss_fn

    plan, _ = assert_same_training(build, 3, lambda model: banks[id(model)](), micro_batch=micro_batch)
    assert plan.micro_batch == (3 if micro_batch and "forward" not in place else BATCH)


GENERATORS = {
    "torch": (lambda: torch.Generator().manual_seed(5), lambda each, x: torch.rand(x.shape, generator=each)),
    "Python": (lambda: random.Random(5), lambda each, _: each.random()),
    "NumPy": (lambda: np.random.default_rng(5), lambda each, _: each.random()),
    "RandomState": (lambda: np.random.RandomState(5), lambda each, _: each.rand()),
}


@pytest.mark.parametrize("micro_batch", [None, 3])
@pytest.mark.parametrize("kind", GENERATORS)
def test_a_models_own_generator_moves_as_in_the_plain_step(kind, micro_batch):
    make, draw = GENERATORS[kind]

    class Noise(nn.Module):
        def forward(self, x):
            return x * draw(self.generator, x)

    def build():
        model = small(Noise())
        model[1].generator = make()
        return model, dice

    plan, _ = assert_same_training(build, micro_batch=micro_batch)
    assert plan.micro_batch == (3 if micro_batch and kind == "torch" else BATCH)


@each_middle
@pytest.mark.parametrize("first_step", [0, 2])
@pytest.mark.parametrize("way", ["on self", "by a hook"])
def test_features_that_the_model_does_not_return(way, first_step, middle):
    class Keeping(nn.Identity):
        is_on = False

        def forward(self, x):
            if self.is_on:
                self.features = x
            return x

    def build():
        model, captured = small(*middle(), Keeping()), {}

        def capture(features):
            captured.update({"features": features} if way == "by a hook" else {})

        def loss_fn(model, images, labels, step):
            if step < first_step:
                return classify(model, images, labels)
            model[-4].is_on = way == "on self"
            with model[-4].register_forward_hook(lambda *call: capture(call[2])):
                outputs = model(images)
            features = model[-4].features if way == "on self" else captured["features"]
            return Mean(outputs.square().sum() + features.square().sum(), len(images))

        return model, loss_fn

    plan, said = assert_same_training(build, steps=3)
    assert plan.micro_batch == BATCH
    assert "left uncut" in said


def test_a_table_that_the_model_makes_once_does_not_stop_cutting():
    class Table(nn.Module):
        table = None

        def forward(self, x):
            self.table = torch.arange(x.shape[-1]) if self.table is None else self.table
            return x + self.table

    assert assert_same_training(lambda: (small(Table()), dice))[0].network == [""]


class Gain(nn.Module):
    gain, share = 1.0, 0.0

    def forward(self, x):
        return (x * self.gain + self.share * x.flip(0)).tanh()


def test_a_call_is_run_again_as_it_was_made():
    def loss_fn(model, images, labels, _):
        model[1].gain = 2.0
        first = model(images)
        model[1].gain = 3.0
        return (first * model(images)).mean()

    assert assert_same_training(lambda: (small(Gain()), loss_fn))[0].network == [""]


def test_a_loss_that_differentiates_the_model_is_cut_with_it():
    def loss_fn(model, images, labels, _):
        (slope,) = torch.autograd.grad(model(images.requires_grad_()).sum(), images, create_graph=True)
        return Mean(slope.square().sum(), len(images))

    plan, _ = assert_same_training(lambda: (small(Gain()), loss_fn))
    assert (plan.network, plan.micro_batch) == ([], 3)


def test_mixing_inside_the_model_that_starts_later():
    def loss_fn(model, images, labels, step):
        model[1].share = step // 2 / 10
        return dice(model, images, labels, step)

    assert assert_same_training(lambda: (small(Gain()), loss_fn), steps=3)[0].micro_batch == BATCH


@each_middle
@pytest.mark.parametrize("way", ["a number on self", "weight_norm", "a hook inside the loss"])
def test_a_gradient_that_does_not_come_through_the_outputs(way, middle):
    class Penalised(nn.Conv2d):
        def forward(self, x):
            self.penalty = self.weight.square().sum() if way == "a number on self" else 0
            return super().forward(x)

    def loss_fn(model, images, labels, step):
        sums = []
        with model[-4].register_forward_hook(lambda *call: sums.append(call[2].sum() if "hook" in way else 0)):
            loss = dice(model, images, labels, step)
        weight = model[1].weight.square().sum() if way == "weight_norm" else 0
        return loss + step * (model[1].penalty + weight + sums[-1])

    def build():
        layer = Penalised(8, 8, 1).double()
        return small(nn.utils.weight_norm(layer) if way == "weight_norm" else layer, *middle()), loss_fn

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        assert_same_training(build, steps=3)


@each_middle
def test_outputs_that_are_detached_or_complex(middle):
    def loss_fn(model, images, labels, _):
        spectrum, key = model(images)
        assert not key.requires_grad
        return (spectrum.abs() * key).std()

    def build():
        return nn.Sequential(*small(*middle()), Function(lambda x: (torch.fft.fft(x), x.detach()))), loss_fn

    assert assert_same_training(build)[0].network == [""]


@pytest.mark.parametrize("micro_batch", [None, 3])
@pytest.mark.parametrize("in_place", [False, True])
def test_a_teacher_and_a_centre_move_once_per_step(in_place, micro_batch):
    criteria = {}

    class Distilling(nn.Module):
        def __init__(self):
            super().__init__()
            self.teacher = small().requires_grad_(False)
            self.register_buffer("centre", torch.zeros(3).double())

        def forward(self, model, images, labels, step):
            for own, other in zip(self.teacher.parameters(), model.parameters(), strict=True):
                own.data.lerp_(other.data * 2, 0.5) if in_place else setattr(own, "data", own.lerp(other.data * 2, 0.5))
            # The step that first draws is undone and taken again.
            model[1].p, target = step // 2 / 4, self.teacher(images)
            self.centre = self.centre.lerp(target.mean(0), 0.5)
            return F.mse_loss(model(images), target - self.centre)

    def build():
        return (model := small(nn.Dropout())), criteria.setdefault(model, Distilling())

    assert_same_training(build, 3, lambda model: criteria[model].state_dict(), micro_batch=micro_batch)


def attention(batch_first):
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.3, batch_first=batch_first)
    there, back = ((0, 2, 1), (0, 2, 1)) if batch_first else ((2, 0, 1), (1, 2, 0))
    return [
        Function(lambda x: x.flatten(2).permute(there)),
        layer,
        Function(lambda x: x.permute(back).unflatten(2, (8, 8))),
    ]


RANDOM = {
    "dropout": lambda: [nn.Dropout(), nn.Dropout2d()],
    "dropout between norms": lambda: [nn.Dropout(), nn.BatchNorm2d(8), nn.Dropout(), nn.BatchNorm2d(8)],
    "channels last": lambda: [Function(lambda x: x.contiguous(memory_format=torch.channels_last)), nn.Dropout()],
    "stochastic depth": lambda: [
        torchvision.ops.StochasticDepth(0.5, "row"),
        torchvision.ops.StochasticDepth(0.1, "batch"),
    ],
    "attention": lambda: attention(True),
    "attention with the sequence first": lambda: attention(False),
    "noise": lambda: [Function(lambda x: x + torch.randn_like(x) * torch.rand(len(x), 1, 1, 1) * torch.rand(1))],
    "CUDA's dropout": lambda: [Function(lambda x: torch.native_dropout(x, 0.5, True)[0])],
}


@pytest.mark.parametrize("cuts_loss", [False, True])
@pytest.mark.parametrize("micro_batch", [1, 5])
@pytest.mark.parametrize("kind", RANDOM)
def test_a_cut_batch_draws_what_the_plain_step_draws(kind, micro_batch, cuts_loss):
    def build():
        model = small(*RANDOM[kind]())
        if cuts_loss:
            return OwnLoss(model, classify), lambda model, images, labels, _: model(images, labels)
        return model, dice

    plan, said = assert_same_training(build, micro_batch=micro_batch)
    assert (plan.micro_batch, bool(plan.network), said) == (micro_batch, not cuts_loss, "")


def test_checkpointed_blocks_draw_the_same_again():
    def build():
        return small(*(nn.Sequential(nn.Conv2d(8, 8, 1), nn.Dropout(), nn.Conv2d(8, 8, 1)) for _ in range(6))), dice

    plan, said = assert_same_training(build, strategy="recompute")
    assert (bool(plan.recomputed), plan.network, said) == (True, [""], "")


def test_dropout_that_starts_later_is_keyed_too():
    def loss_fn(model, images, labels, step):
        model[1].p = step / 4
        return dice(model, images, labels, step)

    assert assert_same_training(lambda: (small(nn.Dropout(0)), loss_fn), steps=3)[0].network == [""]


def test_a_draw_that_cannot_be_keyed_is_named():
    step = Step(small(nn.RReLU()), classify, micro_batch=3)
    with pytest.warns(UserWarning, match="draw other numbers in micro-batches|left uncut"):
        step(*batch_of(0))
    model = small(Function(lambda x: torch.stack([F.dropout(image) for image in x])))
    with pytest.warns(UserWarning, match="cannot be keyed by image, because their number depends on the images"):
        Step(model, classify, micro_batch=3)(*batch_of(0))


@pytest.mark.filterwarnings("error:anybatch")
@pytest.mark.parametrize("cuts_loss", [False, True])
@pytest.mark.parametrize("seed", range(2))
def test_rounding_raises_no_alarm_in_resnet(seed, cuts_loss):
    torch.manual_seed(seed)
    model, batch = torchvision.models.resnet18(), (torch.randn(4, 3, 96, 96), torch.arange(4))
    step = (
        Step(OwnLoss(model, classify), OwnLoss.__call__, micro_batch=2)
        if cuts_loss
        else Step(model, classify, micro_batch=2)
    )
    step(*batch)
    assert step.plan.micro_batch == 2


@pytest.mark.filterwarnings("error:anybatch")
@pytest.mark.parametrize("cuts_loss", [False, True])
def test_rounding_raises_no_alarm_in_a_fresh_yolo11(cuts_loss):
    pytest.importorskip("anybatch.models.yolo")
    tasks = pytest.importorskip("ultralytics.nn.tasks")
    torch.manual_seed(0)
    model = tasks.DetectionModel("yolo11n.yaml", nc=3, verbose=False).train()

    def loss_fn(model, images):
        outputs = model(images)
        return Mean(outputs["boxes"].square().sum() + outputs["scores"].square().sum(), len(images))

    step = (
        Step(OwnLoss(model, loss_fn), OwnLoss.__call__, micro_batch=2)
        if cuts_loss
        else Step(model, loss_fn, micro_batch=2)
    )
    step(torch.rand(4, 3, 96, 96))
    assert step.plan.micro_batch == 2


def test_another_threads_draws_raise_no_alarm():
    model, done = small(nn.BatchNorm2d(8)), threading.Event()
    reference = copy.deepcopy(model)

    def other():
        step = Step(small(nn.Dropout()), classify)
        while not done.is_set():
            step(torch.randn(4, 3, 8, 8).double(), torch.arange(4) % 3)

    (thread := threading.Thread(target=other)).start()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            step = Step(model, classify, micro_batch=3)
            for number in range(3):
                step(*batch_of(number))
                value_of(classify(reference, *batch_of(number))).backward()
    finally:
        done.set()
        thread.join()
    assert step.plan.micro_batch == 3
    assert_same_step(model, reference)
