"""The baseline for `faster-rcnn`: torchvision's Faster R-CNN in plain PyTorch, on Detectron2's schedule.

    python benchmarks/torchvision_rcnn.py bccd-voc --size 320 --batch 4 --steps 600 --milestones 400 530

It trains on a VOC folder's `train` list, from timm's ImageNet ResNet-18, and scores the `val` list with pycocotools.
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import statistics
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import timm
import torch
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torch import Tensor
from torchvision.models import resnet18
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.ops import FrozenBatchNorm2d
from torchvision.transforms.functional import to_tensor

MOMENTUM, WEIGHT_DECAY, WARMUP_START, MILESTONE_FACTOR = 0.9, 1e-4, 0.001, 0.1
STEPS_A_REPORT = 20


class Sample(NamedTuple):
    path: Path
    boxes: list[list[float]]  # left, top, right, bottom, as the file has them
    names: list[str]


def read_list(folder: Path, split: str) -> list[Sample]:
    """Boxes with no area, which torchvision refuses, are left out. `difficult` is not read."""
    samples = []
    for stem in (folder / "ImageSets" / "Main" / f"{split}.txt").read_text().split():
        sample = Sample(folder / "JPEGImages" / f"{stem}.jpg", [], [])
        for node in ElementTree.parse(folder / "Annotations" / f"{stem}.xml").findall("object"):
            box = [float(node.findtext(f"bndbox/{tag}", "")) for tag in ("xmin", "ymin", "xmax", "ymax")]
            if box[2] > box[0] and box[3] > box[1]:
                sample.boxes.append(box)
                sample.names.append(node.findtext("name", "").strip())
        samples.append(sample)
    return samples


def load_image(path: Path, long_side: int) -> tuple[Tensor, Tensor]:
    """Pixels from 0 to 1, and what multiplies a box to match them."""
    with Image.open(path) as image:
        width, height = (round(side * long_side / max(image.size)) for side in image.size)
        resized = image.convert("RGB").resize((width, height), Image.Resampling.BILINEAR)
        return to_tensor(resized), torch.tensor([width / image.width, height / image.height] * 2)


def examples(
    samples: Sequence[Sample], labels: dict[str, int], long_side: int, seed: int
) -> Iterator[tuple[Tensor, dict[str, Tensor]]]:
    """An endless sequence of shuffles, with half of the images mirrored."""
    generator = torch.Generator().manual_seed(seed)
    while True:
        for index in torch.randperm(len(samples), generator=generator).tolist():
            sample = samples[index]
            pixels, scale = load_image(sample.path, long_side)
            boxes = torch.tensor(sample.boxes).view(-1, 4) * scale
            if torch.rand((), generator=generator) < 0.5:
                pixels = pixels.flip(2)
                boxes[:, [0, 2]] = pixels.shape[2] - boxes[:, [2, 0]]
            classes = torch.tensor([labels[name] for name in sample.names], dtype=torch.int64)
            yield pixels, {"boxes": boxes, "labels": classes}


def build(classes: int, long_side: int, regions: int) -> FasterRCNN:
    # timm's ResNet-18 has torchvision's layers, names, mean and standard deviation.
    body = resnet18(norm_layer=FrozenBatchNorm2d)
    body.load_state_dict(timm.create_model("resnet18.a1_in1k", pretrained=True).state_dict())
    body.conv1.requires_grad_(False)
    body.layer1.requires_grad_(False)
    pyramid = BackboneWithFPN(body, {f"layer{stage + 1}": str(stage) for stage in range(4)}, [64, 128, 256, 512], 256)
    # Equal limits leave an image whose long side is already `long_side` as it is.
    return FasterRCNN(pyramid, classes + 1, min_size=long_side, max_size=long_side, box_batch_size_per_image=regions)


def rate_at(step: int, options: argparse.Namespace) -> float:
    warmed = min(step / options.warmup_steps, 1) if options.warmup_steps else 1
    passed = sum(step >= milestone for milestone in options.milestones)
    return options.lr * (WARMUP_START * (1 - warmed) + warmed) * MILESTONE_FACTOR**passed


def train(model: FasterRCNN, source: Iterator[tuple[Tensor, dict[str, Tensor]]], options: argparse.Namespace) -> None:
    trained = [parameter for parameter in model.train().parameters() if parameter.requires_grad]
    optimizer = torch.optim.SGD(trained, lr=0.0, momentum=MOMENTUM, weight_decay=WEIGHT_DECAY)
    seconds = []
    for step in range(options.steps):
        images, targets = zip(*itertools.islice(source, options.batch), strict=True)
        start = time.process_time()
        optimizer.param_groups[0]["lr"] = rate_at(step, options)
        optimizer.zero_grad()
        terms = model(list(images), list(targets))
        loss = sum(terms.values())
        if not loss.isfinite():
            sys.exit(f"the loss is not finite at step {step + 1}; lower --lr")
        loss.backward()
        optimizer.step()
        seconds.append(time.process_time() - start)
        if (step + 1) % STEPS_A_REPORT == 0 or step + 1 == options.steps:
            losses = "  ".join(f"{name} {value.item():.4f}" for name, value in terms.items())
            print(f"step {step + 1}  {losses}  {statistics.median(seconds):.2f} CPU s a step", flush=True)


def _coco_object(image: int, label: int, box: Sequence[float]) -> dict[str, object]:
    width, height = box[2] - box[0], box[3] - box[1]
    return {"image_id": image, "category_id": label, "bbox": [*box[:2], width, height], "area": width * height}


@torch.no_grad()
def evaluate(model: FasterRCNN, samples: Sequence[Sample], labels: dict[str, int], long_side: int) -> list[float]:
    """AP and AP50, in the original images' pixels."""
    model.eval()
    objects, detections = [], []
    for image, sample in enumerate(samples):
        objects += [_coco_object(image, labels[n], box) for box, n in zip(sample.boxes, sample.names, strict=True)]
        pixels, scale = load_image(sample.path, long_side)
        (found,) = model([pixels])
        for box, label, score in zip(found["boxes"] / scale, found["labels"], found["scores"], strict=True):
            detections.append(_coco_object(image, int(label), box.tolist()) | {"score": float(score)})
    if not detections:
        return [0.0, 0.0]
    with contextlib.redirect_stdout(sys.stderr):
        truth = COCO()
        truth.dataset = {
            "info": {},
            "images": [{"id": image} for image in range(len(samples))],
            "categories": [{"id": label} for label in labels.values()],
            "annotations": [each | {"id": number, "iscrowd": 0} for number, each in enumerate(objects, 1)],
        }
        truth.createIndex()
        scorer = COCOeval(truth, truth.loadRes(detections), "bbox")
        scorer.evaluate()
        scorer.accumulate()
        scorer.summarize()
    return list(scorer.stats[:2])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="holds Annotations, JPEGImages and ImageSets/Main")
    parser.add_argument("--size", type=int, default=320, help="the long side, in pixels")
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--lr", type=float, default=0.005)
    parser.add_argument("--warmup-steps", type=int, default=100)
    parser.add_argument("--milestones", type=int, nargs="*", default=[], help="steps that divide the rate by 10")
    parser.add_argument("--regions", type=int, default=512, help="sampled from each image for the box head")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--val-images", type=int, help="score only this many, for a trial run")
    options = parser.parse_args()

    training, validation = read_list(options.folder, "train"), read_list(options.folder, "val")
    names = sorted({name for sample in training + validation for name in sample.names})
    labels = {name: label for label, name in enumerate(names, 1)}
    torch.manual_seed(options.seed)
    model = build(len(labels), options.size, options.regions)
    train(model, examples(training, labels, options.size, options.seed), options)
    ap, ap50 = evaluate(model, validation[: options.val_images], labels, options.size)
    print(f"AP {ap:.4f}  AP50 {ap50:.4f}")


if __name__ == "__main__":
    main()
