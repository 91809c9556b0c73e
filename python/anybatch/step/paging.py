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

from .._engine import Pager, PagerSettings, RunError
from . import private
from .device import Device, Wait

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


class Page(weakref.ref[UntypedStorage]):
    """PyTorch keeps a storage's Python object for as long as the storage lives, so `key`, its `id`, is stable."""

    __slots__ = ("key", "number", "size", "writes")
    key: int
    number: int  # the engine's name for it
    size: int  # bytes, when it was made
    writes: int  # operations that have changed it in place


class _Storages:
    """The engine's `Storages` trait: its documentation has the contract."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self.pages: dict[int, Page] = {}
        self.on_host: dict[int, UntypedStorage] = {}
        # Copies that may be under way, to the host and to the device.
        self.leaving: dict[int, Wait] = {}
        self.arriving: dict[int, Wait] = {}
        self._held: dict[int, UntypedStorage] = {}

    def _movable(self, number: int) -> UntypedStorage | None:
        storage = self.pages[number]()
        return storage if storage is not None and storage.resizable() else None

    def _beside_file(self, number: int) -> UntypedStorage | None:
        if self._device.unified:
            return self._movable(number)
        if wait := self.leaving.pop(number, None):
            wait()
        return self.on_host.get(number)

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
            self.on_host[number], self.leaving[number] = self._device.to_host(storage)
            storage.resize_(0)
        return storage is not None

    def to_device(self, number: int) -> None:
        if (storage := self.pages[number]()) is not None:
            storage.resize_(self.on_host[number].nbytes())
            self.arriving[number] = self._device.from_host(self.on_host[number], storage)
        del self.on_host[number]

    def await_arrival(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            if wait := self.arriving.pop(number, None):
                wait()

    def forget(self, number: int) -> None:
        for tracked in (self.pages, self.on_host, self.leaving, self.arriving):
            tracked.pop(number, None)


def _strided_in(values: Iterable[Any]) -> list[Tensor]:
    tensors = []
    for value in values:
        if isinstance(value, Tensor):
            if value.layout is torch.strided:
                tensors.append(value)
        elif isinstance(value, (list, tuple)) and value and not isinstance(value[0], int):
            tensors += _strided_in(value)
    return tensors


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


# Hears the `id` of each of an operation's input storages, and the pages that it made, each with a tensor on it.
Watcher = Callable[[list[int], list[tuple[Page, Tensor]]], None]


class Paging:
    """One pager, for any number of steps. It learns from each step the order of the next."""

    def __init__(
        self,
        device: Device,
        settings: PagerSettings,
        watcher: Watcher | None = None,
        call: private.Interceptor | None = None,
    ) -> None:
        """`call`, if given, runs each operation."""
        self._device = device.torch
        self._watcher, self._call = watcher, call
        self._storages = _Storages(device)
        self.pager = Pager(settings, self._storages, None if device.unified else device)
        self._smallest = self.pager.smallest
        self._by_key: dict[int, Page] = {}
        self._freed: list[int] = []
        # Bytes that left the device in the last step.
        self.paged_bytes = 0

    @contextmanager
    def active(self) -> Iterator[None]:
        """Pages what this thread computes. Only one thread may run at a time."""
        with _PinExposed(self._pin), private.Intercept(self._run):
            yield

    def finish(self) -> None:
        """Restores whatever outlives the step, such as gradients."""
        try:
            self._forget_freed()
            self.paged_bytes = self.pager.finish()
            self._storages.await_arrival([*self._storages.arriving])
        except Exception as error:
            raise RunError(
                f"paged tensors could not be restored, so the step cannot be tried again: {error}"
            ) from error
        finally:
            # Dropping the weak references also cancels their callbacks.
            self._by_key.clear()
            self._freed.clear()
            for number in [*self._storages.pages]:
                self._storages.forget(number)

    def reading(self) -> tuple[float, int]:
        """A metering pager's seconds inside operations, and its bytes alive."""
        self._forget_freed()
        return self.pager.reading()

    def page_of(self, tensor: Tensor) -> Page | None:
        with private.unobserved():
            return self._by_key.get(id(tensor.untyped_storage())) if tensor.layout is torch.strided else None

    def _on_freed(self, page: Any) -> None:
        # The collector may call this in the middle of anything, so the pager hears of it only between operations.
        key, number = page.key, page.number
        if self._by_key.get(key) is page:
            del self._by_key[key]
            self._freed.append(number)

    def _forget_freed(self) -> None:
        while self._freed:
            number = self._freed.pop()
            self.pager.forget(number)
            self._storages.forget(number)

    def _pin(self, tensor: Tensor) -> None:
        if page := self.page_of(tensor):
            with private.unobserved():
                self._forget_freed()
                self.pager.pin(page.number)
                self._storages.await_arrival([page.number])

    def _written(self, operation: private.Operation, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Page]:
        if not (arguments := private.written_arguments(operation)):
            return []
        tensors = _strided_in(args[at] if at < len(args) else kwargs.get(name) for at, name in arguments)
        return [page for tensor in tensors if (page := self._by_key.get(id(tensor.untyped_storage()))) is not None]

    def _note_writes(self, written: list[Page], input_keys: list[int]) -> list[int]:
        """Returns the keys without those of resized storages, which start over as new pages."""
        for page in written:
            page.writes += 1
            if (storage := page()) is not None and storage.nbytes() != page.size:
                self._on_freed(page)
                input_keys = [key for key in input_keys if key != page.key]
        return input_keys

    def _run(self, operation: private.Operation, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # Every operation of a paged step passes through here, so it is written for speed: plain loops and few calls.
        with private.without_function_modes():
            by_key = self._by_key
            input_keys, numbers = [], []
            for tensor in _strided_in((*args, *kwargs.values()) if kwargs else args):
                input_keys.append(key := id(tensor.untyped_storage()))
                if key in by_key:
                    numbers.append(by_key[key].number)
            written = self._written(operation, args, kwargs) if numbers else None
            if self._freed:
                self._forget_freed()
            self.pager.before(numbers, [page.number for page in written] if written else ())
            if self._storages.arriving:
                self._storages.await_arrival(numbers)

            result = self._call(operation, args, kwargs) if self._call else operation(*args, **kwargs)

            if written:
                input_keys = self._note_writes(written, input_keys)
            made, sizes = [], []
            for tensor in _strided_in((result,)):
                key = id(storage := tensor.untyped_storage())
                if key not in by_key and key not in input_keys:
                    size = storage.nbytes()
                    if size >= self._smallest and tensor.device == self._device:
                        page = by_key[key] = Page(storage, self._on_freed)
                        page.key, page.size, page.writes = key, size, 0
                        made.append((page, tensor))
                        sizes.append(size)
            if self._watcher:
                self._watcher(input_keys, made)
            number = self.pager.after(sizes)
            for page, _ in made:
                page.number = number
                self._storages.pages[number] = page
                number += 1
            return result
