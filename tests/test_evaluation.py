"""Evaluating a run: the validation loss, dense scenes, `eval`'s flags, and `compare`."""

import json
import shutil

import anybatch
import pytest
import torch
from anybatch._ultralytics import ultralytics
from anybatch.step.core.precision import computing_at
from PIL import Image
from safetensors.torch import load_file
from support import call, command, write_scenes
from torch import nn

SMALL = {"weights": "none", "imgsz": 64, "batch": 3, "steps": 2, "eval_every": "1step", "augment": "none"}


def evaluations(run):
    return [row for row in run.metrics if "eval" in row]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_scenes(tmp_path_factory.mktemp("scenes"))


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    return anybatch.train(data, model="yolov8n", precision="fp64", out=tmp_path_factory.mktemp("runs") / "a", **SMALL)


def test_the_validation_loss_is_ultralytics_own_on_all_the_images(data, run):
    network = run.model.double()
    network.load_state_dict(load_file(run.last))
    network.args = ultralytics("cfg").get_cfg()
    (batch,) = anybatch.Loader(data, split="val", batch=3, imgsz="64x64")
    corners = torch.cat(batch.boxes).double() / 64
    labels = {
        "batch_idx": torch.cat([torch.full_like(own, image) for image, own in enumerate(batch.labels)]).double(),
        "cls": torch.cat(batch.labels).double(),
        "bboxes": torch.cat([(corners[:, :2] + corners[:, 2:]) / 2, corners[:, 2:] - corners[:, :2]], dim=1),
    }
    with torch.no_grad(), computing_at("fp64", torch.device("cpu")):
        wanted = network.init_criterion()(network(batch.images.double() / 255), labels)[0] / 3
    row = evaluations(run)[-1]
    assert list(row["val_terms"].values()) == pytest.approx(wanted.tolist(), rel=1e-5)
    assert row["val_loss"] == pytest.approx(sum(row["val_terms"].values()))


class Remembering(anybatch.Detector):
    """Its loss draws, moves running statistics, and keeps a count that the next loss depends on."""

    def __init__(self, classes, fails_alone=False):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(3, 4, 8, 8), nn.BatchNorm2d(4), nn.Dropout(0.5))
        self.register_buffer("calls", torch.zeros(()))
        self.fails_alone = fails_alone

    def loss(self, images, targets):
        assert self.training
        assert torch.is_grad_enabled() or not self.fails_alone, "no gradient"
        self.calls += 1
        return self.layers(images).square().mean() * self.calls + torch.rand(())

    def predict(self, images):
        return [{"boxes": torch.zeros(0, 4), "scores": torch.zeros(0), "labels": torch.zeros(0).long()}] * len(images)


def test_it_changes_nothing_in_a_users_model(data, tmp_path):
    options = SMALL | {"model": Remembering, "set": {"ema_decay": 0}}
    never = anybatch.train(data, out=tmp_path / "never", **options | {"eval_every": "never"})
    always = anybatch.train(data, out=tmp_path / "always", **options)
    assert all(row["val_loss"] > 0 for row in evaluations(always))
    torch.testing.assert_close(load_file(always.last), load_file(never.last), rtol=0, atol=0)
    assert load_file(always.last)["calls"] == 2


def test_a_loss_that_fails_in_validation_does_not_end_the_run(data, tmp_path, capfd):
    run = anybatch.train(data, model=Remembering, out=tmp_path / "run", set={"options.fails_alone": True}, **SMALL)
    assert [row["val_loss"] for row in evaluations(run)] == [None, None]
    assert capfd.readouterr().err.count("there is no validation loss") == 1


def test_eval_takes_other_weights_sizes_and_thresholds(run, capfd, tmp_path):
    copy = shutil.copytree(run.path, tmp_path / "run")
    assert json.loads(call("eval", copy, "--json"))["class_scores"]["red"]["objects"] > 0
    (copy / "best.safetensors").write_bytes(b"damaged")
    table = call("eval", copy, "--weights=last", "--imgsz=96", "--conf=0.0001", f"--report={tmp_path / 'val.html'}")
    assert "threshold of 0.0001" in table
    assert [line.split()[-1] for line in table.split("\n\n")[1].splitlines()[1:]] == [
        "class",
        "classes",
        "red",
        "green",
    ]
    assert "last.safetensors, on 3 images of val" in (tmp_path / "val.html").read_text()


