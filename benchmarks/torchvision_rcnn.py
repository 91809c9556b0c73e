"""The baseline for `faster-rcnn` and `mask-rcnn`: torchvision's models in plain PyTorch, on Detectron2's schedule.

    python benchmarks/torchvision_rcnn.py bccd-voc --size 320 --batch 4 --steps 600 --milestones 400 530

It trains from timm's ImageNet ResNet-18, and scores with pycocotools. The data is a VOC folder's `train` and `val`
lists, or for masks the folder that `records.py` writes.
"""

from __future__ import annotations

import argparse
import contextlib
import io
import itertools
import statistics
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np
import records
import timm
import torch
from PIL import Image
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torch import Tensor
from torchvision.models import resnet18
from torchvision.models.detection import FasterRCNN, MaskRCNN
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.ops import FrozenBatchNorm2d
from torchvision.transforms.functional import to_tensor

MOMENTUM, WEIGHT_DECAY, WARMUP_START, MILESTONE_FACTOR = 0.9, 1e-4, 0.001, 0.1
STEPS_A_REPORT = 20


class Sample(NamedTuple):
    image: bytes
    boxes: list[list[float]]  # left, top, right, bottom, as the file has them
    names: list[str]
    masks: Tensor | None = None  # objects × height × width


def read_list(folder: Path, split: str) -> list[Sample]:
    """Boxes with no area, which torchvision refuses, are left out. `difficult` is not read."""
    samples = []
    for stem in (folder / "ImageSets" / "Main" / f"{split}.txt").read_text().split():
        sample = Sample((folder / "JPEGImages" / f"{stem}.jpg").read_bytes(), [], [])
        for node in ElementTree.parse(folder / "Annotations" / f"{stem}.xml").findall("object"):
            box = [float(node.findtext(f"bndbox/{tag}", "")) for tag in ("xmin", "ymin", "xmax", "ymax")]
            if box[2] > box[0] and box[3] > box[1]:
                sample.boxes.append(box)
                sample.names.append(node.findtext("name", "").strip())
        samples.append(sample)
    return samples


def read_records(folder: Path, split: str) -> list[Sample]:
    samples = []
    for example in map(records.features, records.frames(folder / f"{split}.record")):
        masks = np.stack([np.asarray(Image.open(io.BytesIO(png))) > 0 for png in example["image/object/mask"]])
        sides = [example[f"image/object/bbox/{side}"][0] for side in ("xmin", "ymin", "xmax", "ymax")]
        boxes = np.stack([np.frombuffer(side, "<f4") for side in sides], 1) * (masks.shape[:0:-1] * 2)
        names = [text.decode() for text in example["image/object/class/text"]]
        samples.append(Sample(example["image/encoded"][0], boxes.tolist(), names, torch.from_numpy(masks).byte()))
    return samples


def load_image(file: bytes, long_side: int) -> tuple[Tensor, Tensor]:
    """Pixels from 0 to 1, and what multiplies a box to match them."""
    with Image.open(io.BytesIO(file)) as image:
        width, height = (round(side * long_side / max(image.size)) for side in image.size)
        scaled = image.convert("RGB").resize((width, height), Image.Resampling.BILINEAR)
        return to_tensor(scaled), torch.tensor([width / image.width, height / image.height] * 2)


def resized(masks: Tensor, size: Sequence[int]) -> Tensor:
    return torch.nn.functional.interpolate(masks[:, None].float(), tuple(size), mode="bilinear")[:, 0]


def examples(
    samples: Sequence[Sample], labels: dict[str, int], long_side: int, seed: int
) -> Iterator[tuple[Tensor, dict[str, Tensor]]]:
    """An endless sequence of shuffles, with half of the images mirrored."""
    generator = torch.Generator().manual_seed(seed)
    while True:
        for index in torch.randperm(len(samples), generator=generator).tolist():
            sample = samples[index]
            pixels, scale = load_image(sample.image, long_side)
            boxes = torch.tensor(sample.boxes).view(-1, 4) * scale
            masks = {} if sample.masks is None else {"masks": resized(sample.masks, pixels.shape[1:]) >= 0.5}
            if torch.rand((), generator=generator) < 0.5:
                masks = {key: each.flip(2) for key, each in masks.items()}
                pixels = pixels.flip(2)
                boxes[:, [0, 2]] = pixels.shape[2] - boxes[:, [2, 0]]
            classes = torch.tensor([labels[name] for name in sample.names], dtype=torch.int64)
            yield pixels, {"boxes": boxes, "labels": classes} | {key: each.byte() for key, each in masks.items()}


