"""The whole diagnosis of a results file, beside the AP alone of pycocotools and hotcoco.

    python benchmarks/diagnosis.py FOLDER [--scales 1 10] [--rounds 3]

Scale 1 has val2017's size: 5,000 images, 80 classes, about 36,000 objects and 500,000 detections. Each contender is a
process of its own, and its time includes starting and reading both files. hotcoco runs if it is installed.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from coco_index import report

IMAGES, CLASSES, OBJECTS, DETECTIONS = 5000, 80, 7.3, 100
PEER = """
import sys
{imports}
truth = COCO(sys.argv[1])
evaluation = COCOeval(truth, truth.{load}(sys.argv[2]), "bbox")
evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
print("AP", evaluation.stats[0])
"""
PEERS = {
    "pycocotools": PEER.format(
        imports="from pycocotools.coco import COCO; from pycocotools.cocoeval import COCOeval", load="loadRes"
    ),
    "hotcoco": PEER.format(imports="from hotcoco import COCO, COCOeval", load="load_res"),
}


def generate(folder: Path, images: int) -> None:
    """As a detector's: most detections lie around objects, and score higher the better they fit."""
    rng, objects = np.random.default_rng(0), []
    # As in COCO, one class has about a third of the objects.
    shares = 1 / np.arange(1, CLASSES + 1) ** 1.2
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "results.json").open("w") as out:
        for image in range(images):
            count = rng.geometric(1 / OBJECTS)
            boxes = np.hstack([rng.uniform(0, 400, (count, 2)), 2 ** rng.uniform(3, 8, (count, 2))]).round(2)
            labels = rng.choice(CLASSES, count, p=shares / shares.sum())
            for box, label in zip(boxes.tolist(), labels.tolist(), strict=True):
                entry = {"id": len(objects) + 1, "image_id": image, "category_id": label, "bbox": box}
                objects.append(entry | {"area": box[2] * box[3], "iscrowd": 0})
            near, error = rng.integers(count, size=DETECTIONS), rng.uniform(0.02, 1, (DETECTIONS, 1))
            moved = abs(boxes[near] + rng.normal(size=(DETECTIONS, 4)) * error * np.tile(boxes[near, 2:], 2) / 2)
            classes = np.where(rng.random(DETECTIONS) < error[:, 0] / 2, rng.choice(CLASSES, DETECTIONS), labels[near])
            scores = ((1 - error[:, 0]) ** 6 * rng.uniform(0.5, 1, DETECTIONS)).round(5)
            rows = zip(moved.round(2).tolist(), classes.tolist(), scores.tolist(), strict=True)
            found = [{"image_id": image, "category_id": own, "bbox": box, "score": score} for box, own, score in rows]
            out.write(("," if image else "[") + json.dumps(found)[1:-1])
        out.write("]")
    entries = [{"id": image, "file_name": f"{image:012}.jpg", "width": 640, "height": 640} for image in range(images)]
    categories = [{"id": each, "name": f"class {each}"} for each in range(CLASSES)]
    truth = {"info": {}, "images": entries, "categories": categories, "annotations": objects}
    (folder / "truth.json").write_text(json.dumps(truth))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--scales", type=int, nargs="+", default=[1, 10])
    parser.add_argument("--rounds", type=int, default=3)
    options, contenders = parser.parse_args(), {}
    for scale in options.scales:
        truth, results = (options.folder / str(scale) / name for name in ("truth.json", "results.json"))
        if not truth.exists():
            # A child's peak starts from its parent's, so this process stays small.
            with multiprocessing.Pool(1) as pool:
                pool.apply(generate, (truth.parent, IMAGES * scale))
        own = [sys.executable, "-m", "anybatch", "eval", "--truth", truth, "--results", results, "--json"]
        contenders[f"anybatch, {scale}x"] = own, "worst_images"
        for peer in filter(find_spec, PEERS if scale == 1 else ()):
            contenders[f"{peer}, {scale}x"] = [sys.executable, "-c", PEERS[peer], truth, results], "AP 0."
    report(contenders, options.rounds)


if __name__ == "__main__":
    main()
