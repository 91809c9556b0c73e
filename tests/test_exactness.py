"""Every way to run a step gives the reference step's gradient and running statistics."""

import copy
import functools
import random

import pytest
import references
import torch
from anybatch import Masks, _engine, models
from anybatch.models.base.detector import Target
from anybatch.step.core.precision import computing_at, weight_type
from anybatch.step.devices import Device
from anybatch.step.state.gradients import Gradients
from anybatch.step.strategies.runner import Runner
from support import MIXES, assert_same_step, gradients_of, plan_of, relative_error, statistics_of
from torch.nn import functional as F
from trained import scaled

CPU = Device(torch.device("cpu"))
WIDTH, HEIGHT = 96, 64
RCNN = {
    "anchor_scale": 0.5,
    "freeze_at": 1,
    "rpn_regions": 32,
    "rpn_positive_fraction": 0.5,
    "rpn_negative_iou": 0.3,
    "rpn_positive_iou": 0.7,
    "rpn_nms_iou": 0.7,
    "rpn_candidates": 20,
    # Fewer than `roi_regions`, so the second stage's count varies with the image and cannot be guessed.
    "proposals": 12,
    "roi_regions": 16,
    "roi_positive_fraction": 0.25,
    "roi_positive_iou": 0.5,
}
FAMILIES = {
    "yolo": (
        {"model": "yolov8n", "loss": {"box": 7.5, "cls": 0.5, "dfl": 1.5}},
        references.yolo_loss,
        ["model.0", "model.2", "model.9", "model.15", "model.22.cv2.0"],
    ),
    "ssd": (
        {"model": "ssd-mobilenet", "loss": {"box": 1, "cls": 1, "match_iou": 0.5, "neg_pos_ratio": 3}},
        references.ssd_loss,
        ["base_net.0", "base_net.1", "base_net.11", "extras.0"],
    ),
    "rcnn": (
        {"model": "faster-rcnn", "backbone": "resnet10t", "weights": "none", "rcnn": RCNN},
        references.rcnn_loss,
        ["backbone.bottom_up.layer1", "backbone.bottom_up.layer3.0", "roi_heads.box_head"],
    ),
    "mask-rcnn": (
        {"model": "mask-rcnn", "backbone": "resnet10t", "weights": "none", "rcnn": RCNN},
        references.rcnn_loss,
        ["backbone.bottom_up.layer1", "roi_heads.mask_head"],
    ),
}


@functools.cache
def _built(family):
    with computing_at("fp64", CPU.torch):
        torch.manual_seed(0)
        return models.build({"classes": "abc", **FAMILIES[family][0]})


def detector_of(family, precision="fp64", frozen_norms=False):
    detector = copy.deepcopy(_built(family))
    detector.network.to(weight_type(precision)).train()
    norms = [module for module in detector.network.modules() if isinstance(module, torch.nn.BatchNorm2d)]
    if frozen_norms and norms:
        # With fresh statistics the activations would vanish, and the backbone's gradient with them.
        for norm in norms:
            norm.momentum = 1.0
        with torch.no_grad():
            detector.network(batch_of((0, 0, 0), precision)[0] / 255)
        for norm in norms:
            norm.eval()
    return detector


def batch_of(objects, precision="fp64"):
    generator, dtype = torch.Generator().manual_seed(1), weight_type(precision)
    images = torch.randint(256, (len(objects), 3, HEIGHT, WIDTH), generator=generator).to(dtype)
    targets = []
    for key, count in enumerate(objects):
        corner, size = torch.rand(2, count, 2, generator=generator, dtype=torch.float32).to(dtype)
        boxes = torch.cat([corner * 25, corner * 25 + 14 + size * 24], dim=1)
        # Each image's second object has no mask.
        rings = [[box[[0, 1, 2, 1, 0, 3]].tolist()] if at != 1 else [] for at, box in enumerate(boxes)]
        labels, masks = torch.randint(3, (count,), generator=generator), Masks(_engine.Masks(rings, WIDTH, HEIGHT))
        targets.append(Target(boxes, labels, (WIDTH - 3 * key, HEIGHT), key, masks))
    return images, targets


def reference(family, objects, group=None, precision="fp64", frozen_norms=False, order=slice(None)):
    """Each group on a model of its own, averaged by size, as under DistributedDataParallel."""
    images, targets = batch_of(objects, precision)
    indices = list(range(len(objects)))[order]
    group, mean = group or len(objects), detector_of(family, precision, frozen_norms).network
    totals = {name: torch.zeros_like(each) for name, each in mean.named_buffers() if "running" in name}
    for start in range(0, len(objects), group):
        detector, chosen = detector_of(family, precision, frozen_norms), indices[start : start + group]
        with computing_at(precision, CPU.torch):
            loss = FAMILIES[family][1](detector, images[chosen], [targets[at] for at in chosen])
        share = len(chosen) / len(objects)
        (loss * share).backward()
        for own, shared in zip(detector.network.parameters(), mean.parameters(), strict=True):
            if own.grad is not None:
                shared.grad = own.grad if shared.grad is None else shared.grad + own.grad
        for name, buffer in detector.network.named_buffers():
            mean.get_buffer(name).copy_(totals[name].add_(buffer * share) if name in totals else buffer)
    return mean


