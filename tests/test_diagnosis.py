"""The diagnosis of a file of results, against pycocotools, Ultralytics' confusion matrix and TIDE."""

import contextlib
import io
import json
from collections import Counter

import anybatch
import numpy as np
import pytest
import torch
from anybatch._ultralytics import ultralytics
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from support import command, real_data

CLASSES = 5
TIDE_NAMES = {"Cls": "class", "Loc": "location", "Both": "both", "Dupe": "duplicate", "Bkg": "background"}
TIDE_NAMES["Miss"] = "missed"


def scenes(seed, crowds=0.0):
    """Objects that overlap, and detections with every kind of error. No two scores are equal."""
    rng, objects, results = np.random.default_rng(seed), [], []

    def box():
        return np.concatenate([rng.uniform(0, 200, 2), 2 ** rng.uniform(2, 7) * rng.uniform(0.7, 1.3, 2)])

    def detect(image, label, bbox, score):
        results.append({"image_id": image, "category_id": int(label), "bbox": bbox.tolist(), "score": score})

    for image in range(40):
        for _ in range(rng.integers(12)):
            label, bbox = int(rng.integers(CLASSES)), box()
            entry = {"id": len(objects) + 1, "image_id": image, "category_id": label, "bbox": bbox.tolist()}
            objects.append(entry | {"area": bbox[2] * bbox[3], "iscrowd": int(rng.random() < crowds)})
            for _ in range(rng.choice(4, p=[0.15, 0.5, 0.25, 0.1])):
                moved = bbox + rng.normal(size=4).clip(-2, 2) * np.tile(bbox[2:], 2) * rng.choice([0.04, 0.2])
                detect(image, label if rng.random() < 0.8 else rng.integers(CLASSES), moved, rng.beta(3, 2))
        for _ in range(rng.integers(8)):
            detect(image, rng.integers(CLASSES), box(), rng.beta(1.5, 3))
    images = [{"id": image, "file_name": f"{image:02}.jpg", "width": 400, "height": 400} for image in range(40)]
    categories = [{"id": label, "name": f"c{label}"} for label in range(CLASSES)]
    return {"info": {}, "images": images, "categories": categories, "annotations": objects}, results


def published():
    folder = real_data("coco-eval")
    names = "instances_val2014_100.json", "instances_val2014_fakebbox100_results.json"
    return [json.loads((folder / name).read_text()) for name in names]


def without_crowds(truth, results):
    return truth | {"annotations": [each for each in truth["annotations"] if not each["iscrowd"]]}, results


@pytest.fixture
def diagnose(tmp_path):
    def run(truth, results, *flags):
        (tmp_path / "truth.json").write_text(json.dumps(truth))
        (tmp_path / "results.json").write_text(json.dumps(results))
        files = [f"--{name}={tmp_path / name}.json" for name in ("truth", "results")]
        return json.loads(anybatch._engine.call(["eval", *files, "--json", *flags]))

    return run


def matched(truth, results):
    with contextlib.redirect_stdout(io.StringIO()):
        coco = COCO()
        coco.dataset = truth
        coco.createIndex()
        evaluation = COCOeval(coco, coco.loadRes([dict(each) for each in results]), "bbox")
        evaluation.params.areaRng, evaluation.params.iouThrs = evaluation.params.areaRng[:1], np.array([0.5])
        evaluation.evaluate()
        evaluation.accumulate()
    return evaluation


def rates_at(evaluation, conf):
    """Precision, recall and F1 of each class that has objects, from pycocotools' matches."""
    hits, kept, objects = Counter(), Counter(), Counter()
    for each in filter(None, evaluation.evalImgs):
        passes = (np.float32(each["dtScores"]) > np.float32(conf)) & ~each["dtIgnore"][0]
        label = evaluation.cocoGt.cats[each["category_id"]]["name"]
        hits[label] += (passes & (each["dtMatches"][0] > 0)).sum()
        kept[label] += passes.sum()
        objects[label] += (each["gtIgnore"] == 0).sum()
    return {
        label: (hits[label] / kept[label] if kept[label] else np.nan, hits[label] / count, f1)
        for label, count in (+objects).items()
        for f1 in [2 * hits[label] / (kept[label] + count)]
    }


def as_floats(values):
    return pytest.approx(np.array(values, float), abs=1e-9, nan_ok=True)


