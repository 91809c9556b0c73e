"""Weights on disk: safetensors under the network's own names, with no device."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from .._engine import DivergenceError, RefusedError, RunError
from .files import metadata_for


def _unshared(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """safetensors refuses tensors that share memory, so a tied weight is stored once under each of its names."""
    state, storages = {}, set()
    for name, tensor in tensors.items():
        own = tensor.detach().cpu().contiguous()
        storage = own.untyped_storage().data_ptr()
        state[name] = own.clone() if storage in storages else own
        storages.add(storage)
    return state


def save(
    tensors: Mapping[str, Tensor], path: str, classes: Sequence[str] = (), may_be_infinite: Container[str] = ()
) -> None:
    state = _unshared(tensors)
    if broken := [name for name, own in state.items() if name not in may_be_infinite and not own.isfinite().all()]:
        remedy = "lower --lr or raise --precision"
        raise DivergenceError(f"{broken[0]} is not finite, so the weights were not saved; {remedy}")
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
