"""AP against pycocotools, on real results and on random cases full of ties and crowds."""

import contextlib
import io
import json
import random
from pathlib import Path

import pytest
from anybatch import _engine
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from support import real_data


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


def with_masks(truth, results, rng):
    """Triangles in the boxes: polygons in the truth, and RLE in the results, which may lose their boxes."""
    keeps_boxes = rng.random() < 0.5
    for image in truth["images"]:
        image.update(width=130, height=140)
    for entry in truth["annotations"] + results:
        x, y, width, height = entry["bbox"]
        entry["segmentation"] = [[x, y, x + width, y, x + rng.choice([0, width]), y + height]]
    for entry in results:
        (rle,) = coco_mask.frPyObjects(entry["segmentation"], 140, 130)
        entry["segmentation"] = rle | {"counts": rle["counts"].decode()}
        if not keeps_boxes:
            del entry["bbox"]
    return truth, results


def ours(capfd, truth_path, results_path, kind):
    """The twelve statistics, then each class's AP."""
    flags = ["--masks"] * (kind == "mask")
    assert _engine.main(["eval", f"--truth={truth_path}", f"--results={results_path}", "--json", *flags]) == 0
    scores = json.loads(capfd.readouterr().out)
    by_class = scores.pop("mask_per_class" if flags else "per_class").values()
    values = [*(value for name, value in scores.items() if name.startswith(kind)), *by_class]
    return [-1 if value is None else value for value in values]


def reference(truth_path, results_path, kind):
    """The twelve statistics, then each class's AP."""
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO(truth_path)
        evaluation = COCOeval(truth, truth.loadRes(results_path), {"box": "bbox", "mask": "segm"}[kind])
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return [*evaluation.stats, *evaluation.eval["precision"][:, :, :, 0, -1].mean(axis=(0, 1))]


@pytest.mark.parametrize("kind", ["box", "mask"])
def test_random_cases(tmp_path, capfd, kind):
    paths = [str(tmp_path / "truth.json"), str(tmp_path / "results.json")]
    for seed in range(100 if kind == "box" else 40):
        case = random_case(rng := random.Random(seed))
        for path, contents in zip(paths, with_masks(*case, rng) if kind == "mask" else case, strict=True):
            Path(path).write_text(json.dumps(contents))
        assert ours(capfd, *paths, kind) == pytest.approx(reference(*paths, kind), abs=1e-9), seed


def test_published_mask_results(capfd):
    folder = real_data("coco-eval")
    found = ours(
        capfd, folder / "instances_val2014_100.json", folder / "instances_val2014_fakesegm100_results.json", "mask"
    )
    assert found[:12] == pytest.approx(json.loads((folder / "expected_stats.json").read_text())["segm"], abs=1e-9)
