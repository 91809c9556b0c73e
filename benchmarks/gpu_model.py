"""MODELLED step times on three GPUs. Nothing here runs on one.

    python benchmarks/gpu_model.py [--only PATTERN] [--verbose]

The real planner, executor and `Cuda` class run YOLOv8 and its loss on meta tensors: full HD, batch 16, fp16,
channels-last. Their operations, bytes and host syncs are counted, and timed by this model:

- A kernel takes the longer of its arithmetic and its memory traffic, and at least 2 microseconds.
- The host takes 12 microseconds for each operation and each saved-tensor hook, and 35 under the pager.
- The host, the compute stream and each direction of the bus overlap where events allow.
- The context takes 450 MiB. cuDNN's workspace and the allocator's gaps are left out.

The plain step is the same network and loss, with no code of anybatch's step. Allow 40% either way.
"""

from __future__ import annotations

import argparse
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import anybatch
import torch
from anybatch.models.base.detector import Target
from anybatch.models.yolo import Yolo
from anybatch.step.strategies.paging import Paging
from anybatch.step.strategies.saved_tensors import SavedTensors
from torch import Tensor
from torch.nn import functional as F
from torch.utils._pytree import tree_map_only

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from simulated_cuda import LAUNCH_SECONDS, Card, SimulatedCuda

GIB = 1 << 30
CARDS = [Card("RTX 3060", 17e12, 290e9, 22e9), Card("T4", 20e12, 230e9, 11e9), Card("RTX 4090", 100e12, 850e9, 22e9)]
CASES = [("yolov8n", 6), ("yolov8m", 11), ("yolov8n", 2.5), ("yolov8m", 6), ("yolov8n", 24)]
PAGER_SECONDS = 35e-6
WIDTH, HEIGHT, BATCH = 1920, 1088, 16
# Per image. Each has so many anchors inside it, of which the assigner takes ten.
OBJECTS, CANDIDATES, POSITIVES = 24, 50, 10