@pytest.mark.filterwarnings("ignore:Mean of empty slice")
@pytest.mark.parametrize("case", [lambda: scenes(0, crowds=0.1), published], ids=["scenes", "published"])
def test_curves_and_classes_follow_from_pycocotools_matches(diagnose, case):
    found, evaluation = diagnose(*case()), matched(*case())
    curves, keys = found["curves"], ("precision", "recall", "f1")
    means = [np.nanmean(list(rates_at(evaluation, conf).values()), axis=0) for conf in curves["conf"][::7]]
    assert np.transpose(means) == as_floats([curves[key][::7] for key in keys])

    at_best = rates_at(evaluation, found["best_conf"])
    assert np.nanmean(list(at_best.values()), axis=0) == as_floats([found[key] for key in keys])
    assert found["conf"] == found["best_conf"]
    assert found["f1"] >= max(curves["f1"])
    precisions = evaluation.eval["precision"][0, :, :, 0, -1].T
    for (name, own), wanted in zip(found["class_scores"].items(), precisions, strict=True):
        if name not in at_best:
            assert (own["objects"], own["pr_curve"], own["recall"]) == (0, None, None)
            continue
        assert np.array(at_best[name]) == as_floats([own[key] for key in keys])
        assert wanted == as_floats(own["pr_curve"])
        assert own["ap50"] == pytest.approx(wanted.mean(), abs=1e-9)
        assert own["hits"] + sum(own["misses"].values()) == own["objects"]
    assert precisions[precisions[:, 0] >= 0].mean(axis=0) == as_floats(curves["pr_curve"])


def test_no_threshold_is_better_than_the_best(diagnose):
    found, evaluation = diagnose(*scenes(1)), matched(*scenes(1))
    f1 = np.array([[own[2] for _, own in sorted(rates_at(evaluation, at / 1000).items())] for at in range(1000)])
    assert f1[round(found["best_conf"] * 1000)].mean() == pytest.approx(f1.mean(axis=1).max(), abs=1e-12)
    for own, column in zip(found["class_scores"].values(), f1.T, strict=True):
        assert column[round(own["best_conf"] * 1000)] == column.max()


@pytest.mark.parametrize("case", [lambda: scenes(2), published], ids=["scenes", "published"])
def test_the_confusion_matrix_is_ultralytics(diagnose, case):
    truth, results = without_crowds(*case())
    ids, names = zip(*((each["id"], each["name"]) for each in truth["categories"]), strict=True)
    matrix = ultralytics("utils.metrics").ConfusionMatrix(dict(enumerate(names)))

    def tensors(entries, image):
        own = [each for each in entries if each["image_id"] == image]
        corner, size = torch.tensor([each["bbox"] for each in own]).view(-1, 4).split(2, dim=1)
        labels, scores = [ids.index(each["category_id"]) for each in own], [each.get("score", 1) for each in own]
        return {
            "bboxes": torch.cat([corner, corner + size], 1),
            "cls": torch.tensor(labels),
            "conf": torch.tensor(scores),
        }

    for image in (each["id"] for each in truth["images"]):
        matrix.process_batch(tensors(results, image), tensors(truth["annotations"], image), conf=0.3, iou_thres=0.5)
    names = [*names, None]
    wanted = {(names[label], names[found]): count for (found, label), count in np.ndenumerate(matrix.matrix) if count}
    cells = diagnose(truth, results, "--conf=0.3")["confusion"]
    assert {(cell["truth"], cell["predicted"]): cell["count"] for cell in cells} == wanted


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", [3, 4])
def test_error_kinds_and_their_costs_are_tides(diagnose, monkeypatch, seed):
    import tidecv

    truth, results = scenes(seed)
    labels, detections, tide = tidecv.Data("truth"), tidecv.Data("results"), tidecv.TIDE()
    for each in truth["annotations"]:
        labels.add_ground_truth(each["image_id"], each["category_id"], each["bbox"])
    # TIDE visits only the images that the truth names.
    for each in truth["images"]:
        labels.add_image(each["id"], each["file_name"])
    for each in results:
        detections.add_detection(each["image_id"], each["category_id"], each["score"], each["bbox"])
    # TIDE's recall levels differ from pycocotools' in the last bit, which decides exact ties.
    search = np.searchsorted
    monkeypatch.setattr(np, "searchsorted", lambda recalls, _, side: search(recalls, np.linspace(0, 1, 101), side))
    run = tide.evaluate(labels, detections, mode=tidecv.TIDE.BOX)
    found = diagnose(truth, results, "--conf=0")["errors"]
    for kind, cost in run.fix_main_errors().items():
        own = found[TIDE_NAMES[kind.short_name]]
        assert own["count"] == len(run.error_dict[kind]) > 0
        assert own["ap50_cost"] == pytest.approx(cost / 100, abs=1e-9)


