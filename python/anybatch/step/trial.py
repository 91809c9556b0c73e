"""Runs a few images cut and uncut, to catch a model that couples them in a way that meetings do not carry."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from .._engine import PagerSettings
from . import private
from .gradients import Gradients
from .paging import Paging
from .precision import tf32
from .runner import Layout, Runner
from .snapshot import Snapshot
from .terms import Terms

_Key = TypeVar("_Key", bound=Hashable)

# Relative errors that rounding explains, by the weights' type: in a loss or a buffer, and in the gradient.
_TOLERANCES = {torch.float64: (1e-9, 1e-8), torch.float32: (1e-4, 1e-3)}
_HALF_TOLERANCES = (3e-2, 1e-1)
# An ill-conditioned gradient may be off by this many times what reversing the images does, up to a limit.
_NOISE_FACTOR, _MOST_NOISE = 10, 5e-2

_CONSTANT_DRAWS = {"bernoulli": 1.0} | dict.fromkeys(["rand", "randn", "uniform", "normal"], 0.5)


def _without_chance(operation: private.Operation, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Draws constants, so that dropout neither hides a mismatch nor passes for one."""
    name = private.name_of(operation).removesuffix("_").removesuffix("_like")
    rate = "p" if name == "native_dropout" else "dropout_p"
    if (at := private.position_of(operation, rate)) is not None:
        args, kwargs = ((*args[:at], 0.0, *args[at + 1 :]), kwargs) if at < len(args) else (args, kwargs | {rate: 0.0})
    result = operation(*args, **kwargs)
    if name in _CONSTANT_DRAWS:
        result.fill_(_CONSTANT_DRAWS[name])
    elif name == "randperm":
        # Not the identity, which would hide a loss that mixes images.
        result.copy_(result.sort(descending=True).values)
    return result


def _error(found: Mapping[_Key, Tensor], wanted: Mapping[_Key, Tensor]) -> float:
    """Relative L2 error over all tensors. One that is missing counts as zeros."""
    difference = size = 0.0
    for key in found.keys() | wanted.keys():
        one, other = (each.get(key, torch.zeros(())).to_dense() for each in (found, wanted))
        dtype = torch.promote_types(torch.result_type(one, other), torch.float32)
        difference += float(torch.linalg.vector_norm(one.to(dtype) - other.to(dtype))) ** 2
        size += float(torch.linalg.vector_norm(other.to(dtype))) ** 2
    return 0.0 if difference == 0 else float((difference / (size or difference)) ** 0.5)


class _Result(NamedTuple):
    terms: dict[str, Tensor]
    buffers: dict[str, Tensor]
    gradients: dict[Tensor, Tensor]


@dataclass(frozen=True)
class Trial:
    runner: Runner
    terms_of: Callable[[Sequence[int]], Terms]
    settings: PagerSettings

    def _run(self, images: Sequence[int], micro_batch: int, meets: bool) -> _Result:
        def loss(start: int, stop: int) -> Terms:
            with private.Intercept(_without_chance):
                return self.terms_of(images[start:stop])

        snapshot, gradients = Snapshot(self.runner.model, self.runner.device), Gradients((), complete=False)
        layout = Layout(len(images), micro_batch, meets, paging=Paging(self.runner.device, self.settings))
        try:
            with tf32(False), torch.autocast(self.runner.device.torch.type, enabled=False):
                terms = self.runner.backward(loss, len(images), layout, gradients)
            return _Result(
                terms, {name: each.clone() for name, each in self.runner.model.named_buffers()}, gradients.take()
            )
        finally:
            gradients.undo()
            snapshot.restore()

    def mismatch(self, images: Sequence[int], meets: bool) -> str | None:
        """What differs when `images` are cut into single ones. The model is left as it was."""
        close, near = _TOLERANCES.get(next(self.runner.model.parameters()).dtype, _HALF_TOLERANCES)
        uncut, cut = self._run(images, len(images), False), self._run(images, 1, meets)

        def report(what: str, error: float) -> str:
            return f"cutting {len(images)} images changed {what} by {error:.1e}, so they interact in some other way"

        for name in uncut.terms:
            if not (error := _error({name: cut.terms.get(name, torch.zeros(()))}, {name: uncut.terms[name]})) <= close:
                return report(f"the term `{name}`", error)
        for name, buffer in uncut.buffers.items():
            # A running mean can be all rounding, as it is after another norm.
            wanted = {name: buffer, "floor": torch.tensor(1e-2)}
            if not (error := _error(wanted | {name: cut.buffers.get(name, buffer)}, wanted)) <= 10 * close:
                return report(f"the buffer `{name}`", error)
        if not (error := _error(cut.gradients, uncut.gradients)) <= near:
            del cut
            noise = _error(self._run(images[::-1], len(images), False).gradients, uncut.gradients)
            if not error <= min(_NOISE_FACTOR * noise, _MOST_NOISE):
                return report("the gradient", error)
        return None
