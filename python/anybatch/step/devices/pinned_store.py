"""A GPU's host store: one arena of pinned memory and a stream for each direction, and the file beyond it."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from contextlib import suppress
from os import PathLike

import torch
from torch import Tensor, UntypedStorage, cuda

from ..._engine import Ranges, RunError
from .host_store import Copy, HostStore, Transfer

_ALIGNMENT = 4096
# Bytes pass between the GPU and the file through a buffer of this size, one for each direction.
_STAGING = 16 << 20


def bytes_of(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _unpin(memory: Tensor, streams: list[cuda.Stream]) -> None:
    # After a CUDA error nothing can be released, and nothing need be.
    with suppress(RuntimeError):
        for stream in streams:
            stream.synchronize()
        cuda.cudart().cudaHostUnregister(memory.data_ptr())


class _Pinned:
    """Exactly this much memory. PyTorch's pinned allocator would round it up to a power of two, and keep it."""

    def __init__(self, size: int, streams: list[cuda.Stream]) -> None:
        self.memory = torch.empty(size, dtype=torch.uint8, device="cpu")
        # This must not read as the GPU's running out, which would shrink the plan and pin still more.
        if status := int(cuda.cudart().cudaHostRegister(self.memory.data_ptr(), size, 0)):
            raise RunError(f"cannot pin {size >> 20} MiB of host memory (CUDA status {status}); lower --host-memory")
        weakref.finalize(self, _unpin, self.memory, streams).atexit = False


class _ArenaCopy:
    """The computation's stream waits for its transfers, and the host never does.

    So a block that is freed after `wait` can be reused at once, and the allocator never holds one back. Each transfer
    in turn waits for the computation's stream, which orders it after every earlier use of its block and its range.
    """

    def __init__(self, store: PinnedStore, ranges: Ranges, start: int, arena: Tensor, storage: UntypedStorage) -> None:
        self._store, self._ranges, self._start = store, ranges, start
        self._host = arena[start : start + storage.nbytes()]
        self._target: UntypedStorage | None = None
        self._done: cuda.Event | None = store.copy(store.outward, bytes_of(storage), self._host, store.now())

    def wait(self) -> None:
        if self._done is not None:
            cuda.current_stream(self._store.device).wait_event(self._done)
        self._done = self._target = None

    def read(self, storage: UntypedStorage) -> None:
        store, self._target = self._store, storage
        self._done = store.copy(store.inward, self._host, bytes_of(storage), store.now())

    def close(self) -> None:
        self.wait()
        self._ranges.give_back(self._start, _aligned(len(self._host)))


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


class PinnedStore(HostStore):
    def __init__(self, device: torch.device, folder: str | PathLike[str]) -> None:
        super().__init__(folder)
        self.device = device
        self.outward, self.inward = cuda.Stream(device), cuda.Stream(device)
        self._wanted = 0
        self._arena: tuple[_Pinned, Ranges] | None = None
        self._staging: dict[cuda.Stream, _Pinned] = {}

    def reserve(self, size: int) -> None:
        """The arena is pinned at its first use, and again only if a later plan needs more."""
        if size > self._wanted:
            self._wanted, self._arena = size, None

    def _pin(self, size: int) -> _Pinned:
        return _Pinned(size, [self.outward, self.inward])

    def now(self) -> cuda.Event:
        """Passes once all that has been computed so far is done."""
        event: cuda.Event = cuda.current_stream(self.device).record_event()
        return event

    def copy(self, stream: cuda.Stream, source: Tensor, target: Tensor, after: cuda.Event) -> cuda.Event:
        stream.wait_event(after)
        with cuda.stream(stream):
            target.copy_(source, non_blocking=True)
        event: cuda.Event = stream.record_event()
        return event

    def write(self, storage: UntypedStorage, to_file: bool = False) -> Copy:
        if self._wanted and not to_file:
            if self._arena is None:
                # Each copy starts on a boundary, which a plan's bytes leave out.
                size = _aligned(self._wanted + self._wanted // 32)
                self._arena = self._pin(size), Ranges(size)
            pinned, ranges = self._arena
            if (start := ranges.take(_aligned(storage.nbytes()))) is not None:
                return _ArenaCopy(self, ranges, start, pinned.memory, storage)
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
