"""Runs a few images cut and uncut, to catch a model that couples them in a way that synchronising does not carry."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._engine import AnybatchError, Plan, out_of_memory
from .core import private
from .core.precision import tf32
from .core.terms import Mean, Terms, values_of
from .micro_batching.calls import replacing_call
from .micro_batching.comparison import HIGH_DRAW, LOW_DRAW, SteadyKernels, Tolerances, error, projection, thinned
from .micro_batching.draws import Draws, Rules, UnkeyedError, rules_from
from .micro_batching.micro_batches import DivergedError
from .state.gradients import Gradients
from .state.reachable import Reachable
from .state.snapshot import Snapshot
from .strategies.paging import Paging
from .strategies.runner import Runner

# A running mean can be all rounding, as it is after another norm, so its error is relative to at least this.
_STATE_FLOOR = 1e-2
# An ill-conditioned result may be off by this many times what other roundings do to it, up to a limit.
_NOISE_FACTOR, _MOST_NOISE = 10, 5e-2
_OUTPUTS = "outputs"


class _Result(NamedTuple):
    terms: dict[str, Tensor]
    # What the run left in the model, and in older tensors elsewhere, with how a message calls each.
    state: dict[Hashable, tuple[str, Tensor]]
    gradients: dict[Tensor, Tensor]

    def errors(self, wanted: _Result, allowed: Tolerances) -> Iterator[tuple[str, float, float]]:
        """For each part: how a message calls it, its error, and its tolerance."""
        for name, term in wanted.terms.items():
            what = "the model's outputs" if name == _OUTPUTS else f"the term `{name}`"
            yield what, error({name: self.terms.get(name, torch.zeros(()))}, {name: term}), allowed.term
        for key in wanted.state | self.state:
            what, _ = wanted.state.get(key) or self.state[key]
            found, expected = ({key: each.state[key][1]} if key in each.state else {} for each in (self, wanted))
            yield what, error(found, expected, _STATE_FLOOR), allowed.state
        yield "the gradient", error(self.gradients, wanted.gradients), allowed.gradient


class Samples(NamedTuple):
    terms_of: Callable[[Sequence[int]], Terms]
    # A mismatch counts only if each of these sets of images shows it.
    image_sets: Sequence[Sequence[int]]


def _is_users_error(failure: Exception) -> bool:
    return not isinstance(failure, (AnybatchError, DivergedError, UnkeyedError)) and out_of_memory(failure) is None


class EquivalenceCheck:
    def __init__(self, runner: Runner, samples: Samples, plan: Plan) -> None:
        """It cuts as `plan` does."""
        self._runner, self._plan, (self._terms_of, self._image_sets) = runner, plan, samples
        self._kernels = SteadyKernels()
        self._keeps_autocast = False

    def _state(self, snapshot: Snapshot) -> dict[Hashable, tuple[str, Tensor]]:
        model = self._runner.model
        state = {key: (what, tensor.clone()) for key, what, tensor in snapshot.changes()}
        if snapshot.reachable:
            older = {id(leaf.value) for leaf in snapshot.reachable.tensors()}
            for leaf in Reachable(model, self._runner.user_loss).leaves:
                value, kind = leaf.value, "attribute" if leaf.is_in_model else "variable"
                # Outside the model, a number is a tally or a log.
                if id(value) not in older and (leaf.is_in_model or (isinstance(value, Tensor) and value.dim())):
                    kept = value.detach() if isinstance(value, Tensor) else torch.tensor(float(value))
                    state[leaf.path] = f"the {kind} `{leaf.name}`", kept
        return state

    def _terms_of_outputs(self, images: Sequence[int]) -> Terms:
        """Where only the network is cut, its outputs are a term too, since the loss may ignore some for now."""
        outputs: list[Tensor] = []
        terms: dict[str, Mean] = {}
        depth = 0

        def collect(_: nn.Module, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            nonlocal depth
            depth += 1
            try:
                result = call(*args, **kwargs)
            finally:
                depth -= 1
            # The loss may change them in place.
            outputs.extend(
                each.clone() for each in private.flatten(result)[0] if isinstance(each, Tensor) and not depth
            )
            return result

        with replacing_call(map(self._runner.model.get_submodule, self._plan.network), collect):
            try:
                values = values_of(self._terms_of(images))
                terms = {name: Mean(value, 1) for name, value in values.items() if value.isfinite()}
            except Exception as failure:
                # A loss may need more images than these, as a top-k does.
                if not (outputs and _is_users_error(failure)):
                    raise
        return {_OUTPUTS: Mean(projection(outputs), 1), **terms} if outputs else terms

    def _run(self, images: Sequence[int], micro_batch: int | None, draws: Draws | None = None) -> _Result:
        """Without `micro_batch`, it is the plain step."""
        runner, plan = self._runner, self._plan
        snapshot = runner.snapshot()
        gradients = Gradients(runner.model.parameters(), complete=False)
        terms_of = self._terms_of_outputs if plan.network else self._terms_of
        is_cut = micro_batch is not None and micro_batch < len(images)
        network = plan.network if micro_batch else ()
        way = Plan._of(len(images), micro_batch or len(images), plan.sync_batch_norm and is_cut, network=network)

        # How many calls of the loss are under way. The network's micro-batches run within one, on threads of their own.
        calls = 0

        def kernels(operation: private.Operation, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if calls:
                return snapshot.record(operation, args, kwargs, self._kernels)
            return self._kernels(operation, args, kwargs)

        def loss(start: int, stop: int) -> Terms:
            nonlocal calls
            calls += 1
            try:
                return terms_of(images[start:stop])
            finally:
                calls -= 1

        paging = Paging(runner.device, plan._check[1], call=kernels)
        with ExitStack() as stack:
            stack.callback(snapshot.restore)
            stack.callback(gradients.undo)
            autocast = torch.autocast(runner.device.torch.type, enabled=self._keeps_autocast)
            with tf32(False), autocast, runner.drawing(lambda: draws):
                terms = runner.backward(loss, len(images), way, gradients, paging=paging)
            kept = {leaf: thinned(each) for leaf, each in gradients.take().items() if each.numel()}
            return _Result(terms, self._state(snapshot), kept)

    def _uncut(self, images: Sequence[int]) -> _Result:
        """Without autocast, which would blur a mismatch, unless the inputs need it."""
        while True:
            try:
                return self._run(images, None)
            except Exception as failure:
                if not _is_users_error(failure):
                    raise
                if self._keeps_autocast or not torch.is_autocast_enabled(self._runner.device.torch.type):
                    raise DivergedError(f"it fails on {len(images)} images ({_in_brief(failure)})") from None
                self._keeps_autocast = True

    def _cut(self, images: Sequence[int], micro_batch: int, draws: Draws | None = None) -> _Result:
        try:
            return self._run(images, micro_batch, draws)
        except Exception as failure:
            if not _is_users_error(failure):
                raise
            # Some models need two images, or run BatchNorm twice, as their own checkpointing does.
            raise DivergedError(f"it fails on a micro-batch ({_in_brief(failure)})") from None

    def _noisy(self, images: Sequence[int]) -> _Result:
        self._kernels.noise = torch.Generator(self._runner.device.torch).manual_seed(0)
        try:
            return self._run(images, None)
        finally:
            self._kernels.noise = None

    def _compare(self, images: Sequence[int], uncut: _Result, micro_batch: int, draws: Draws | None = None) -> None:
        cut = self._cut(images, micro_batch, draws)
        allowed = self._kernels.tolerances(next(self._runner.model.parameters()).dtype)
        # Unlike `>`, `not <=` holds for a NaN.
        if not (wrong := [each for each in cut.errors(uncut, allowed) if not each[1] <= each[2]]):
            return
        del cut
        noise = {what: size for what, size, _ in sorted(self._noisy(images).errors(uncut, allowed))}
        for what, size, _ in wrong:
            if not size <= min(_NOISE_FACTOR * noise.get(what, 0), _MOST_NOISE):
                cause = "" if self._plan.network else ", or a Mean's total is not a sum"
                raise DivergedError(
                    f"cutting {len(images)} images into micro-batches of {micro_batch} changed {what} by {size:.1e}, "
                    f"so the images affect each other{cause}"
                )

    def passes(self) -> bool:
        """Raises `DivergedError` on a mismatch. False if a loss that is not finite leaves nothing to compare."""
        for images in self._image_sets[:-1]:
            with suppress(DivergedError):
                return self._passes_on(images)
        return self._passes_on(self._image_sets[-1])

    def _passes_on(self, images: Sequence[int]) -> bool:
        for draw in (HIGH_DRAW, LOW_DRAW):
            self._kernels.draw = draw
            uncut = self._uncut(images)
            if not all(each.to_dense().isfinite().all() for each in (*uncut.terms.values(), *uncut.gradients.values())):
                return False
            # Single images show any padding. Only an uneven cut shows a total that is really a mean.
            for micro_batch in sorted({1, len(images) - 1}):
                self._compare(images, uncut, micro_batch)
            if not self._kernels.may_branch:
                break
        return True

    def draw_rules(self) -> Rules | str | None:
        """Call once the check has passed. `None` if what is cut draws nothing, or else why draws cannot be keyed."""
        if not self._kernels.has_drawn:
            return None
        images, device = self._image_sets[-1], self._runner.device
        uncut, single = Draws(device, None), Draws(device, None)
        try:
            # With constants, both take the same branches.
            self._cut(images, len(images), uncut)
            if not any(uncut.recorded):
                return None
            self._cut(images, 1, single)
            if isinstance(rules := rules_from(uncut.recorded, single.recorded, uncut.rows), str):
                return rules
            self._kernels.draw = None
            self._compare(images, self._uncut(images), len(images) - 1, Draws(device, rules))
        except (DivergedError, UnkeyedError):
            return "the model does not use them image by image, or checkpoints them itself"
        return rules


def _in_brief(failure: Exception) -> str:
    return f"{type(failure).__name__}: {failure!s:.200}"
