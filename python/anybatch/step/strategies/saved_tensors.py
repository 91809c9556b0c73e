"""Saved-tensor hooks that keep, rebuild or offload each tensor, as a plan's segments say.

The planner's `replay.rs` follows these rules to forecast memory, so the two change together.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage, nn

from ..._engine import LONGEST_REBUILD, SMALLEST_PAGE
from ..core import private
from .offload import Offloaded, Offloader
from .rebuild import Function, Node, Rule, needs_exact_inputs, rule_of

# A tensor's offset in its storage, its shape and its strides.
_View = tuple[int, torch.Size, tuple[int, ...]]
_this_thread = threading.local()


class Segment(NamedTuple):
    """The engine's `Segment`: its documentation has the meanings."""

    module: str
    rebuilds: bool = False
    offloads: bool = False
    forward_window: int = 0
    backward_window: int = 0


class Value:
    """A tensor that backward can ask for. Whatever it holds is freed with its last reader."""

    # The longest chain of operations that rebuilds it.
    depth = 0
    # The most that the tensor's version can be, if autograd saw every write.
    version = 0
    # The offloaded storages that it comes from.
    sources: tuple[Offloaded, ...] = ()

    def is_intact(self) -> bool:
        return True

    def get(self) -> Tensor:
        raise NotImplementedError


class _Kept(Value):
    def __init__(self, tensor: Tensor) -> None:
        # An output that held its own node would never be freed.
        self._tensor = tensor if isinstance(tensor, nn.Parameter) else tensor.detach()
        self.version = private.version(tensor)

    def is_intact(self) -> bool:
        return private.version(self._tensor) == self.version

    def get(self) -> Tensor:
        # Autograd skips this check under hooks.
        if not self.is_intact():
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: it is "
                f"at version {private.version(self._tensor)}, and was saved at version {self.version}"
            )
        return self._tensor


def _view_of(tensor: Tensor) -> _View:
    return int(tensor.storage_offset()), tensor.shape, tensor.stride()


class _Away(_Kept):
    def __init__(self, tensor: Tensor, offloaded: Offloaded, offloader: Offloader) -> None:
        super().__init__(tensor)
        self._view = _view_of(tensor)
        self.sources, self._offloader = (offloaded,), offloader
        # This lets go of the storage, and goes on counting the original's changes.
        self._tensor.data = tensor.new_empty(0)

    def get(self) -> Tensor:
        return super().get().new_empty(0).set_(self._offloader.fetch(self.sources[0]), *self._view)


class _Rebuilt(Value):
    def __init__(self, rule: Rule, function: Function, inputs: list[Value], dtype: torch.dtype) -> None:
        self._function, self._inputs, self._dtype = function, inputs, dtype
        self._result: Tensor | None = None
        self.depth = max(each.depth for each in inputs) + (not rule.is_view)
        self.version = inputs[0].version + rule.may_overwrite if rule.is_view or rule.may_overwrite else 0
        self.sources = tuple(dict.fromkeys(source for each in inputs for source in each.sources))

    def get(self) -> Tensor:
        """It is made once, for all its readers."""
        if self._result is None:
            result = self._function(*[each.get() for each in self._inputs])
            self._result = result if result.dtype == self._dtype else result.to(self._dtype)
            self._inputs, self.sources = [], ()
        return self._result


@dataclass(slots=True)
class Packed:
    value: Value
    segment: int
    # Those of a rebuilt tensor, which some backward kernels count on.
    strides: tuple[int, ...] | None = None


class _Original(NamedTuple):
    """The tensor behind a `Packed`, for as long as others keep its storage alive."""

    storage: weakref.ref[UntypedStorage]
    view: _View
    dtype: torch.dtype

    def tensor(self) -> Tensor:
        storage = self.storage()
        assert storage is not None, "an operation's inputs are alive until it returns"
        return torch.empty(0, dtype=self.dtype, device=storage.device).set_(storage, *self.view)


