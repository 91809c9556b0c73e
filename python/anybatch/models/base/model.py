"""What training, loading weights and exporting ask of any model."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, Literal, NamedTuple

from torch import Tensor, nn

from ..._engine import RefusedError
from ...weights.files import WeightsFile
from .export import Exported, ExportRequest

Recipe = Mapping[str, Any]


@contextmanager
def refusing(name: str) -> Iterator[None]:
    """A `ValueError` in reading the model `name` becomes a refusal of that `--model`."""
    try:
        yield
    except ValueError as error:
        raise RefusedError(f"--model {name}: {error}") from error


class ClassLayer(NamedTuple):
    """A layer whose outputs belong to classes. They are laid out as `repeats` × classes × `values`."""

    name: str
    repeats: int = 1
    values: int = 1
    background: Literal["first", "last"] | None = None  # where it is among the classes


class Source(NamedTuple):
    """What a family finds in the file or the repository that `--model` names."""

    name: str  # as a recipe stores it, which does not depend on the working directory
    config: object  # all that building the network needs, as JSON holds it
    kinds: Sequence[str]  # of the family's spec
    stride: int
    defaults: Mapping[str, object]  # recipe keys


class Model(nn.Module):
    """Layers are named as in `saved_module`."""

    # Whether the loss is multiplied by the batch size.
    scales_with_batch: ClassVar[bool] = False
    # Whether a frozen BatchNorm also stops updating its running statistics.
    freezes_statistics: ClassVar[bool] = True
    # Whether the code works in the channels-last layout, which is faster on some GPUs. `Tensor.view` may not.
    allows_channels_last: ClassVar[bool] = False

    @classmethod
    def from_recipe(cls, recipe: Recipe) -> Model:
        """Weights that it does not download come from PyTorch's generator."""
        raise NotImplementedError

    @classmethod
    def read_source(cls, name: str, config: Any) -> Source:
        """For a family whose spec has `sources`. With a `config` from an earlier call, the source is not opened.

        Both are data from anyone. Raises `ValueError` if they cannot be used.
        """
        raise NotImplementedError

    def runs_channels_last(self) -> bool:
        """In that layout, a padded average pool may have a wrong gradient on CUDA (PyTorch issue 188344)."""
        pools = (each for each in self.modules() if isinstance(each, nn.AvgPool2d))
        return self.allows_channels_last and all(pool.padding in (0, (0, 0)) for pool in pools)

    def fetch_published(self, recipe: Recipe) -> WeightsFile | None:
        """The weights that the spec lists without an address, unless building the model has loaded them."""
        return None

    def assumptions(self) -> Sequence[str]:
        """What building the model had to assume, for a user who trains it from random weights."""
        return ()

    def set_schedule_position(self, epoch: int, epochs: int) -> None:
        """For a loss that changes over the run. It is called before each step, and `epoch` counts from 0."""

    def saved_module(self) -> nn.Module:
        """The module that has all the weights. A built-in model gives one with its source tool's names."""
        return self

    def backbone_names(self) -> Sequence[str]:
        """The layers of `--freeze backbone` and `backbone_lr_factor`. By default, the outermost named `backbone`."""
        names = [name for name, _ in self.saved_module().named_modules() if name.rpartition(".")[2] == "backbone"]
        return sorted(names, key=lambda name: name.count("."))[:1]

    def layers_to_freeze(self, word: str) -> Sequence[str]:
        """The layers that a value of `--freeze` stands for."""
        return (self.backbone_names() if word == "backbone" else ()) or [word]

    def lr_factors(self, optimizer: str) -> Mapping[str, float]:
        """Layers whose learning rate is multiplied, under this optimizer."""
        return {}

    def class_output_layers(self) -> Sequence[ClassLayer]:
        """Fine-tuning keeps their rows for the classes that a weights file has too."""
        return ()

    def adapt_weights(self, file: WeightsFile) -> WeightsFile:
        """The file under this model's names. Raises `ValueError` if the file cannot be used.

        By default, a file may be for one of the model's children, such as a torchvision detector that it wraps.
        """
        module = self.saved_module()
        names = module.state_dict().keys()
        prefixes = ["", *(f"{child}." for child, _ in module.named_children())]
        prefix = max(prefixes, key=lambda prefix: sum(prefix + name in names for name in file.tensors))
        return file._replace(tensors={prefix + name: tensor for name, tensor in file.tensors.items()})

    @classmethod
    def recognise_weights(cls, tensors: Mapping[str, Tensor]) -> str | None:
        """Which model of this family the tensors are for, if any is, as a message calls it."""
        return None

    def export_as(self, request: ExportRequest, recipe: Recipe) -> Exported:
        """The model is on the CPU, in float32 and in evaluation mode. The format is one of its spec's."""
        raise NotImplementedError
