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

from ..._engine import SMALLEST_PAGE, Pager, PagerSettings, RunError
from ..core import private
from ..devices import Device
from ..devices.host_store import Copy, HostStore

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
    number: int  # the engine's name for it
    size: int  # bytes, when it was made


class _Storages:
    """The engine's `Storages` trait: its documentation has the contract."""

    def __init__(self, store: HostStore) -> None:
        self._store = store
        self.pages: dict[int, _Page] = {}
        self._copies: dict[int, Copy] = {}

    def _movable(self, number: int) -> UntypedStorage | None:
        storage = self.pages[number]()
        return storage if storage is not None and storage.resizable() else None

    def write(self, number: int) -> bool:
        if (storage := self._movable(number)) is not None:
            self._copies[number] = self._store.write(storage)
        return storage is not None

    def free(self, number: int) -> bool:
        self._copies[number].wait()
        if (storage := self._movable(number)) is not None:
            storage.resize_(0)
        return storage is not None

    def read(self, number: int) -> bool:
        if (storage := self.pages[number]()) is not None:
            storage.resize_(self.pages[number].size)
            self._copies[number].read(storage)
        return storage is not None

    def await_read(self, number: int) -> None:
        self._copies[number].wait()

    def drop_copy(self, number: int) -> None:
        self._copies.pop(number).close()


def strided_in(values: Iterable[Any]) -> list[Tensor]:
    tensors = []
    for value in values:
        if isinstance(value, Tensor):
            if value.layout is torch.strided:
                tensors.append(value)
        elif isinstance(value, (list, tuple)) and value and not isinstance(value[0], int):
            tensors += strided_in(value)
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


class Paging:
    """One pager, for any number of steps. It learns from each step the order of the next."""

    def __init__(self, device: Device, settings: PagerSettings, call: private.Interceptor | None = None) -> None:
        """`call`, if given, runs each operation."""
        self._device, self._call = device.torch, call
        self._storages = _Storages(device.host_store(settings.host, settings.folder))
        self.pager = Pager(settings, self._storages, device)
        self._by_key: dict[int, _Page] = {}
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
        except Exception as error:
            raise RunError(
                f"paged tensors could not be restored, so the step cannot be tried again: {error}"
            ) from error
        finally:
            # Dropping the weak references also cancels their callbacks.
            self._by_key.clear()
            self._freed.clear()
            self._storages.pages.clear()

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
            del self._storages.pages[number]

    def _pin(self, tensor: Tensor) -> None:
        with private.unobserved():
            if tensor.layout is torch.strided and (page := self._by_key.get(id(tensor.untyped_storage()))) is not None:
                self._forget_freed()
                self.pager.pin(page.number)

    def _written(self, operation: private.Operation, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[_Page]:
        if not (arguments := private.written_arguments(operation)):
            return []
        tensors = strided_in(args[at] if at < len(args) else kwargs.get(name) for at, name in arguments)
        return [page for tensor in tensors if (page := self._by_key.get(id(tensor.untyped_storage()))) is not None]

    def _note_resizes(self, written: list[_Page], input_keys: list[int]) -> list[int]:
        """Returns the keys without those of resized storages, which start over as new pages."""
        for page in written:
            if (storage := page()) is not None and storage.nbytes() != page.size:
                self._on_freed(page)
                input_keys = [key for key in input_keys if key != page.key]
        return input_keys

    def _run(self, operation: private.Operation, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # Every operation of a paged step passes through here, so it is written for speed: plain loops and few calls.
        with private.without_function_modes():
            by_key = self._by_key
            input_keys, numbers = [], []
            for tensor in strided_in((*args, *kwargs.values()) if kwargs else args):
                input_keys.append(key := id(tensor.untyped_storage()))
                if key in by_key:
                    numbers.append(by_key[key].number)
            written = self._written(operation, args, kwargs) if numbers else None
            if self._freed:
                self._forget_freed()
            self.pager.before(numbers, [page.number for page in written] if written else ())

            result = self._call(operation, args, kwargs) if self._call else operation(*args, **kwargs)

            if written:
                input_keys = self._note_resizes(written, input_keys)
            made, sizes = [], []
            for tensor in strided_in((result,)):
                key = id(storage := tensor.untyped_storage())
                if key not in by_key and key not in input_keys:
                    size = storage.nbytes()
                    if size >= SMALLEST_PAGE and tensor.device == self._device:
                        page = by_key[key] = _Page(storage, self._on_freed)
                        page.key, page.size = key, size
                        made.append(page)
                        sizes.append(size)
            number = self.pager.after(sizes)
            for page in made:
                page.number = number
                self._storages.pages[number] = page
                number += 1
            return result
