"""Applies a plan's rebuilding, checkpointing and offloading, for `train`, `Step` and `wrap` alike."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from torch import nn

from ..._engine import Plan
from ..core import private
from ..devices import Device
from .offload import Offloader
from .recompute import recomputing
from .saved_tensors import SavedTensors, Segment, marking


class UncutStrategies:
    """For one step."""

    def __init__(self, model: nn.Module, device: Device, plan: Plan) -> None:
        self._model, self._device, self._recomputed = model, device, plan.recomputed
        self._segments = [Segment(*each) for each in plan._segments]
        self._offloaders: list[Offloader] = []
        self._store = None
        if any(each.offloads for each in self._segments):
            host_bytes, file_bytes, folder = plan._stores
            together = plan.group / plan.micro_batch if plan.sync_batch_norm else 1
            self._store, self._first_to_file = device.host_store(host_bytes, folder), int(file_bytes / together)

    @property
    def moved_bytes(self) -> int:
        return sum(each.moved_bytes for each in self._offloaders)

    @contextmanager
    def on_model(self) -> Iterator[None]:
        """Around all the forward passes. The model is as it was afterwards."""
        eager = private.eagerly() if self._segments or self._recomputed else nullcontext()
        with eager, marking(self._model, self._segments), recomputing(self._model, self._recomputed):
            yield

    def hooks(self) -> AbstractContextManager[object]:
        """Around one forward pass, on its own thread."""
        if not self._segments:
            return nullcontext()
        offloader = Offloader(self._store, self._first_to_file) if self._store else None
        self._offloaders.extend([offloader] if offloader else [])
        return SavedTensors(self._device.torch, self._segments, offloader).active()
