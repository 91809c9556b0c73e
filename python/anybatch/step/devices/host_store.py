"""Where a storage's bytes wait while it is off the device. Offloading and the pager share it."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cached_property
from os import PathLike
from typing import Protocol

from torch import UntypedStorage

from ..._engine import PageFile

# Moves a storage's bytes to or from an offset in the file. It runs on a thread of its own.
Transfer = Callable[[int, UntypedStorage], None]
_this_thread = threading.local()


class Copy(Protocol):
    """One storage's bytes, off the device. It has one transfer under way at most."""

    def wait(self) -> None:
        """Whatever is computed after this comes after the transfer. The storage may then be used, or freed."""

    def read(self, storage: UntypedStorage) -> None:
        """Starts filling `storage`. The copy stays valid."""

    def close(self) -> None:
        """Waits, and gives the room back."""


def _start(thread: ThreadPoolExecutor, transfer: Transfer, offset: int, storage: UntypedStorage) -> Future[None]:
    # The thread lets go of the storage before it reports, so that whoever waited can count on freeing it.
    held = [storage]
    return thread.submit(lambda: transfer(offset, held.pop()))


def _note_file_thread() -> None:
    _this_thread.transfers = True


class _FileCopy:
    def __init__(self, store: HostStore, storage: UntypedStorage) -> None:
        self._store, self._size = store, storage.nbytes()
        self._offset = store.file.take(self._size)
        self._transfer = _start(store.writer, store.writing(), self._offset, storage)

    def wait(self) -> None:
        self._transfer.result()

    def read(self, storage: UntypedStorage) -> None:
        self._transfer = _start(self._store.reader, self._store.reading(), self._offset, storage)

    def close(self) -> None:
        # The collector may close a copy on a file thread, in the middle of this very transfer.
        if not self._transfer.cancel() and not hasattr(_this_thread, "transfers"):
            wait([self._transfer])
        file, offset, size = self._store.file, self._offset, self._size
        self._transfer.add_done_callback(lambda _: file.give_back(offset, size))


class HostStore:
    """A file, with a thread for each direction so that a read never queues behind writes."""

    def __init__(self, folder: str | PathLike[str]) -> None:
        self.folder = folder
        self.writer, self.reader = (
            ThreadPoolExecutor(1, f"anybatch-{name}", _note_file_thread) for name in ("write", "read")
        )

    @cached_property
    def file(self) -> PageFile:
        return PageFile(self.folder)

    def write(self, storage: UntypedStorage, to_file: bool = False) -> Copy:
        """Starts copying `storage`, which must not change until the copy has been waited for."""
        return _FileCopy(self, storage)

    def writing(self) -> Transfer:
        """A transfer that comes after all that has been computed so far."""
        return lambda offset, storage: self.file.write(offset, storage.data_ptr(), storage.nbytes())

    def reading(self) -> Transfer:
        return lambda offset, storage: self.file.read(offset, storage.data_ptr(), storage.nbytes())
