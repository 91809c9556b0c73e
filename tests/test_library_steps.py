"""Every YOLO generation and DETR family: its library's own step, and the same step on any placement."""

import copy
from contextlib import nullcontext

import pytest
import torch
import transformers
from anybatch._ultralytics import ultralytics
from anybatch.models.hf.draws import KeyedDraws
from anybatch.models.yolo import attention
from anybatch.step.core.precision import computing_at, keeping_float64
from anybatch.step.core.terms import values_of
from hub_models import HUB_MODELS
from library_models import MODELS, OBJECTS, YOLOS, detector_of, labelled, step
from support import ROOT, assert_same_step, gradients_of, python, randn, relative_error
from test_exactness import CPU, HEIGHT, WIDTH
from test_ranks import TORCHRUN
from torch.nn import functional as F
from torchvision.ops import box_convert


def as_fractions(target):
    return box_convert(target.boxes, "xyxy", "cxcywh") / target.boxes.new_tensor(target.size * 2)


def ultralytics_batch(images, targets):
    """As its loader makes one: objects from the largest mask to the smallest, each drawn over the earlier ones."""
    rows, grids, classes = [], [], []
    for index, target in enumerate(targets):
        whole = torch.tensor([[0, 0, WIDTH, WIDTH]]).expand(len(target.labels), 4)
        masks = target.masks.crop(whole, WIDTH // 4)[:, : HEIGHT // 4].bool()
        grid, semantic = torch.zeros(2, HEIGHT // 4, WIDTH // 4)
        for place, own in enumerate(masks.sum((1, 2)).argsort(descending=True, stable=True), 1):
            grid[masks[own]], semantic[masks[own]] = place, float(target.labels[own])
            rows.append([index, target.labels[own], *as_fractions(target)[own]])
        grids.append(grid)
        classes.append(semantic)
    owners, labels, boxes = torch.tensor(rows, dtype=torch.float64).view(-1, 6).split([1, 1, 4], dim=1)
    batch = {"img": images, "batch_idx": owners[:, 0], "cls": labels, "bboxes": boxes}
    return batch | {"masks": torch.stack(grids), "sem_masks": torch.stack(classes)}


@pytest.mark.parametrize(
    ("name", "objects"),
    [*((name, (1, 0, 1, 1) if "seg" in name else OBJECTS) for name in YOLOS), ("yolo26n-seg", (0,) * 4)],
)
def test_the_step_is_ultralytics_own(name, objects):
    assert_as_ultralytics(name, objects)


def assert_as_ultralytics(name, objects, epoch=2):
    ours = detector_of(name)
    ours.set_schedule_position(epoch, 5)
    theirs = copy.deepcopy(ours.network)
    attention.restore(theirs)
    found = sum(step(ours, objects=objects).values())
    # By itself, its mask loss rounds to float32, and its semantic term does not run in float64.
    with computing_at("fp64", CPU.torch), keeping_float64() if "seg" in name else nullcontext():
        theirs.criterion = theirs.init_criterion()
        for _ in range(epoch * isinstance(theirs.criterion, ultralytics("utils.loss").E2ELoss)):
            theirs.criterion.update()
        wanted = theirs(ultralytics_batch(*labelled(ours, objects)))[0].sum() / len(objects)
        wanted.backward()
    assert found.item() == pytest.approx(wanted.item(), rel=1e-9)
    assert_same_step(ours.network, theirs)


@pytest.mark.parametrize("name", ["yolo11n-seg", "yolo26n-seg"])
def test_overlapping_masks_are_as_in_ultralytics(name, monkeypatch):
    # One object of each image has no mask, which Ultralytics would train as an empty one.
    with pytest.raises(AssertionError):
        assert_as_ultralytics(name, OBJECTS)
    monkeypatch.setattr("anybatch.Masks.present", property(lambda masks: torch.ones(len(masks), dtype=torch.bool)))
    assert_as_ultralytics(name, OBJECTS)


@pytest.mark.parametrize("name", HUB_MODELS)
def test_the_step_is_transformers_own(name):
    ours = detector_of(name, draws=False)
    theirs = copy.deepcopy(ours.network)
    del theirs._loss_function
    images, targets = labelled(ours)
    processor = getattr(transformers, f"{ours.kind.processor}ImageProcessor")
    if processor.do_normalize:
        mean, deviation = (
            images.new_tensor(each)[:, None, None] for each in (processor.image_mean, processor.image_std)
        )
        images = (images - mean) / deviation
    mask = torch.zeros(len(images), HEIGHT, WIDTH, dtype=torch.long)
    for own, target in zip(mask, targets, strict=True):
        own[: target.size[1], : target.size[0]] = 1
    labels = [{"class_labels": each.labels, "boxes": as_fractions(each)} for each in targets]
    # D-FINE's loss does not run in float64 by itself, and RF-DETR rounds its position embeddings.
    with computing_at("fp64", CPU.torch), keeping_float64() if name in ("d_fine", "rf_detr") else nullcontext():
        (wanted := theirs(pixel_values=images * mask[:, None], pixel_mask=mask, labels=labels).loss).backward()
    terms = step(ours, micro_batch=3)
    assert all(value > 0 for value in terms.values())
    assert sum(terms.values()).item() == pytest.approx(wanted.item(), rel=1e-9)
    assert_same_step(ours.network, theirs)


@pytest.mark.parametrize("name", MODELS)
def test_every_placement_gives_one_step(name):
    step(whole := detector_of(name))
    for placement in ({"rebuild": True}, {"micro_batch": 1}, {"micro_batch": 3, "rebuild": True, "offload": True}):
        step(other := detector_of(name), **placement)
        assert_same_step(other.network, whole.network)
    if name in HUB_MODELS:
        step(undrawn := detector_of(name, draws=False))
        assert relative_error(gradients_of(undrawn.network), gradients_of(whole.network)) > 1e-3


def test_keyed_dropout_is_dropout():
    queries, keys, values = randn(3, 2, 2, 50, 8)
    mask, generators = randn(50, 50) > -1, [torch.Generator().manual_seed(key) for key in (1, 2)]
    with KeyedDraws(generators):
        dropped = F.dropout(torch.ones(2, 20_000), 0.25)
        hardly = F.scaled_dot_product_attention(queries, keys, values, attn_mask=mask, dropout_p=1e-12, scale=0.3)
    assert dropped.unique().tolist() == pytest.approx([0, 4 / 3])
    assert dropped.mean(dim=1).tolist() == pytest.approx([1, 1], abs=0.02)
    assert not dropped[0].equal(dropped[1])
    torch.testing.assert_close(hardly, F.scaled_dot_product_attention(queries, keys, values, mask, scale=0.3))


@pytest.mark.parametrize("name", ["yolo26n-seg", "detr", "d_fine", "rf_detr"])
def test_a_group_without_objects(name):
    step(whole := detector_of(name), objects=(0,) * 4)
    step(cut := detector_of(name), 3, objects=(0,) * 4)
    assert_same_step(cut.network, whole.network)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("name", ["yolo26n-seg", "detr", "d_fine"])
def test_half_precision_gives_nearly_the_same_loss(name, precision):
    wanted, (images, targets) = sum(step(detector_of(name, draws=False)).values()), labelled(detector_of(name))
    targets = [each._replace(boxes=each.boxes.float()) for each in targets]
    with computing_at(precision, CPU.torch):
        terms = detector_of(name, draws=False).float().loss(images.float(), targets)
    assert sum(values_of(terms).values()).item() == pytest.approx(wanted.item(), rel=0.1)


def test_two_workers_give_one_step(tmp_path):
    script = ROOT / "tests" / "library_models.py"
    done = python(*TORCHRUN, "--nproc-per-node=2", script, tmp_path, seconds=600)
    assert sorted(each.name for each in tmp_path.iterdir()) == ["0", "1"], done.out + done.err
