"""The files of TDAN's classes that are in two parts: `TDAN`, `TDAN_L` and `TDAN_F`."""

from __future__ import annotations

import re

from torch import Tensor

from ...weights.files import WeightsFile

_PART = re.compile(r"^(align_net|rec_net)\.(module\.)*")


def in_one_part(file: WeightsFile) -> dict[str, Tensor]:
    """Under the names of `TDAN_VSR`. A residual block's `scale` is folded into its last convolution."""
    tensors = {}
    for name, tensor in file.tensors.items():
        block, is_last, _ = name.rpartition(".conv2.")
        scale = file.numbers.get(f"{block}.scale") if is_last else None
        tensors[_PART.sub("", name)] = tensor if scale is None else tensor * scale
    return tensors
