"""The manual's examples, at a small size, and its links. The compat crate's tests run those of docs/from."""

import os
import re
import shlex
import shutil
import subprocess
import sys

import anybatch
import pytest
import torch
from support import ROOT, real_data, write_clips, write_scenes

SMALL = {"weights": "none", "batch": 2, "group": 2, "imgsz": 64, "devices": "cpu", "memory": "16GiB", "steps": 1}
FEW_REGIONS = ["--set=rcnn.roi_regions=4", "--set=rcnn.proposals=8"]


def examples(language):
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]:
        for number, block in enumerate(re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)):
            if language == "python" or re.search("^anybatch ", block, re.M):
                yield pytest.param(block, id=f"{page.stem}-{number}")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Has all that the examples name."""
    folder = tmp_path_factory.mktemp("manual")
    scenes = write_scenes(tmp_path_factory.mktemp("polygons"), polygons=True)
    anybatch._engine.call(["convert", str(scenes), f"--out={folder / 'coco'}"])
    shutil.copytree(scenes, folder / "football")
    shutil.copy(folder / "coco" / "val.json", folder / "instances_val2017.json")
    shutil.copytree(scenes / "images" / "val", folder / "val2017")
    (folder / "stills").mkdir()
    shutil.copy(scenes / "images" / "val" / "1.png", folder / "stills" / "1.jpg")
    for name in ("vimeo_septuplet", "Vid4"):
        write_clips(folder / name)
    shutil.copytree(real_data("multi-format") / "pascalvoc_format", folder / "VOC2007" / "Annotations")
    shutil.copytree(real_data("multi-format") / "images", folder / "VOC2007" / "JPEGImages")
    if shutil.which("ffmpeg"):
        source = ["-f", "lavfi", "-i", "testsrc=size=64x48:rate=2:duration=1"]
        subprocess.run(["ffmpeg", "-v", "error", *source, folder / "match.mp4"], check=True)
    anybatch.train(scenes, model="yolov8n", out=folder / "runs" / "football", **SMALL)
    anybatch._engine.call(["train", str(scenes), *small_flags([]), f"--out={folder / 'runs' / 'coco'}"])
    shutil.copytree(folder / "runs" / "coco", folder / "runs" / "first")
    return folder


def small_flags(words):
    is_video = any("vimeo" in word for word in words)
    flags = [f"--{name}={value}" for name, value in (SMALL | {"imgsz": 6} if is_video else SMALL).items()]
    if is_video or re.search("yolo|ssd", " ".join(words)):
        return flags
    return flags + FEW_REGIONS + ["--backbone=resnet10t"] * ("inception" not in " ".join(words))


def assert_starts(words, folder):
    """Stand-ins take the place of the reader's scripts and of other tools. test_run_trainers.py runs real ones."""
    (folder / "package").mkdir(exist_ok=True)
    for name in ("train.py", "train_net.py", "train_ssd.py", "package/train.py", "yolo", "torchrun"):
        (folder / name).write_text(f"#!{sys.executable}\nprint('started')")
        (folder / name).chmod(0o755)
    launch, environment = [sys.executable, "-m", "anybatch", *words], os.environ | {"PATH": str(folder)}
    assert subprocess.check_output(launch, cwd=folder, env=environment, text=True) == "started\n"


@pytest.mark.parametrize("block", list(examples("sh")))
def test_commands(files, tmp_path, monkeypatch, block):
    if ".mp4" in block and not shutil.which("ffmpeg"):
        pytest.skip("ffmpeg is not installed")
    monkeypatch.chdir(files)
    shard = real_data("tfrecord-masks") / "train_data@1"
    for line in re.findall("^anybatch (.*)", block.replace("data.yaml", "football/data.yaml"), re.M):
        words = shlex.split(
            re.sub(r"--epochs \d+|--page-dir ~\S+", "", line.replace("train.record@10", str(shard))), comments=True
        )
        if words[0] == "run":
            assert_starts(words, tmp_path)
        else:
            assert anybatch._engine.call(words + small_flags(words) * (words[0] == "train"))


@pytest.mark.parametrize("block", list(examples("python")))
def test_programs(files, monkeypatch, block):
    if block.startswith("# train.py"):
        # Part of a script for another trainer, with nothing of anybatch in it.
        assert compile(block, "train.py", "exec")
        assert "anybatch" not in block
        return
    monkeypatch.chdir(files)
    for name, value in {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "DO_NOT_TRACK": "true"}.items():
        monkeypatch.setenv(name, value)
    for tracker in re.findall("^import (wandb|mlflow)", block, re.M):
        pytest.importorskip(tracker)
    monkeypatch.setattr(anybatch, "train", lambda data, train=anybatch.train, **own: train(data, **own | SMALL))
    monkeypatch.setattr(anybatch, "Loader", lambda data, cls=anybatch.Loader, **own: cls(data, **own | {"imgsz": 64}))
    monkeypatch.setattr(anybatch, "Step", lambda *given, cls=anybatch.Step, **own: cls(*given, memory="16GiB"))
    monkeypatch.setattr(anybatch, "wrap", lambda model, wrap=anybatch.wrap, **own: wrap(model, memory="16GiB"))
    model, images, labels = torch.nn.Linear(3, 2), torch.rand(4, 3), torch.tensor([0, 1, 1, 0])
    names = {"anybatch": anybatch, "F": torch.nn.functional, "device": "cpu", "model": model, "images": images}
    names |= {"targets": labels, "loader": [(images, labels)], "optimizer": torch.optim.SGD(model.parameters())}
    names["loss_fn"] = lambda model, images, labels: torch.nn.functional.cross_entropy(model(images), labels)
    exec(block.replace("data.yaml", "football/data.yaml"), names)
    assert ("Step(" in block or ".backward()" in block) == (model.weight.grad is not None)


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            headings = re.findall("^#+ (.*)", (page.parent / file if file else page).read_text(), re.M)
            anchors = [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
            assert not anchor or anchor in anchors, (page, file, anchor)
