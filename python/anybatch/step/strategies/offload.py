"""Saved storages that wait off the device between forward and backward.

A copy starts as soon as its storage is saved. A plan's windows say how many bytes may be on the device although nothing
uses them: in forward while they leave, and in backward because they came back early.
"""

from __future__ import annotations

import weakref

import torch
from torch import UntypedStorage

from ..devices.host_store import Copy, HostStore


class Offloaded:
    """One storage, for all the saved tensors that view it."""

    def __init__(self, storage: UntypedStorage, copy: Copy, version: object) -> None:
        self.size, self.version, self.original = storage.nbytes(), version, weakref.ref(storage)
        self.resident: UntypedStorage | None = storage
        self._copy, self._device = copy, storage.device

    def __del__(self) -> None:
        self._copy.close()

    def evict(self) -> None:
        self._copy.wait()
        self.resident = None

    def prefetch(self) -> UntypedStorage:
        # The model may still hold the original, as it does its outputs.
        if self.resident is None and (original := self.original()) is not None:
            self.resident = original
        elif self.resident is None:
            storage = torch.empty(self.size, dtype=torch.uint8, device=self._device).untyped_storage()
            self._copy.read(storage)
            self.resident = storage
        return self.resident

    def fetch(self) -> UntypedStorage:
        storage = self.prefetch()
        if storage is not self.original():
            self._copy.wait()
        return storage


class Offloader:
    """For one forward pass and its backward."""

    def __init__(self, store: HostStore, first_to_file: int) -> None:
        """The first so many bytes go to the file, since they have the longest to get there."""
        self._store, self._first_to_file = store, first_to_file
        # What backward has yet to ask for. It asks for the last one first.
        self._waiting: weakref.WeakKeyDictionary[Offloaded, None] = weakref.WeakKeyDictionary()
        self.moved_bytes = 0

    def _write(self, storage: UntypedStorage) -> Copy:
        return self._store.write(storage, to_file=self.moved_bytes < self._first_to_file)

    def add(self, storage: UntypedStorage, version: object) -> Offloaded:
        self._waiting[offloaded := Offloaded(storage, self._write(storage), version)] = None
        self.moved_bytes += offloaded.size
        return offloaded

    def note_reader(self, offloaded: Offloaded) -> None:
        """A later operation depends on it too, so backward will ask for it sooner."""
        if offloaded in self._waiting:
            self._waiting[offloaded] = self._waiting.pop(offloaded)

    def fetch(self, offloaded: Offloaded) -> UntypedStorage:
        """It then stays on the device until its last reader is done."""
        self._waiting.pop(offloaded, None)
        return offloaded.fetch()

    def shrink_to(self, window: int) -> None:
        resident = [each for each in self._waiting if each.resident is not None]
        excess = sum(each.size for each in resident) - window
        for offloaded in resident:
            if excess <= 0:
                break
            offloaded.evict()
            excess -= offloaded.size

    def prefetch(self, window: int) -> None:
        """Leaves on the device just those that are needed soonest and fit in the window."""
        wanted = []
        for offloaded in reversed(list(self._waiting)):
            window -= offloaded.size
            if window >= 0:
                wanted.append(offloaded)
            elif offloaded.resident is not None:
                offloaded.evict()
        for offloaded in wanted:
            offloaded.prefetch()


class _DeferredCopy:
    """A `Copy` that starts only when it is waited for."""

    def __init__(self, store: HostStore, storage: UntypedStorage) -> None:
        self._store, self._storage = store, weakref.ref(storage)
        self._copy: Copy | None = None

    def wait(self) -> None:
        if self._copy is None and (storage := self._storage()) is not None:
            self._copy = self._store.write(storage)
        if self._copy:
            self._copy.wait()

    def read(self, storage: UntypedStorage) -> None:
        assert self._copy, "a storage is evicted before it is read"
        self._copy.read(storage)

    def close(self) -> None:
        if self._copy:
            self._copy.close()


class DeferredOffloader(Offloader):
    """For a pass without a plan. It copies nothing until `start`, and after that keeps nothing on the device."""

    def __init__(self, store: HostStore) -> None:
        super().__init__(store, 0)
        self.has_started = False

    def _write(self, storage: UntypedStorage) -> Copy:
        return _DeferredCopy(self._store, storage)

    def start(self) -> int:
        """Returns the bytes that left."""
        self.has_started, resident = True, sum(each.size for each in self._waiting if each.resident is not None)
        self.shrink_to(0)
        return resident

    def shrink_to(self, window: int) -> None:
        if self.has_started:
            super().shrink_to(0)

    def prefetch(self, window: int) -> None:
        pass
