"""A CUDA GPU."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from os import PathLike

import torch
from torch import Tensor, cuda

from ..._engine import RefusedError, process_gpu_bytes
from .cpu import Device
from .cuda_support import check_kernels
from .host_store import HostStore
from .pinned_store import PinnedStore, pinned_like

# Where NVML has no figure for this process, the driver's is for all processes, and ours is taken to be at most this.
_LARGEST_CONTEXT = 1 << 30
# The share of a budget that is left to the caching allocator's gaps.
_FRAGMENTATION = 1 / 16
# Bytes that are sent each way to time the bus.
_BUS_SAMPLE = 16 << 20
# A large upload goes in pieces, so that one crosses the bus while the host pins the next.
_UPLOAD_PIECE = 16 << 20


class Cuda(Device):
    """A GPU with memory of its own. Its `usage` is the engine's gauge. It resets none of PyTorch's statistics."""

    unified = False

    def __init__(self, where: torch.device) -> None:
        super().__init__(where)
        self._properties = cuda.get_device_properties(where)
        self._total = cuda.mem_get_info(where)[1]
        # Bytes that this process holds past PyTorch's allocator, and those of them that libraries were seen to take.
        self._context = 0
        self._counted = 0
        # While there is a cap: its bytes, and the memory fraction that it replaced.
        self._cap: tuple[int, float] | None = None
        self._requested_at_mark = self._live_at_mark = 0
        self.note_libraries()

    def name(self) -> str:
        return f"{self.torch} ({self.kind()})"

    def kind(self) -> str:
        return str(self._properties.name)

    def memory_format(self, precision: str) -> torch.memory_format:
        # Tensor cores compute in channels-last, and cuDNN would otherwise transpose around every convolution.
        return torch.contiguous_format if precision in ("fp32", "fp64") else torch.channels_last

    def flops_per_byte(self, dtype: torch.dtype) -> float:
        return {2: 80.0, 4: 40.0}.get(dtype.itemsize, 1.0)

    def convolution_workspace(self, measured: int, x: Tensor, y: Tensor, is_backward: bool) -> int | None:
        # PyTorch passes over each of cuDNN's engines whose workspace cannot be allocated.
        return None

    def as_current(self) -> Callable[[], AbstractContextManager[object]]:
        return partial(self._staying_on, cuda.current_stream(self.torch))

    @contextmanager
    def _staying_on(self, stream: cuda.Stream) -> Iterator[None]:
        # Going back to a new thread's device, which is 0, would make a context there.
        cuda.set_device(self.torch)
        cuda.set_stream(stream)
        yield

    def random_state(self) -> list[Tensor]:
        return [torch.get_rng_state(), cuda.get_rng_state(self.torch)]

    def set_random_state(self, state: list[Tensor]) -> None:
        torch.set_rng_state(state[0])
        cuda.set_rng_state(state[1], self.torch)

    def free_caches(self) -> None:
        super().free_caches()
        cuda.empty_cache()

    def upload(self, tensor: Tensor) -> Tensor:
        # `pin_memory` would pin a strided tensor's gaps too, and would not copy a tensor that is pinned already.
        uploaded = torch.empty(tensor.shape, dtype=tensor.dtype, device=self.torch)
        if tensor.nbytes <= _UPLOAD_PIECE:
            return uploaded.copy_(pinned_like(tensor).copy_(tensor), non_blocking=True)
        length = _UPLOAD_PIECE // tensor.itemsize
        for target, piece in zip(uploaded.view(-1).split(length), tensor.flatten().split(length), strict=True):
            target.copy_(pinned_like(piece).copy_(piece), non_blocking=True)
        return uploaded

    def host_store(self, host_bytes: int, folder: str | PathLike[str]) -> HostStore:
        if not isinstance(self._store, PinnedStore) or self._store.folder != folder:
            self._store = PinnedStore(self.torch, folder)
        self._store.reserve(host_bytes)
        return self._store

    def bus_seconds_per_byte(self) -> float:
        sample = torch.empty(_BUS_SAMPLE, dtype=torch.uint8, device=self.torch)
        host = pinned_like(sample)

        def round_trip() -> None:
            sample.copy_(host.copy_(sample, non_blocking=True), non_blocking=True)

        return min(self.seconds_of(round_trip) for _ in range(3)) / (2 * _BUS_SAMPLE)

    def seconds_of(self, work: Callable[[], object]) -> float:
        started, ended = (cuda.Event(enable_timing=True) for _ in range(2))
        cuda.synchronize(self.torch)
        started.record(stream := cuda.current_stream(self.torch))
        work()
        ended.record(stream)
        ended.synchronize()
        return float(started.elapsed_time(ended)) / 1000

    def _allocated(self, statistic: str) -> int:
        # `memory_allocated` first flattens and sorts some hundred statistics.
        statistics = cuda.memory_stats_as_nested_dict(self.torch)
        return int(statistics["allocated_bytes"]["all"][statistic]) if statistics else 0

    def mark(self) -> None:
        self._requested_at_mark, self._live_at_mark = self._allocated("allocated"), self._allocated("current")

    def rise(self) -> int:
        return min(self._allocated("allocated") - self._requested_at_mark, self._allocated("peak") - self._live_at_mark)

    def _past_allocator(self) -> int:
        """Bytes that any process holds on the device, but for what PyTorch's allocator holds in this one."""
        free, total = cuda.mem_get_info(self.torch)
        return total - free - cuda.memory_reserved(self.torch)

    @contextmanager
    def counting_libraries(self) -> Iterator[None]:
        before = self._past_allocator()
        yield
        self._counted += max(self._past_allocator() - before, 0)
        self.note_libraries()

    def note_libraries(self) -> None:
        own, reserved = process_gpu_bytes(f"GPU-{self._properties.uuid}"), cuda.memory_reserved(self.torch)
        # In a container, the process with this number may be another.
        if own is not None and own > reserved:
            self._context = own - reserved
        else:
            self._context = min(self._past_allocator(), _LARGEST_CONTEXT + self._counted)
        if self._cap is not None:
            self.cap(self._cap[0])

    def capacity(self) -> int:
        """The default budget: what this process holds, and what is free, within any memory fraction of the user's."""
        fraction = self._cap[1] if self._cap else cuda.get_per_process_memory_fraction(self.torch)
        available = cuda.mem_get_info(self.torch)[0] + cuda.memory_reserved(self.torch)
        return min(available, int(fraction * self._total)) + self._context

    def is_integrated(self) -> bool:
        """Whether its memory is the host's, as on a Jetson."""
        return bool(self._properties.is_integrated)

    def cap(self, budget: int) -> None:
        """Makes the allocator give back its cache, or fail, before it passes the budget."""
        self._cap = budget, self._cap[1] if self._cap else cuda.get_per_process_memory_fraction(self.torch)
        fraction = max(budget - self._context, 0) / self._total
        cuda.set_per_process_memory_fraction(min(fraction, self._cap[1]), self.torch)

    def uncap(self) -> None:
        if self._cap is not None:
            cuda.set_per_process_memory_fraction(self._cap[1], self.torch)
            self._cap = None

    def usage(self) -> int:
        return self._context + int(self._allocated("current") * (1 + _FRAGMENTATION))

    def peak(self) -> int:
        return self._context + cuda.max_memory_reserved(self.torch)


def gpu_named(name: str) -> Cuda:
    """CUDA puts the fastest card first, and the driver's own list does not, so the engine names a GPU by its UUID."""
    indices = range(cuda.device_count() if cuda.is_available() else 0)
    for index in indices:
        if name in (f"cuda:{index}", f"GPU-{cuda.get_device_properties(index).uuid}"):
            cuda.set_device(index)
            check_kernels(index)
            return Cuda(torch.device("cuda", index))
    found = ", ".join(f"{index} ({cuda.get_device_name(index)})" for index in indices)
    raise RefusedError(
        f"cannot train on {name}: PyTorch {torch.__version__} finds {found or 'no usable GPU'}; check "
        "`anybatch devices` and `nvidia-smi`, or pass --devices cpu"
    )
