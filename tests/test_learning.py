"""A run from random weights must learn to find objects, which takes every part from the labels to the score."""

import anybatch
import numpy as np
from PIL import Image

WIDTH, HEIGHT = 96, 64
FEW_REGIONS = {"rcnn.roi_regions": 16, "rcnn.proposals": 16, "rcnn.rpn_regions": 32, "rcnn.rpn_candidates": 50}
# Of the detectors, this one learns these images soonest.
RECIPE = {"model": "faster-rcnn", "backbone": "test_resnet", "weights": "none", "imgsz": 64, "set": FEW_REGIONS}
RECIPE |= {"batch": 2, "steps": 56, "optimizer": "adamw", "lr": 0.0005}


def write_boxes(folder):
    """One red or green rectangle an image, anywhere on noise. Images are not square, so that axes cannot be swapped."""
    generator = np.random.default_rng(0)
    for split, count in (("train", 64), ("val", 24)):
        for kind in ("images", "labels"):
            (folder / kind / split).mkdir(parents=True)
        for index in range(count):
            pixels, label = generator.integers(0, 90, (HEIGHT, WIDTH, 3), np.uint8), index % 2
            width, height = generator.integers(28, 44), generator.integers(20, 30)
            left, top = generator.integers(WIDTH - width), generator.integers(HEIGHT - height)
            pixels[top : top + height, left : left + width, label] += 150
            row = [label, (left + width / 2) / WIDTH, (top + height / 2) / HEIGHT, width / WIDTH, height / HEIGHT]
            Image.fromarray(pixels).save(folder / "images" / split / f"{index}.png")
            (folder / "labels" / split / f"{index}.txt").write_text(" ".join(map(str, row)))
    (folder / "data.yaml").write_text("train: images/train\nval: images/val\nnames: [red, green]\n")
    return folder


def test_a_short_run_finds_objects_in_images_that_it_has_not_seen(tmp_path):
    run = anybatch.train(
        write_boxes(tmp_path / "data"), out=tmp_path / "run", eval_every="100%", checkpoint_every="never", **RECIPE
    )
    assert run.metrics[-1]["eval"]["box_ap50"] > 0.5
