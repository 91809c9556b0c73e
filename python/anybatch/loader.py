"""The loader by itself, for your own training loop."""

from __future__ import annotations

import dataclasses
import json
import operator
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from . import _model_code
from ._engine import Feed, LoaderReport, RefusedError, RunError, Stream
from ._images import size_text
from ._train import plain, renames
from .masks import Masks
from .run import Location
from .step.distributed.communicator import rank_and_count
from .training.transform import Transform


@dataclasses.dataclass(frozen=True)
class Batch:
    """This rank's images. Each list has an entry for each image."""

    images: Tensor  # uint8 RGB, N×3×H×W, in the channels-last layout
    boxes: list[Tensor]  # float32, objects × 4: left, top, right, bottom in pixels
    labels: list[Tensor]  # int64, indices into `Loader.classes`
    masks: list[Masks] | None
    sizes: list[tuple[int, int]]  # width and height at the top left of the tensor; the rest is padding
    indices: list[int]  # into the split; for a mosaic, that of its top left image
    # Each is a pair, for x and y. A point of the file is at `point * scale + padding` in the tensor.
    source_sizes: list[tuple[int, int]] = dataclasses.field(default_factory=list)
    scales: list[tuple[float, float]] = dataclasses.field(default_factory=list)
    paddings: list[tuple[float, float]] = dataclasses.field(default_factory=list)

    def __len__(self) -> int:
        return len(self.indices)


