"""Time an image for each strategy, interleaved with plain PyTorch.

    python benchmarks/step_time.py whole split quarter batch32 batch32-bypassed operation

Each contender is a process of its own with one compute thread. They take turns, a forward and backward pass each, and
the medians after the first round are compared. CPU time includes the pager's threads and the kernel's copying.
In the `gpu` case each contender ends before the next starts, so that 8 GB are enough.
"""

from __future__ import annotations

import argparse
import importlib.util
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Mapping
from contextlib import nullcontext
from itertools import product
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, NamedTuple

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

FAMILIES = Path(__file__).parents[1] / "python" / "anybatch" / "models"
OBJECTS = 24
MIB = 1 << 20
FULL_HD = (1920, 1088)


class Contender(NamedTuple):
    name: str
    batch: int
    # `Step`'s keywords, or `None` for plain PyTorch. A `memory` below 1 is a share of the plain step's peak.
    options: Mapping[str, Any] | None = None
    bypasses_cache: bool = False


class Case(NamedTuple):
    model: str
    size: tuple[int, int]
    rounds: int
    # Plain PyTorch comes first.
    contenders: list[Contender]
    device: str = "cpu"
    # Whether to compute as training on a GPU does: in fp16, and channels-last.
    is_half: bool = False
    is_interleaved: bool = True


def paged(name: str, batch: int, memory: float) -> list[Contender]:
    options = {"memory": memory}
    return [Contender(name, batch, options), Contender(f"{name}, page cache bypassed", batch, options, True)]


CASES = {
    "whole": Case("yolov8n", (640, 384), 15, [Contender("plain", 8), Contender("whole", 8, {"strategy": "whole"})]),
    "split": Case("faster-rcnn", (512, 384), 6, [Contender("plain", 4), Contender("split", 4, {"micro_batch": 1})]),
    "quarter": Case("yolov8n", FULL_HD, 3, [Contender("plain", 8), *paged("a quarter of the peak", 8, 0.25)]),
    "gpu": Case(
        "yolov8n",
        FULL_HD,
        9,
        [
            Contender("plain", 8),
            *(Contender(name, 8, {"strategy": name}) for name in ("whole", "rebuild", "recompute", "offload")),
            Contender("half of the peak", 8, {"memory": 0.5}),
        ],
        "cuda",
        is_half=True,
        is_interleaved=False,
    ),
    # Apart, since each takes 38 GiB of disk.
    **{
        name: Case("yolov8n", FULL_HD, 2, [Contender("plain", 8), contender])
        for name, contender in zip(["batch32", "batch32-bypassed"], paged("1.5 GiB", 32, 1536 * MIB), strict=True)
    },
}


def workload(model: str, size: tuple[int, int], batch: int, device: str) -> tuple[Any, Any, Any, tuple[Any, Any]]:
    """A detector, its loss function, its plain step, and their arguments."""
    import torch
    from anybatch.models import build, built_in
    from anybatch.models.base.detector import Target

    torch.manual_seed(0)
    spec = tomllib.loads((FAMILIES / ("rcnn" if model == "faster-rcnn" else "yolo") / "spec.toml").read_text())
    defaults, divisor = spec["defaults"], 255 / built_in()[model]["input"]["pixel_max"]
    detector = build(defaults | {"model": model, "classes": "abcd", "backbone": "resnet18", "weights": "none"})
    detector.network.to(device)
    images = torch.randint(256, (batch, 3, *size[::-1]), dtype=torch.uint8, device=device)
    corners = (torch.rand(batch, OBJECTS, 2) * (torch.tensor(size) - 60)).to(device)
    labels = torch.zeros(OBJECTS, dtype=torch.int64, device=device)
    targets = [Target(torch.cat([each, each + 50], 1), labels, size, key) for key, each in enumerate(corners)]

    def loss_fn(_: torch.nn.Module, images: torch.Tensor, targets: list[Target]) -> Any:
        return detector.loss(images.float().div_(divisor), targets)

    def plain(*batch: Any) -> None:
        sum(term.total / max(term.count, 1) for term in loss_fn(detector.network, *batch).values()).backward()

    return detector, loss_fn, plain, (images, targets)


def work(case: Case, contender: Contender, turns: Connection) -> None:
    os.environ.update(OMP_NUM_THREADS="1", ANYBATCH_PAGE_CACHE="off" if contender.bypasses_cache else "on")
    import anybatch
    import torch
    from anybatch.selftest.peak import meter_of

    detector, loss_fn, plain, batch = workload(case.model, case.size, contender.batch, case.device)
    if case.is_half:
        detector.network.to(memory_format=torch.channels_last)
        batch = batch[0].contiguous(memory_format=torch.channels_last), batch[1]
    step = plain if contender.options is None else anybatch.Step(detector.network, loss_fn, **contender.options)
    meter, peak = meter_of(batch[0].device), 0
    while number := turns.recv():
        detector.network.zero_grad()
        # Watching a GPU slows its step, so there only the first round is watched, which is not timed.
        with meter.watching() if number == 1 or case.device == "cpu" else nullcontext():
            cpu, wall = time.process_time(), time.perf_counter()
            with torch.autocast(case.device, torch.float16, enabled=case.is_half):
                step(*batch)
            getattr(torch, case.device).synchronize()
            seconds = [(time.process_time() - cpu) / contender.batch, (time.perf_counter() - wall) / contender.batch]
        peak = max(peak, meter.peak, meter.used())
        turns.send((*seconds, peak, str(getattr(step, "plan", ""))))


