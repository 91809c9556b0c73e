"""Run folders that earlier releases wrote.

Each archive in `formats` is a run of two steps that was killed after its first, with its data. So that it is small,
every tensor was then filled with one value: 1 for a variance, and otherwise 2 to the power of -10. The data
is named by a relative path.
"""

import json
import tarfile

import anybatch
import pytest
import torch
from safetensors.torch import load_file
from support import ROOT

ARCHIVES = sorted((ROOT / "tests" / "formats").glob("*.tar.xz"))


@pytest.mark.parametrize("archive", ARCHIVES, ids=lambda archive: archive.name)
def test_a_released_run_is_scored_exported_and_resumed(archive, tmp_path):
    with tarfile.open(archive) as files:
        files.extractall(tmp_path, filter="data")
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


def test_the_current_format_has_an_archive(scenes, tmp_path):
    run = anybatch.train(scenes, model="ssd-mobilenet", weights="none", imgsz=64, steps=0, out=tmp_path)
    version = (run.path / "recipe.toml").read_text().partition("format_version = ")[2].split()[0]
    assert f"{version}.tar.xz" in [archive.name for archive in ARCHIVES]
