"""A run that is stopped, by a person or by a fault, goes on to the same weights."""

import json
import os
import re
import resource
import shutil
import signal
import subprocess
import sys
import time

import anybatch
import pytest
import torch
from safetensors.torch import load_file
from support import command

RECIPE = {"model": "ssd-mobilenet", "weights": "none", "imgsz": 64, "batch": 3, "steps": 6, "optimizer": "adamw"}
FLAGS = [f"--{name}={value}" for name, value in RECIPE.items()]


@pytest.fixture(scope="module")
def calm(scenes, tmp_path_factory):
    return anybatch.train(scenes, out=tmp_path_factory.mktemp("calm"), **RECIPE)


def outcome(run):
    rows = [(row["step"], row.get("loss"), row.get("eval")) for row in run.metrics]
    return rows, hash(run.last.read_bytes()), hash(run.best.read_bytes())


def at_step(step, action):
    return lambda row: action() if row["step"] == step and "loss" in row else None


def stop():
    raise anybatch.StopTraining


def test_callbacks_get_every_row_and_may_stop_or_fail(scenes, calm, tmp_path):
    seen = []
    run = anybatch.train(scenes, out=tmp_path, callbacks=[at_step(2, stop), seen.append], **RECIPE)
    assert [row["step"] for row in run.metrics] == [1, 2]
    with pytest.raises(ZeroDivisionError):
        anybatch.train(scenes, out=tmp_path, resume=True, callbacks=[seen.append, at_step(4, lambda: 1 / 0)], **RECIPE)
    anybatch.train(scenes, out=tmp_path, resume=True, callbacks=[seen.append], **RECIPE)
    assert seen == run.metrics
    assert outcome(run) == outcome(calm)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_the_printed_command_goes_on(scenes, calm, tmp_path, capsys, monkeypatch, number):
    monkeypatch.chdir(tmp_path)
    handler = signal.getsignal(number)
    with pytest.raises(KeyboardInterrupt):
        anybatch.train(scenes, callbacks=[at_step(3, lambda: signal.raise_signal(number))], **RECIPE)
    assert signal.getsignal(number) is handler
    said = capsys.readouterr().err
    assert "saved    a checkpoint after step 3" in said
    out = json.loads(re.search(r"resume   call anybatch.train again with out=(.*), resume=True", said)[1])
    run = anybatch.train(scenes, out=out, resume=True, **RECIPE)
    assert outcome(run) == outcome(calm)


def test_from_inside_the_dataset_the_run_goes_beside_it_and_is_found_again(scenes, tmp_path, monkeypatch):
    monkeypatch.chdir(data := shutil.copytree(scenes, tmp_path / "data"))
    before = set(data.rglob("*"))
    first = anybatch.train("data.yaml", callbacks=[at_step(1, stop)], **RECIPE)
    second = anybatch.train("data.yaml", resume=True, callbacks=[at_step(2, stop)], **RECIPE)
    assert first.path == second.path == tmp_path / "runs" / "data-ssd-mobilenet"
    assert ([row["step"] for row in second.metrics], set(data.rglob("*"))) == ([1, 2], before)


def test_a_run_folder_alone_resumes_and_lengthens_its_run(scenes, calm, tmp_path):
    anybatch.train(scenes, out=tmp_path, callbacks=[at_step(2, stop)], **RECIPE)
    for data, options, message in [
        (tmp_path, {}, "is a run folder; to resume it, pass --resume"),
        (tmp_path, {"resume": True, "out": tmp_path / "other"}, "is a run folder"),
        (tmp_path, {"resume": True, "batch": 2}, "its batch is 3, not 2"),
        (scenes, {"resume": True, "out": tmp_path}, f'resumed: its model is "ssd-mobilenet", not "[^,]*; .*{tmp_path}'),
    ]:
        with pytest.raises(anybatch.RefusedError, match=message):
            anybatch.train(data, **options)
    assert outcome(anybatch.train(tmp_path, resume=True)) == outcome(calm)
    assert anybatch.train(tmp_path, resume=True, steps=7).metrics[-1]["step"] == 7


def test_every_file_of_a_run_has_ordinary_permissions(calm, tmp_path):
    (tmp_path / "ordinary").touch()
    modes = {file.stat().st_mode for file in calm.path.rglob("*") if file.is_file()}
    assert modes == {(tmp_path / "ordinary").stat().st_mode}


def test_a_run_folder_stands_for_its_model_and_best_weights(scenes, calm, tmp_path, capsys):
    with pytest.raises(anybatch.RefusedError, match="is not a run folder"):
        anybatch.train(scenes, out=tmp_path, **RECIPE | {"weights": scenes})
    run = anybatch.train(scenes, out=tmp_path, weights=calm.path, imgsz=64, batch=3, steps=0)
    assert f"weights  {calm.best}\n" in capsys.readouterr().err
    assert all(map(torch.equal, load_file(run.last).values(), load_file(calm.best).values()))