def obstacle(case: Case) -> str | None:
    import torch

    if case.device == "cuda" and not torch.cuda.is_available():
        return "PyTorch finds no GPU"
    return (
        "Ultralytics is not installed" if "yolo" in case.model and not importlib.util.find_spec("ultralytics") else None
    )


def run(case: Case) -> None:
    context = multiprocessing.get_context("spawn")
    workers: list[tuple[BaseProcess, Connection]] = []
    results: list[list[Any]] = [[] for _ in case.contenders]
    order = list(product(range(1, case.rounds + 2), range(len(case.contenders))))
    for number, index in order if case.is_interleaved else sorted(order, key=lambda turn: turn[1]):
        if number == 1:
            contender = case.contenders[index]
            if contender.options and (share := contender.options.get("memory", 1)) < 1:
                contender = contender._replace(options={"memory": int(share * results[0][0][2])})
            ours, theirs = context.Pipe()
            workers.append((context.Process(target=work, args=(case, contender, theirs), daemon=True), ours))
            workers[index][0].start()
            theirs.close()
        process, pipe = workers[index]
        pipe.send(number)
        results[index].append(pipe.recv())
        if number > case.rounds:
            pipe.send(0)
            process.join()
    medians = [[statistics.median(row[column] for row in rows[1:]) for column in (0, 1)] for rows in results]
    print(f"{case.model} at {case.size[0]}x{case.size[1]}")
    for contender, rows, (cpu, wall) in zip(case.contenders, results, medians, strict=True):
        times = f"CPU {cpu:.3f} s ({cpu / medians[0][0]:.2f}x), wall {wall:.3f} s ({wall / medians[0][1]:.2f}x)"
        print(
            f"  {contender.name}, batch {contender.batch}: {times}, {rows[-1][2] // MIB} MiB. {rows[-1][3]}", flush=True
        )


def operation() -> None:
    """What the pager adds to an operation on two pages that makes a third, when nothing needs to move."""
    import torch
    from anybatch._engine import PagerSettings
    from anybatch.step.devices import Device
    from anybatch.step.strategies.paging import Paging
    from anybatch.step.strategies.runner import paged

    torch.set_num_threads(1)
    count, paging = 20_000, Paging(Device(torch.device("cpu")), PagerSettings(1 << 60, 0))

    def microseconds(paging: Paging | None) -> float:
        with paged(paging):
            x, y, started = torch.ones(16_384), torch.zeros(16_384), time.process_time()
            for _ in range(count):
                x = x + y
            return (time.process_time() - started) / count * 1e6

    added = [microseconds(paging) - microseconds(None) for _ in range(9)]
    print(f"the pager adds {statistics.median(added):.1f} microseconds an operation")


def deformable() -> None:
    """One of TDAN's deformable convolutions on its crops, beside torchvision's."""
    import torch
    from anybatch.models.tdan.deformable import DeformableConv
    from torchvision.ops import deform_conv2d

    torch.set_num_threads(1)
    layer, inputs = DeformableConv(64, 8), [torch.randn(4, width, 48, 48, requires_grad=True) for width in (64, 144)]
    ways = {"anybatch": layer, "torchvision": lambda *inputs: deform_conv2d(*inputs, layer.weight, padding=1)}
    seconds: dict[str, list[float]] = {name: [] for name in ways}
    for name in [*ways] * 7:
        started = time.process_time()
        ways[name](*inputs).sum().backward()
        seconds[name].append((time.process_time() - started) / 4)
    print(", ".join(f"{name} {statistics.median(each) * 1e3:.0f} ms" for name, each in seconds.items()), "an image")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="+", choices=[*CASES, "operation", "deformable"])
    parser.add_argument("--rounds", type=int, help="timed turns of each contender")
    parser.add_argument("--size", type=int, nargs=2, metavar=("WIDTH", "HEIGHT"), help="instead of the case's own")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="instead of the case's own")
    options = parser.parse_args()
    for name in options.cases:
        if name == "operation":
            operation()
        elif name == "deformable":
            deformable()
        elif why := obstacle(case := CASES[name]._replace(device=options.device or CASES[name].device)):
            print(f"{name}: skipped, since {why}")
        else:
            run(case._replace(size=tuple(options.size or case.size), rounds=options.rounds or case.rounds))


if __name__ == "__main__":
    main()
