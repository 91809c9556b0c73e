"""Several processes give what one gives."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import anybatch
import pytest
import torch
from anybatch.models.ssd import Ssd
from anybatch.step.devices import Device
from anybatch.step.distributed import communicator
from safetensors.torch import load_file
from support import ROOT, command, python, relative_error, write_clips, write_scenes

TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
RCNN = ["--backbone=resnet10t", "--min-size=64,96", "--max-size=128", "--set=aspect_grouping=false"]
RCNN += [f"--set={each}" for each in ("rcnn.roi_regions=4", "rcnn.proposals=8", "eval.conf=0.0", "eval.max_det=3")]
INCEPTION = ["--model=mask-rcnn-inception-v2", "--imgsz=96", "--set=clip_tensor_norm=1", "--set=eval.max_det=3"]
INCEPTION += [f"--set=rcnn.{each}" for each in ("roi_regions=4", "proposals=16", "anchor_size=48", "crop_size=4")]
INCEPTION += ["--set=rcnn.rpn_regions=16", "--set=rcnn.rpn_channels=16", "--set=mask.size=5"]
FAMILIES = {
    "ssd": ["--model=ssd-mobilenet", "--imgsz=96", "--optimizer=sgd"],
    "yolo": ["--model=yolov8n", "--imgsz=96", "--optimizer=sgd", "--set=eval.conf=0.0"],
    "rcnn": ["--model=mask-rcnn", "--lr=0.001", *RCNN],
    "inception": [*INCEPTION, "--set=rcnn.train_batch_norm=true"],
    "tdan": ["--model=tdan", "--imgsz=6"],
}
SSD = ["--weights=none", "--batch=4", "--eval-every=never", *FAMILIES["ssd"]]


@pytest.fixture(autouse=True)
def _on_loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


def rows_of(run):
    return anybatch.Run(run).metrics


def assert_same_run(found, wanted, tolerance=1e-9):
    assert relative_error(*(load_file(run / "last.safetensors") for run in (found, wanted))) <= tolerance
    for row, reference in zip(rows_of(found), rows_of(wanted), strict=True):
        if "eval" in row:
            assert row["val_terms"] == pytest.approx(reference["val_terms"], rel=1e-9)
            assert row["val_loss"] > 0
            row, reference = (
                {k: v for k, v in each["eval"].items() if isinstance(v, float)} for each in (row, reference)
            )
            assert row == pytest.approx(reference, rel=1e-9)
        else:
            keys = [key for key in reference if key.endswith("loss") or key in ("step", "images", "lr")]
            assert [row[key] for key in keys] == pytest.approx([reference[key] for key in keys], rel=1e-9)


@pytest.mark.parametrize(
    ("family", "workers", "batch"), [("ssd", 3, 5), ("yolo", 2, 5), ("rcnn", 2, 3), ("inception", 3, 4), ("tdan", 3, 2)]
)
def test_workers_give_the_losses_weights_and_scores_of_one(tmp_path, family, workers, batch):
    data = write_clips(tmp_path / "data") if family == "tdan" else write_scenes(tmp_path / "data", polygons=True)
    recipe = [data, "--weights=none", f"--batch={batch}", "--steps=3", "--precision=fp64", *FAMILIES[family]]
    recipe += ["--eval-every=3step", "--checkpoint-every=never"]
    anybatch._engine.call(["train", *map(str, recipe), f"--out={tmp_path / 'one'}"])
    devices = [f"cpu:{rank}" for rank in range(workers)]
    done = command("train", *recipe, "--out", tmp_path / "many", "--devices", *devices)
    assert (done.status, done.out) == (0, f"{tmp_path / 'many'}\n"), done.err
    assert (done.err.count("\nworker "), done.err.count("recipe ")) == (workers, 1)
    assert ("no images" in done.err) == (batch < workers)
    assert_same_run(tmp_path / "many", tmp_path / "one")


def test_step_and_loader_under_torchrun(scenes, tmp_path):
    done = python(*TORCHRUN, "--nproc-per-node=3", ROOT / "tests" / "ranks_scenarios.py", scenes, tmp_path)
    assert done.status == 0, done.err
    assert [len(json.loads((tmp_path / f"{rank}.json").read_text())) for rank in range(3)] == [18] * 3


@pytest.mark.parametrize(("hangs", "fault"), [(True, "did not finish in 0.5 seconds"), (False, "gave 1 for 2")])
def test_a_broken_link_between_gpus_names_the_remedy(monkeypatch, hangs, fault):
    released, one = threading.Event(), torch.ones(1)
    monkeypatch.setattr(communicator, "_CONNECT_SECONDS", 0.5 if hangs else 60)
    monkeypatch.setattr(torch, "ones", lambda *_, **__: one)
    monkeypatch.setattr(torch.distributed, "all_reduce", lambda *_, **__: hangs and released.wait(60))
    with pytest.raises(anybatch.RunError, match=f"{fault}.*NCCL_P2P_DISABLE=1"):
        communicator._check_connection(None, 2, Device(torch.device("cuda")))
    released.set()


def test_every_family_and_strategy_on_two_workers(tmp_path):
    done = python(*TORCHRUN, "--nproc-per-node=2", ROOT / "tests" / "strategy_scenarios.py", tmp_path)
    assert done.status == 0, done.err
    assert sorted(each.name for each in tmp_path.iterdir()) == ["0", "1"]


DDP = """
import sys, torch, references
from anybatch.models.ssd import Ssd
from safetensors.torch import load_file
torch.distributed.init_process_group("gloo")
torch.set_default_dtype(torch.float64)
folder, rank = sys.argv[1], torch.distributed.get_rank()
detector = Ssd(2, box=1, cls=1, match_iou=0.5, neg_pos_ratio=3)
(network := detector.network).load_state_dict(load_file(f"{folder}/start/last.safetensors"))
wrapped = torch.nn.parallel.DistributedDataParallel(network)
# DDP must see the forward pass, and the loss also needs the network's own attributes.
inside = []
def through_ddp(images, forward=network.forward):
    if inside:
        return forward(images)
    inside.append(True)
    return wrapped(images)
