"""What a probe, a check or a failed step may change around a user's model, so that it can be put back."""

from __future__ import annotations

import random
import weakref
from collections.abc import Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, UntypedStorage, nn

from ..core import private
from ..core.batch import tensors_in
from ..devices import Device
from .reachable import Reachable


def _key_of(tensor: Tensor) -> Hashable:
    return id(tensor.untyped_storage()), tensor.storage_offset(), tensor.shape


def _place_of(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()


class Attributes:
    """Those of a module and its submodules, with which parameters and buffers they have, for running it again."""

    def __init__(self, model: nn.Module) -> None:
        self._tables = [table for module in private.parts_of(model)[0] for table in private.tables_of(module)]
        self._then = [table.copy() for table in self._tables]

    def _assign(self, contents: list[dict[str, Any]]) -> None:
        for table, content in zip(self._tables, contents, strict=True):
            for name in table.keys() - content.keys():
                del table[name]
            table.update(content)

    @contextmanager
    def as_then(self) -> Iterator[None]:
        now = [table.copy() for table in self._tables]
        self._assign(self._then)
        try:
            yield
        finally:
            self._assign(now)


class Snapshot:
    """The model's buffers and attributes, and the global random generators."""

    def __init__(
        self, model: nn.Module, device: Device, reachable: Reachable | None, written: Sequence[Tensor] = ()
    ) -> None:
        """Only a user's code has Python state, which is `reachable`. It is known to change `written` in place."""
        self._model, self._device, self.reachable = model, device, reachable
        modules = reachable.modules if reachable else list(model.modules())
        self._attributes = [] if reachable else [(vars(module), vars(module).copy()) for module in modules]
        self._buffers = [(module, *named) for module in modules for named in module.named_buffers(recurse=False)]
        parameters = [each for module in modules for each in module.parameters(recurse=False)] if reachable else []
        # An assignment to `.data` is no operation, and so is not recorded.
        self._places = [(each, _place_of(each)) for each in parameters if each.layout is torch.strided]
        self._values = private.clone_all([buffer for _, _, buffer in self._buffers])
        self._buffer_ids = {id(buffer) for _, _, buffer in self._buffers}
        self._random = device.random_state(), random.getstate(), np.random.get_state()
        self._made: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
        # Each older tensor that was changed while recording, and its first value, by where it lies.
        self.overwritten: dict[Hashable, tuple[Tensor, Tensor]] = {
            _key_of(tensor): (tensor, tensor.clone()) for tensor in written
        }

    def recording(self) -> AbstractContextManager[object]:
        """Also keeps whatever else this thread changes in place, such as a teacher's weights or a critic's norms."""
        return private.Intercept(self.record)

    def record(
        self,
        operation: private.Operation,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        call: private.Interceptor | None = None,
    ) -> Any:
        """Runs one operation, as `recording` does, through `call` if there is one."""

        def strided(value: object) -> list[Tensor]:
            return [tensor for tensor in tensors_in(value) if tensor.layout is torch.strided]

        with private.without_function_modes():
            written = (*private.written_arguments(operation), *private.running_statistics(operation))
            for tensor in strided([args[at] if at < len(args) else kwargs.get(name) for at, name in written]):
                if id(tensor) in self._buffer_ids:
                    continue
                place = _key_of(tensor)
                if tensor.untyped_storage() not in self._made and place not in self.overwritten:
                    self.overwritten[place] = tensor.detach(), tensor.detach().clone()
            result = call(operation, args, kwargs) if call else operation(*args, **kwargs)
            given = {tensor.untyped_storage() for tensor in strided((args, kwargs))}
            # `torch.tensor` fills its storage before any operation sees it. One that cannot be resized is NumPy's.
            if private.name_of(operation) == "lift_fresh" and result.untyped_storage().resizable():
                given.clear()
            self._made |= {tensor.untyped_storage() for tensor in strided(result)} - given
        return result

    def changes(self) -> Iterator[tuple[Hashable, str, Tensor]]:
        """The tensors that may have changed, as they are now, each with a key and with how a message calls it."""
        names = {module: f"{name}." if name else "" for name, module in self._model.named_modules()}
        for module, name, _ in self._buffers:
            if (buffer := getattr(module, name)) is not None:
                yield (module, name), f"the buffer `{names.get(module, '')}{name}`", buffer
        for parameter, (storage, *_) in self._places:
            if parameter.untyped_storage() is not storage:
                yield id(parameter), "a parameter that the loss overwrites", parameter.detach()
        for place, (tensor, _) in self.overwritten.items():
            yield place, "a tensor that the loss overwrites", tensor

    def has_changed(self) -> bool:
        """Whether anything but PyTorch's generators has."""
        pairs = zip(self._buffers, self._values, strict=True)
        if not all(getattr(module, name) is buffer and buffer.equal(value) for (module, name, buffer), value in pairs):
            return True
        return bool(self.overwritten) or (self.reachable is not None and self.reachable.has_changed())

    def restore(self, tallies_too: bool = True) -> None:
        """It can be called again. `tallies_too` is as for `Reachable.restore`."""
        if self.reachable:
            self.reachable.restore(tallies_too)
        for parameter, place in self._places:
            if parameter.untyped_storage() is not place[0]:
                parameter.data = parameter.new_empty(0).set_(*place)
        for tensor, value in reversed(self.overwritten.values()):
            tensor.data.copy_(value)
        for attributes, saved in self._attributes:
            attributes.clear()
            attributes.update(saved)
        for (module, name, buffer), value in zip(self._buffers, self._values, strict=True):
            setattr(module, name, buffer)
            if buffer.shape != value.shape:
                buffer.data = value.clone()
            elif not buffer.equal(value):
                buffer.data.copy_(value)
        torch_state, python_state, numpy_state = self._random
        self._device.set_random_state(torch_state)
        random.setstate(python_state)
        np.random.set_state(numpy_state)
