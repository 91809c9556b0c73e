"""Records what autograd saves during a probe, and how each such tensor could be rebuilt."""

from __future__ import annotations

import math
import weakref
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from ..._engine import out_of_memory
from ..core import private
from ..strategies.rebuild import Node, needs_exact_inputs, rule_of
from ..strategies.saved_tensors import Packed, SavedTensors, is_ordinary
from .tracer import HIDDEN_WRITE, Record, Tracer

# Further back than any chain that is rebuilt.
_MOST_HOPS = 64
# How far a rebuilt tensor may be from the original, relative to its largest value, by the size of a value.
_TOLERANCES = {8: 1e-10, 4: 1e-4}
_HALF_TOLERANCE = 3e-2


class _Save:
    def __init__(self, index: int, packed: Packed) -> None:
        self.index, self.packed = index, packed


class SaveTracer:
    def __init__(self, tracer: Tracer, hooks: SavedTensors, verifies: bool) -> None:
        """If it `verifies`, it also rebuilds every tensor that it can, and compares."""
        self._tracer, self._hooks, self._verifies = tracer, hooks, verifies
        self.saved: list[Record] = []
        self.nodes: list[Record] = []
        self.rebuild_obstacle: str | None = None
        # The present operation's node, and its first save.
        self._operation = -1, 0
        self._key = object()

    def active(self) -> AbstractContextManager[object]:
        return torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack)

    def _index_of(self, node: Node, output: int, hops: int = _MOST_HOPS) -> int | None:
        if node is None or private.leaf_of(node) is not None:
            return None
        if (self._key, output) not in node.metadata:
            record: Record = {"inputs": None, "bytes": 0, "cost": 0, "operations": 0}
            if hops and (rule := rule_of(node)) and self._hooks.function_of(rule, node, output):
                edges = node.next_functions[: rule.inputs]
                if None not in (inputs := [self._index_of(edge, at, hops - 1) for edge, at in edges]):
                    made, *read = (private.output_of(*each) for each in ((node, output), *edges))
                    sizes = [
                        0 if rule.is_view else math.prod(each.shape) * each.dtype.itemsize for each in (made, *read)
                    ]
                    record = {"inputs": inputs, "bytes": sizes[0], "cost": sum(sizes), "operations": rule.operations}
            node.metadata[self._key, output] = len(self.nodes)
            self.nodes.append(record)
        return int(node.metadata[self._key, output])

    def describe(self, tensor: Tensor) -> Record:
        """The engine's `Saved`."""
        with self._tracer.paused():
            if not is_ordinary(tensor):
                return {"storage": None, "node": None}
            return {"storage": self._tracer.index_of(tensor), "node": self._index_of(tensor.grad_fn, tensor.output_nr)}

    def _verify(self, tensor: Tensor) -> None:
        """Neither the graph nor the tracer sees an assignment to `.data`, or a write by an extension."""
        if (value := self._hooks.resolve(tensor.grad_fn, tensor.output_nr)) is None or not tensor.numel():
            return
        try:
            with private.as_kernel():
                size, error = (torch.linalg.vector_norm(each, math.inf) for each in (tensor, value.get() - tensor))
                # Unlike `<=`, this lets a NaN through.
                differs = bool(error > size * _TOLERANCES.get(tensor.itemsize, _HALF_TOLERANCE))
        except RuntimeError as failure:
            if out_of_memory(failure) is not None:
                raise
            differs = True
        if differs:
            self.rebuild_obstacle = HIDDEN_WRITE

    def _pack(self, tensor: Tensor) -> _Save:
        with self._tracer.paused():
            if self._verifies and self.rebuild_obstacle is None and is_ordinary(tensor) and tensor.is_floating_point():
                self._verify(tensor)
            if private.latest_node_number() != self._operation[0]:
                self._operation = private.latest_node_number(), len(self.saved)
            if needs_exact_inputs(tensor):
                for record in self.saved[self._operation[1] :]:
                    record["node"] = None
            save = _Save(len(self.saved), self._hooks.pack(tensor))
            self.saved.append(self.describe(tensor))
            key = id(tensor.untyped_storage()) if is_ordinary(tensor) else 0
            held = int(self._hooks.holds(save.packed, tensor))
        self._tracer.count_save(key, held)
        self._tracer.note({"save": save.index})
        weakref.finalize(save, self._release, self._tracer, save.index, key, held)
        return save

    @staticmethod
    def _release(tracer: Tracer, index: int, key: int, held: int) -> None:
        tracer.count_save(key, -held)
        tracer.events.append({"release": index})

    def _unpack(self, save: _Save) -> Tensor:
        if not self._tracer.is_paused:
            self._tracer.note({"read": save.index})
        with self._tracer.paused():
            return self._hooks.unpack(save.packed)
