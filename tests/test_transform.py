"""A user's own augmentation, against scenes whose pixels hold their truth."""

import random
import signal
import subprocess
import sys
import time

import albumentations as A
import anybatch
import numpy as np
import oracle
import pytest
import torch
from support import command, write_scenes

pytestmark = pytest.mark.filterwarnings("ignore:split-overlap")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return oracle.write(tmp_path_factory.mktemp("oracle"), range(12), shapes=["rectangle"])


def images_of(data, **keywords):
    """Each image without its padding, with its boxes, labels and masks."""
    for batch in anybatch.Loader(data, **{"batch": 4, "masks": True, "shuffle": False, **keywords}):
        for index, (width, height) in enumerate(batch.sizes):
            masks = batch.masks[index].dense()[:, :height, :width].bool()
            yield batch.images[index, :, :height, :width], batch.boxes[index], batch.labels[index], masks


def assert_truthful(pixels, boxes, labels, masks):
    shown, classes, shown_masks = oracle.read(pixels)
    assert masks.equal(shown_masks)
    assert labels.equal(classes)
    assert torch.allclose(boxes, shown, atol=0.01)


@pytest.mark.parametrize("fields", [None, ["class_labels"]])
@pytest.mark.parametrize("box_format", ["pascal_voc", "coco", "yolo", "albumentations"])
def test_boxes_and_masks_follow_a_pipeline_of_any_box_format(data, box_format, fields):
    steps = [A.HorizontalFlip(p=1), A.VerticalFlip(), A.Affine(translate_px={"x": 40, "y": 0}, p=1)]
    moved = list(images_of(data, transform=A.Compose(steps, A.BboxParams(box_format, fields, min_area=1))))
    for image in moved:
        assert_truthful(*image)
    assert 0 < sum(len(each[1]) for each in moved) < sum(len(each[1]) for each in images_of(data))


def test_each_step_of_a_pipeline_has_draws_of_its_own(data):
    flips = A.Compose([A.HorizontalFlip(), A.VerticalFlip()], A.BboxParams("yolo"))
    ways, seen = [[], [1], [2], [1, 2]], set()
    for seed in range(3):
        for (before, *_), (after, *_) in zip(images_of(data), images_of(data, transform=flips, seed=seed), strict=True):
            seen |= {number for number, axes in enumerate(ways) if before.flip(axes).equal(after)}
    assert len(seen) == 4


def mirrored(image, bboxes, labels, masks):
    width = image.shape[1]
    bboxes[:, [0, 2]] = width - bboxes[:, [2, 0]]
    return {"image": image[:, ::-1], "bboxes": bboxes, "labels": labels, "masks": masks[:, :, ::-1]}


def test_a_function_moves_objects_and_a_colour_transform_leaves_them(data):
    plain = list(images_of(data))
    for before, after in zip(plain, images_of(data, transform=mirrored), strict=True):
        assert_truthful(*after)
        assert after[0].equal(before[0].flip(2))
    flips = {"image": lambda image, **_: image[:, ::-1].copy(), "mask": lambda mask, **_: mask[:, ::-1].copy()}
    flips["bboxes"] = lambda boxes, **_: np.column_stack([1 - boxes[:, 2], boxes[:, 1], 1 - boxes[:, 0], boxes[:, 3:]])
    with pytest.warns(UserWarning, match="lambda"):
        own_step = A.Lambda(**flips)
    for after in images_of(data, transform=A.Compose([own_step], A.BboxParams("coco"))):
        assert_truthful(*after)
    for inverting in (A.InvertImg(p=1), lambda image: {"image": 255 - image}):
        for before, after in zip(plain, images_of(data, transform=inverting), strict=True):
            assert all(map(torch.equal, (255 - before[0], *before[1:]), after))


def noisy(image):
    return {"image": image + np.uint8(np.random.randint(50) + random.randrange(50) + torch.randint(50, ()).item())}


