"""Choosing what to train on: several datasets, classes, a fraction, and balance."""

import json
import shlex
import shutil
from collections import Counter

import anybatch
import pytest
from PIL import Image
from support import call, real_data, write_clips

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def objects(data, **choices):
    loader = anybatch.Loader(data, batch=1, imgsz=64, shuffle=False, **choices)
    return Counter(loader.classes[label] for batch in loader for label in batch.labels[0].tolist())


def sources(data, **choices):
    loader = anybatch.Loader(data, batch=1, shuffle=False, **choices)
    return [loader.source(batch.indices[0]) for batch in loader]


def write(folder, names, rows):
    for kind in ("images", "labels"):
        (folder / kind / "train").mkdir(parents=True)
    for number, labels in enumerate(rows):
        Image.new("RGB", (40, 40), number).save(folder / "images" / "train" / f"{number}.png")
        lines = (f"{label} 0.5 0.5 0.{place + 3} 0.5\n" for place, label in enumerate(labels))
        (folder / "labels" / "train" / f"{number}.txt").write_text("".join(lines))
    (folder / "data.yaml").write_text(f"train: images/train\nnames: {names}\n")
    return folder


@pytest.fixture
def pets(tmp_path):
    return write(tmp_path / "pets", ["cat", "dog", "fish"], [[0, 1]] * 32 + [[2]] * 2)


def test_two_real_datasets_have_all_their_classes_and_the_sum_of_their_counts():
    both = [real_data("bccd-voc"), real_data("football-yolo")]
    assert objects(both) == objects(both[0]) + objects(both[1])
    assert len(anybatch.Loader(both).classes) == 7


def test_classes_are_merged_by_name_and_not_by_number(pets, tmp_path):
    other = write(tmp_path / "other", ["horse", "cat"], [[0, 1, 1]])
    assert objects([pets, other]) == {"cat": 34, "dog": 32, "fish": 2, "horse": 1}
    assert objects(pets, val=other, split="val") == {"cat": 2, "horse": 1}


def test_classes_are_kept_and_renamed(pets):
    assert objects(pets, keep_classes="fish") == objects(pets, keep_classes={"fish"}) == {"fish": 2}
    assert objects(pets, rename={"cat": "pet", "dog": "pet"}) == {"pet": 64, "fish": 2}
    assert objects(pets, rename="*=animal") == {"animal": 66}
    for wrong in ({"keep_classes": ["dgo"]}, {"rename": {"dgo": "pet"}}):
        with pytest.raises(anybatch.RefusedError, match=r"dgo.*dog"):
            anybatch.Loader(pets, **wrong)


def test_choices_that_cannot_be_followed_are_refused(pets, tmp_path):
    horses = write(tmp_path / "horses", ["horse"], [[0]])
    for words, message in [
        (["check", pets, "--rename", "cat=a", "cat=b"], "^--rename gives `cat` two names"),
        (["check", pets, "--fraction", "2"], "^--fraction is 2"),
        (["convert", pets, "--rename", "cat", "--out", tmp_path / "coco"], "^--rename has"),
        (["train", pets, "--fraction", "2"], "^in the recipe: `fraction` is 2"),
        (["check", pets, "--keep-classes", "cat", horses], "before the flags"),
        (["convert", pets, "--balance", "--out", tmp_path / "coco"], "cannot repeat"),
        (
            ["train", pets, "--val", horses, "--keep-classes", "horse", "--model=yolov8n", "--weights=none"],
            "no training object",
        ),
    ]:
        with pytest.raises(anybatch.RefusedError, match=message):
            call(*words)


def test_a_fraction_follows_the_seed_and_lies_within_a_larger_one(pets):
    half, quarter = sources(pets, fraction=0.5), sources(pets, fraction=0.25)
    assert len(half) == 17
    assert set(quarter) < set(half) != set(sources(pets, fraction=0.5, seed=1))


@pytest.mark.parametrize("flag", ["--fraction=0.5", "--balance"])
def test_check_counts_the_images_that_a_run_samples(pets, flag, capfd):
    splits = json.loads(call("check", pets, flag, "--seed=3", "--json"))["splits"]
    call("plan", pets, flag, "--seed=3", "--model=yolov8n", "--weights=none", "--imgsz=64", "--batch=2")
    train, said = splits["train"], "".join(capfd.readouterr())
    assert f"train {train['images']} images ({train['objects']} objects), val {splits['val']['images']}" in said
    assert list(json.loads(call("check", pets, "--json"))["splits"]) == ["train"]


