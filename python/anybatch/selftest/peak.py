"""This process's memory as the kernel or the GPU's driver counts it, and never as anybatch does."""

from __future__ import annotations

import re
import resource
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from .. import _engine

_SAMPLE_SECONDS = 0.001


def _status_bytes(field: str) -> int:
    return int(re.findall(rf"^{field}:\s+(\d+) kB", Path("/proc/self/status").read_text(), re.M)[0]) * 1024


def written_bytes() -> int | None:
    """All that this process has written to files, if the kernel counts it."""
    try:
        return int(re.findall(r"wchar: (\d+)", Path("/proc/self/io").read_text())[0])
    except OSError:
        return None


class Meter:
    """The resident set. `peak` is that of the last `watching`."""

    source = "the kernel's resident set size"
    # Whether `used` leaves out other processes.
    is_own = True

    def __init__(self) -> None:
        self.peak = 0

    def used(self) -> int:
        return _status_bytes("VmRSS")

    @contextmanager
    def _sampling(self) -> Iterator[None]:
        done = threading.Event()

        def sample() -> None:
            while not done.wait(_SAMPLE_SECONDS):
                self.peak = max(self.peak, self.used())

        self.peak = self.used()
        (sampler := threading.Thread(target=sample)).start()
        try:
            yield
        finally:
            done.set()
            sampler.join()
        self.peak = max(self.peak, self.used())

    @contextmanager
    def watching(self) -> Iterator[None]:
        # This resets the kernel's high-water mark, which misses nothing. Some sandboxes do not allow it.
        is_reset = False
        with suppress(OSError):
            is_reset = Path("/proc/self/clear_refs").write_text("5") > 0
        if is_reset:
            yield
            self.peak = _status_bytes("VmHWM")
        else:
            with self._sampling():
                yield

    @contextmanager
    def limited_to(self, budget: int) -> Iterator[None]:
        """An allocation that would take `used` past the budget fails."""
        before = resource.getrlimit(resource.RLIMIT_DATA)
        # The kernel limits what is mapped and not what is resident, so the limit allows the same growth in that.
        resource.setrlimit(resource.RLIMIT_DATA, (_status_bytes("VmData") + budget - self.used(), before[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_DATA, before)


class GpuMeter(Meter):
    """The GPU's memory, the context and the allocator's cache included."""

    def __init__(self, where: torch.device) -> None:
        super().__init__()
        self._where, self._uuid = where, f"GPU-{torch.cuda.get_device_properties(where).uuid}"
        # NVML lists a process only once it has a context, and never under WSL, on a Jetson or in some containers.
        torch.cuda.synchronize(where)
        self.is_own = _engine.process_gpu_bytes(self._uuid) is not None
        self.source = "the driver's count for " + ("this process" if self.is_own else "the whole GPU")

    def used(self) -> int:
        if self.is_own and (own := _engine.process_gpu_bytes(self._uuid)) is not None:
            return own
        free, total = torch.cuda.mem_get_info(self._where)
        return total - free

    @contextmanager
    def watching(self) -> Iterator[None]:
        # What planning left in the allocator's cache is no part of a step.
        torch.cuda.empty_cache()
        with self._sampling():
            yield

    @contextmanager
    def limited_to(self, budget: int) -> Iterator[None]:
        room = torch.cuda.memory_reserved(self._where) + budget - self.used()
        torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info(self._where)[1], self._where)
        try:
            yield
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0, self._where)


def meter_of(where: torch.device) -> Meter:
    return GpuMeter(where) if where.type == "cuda" else Meter()