network.forward = through_ddp
references.ssd_loss(detector, *torch.load(f"{folder}/groups.pt", weights_only=False)[rank]).backward()
torch.save({name: each.grad for name, each in network.named_parameters()}, f"{folder}/{rank}.pt")
"""


def test_groups_give_the_gradient_of_distributed_data_parallel(scenes, tmp_path, monkeypatch):
    recipe = {"model": "ssd-mobilenet", "weights": "none", "imgsz": 96, "precision": "fp64", "eval_every": "never"}
    recipe |= {"batch": 8, "group": 4, "optimizer": "sgd", "lr": 1, "weight_decay": 0, "warmup": 0}
    start, groups, loss = anybatch.train(scenes, steps=0, out=tmp_path / "start", **recipe), [], Ssd.loss

    def recorded(self, images, targets):
        groups.append((images.clone(), [each._replace(masks=None) for each in targets]))
        return loss(self, images, targets)

    monkeypatch.setattr(Ssd, "loss", recorded)
    run = anybatch.train(scenes, steps=1, out=tmp_path / "run", **recipe)
    torch.save(groups[-2:], tmp_path / "groups.pt")
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"))
    done = python(*TORCHRUN, "--nproc-per-node=2", "--no-python", sys.executable, "-c", DDP, tmp_path)
    assert done.status == 0, done.err
    wanted, before, after = torch.load(tmp_path / "1.pt"), load_file(start.last), load_file(run.last)
    assert relative_error({name: before[name] - after[name] for name in wanted}, wanted) <= 1e-9


def descendants(pid):
    children = [int(each) for task in Path(f"/proc/{pid}/task").glob("*/children") for each in task.read_text().split()]
    return children + [each for child in children for each in descendants(child)]


@contextlib.contextmanager
def training(arguments, run, steps):
    """Yields the process and its workers, once the run has made this many steps."""
    with subprocess.Popen([sys.executable, *map(str, arguments)], stderr=subprocess.PIPE, text=True) as process:
        try:
            while not (run / "metrics.jsonl").exists() or (run / "metrics.jsonl").read_text().count("\n") < steps:
                assert process.poll() is None, process.stderr.read()
                time.sleep(0.02)
            yield process, descendants(process.pid)
        finally:
            process.terminate()


def is_alive(pid):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


@pytest.mark.parametrize("victim", ["worker", "parent"])
def test_a_death_ends_every_process(scenes, tmp_path, victim):
    arguments = ["-m", "anybatch", "train", scenes, *SSD, "--steps=99999", "--out", tmp_path, "--devices=cpu:0,cpu:1"]
    with training(arguments, tmp_path, 1) as (process, workers):
        os.kill(workers[1] if victim == "worker" else process.pid, signal.SIGKILL)
        # The pipe closes only when all have gone.
        messages = process.communicate(timeout=30)[1]
    if victim == "worker":
        assert (process.returncode, messages.count("error"), "Traceback" in messages) == (1, 1, False), messages
        assert "worker 1 died (signal: 9" in messages
        assert not any(map(is_alive, workers))


def test_an_error_that_all_workers_have_is_shown_once(tmp_path):
    with pytest.raises(anybatch.RefusedError, match="missing-path"):
        anybatch.train(tmp_path / "absent", devices=["cpu:0", "cpu:1"])
    done = command("train", tmp_path / "absent", "--devices", "cpu:0", "cpu:1")
    assert (done.status, done.err.count("missing-path")) == (2, 1)


def test_workers_with_other_recipes_are_refused(scenes):
    script = f'exec {sys.executable} -m anybatch plan "$@" --batch $((2 + 6 * RANK))'
    done = python(*TORCHRUN, "--nproc-per-node=2", "--no-python", "sh", "-c", script, "sh", scenes, *SSD)
    assert "worker 1 differs from worker 0: its batch is 8, not 2" in done.err


def test_torchrun_restarts_from_the_last_checkpoint(scenes, tmp_path):
    recipe = [scenes, *SSD, "--optimizer=adamw", "--set=ema_decay=0.9", "--steps=6", "--precision=fp64"]
    anybatch._engine.call(["train", *map(str, recipe), f"--out={tmp_path / 'calm'}"])
    launch = [*TORCHRUN, "--nproc-per-node=2", "--max-restarts=1", "-m", "anybatch", "train", *recipe]
    with training([*launch, "--checkpoint-every=2step", "--out", tmp_path / "run"], tmp_path / "run", 3) as running:
        process, workers = running
        os.kill(workers[0], signal.SIGKILL)
        messages = process.communicate(timeout=240)[1]
    assert (process.returncode, "resumed after step" in messages) == (0, True), messages
    assert_same_run(tmp_path / "run", tmp_path / "calm", 1e-7)
