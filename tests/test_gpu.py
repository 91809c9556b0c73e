"""Exactness, budgets, recovery and several devices on real CUDA. `make test-gpu` runs them.

They need 8 GB of a GPU that nothing else is using, and neither cargo nor an editable install.
`ANYBATCH_TEST_GPU=cpu` runs them on the CPU at a smaller size, which tries the tests' own logic.
"""

import copy
import gc
import importlib.util
import json
import os
from concurrent.futures import ThreadPoolExecutor, wait

import anybatch
import pytest
import torch
from anybatch.models.base.detector import Target
from anybatch.models.inception.backbone import image_extractor
from anybatch.models.ssd import Ssd
from safetensors.torch import load_file
from support import MIB, ROOT, assert_same_step, command, python, randn, relative_error, write_clips, write_scenes
from test_ranks import FAMILIES, TORCHRUN, assert_same_run, rows_of
from torch import nn

IS_DRY_RUN = os.environ.get("ANYBATCH_TEST_GPU") == "cpu"
GPUS = [] if IS_DRY_RUN else [f"cuda:{index}" for index in range(torch.cuda.device_count())]
DEVICE = GPUS[0] if GPUS else "cpu"
pytestmark = pytest.mark.skipif(not GPUS and not IS_DRY_RUN, reason="needs a GPU, and `make test-gpu`")
needs_gpu = pytest.mark.skipif(not GPUS, reason="needs a GPU")
needs_yolo = pytest.mark.skipif(not importlib.util.find_spec("ultralytics"), reason="needs anybatch[yolo]")
UNSAVED = ["--weights=none", "--checkpoint-every=never", "--eval-every=never"]


@pytest.fixture(autouse=True)
def _leave_the_gpu_free():
    yield
    gc.collect()
    for gpu in GPUS[:1]:
        torch.cuda.set_per_process_memory_fraction(1.0, gpu)
        torch.cuda.empty_cache()


def trained(out, *flags):
    """In this process, which saves starting PyTorch and CUDA for each run."""
    anybatch._engine.call(["train", *map(str, flags), *UNSAVED, f"--out={out}"])
    return out


def peak_of_training(out, *flags):
    """In a process of its own, watched from outside: by the driver, or in a dry run by the kernel."""
    arguments = ["train", *flags, *UNSAVED, "--devices", DEVICE, "--out", out]
    free = [torch.cuda.mem_get_info(DEVICE)[0]] if GPUS else []
    with ThreadPoolExecutor() as threads:
        running = threads.submit(command, *arguments)
        while GPUS and wait([running], timeout=0.002).not_done:
            free.append(torch.cuda.mem_get_info(DEVICE)[0])
    done = running.result()
    assert done.status == 0, done.err
    return free[0] - min(free) if GPUS else done.peak_bytes


def test_doctor_passes():
    done = command("doctor", "--devices", DEVICE, "--json", *["--precision=fp32"] * IS_DRY_RUN)
    assert done.out, done.err
    checks = json.loads(done.out)["checks"]
    assert {check["name"]: check["error"] for check in checks if not check["ok"]} == {}
    assert done.status == 0
    assert any(check["strategy"] == "offload-file" and check["channels_last"] for check in checks) == bool(GPUS)


@pytest.fixture(scope="module", params=[pytest.param(name, marks=[needs_yolo] * (name == "yolo")) for name in FAMILIES])
def on_cpu(request, tmp_path_factory):
    """A recipe, and its run on the CPU."""
    folder = tmp_path_factory.mktemp(request.param)
    data = write_clips(folder / "data") if request.param == "tdan" else write_scenes(folder / "data", polygons=True)
    recipe = [data, *FAMILIES[request.param], "--batch=5", "--steps=2", "--precision=fp64"]
    return recipe, trained(folder / "run", *recipe, "--devices=cpu")


@pytest.mark.parametrize(
    "flag", ["--strategy=whole", "--strategy=rebuild", "--strategy=recompute", "--strategy=offload", "--micro-batch=2"]
)
def test_every_strategy_gives_the_cpus_run(on_cpu, tmp_path, flag):
    assert_same_run(trained(tmp_path, *on_cpu[0], "--devices", DEVICE, flag), on_cpu[1])


def test_inception_has_the_cpus_gradient_in_the_channels_last_layout():
    reference, images = image_extractor(live_norm=False).double(), randn(2, 3, 70, 83)
    own = copy.deepcopy(reference).to(DEVICE, memory_format=torch.channels_last)
    reference(images).square().sum().backward()
    own(images.to(DEVICE, memory_format=torch.channels_last)).square().sum().backward()
    assert_same_step(own.cpu(), reference)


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


