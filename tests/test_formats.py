"""Run folders that earlier releases wrote.

Each archive in `formats` is a run of two steps that was killed after its first, with its data. So that it is small,
every tensor was then filled with one value: 1 for a variance, and otherwise 2 to the power of -10. The data
is named by a relative path. Each folder beside them has a recipe of that format for each model,
under a comment with the keywords that gave it.
"""

import json
import shutil
import tarfile

import anybatch
import numpy as np
import pytest
import torch
from safetensors.numpy import save_file
from safetensors.torch import load_file
from stored_values import IS_STORING, losses_of, recipe_in, seeded, store, stored
from support import ROOT, write_clips, write_scenes

ARCHIVES = sorted((ROOT / "tests" / "formats").glob("*.tar.xz"))
RECIPES = sorted((ROOT / "tests" / "formats").glob("*/*.toml"))
# The runs are in float32, whose rounding depends on the processor and grows about tenfold with each update.
TOLERANCE = 1e-3


@pytest.fixture(params=ARCHIVES, ids=lambda archive: archive.name)
def archive(request, tmp_path):
    with tarfile.open(request.param) as files:
        files.extractall(tmp_path, filter="data")
    return request.param


def test_a_released_run_is_scored_exported_and_resumed(archive, tmp_path):
    run, data = anybatch.load(tmp_path / "run"), tmp_path / "data"
    first, weights = run.metrics, load_file(run.last)
    assert json.loads(anybatch._engine.call(["eval", str(run.path), str(data), "--json"]))["box_ap"] == 0
    exported = torch.load(run.export("pytorch-ssd"))
    assert all(torch.equal(exported[name], each) for name, each in weights.items())

    anybatch.train(data, recipe=run.path / "recipe.toml", out=run.path, resume=True)
    assert [row["step"] for row in run.metrics] == [1, 1, 2, 2]
    assert run.metrics[:2] == first
    steps = load_file(run.path / "checkpoints" / "step-2" / "optimizer-step.safetensors")
    assert {float(each) for each in steps.values()} == {1 + 2**-10}


def test_a_released_recipe_gives_the_loss_that_the_release_logged(archive, tmp_path):
    released = anybatch.load(tmp_path / "run")
    options = {"recipe": released.path / "recipe.toml", "eval_every": "never", "checkpoint_every": "never"}
    again = anybatch.train(tmp_path / "data", out=tmp_path / "again", **options)
    assert losses_of(again)[0] == pytest.approx(losses_of(released)[0], rel=TOLERANCE)


def test_a_released_run_resumes_to_the_stored_losses(archive, tmp_path, monkeypatch):
    """Tensors of one value would hide a mix-up, so each is refilled. The later losses depend on the optimizer's."""
    fillings = {
        "network": seeded,
        "optimizer-exp_avg": lambda name, shape: seeded(f"{name}.first", shape) * 8,
        "optimizer-exp_avg_sq": lambda name, shape: 1 + (seeded(f"{name}.second", shape) * 8) ** 2,
        "optimizer-step": lambda _, shape: np.ones(shape, np.float32),
    }
    for section, fill in fillings.items():
        file = tmp_path / "run" / "checkpoints" / "step-1" / f"{section}.safetensors"
        save_file({name: fill(name, tuple(each.shape)) for name, each in load_file(file).items()}, file)
    progress = file.with_name("progress.json")
    progress.write_text(json.dumps(json.loads(progress.read_text()) | {"checksums": {}}))
    monkeypatch.chdir(tmp_path)
    found = losses_of(anybatch.train("run", resume=True, steps=3, eval_every="never"))[1:]
    if IS_STORING:
        store("resumed.json", archive.name, found)
    assert found == [pytest.approx(row, rel=TOLERANCE) for row in stored("resumed.json", archive.name)]


def stop(_):
    raise anybatch.StopTraining


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: f"{recipe.parent.name}-{recipe.stem}")
def test_a_run_with_a_released_recipe_resumes(recipe, tmp_path, monkeypatch):
    """By its folder, and by the command that began it, which leaves the recipe to this release's defaults."""
    monkeypatch.chdir(tmp_path)
    keys, data = recipe_in(recipe), tmp_path / "data"
    write_clips(data) if keys["model"] == "tdan" else write_scenes(data, polygons=True)
    # Published weights only start a run, so one that has a checkpoint goes on without them.
    run = anybatch.train(data, recipe=recipe, weights="none", out="run", eval_every="never", callbacks=[stop])
    written = recipe_in(run.path / "recipe.toml")
    assert {key for key in keys if written[key] != keys[key]} <= {"format_version", "data", "weights"}

    shutil.copy(recipe, run.path / "recipe.toml")
    assert [row["step"] for row in anybatch.train("run", resume=True, eval_every="never").metrics] == [1, 2]
    shutil.copy(recipe, run.path / "recipe.toml")
    options = json.loads(recipe.read_text().partition("\n")[0].removeprefix("#"))
    assert len(anybatch.train(data, out="run", resume=True, eval_every="never", **options).metrics) == 2


def test_the_current_format_has_an_archive(scenes, tmp_path):
    run = anybatch.train(scenes, model="ssd-mobilenet", weights="none", imgsz=64, steps=0, out=tmp_path)
    version = (run.path / "recipe.toml").read_text().partition("format_version = ")[2].split()[0]
    assert f"{version}.tar.xz" in [archive.name for archive in ARCHIVES]
