"""Scenes whose pixels hold their own truth, and detectors that read it. Each object has a red value of its own."""

import json

import anybatch
import numpy as np
import torch
from PIL import Image, ImageDraw
from pycocotools import mask as coco_masks

SIDE, STEP = 64, 52


def _places(draws, size):
    """Corners, then objects larger than a window, on seams and touching in a row, then any."""
    yield from ([x, y, x + 9, y + 7] for x in (0, size[0] - 9) for y in (0, size[1] - 7))
    for number in range(24):
        sides = draws.integers(SIDE + 1, 110, 2) if number < 2 else draws.integers(4, 30, 2)
        corner = draws.integers(0, np.maximum(size - sides, 1))
        if number % 3 == 2:
            edge = STEP * draws.integers(0, 3, 2) + draws.choice([0, SIDE], 2)
            corner = np.maximum(edge - draws.choice([0, 1, 2, 4]) * sides // 4, 0)
        for place in range(1 + number % 4):
            start = corner + place * sides * np.roll([1, 0], number // 4)
            yield [*start, *(start + sides)]


def objects_of(seed, shapes=("rectangle", "ellipse")):
    """Pixels, and each object's class and mask."""
    draws = np.random.default_rng(seed)
    size = draws.integers([130, 50], [260, 200])
    pixels, objects = np.zeros((size[1], size[0], 3), np.uint8), []
    for left, top, right, bottom in _places(draws, size):
        drawn = Image.new("1", tuple(size.tolist()))
        getattr(ImageDraw.Draw(drawn), draws.choice(shapes))([left, top, right - 1, bottom - 1], 1)
        mask, label = np.array(drawn, np.uint8) > 0, int(draws.random() < 0.2)
        if mask.sum() >= 12 and not pixels[mask].any():
            objects.append((label, mask))
            pixels[mask] = [2 * len(objects), 255 * label, 255]
    return pixels, objects


def write(folder, seeds, **shapes):
    """A COCO dataset with the same scenes in both splits."""
    images, annotations = [], []
    folder.mkdir(exist_ok=True)
    for seed in seeds:
        pixels, objects = objects_of(seed, **shapes)
        images.append({"id": seed, "file_name": f"{seed}.png", "width": pixels.shape[1], "height": pixels.shape[0]})
        for split in ("train", "val"):
            (folder / split).mkdir(exist_ok=True)
            Image.fromarray(pixels).save(folder / split / f"{seed}.png")
        for label, mask in objects:
            runs = coco_masks.encode(np.asfortranarray(mask, np.uint8))
            own = {"bbox": coco_masks.toBbox(runs).tolist(), "area": int(mask.sum()), "iscrowd": 0}
            own["segmentation"] = {**runs, "counts": runs["counts"].decode()}
            annotations.append({"id": len(annotations) + 1, "image_id": seed, "category_id": label + 1, **own})
    categories = [{"id": 1, "name": "common"}, {"id": 2, "name": "rare"}]
    for split in ("train", "val"):
        labels = {"images": images, "annotations": annotations, "categories": categories}
        (folder / split / "_annotations.coco.json").write_text(json.dumps(labels))
    return folder


def read(pixels):
    """Boxes, labels and masks of a 3×H×W uint8 tensor."""
    numbers = pixels[0].where(pixels[2] == 255, 0)
    masks = numbers == numbers.unique()[numbers.unique() > 0, None, None]
    boxes = [[*(at := mask.nonzero().flip(1)).amin(0), *(at.amax(0) + 1)] for mask in masks]
    labels = [int(pixels[1][mask].max() > 0) for mask in masks]
    return torch.tensor(boxes, dtype=torch.float32).view(-1, 4), torch.tensor(labels, dtype=torch.long), masks


class Boxes(anybatch.Detector):
    def __init__(self, classes):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))

    def loss(self, images, targets):
        return anybatch.Mean((self.weight * images).mean((1, 2, 3)).sum(), len(images))

    def predict(self, images):
        found = [read((255 * image).round().byte()) for image in images]
        return [
            {"boxes": boxes, "labels": labels, "masks": masks.float(), "scores": torch.full([len(labels)], 0.9)}
            for boxes, labels, masks in found
        ]


class Masks(Boxes):
    masks = True
