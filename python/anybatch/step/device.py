"""The little that differs between a CPU and a GPU."""

from __future__ import annotations

import os
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import UntypedStorage

from .._engine import RefusedError

# A driver reports one figure for all processes, so ours is taken to be at most this.
_LARGEST_CUDA_CONTEXT = 768 << 20
# The share of a CUDA budget that is left to the caching allocator's gaps.
_CUDA_FRAGMENTATION = 1 / 16


class Device:
    """The CPU. The engine watches its memory itself, and pages go straight to the file."""

    unified = True

    def __init__(self, where: torch.device) -> None:
        self.torch = where

    def name(self) -> str:
        return f"cpu ({torch.get_num_threads()} threads)"

    def as_current(self) -> AbstractContextManager[object]:
        """Carries this thread's device and stream over to the thread that enters the result."""
        return nullcontext()

    def to_host(self, storage: UntypedStorage) -> UntypedStorage:
        copy = UntypedStorage(storage.nbytes())
        copy.copy_(storage)
        return copy


class Cuda(Device):
    """A GPU with memory of its own. Its `usage`, `mark` and `rise` are the engine's gauge."""

    unified = False

    def __init__(self, where: torch.device) -> None:
        super().__init__(where)
        free, self._total = torch.cuda.mem_get_info(where)
        self._context = min(self._total - free - torch.cuda.memory_reserved(where), _LARGEST_CUDA_CONTEXT)
        self._marked = 0

    def name(self) -> str:
        return f"{self.torch} ({torch.cuda.get_device_name(self.torch)})"

    def as_current(self) -> AbstractContextManager[object]:
        return torch.cuda.stream(torch.cuda.current_stream(self.torch))

    def capacity(self) -> int:
        """The default budget: what this process holds, and what is free."""
        return torch.cuda.mem_get_info(self.torch)[0] + torch.cuda.memory_reserved(self.torch) + self._context

    def cap(self, budget: int) -> None:
        """Makes the allocator give back its cache, or fail, before it passes the budget."""
        torch.cuda.set_per_process_memory_fraction(min(max(budget - self._context, 0) / self._total, 1.0), self.torch)

    def usage(self) -> int:
        return self._context + int(torch.cuda.memory_allocated(self.torch) * (1 + _CUDA_FRAGMENTATION))

    def peak(self) -> int:
        return self._context + torch.cuda.max_memory_reserved(self.torch)

    def mark(self) -> None:
        torch.cuda.reset_peak_memory_stats(self.torch)
        self._marked = torch.cuda.memory_allocated(self.torch)

    def rise(self) -> int:
        torch.cuda.synchronize(self.torch)
        return int((torch.cuda.max_memory_allocated(self.torch) - self._marked) * (1 + _CUDA_FRAGMENTATION))


def _why_no_cuda() -> str:
    if torch.version.cuda is None:
        return f"PyTorch {torch.__version__} was built without CUDA; install a CUDA build, or pass --devices cpu"
    return f"PyTorch (CUDA {torch.version.cuda}) finds no usable GPU; check `nvidia-smi`, or pass --devices cpu"


def choose(name: str | None) -> Device:
    """`cpu`, `cuda:N`, or by default the first GPU if the machine has one."""
    if name is None:
        hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
        installed = os.path.exists("/proc/driver/nvidia/gpus") and not hidden
        name = "cuda:0" if installed or torch.cuda.is_available() else "cpu"
    where = torch.device(name)
    if where.type == "cpu":
        return Device(where)
    if not torch.cuda.is_available():
        raise RefusedError(f"cannot train on {name}: {_why_no_cuda()}")
    if where.index >= torch.cuda.device_count():
        found = ", ".join(
            f"{index} ({torch.cuda.get_device_name(index)})" for index in range(torch.cuda.device_count())
        )
        raise RefusedError(f"there is no GPU {where.index}; --devices takes indices, and this machine has {found}")
    torch.cuda.set_device(where)
    return Cuda(where)
