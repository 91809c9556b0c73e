"""What training needs from a model, and from a detector."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, Protocol

from torch import Tensor, nn

from ..masks import Masks
from ..step.core.terms import Terms


class Target(NamedTuple):
    """One image's objects."""

    boxes: Tensor  # objects × 4: left, top, right, bottom in pixels
    labels: Tensor  # int64, from 0, with no background class
    size: tuple[int, int]  # width and height at the top left of the tensor; the rest is padding
    key: int  # seeds whatever is drawn at random for this image
    masks: Masks | None = None


class Candidates(NamedTuple):
    """What a detector finds, before suppression."""

    boxes: Tensor  # as in `Target`: N×candidates×4, or N×candidates×classes×4
    scores: Tensor  # N×candidates×classes
    # From an image's index and some boxes and their classes, to a square grid of probabilities inside each box.
    segment: Callable[[int, Tensor, Tensor], Tensor] | None = None


class ClassLayer(NamedTuple):
    """A layer whose outputs belong to classes. They are laid out as `repeats` × classes × `values`."""

    name: str
    repeats: int = 1
    values: int = 1
    background: Literal["first", "last"] | None = None  # where it is among the classes


class Model(Protocol):
    @property
    def network(self) -> nn.Module:
        """Its state has the names that the source tool uses."""

    @property
    def backbone(self) -> Sequence[str]:
        """The names of the modules that make up the backbone."""

    @property
    def class_layers(self) -> Sequence[ClassLayer]: ...

    @property
    def scales_with_batch(self) -> bool:
        """Whether the source tool multiplies the loss by the batch's size."""

    @property
    def freezes_statistics(self) -> bool:
        """Whether the source tool stops updating a frozen BatchNorm's statistics."""


class Detector(Model, Protocol):
    """Images are N×3×H×W RGB from 0 to 255, of the network's type, and may be changed in place."""

    def loss(self, images: Tensor, targets: Sequence[Target]) -> Terms: ...

    def predict(self, network: nn.Module, images: Tensor, sizes: Sequence[tuple[int, int]]) -> Candidates:
        """By `network`, which may be the weight average."""
