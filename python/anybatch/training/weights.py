"""Weights on disk: safetensors under the network's own names, with no device."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from .._engine import RefusedError, RunError
from ..weights import metadata_for


def save(tensors: Mapping[str, Tensor], path: str, classes: Sequence[str] = ()) -> None:
    state = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    if broken := [name for name, tensor in state.items() if not tensor.isfinite().all()]:
        raise RunError(f"{broken[0]} is not finite, so the weights were not saved; lower --lr or raise --precision")
    try:
        # safetensors puts a temporary file in place, which only its owner could read.
        (file := Path(path)).touch()
        ordinary_mode = file.stat().st_mode
        save_file(state, path, metadata_for(classes))
        with suppress(OSError):  # Some network file systems have no modes.
            file.chmod(ordinary_mode)
    except (OSError, SafetensorError) as error:
        raise RunError(f"cannot write {path}: {error}; free space there, or choose another --out") from error


def restore(tensors: Mapping[str, Tensor], path: str) -> None:
    """Undoes `save`, in place. The file must have exactly these tensors."""
    try:
        stored = load_file(path)
    except (OSError, SafetensorError) as error:
        raise RefusedError(f"cannot read {path} ({error})") from error
    if {name: each.shape for name, each in stored.items()} != {name: each.shape for name, each in tensors.items()}:
        raise RefusedError(f"{path} holds another model's tensors")
    for name, tensor in tensors.items():
        tensor.detach().copy_(stored[name])
