"""The CPU, and what every device has in common."""

from __future__ import annotations

import atexit
import gc
import os
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from os import PathLike

import torch
from torch import Tensor

from ..._engine import HostGauge, trim_memory
from ..._fingerprint import software_fingerprint
from .host_store import HostStore

# Bytes that are read and written to time the memory. They should be more than the caches hold.
_MEMORY_SAMPLE = 128 << 20

# PyTorch's destructors touch tens of mebibytes of library code. The pool's free blocks would take that past the budget.
atexit.register(trim_memory)


class Device:
    """The CPU. The engine watches its memory itself, and what leaves it goes straight to the file."""

    unified = True

    def __init__(self, where: torch.device) -> None:
        self.torch = where
        self._store: HostStore | None = None

    def name(self) -> str:
        threads = torch.get_num_threads()
        return "cpu (1 thread)" if threads == 1 else f"cpu ({threads} threads)"

    def kind(self) -> str:
        """Devices of one kind are equally fast."""
        return self.name()

    def software(self) -> str:
        return f"{software_fingerprint()}, allocator {os.environ.get('ANYBATCH_ALLOCATOR')}"

    def memory_format(self, precision: str) -> torch.memory_format:
        # In the channels-last layout, a CPU's float32 BatchNorm is too coarse: its gradient is off by 4e-3.
        return torch.contiguous_format

    def flops_per_byte(self, dtype: torch.dtype) -> float:
        """Roughly the arithmetic that takes as long as a byte of memory traffic. It only weighs operations."""
        return 8.0

    def convolution_workspace(self, measured: int, x: Tensor, y: Tensor, is_backward: bool) -> int | None:
        """The part of a probe's workspace that grows with the input, or `None` if it need not grow.

        `y` is the convolution's output, or its gradient.
        """
        # oneDNN copies its tensors into a layout of its own. PyTorch passes it over for some small batches.
        copies = x.nbytes + max(x.nbytes, y.nbytes) if is_backward else max(x.nbytes, y.nbytes)
        return copies if measured < copies // 2 and x.dtype != torch.float64 else measured

    def as_current(self) -> Callable[[], AbstractContextManager[object]]:
        """Gives contexts that carry this thread's device and stream over to the thread that enters one."""
        return nullcontext

    def random_state(self) -> list[Tensor]:
        return [torch.get_rng_state()]

    def set_random_state(self, state: list[Tensor]) -> None:
        torch.set_rng_state(state[0])

    def free_caches(self) -> None:
        gc.collect()

    def upload(self, tensor: Tensor) -> Tensor:
        """A host tensor on the device. The host does not wait for it, and may reuse `tensor` at once."""
        return tensor

    def host_store(self, host_bytes: int, folder: str | PathLike[str]) -> HostStore:
        """The one store of this device. Call it only between steps."""
        if self._store is None or self._store.folder != folder:
            self._store = HostStore(folder)
        return self._store

    def bus_seconds_per_byte(self) -> float:
        return 0.0

    def memory_seconds_per_byte(self, room: int) -> float:
        """Of traffic in the device's own memory."""
        sample = torch.zeros(max(min(room // 2, _MEMORY_SAMPLE), 1 << 20) // 4, dtype=torch.float32, device=self.torch)
        return min(self.seconds_of(sample.neg_) for _ in range(3)) / (2 * sample.nbytes)

    def seconds_of(self, work: Callable[[], object]) -> float:
        started = time.perf_counter()
        work()
        return time.perf_counter() - started

    @cached_property
    def _gauge(self) -> HostGauge:
        return HostGauge()

    def mark(self) -> None:
        self._gauge.mark()

    def rise(self) -> int:
        """A bound on how far the memory in use has risen since `mark`."""
        return self._gauge.rise()

    def note_libraries(self) -> None:
        """Call after work that may have loaded kernels, or given new threads their handles."""

    def counting_libraries(self) -> AbstractContextManager[None]:
        """What a library takes meanwhile, past PyTorch's allocator, is known to be ours."""
        return nullcontext()
