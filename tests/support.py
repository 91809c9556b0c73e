"""What the tests share."""

import itertools
import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import anybatch
import numpy as np
import pytest
import torch
from anybatch._engine import PagerSettings, Plan
from PIL import Image

ROOT = Path(__file__).resolve().parents[1]
MIB = 1 << 20


def real_data(name):
    path = ROOT.parent / "shared" / "data" / name
    if not path.exists():
        (pytest.fail if "CI" in os.environ else pytest.skip)(f"{path} is missing")
    return path


def rust_example(name):
    crates = ["--profile=bench", "--workspace", "--exclude=anybatch-fuzz"]
    command = ["cargo", "build", *crates, "--example", name, "--message-format=json"]
    messages = subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout.splitlines()
    return next(path for message in messages if (path := json.loads(message).get("executable")))


class Finished(NamedTuple):
    status: int
    out: str
    err: str
    peak_bytes: int


# A child's peak starts from its parent's, so a small process in between does the measuring.
_MEASURE = """
import os, signal, subprocess, sys
child = subprocess.Popen([sys.executable, *sys.argv[3:]])
signal.signal(signal.SIGALRM, lambda *_: child.kill())
signal.alarm(int(sys.argv[2]))
_, status, usage = os.wait4(child.pid, 0)
print(usage.ru_maxrss * 1024, file=open(sys.argv[1], "w"))
sys.exit(os.waitstatus_to_exitcode(status))
"""


def python(*arguments, seconds=300):
    with tempfile.NamedTemporaryFile("r") as peak:
        command = [sys.executable, "-c", _MEASURE, peak.name, str(seconds), *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True)
        return Finished(done.returncode, done.stdout, done.stderr, int(peak.read()))


def command(*arguments, seconds=300):
    return python("-m", "anybatch", *arguments, seconds=seconds)


def call(*words):
    """A command, in this process. Returns what it would print."""
    return anybatch._engine.call(list(map(str, words)))


def write_scenes(folder, *, objects=3, polygons=False):
    """A YOLO dataset of rectangles, in images of several shapes. The first of each split has no objects."""
    chance = random.Random(0)
    for split, count in (("train", 9), ("val", 3)):
        for kind in ("images", "labels"):
            (folder / kind / split).mkdir(parents=True)
        for index in range(count):
            width, height = [(128, 96), (160, 80), (96, 128)][index % 3]
            pixels, rows = np.random.default_rng([index, count]).integers(0, 90, (height, width, 3), np.uint8), []
            for _ in range(objects if index else 0):
                label, size = chance.randrange(2), chance.uniform(0.2, 0.5)
                x, y = chance.uniform(0, 1 - size), chance.uniform(0, 1 - size)
                pixels[int(y * height) : int((y + size) * height), int(x * width) : int((x + size) * width), label] += (
                    150
                )
                outline = [x, y, x + size, y, x + size, y + size, x, y + size]
                row = outline if polygons else [x + size / 2, y + size / 2, size, size]
                rows.append(" ".join(map(str, [label, *row])) + "\n")
            Image.fromarray(pixels).save(folder / "images" / split / f"{index}.png")
            (folder / "labels" / split / f"{index}.txt").write_text("".join(rows))
    (folder / "data.yaml").write_text("train: images/train\nval: images/val\nnames: [red, green]\n")
    return folder


def write_clips(folder, *, small_frames=False):
    """Three clips of noise in TDAN's layout, whose names do not sort as text and whose sides 4 does not divide."""
    generator = np.random.default_rng(0)
    for split, name in (("train", "a"), ("train", "b"), ("val", "c")):
        for kind, shape in [("HR", (33, 42, 3)), ("LR_bicubic", (8, 10, 3))][: 1 + small_frames]:
            (clip := folder / split / kind / name).mkdir(parents=True)
            for number in range(5, 12):
                Image.fromarray(generator.integers(0, 256, shape, np.uint8)).save(clip / f"frame{number}.png")
    return folder


def relative_error(found, wanted):
    """L2, over two dicts of tensors with the same keys. If `wanted` is all zeros, the error is absolute."""
    assert found.keys() == wanted.keys()
    difference = sum(float((found[key].double() - wanted[key].double()).square().sum()) for key in wanted)
    return (difference / (sum(float(each.double().square().sum()) for each in wanted.values()) or 1)) ** 0.5


def gradients_of(model):
    return {name: each.grad.clone() for name, each in model.named_parameters() if each.grad is not None}


def statistics_of(model):
    """Means and variances apart, since variances near 1 would hide an error in small means."""
    kinds = ("running_mean", "running_var", "num_batches_tracked")
    return [{name: each.clone() for name, each in model.named_buffers() if name.endswith(kind)} for kind in kinds]


def assert_same_step(model, reference, tolerance=1e-9):
    assert relative_error(gradients_of(model), gradients_of(reference)) <= tolerance
    for found, wanted in zip(statistics_of(model), statistics_of(reference), strict=True):
        assert relative_error(found, wanted) <= tolerance


MIXES = [
    dict(zip(("rebuild", "recompute", "offload"), flags, strict=True)) for flags in itertools.product((0, 1), repeat=3)
]


def plan_of(
    group, micro_batch, syncs=False, blocks=(), *, rebuild=False, recompute=False, offload=False, page=False, host=0
):
    """Each block begins a segment, and every other segment has room for what leaves late or comes back early."""
    windows = itertools.cycle([0, MIB])
    segments = [(name, bool(rebuild), bool(offload), window := next(windows), window) for name in ["", *blocks]]
    return Plan._of(
        group,
        micro_batch,
        syncs,
        recomputed=blocks if recompute else (),
        segments=segments if rebuild or offload else (),
        # With no room at all, every page leaves after every operation.
        pager=PagerSettings(0, 0, host=host, folder=ROOT / "target") if page else None,
        host=host,
    )


def randn(*shape, seed=0):
    return torch.randn(*shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
