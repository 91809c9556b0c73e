"""`check`, `convert` and `--skip-bad`, as a user runs them."""

import json
import shutil

import anybatch
import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO
from support import command, python, real_data, write_clips


def check(*arguments):
    done = command("check", *arguments, "--json")
    return done.status, json.loads(done.out)


def codes(report):
    return sorted({finding["code"] for finding in report["findings"]})


def counts(report):
    return [(split["images"], split["objects"], split["masks"]) for split in report["splits"].values()]


def snapshot(folder):
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in folder.rglob("*")}


@pytest.fixture
def data(scenes, tmp_path):
    return shutil.copytree(scenes, tmp_path / "data")


def spoil_inside(path):
    """The header and the end stay whole, so only decoding shows it."""
    whole = path.read_bytes()
    path.write_bytes(whole[:200] + bytes(2000) + whole[2200:])


@pytest.mark.parametrize(
    ("name", "expected", "quirks"),
    [
        ("bccd-voc", [(205, 2804, 0), (87, 1137, 0), (72, 945, 0)], ["box-without-area"]),
        ("coco-tiny", [(50, 470, 470), (27, 224, 224)], ["class-untrained"]),
        ("football-yolo", [(24, 570, 0), (8, 188, 0), (1, 24, 0)], ["path-relocated"]),
        ("tfrecord-masks", [(32, 49, 49)], ["class-renamed"]),
        ("vimeo-septuplet", [(3, 0, 0), (1, 0, 0)], []),
        ("vid4", [(1, 0, 0)], ["no-labels"]),
    ],
)
def test_real_sets_give_their_counts_and_quirks(name, expected, quirks):
    status, report = check(real_data(name))
    assert (status, counts(report), codes(report)) == (0, expected, quirks)


@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("bbb-video", "unknown-format"),
        ("odd-images", "unknown-format"),
        ("coco-eval", "missing-image"),
        ("multi-format", "several-datasets"),
        ("datumaro-samples", "several-datasets"),
    ],
)
def test_what_cannot_be_trained_on_is_refused(name, code):
    status, report = check(real_data(name))
    assert (status, report["findings"][0]["code"]) == (2, code)


def test_the_summary_agrees_with_pycocotools():
    file = real_data("coco-tiny") / "annotations" / "instances_train2017.json"
    truth, (_, report) = COCO(file), check(file, "--imgsz", "160")
    train = report["splits"]["train"]
    assert train["per_class"] == [len(truth.getAnnIds(catIds=[each])) for each in sorted(truth.cats)]
    assert train["backgrounds"] == len(truth.imgs) - len(truth.imgToAnns)
    assert report["densest"]["objects"] == max(map(len, truth.imgToAnns.values()))
    scales = {number: 160 / max(image["width"], image["height"]) for number, image in truth.imgs.items()}
    tiny = sum(min(each["bbox"][2:]) * scales[each["image_id"]] < 4 for each in truth.anns.values())
    assert report["tiny"]["objects"] == tiny > 0


def test_check_needs_no_pytorch_and_compares_the_classes(scenes):
    code = "import sys; from anybatch.__main__ import main; print(main(), 'torch' in sys.modules)"
    done = python("-c", code, "check", scenes, "--classes", 3)
    assert done.out.endswith("2 False\n")
    assert "--classes is 3, but the data has 2: red, green\n  fix: do not count the background" in done.out


def test_small_frames_at_another_ratio_are_named(tmp_path):
    Image.new("RGB", (9, 8)).save(write_clips(tmp_path, small_frames=True) / "val/LR_bicubic/c/frame7.png")
    status, report = check(tmp_path)
    assert status == 2
    assert "0.214 and 0.242" in report["findings"][0]["message"]


def test_convert_keeps_boxes_and_masks_and_reads_back(tmp_path):
    source = real_data("coco-tiny")
    assert command("convert", source, "--format", "coco", "--out", tmp_path / "once").status == 0
    assert command("convert", tmp_path / "once", "--out", tmp_path / "twice").status == 0
    assert (tmp_path / "once/val.json").read_text() == (tmp_path / "twice/val.json").read_text()

    def objects(coco):
        by_name = sorted(coco.imgs.values(), key=lambda image: image["file_name"])
        return [(coco, each) for image in by_name for each in coco.imgToAnns[image["id"]]]

    both = [objects(COCO(file)) for file in (source / "annotations/instances_val2017.json", tmp_path / "once/val.json")]
    for (truth, wanted), (ours, found) in zip(*both, strict=True):
        assert ours.cats[found["category_id"]]["name"] == truth.cats[wanted["category_id"]]["name"]
        assert (found["bbox"], found["iscrowd"]) == (pytest.approx(wanted["bbox"], abs=0.011), wanted["iscrowd"])
        assert (ours.annToMask(found) == truth.annToMask(wanted)).all()


def test_convert_takes_images_out_of_shards(tmp_path):
    assert command("convert", real_data("tfrecord-masks"), "--out", tmp_path).status == 0
    assert counts(check(tmp_path)[1]) == [(32, 49, 49)]
    coco = COCO(tmp_path / "train.json")
    with Image.open(tmp_path / "images/train" / coco.imgs[1]["file_name"]) as image:
        mask = coco.annToMask(coco.anns[1])
        assert (mask.shape[::-1], np.sum(mask)) == (image.size, coco.anns[1]["area"])


def test_nothing_is_written_into_a_dataset_or_over_a_file(data, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(data / "cache"))
    before = snapshot(data)
    assert "inside the dataset" in command("convert", data, "--out", data / "coco").err
    assert [command("convert", data, "--out", tmp_path / "out").status for _ in range(2)] == [0, 2]
    assert snapshot(data) == before


def test_skip_bad_leaves_out_only_the_errors_and_lists_them(data, tmp_path):
    spoil_inside(data / "images/train/1.png")
    with (data / "labels/train/2.txt").open("a") as rows:
        rows.write("2 0.5 0.5 0.1 0.1\n")
    status, report = check(data)
    assert (status, counts(report), codes(report)) == (2, [(8, 21, 0), (3, 6, 0)], ["bad-image", "class-out-of-range"])

    recipe = ["--model", "ssd-mobilenet", "--weights", "none", "--imgsz", 64, "--batch", 2, "--steps", 1]
    refused = command("train", data, *recipe, "--out", tmp_path / "run")
    assert (refused.status, "--skip-bad" in refused.err) == (2, True)
    done = command("train", data, *recipe, "--out", tmp_path / "run", "--skip-bad")
    assert done.status == 0, done.err
    assert all(words in done.err for words in ("train/1.png", "2.txt:4", "train 8 images (21 objects)"))
    assert "skip_bad = true" in (tmp_path / "run/recipe.toml").read_text()


def test_an_image_is_decoded_again_once_it_changes(data, tmp_path):
    assert check(data)[0] == 0
    image, kept = data / "images/val/1.png", tmp_path / "kept"
    shutil.copy2(image, kept)
    spoil_inside(image)
    shutil.copystat(kept, image)
    with pytest.raises(anybatch.RefusedError, match=r"val/1\.png"):
        anybatch.train(data, model="ssd-mobilenet", weights="none", out=tmp_path / "run")


def test_tiles_are_not_advised_to_one_who_has_them():
    check = ["check", real_data("football-yolo"), "--imgsz=320"]
    assert ["--tile" in command(*check, *flags).out for flags in ([], ["--tile=128"])] == [True, False]
