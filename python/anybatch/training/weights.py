"""Weights on disk: safetensors under the network's own names, with no device."""

from __future__ import annotations

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import nn

from .._engine import RefusedError, RunError


def save(network: nn.Module, path: str) -> None:
    state = {name: tensor.detach().cpu().contiguous() for name, tensor in network.state_dict().items()}
    if broken := [name for name, tensor in state.items() if not tensor.isfinite().all()]:
        raise RunError(f"{broken[0]} is not finite, so the weights were not saved; lower --lr or raise --precision")
    try:
        save_file(state, path)
    except (OSError, SafetensorError) as error:
        raise RunError(f"cannot write {path}: {error}; free space there, or choose another --out") from error


def load(network: nn.Module, path: str) -> list[str]:
    """Returns the names that keep their fresh values, such as those of a head for another number of classes."""
    try:
        stored = {name.removeprefix("module."): tensor for name, tensor in load_file(path).items()}
    except (OSError, SafetensorError) as error:
        raise RefusedError(f"cannot read {path} ({error}); --weights takes a .safetensors file, or none") from error
    state = network.state_dict()
    usable = {name: stored[name] for name in state if name in stored and stored[name].shape == state[name].shape}
    if len(usable) * 2 < len(state):
        raise RefusedError(
            f"{path} has only {len(usable)} of this model's {len(state)} tensors; pass the --model that it is for"
        )
    network.load_state_dict(usable, strict=False)
    return [name for name in state if name not in usable]