class Loader:
    """Batches from a dataset, made on Rust threads. Each `for` loop over it is one epoch.

    Args:
        data: what `anybatch train` takes: a folder, a `data.yaml`, a COCO JSON, or TFRecord shards; or a list of them.
        batch: images a step, over all ranks.
        imgsz: `"WxH"` or `(width, height)` fits each image inside that canvas, centred. A long side or `"native"` pads
            each batch to its largest image.
        masks: whether to read masks, for `Batch.masks`.
        levels, bands, train_on, val, keep_classes, rename, fraction, balance, tile, transform: as for `anybatch.train`.
        augment: `"none"`, `"flip"`, or `"default"`, which is Ultralytics'. A mapping sets the recipe's `augment` keys.
        shuffle: by default, only `train` is. Shuffled batches are always full, and so reach into the next shuffle.
        stride: the tensor's sides are rounded up to multiples of this.
        workers: the most threads. By default there are as many as it takes to keep up.
        cache: whether to keep decoded images between epochs, or how much memory they may take, such as `"4GiB"`.
        rank, world_size: by default those of `torch.distributed` or `torchrun`.
        pin_memory: by default, where CUDA is available.
    """

    def __init__(
        self,
        data: Location | Sequence[Location],
        *,
        split: str = "train",
        batch: int = 16,
        imgsz: str | int | tuple[int, int] = "native",
        masks: bool = False,
        augment: str | Mapping[str, float] = "none",
        shuffle: bool | None = None,
        seed: int = 0,
        stride: int = 1,
        workers: int | None = None,
        cache: bool | str | int = True,
        rank: int | None = None,
        world_size: int | None = None,
        pin_memory: bool | None = None,
        levels: str | tuple[float, float] = "full",
        bands: int | Sequence[int] = (),
        train_on: str | Sequence[str] = (),
        val: Location | None = None,
        keep_classes: str | Sequence[str] = (),
        rename: Mapping[str, str] | Sequence[str] = (),
        fraction: float = 1.0,
        balance: bool = False,
        tile: int | str | tuple[int, int] | None = None,
        transform: str | Callable[..., Any] | None = None,
    ) -> None:
        shuffle = split == "train" if shuffle is None else bool(shuffle)
        if not isinstance(augment, (str, Mapping)):
            raise RefusedError(f"augment is {augment!r}; give 'none', 'flip', 'default', or a mapping of recipe keys")
        first, *more = [os.fspath(each) for each in (data if isinstance(data, (list, tuple)) else [data])] or [""]  # type: ignore[arg-type]
        keys = {} if isinstance(augment, str) else {f"augment.{key}": value for key, value in augment.items()}
        batch, seed = operator.index(batch), operator.index(seed)
        own_rank, ranks = rank_and_count()
        counts = {"rank": own_rank if rank is None else rank, "world_size": ranks if world_size is None else world_size}
        counts |= {"stride": stride, "workers": workers or 0}
        if negative := [name for name, count in counts.items() if count < 0]:
            raise RefusedError(f"{negative[0]} is {counts[negative[0]]}, and cannot be negative")
        levels = levels if isinstance(levels, str) else ":".join(map(str, levels))
        chosen = dict(
            keys, batch=batch, imgsz=size_text(imgsz), seed=seed, levels=levels, bands=bands, train_on=train_on
        )
        chosen |= {"more_data": more, "val": os.fspath(val or ""), "fraction": fraction, "balance": bool(balance)}
        chosen |= {"keep_classes": keep_classes, "rename": renames(rename), "tile": size_text(tile) or "none"}
        settings = {
            **counts,
            "workers": workers,
            "split": split,
            "augment": augment if isinstance(augment, str) else "none",
            "keys": [f"{key}={json.dumps(value, default=plain, ensure_ascii=False)}" for key, value in chosen.items()],
            "masks": bool(masks),
            "shuffle": shuffle,
            "between_epochs": bool(cache),
            "cache": None if cache is True or not cache else cache if isinstance(cache, str) else f"{cache}B",
        }
        self._feed = Feed(first, settings)
        for warning in self._feed.warnings:
            warnings.warn(warning, stacklevel=2)
        self._has_masks = masks
        given = _model_code.find(transform, "transform") if isinstance(transform, str) else transform
        self._transform = None if given is None else Transform(given, len(self.classes), masks)
        self._pins = torch.cuda.is_available() if pin_memory is None else pin_memory and torch.cuda.is_available()
        # What a position means. The ranks are not part of it, so a run can resume on any number of them.
        self._order = {"images": self._feed.images, "batch": batch, "seed": seed, "shuffle": shuffle}
        self._step, self._resumes, self._loop = 0, False, object()
        # Whether the epoch that was asked for is the one that a resumed position has just finished.
        self._is_spent = False
        self._stream: Stream | None = None
        self._report = LoaderReport()

    @property
    def classes(self) -> list[str]:
        return self._feed.classes

    @property
    def epoch(self) -> int:
        """That of the next batch, from 0."""
        return self._step // len(self)

    def __len__(self) -> int:
        """Batches an epoch, the same on every rank."""
        return self._feed.steps_an_epoch

    def source(self, index: int) -> str:
        """The file, or the shard and record, of one of `Batch.indices`."""
        return self._feed.source(range(self._feed.images)[index])

    def __iter__(self) -> Iterator[Batch]:
        """The next epoch; after `load_state_dict`, the rest of the one that was under way."""
        if self._step % len(self) and not self._resumes:
            self.set_epoch(self.epoch + 1)
        count = 0 if self._is_spent else len(self) - self._step % len(self)
        self._resumes, self._is_spent, self._loop = False, False, object()
        return self._batches(self._loop, count)

    def _batches(self, loop: object, count: int) -> Iterator[Batch]:
        try:
            while count:
                if self._loop is not loop:
                    raise RunError("another loop or load_state_dict has used this Loader; use a second Loader")
                batch, count = self._next(), count - 1
                # Held by nothing here, its buffer goes back to the loader as soon as the caller is done with it.
                yield batch.pop()
        finally:
            # After a whole epoch the threads stay, with the next one's first batches ready.
            if count and self._loop is loop:
                self.close()
            elif self._stream and self._stream.is_running:
                self._stream.pause()

    def _next(self) -> list[Batch]:
        if self._stream is None or not self._stream.is_running:
            self._stream = self._feed.stream(self._step)
        images, indices, placed = self._stream.next()
        images = self._transform(images) if self._transform else images
        pixels = torch.from_numpy(images.pixels)
        # A copy, since PyTorch's pinned allocator knows when a transfer has finished with a buffer, and ours cannot.
        pixels = pixels.pin_memory() if self._pins else pixels
        ranges = [slice(*ends) for ends in pairwise(accumulate(images.counts, initial=0))]
        boxes, labels = ([torch.from_numpy(array[each]) for each in ranges] for array in (images.boxes, images.labels))
        masks = list(map(Masks, images.masks(0, len(indices)))) if self._has_masks else None
        self._step += 1
        frames = [each[0] for each in placed], [each[1] for each in placed], [each[2] for each in placed]
        return [Batch(pixels.permute(0, 3, 1, 2), boxes, labels, masks, images.sizes, indices, *frames)]

    def set_epoch(self, epoch: int) -> None:
        """Makes the next loop that epoch. Without it, loops count up by themselves."""
        if epoch < 0:
            raise RefusedError(f"the epoch is {epoch}; epochs count from 0")
        if self._resumes and epoch * len(self) <= self._step <= (epoch + 1) * len(self):
            self._is_spent = self._step == (epoch + 1) * len(self)
        else:
            self._seek(epoch * len(self))
            self._resumes = False

    def state_dict(self) -> dict[str, int]:
        """The position after the last batch that was handed over."""
        return {**self._order, "step": self._step}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        if changed := [f"{key} was {state[key]} and is {own}" for key, own in self._order.items() if state[key] != own]:
            raise RefusedError(f"the state is from a different Loader: {', '.join(changed)}; use the old settings")
        self._seek(state["step"])
        self._resumes = True

    def _seek(self, step: int) -> None:
        if step != self._step:
            self.close()
        self._step, self._is_spent, self._loop = step, False, object()

    def report(self) -> LoaderReport:
        """The share of time spent waiting since the threads started, and the stage to blame if it matters."""
        return self._stream.report() if self._stream and self._stream.is_running else self._report

    def close(self) -> None:
        """Stops the threads, as leaving a loop early does. Another loop starts them again."""
        self._report, self._stream = self.report(), None