def test_a_fraction_of_clips_needs_no_objects(tmp_path):
    clips = write_clips(tmp_path / "data")
    run = anybatch.train(clips, model="tdan", imgsz=6, batch=1, fraction=0.5, steps=0, out=tmp_path / "run")
    assert "fraction = 0.5" in (run.path / "recipe.toml").read_text()


def test_balance_repeats_by_the_square_root_of_the_rarity(pets):
    # The mean class is in 22 images, and the fish in 2.
    assert objects(pets, balance=True) == {"cat": 32, "dog": 32, "fish": round(2 * (22 / 2) ** 0.5)}


def test_a_line_repeated_in_a_list_oversamples(pets, tmp_path):
    (pets / "train.txt").write_text("./images/train/0.png\n" + "./images/train/33.png\n" * 3)
    (pets / "data.yaml").write_text("train: train.txt\nnames: [cat, dog, fish]\n")
    assert objects(pets / "data.yaml") == {"cat": 1, "dog": 1, "fish": 3}
    call("convert", pets / "data.yaml", "--out", tmp_path / "coco")
    assert objects(tmp_path / "coco") == {"cat": 1, "dog": 1, "fish": 1}
    checked = json.loads(call("check", pets / "data.yaml", "--json"))
    assert ({each["code"] for each in checked["findings"]}, checked["splits"]["train"]["repeats"]) == (
        {"labels-unused"},
        2,
    )


def test_a_run_remembers_its_selection(pets, tmp_path, capfd):
    other = write(tmp_path / "other", ["horse", "cat"], [[0, 1, 1]] * 4)
    choices = {"rename": {"horse": "dog"}, "keep_classes": ["dog", "fish"], "balance": True, "fraction": 0.9}
    small = {"model": "yolov8n", "weights": "none", "imgsz": 64, "batch": 2, "steps": 1}
    run = anybatch.train([pets, other], out=tmp_path / "run", **choices, **small)
    assert run.predictor().classes == ["dog", "fish"]
    assert [row["step"] for row in anybatch.train(run.path, resume=True, steps=2).metrics if "loss" in row] == [1, 2]
    assert list(json.loads(call("eval", run.path, other, "--json"))["per_class"]) == ["dog", "fish"]
    assert "the data has no class `dog`" not in (said := capfd.readouterr().err)
    assert "the data has no class `fish`" in said


def test_validation_images_that_are_trained_on_get_a_warning(pets):
    assert "val shares 34 images with train" in call("check", pets, "--val", pets)


def test_a_moved_run_of_merged_data_scores_its_own_validation_images_and_resumes(tmp_path, capfd):
    old = tmp_path / "old"
    first, second, val = (write(old / name, ["cat"], [[0]] * count) for name, count in [("a", 5), ("b", 4), ("c", 3)])
    small = {"model": "yolov8n", "weights": "none", "imgsz": 64, "batch": 2, "steps": 1}
    anybatch.train([first, second], val=val, out=old / "run", **small)
    new = old.rename(tmp_path / "new")
    capfd.readouterr()
    call("eval", new / "run", new / "a")
    assert "3 images of val" in capfd.readouterr().err
    call("eval", new / "run", shutil.copytree(new / "b", tmp_path / "other"))
    assert "other datasets are not used" in capfd.readouterr().err
    with pytest.raises(anybatch.RefusedError) as refusal:
        call("train", new / "run", "--resume")
    call(*shlex.split(str(refusal.value).splitlines()[-1])[1:], "--steps=2")
    assert "resumed after step 1" in capfd.readouterr().err


def test_ultralytics_classes_give_a_subset(tmp_path, monkeypatch):
    monkeypatch.chdir(real_data("../cases/class-subset"))
    words = ["detect", "train", "data=data/data.yaml", "model=yolov8n.yaml", "classes=0"]
    printed = call("compat", "yolo", "--print", *words)
    assert printed.endswith("--keep-classes cat")
    assert objects("data/data.yaml", keep_classes=["cat"]) == {"cat": 1}
