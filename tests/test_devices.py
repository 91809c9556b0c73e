"""`anybatch devices` and `--devices`, on a stand-in for NVIDIA's library; and tensors that stay on their device."""

import contextlib
import json
import subprocess
from types import SimpleNamespace

import pytest
import torch
from anybatch import RefusedError
from anybatch._engine import out_of_memory
from anybatch.models.tdan import Tdan
from anybatch.step.core.batch import tensors_in
from anybatch.step.core.precision import computing_at
from anybatch.step.devices.cuda_support import check_kernels
from support import python
from test_exactness import batch_of, detector_of
from torch._subclasses import FakeTensorMode

# Cards have the handles 1 and 2. With MIG, card N's one instance is in its second slot, and has the handle 10 N.
NVML = """
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
typedef unsigned long long bytes;
typedef struct { unsigned pid; bytes used; unsigned gpu_instance, compute_instance; } process;
enum { NOT_SUPPORTED = 3, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7 };
static const char *setting(const char *name, size_t card, const char *otherwise) {
    char key[32];
    snprintf(key, sizeof key, "CARD%zu_%s", card, name);
    return getenv(key) ? getenv(key) : otherwise;
}
int nvmlInit_v2(void) { static int calls; return calls++ ? NOT_SUPPORTED : 0; }
int nvmlShutdown(void) { return 0; }
int nvmlSystemGetDriverVersion(char *text, unsigned room) { snprintf(text, room, "550.54"); return 0; }
int nvmlSystemGetCudaDriverVersion_v2(int *version) { *version = atoi(setting("CUDA", 1, "12040")); return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 2; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, size_t *card) { *card = index + 1; return 0; }
int nvmlDeviceGetHandleByUUID(const char *uuid, size_t *card) {
    *card = atoi(uuid + 4);
    return (strncmp(uuid, "MIG-", 4) ? *card == 1 || *card == 2 : *card == 10) ? 0 : NOT_FOUND;
}
int nvmlDeviceGetName(size_t card, char *text, unsigned room) {
    snprintf(text, room, setting("NAME", card, "Card %zu"), card);
    return 0;
}
int nvmlDeviceGetUUID(size_t card, char *text, unsigned room) {
    snprintf(text, room, "%s-%zua", card < 10 ? "GPU" : "MIG", card);
    return 0;
}
int nvmlDeviceGetMemoryInfo_v2(size_t card, bytes *out) { out[1] = card * 12 << 30; out[3] = card << 30; return 0; }
int nvmlDeviceGetCudaComputeCapability(size_t card, int *major, int *minor) {
    return sscanf(setting("CAPABILITY", card, "8.6"), "%d.%d", major, minor) != 2;
}
int nvmlDeviceGetMigMode(size_t card, unsigned *current, unsigned *pending) {
    *current = *pending = 1;
    return setting("INSTANCES", card, NULL) ? 0 : NOT_SUPPORTED;
}
int nvmlDeviceGetMaxMigDeviceCount(size_t card, unsigned *count) { *count = 7; return 0; }
int nvmlDeviceGetMigDeviceHandleByIndex(size_t card, unsigned slot, size_t *instance) {
    *instance = card * 10;
    return slot == 1 && atoi(setting("INSTANCES", card, "0")) ? 0 : NOT_FOUND;
}
int nvmlDeviceGetComputeRunningProcesses_v3(size_t card, unsigned *count, process *out) {
    unsigned room = *count;
    *count = setting("OURS", card, NULL) ? 2 : 1;
    if (room < *count) return INSUFFICIENT_SIZE;
    out[0] = (process){getpid() + 1, 7ull << 30};
    if (*count > 1) out[1] = (process){getpid(), strtoull(setting("OURS", card, NULL), NULL, 10)};
    return 0;
}
"""
# Runs a command beside a PyTorch that was built for this CUDA, and fails if that is imported.
BESIDE = """
import sys, anybatch
anybatch._environment.torch_build = lambda: ("2.9", sys.argv[1] or None, False)
status = anybatch._engine.main(sys.argv[2:])
sys.exit(99 if "torch" in sys.modules else status)
"""


@pytest.fixture
def two_cards(tmp_path, monkeypatch):
    library = tmp_path / "libnvidia-ml.so.1"
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=NVML, text=True, check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")


