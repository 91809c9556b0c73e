"""`anybatch devices` and `--devices`, on a stand-in for NVIDIA's library; and tensors that stay on their device."""

import contextlib
import json
import subprocess

import pytest
import torch
from anybatch.models.tdan import Tdan
from anybatch.step.batch import tensors_in
from anybatch.step.precision import computing_at
from support import python
from test_exactness import batch_of, detector_of
from torch._subclasses import FakeTensorMode

NVML = """
#include <stdio.h>
#include <stdlib.h>
typedef unsigned long long bytes;
int nvmlInit_v2(void) { return 0; }
int nvmlShutdown(void) { return 0; }
int nvmlSystemGetDriverVersion(char *text, unsigned room) { snprintf(text, room, "550.54"); return 0; }
int nvmlSystemGetCudaDriverVersion_v2(int *version) { *version = 12040; return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 2; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, size_t *card) { *card = index + 1; return 0; }
int nvmlDeviceGetName(size_t card, char *text, unsigned room) { snprintf(text, room, "Card %zu", card); return 0; }
int nvmlDeviceGetUUID(size_t card, char *text, unsigned room) { snprintf(text, room, "GPU-%zua", card); return 0; }
int nvmlDeviceGetMemoryInfo_v2(size_t card, bytes *out) { out[1] = card * 12 << 30; out[3] = card << 30; return 0; }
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
    assert "give one, or one a device" in python("-c", BESIDE, "", "train", "absent", "--memory", "1G", "2G").err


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
            found = detector.predict(detector.network.eval(), images, [each.size for each in targets])
    assert {each.device.type for each in (found.boxes[0], found.scores[0])} == {"cpu"}
