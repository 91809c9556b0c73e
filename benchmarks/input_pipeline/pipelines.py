"""The contenders, and the process that runs one of them: `pipelines.py NAME DATA` takes a turn for each line of stdin.

Each reads, decodes, resizes and flips into batches of 2, with no worker processes, and imports only what it needs.
"""

from __future__ import annotations

import functools
import itertools
import json
import os
import random
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

WIDTH, HEIGHT, BATCH, IMAGES = 1333, 750, 2, 48


class Pipeline(NamedTuple):
    turn: Callable[[], Iterable[Any]]
    # A batch's first image as H×W×3 RGB, its classes from 0, and a Boolean H×W mask for each.
    unpack: Callable[[Any], tuple[Any, Any, Any]]


def ours(data: Path, source: str, *, opens: str = "once", **options: Any) -> Pipeline:
    """`opens` is `once`; or `cold` or `warm`, for a turn that also opens the data, without or with the mask cache."""
    import anybatch

    options = {"batch": BATCH, "imgsz": (WIDTH, HEIGHT), "augment": "flip", "workers": 2} | options
    make = functools.partial(anybatch.Loader, data / source, masks=True, cache=False, **options)
    cache = tempfile.TemporaryDirectory()
    os.environ["XDG_CACHE_HOME"] = cache.name
    kept = make()

    def turn() -> Iterator[Any]:
        if opens == "cold":
            os.environ["XDG_CACHE_HOME"] = tempfile.mkdtemp(dir=cache.name)
        loader = kept if opens == "once" else make()
        for _ in range(4 if opens == "once" else 1):
            yield from loader
        # So that no batch is made ahead while the clock is stopped.
        loader.close()

    return Pipeline(turn, lambda batch: (batch.images[0].permute(1, 2, 0), batch.labels[0], batch.masks[0].dense()))


def opencv(data: Path) -> Pipeline:
    """Polygons stay polygons, as in Detectron2's mapper."""
    import cv2

    cv2.setNumThreads(1)
    coco = json.loads((data / "annotations.json").read_text())
    objects: dict[int, list[Any]] = {image["id"]: [] for image in coco["images"]}
    for each in coco["annotations"]:
        objects[each["image_id"]].append(each)

    def mapped(entry: dict[str, Any]) -> tuple[Any, ...]:
        image, own = cv2.imread(str(data / "images" / "train" / entry["file_name"])), objects[entry["id"]]
        scale, shift = np.array([WIDTH / entry["width"], HEIGHT / entry["height"]]), np.zeros(2)
        image = cv2.resize(image, (WIDTH, HEIGHT), interpolation=cv2.INTER_LINEAR)
        if random.random() < 0.5:
            image, scale, shift = cv2.flip(image, 1), scale * [-1, 1], np.array([WIDTH, 0])
        polygons = [np.reshape(each["segmentation"][0], (-1, 2)) * scale + shift for each in own]
        corners = np.array([each["bbox"] for each in own]).reshape(-1, 2, 2).cumsum(1) * scale + shift
        return image, np.sort(corners, 1).reshape(-1, 4), [each["category_id"] - 1 for each in own], polygons

    def turn() -> Iterator[Any]:
        order = random.sample(coco["images"], IMAGES) + random.sample(coco["images"], IMAGES)
        return ([mapped(entry) for entry in order[at : at + BATCH]] for at in range(0, len(order), BATCH))

    def unpack(batch: Any) -> tuple[Any, Any, Any]:
        image, _, labels, polygons = batch[0]
        blank = functools.partial(np.zeros, (HEIGHT, WIDTH), np.uint8)
        return (
            image[..., ::-1],
            labels,
            [cv2.fillPoly(blank(), [each.round().astype(np.int32)], 1) for each in polygons],
        )

    return Pipeline(turn, unpack)


def ultralytics(data: Path, size: int, *, flip_only: bool = False) -> Pipeline:
    from anybatch._ultralytics import ultralytics as import_offline

    import_offline("data")
    import cv2
    import torch
    from ultralytics.cfg import get_cfg
    from ultralytics.data import build_yolo_dataset

    cv2.setNumThreads(1)
    still = dict.fromkeys(["mosaic", "translate", "scale", "hsv_h", "hsv_s", "hsv_v"], 0.0) if flip_only else {}
    config = get_cfg(overrides={"task": "segment", "imgsz": size, "rect": flip_only, "cache": False, **still})
    names = {"names": dict(enumerate(["red", "green", "blue"])), "nc": 3, "channels": 3}
    dataset = build_yolo_dataset(config, str(data / "images" / "train"), BATCH, names, rect=flip_only)
    loader = torch.utils.data.DataLoader(dataset, BATCH, shuffle=True, collate_fn=dataset.collate_fn)

    def unpack(batch: Any) -> tuple[Any, Any, Any]:
        labels, places = (
            batch["cls"][batch["batch_idx"] == 0].flatten(),
            batch["masks"][0].numpy().repeat(4, 0).repeat(4, 1),
        )
        return batch["img"][0].permute(1, 2, 0), labels, [places == place + 1 for place in range(len(labels))]

    return Pipeline(lambda: loader, unpack)