def test_gpus_are_listed_within_the_schedulers_list(two_cards, monkeypatch):
    def listed():
        machine = json.loads(python("-c", BESIDE, "12.8", "devices", "--json").out)
        assert (machine["problem"], 0 < machine["cpu"]["free_bytes"] <= machine["cpu"]["total_bytes"]) == (None, True)
        return [
            (gpu["index"], gpu["name"], gpu["free_bytes"] >> 30, gpu["total_bytes"] >> 30) for gpu in machine["gpus"]
        ]

    assert listed() == [(0, "Card 1", 1, 12), (1, "Card 2", 2, 24)]
    for visible in ("1", "GPU-2", "1,7,0"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        assert listed() == [(0, "Card 2", 2, 24)]


@pytest.mark.parametrize(
    ("cuda", "flags", "words"),
    [
        ("12.8", ["--devices", "0", "2"], "there is no GPU 2"),
        ("", [], "built without CUDA"),
        ("13.0", ["--devices", "all"], "the driver runs CUDA up to 12.4, and PyTorch 2.9 needs 13.0"),
    ],
)
def test_unusable_devices_are_refused_before_anything_loads(two_cards, cuda, flags, words):
    done = python("-c", BESIDE, cuda, "train", "absent", *flags)
    assert (done.status, words in done.err, "1    Card 2, 2.00 GiB free of 24.0 GiB" in done.err) == (2, True, True)


def test_without_a_gpu_the_refusal_lists_the_cpu():
    done = python("-c", BESIDE, "12.8", "train", "absent", "--devices", "0", "1")
    assert (done.status, "there is no GPU 0" in done.err, "cores" in done.err) == (2, True, True)
    assert "give one size, or one per device" in python("-c", BESIDE, "", "train", "absent", "--memory", "1G", "2G").err


def test_a_process_is_charged_only_its_own_memory(two_cards, monkeypatch):
    def charged(*uuids):
        script = "import sys, anybatch; print(*map(anybatch._engine.process_gpu_bytes, sys.argv[1:]))"
        return python("-c", script, *uuids).out.split()

    monkeypatch.setenv("CARD1_OURS", "5000000000")
    monkeypatch.setenv("CARD10_OURS", "300")
    # The stand-in starts only once. Card 2 does not list this process, and 10 is a MIG instance.
    assert charged("GPU-1a", "GPU-2a", "GPU-3a", "GPU-10a", "GPU-1a") == [
        "5000000000",
        "None",
        "None",
        "300",
        "5000000000",
    ]
    monkeypatch.setenv("CARD1_OURS", str(2**64 - 1))
    assert charged("GPU-1a") == ["None"], "NVML's value for a figure that it lacks"
    monkeypatch.delenv("LD_LIBRARY_PATH")
    assert charged("GPU-10a") == ["None"]


def test_a_card_that_cuda_13_dropped_is_refused_before_anything_loads(two_cards, monkeypatch):
    def error(cuda, device):
        done = python("-c", BESIDE, cuda, "train", "absent", "--devices", device)
        assert done.status == 2
        return done.err.splitlines()[0]

    monkeypatch.setenv("CARD1_CUDA", "13000")
    monkeypatch.setenv("CARD1_CAPABILITY", "7.0")
    monkeypatch.setenv("CARD2_CAPABILITY", "7.5")
    assert all(words in error("13.0", 0) for words in ("no kernels for the Card 1", "capability 7.0", "cu126"))
    assert ("missing-path" in error("13.0", 1), "missing-path" in error("12.6", 0)) == (True, True)
    # CUDA's own order may make this the newer card.
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert "missing-path" in error("13.0", 0)


def stand_in_gpu(monkeypatch, capability, architectures, launch_error=None):
    def ones(*_, device):
        assert device == torch.device("cuda", 1)
        if launch_error:
            raise RuntimeError(launch_error)
        return torch.zeros(1)

    gpu = SimpleNamespace(name="Card", major=capability[0], minor=capability[1], gcnArchName="gfx1031")
    monkeypatch.setattr(torch.cuda, "get_device_properties", {1: gpu}.get)
    monkeypatch.setattr(torch.cuda, "get_arch_list", architectures.split)
    monkeypatch.setattr(torch, "ones", ones)
    monkeypatch.setattr(torch.version, "hip", "6.4" if "gfx" in architectures else None)


@pytest.mark.parametrize(
    ("capability", "architectures"),
    [
        ((8, 9), "sm_75 sm_86 sm_90"),
        ((6, 1), "sm_50 sm_60"),
        ((12, 0), "sm_80 compute_90"),
        ((9, 0), "sm_90a"),
        ((10, 3), "sm_100f"),
        ((11, 0), "sm_101"),
        ((10, 3), "gfx90a gfx1030"),
        ((7, 0), ""),
    ],
)
def test_a_card_with_compatible_kernels_is_accepted(monkeypatch, capability, architectures):
    stand_in_gpu(monkeypatch, capability, architectures)
    check_kernels(1)


@pytest.mark.parametrize(
    ("capability", "architectures", "launch_error", "words"),
    [
        ((7, 0), "sm_75 sm_80 compute_120", None, r"the Card, which is sm_70 \(it has sm_75, .*cu126"),
        ((6, 1), "sm_70 sm_75", None, "cu126"),
        ((3, 7), "sm_50", None, "newer GPU"),
        ((12, 0), "sm_80 sm_90 compute_90a compute_100f", None, "sm_120.*install a build"),
        ((10, 3), "sm_100a", None, "sm_103"),
        ((8, 7), "sm_80", "CUDA error: no kernel image is available for execution on the device", "sm_87"),
        ((10, 3), "gfx1030", "HIP error: invalid device function", "gfx1031"),
    ],
)
def test_a_card_without_kernels_is_refused_with_the_remedy(monkeypatch, capability, architectures, launch_error, words):
    stand_in_gpu(monkeypatch, capability, architectures, launch_error)
    with pytest.raises(RefusedError, match=words):
        check_kernels(1)


def test_a_full_card_is_not_said_to_lack_kernels(monkeypatch):
    stand_in_gpu(monkeypatch, (8, 6), "sm_86", "CUDA error: out of memory")
    with pytest.raises(RuntimeError, match="out of memory"):
        check_kernels(1)


def test_cudnns_ways_to_run_out_of_memory_are_recognised():
    for text in (
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "GET was unable to find an engine",
    ):
        assert (out_of_memory(RuntimeError(f"{text}\nmore")), out_of_memory(ValueError(text))) == (text, None)
    assert out_of_memory(MemoryError()) == ""


# Ends a command where it would open a GPU, with the name that it would open.
UNTIL_OPENED = """
import sys, types, anybatch
anybatch._environment.torch_build = lambda: ("2.9", "12.4", False)
def choose(name):
    raise anybatch.RefusedError(f"opens {name}")
sys.modules["anybatch.step.devices"] = types.SimpleNamespace(choose=choose)
sys.exit(anybatch._engine.main(sys.argv[1:]))
"""


def planning(scenes, *flags):
    return python("-c", UNTIL_OPENED, "plan", scenes, "--model=yolov8n", "--weights=none", *flags).err


def test_mig_needs_no_list_of_visible_devices(two_cards, scenes, monkeypatch):
    assert "opens GPU-2a" in planning(scenes, "--devices=1")
    monkeypatch.setenv("CARD1_INSTANCES", "1")
    monkeypatch.setenv("CARD2_INSTANCES", "1")
    assert "opens cuda:0" in planning(scenes)
    refusal = planning(scenes, "--devices=1")
    assert ("set CUDA_VISIBLE_DEVICES=MIG-20a" in refusal, "MIG-10a, 10.0 GiB free" in refusal) == (True, True)
    monkeypatch.setenv("CARD1_INSTANCES", "0")
    assert "GPU 0 is in MIG mode and has no instance" in planning(scenes)
    assert "opens cuda:0" in planning(scenes, "--devices=1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-20a")
    assert "opens cuda:0" in planning(scenes)


def test_one_unreliable_card_takes_fp16_from_every_worker(two_cards, scenes, monkeypatch):
    note = "default precision is fp32, since fp16 can give NaN losses on the NVIDIA GeForce GTX 1660 SUPER"
    monkeypatch.setenv("CARD2_NAME", "NVIDIA GeForce GTX 1660 SUPER")
    assert planning(scenes, "--devices=1").count(note) == 1
    assert note not in planning(scenes, "--devices=0") + planning(scenes, "--devices=1", "--precision=fp16")
    worker = {"TORCHELASTIC_RUN_ID": "a", "RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    for name, value in worker.items():
        monkeypatch.setenv(name, value)
    first = planning(scenes)
    assert (note in first, "opens GPU-1a" in first) == (True, True)
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert "give every machine --precision fp32" in planning(scenes)


def outputs_on(device, family):
    """Of all that does not branch on values."""
    if family == "tdan":
        network, shape = Tdan(output=1, alignment=0.25).network, (2, 5, 3, 8, 8)
    else:
        network, shape = detector_of(family, "fp32").network, (2, 3, 64, 96)
        network = network.backbone if family == "rcnn" else network
    with FakeTensorMode() if device == "cuda" else contextlib.nullcontext():
        state = dict([*network.named_parameters(), *network.named_buffers()])
        state = {name: torch.empty(each.shape, dtype=each.dtype, device=device) for name, each in state.items()}
        trained = [state[name].requires_grad_(device == "meta") for name, _ in network.named_parameters()]
        return tensors_in(torch.func.functional_call(network, state, torch.zeros(shape, device=device))), trained


@pytest.mark.parametrize("family", ["ssd", "yolo", "rcnn", "tdan"])
def test_networks_run_on_fake_cuda_tensors_and_differentiate_on_the_meta_device(family):
    assert {each.device.type for each in outputs_on("cuda", family)[0]} == {"cuda"}
    outputs, trained = outputs_on("meta", family)
    sum(each.sum() for each in outputs).backward()
    assert {each.grad.device.type for each in trained if each.grad is not None} == {"meta"}


# YOLO's loss is Ultralytics' own, and moves its tensors after making them.
@pytest.mark.parametrize("family", ["ssd", "rcnn", "mask-rcnn"])
def test_a_detector_makes_no_tensor_on_the_default_device(family):
    """Losses branch on values, which fake tensors lack. Here the model's device is the CPU and the default is not."""
    detector, (images, targets) = detector_of(family), batch_of((2, 0))
    with computing_at("fp64", torch.device("cpu")), torch.device("meta"):
        sum(term.total for term in detector.loss(images.clone(), targets).values()).backward()
        with torch.no_grad():
            found = detector.eval().predict(images)
    assert {each.device.type for each in (found.boxes[0], found.scores[0])} == {"cpu"}
