"""Shows the engine's pager each operation's storages, and moves them as it says.

An evicted storage is resized to nothing, so every tensor that views it is whole again once it is restored.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.overrides import TorchFunctionMode

from .._engine import Pager, PagerSettings
from . import private
from .device import Device

# These reach a tensor's memory without a kernel call.
_EXPOSING = {
    Tensor.tolist,
    Tensor.numpy,
    Tensor.data_ptr,
    Tensor.untyped_storage,
    Tensor.storage,
    Tensor.__array__,
    Tensor.__dlpack__,
    Tensor.__deepcopy__,
    Tensor.__reduce_ex__,
    Tensor.__repr__,
}


class _Page(weakref.ref[UntypedStorage]):
    """PyTorch keeps a storage's Python object for as long as the storage lives, so `key`, its `id`, is stable."""

    __slots__ = ("key", "number", "size")
    key: int
    number: int
    size: int


class _Storages:
    """The engine's `Storages` trait: its documentation has the contract."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self.pages: dict[int, _Page] = {}
        self.on_host: dict[int, UntypedStorage] = {}
        self._held: dict[int, UntypedStorage] = {}

    def _movable(self, number: int) -> UntypedStorage | None:
        storage = self.pages[number]()
        return storage if storage is not None and storage.resizable() else None

    def _beside_file(self, number: int) -> UntypedStorage | None:
        return self._movable(number) if self._device.unified else self.on_host.get(number)

    def hold(self, number: int) -> int | None:
        if (storage := self._beside_file(number)) is None:
            return None
        self._held[number] = storage
        return storage.data_ptr()

    def allocate(self, number: int, size: int) -> int | None:
        if (storage := self._beside_file(number)) is not None:
            storage.resize_(size)
        return self.hold(number)

    def let_go(self, number: int) -> None:
        del self._held[number]

    def free(self, number: int) -> bool:
        if (storage := self._beside_file(number)) is not None:
            storage.resize_(0)
        return storage is not None

    def to_host(self, number: int) -> bool:
        if (storage := self._movable(number)) is not None:
            self.on_host[number] = self._device.to_host(storage)
            storage.resize_(0)
        return storage is not None

    def to_device(self, number: int) -> None:
        copy = self.on_host.pop(number)
        if (storage := self.pages[number]()) is not None:
            storage.resize_(copy.nbytes())
            storage.copy_(copy)


def _storages_in(values: Iterable[Any]) -> list[UntypedStorage]:
    storages = []
    for value in values:
        if isinstance(value, Tensor):
            if value.layout is torch.strided:
                storages.append(value.untyped_storage())
        elif isinstance(value, (list, tuple)) and value and not isinstance(value[0], int):
            storages += _storages_in(value)
    return storages


class _PinExposed(TorchFunctionMode):
    def __init__(self, pin: Callable[[Tensor], None]) -> None:
        super().__init__()
        self._pin = pin

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in _EXPOSING:
            self._pin(args[0])
        return func(*args, **(kwargs or {}))


class Paging:
    """One pager, for any number of steps. It learns from each step the order of the next."""

    def __init__(self, device: Device, settings: PagerSettings) -> None:
        self._device = device.torch
        self._storages = _Storages(device)
        self.pager = Pager(settings, self._storages, None if device.unified else device)
        self._smallest = self.pager.smallest
        self._by_key: dict[int, _Page] = {}
        self._freed: list[int] = []
        self._written_arguments: dict[private.Operation, tuple[private.Argument, ...]] = {}

    @contextmanager
    def active(self) -> Iterator[None]:
        """Pages what this thread computes. Only one thread may run at a time."""
        with _PinExposed(self._pin), private.Intercept(self._run):
            yield

    def finish(self) -> None:
        """Restores whatever outlives the step, such as gradients."""
        try:
            self._forget_freed()
            self.pager.finish()
        finally:
            # Dropping the weak references also cancels their callbacks.
            for tracked in (self._by_key, self._storages.pages, self._storages.on_host, self._freed):
                tracked.clear()

    def _on_freed(self, page: Any) -> None:
        # The collector may call this in the middle of anything, so the pager hears of it only between operations.
        if self._by_key.get(page.key) is page:
            del self._by_key[page.key]
            self._freed.append(page.number)

    def _forget_freed(self) -> None:
        while self._freed:
            number = self._freed.pop()
            self.pager.forget(number)
            self._storages.on_host.pop(number, None)
            del self._storages.pages[number]

    def _pages_of(self, storages: list[UntypedStorage]) -> list[_Page]:
        return [page for storage in storages if (page := self._by_key.get(id(storage))) is not None]

    def _pin(self, tensor: Tensor) -> None:
        for page in self._pages_of(_storages_in([tensor])):
            self._forget_freed()
            self.pager.pin(page.number)

    def _written(self, operation: private.Operation, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[_Page]:
        if (arguments := self._written_arguments.get(operation)) is None:
            arguments = self._written_arguments[operation] = private.written_arguments(operation)
        if not arguments:
            return []
        return self._pages_of(_storages_in(args[at] if at < len(args) else kwargs.get(name) for at, name in arguments))

    def _run(self, operation: private.Operation, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        inputs = _storages_in((*args, *kwargs.values()) if kwargs else args)
        pages = self._pages_of(inputs)
        written = self._written(operation, args, kwargs) if pages else []
        if self._freed:
            self._forget_freed()
        self.pager.before([page.number for page in pages], [page.number for page in written])

        result = operation(*args, **kwargs)

        known = set(map(id, inputs))
        for page in written:
            if (storage := page()) is not None and storage.nbytes() != page.size:
                # It was resized, so it starts over as a new page.
                self._on_freed(page)
                known.discard(page.key)
        made = []
        for storage in _storages_in([result]):
            key = id(storage)
            fresh = key not in known and key not in self._by_key
            if fresh and storage.nbytes() >= self._smallest and storage.device == self._device:
                page = self._by_key[key] = _Page(storage, self._on_freed)
                page.key, page.size = key, storage.nbytes()
                made.append(page)
        for number, page in enumerate(made, self.pager.after([page.size for page in made])):
            page.number = number
            self._storages.pages[number] = page
        return result