class MetaGpu(SimulatedCuda):
    def answer(self, operation: Any, args: Any, kwargs: Any) -> Any:
        """Makes up the results that depend on values."""
        name, like = operation.overloadpacket.__name__, args[0] if args else None
        if not (isinstance(like, Tensor) and like.is_meta):
            return operation(*args, **kwargs)
        if name == "nonzero":
            found = len(like) * OBJECTS * (CANDIDATES if like.dim() == 3 else POSITIVES)
            return like.new_empty(found, like.dim(), dtype=torch.int64)
        if name == "_unique2":
            return tuple(like.new_empty(len(like) // OBJECTS) for _ in range(3))
        if name == "_local_scalar_dense":
            return False if like.dtype == torch.bool else OBJECTS
        if name == "_to_copy" and kwargs.get("device") == torch.device("cpu"):
            # Only the head's strides are read back.
            return torch.tensor([8.0, 16.0, 32.0])
        return True if name == "equal" else operation(*args, **kwargs)


@contextmanager
def autocast_on_meta() -> Iterator[None]:
    """The meta device has no autocast. This follows CUDA's for YOLO, with the CPU's state."""

    def casting(function: Callable[..., Any], dtype: torch.dtype) -> Callable[..., Any]:
        def cast(tensor: Tensor) -> Tensor:
            return tensor.to(dtype) if tensor.is_meta and tensor.is_floating_point() else tensor

        return lambda *args, **kwargs: function(*tree_map_only(Tensor, cast, args), **kwargs)

    def as_cpu(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda device_type, *args, **kwargs: function("cpu", *args, **kwargs)

    with ExitStack() as patches:
        for owner, name in [(F, "conv2d"), (Tensor, "matmul")]:
            patches.enter_context(mock.patch.object(owner, name, casting(getattr(owner, name), torch.float16)))
        for owner, name in [(F, "interpolate"), (F, "binary_cross_entropy_with_logits"), (Tensor, "softmax")]:
            patches.enter_context(mock.patch.object(owner, name, casting(getattr(owner, name), torch.float32)))
        patches.enter_context(torch.autocast("cpu", torch.float16))
        for name in ("autocast", "is_autocast_enabled", "get_autocast_dtype"):
            patches.enter_context(mock.patch.object(torch, name, as_cpu(getattr(torch, name))))
        yield


@contextmanager
def charging_for_python(gpu: MetaGpu) -> Iterator[None]:
    def charged(function: Callable[..., Any], seconds: float) -> Callable[..., Any]:
        def wrapper(*args: Any) -> Any:
            gpu.host += seconds
            return function(*args)

        return wrapper

    costs = [(SavedTensors, name, LAUNCH_SECONDS) for name in ("pack", "unpack", "enter")]
    with ExitStack() as patches:
        for owner, name, seconds in [*costs, (Paging, "_run", PAGER_SECONDS - LAUNCH_SECONDS)]:
            patches.enter_context(mock.patch.object(owner, name, charged(getattr(owner, name), seconds)))
        yield


class Modelled(NamedTuple):
    seconds: float
    # With the context, the weights, the optimizer's state and the EMA.
    peak: int
    counts: Counter[str]
    plan: anybatch.Plan | None


def modelled(model: str, card: Card, **options: Any) -> Modelled:
    """A warm step by `Step` with these options, or without any, the plain step."""
    detector, gpu = Yolo(model, 4, box=7.5, cls=0.5, dfl=1.5), MetaGpu(card, "meta")

    def loss_fn(_: torch.nn.Module, images: list[int]) -> Any:
        boxes, labels = torch.empty(OBJECTS, 4, device="meta"), torch.empty(OBJECTS, dtype=torch.int64, device="meta")
        targets, shape = (
            [Target(boxes, labels, (WIDTH, HEIGHT), key) for key in images],
            (len(images), HEIGHT, WIDTH, 3),
        )
        pixels = torch.empty(shape, dtype=torch.uint8, device="meta").permute(0, 3, 1, 2)
        return detector.loss(pixels.float().div_(255), targets)

    def plain(images: list[int]) -> None:
        sum(term.total / term.count for term in loss_fn(network, images).values()).backward()

    with gpu.installed(), autocast_on_meta(), charging_for_python(gpu):
        network = detector.network.to("meta").to(memory_format=torch.channels_last)
        # `Step` itself leaves room for the optimizer's two.
        ema = [torch.empty_like(each) for each in network.parameters()]
        step = anybatch.Step(network, loss_fn, host_memory="16GiB", **options) if options else plain
        step(list(range(BATCH)))
        moments = [torch.empty_like(each) for each in ema * 2]
        network.zero_grad()
        gpu.synchronize()
        started, before, gpu.peak = gpu.host, gpu.counts.copy(), gpu.allocated
        step(list(range(BATCH)))
        counts, ended = gpu.counts - before, max(gpu.host, gpu.compute.time)
        del moments
        return Modelled(ended - started, gpu.peak + gpu.context, counts, getattr(step, "plan", None))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default="", metavar="PATTERN", help="a regular expression, as for `8n in 6 .*T4`")
    parser.add_argument("--verbose", action="store_true", help="name each plan's blocks")
    options, plains = parser.parse_args(), {}
    for (model, budget), card in ((case, card) for case in CASES for card in CARDS):
        if not re.search(options.only, title := f"{model} in {budget} GiB on the {card.name}"):
            continue
        plain = plains[model, card] = plains.get((model, card)) or modelled(model, card)
        seconds, peak, counts, plan = modelled(model, card, memory=int(budget * GIB))
        print(
            f"MODELLED {title}: {seconds / plain.seconds:.2f}x the plain step's {plain.seconds:.3f} s "
            f"(forecast {plan.step_seconds / plain.seconds:.2f}x), peak {peak / GIB:.2f} GiB against "
            f"{plain.peak / GIB:.1f} (forecast {plan.peak_bytes / GIB:.2f})\n"
            f"  {plan.strategy}: {len(plan.rebuilt)} blocks rebuilt, {len(plan.recomputed)} checkpointed, "
            f"{counts['outward'] / GIB:.2f} GiB offloaded; {counts['operations']} operations against "
            f"{plain.counts['operations']}, {counts['syncs']} host syncs against {plain.counts['syncs']}",
            flush=True,
        )
        if options.verbose:
            print(f"  rebuilt {plan.rebuilt}\n  checkpointed {plan.recomputed}\n  offloaded {plan.offloaded}")


if __name__ == "__main__":
    main()
