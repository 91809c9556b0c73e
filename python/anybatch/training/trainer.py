"""The engine's `Model`, `DeviceMemory` and `Collectives`, for one model on one device."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from .. import _model_code, models
from .._engine import Images, PagerSettings, Plan, Rates, RefusedError, RunError, trim_memory
from ..models import custom
from ..models.base.detector import Detector, Loss
from ..models.base.model import Model
from ..models.base.upscaler import Upscaler
from ..models.loading import load_initial
from ..step.core import private
from ..step.core.batch import Axis
from ..step.core.precision import computing_at, weight_type
from ..step.core.terms import Terms
from ..step.devices import Device
from ..step.distributed.communicator import Communicator
from ..step.distributed.distributed_step import past_retrying
from ..step.equivalence import Samples
from ..step.executor import Executor
from ..step.profiling.measuring import Measuring
from ..step.profiling.profile import has_live_norms
from ..step.state.reachable import Reachable
from ..step.state.snapshot import Snapshot
from ..step.user_loss import UserLoss
from ..weights import saving
from . import update
from .detection import Detection
from .inputs import Uploader
from .seeding import seeded
from .super_resolution import SuperResolution
from .task import Prediction, Task
from .transform import Transform
from .validation import ValidationLoss

# Rounding can change which proposal or anchor a detector picks, so only a mismatch on all of these sets counts.
_SAMPLE_SETS = [[0, 1, 2], [3, 4, 5], [6, 7, 8]]


class _Input(NamedTuple):
    """The executor's `Input`."""

    task: Task
    images: Images
    # From seeds to small made-up images.
    make_up: Callable[[Sequence[int]], Images]
    # `None` for a built-in model, whose loss is `Terms` already.
    user_loss: UserLoss | None
    group: int

    @property
    def size(self) -> int:
        return len(self.images.counts)

    def terms(self, images: Sequence[int], is_cut: bool = False) -> Terms:
        """`images` are consecutive. A probe may ask for more than there are."""
        if images[-1] >= self.size:
            return self._sample_terms([images], images)
        return self._as_terms(self.task.loss(self.images, images[0], images[-1] + 1, self.group), is_cut)

    def _sample_terms(self, groups: Sequence[Sequence[int]], seeds: Sequence[int]) -> Terms:
        """`seeds` are consecutive ones of one of these `groups`."""
        group = next(each for each in groups if seeds[0] in each)
        start = group.index(seeds[0])
        return self._as_terms(self.task.loss(self.make_up(group), start, start + len(seeds), len(group)), False)

    def _as_terms(self, loss: Loss, is_cut: bool) -> Terms:
        if self.user_loss is None:
            return cast("Terms", loss)
        if isinstance(loss, Mapping) and "loss" in loss and len(loss) > 1:
            raise RefusedError(
                "the model's `loss` returned a dict with `loss` and other terms, and all terms are summed; return only "
                "the parts, or rename that term"
            )
        return self.user_loss.as_terms(loss, is_cut)

    def spreads(self) -> dict[Axis, float]:
        """Images are padded to their group's size, whatever the micro-batch."""
        return {}

    def samples(self, count: int | None, step: int) -> Samples:
        """Small made-up images, so that the check takes a moment whatever the recipe's size."""
        return Samples(partial(self._sample_terms, _SAMPLE_SETS), _SAMPLE_SETS)


def _freeze(model: Model, words: Sequence[str]) -> list[nn.Module]:
    """Returns the modules whose statistics must stay as they are."""
    modules = dict(model.saved_module().named_modules(remove_duplicate=False))
    frozen = []
    for word in words:
        names = model.layers_to_freeze(word)
        if unknown := [name for name in names if name not in modules]:
            backbone = model.backbone_names()
            remedy = f"give {'`backbone`, or ' * bool(backbone)}a name like `{[*backbone, *filter(None, modules)][0]}`"
            raise RefusedError(f"--freeze {word}: there is no layer `{unknown[0]}`; {remedy}")
        frozen += [modules[name].requires_grad_(False) for name in names]
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise RefusedError(f"--freeze {' '.join(words)} leaves nothing to train; freeze fewer layers")
    return frozen if model.freezes_statistics else []


def _task_of(model: Model, upload: Uploader, recipe: Mapping[str, Any]) -> Task:
    if isinstance(model, Upscaler):
        return SuperResolution(model, upload)
    assert isinstance(model, Detector)
    return Detection(model, upload, recipe)


