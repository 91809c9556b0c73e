"""Other people's trainers, unchanged, give the same weights under `anybatch run` with a strategy forced.

Each run starts a new Python, which is slow. So a trainer gets one strategy, unless ANYBATCH_TEST_ALL_STRATEGIES is set.
"""

import os
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from support import command, python, real_data, write_scenes
from unchanged import SCRIPTS, TORCHRUN, assert_same_training, plan_lines

PYTORCH_SSD = os.environ.get("ANYBATCH_TEST_PYTORCH_SSD")
# What the plan's line says if the strategy did something.
EVIDENCE = {
    "rebuild": "activations rebuilt in",
    "recompute": "checkpointed",
    "offload": "offloaded per step",
}
OFFLINE = {
    "YOLO_AUTOINSTALL": "false",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "USE_HUB_KERNELS": "NO",
    "GLOO_SOCKET_IFNAME": "lo",
}
SEEDS = """
import sys
if sys.orig_argv[1].endswith("train_ssd.py"):
    import numpy, torch
    numpy.random.seed(0)
    torch.manual_seed(0)
"""


@pytest.fixture(autouse=True)
def _offline(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for name, value in (OFFLINE | {"YOLO_CONFIG_DIR": str(tmp_path)}).items():
        monkeypatch.setenv(name, value)
    # Offline or not, Ultralytics downloads this font unless it is there.
    (tmp_path / "Ultralytics").mkdir()
    (tmp_path / "Ultralytics" / "Arial.ttf").touch()


def needs(*packages):
    missing = [name for name in packages if find_spec(name) is None]
    return pytest.mark.skipif(bool(missing) and "CI" not in os.environ, reason=f"{missing} is not installed")


def compare(tmp_path, strategies, words, finish=lambda folder: None):
    """`words` gives Python's arguments for a folder. Returns the folders of the wrapped runs."""
    strategies = EVIDENCE if os.environ.get("ANYBATCH_TEST_ALL_STRATEGIES") else strategies
    (plain := tmp_path / "plain").mkdir()
    done = python(*words(plain))
    assert (done.status, plan_lines(done.err)) == (0, []), done.err
    finish(plain)
    for strategy in strategies:
        (folder := tmp_path / strategy).mkdir()
        done = command("run", f"--strategy={strategy}", *words(folder))
        assert done.status == 0, done.err
        print(strategy, *plan_lines(done.err))
        assert [EVIDENCE[strategy] in line for line in plan_lines(done.err)] == [True], done.err
        finish(folder)
        assert_same_training(folder, plain)
    return [tmp_path / strategy for strategy in strategies]


@needs("ultralytics")
def test_ultralytics(tmp_path):
    data = write_scenes(tmp_path / "scenes") / "data.yaml"
    for folder in compare(tmp_path, ["rebuild"], lambda folder: [SCRIPTS / "with_ultralytics.py", folder, data]):
        classes = torch.serialization.get_unsafe_globals_in_checkpoint(folder / "run" / "weights" / "last.pt")
        assert "ultralytics.nn.tasks.DetectionModel" in classes
        assert not [name for name in classes if "anybatch" in name]


@needs("lightning")
def test_lightning(tmp_path):
    compare(tmp_path, ["recompute"], lambda folder: [SCRIPTS / "with_lightning.py", folder])


@needs("transformers", "accelerate")
def test_transformers(tmp_path):
    compare(tmp_path, ["offload"], lambda folder: [SCRIPTS / "with_transformers.py", folder])


def test_distributed_data_parallel(tmp_path):
    compare(tmp_path, ["recompute"], lambda folder: [*TORCHRUN, SCRIPTS / "data_parallel.py", folder])


@pytest.mark.skipif(not PYTORCH_SSD, reason="ANYBATCH_TEST_PYTORCH_SSD names no checkout of pytorch-ssd")
def test_pytorch_ssd(tmp_path, monkeypatch):
    pytest.importorskip("pandas")
    source, voc = real_data("bccd-voc"), tmp_path / "voc"
    (lists := voc / "ImageSets" / "Main").mkdir(parents=True)
    for name in ("Annotations", "JPEGImages"):
        (voc / name).symlink_to(source / name)
    names = (source / "ImageSets" / "Main" / "train.txt").read_text().split()
    (lists / "trainval.txt").write_text("\n".join(names[:12]))
    (lists / "test.txt").write_text(names[12])
    (voc / "labels.txt").write_text("RBC\nWBC\nPlatelets")

    monkeypatch.syspath_prepend(PYTORCH_SSD)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    from vision.ssd.mobilenetv1_ssd import create_mobilenetv1_ssd

    torch.manual_seed(0)
    create_mobilenetv1_ssd(4).save(start := tmp_path / "start.pth")
    # train_ssd.py has no flag for a seed.
    (site := tmp_path / "site").mkdir()
    (site / "sitecustomize.py").write_text(SEEDS)
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)

    def finish(folder):
        shutil.copy(start, folder / "before.pt")
        next(folder.glob("mb1-ssd-Epoch-0-*.pth")).rename(folder / "after.pt")

    flags = ["--dataset-type=voc", f"--data={voc}", f"--resume={start}", "--batch-size=4", "--epochs=1", "--workers=1"]
    script = Path(PYTORCH_SSD, "train_ssd.py")
    compare(tmp_path, EVIDENCE, lambda folder: [script, *flags, f"--model-dir={folder}"], finish)