@pytest.mark.parametrize(("strategy", "micro_batch"), [("offload", 24), ("page", 2)])
def test_a_detector_whose_tensors_go_to_a_file_gives_the_plain_gradient(strategy, micro_batch):
    torch.manual_seed(0)
    own = Ssd(2, box=1, cls=1, match_iou=0.5, neg_pos_ratio=3)
    own.network.to(DEVICE, torch.float64)
    reference, images = copy.deepcopy(own), (randn(24, 3, 160, 160) * 50 + 127).to(DEVICE)
    box, label = images.new_tensor([[20, 30, 110, 120]]), torch.ones(1, dtype=torch.int64, device=DEVICE)
    targets = [Target(box + key, label, (160, 160), key) for key in range(len(images))]

    def loss_fn(_, images, targets):
        return own.loss(images.clone(), targets)

    def plain(count):
        terms = reference.loss(images[:count].clone(), targets[:count])
        sum(term.total / term.count for term in terms.values()).backward()

    # With the whole card free the pager would evict nothing. The plain step takes about 1 GiB more than two images.
    small = anybatch.Step(own.network, loss_fn, strategy="whole")
    small(images[:2], targets[:2])
    plain(2)
    memory = small.plan.peak_bytes + 128 * MIB if strategy == "page" else None
    step = anybatch.Step(
        own.network, loss_fn, strategy=strategy, micro_batch=micro_batch, memory=memory, host_memory=16 * MIB
    )
    for _ in range(2):
        step(images, targets)
        assert step.moved_bytes > 32 * MIB
    for _ in range(2):
        plain(len(images))
    assert_same_step(own.network, reference.network)


class LargeRecipe:
    """One SGD step, which moves the weights by the gradient. On a GPU the plain step takes about 4.5 GiB in fp32."""

    def __init__(self, scenes, folder):
        self._folder, self._flags = folder, [scenes, "--model=yolov8n", "--optimizer=sgd", "--warmup=0", "--lr=1"]
        self._flags += ["--weight-decay=0", "--set=clip_norm=0", "--set=ema_decay=0", "--augment=none"]
        self.resting = peak_of_training(folder / "start", *self._flags, "--imgsz=64x64", "--batch=2", "--steps=0")
        self._start = load_file(folder / "start" / "last.safetensors")
        self._flags += ["--batch=8", "--steps=1", "--imgsz=512x512" if IS_DRY_RUN else "--imgsz=1024x1024"]
        self.plain = {"fp32": self.run("fp32", "--strategy=whole")}

    def run(self, precision, flag):
        """The peak, the parameters' update, and the strategy."""
        out = self._folder / f"{precision}{flag}"
        peak = peak_of_training(out, *self._flags, f"--precision={precision}", flag)
        weights = load_file(out / "last.safetensors")
        update = {name: weights[name] - self._start[name] for name in weights if name.endswith(("weight", "bias"))}
        return peak, update, rows_of(out)[0]["strategy"]


@pytest.fixture(scope="module")
def large(scenes, tmp_path_factory):
    return LargeRecipe(scenes, tmp_path_factory.mktemp("large"))


@needs_yolo
@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
def test_a_step_that_is_too_large_keeps_its_budget_and_its_gradient(large, precision):
    if GPUS and precision == "bf16" and not torch.cuda.is_bf16_supported(including_emulation=False):
        pytest.skip("this GPU has no bf16")
    if IS_DRY_RUN and precision == "fp16":
        pytest.skip("fp16 takes many minutes on a CPU")
    plain_peak, plain_update, _ = large.plain.get(precision) or large.run(precision, "--strategy=whole")
    budget = (large.resting + plain_peak) // 2
    peak, update, strategy = large.run(precision, f"--memory={budget}B")
    assert large.resting < peak <= budget
    assert strategy != "whole"
    wanted = large.plain["fp32"][1]
    assert sum(float(each.abs().sum()) for each in wanted.values()) > 0
    print(
        "ERR",
        precision,
        relative_error(update, wanted),
        relative_error(plain_update, wanted),
        relative_error(update, plain_update),
        strategy,
        peak,
        budget,
        plain_peak,
    )
    assert relative_error(update, wanted) <= max(1e-3, 2 * relative_error(plain_update, wanted))


@needs_gpu
def test_a_step_recovers_when_its_memory_is_taken_away():
    def model():
        torch.manual_seed(0)
        blocks = (nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.Tanh()) for _ in range(8))
        return nn.Sequential(*blocks).double().to(DEVICE)

    own, reference, images = model(), model(), randn(16, 16, 256, 256).to(DEVICE)
    step = anybatch.Step(own, lambda model, x: anybatch.Mean(model(x).pow(3).sum(), len(x)))
    step(images)
    torch.cuda.empty_cache()
    # The plain step holds about 2 GiB.
    taken = torch.empty(torch.cuda.mem_get_info()[0] - 1024 * MIB, dtype=torch.uint8, device=DEVICE)
    with pytest.warns(UserWarning, match="Memory ran out"):
        step(images)
    del taken
    for _ in range(2):
        (reference(images).pow(3).sum() / len(images)).backward()
    assert_same_step(own, reference)


@needs_gpu
def test_the_loader_pins_its_images(scenes):
    assert next(iter(anybatch.Loader(scenes, batch=2))).images.is_pinned()
