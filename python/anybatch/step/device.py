"""The little that differs between a CPU and a GPU."""

from __future__ import annotations

import gc
import os
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor, UntypedStorage

from .._engine import RefusedError

# A driver reports one figure for all processes, so ours is taken to be at most this.
_LARGEST_CUDA_CONTEXT = 1 << 30
# The share of a CUDA budget that is left to the caching allocator's gaps.
_CUDA_FRAGMENTATION = 1 / 16
# Bytes that are sent each way to time the bus.
_BUS_SAMPLE = 32 << 20

# Makes whatever comes next wait for a copy that may still be under way.
Wait = Callable[[], None]


def _bytes_of(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


class Device:
    """The CPU. The engine watches its memory itself, and pages go straight to the file."""

    unified = True

    def __init__(self, where: torch.device) -> None:
        self.torch = where

    def name(self) -> str:
        threads = torch.get_num_threads()
        return "cpu (1 thread)" if threads == 1 else f"cpu ({threads} threads)"

    def kind(self) -> str:
        """Devices of one kind are equally fast."""
        return self.name()

    def as_current(self) -> AbstractContextManager[object]:
        """Carries this thread's device and stream over to the thread that enters the result."""
        return nullcontext()

    def software(self) -> str:
        return f"torch {torch.__version__}, allocator {os.environ.get('ANYBATCH_ALLOCATOR')}"

    def random_state(self) -> list[Tensor]:
        return [torch.get_rng_state()]

    def set_random_state(self, state: list[Tensor]) -> None:
        torch.set_rng_state(state[0])

    def free_caches(self) -> None:
        gc.collect()

    def to_host(self, storage: UntypedStorage) -> tuple[UntypedStorage, Wait]:
        """A copy, which the host may read after the wait. `storage` may be freed at once."""
        return _bytes_of(storage).clone().untyped_storage(), lambda: None

    def from_host(self, copy: UntypedStorage, storage: UntypedStorage) -> Wait:
        """Fills `storage`, which the device may read after the wait. Either may be freed at once."""
        _bytes_of(storage).copy_(_bytes_of(copy))
        return lambda: None

    def bus_seconds_a_byte(self) -> float:
        return 0.0

    def note_libraries(self) -> None:
        """Call after work that may have loaded kernels, or given new threads their handles."""

    def counting_libraries(self) -> AbstractContextManager[None]:
        """What a library takes meanwhile, past PyTorch's allocator, is known to be ours."""
        return nullcontext()


class Cuda(Device):
    """A GPU with memory of its own. Its `usage`, `mark` and `rise` are the engine's gauge."""

    unified = False

    def __init__(self, where: torch.device) -> None:
        super().__init__(where)
        self._total = torch.cuda.mem_get_info(where)[1]
        # Bytes that this process holds past PyTorch's allocator, and those of them that libraries were seen to take.
        self._context = 0
        self._counted = 0
        self._budget: int | None = None
        self.note_libraries()
        self._allocated_at_mark = 0
        self._copying = torch.cuda.Stream(where)

    def name(self) -> str:
        return f"{self.torch} ({self.kind()})"

    def kind(self) -> str:
        return torch.cuda.get_device_name(self.torch)

    def as_current(self) -> AbstractContextManager[object]:
        return self._staying_on(torch.cuda.current_stream(self.torch))

    @contextmanager
    def _staying_on(self, stream: torch.cuda.Stream) -> Iterator[None]:
        # Going back to a new thread's device, which is 0, would make a context there.
        torch.cuda.set_device(self.torch)
        torch.cuda.set_stream(stream)
        yield

    def _past_allocator(self) -> int:
        """Bytes that any process holds on the device, but for what PyTorch's allocator holds in this one."""
        free, total = torch.cuda.mem_get_info(self.torch)
        return total - free - torch.cuda.memory_reserved(self.torch)

    @contextmanager
    def counting_libraries(self) -> Iterator[None]:
        before = self._past_allocator()
        yield
        self._counted += max(self._past_allocator() - before, 0)
        self.note_libraries()

    def note_libraries(self) -> None:
        self._context = min(self._past_allocator(), _LARGEST_CUDA_CONTEXT + self._counted)
        if self._budget is not None:
            self.cap(self._budget)

    def random_state(self) -> list[Tensor]:
        return [torch.get_rng_state(), torch.cuda.get_rng_state(self.torch)]

    def set_random_state(self, state: list[Tensor]) -> None:
        torch.set_rng_state(state[0])
        torch.cuda.set_rng_state(state[1], self.torch)

    def free_caches(self) -> None:
        gc.collect()
        torch.cuda.empty_cache()

    def _copy(self, source: Tensor, target: Tensor) -> torch.cuda.Event:
        """Copies beside the computation, after all that has been queued so far."""
        self._copying.wait_stream(torch.cuda.current_stream(self.torch))
        with torch.cuda.stream(self._copying):
            target.copy_(source, non_blocking=True)
        # The allocator now reuses the device's block only after the copy. The pinned allocator does so unasked.
        (source if source.is_cuda else target).record_stream(self._copying)
        event: torch.cuda.Event = self._copying.record_event()
        return event

    def to_host(self, storage: UntypedStorage) -> tuple[UntypedStorage, Wait]:
        copy = torch.empty(storage.nbytes(), dtype=torch.uint8, device="cpu", pin_memory=True)
        return copy.untyped_storage(), self._copy(_bytes_of(storage), copy).synchronize

    def from_host(self, copy: UntypedStorage, storage: UntypedStorage) -> Wait:
        copied = self._copy(_bytes_of(copy), _bytes_of(storage))
        return lambda: torch.cuda.current_stream(self.torch).wait_event(copied)

    def bus_seconds_a_byte(self) -> float:
        sample = torch.empty(_BUS_SAMPLE, dtype=torch.uint8, device=self.torch).untyped_storage()
        # The first round pays for pinning the host's memory, which later ones reuse.
        for _ in range(2):
            started = time.perf_counter()
            self.from_host(self.to_host(sample)[0], sample)
            torch.cuda.synchronize(self.torch)
        return (time.perf_counter() - started) / _BUS_SAMPLE

    def capacity(self) -> int:
        """The default budget: what this process holds, and what is free."""
        return torch.cuda.mem_get_info(self.torch)[0] + torch.cuda.memory_reserved(self.torch) + self._context

    def is_integrated(self) -> bool:
        """Whether its memory is the host's, as on a Jetson."""
        return bool(torch.cuda.get_device_properties(self.torch).is_integrated)

    def cap(self, budget: int | None) -> None:
        """Makes the allocator give back its cache, or fail, before it passes the budget. `None` lifts that."""
        self._budget = budget
        share = 1.0 if budget is None else max(budget - self._context, 0) / self._total
        torch.cuda.set_per_process_memory_fraction(min(share, 1.0), self.torch)

    def usage(self) -> int:
        return self._context + int(torch.cuda.memory_allocated(self.torch) * (1 + _CUDA_FRAGMENTATION))

    def peak(self) -> int:
        return self._context + torch.cuda.max_memory_reserved(self.torch)

    def mark(self) -> None:
        torch.cuda.reset_peak_memory_stats(self.torch)
        self._allocated_at_mark = torch.cuda.memory_allocated(self.torch)

    def rise(self) -> int:
        torch.cuda.synchronize(self.torch)
        return int((torch.cuda.max_memory_allocated(self.torch) - self._allocated_at_mark) * (1 + _CUDA_FRAGMENTATION))


def device_of(where: torch.device) -> Device:
    if where.type not in ("cpu", "cuda"):
        raise RefusedError(f"the model is on {where}; anybatch runs on a CPU or a CUDA GPU")
    return Cuda(where) if where.type == "cuda" else Device(where)


def _index_of(name: str) -> int | None:
    """CUDA puts the fastest card first, and the driver's own list does not, so the engine names a GPU by its UUID."""
    for index in range(_gpu_count()):
        if name in (f"cuda:{index}", f"GPU-{torch.cuda.get_device_properties(index).uuid}"):
            return index
    return None


def _gpu_count() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def choose(name: str) -> Device:
    """`cpu`, `cuda:N`, or a GPU's UUID."""
    if name == "cpu":
        return Device(torch.device(name))
    if (index := _index_of(name)) is None:
        found = ", ".join(f"{each} ({torch.cuda.get_device_name(each)})" for each in range(_gpu_count()))
        raise RefusedError(
            f"cannot train on {name}: PyTorch {torch.__version__} finds {found or 'no usable GPU'}; check "
            "`anybatch devices` and `nvidia-smi`, or pass --devices cpu"
        )
    torch.cuda.set_device(index)
    return Cuda(torch.device("cuda", index))