def build(classes: int, long_side: int, regions: int, kind: type[FasterRCNN]) -> FasterRCNN:
    # timm's ResNet-18 has torchvision's layers, names, mean and standard deviation.
    body = resnet18(norm_layer=FrozenBatchNorm2d)
    body.load_state_dict(timm.create_model("resnet18.a1_in1k", pretrained=True).state_dict())
    body.conv1.requires_grad_(False)
    body.layer1.requires_grad_(False)
    pyramid = BackboneWithFPN(body, {f"layer{stage + 1}": str(stage) for stage in range(4)}, [64, 128, 256, 512], 256)
    # Equal limits leave an image whose long side is already `long_side` as it is.
    return kind(pyramid, classes + 1, min_size=long_side, max_size=long_side, box_batch_size_per_image=regions)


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


def _add_masks(objects: list[dict[str, object]], masks: Tensor) -> None:
    for each, mask in zip(objects, masks, strict=True):
        each["segmentation"] = coco_mask.encode(np.asfortranarray(mask.byte().numpy()))


@torch.no_grad()
def evaluate(model: FasterRCNN, samples: Sequence[Sample], labels: dict[str, int], long_side: int) -> None:
    """Prints AP and AP50, in the original images' pixels."""
    model.eval()
    objects, detections, images = [], [], []
    for image, sample in enumerate(samples):
        pixels, scale = load_image(sample.image, long_side)
        (found,) = model([pixels])
        truths = [_coco_object(image, labels[n], box) for box, n in zip(sample.boxes, sample.names, strict=True)]
        guesses = [
            _coco_object(image, int(label), box.tolist()) | {"score": float(score)}
            for box, label, score in zip(found["boxes"] / scale, found["labels"], found["scores"], strict=True)
        ]
        width, height = Image.open(io.BytesIO(sample.image)).size
        if sample.masks is not None:
            _add_masks(truths, sample.masks)
            _add_masks(guesses, resized(found["masks"][:, 0], (height, width)) >= 0.5)
        objects, detections = objects + truths, detections + guesses
        images.append({"id": image, "width": width, "height": height})
    if not detections:
        sys.exit("nothing was detected")
    for kind in ["bbox", "segm"] if isinstance(model, MaskRCNN) else ["bbox"]:
        with contextlib.redirect_stdout(sys.stderr):
            truth = COCO()
            truth.dataset = {
                "info": {},
                "images": images,
                "categories": [{"id": label} for label in labels.values()],
                "annotations": [each | {"id": number, "iscrowd": 0} for number, each in enumerate(objects, 1)],
            }
            truth.createIndex()
            scorer = COCOeval(truth, truth.loadRes(detections), kind)
            scorer.evaluate()
            scorer.accumulate()
            scorer.summarize()
        print(f"{kind}  AP {scorer.stats[0]:.4f}  AP50 {scorer.stats[1]:.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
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

    read, kind = (read_records, MaskRCNN) if (options.folder / "val.record").exists() else (read_list, FasterRCNN)
    training, validation = read(options.folder, "train"), read(options.folder, "val")
    names = sorted({name for sample in training + validation for name in sample.names})
    labels = {name: label for label, name in enumerate(names, 1)}
    torch.manual_seed(options.seed)
    model = build(len(labels), options.size, options.regions, kind)
    if kind is MaskRCNN:
        # Detectron2's start for this layer. With torchvision's own, the loss diverges at this rate.
        torch.nn.init.normal_(model.roi_heads.mask_predictor.mask_fcn_logits.weight, std=0.001)
    train(model, examples(training, labels, options.size, options.seed), options)
    evaluate(model, validation[: options.val_images], labels, options.size)


if __name__ == "__main__":
    main()
