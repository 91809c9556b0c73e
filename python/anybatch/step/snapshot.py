"""What a trial run or a failed step may change in a user's model, so that it can be put back."""

from __future__ import annotations

import random

import numpy as np
from torch import nn

from .device import Device


class Snapshot:
    """Every buffer, and the global random generators."""

    def __init__(self, model: nn.Module, device: Device) -> None:
        self._device = device
        self._buffers = [
            (module, name, buffer, buffer.detach().clone())
            for module in model.modules()
            for name, buffer in module.named_buffers(recurse=False)
        ]
        self._random = device.random_state(), random.getstate(), np.random.get_state()

    def restore(self) -> None:
        for module, name, buffer, value in self._buffers:
            setattr(module, name, buffer)
            if buffer.shape != value.shape:
                buffer.data = value.clone()
            elif not buffer.equal(value):
                buffer.data.copy_(value)
        torch_state, python_state, numpy_state = self._random
        self._device.set_random_state(torch_state)
        random.setstate(python_state)
        np.random.set_state(numpy_state)