def run(family, objects, micro_batch, *, group=None, precision="fp64", frozen_norms=False, **strategies):
    detector, (images, targets) = detector_of(family, precision, frozen_norms), batch_of(objects, precision)
    group = group or len(objects)
    syncs = "rcnn" not in family and not frozen_norms and micro_batch < group
    plan = plan_of(group, micro_batch, syncs, FAMILIES[family][2], **strategies)

    def loss(start, stop):
        return detector.loss(scaled(detector, images[start:stop]), targets[start:stop])

    with computing_at(precision, CPU.torch):
        (runner := Runner(detector.network, CPU)).backward(loss, len(objects), plan, Gradients((), complete=False))
    assert (runner.moved_bytes > 0) == bool(strategies.get("page") or strategies.get("offload"))
    return detector.network


SOME_EMPTY, ALL_EMPTY = (2, 0, 5, 1), (0, 0, 0, 0)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("objects", [SOME_EMPTY, ALL_EMPTY])
def test_paged_micro_batches(family, objects):
    wanted = reference(family, objects)
    for micro_batch in (1, 3):
        assert_same_step(run(family, objects, micro_batch, page=True), wanted)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_mix(family):
    wanted = reference(family, SOME_EMPTY)
    for mix in MIXES:
        assert_same_step(run(family, SOME_EMPTY, 4, **mix), wanted)
    assert_same_step(run(family, SOME_EMPTY, 3, rebuild=True, recompute=True, offload=True), wanted)
    assert_same_step(run(family, SOME_EMPTY, 3, rebuild=True, recompute=True, page=True), wanted)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("objects", [(0, 3, 1), (0, 0, 0)])
def test_split(family, objects):
    wanted = reference(family, objects, frozen_norms=True)
    assert_same_step(run(family, objects, 1, frozen_norms=True), wanted)


@pytest.mark.parametrize("seed", [seed for seed in range(16) if seed % 4 < 3 or seed == 3])
def test_random_sizes(seed):
    chance, family = random.Random(seed), list(FAMILIES)[seed % 4]
    objects = [chance.randrange(4) for _ in range(chance.randint(2, 7))]
    group = chance.randint(2, len(objects))
    shared = {"group": group, "frozen_norms": chance.random() < 0.3}
    mix = {
        "recompute": seed // 4 % 2,
        "rebuild": chance.random() < 0.5,
        chance.choice(["page", "offload"]): seed % 3 > 0,
    }
    found = run(family, objects, chance.randint(1, group), **mix, **shared)
    assert_same_step(found, reference(family, objects, **shared))


@pytest.fixture
def _smooth(monkeypatch):
    """One activation that rounds to the other side of a ReLU's zero moves SSD's float32 gradient by 6e-3, in the plain
    step too. A smooth function leaves only the arithmetic to be judged."""
    monkeypatch.setattr(F, "relu", F.silu)
    monkeypatch.setattr(torch.Tensor, "relu_", functools.partialmethod(F.silu, inplace=True))


@pytest.mark.usefixtures("_smooth")
@pytest.mark.parametrize("family", FAMILIES)
def test_float32(family):
    wanted = reference(family, SOME_EMPTY, precision="fp32")
    reversed_order = reference(family, SOME_EMPTY, precision="fp32", order=slice(None, None, -1))
    noise = relative_error(gradients_of(reversed_order), gradients_of(wanted))
    found = run(family, SOME_EMPTY, 1, recompute=True, page=True, precision="fp32")
    assert_same_step(found, wanted, max(1e-3, 10 * noise))


@pytest.mark.usefixtures("_smooth")
@pytest.mark.parametrize("family", ["yolo", "ssd", "rcnn"])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision(family, precision, monkeypatch):
    # Two negatives that tie in half precision move SSD's gradient by 0.26, in the plain step too. So all are mined.
    monkeypatch.setattr(references, "NEGATIVES_PER_POSITIVE", 1000)
    monkeypatch.setattr(_built("ssd"), "_neg_pos_ratio", 1000)
    objects, mix = (2, 1, 3), {"rebuild": True, "recompute": True, "precision": precision}
    exact, plain = reference(family, objects), reference(family, objects, precision=precision)
    assert_same_step(run(family, objects, 3, offload=True, **mix), plain, 1e-6)

    def errors(network):
        return [relative_error(of(network), of(exact)) for of in (gradients_of, lambda each: statistics_of(each)[0])]

    cut = run(family, objects, 2, page=True, **mix)
    if family == "rcnn":
        # Without live BatchNorm, cutting hardly changes the rounding.
        assert_same_step(cut, plain, 8e-3 if precision == "bf16" else 1e-3)
        return
    accumulated = reference(family, objects, group=2, precision=precision)
    for found, rounding, wrong in zip(errors(cut), errors(plain), errors(accumulated), strict=True):
        assert found <= 1.5 * rounding < wrong / 2


def test_the_same_plan_gives_the_same_bits():
    first, second = (run("yolo", SOME_EMPTY, 1, page=True, precision="fp32") for _ in range(2))
    assert_same_step(first, second, tolerance=0)


@pytest.mark.parametrize("family", ["yolo", "ssd"])
def test_accumulation_would_fail_these_tests(family):
    accumulated, wanted = reference(family, SOME_EMPTY, group=2), reference(family, SOME_EMPTY)
    assert relative_error(gradients_of(accumulated), gradients_of(wanted)) > 0.1
    assert relative_error(statistics_of(accumulated)[1], statistics_of(wanted)[1]) > 1e-6
