"""Workers that `srun`, `mpirun` or a user's own variables started. All of them are on loopback."""

import os
import socket
import subprocess
import sys

import anybatch
import pytest
from test_devices import planning, two_cards  # noqa: F401
from test_ranks import SSD, assert_same_run

TWO_TASKS = {
    "SLURM_JOB_ID": "7",
    "SLURM_STEP_ID": "0",
    "SLURM_NODEID": "0",
    "SLURM_STEP_NODELIST": "localhost",
    "SLURM_STEP_NUM_TASKS": "2",
    "SLURM_STEP_TASKS_PER_NODE": "2",
}


def task(rank):
    return TWO_TASKS | {"SLURM_PROCID": str(rank), "SLURM_LOCALID": str(rank)}


def set_all(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


def under_srun(*arguments):
    """Each task's status, stdout and stderr."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        shared = os.environ | {"MASTER_PORT": str(free.getsockname()[1]), "GLOO_SOCKET_IFNAME": "lo"}
    command, pipe = [sys.executable, "-m", "anybatch", *map(str, arguments)], subprocess.PIPE
    tasks = [subprocess.Popen(command, env=shared | task(rank), stdout=pipe, stderr=pipe, text=True) for rank in (0, 1)]
    try:
        said = [each.communicate(timeout=240) for each in tasks]
    finally:
        for each in tasks:
            each.kill()
    return [(each.returncode, *own) for each, own in zip(tasks, said, strict=True)]


def test_the_tasks_of_srun_train_one_run(scenes, tmp_path):
    recipe = [scenes, *SSD, "--imgsz=64", "--steps=2", "--precision=fp64", "--checkpoint-every=never"]
    leader, other = under_srun("train", *recipe, "--out", run := tmp_path / "many")
    assert (leader[:2], other[:2]) == ((0, f"{run}\n"), (0, "")), leader[2] + other[2]
    assert ("2 workers, started by srun" in leader[2], leader[2].count("\nworker ")) == (True, 2)
    anybatch._engine.call(["train", *map(str, recipe), f"--out={tmp_path / 'one'}"])
    assert_same_run(run, tmp_path / "one")
    # No task is left waiting for a leader that has refused.
    assert [(status, "is taken" in err) for status, _, err in under_srun("train", *recipe, "--out", run)] == [
        (2, True)
    ] * 2


def test_ranks_without_an_address_are_refused_only_where_they_must_meet(scenes, tmp_path, monkeypatch):
    set_all(monkeypatch, {"RANK": "1", "WORLD_SIZE": "2"})
    with pytest.raises(anybatch.RefusedError, match=r"set MASTER_ADDR .* MASTER_PORT .* WORLD_SIZE=1"):
        anybatch.train(scenes, model="ssd-mobilenet", weights="none", imgsz=64, steps=0, out=tmp_path)
    assert subprocess.check_output([sys.executable, "-m", "anybatch", "check", scenes])


@pytest.mark.usefixtures("two_cards")
def test_a_task_takes_the_gpu_of_its_local_rank_or_the_only_one_that_it_sees(scenes, monkeypatch):
    set_all(monkeypatch, task(1))
    assert "opens GPU-2a" in planning(scenes)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    assert "opens cuda:0" in planning(scenes)