def test_each_miss_has_its_reason_and_the_worst_image_comes_first(diagnose):
    def entry(image, label, left, side=20, **more):
        return {"image_id": image, "category_id": label, "bbox": [left, 0, side, side], **more}

    objects = [entry(1, 0, left) for left in range(0, 500, 100)] + [entry(0, 1, 0, 6), entry(2, 1, 0, 6)]
    results = [entry(1, 0, 0, score=0.9), entry(1, 0, 100, score=0.1), entry(1, 1, 200, score=0.8)]
    results += [entry(1, 0, 312, score=0.7), entry(0, 1, 0, 6, score=0.9), entry(2, 1, 0, 6, score=0.9)]
    results += [entry(2, 0, 50, score=0.95), entry(2, 0, 150, score=0.45)]
    truth = scenes(0)[0] | {"annotations": [each | {"id": number} for number, each in enumerate(objects)]}
    found = diagnose(truth, results, "--conf=0.4")
    assert set(found["class_scores"]["c0"]["misses"].values()) == {1}
    assert found["worst_images"] == [
        {"file": "01.jpg", "errors": 5, "misses": 4, "false_alarms": 2, "objects": 5},
        {"file": "02.jpg", "errors": 2, "misses": 0, "false_alarms": 2, "objects": 1},
    ]
    (unlabelled,) = found["possible_missing_labels"]
    assert unlabelled == {"file": "02.jpg", "class": "c0", "score": pytest.approx(0.95), "bbox": [50, 0, 20, 20]}
    assert found["recall_by_size"] == [
        {"from": 0, "below": 8, "objects": 2, "recall": 1},
        {"from": 16, "below": 32, "objects": 5, "recall": 0.2},
    ]
    assert found["errors"]["missed"]["count"] == 2


def test_nothing_found_and_nothing_to_find(diagnose, tmp_path):
    truth, results = scenes(5)
    found = diagnose(truth, [], f"--report={tmp_path / 'a.html'}")
    assert [found[key] for key in ("best_conf", "precision", "recall", "conf")] == [None, None, 0, 0.25]
    found = diagnose(truth | {"annotations": []}, results, f"--report={tmp_path / 'a.html'}")
    assert [found[key] for key in ("best_conf", "precision", "recall", "curves")] == [None] * 4


def test_a_dense_image_is_warned_of_until_the_limit_is_lifted():
    folder = real_data("../cases/dense-eval/data")
    words = ["eval", "--truth", folder / "truth.json", "--results", folder / "results.json", "--json"]
    capped, lifted = command(*words), command(*words, "--max-det=300")
    assert json.loads(capped.out)["box_ap"] == pytest.approx(0.663, abs=1e-3)
    assert "1 image has more than 100 objects of one class" in capped.err
    assert "--max-det 300" in capped.err
    assert (json.loads(lifted.out)["box_ap"], lifted.err) == (1, "")
    findings = json.loads(command("check", folder / "truth.json", "--json").out)["findings"]
    assert [each["code"] for each in findings] == ["dense-images"]


def test_check_says_which_size_keeps_the_ball_learnable():
    folder = real_data("football-yolo")
    rows = [row.split() for file in folder.glob("*/labels/*.txt") for row in file.read_text().splitlines()]
    sides = np.array([min(float(row[3]) * 1920, float(row[4]) * 1080) for row in rows if row[0] == "0"])
    ball = json.loads(command("check", folder, "--json").out)["class_sizes"][0]
    assert (ball["tiny"], ball["median_side"]) == ((sides / 3 < 4).sum(), pytest.approx(np.median(sides), abs=0.01))
    assert "Train with --imgsz 1920" in command("check", folder).out
    assert "Train with" not in command("check", folder, "--imgsz=1920").out
