"""Runs steps, plainly or through `Step`, and records what they computed and what they took."""

from __future__ import annotations

import gc
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from .._engine import TensorPool
from ..step.step import Step
from .peak import Meter, written_bytes


@dataclass
class Record:
    # Of every step in turn, on the host.
    gradients: list[Tensor] = field(default_factory=list)
    # How far the steps moved each buffer. The values themselves would hide an error behind what was there before.
    statistics: list[Tensor] = field(default_factory=list)
    seconds: float = 0.0
    peak_bytes: int = 0
    written_bytes: int | None = None


def _on_host(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True)


def gradients_of(network: nn.Module) -> list[Tensor]:
    return [_on_host(torch.zeros_like(each) if each.grad is None else each.grad) for each in network.parameters()]


def distance(found: Sequence[Tensor], wanted: Sequence[Tensor]) -> float:
    """The root mean square of the tensors' relative L2 errors, so a large tensor cannot hide a small one's error.

    Where `wanted` is all zeros, the error is absolute.
    """
    pairs = ((one.double(), other.double()) for one, other in zip(found, wanted, strict=True))
    errors = [(one - other).norm() / (other.norm() or 1) for one, other in pairs]
    return float(torch.stack(errors).square().mean().sqrt())


@contextmanager
def from_rest(where: torch.device, meter: Meter) -> Iterator[int]:
    """Gives the bytes in use once earlier work's memory has been returned.

    Meanwhile the plain step allocates as `Step` does. glibc would give it a higher peak and a longer time.
    """
    gc.collect()
    torch.cuda.empty_cache()
    # The end of a pool is what returns free memory to the kernel.
    with TensorPool():
        pass
    with TensorPool() if where.type == "cpu" else nullcontext():
        yield meter.used()


def record(network: nn.Module, steps: Sequence[Callable[[], object]], meter: Meter) -> Record:
    """The first step plans and loads kernels. The second gives the peak, and the fastest but the first the time."""
    where = next(network.parameters()).device
    result, times, before = Record(), [], [_on_host(buffer) for buffer in network.buffers()]
    for number, step in enumerate(steps):
        network.zero_grad()
        written = written_bytes()
        with meter.watching() if number == 1 else nullcontext():
            started = time.perf_counter()
            step()
            getattr(torch, where.type).synchronize(where)
            times.append(time.perf_counter() - started)
        result.written_bytes = None if written is None else (written_bytes() or written) - written
        result.gradients += gradients_of(network)
    result.statistics = [_on_host(now) - then for now, then in zip(network.buffers(), before, strict=True)]
    result.seconds, result.peak_bytes = min(times[1:]), meter.peak
    return result


def describe(step: Step) -> dict[str, object]:
    """What `Step` says that it did."""
    plan = step.plan
    assert plan is not None
    return {
        "strategy": plan.strategy,
        "micro_batch": plan.micro_batch,
        "rebuilt": len(plan.rebuilt),
        "recomputed": len(plan.recomputed),
        "moved_bytes": step.moved_bytes,
        "summary": str(plan).partition(";")[0],
    }