def test_a_report_replaces_only_a_page_and_stays_out_of_the_dataset(data, run, tmp_path):
    (notes := tmp_path / "notes.html").write_text("mine")
    for path, words in [(notes, "not a page"), (run.report, "own report"), (data / "a.html", "inside the dataset")]:
        with pytest.raises(anybatch.RefusedError, match=words):
            call("eval", run.path, f"--report={path}")
    assert notes.read_text() == "mine"


def test_compare_shows_what_differs(data, run, tmp_path):
    other = anybatch.train(data, model="yolov8n", lr=0.02, out=tmp_path / "b", **SMALL)
    found = json.loads(call("compare", run.path, other.path, "--json", f"--out={tmp_path / 'page.html'}"))
    assert found["differences"]["precision"] == ["fp64", "fp32"]
    assert found["differences"]["lr"][1] == 0.02
    assert "batch" not in found["differences"]
    assert [each["eval"] for each in found["runs"]] == [evaluations(each)[-1]["eval"] for each in (run, other)]
    # Both runs, in the charts of AP, AP50, the two losses and the learning rate.
    assert (tmp_path / "page.html").read_text().count("<polyline") == 10
    done = command("compare", other.path, run.path)
    assert ["fp32", "fp64", "precision"] in [line.split() for line in done.out.splitlines()]
    assert (done.err.split(), "green" in done.out) == (["page", str(tmp_path / "compare.html")], True)


class Grid(anybatch.Detector):
    """It finds exactly the 320 objects of `write_grid`."""

    def __init__(self, classes):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(()))

    def loss(self, images, targets):
        return (images * self.weight).mean()

    def predict(self, images):
        corners = torch.cartesian_prod(torch.arange(16.0), torch.arange(20.0)) * 4
        found = {"boxes": torch.cat([corners, corners + 3], 1), "scores": torch.linspace(0.9, 0.5, 320)}
        return [found | {"labels": torch.zeros(320).long()}] * len(images)


def write_grid(folder):
    rows = [f"0 {(x * 4 + 1.5) / 96} {(y * 4 + 1.5) / 96} {3 / 96} {3 / 96}\n" for x in range(16) for y in range(20)]
    for split in ("train", "val"):
        for kind in ("images", "labels"):
            (folder / kind / split).mkdir(parents=True)
        Image.new("RGB", (96, 96), len(split)).save(folder / "images" / split / "a.png")
        (folder / "labels" / split / "a.txt").write_text("".join(rows))
    (folder / "data.yaml").write_text("train: images/train\nval: images/val\nnames: [cell]\n")
    return folder


def test_a_new_run_on_dense_data_chooses_without_the_limit_and_an_old_one_as_before(tmp_path, capfd):
    data, options = write_grid(tmp_path / "data"), SMALL | {"model": Grid, "imgsz": 96, "batch": 1, "steps": 1}
    new = anybatch.train(data, out=tmp_path / "new", **options)
    scores, err = evaluations(new)[0]["eval"], capfd.readouterr().err
    assert (scores["box_ap"], scores["uncapped_ap"]) == (pytest.approx(32 / 101), 1)
    assert "`eval.max_det` is 700" in err
    assert "AP cannot reach 1" in err
    assert json.loads((new.path / "checkpoints/step-1/progress.json").read_text())["best_score"] == 1
    assert json.loads(call("eval", new.path, "--json", "--trust-code", "--max-det=400"))["box_ap"] == 1

    old = anybatch.train(data, out=tmp_path / "old", set={"eval.max_det": 300, "eval.best_uncapped": False}, **options)
    lines = (old.path / "recipe.toml").read_text().splitlines(keepends=True)
    (old.path / "recipe.toml").write_text("".join(line for line in lines if not line.startswith(("max_sc", "best_"))))
    anybatch.train(data, out=old.path, resume=True, **options | {"steps": 2})
    assert ["uncapped_ap" in row["eval"] for row in evaluations(old)] == [False, False]