def torchvision(data: Path) -> Pipeline:
    import torch
    from torchvision import datasets
    from torchvision.transforms import v2

    transforms = v2.Compose([v2.ToImage(), v2.Resize((HEIGHT, WIDTH)), v2.RandomHorizontalFlip()])
    dataset = datasets.CocoDetection(data / "images" / "train", str(data / "annotations.json"), transforms=transforms)
    dataset = datasets.wrap_dataset_for_transforms_v2(dataset, target_keys=("boxes", "labels", "masks"))
    loader = torch.utils.data.DataLoader(dataset, BATCH, shuffle=True, collate_fn=list)
    return Pipeline(
        lambda: itertools.islice(loader, 4),
        lambda batch: (batch[0][0].permute(1, 2, 0), batch[0][1]["labels"] - 1, batch[0][1]["masks"]),
    )


def tf_data(data: Path) -> Pipeline:
    """Masks are dense float32, as in the TF Object Detection API's decoder."""
    import tensorflow as tf

    sides = [f"image/object/bbox/{side}" for side in ("ymin", "xmin", "ymax", "xmax")]
    lists = {"image/object/mask": tf.string, "image/object/class/label": tf.int64} | dict.fromkeys(sides, tf.float32)
    features = {key: tf.io.RaggedFeature(kind) for key, kind in lists.items()}

    def decoded(record: Any) -> Any:
        example = tf.io.parse_single_example(record, features | {"image/encoded": tf.io.FixedLenFeature((), tf.string)})
        image = tf.image.resize(tf.io.decode_jpeg(example["image/encoded"], 3), (HEIGHT, WIDTH))
        masks = tf.map_fn(
            lambda png: tf.cast(tf.io.decode_png(png, 1) > 0, tf.float32),
            example["image/object/mask"],
            fn_output_signature=tf.TensorSpec((None, None, 1)),
        )
        masks = tf.image.resize(masks, (HEIGHT, WIDTH), "nearest")[..., 0]
        boxes = tf.stack([example[side] for side in sides], 1)
        if tf.random.uniform(()) < 0.5:
            image, masks = image[:, ::-1], masks[:, :, ::-1]
            boxes = tf.gather(boxes, [0, 3, 2, 1], axis=1) * [1, -1, 1, -1] + [0, 1, 0, 1]
        return image, example["image/object/class/label"] - 1, masks, boxes

    records = tf.data.TFRecordDataset(sorted(map(str, data.glob("tfrecord/train.record-*")))).shuffle(IMAGES)
    batches = records.take(2 * BATCH).map(decoded, num_parallel_calls=2).batch(BATCH)
    return Pipeline(lambda: batches, lambda batch: (batch[0][0], batch[1][0], batch[2][0]))


PIPELINES: dict[str, Callable[[Path], Pipeline]] = {
    "ours": functools.partial(ours, source="annotations.json"),
    "ours-one-thread": functools.partial(ours, source="annotations.json", workers=1),
    "opencv": opencv,
    "ultralytics-flip": functools.partial(ultralytics, size=1344, flip_only=True),
    "torchvision": torchvision,
    "ours-640": functools.partial(ours, source="data.yaml", imgsz=(640, 640), augment="default"),
    "ultralytics-640": functools.partial(ultralytics, size=640),
    "ours-1920": functools.partial(ours, source="data.yaml", imgsz=(1920, 1920), augment="default"),
    "ultralytics-1920": functools.partial(ultralytics, size=1920),
    "ours-records-first": functools.partial(ours, source="tfrecord", opens="cold"),
    "ours-records-reopened": functools.partial(ours, source="tfrecord", opens="warm"),
    "ours-records": functools.partial(ours, source="tfrecord"),
    "tf.data": tf_data,
}


def inspected(pipeline: Pipeline) -> dict[str, int]:
    """Each object is painted in its class's channel, so that channel must be the brightest under its mask."""
    images = objects = aligned = 0
    for batch in itertools.islice(pipeline.turn(), 8):
        image, labels, masks = pipeline.unpack(batch)
        images, objects = images + 1, objects + len(labels)
        for label, mask in zip(np.asarray(labels), masks, strict=True):
            pixels = np.asarray(image)[np.asarray(mask) > 0]
            aligned += bool(len(pixels) and pixels.mean(0).argmax() == label)
    return {"images": images, "objects": objects, "aligned": aligned}


def main() -> None:
    answers, sys.stdout = sys.stdout, sys.stderr
    pipeline = PIPELINES[sys.argv[1]](Path(sys.argv[2]))
    print(json.dumps(inspected(pipeline)), file=answers, flush=True)
    for _ in sys.stdin:
        cpu, wall = time.process_time(), time.perf_counter()
        images = BATCH * sum(1 for _ in map(id, pipeline.turn()))
        seconds = {"cpu": time.process_time() - cpu, "wall": time.perf_counter() - wall}
        print(json.dumps({kind: 1e3 * each / images for kind, each in seconds.items()}), file=answers, flush=True)


if __name__ == "__main__":
    main()