def test_a_second_ctrl_c_does_not_wait(scenes, tmp_path):
    twice = [at_step(2, lambda: signal.raise_signal(signal.SIGINT))] * 2
    with pytest.raises(KeyboardInterrupt):
        anybatch.train(scenes, out=tmp_path, callbacks=twice, **RECIPE)
    assert len(anybatch.load(tmp_path).metrics) == 2


def test_sigterm_saves_a_run_of_several_workers(scenes, tmp_path):
    flags = [*FLAGS, "--steps=99999", "--eval-every=never", "--devices=cpu:0,cpu:1", f"--out={tmp_path}"]
    arguments, rows = [sys.executable, "-m", "anybatch", "train", scenes, *flags], tmp_path / "metrics.jsonl"
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None and not (rows.exists() and rows.stat().st_size):
            time.sleep(0.05)
        process.terminate()
        said = process.communicate(timeout=60)[1]
    step = anybatch.load(tmp_path).metrics[-1]["step"]
    assert (process.returncode, os.listdir(tmp_path / "checkpoints")) == (130, [f"step-{step}"]), said
    assert said.endswith(f"--out={tmp_path} --resume\ninterrupted\n")
    assert (said.count("stopping after"), "\x1b" in said, "\r" in said) == (1, False, False)


def test_a_disk_that_fills_during_a_save_keeps_the_earlier_checkpoint(scenes, calm, tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    fill = at_step(4, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (4 << 20, limits[1])))
    try:
        with pytest.raises(anybatch.RunError, match=r"(?s)cannot write.*free space.*checkpoint after step 2.*--resume"):
            anybatch.train(scenes, out=tmp_path, checkpoint_every="2step", callbacks=[fill], **RECIPE)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert os.listdir(tmp_path / "checkpoints") == ["step-2"]
    assert outcome(anybatch.train(scenes, out=tmp_path, resume=True, **RECIPE)) == outcome(calm)


def test_a_disk_that_fills_while_paging_leaves_a_run_that_resumes(scenes, tmp_path):
    recipe = [scenes, *FLAGS, "--imgsz=192", "--batch=8", "--steps=4", "--eval-every=never", "--checkpoint-every=1step"]
    # A budget is the whole process's, so this needs one of its own.
    least = re.search(r"--memory (\d+MiB)", command("plan", *recipe, "--memory=100MB").err)[1]
    arguments = [sys.executable, "-m", "anybatch", "train", *recipe, f"--out={tmp_path}", f"--memory={least}"]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None and not (tmp_path / "checkpoints" / "step-1").exists():
            time.sleep(0.01)
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
        said = process.communicate(timeout=120)[1]
    assert (process.returncode, "Traceback" in said) == (1, False), said
    assert re.search(r"(?s)error: .*--page-dir.*checkpoint after step 1.*--resume", said), said
    run = anybatch.load(anybatch._engine.call(["train", *map(str, recipe), f"--out={tmp_path}", "--resume"]))
    assert [row["step"] for row in run.metrics] == [1, 2, 3, 4]


def test_a_damaged_number_in_the_newest_checkpoint_is_noticed(scenes, calm, tmp_path, capsys):
    anybatch.train(scenes, out=tmp_path, checkpoint_every="2step", callbacks=[at_step(4, stop)], **RECIPE)
    with open(tmp_path / "checkpoints" / "step-4" / "network.safetensors", "r+b") as file:
        file.seek(1 << 20)
        file.write(bytes(64))
    assert outcome(anybatch.train(scenes, out=tmp_path, resume=True, **RECIPE)) == outcome(calm)
    assert "step-4/network.safetensors is damaged" in capsys.readouterr().err


@pytest.mark.parametrize("split", ["train", "val"])
def test_a_deleted_image_costs_no_step(scenes, calm, tmp_path, split):
    data, run = shutil.copytree(scenes, tmp_path / "data"), tmp_path / "run"
    images = list((data / "images" / split).iterdir())
    delete = at_step(1, lambda: [image.unlink() for image in images])
    with pytest.raises(anybatch.RunError, match=rf"(?s)cannot load .*{split}/\d\.png.*checkpoint after step"):
        anybatch.train(data, out=run, no_cache=True, callbacks=[delete], **RECIPE)
    assert os.listdir(run / "checkpoints") == [f"step-{anybatch.load(run).metrics[-1]['step']}"]
    shutil.copytree(scenes, data, dirs_exist_ok=True)
    assert outcome(anybatch.train(data, out=run, resume=True, **RECIPE)) == outcome(calm)