@pytest.mark.parametrize("transform", [noisy, A.Compose([A.GaussNoise(), A.OneOf([A.Blur(), A.RandomGamma()])])])
def test_an_image_gets_the_same_draws_on_any_rank(data, transform):
    def pixels(**placement):
        return {each[0].numpy().tobytes() for each in images_of(data, transform=transform, **placement)}

    state = random.getstate()
    assert pixels() == pixels(rank=0, world_size=2) | pixels(rank=1, world_size=2) != pixels(seed=1)
    assert random.getstate() == state


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (A.Compose([A.OneOf([A.HorizontalFlip()])]), "HorizontalFlip, which may move objects, and no bbox_params"),
        (A.Compose([A.Normalize()]), "leave out Normalize"),
        (A.Compose([A.Resize(20, 20)], A.BboxParams("coco")), r"shape from .* to \(20, 20, 3\)"),
        (lambda image: image, "return a dict"),
        (lambda image, bboxes, masks: {"boxes": bboxes}, "returned the keys boxes"),
        (torch.nn.Identity(), "give an Albumentations Compose"),
        (lambda picture: picture, "it must take `image`"),
        (lambda image, bboxes, labels: {}, "and `masks`"),
        (lambda **given: {**given, "labels": given["labels"] + 2}, "the label [23]; labels are from 0 to 1"),
        (lambda **given: {**given, "bboxes": given["bboxes"][1:]}, "for each label"),
        (lambda **given: {**given, "bboxes": given["bboxes"][:, ::-1]}, "left, top, right and bottom"),
        (A.HorizontalFlip, "give an Albumentations Compose"),
    ],
)
def test_a_faulty_transform_is_refused(data, transform, message):
    with pytest.raises(anybatch.RefusedError, match=message):
        list(images_of(data, transform=transform))


PIPELINE = """import albumentations as A
mine = A.Compose([A.Affine(rotate=20), A.GaussNoise(), A.CoarseDropout()], A.BboxParams("yolo", ["names"]))
"""


def test_a_killed_run_with_tiles_balance_and_a_pipeline_resumes_bit_for_bit(tmp_path):
    data = write_scenes(tmp_path / "data", objects=1)
    (tmp_path / "own.py").write_text(PIPELINE)
    flags = [data, "--model=yolov8n", "--weights=none", "--tile=64", "--balance", "--batch=4", "--steps=24"]
    flags += ["--checkpoint-every=3step", "--eval-every=never"]
    own = [*flags, f"--transform={tmp_path}/own.py:mine"]
    calm, killed, plain = (tmp_path / name for name in ("calm", "killed", "plain"))
    assert command("train", *own, "--out", calm).status == 0
    child = subprocess.Popen([sys.executable, "-m", "anybatch", "train", *own, "--out", killed])
    rows = killed / "metrics.jsonl"
    while child.poll() is None and not (rows.exists() and rows.read_text().count("\n") >= 5):
        time.sleep(0.01)
    child.kill()
    assert child.wait() == -signal.SIGKILL
    assert "--trust-code" in command("train", killed, "--resume").err
    assert command("train", killed, "--resume", "--trust-code").status == 0
    assert command("train", *flags, "--out", plain).status == 0
    calm_weights, killed_weights, plain_weights = (
        hash(anybatch.load(run).last.read_bytes()) for run in (calm, killed, plain)
    )
    assert calm_weights == killed_weights != plain_weights
    # Only training runs the transform's code.
    (tmp_path / "own.py").unlink()
    assert anybatch._engine.call(["eval", str(calm)])


def test_train_takes_the_object_itself(scenes, tmp_path):
    shapes = []

    def counted(image):
        shapes.append(image.shape)
        return {"image": image}

    small = {"model": "yolov8n", "weights": "none", "imgsz": 64, "batch": 2, "steps": 2}
    anybatch.train(scenes, transform=counted, out=tmp_path / "a", **small)
    assert len(shapes) == 1 + 4
    with pytest.raises(anybatch.RefusedError, match="bbox_params"):
        anybatch.train(scenes, transform=A.HorizontalFlip(), out=tmp_path / "b", **small)
    assert not (tmp_path / "b").exists()
