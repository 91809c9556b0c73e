"""A GPU's host store: one arena of pinned memory and a stream for each direction, and the file beyond it."""

from __future__ import annotations

import mmap
import weakref
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from os import PathLike

import torch
from torch import Tensor, UntypedStorage, cuda

from ..._engine import Ranges, RunError, out_of_memory
from .host_store import Copy, HostStore, Transfer

# As the device's blocks are aligned.
_ALIGNMENT = 512
# More than any arena.
_ADDRESSES = 1 << 62
# Bytes pass between the GPU and the file through a buffer of this size, one for each direction.
_STAGING = 16 << 20


def bytes_of(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _cannot_pin(size: int, cause: str) -> RunError:
    # This must not read as the GPU's running out, which would shrink the plan and pin still more.
    return RunError(f"cannot pin {max(size >> 20, 1)} MiB of host memory ({cause}); free some, or lower --host-memory")


def pinned_like(tensor: Tensor) -> Tensor:
    """Contiguous and empty. PyTorch's pinned allocator reuses it only once its copies are done."""
    try:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
    except RuntimeError as error:
        if out_of_memory(error) is None:
            raise
        raise _cannot_pin(tensor.nbytes, "the driver refuses") from error


def _register(memory: Tensor, device: torch.device) -> int:
    """CUDA's status. A failure stays with the thread, whose next kernel would raise it as "out of memory"."""

    def register() -> int:
        cuda.set_device(device)
        return int(cuda.cudart().cudaHostRegister(memory.data_ptr(), memory.nbytes, 0))

    with ThreadPoolExecutor(1, "anybatch-pin") as thread:
        return thread.submit(register).result()


def _unpin(memory: Tensor, device: torch.device, streams: list[cuda.Stream]) -> None:
    # After a CUDA error nothing can be released, and nothing need be.
    with suppress(RuntimeError), cuda.device(device):
        for stream in streams:
            stream.synchronize()
        cuda.cudart().cudaHostUnregister(memory.data_ptr())


class _Pinned:
    """Exactly this much memory. PyTorch's pinned allocator would round it up to a power of two, and keep it."""

    def __init__(self, size: int, device: torch.device, streams: list[cuda.Stream]) -> None:
        try:
            # A shared mapping has its pages to itself, and is not copied when a data loader forks.
            self.memory = torch.frombuffer(mmap.mmap(-1, size), dtype=torch.uint8)
        except OSError as error:
            raise _cannot_pin(size, f"errno {error.errno}") from error
        if status := _register(self.memory, device):
            raise _cannot_pin(size, f"CUDA status {status}")
        weakref.finalize(self, _unpin, self.memory, device, streams).atexit = False


class _ArenaCopy:
    """The computation's stream waits for its transfers, and the host never does.

    So a block that is freed after `wait` can be reused at once, and the allocator never holds one back. Each transfer
    in turn waits for the computation's stream, which orders it after every earlier use of its block and its range.
    """

    def __init__(self, store: PinnedStore, start: int, storage: UntypedStorage) -> None:
        self._store, self._start, self._size = store, start, storage.nbytes()
        self._host = store.slices(start, self._size)
        self._target: UntypedStorage | None = None
        # The transfer under way: the stream whose block it uses, and its end.
        self._pending: tuple[cuda.Stream, cuda.Event] | None = None
        self._transfer(store.outward, self._cut(storage), self._host)

    def _cut(self, storage: UntypedStorage) -> list[Tensor]:
        whole = bytes_of(storage)
        return [whole] if len(self._host) == 1 else list(whole.split([len(each) for each in self._host]))

    def _transfer(self, stream: cuda.Stream, sources: list[Tensor], targets: list[Tensor]) -> None:
        owner = cuda.current_stream(self._store.device)
        ready = owner.record_event()
        for source, target in zip(sources, targets, strict=True):
            self._pending = owner, self._store.copy(stream, source, target, ready)

    def wait(self) -> None:
        if self._pending is not None:
            owner, done = self._pending
            # A saved tensor can be dropped on any thread, under another stream than the one that will reuse its block.
            for stream in {owner, cuda.current_stream(self._store.device)}:
                stream.wait_event(done)
        self._pending = self._target = None

    def read(self, storage: UntypedStorage) -> None:
        self._target = storage
        self._transfer(self._store.inward, self._host, self._cut(storage))

    def close(self) -> None:
        self.wait()
        self._store.ranges.give_back(self._start, _aligned(self._size))


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


class PinnedStore(HostStore):
    def __init__(self, device: torch.device, folder: str | PathLike[str]) -> None:
        super().__init__(folder)
        self.device = device
        self.outward, self.inward = cuda.Stream(device), cuda.Stream(device)
        self._wanted = 0
        # The arena's parts, which `ranges` addresses as if they lay end to end.
        self._arena: list[_Pinned] = []
        self.ranges = Ranges(_ADDRESSES)
        self._staging: dict[cuda.Stream, _Pinned] = {}

    def reserve(self, size: int) -> None:
        """The arena grows to the most that a probe or a plan asks for, once that is used. No byte is pinned twice."""
        self._wanted = max(self._wanted, size)

    def _pin(self, size: int) -> _Pinned:
        return _Pinned(size, self.device, [self.outward, self.inward])

    def _take(self, size: int) -> int | None:
        """Where in the arena so many bytes go, if they fit."""
        if (start := self.ranges.take(_aligned(size))) is None:
            return None
        with ExitStack() as undo:
            undo.callback(self.ranges.give_back, start, _aligned(size))
            if start + size > self._wanted:
                return None
            if start + size > (pinned := sum(part.memory.nbytes for part in self._arena)):
                self._arena.append(self._pin(self._wanted - pinned))
            undo.pop_all()
        return start

    def slices(self, start: int, size: int) -> list[Tensor]:
        """A range of the arena. CUDA cannot copy across two parts at once."""
        slices = []
        for part in self._arena:
            if -size < start < len(part.memory):
                slices.append(part.memory[max(start, 0) : start + size])
            start -= len(part.memory)
        return slices

    def now(self) -> cuda.Event:
        """Passes once all that has been computed so far is done."""
        event: cuda.Event = cuda.current_stream(self.device).record_event()
        return event

    def copy(self, stream: cuda.Stream, source: Tensor, target: Tensor, after: cuda.Event) -> cuda.Event:
        stream.wait_event(after)
        # Leaving the stream alone would set the thread's own device again, and make a context there.
        with cuda.device(self.device), cuda.stream(stream):
            target.copy_(source, non_blocking=True)
        event: cuda.Event = stream.record_event()
        return event

    def write(self, storage: UntypedStorage, to_file: bool = False) -> Copy:
        if not to_file and (start := self._take(storage.nbytes())) is not None:
            return _ArenaCopy(self, start, storage)
        return super().write(storage)

    def _pieces(self, stream: cuda.Stream, storage: UntypedStorage) -> Iterator[tuple[int, Tensor, Tensor]]:
        """On a file thread: each piece's offset, its bytes on the GPU, and as many of the staging buffer."""
        # A new thread's device is 0, and using it would make a context there.
        cuda.set_device(self.device)
        if stream not in self._staging:
            self._staging[stream] = self._pin(_STAGING)
        for index, piece in enumerate(bytes_of(storage).split(_STAGING)):
            yield index * _STAGING, piece, self._staging[stream].memory[: len(piece)]

    def writing(self) -> Transfer:
        ready = self.now()

        def write(offset: int, storage: UntypedStorage) -> None:
            for at, piece, staged in self._pieces(self.outward, storage):
                self.copy(self.outward, piece, staged, ready).synchronize()
                self.file.write(offset + at, staged.data_ptr(), len(staged))

        return write

    def reading(self) -> Transfer:
        ready = self.now()

        def read(offset: int, storage: UntypedStorage) -> None:
            for at, piece, staged in self._pieces(self.inward, storage):
                self.file.read(offset + at, staged.data_ptr(), len(staged))
                self.copy(self.inward, staged, piece, ready).synchronize()

        return read
