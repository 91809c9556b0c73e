"""Trains yolo11n-seg, and compares anybatch's masks and mask AP with Ultralytics' for the same weights.

    python benchmarks/yolo_masks.py tfrecord-masks/train_data-00000-of-00001

Both tools predict the training images, and pycocotools scores Ultralytics' masks.
"""

from __future__ import annotations

import argparse
import contextlib
import io
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import anybatch
import numpy as np
from anybatch._ultralytics import ultralytics
from pycocotools import mask as coco_masks
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

SIDE, CONFIDENT = 160, 0.25


def by_ultralytics(checkpoint: Path, truth: COCO, images: Path) -> list[dict]:
    detector, results = ultralytics("models").YOLO(checkpoint), []
    # As in its validator and in `anybatch eval`, a box is scored for every class.
    nms = ultralytics("utils.nms")
    nms.non_max_suppression = partial(nms.non_max_suppression, multi_label=True)
    for image in truth.imgs.values():
        file = images / Path(image["file_name"]).name
        (found,) = detector(file, imgsz=SIDE, rect=False, conf=0.001, retina_masks=True, device="cpu")
        for box, mask in zip(found.boxes, found.masks.data if found.masks else [], strict=True):
            shape = coco_masks.encode(np.asfortranarray(mask.byte().numpy()))
            own = {"image_id": image["id"], "category_id": int(box.cls) + 1, "file_name": file.name}
            results.append(own | {"score": float(box.conf), "segmentation": shape})
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--steps", type=int, default=300)
    options, out = parser.parse_args(), sys.stdout
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        data, program = Path(folder, "data"), [sys.executable, "-m", "anybatch"]
        subprocess.run([*program, "convert", options.data, f"--out={data}"], check=True, capture_output=True)
        # Otherwise anybatch would hold some images out, and score only the others.
        shutil.copy(data / "train.json", data / "val.json")
        shutil.copytree(data / "images" / "train", data / "images" / "val")
        recipe = {"model": "yolo11n-seg", "weights": "none", "imgsz": (SIDE, SIDE), "batch": 8, "augment": "flip"}
        run = anybatch.train(data, steps=options.steps, eval_every="never", out=Path(folder, "run"), **recipe)
        scores = json.loads(subprocess.check_output([*program, "eval", run.path, "--json"]))
        truth, images = COCO(data / "train.json"), data / "images" / "train"
        ours, theirs = (
            run.predict(images, conf=CONFIDENT).results,
            by_ultralytics(run.export("ultralytics"), truth, images),
        )
        overlaps = []
        for own in ours:
            shapes = [each["segmentation"] for each in theirs if each["file_name"] == Path(own["file_name"]).name]
            overlaps.append(np.max(coco_masks.iou([own["segmentation"]], shapes, [0] * len(shapes)), initial=0))
        evaluation = COCOeval(truth, truth.loadRes(theirs), "segm")
        for stage in (evaluation.evaluate, evaluation.accumulate, evaluation.summarize):
            stage()
    print(f"mask AP: anybatch {scores['mask_ap']:.4f}, Ultralytics {evaluation.stats[0]:.4f}", file=out)
    print(
        f"IoU of {len(overlaps)} masks: median {statistics.median(overlaps):.4f}, least {min(overlaps):.4f}", file=out
    )


if __name__ == "__main__":
    main()