class Trainer:
    def __init__(self, recipe_json: str, device: Device, communicator: Communicator | None) -> None:
        recipe: dict[str, Any] = json.loads(recipe_json)
        self._recipe, self._device, self._communicator = recipe, device, communicator
        self._precision = partial(computing_at, recipe["precision"], device.torch)
        dtype, cpu = weight_type(recipe["precision"]), torch.device("cpu")
        # Made on the CPU in float32, so that a seed gives the same weights on every device and at every precision.
        with seeded(recipe["seed"], cpu), computing_at("fp32", cpu):
            self._model = model = models.build(recipe)
            self._network = model.saved_module().to(device.torch, dtype)
            self.loaded = load_initial(model, recipe)
        layout = torch.contiguous_format
        if model.runs_channels_last():
            layout = device.memory_format(recipe["precision"])
            self._network.to(memory_format=layout)
        upload = Uploader.of(recipe, device, dtype, layout)
        self._task = _task_of(model, upload, recipe)
        # A user's own model gets the checks that `Step` gives a user's loss.
        own_loss = model.loss if isinstance(model, Detector) and models.is_users_own(recipe) else None
        self._user_loss = UserLoss(model, own_loss) if own_loss else None
        # A built-in model's depth may follow its weights file.
        self.fingerprint = custom.fingerprint(model) if own_loss else str(sum(map(Tensor.numel, model.parameters())))
        buffers = self._network.named_buffers(remove_duplicate=False)
        self._constants = {name for name, each in buffers if own_loss and each.isinf().any()}
        self._still = _freeze(model, recipe["freeze"])
        self._ema = update.Ema(model) if recipe["ema_decay"] else None
        self._optimizer = update.build_optimizer(model, recipe)
        self.executor = Executor(self._network, device, communicator, own_loss)
        self._measuring: Measuring | None = None
        self._stand_ins: list[Tensor] = []
        self._told: set[str] = set()
        final = self._final_model()
        self._final_task = _task_of(final, upload, recipe)
        self._validation = ValidationLoss(
            final, device.torch, self._validation_terms, self._validation_snapshot, self.executor.notes.add
        )

    def _input(self, images: Images) -> _Input:
        make_up = partial(images.samples, stride=self._recipe["probe_stride"], classes=len(self._recipe["classes"]))
        return _Input(self._task, images, make_up, self._user_loss, self._recipe["group"])

    def _seeded(self, images: Images) -> AbstractContextManager[None]:
        """A user's model or layout may draw from the global generators. A built-in one draws from each target's key."""
        if self._recipe["model"] in models.built_in():
            return nullcontext()
        return seeded(next(iter(images.seeds), 0), self._device.torch)

    @cached_property
    def transform(self) -> Transform:
        """Only training imports its code."""
        name, has_masks = self._recipe["transform"], self._recipe["spec"]["task"] == "instance-segmentation"
        return Transform(_model_code.find(name, "transform"), len(self._recipe["classes"]), has_masks)

    def _obstacles(self) -> dict[bool, str]:
        return self.executor.obstacles | self._user_loss.obstacles() if self._user_loss else {}

    def _set_training_mode(self) -> None:
        self._model.train()
        for module in self._still:
            module.eval()

    def _passes(self) -> Measuring:
        """It lasts until a plan is adopted."""
        self._set_training_mode()
        if self._measuring is None:
            self._optimizer.zero_grad()
            # The first gradients came from the C library's heap, whose free blocks the tensor pool cannot reuse.
            trim_memory()
            self._measuring = Measuring(self.executor.runner, max(self._recipe["group"], 2) if self._user_loss else 2)
            # A group that is split keeps its own gradient beside the batch's.
            if self._recipe["group"] < self._recipe["batch"] and not has_live_norms(self._network):
                self._stand_ins = [torch.ones_like(each) for each in self._network.parameters() if each.requires_grad]
        return self._measuring

    def profile(self, images: Images, training: bool, settings: PagerSettings) -> str:
        batch = self._input(images)
        if not training:
            # An untrained model is sure of nothing, but a trained one may pass the threshold with every box.
            return self._passes().profile_inference(partial(self.predict, images, True), batch.size, settings)
        with self._precision(), torch.enable_grad():
            return self._passes().profile(batch.terms, batch.size, settings, self._obstacles)

    def time(self, images: Images, plan: Plan) -> float:
        with self._precision(), torch.enable_grad():
            return self._passes().time(self._input(images).terms, len(images.counts), plan)

    def adopt(self, plan: Plan) -> None:
        if self._measuring:
            self._measuring.close()
        self._measuring, self._stand_ins = None, []
        self.executor.adopt(plan)

    def differentiate(self, images: Images, loss_scale: float) -> tuple[dict[str, float], bool, list[str]]:
        """The batch's terms, whether its gradient is finite, and new warnings. One that is not changes nothing."""
        scale, finite = loss_scale * (self._recipe["batch"] if self._model.scales_with_batch else 1), False
        self._optimizer.zero_grad()
        self._set_training_mode()
        self._model.set_schedule_position(*images.epoch)
        with self._precision(), torch.enable_grad(), self._seeded(images):
            terms, snapshot = self.executor.attempt(self._input(images), scale)
        try:
            with past_retrying() if self._communicator else nullcontext():
                gradients = [each.grad for each in self._network.parameters() if each.grad is not None]
                if not gradients:
                    raise RunError("the model's `loss` gives no gradient; look for `.detach()` or `torch.no_grad()`")
                # The step's one wait for the device.
                numbers = torch.stack([*private.norms_of(gradients), *terms.values()]).tolist()
                norms, values = numbers[: len(gradients)], numbers[len(gradients) :]
                finite = update.condition_gradients(gradients, norms, loss_scale, self._recipe)
        finally:
            if not finite:
                snapshot.restore()
        warnings = sorted(self.executor.notes - self._told)
        self._told.update(warnings)
        return dict(zip(terms, values, strict=True)), finite, warnings

    def update(self, rates: Rates) -> None:
        update.apply_rates(self._optimizer, rates)
        self._optimizer.step()
        if self._ema:
            self._ema.update(rates.ema_decay)

    def _final_model(self) -> Model:
        return self._ema.model if self._ema else self._model

    def predict(self, images: Images, is_worst_case: bool = False) -> list[Prediction]:
        # Boxes decoded in half precision would be pixels out, so evaluation never uses autocast.
        with self._precision(), torch.autocast(self._device.torch.type, enabled=False), torch.no_grad():
            self._final_model().eval().set_schedule_position(*images.epoch)
            predictions = list(self._final_task.predict(images, is_worst_case))
            return self._validation.added_to(predictions, images) if images.wants_loss else predictions

    def _validation_terms(self, images: Images, index: int) -> Terms:
        loss = self._final_task.loss(images, index, index + 1, 1)
        return self._user_loss.as_terms(loss, False) if self._user_loss else cast("Terms", loss)

    def _validation_snapshot(self) -> Snapshot | None:
        model = self._final_model()
        if not (self._user_loss and isinstance(model, Detector)):
            return None
        return Snapshot(model, self._device, Reachable(model, model.loss), self.executor.runner.written)

    def save(self, path: str) -> None:
        saving.save(self._final_model().saved_module().state_dict(), path, self._recipe["classes"], self._constants)

    def _state(self) -> dict[str, dict[str, Tensor]]:
        """All that a step changes, in sections no larger than the weights, since a file is made in memory."""
        sections = {"network": self._network.state_dict()}
        if self._ema:
            sections["average"] = self._ema.model.saved_module().state_dict()
        for name, parameter in self._network.named_parameters():
            for key, value in self._optimizer.state.get(parameter, {}).items():
                sections.setdefault(f"optimizer-{key}", {})[name] = value
        return sections

    def save_state(self, folder: str) -> None:
        for name, tensors in self._state().items():
            saving.save(tensors, os.path.join(folder, f"{name}.safetensors"), (), self._constants)

    def load_state(self, folder: str) -> None:
        for name, tensors in self._state().items():
            saving.restore(tensors, os.path.join(folder, f"{name}.safetensors"))

    def all_gather(self, message: bytes) -> list[bytes]:
        return self._communicator.exchange(message) if self._communicator else [message]

    def broadcast_state(self) -> None:
        if self._communicator:
            self._communicator.follow_leader(
                tensor for section in self._state().values() for tensor in section.values()
            )

    def link_seconds(self) -> tuple[float, float]:
        self._optimizer.zero_grad()
        self._set_training_mode()
        return self.executor.distributed.seconds() if self.executor.distributed else (0.0, 0.0)

    def divide(self, shares: Sequence[int]) -> None:
        self.executor.divide(shares, self._recipe["group"])