def is_ordinary(tensor: Tensor) -> bool:
    """Whether its storage, shape and strides say all about it."""
    plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided
    return plain and not (tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg())


class SavedTensors:
    """For one forward pass and its backward."""

    def __init__(self, device: torch.device, segments: Sequence[Segment], offloader: Offloader | None = None) -> None:
        self._device, self._segments, self._offloader = device, segments, offloader
        # Of the forward pass, and of backward, which visits the segments in reverse.
        self._segment, self._backward_segment = 0, len(segments)
        self._is_forward = False
        # By the `id` of a storage.
        self._stored: weakref.WeakValueDictionary[int, _Kept | Offloaded] = weakref.WeakValueDictionary()
        # The nodes whose saved tensors came here, and not to a checkpoint inside.
        self._own_nodes: set[int] = set()
        # What the present operation has saved: rebuilt inputs, and tensors that may be offloaded once it has run.
        self._rebuilt_inputs: list[tuple[Packed, _Original]] = []
        self._unfilled: list[tuple[Packed, int]] = []
        # Names this pass's values in the nodes' metadata.
        self._key = object()

    @contextmanager
    def active(self) -> Iterator[None]:
        """Around the forward pass."""
        _this_thread.saved, self._is_forward = self, True
        try:
            with torch.autograd.graph.saved_tensors_hooks(self.pack, self.unpack):
                yield
            self.end_forward()
        finally:
            # These would keep their tensors, and through `Packed` this object, alive.
            self._rebuilt_inputs, self._unfilled = [], []
            _this_thread.saved, self._is_forward = None, False

    def enter(self, segment: int) -> None:
        self._segment = segment
        if self._offloader:
            self._offloader.shrink_to(self._segments[segment].forward_window)

    def function_of(self, rule: Rule, node: Node, output: int) -> Function | None:
        # A norm's further outputs are its statistics.
        if output and not rule.is_view:
            return None
        if rule.reads_saved and private.number_of(node) not in self._own_nodes:
            return None
        try:
            return rule.function_of(node, output)
        except RuntimeError:
            # A loss that has differentiated through the node already has freed what it saved.
            return None

    def resolve(self, node: Node, output: int, hops: int = 2 * LONGEST_REBUILD) -> Value | None:
        """The node's output, if it is held already or can be rebuilt from what is."""
        if node is None:
            return None
        if (known := node.metadata.get((self._key, output))) and (value := known()) is not None:
            return value if value.is_intact() else None
        if not hops or (rule := rule_of(node)) is None:
            return None
        inputs = []
        for edge in node.next_functions[: rule.inputs]:
            if (value := self.resolve(edge[0], edge[1], hops - 1)) is None:
                return None
            inputs.append(value)
        if (function := self.function_of(rule, node, output)) is None:
            return None
        value = _Rebuilt(rule, function, inputs, private.output_of(node, output).dtype)
        return self._remember(node, output, value) if value.depth <= LONGEST_REBUILD else None

    def _remember(self, node: Node, output: int, value: Value) -> Value:
        if node is not None:
            node.metadata[self._key, output] = weakref.ref(value)
        return value

    def pack(self, tensor: Tensor) -> Packed:
        with private.without_function_modes():
            if (number := private.latest_node_number()) not in self._own_nodes:
                self._own_nodes.add(number)
                self._end_operation()
            if tensor.device != self._device or not is_ordinary(tensor) or private.is_weight(tensor):
                return Packed(_Kept(tensor), self._segment)
            if self._rebuilt_inputs and needs_exact_inputs(tensor):
                for packed, original in self._rebuilt_inputs:
                    packed.value, packed.strides = _Kept(original.tensor()), None
            segment, storage = self._segments[self._segment], tensor.untyped_storage()
            if segment.rebuilds and self._stored_as(storage) is None and (rebuilt := self._rebuilt(tensor, storage)):
                return rebuilt
            if tensor.grad_fn is None and self._offloader:
                # The operation may have yet to fill it, as RReLU does its noise.
                self._unfilled.append((kept := Packed(_Kept(tensor), self._segment), private.counter_of(tensor)))
                return kept
            value = self._store(tensor, segment, private.counter_of(tensor))
            return Packed(self._remember(tensor.grad_fn, tensor.output_nr, value), self._segment)

    def holds(self, packed: Packed, tensor: Tensor) -> bool:
        """Whether what was just packed goes on holding a tensor on the same storage."""
        is_unfilled = self._unfilled and self._unfilled[-1][0] is packed
        return type(packed.value) is _Kept and not (is_unfilled and tensor.untyped_storage().nbytes() >= SMALLEST_PAGE)

    def end_forward(self) -> None:
        with private.without_function_modes():
            self._end_operation()

    def _end_operation(self) -> None:
        self._rebuilt_inputs.clear()
        while self._unfilled:
            packed, counter = self._unfilled.pop()
            if packed.value.is_intact():
                packed.value = self._store(packed.value.get(), self._segments[packed.segment], counter)

    def _stored_as(self, storage: UntypedStorage) -> _Kept | Offloaded | None:
        stored = self._stored.get(id(storage))
        # An offloaded storage's `id` may have passed to another.
        return None if isinstance(stored, Offloaded) and stored.original() is not storage else stored

    def _note_readers(self, value: Value) -> None:
        if self._offloader and value.sources:
            for source in value.sources:
                self._offloader.note_reader(source)
            self._offloader.shrink_to(self._segments[self._segment].forward_window)

    def _rebuilt(self, tensor: Tensor, storage: UntypedStorage) -> Packed | None:
        value = self.resolve(tensor.grad_fn, tensor.output_nr)
        # A higher version shows a write under `no_grad`, of which the graph knows nothing.
        if value is None or private.version(tensor) > value.version:
            return None
        packed, view = Packed(value, self._segment, tensor.stride()), _view_of(tensor)
        self._rebuilt_inputs.append((packed, _Original(weakref.ref(storage), view, tensor.dtype)))
        self._note_readers(value)
        return packed

    def _store(self, tensor: Tensor, segment: Segment, counter: int) -> _Kept:
        # Tensors on one storage can count their changes apart, as an LSTM's gates do, so a version needs its counter.
        storage, version = tensor.untyped_storage(), (counter, private.version(tensor))
        stored = self._stored_as(storage)
        if stored is None and self._offloader and segment.offloads and storage.nbytes() >= SMALLEST_PAGE:
            stored = self._stored[id(storage)] = self._offloader.add(storage, version)
        if self._offloader and isinstance(stored, Offloaded) and stored.version == version:
            self._note_readers(away := _Away(tensor, stored, self._offloader))
            return away
        kept = _Kept(tensor)
        if stored is None:
            self._stored[id(storage)] = kept
        return kept

    def unpack(self, packed: Packed) -> Tensor:
        value, segment, strides = packed.value, packed.segment, packed.strides
        if segment < self._backward_segment and self._offloader and not self._is_forward:
            self._backward_segment = segment
            with private.as_kernel():
                self._offloader.prefetch(self._segments[segment].backward_window)
        if type(value) is _Kept:
            return value.get()
        with private.as_kernel():
            tensor = value.get()
            if strides is None or tensor.stride() == strides:
                return tensor
            return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def _enter(segment: int, *_: object) -> None:
    if (saved := getattr(_this_thread, "saved", None)) is not None:
        saved.enter(segment)


@contextmanager
def marking(model: nn.Module, segments: Sequence[Segment]) -> Iterator[None]:
    """Tells each thread's `SavedTensors` when a segment begins. The model is as it was afterwards."""
    with ExitStack() as hooks:
        for index, segment in enumerate(segments[1:], 1):
            hooks.enter_context(model.get_submodule(segment.module).register_forward_pre_hook(partial(_enter, index)))
        yield
