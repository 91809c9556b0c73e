"""Records a probe's operations and storages as the engine's `Trace`, whose documentation has the meanings."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from ..core import private
from ..core.chunks import Chunk, is_per_region
from ..devices import Device
from ..micro_batching.draws import draw_of
from ..strategies.paging import strided_in

Record = dict[str, Any]
HIDDEN_WRITE = "the model changes a tensor in place where autograd cannot see it, as through .data or under no_grad"
# These read their first argument more than once: so many times more.
_EXTRA_PASSES = {"native_batch_norm": 1, "cudnn_batch_norm": 1, "convolution_backward": 1}
_EXTRA_PASSES |= {"native_batch_norm_backward": 2, "cudnn_batch_norm_backward": 2}


def _sorted_shape(tensor: Tensor) -> tuple[int, ...]:
    """The same for a weight and its transpose."""
    return tuple(sorted(tensor.shape))


def _traffic(tensor: Tensor) -> int:
    return min(tensor.numel() * tensor.itemsize, tensor.untyped_storage().nbytes())


class Tracer:
    def __init__(self, model: nn.Module, device: Device) -> None:
        self._device = device
        self.events: list[Record | str] = []
        self.operations: list[Record] = []
        self.storages: list[Record] = []
        self.is_paused = self.is_backward = False
        # By the `id` of a live storage: its index, and a reference that reports its end.
        self._live: dict[int, tuple[int, weakref.ref[UntypedStorage]]] = {}
        # Storages that the model still refers to, and for each the tensors on it that only autograd holds.
        self._saves: dict[int, int] = {}
        self._dropped: set[int] = set()
        self._chunk: Chunk | None = None
        # The storages that tensors of autograd's graph lie on.
        self._in_graph: set[int] = set()
        self.saw_hidden_write = False
        # The largest random draw from a default generator.
        self.drawn_bytes = 0
        tensors = (each for each in (*model.parameters(), *model.buffers()) if not nn.parameter.is_lazy(each))
        weights = [each for each in tensors if each.layout is torch.strided]
        self._from_weights = {id(each.untyped_storage()) for each in weights}
        # A leading 1 marks a table that is added to every image, whose shape one image's activations share.
        self._weight_shapes = {_sorted_shape(each) for each in weights if each.dim() > 1 and len(each) > 1}
        self._widths = {len(each) for each in weights if each.dim() == 1}

    @contextmanager
    def paused(self) -> Iterator[None]:
        was_paused, self.is_paused = self.is_paused, True
        try:
            with private.without_function_modes():
                yield
        finally:
            self.is_paused = was_paused

    def index_of(self, tensor: Tensor) -> int | None:
        live = self._live.get(id(tensor.untyped_storage())) if tensor.layout is torch.strided else None
        return live and live[0]

    def count_save(self, key: int, change: int) -> None:
        """Autograd holds one more or one fewer tensor on the storage with this `id`."""
        if key in self._live and self._live[key][0] not in self._dropped:
            self._saves[key] = self._saves.get(key, 0) + change

    def _drop(self, key: int) -> None:
        self._saves.pop(key, None)
        if (index := self._live[key][0]) not in self._dropped:
            self._dropped.add(index)
            self.events.append({"drop": index})

    def _on_freed(self, key: int, _: object) -> None:
        if key in self._live:
            self._drop(key)
            del self._live[key]
            self._from_weights.discard(key)

    def note(self, event: Record | str) -> None:
        """A saved storage outlives the model's use of it, so when that use ends is read from its count of tensors."""
        for key, saves in list(self._saves.items()):
            if (
                key in self._live
                and (storage := self._live[key][1]()) is not None
                and private.tensors_on(storage) <= saves
            ):
                self._drop(key)
        self.events.append(event)

    def begin_backward(self) -> None:
        self.note("backward")
        self.is_backward = True

    def note_outside(self, workspace: int, made: list[Tensor]) -> None:
        """Code that is not traced has run, and has left those of `made` that are new."""
        record: Record = {"name": "outside", "inputs": [], "cost": 0, "fixed_cost": 0, "syncs": False}
        new = [
            self._register(each, []) for each in made if each.layout is torch.strided and self.index_of(each) is None
        ]
        if new or workspace:
            self.note({"run": len(self.operations)})
            workspace = max(workspace - sum(self.storages[index]["bytes"] for index in new), 0)
            self.operations.append(record | {"outputs": new, "workspace": workspace, "fixed_workspace": 0})

    def on_chunk(self, chunk: Chunk | None) -> None:
        self._chunk = chunk
        # What outlives its chunk is gathered for the whole batch.
        for index, _ in list(self._live.values()):
            self.storages[index]["chunk"] = None

    def _is_fixed(self, made: Tensor, input_keys: list[int]) -> bool:
        from_weights = bool(input_keys) and self._from_weights.issuperset(input_keys)
        if _sorted_shape(made) in self._weight_shapes:
            return from_weights or self.is_backward
        if made.numel() in self._widths:
            reads_weights = self.is_backward or not self._from_weights.isdisjoint(input_keys)
            return from_weights or (made.dim() == 1 and reads_weights)
        return made.dim() == 0

    def _register(self, made: Tensor, input_keys: list[int]) -> int:
        key, index = id(storage := made.untyped_storage()), len(self.storages)
        chunk, fixed = self._chunk and self._chunk._asdict(), self._is_fixed(made, input_keys)
        growth = {"power": 0 if is_per_region() else 1, "per_region": is_per_region(), "chunk": chunk}
        self.storages.append({"bytes": storage.nbytes(), "fixed": fixed, **growth})
        self._live[key] = index, weakref.ref(storage, partial(self._on_freed, key))
        if input_keys and self._from_weights.issuperset(input_keys):
            self._from_weights.add(key)
        return index

    def _is_weight(self, tensor: Tensor) -> bool:
        index = self.index_of(tensor)
        return id(tensor.untyped_storage()) in self._from_weights if index is None else self.storages[index]["fixed"]

    def _follow_graph(self, operation: private.Operation, given: list[Tensor], returned: list[Tensor]) -> None:
        is_recorded = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in given)
        writes, name = bool(private.written_arguments(operation)), private.name_of(operation)
        takes_only_the_shape = name.endswith("_like") or name.startswith("new_")
        for tensor in returned:
            if (index := self.index_of(tensor)) is None:
                continue
            if writes and index in self._in_graph and not (is_recorded and tensor.requires_grad):
                self.saw_hidden_write = True
            if is_recorded and tensor.is_floating_point() and not takes_only_the_shape:
                self._in_graph.add(index)

    def run(
        self, call: private.Interceptor, operation: private.Operation, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Runs an operation through `call`."""
        if self.is_paused:
            return operation(*args, **kwargs)
        name, is_view = private.name_of(operation), private.is_view(operation)
        record: Record = {"name": name, "inputs": [], "outputs": [], "cost": 0, "fixed_cost": 0}
        record |= {"workspace": 0, "fixed_workspace": 0, "syncs": private.syncs(operation, args)}
        self.note({"run": len(self.operations)})
        self.operations.append(record)
        if is_view:
            return call(operation, args, kwargs)
        self._device.mark()
        result = call(operation, args, kwargs)
        rise = self._device.rise()

        given, returned = (
            [tensor for tensor in strided_in(side) if tensor.device == self._device.torch]
            for side in ((*args, *kwargs.values()), (result,))
        )
        input_keys = [id(tensor.untyped_storage()) for tensor in given]
        record["inputs"] = list({self._live[key][0] for key in input_keys if key in self._live})
        for tensor in returned:
            if (index := self.index_of(tensor)) is not None:
                # An `out=` argument may have been resized.
                self.storages[index]["bytes"] = max(self.storages[index]["bytes"], tensor.untyped_storage().nbytes())
            elif id(tensor.untyped_storage()) not in input_keys:
                record["outputs"].append(self._register(tensor, input_keys))
        if not private.is_in_backward():
            self._follow_graph(operation, given, returned)
        if returned and draw_of(operation, args, kwargs) and kwargs.get("generator") is None:
            self.drawn_bytes = max(self.drawn_bytes, returned[0].nbytes, 1)
        if "empty" in name or not (touched := given + returned):
            return result

        weights = sum(_traffic(tensor) for tensor in touched if self._is_weight(tensor))
        traffic = sum(map(_traffic, touched)) - weights + _EXTRA_PASSES.get(name, 0) * _traffic(touched[0])
        arithmetic = private.flops(operation, args, kwargs, result) / self._device.flops_per_byte(touched[0].dtype)
        workspace = max(rise - sum(self.storages[index]["bytes"] for index in record["outputs"]), 0)
        # A kernel may copy its weights, and their gradient, into a layout of its own.
        fixed, growing = min(workspace, weights), max(workspace - weights, 0)
        if name in ("convolution", "convolution_backward"):
            x, y = (args[0], result) if name == "convolution" else (args[1], args[0])
            grown = self._device.convolution_workspace(growing, x, y, name != "convolution")
            fixed, growing = (workspace, 0) if grown is None else (fixed, grown)
        record |= {"cost": max(traffic, arithmetic), "fixed_cost": weights}
        record |= {"workspace": growing, "fixed_workspace": fixed}
        return result
