"""Box AP against pycocotools, on random cases full of ties and crowds."""

import contextlib
import io
import json
import random
import subprocess
from pathlib import Path

import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from support import rust_example


def random_case(rng):
    """Boxes lie on a coarse grid, so overlaps tie and land on thresholds, and areas on the size boundaries."""
    images, classes = range(1, rng.randint(2, 6)), range(1, rng.randint(2, 5))
    jitter = rng.choice([0, 0, 3])

    def annotation():
        corner = [8 * rng.randint(0, 3) + jitter * rng.random() for _ in range(2)]
        size = [rng.choice([0, 16, 24, 32, 32, 40, 80, 96, 96, 120]) for _ in range(2)]
        return {"image_id": rng.choice(images), "category_id": rng.choice(classes), "bbox": corner + size}

    objects = [annotation() for _ in range(rng.choice([1, 10, 20, 100]))]
    for number, entry in enumerate(objects, 1):
        area = entry["bbox"][2] * entry["bbox"][3] * rng.choice([1, 1, 0.6])
        entry.update(id=number, area=area, iscrowd=int(rng.random() < 0.1))
    results = [annotation() for _ in range(rng.choice([1, 30, 600]))]
    results += [{key: entry[key] for key in results[0]} for entry in objects if rng.random() < 0.6]
    for entry in results:
        entry["score"] = round(rng.random(), rng.choice([1, 1, 9]))
    truth = {
        "info": {},
        "images": [{"id": image, "file_name": f"{image}.jpg"} for image in rng.sample(images, len(images))],
        "categories": [{"id": category, "name": str(category)} for category in [*classes, 99]],
        "annotations": objects,
    }
    return truth, results


def reference(truth_path, results_path):
    """The twelve statistics, then each class's AP."""
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO(truth_path)
        evaluation = COCOeval(truth, truth.loadRes(results_path), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return [*evaluation.stats, *evaluation.eval["precision"][:, :, :, 0, -1].mean(axis=(0, 1))]


def test_random_cases(tmp_path):
    program, paths = rust_example("score"), [str(tmp_path / "truth.json"), str(tmp_path / "results.json")]
    for seed in range(100):
        for path, contents in zip(paths, random_case(random.Random(seed)), strict=True):
            Path(path).write_text(json.dumps(contents))
        scores = json.loads(subprocess.check_output([program, *paths]))
        ours = [-1 if value is None else value for value in scores["stats"] + scores["per_class"]]
        assert ours == pytest.approx(reference(*paths), abs=1e-9), seed
