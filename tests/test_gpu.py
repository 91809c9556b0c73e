"""Exactness, budgets, recovery and several devices on real CUDA. `make test-gpu` runs them."""

import anybatch
import pytest
import torch
from support import MIB, ROOT, assert_same_step, command, python, randn, write_clips, write_scenes
from test_ranks import FAMILIES, TORCHRUN, assert_same_run, rows_of
from torch import nn

GPUS = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
pytestmark = pytest.mark.skipif(not GPUS, reason="needs a GPU, and `make test-gpu`")


def trained(out, *flags):
    done = command("train", *flags, "--weights=none", "--checkpoint-every=never", "--out", out)
    assert done.status == 0, done.err
    return out


@pytest.fixture(scope="module", params=FAMILIES)
def on_cpu(request, tmp_path_factory):
    """A recipe, and its run on the CPU."""
    folder = tmp_path_factory.mktemp(request.param)
    data = write_clips(folder / "data") if request.param == "tdan" else write_scenes(folder / "data", polygons=True)
    recipe = [data, *FAMILIES[request.param], "--batch=5", "--steps=3", "--precision=fp64", "--eval-every=never"]
    return recipe, trained(folder / "run", *recipe, "--devices=cpu")


@pytest.mark.parametrize("flags", [[], ["--micro-batch=2"], ["--strategy=recompute"], ["--strategy=page"]])
def test_every_strategy_gives_the_cpus_run(on_cpu, tmp_path, flags):
    assert_same_run(trained(tmp_path, *on_cpu[0], "--devices", GPUS[0], *flags), on_cpu[1])


@pytest.mark.skipif(len(GPUS) < 2, reason="needs two GPUs")
def test_several_gpus_give_the_cpus_run(on_cpu, tmp_path):
    recipe, wanted = on_cpu
    assert_same_run(trained(tmp_path / "teams", *recipe, "--devices", *GPUS[:3]), wanted)
    alone = trained(tmp_path / "alone", *recipe, "--group=2", "--devices=cpu")
    assert_same_run(trained(tmp_path / "groups", *recipe, "--group=2", "--devices", *GPUS[:2]), alone)


@pytest.mark.skipif(len(GPUS) < 3, reason="needs three GPUs")
def test_step_over_nccl(scenes, tmp_path):
    done = python(*TORCHRUN, "--nproc-per-node=3", ROOT / "tests" / "ranks_scenarios.py", scenes, tmp_path)
    assert done.status == 0, done.err


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
def test_a_step_that_is_far_too_large_keeps_to_its_budget(scenes, tmp_path, precision):
    flags = ["--model=yolov8n", "--imgsz=1280x1280", "--batch=16", "--steps=2", f"--precision={precision}"]
    steps = rows_of(trained(tmp_path, scenes, *flags, "--devices", GPUS[0], "--memory=2GiB"))[:2]
    assert all(row["peak_bytes"] <= 2048 * MIB and row["strategy"] != "whole" for row in steps)


def test_a_step_recovers_when_its_memory_is_taken_away():
    def model():
        torch.manual_seed(0)
        blocks = (nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.Tanh()) for _ in range(8))
        return nn.Sequential(*blocks).double().to(GPUS[0])

    own, reference, images = model(), model(), randn(16, 16, 256, 256).to(GPUS[0])
    step = anybatch.Step(own, lambda model, x: anybatch.Mean(model(x).pow(3).sum(), len(x)))
    step(images)
    torch.cuda.empty_cache()
    # The plain step holds about 2 GiB.
    taken = torch.empty(torch.cuda.mem_get_info()[0] - 1024 * MIB, dtype=torch.uint8, device=GPUS[0])
    with pytest.warns(UserWarning, match="Memory ran out"):
        step(images)
    del taken
    for _ in range(2):
        (reference(images).pow(3).sum() / len(images)).backward()
    assert_same_step(own, reference)


def test_the_loader_pins_its_images(scenes):
    assert next(iter(anybatch.Loader(scenes, batch=2))).images.is_pinned()
