"""Ranks that hold parts of one group, and synchronise.

Every message is one all-reduce of a frame of one size. So a rank that has run out of memory can answer the others with
empty frames, without knowing what they ask, and no rank waits for its device to learn whether the others are well.

A frame has a slot for each rank, and a rank sends zeros in the others' slots. The frame is summed as integers, so the
all-reduce gathers values of any type, bit for bit.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch import distributed as dist

from ..core import private
from ..micro_batching.micro_batches import Shape
from .communicator import communicating

# A slot is made of 8-byte words. Its first word is 0 until the rank leaves, and then its checksum plus 1.
_WORD_BYTES = 8
# What a slot holds where its rank has nothing to say: about 1 as a float64, and 1.875 twice as float32. The others read
# it as counts and moments until their step is undone. Zeros would give them NaN, on which a loss may assert.
_FILLER = 0x3FF00000_3FF00000


class _Views(NamedTuple):
    """Views for messages of one type and shape. They are kept, because making each is an operation."""

    frame: Tensor
    # An empty frame, up to this rank's values and after them.
    before: Tensor
    after: Tensor
    pieces: list[Tensor]


def _cut(rows: Tensor, shapes: Sequence[Shape]) -> list[Tensor]:
    pieces = rows.split([math.prod(shape) for shape in shapes], dim=1)
    return [piece.view(len(rows), *shape) for piece, shape in zip(pieces, shapes, strict=True)]


class SyncGroup:
    """An `AllReduce`, whose documentation has the contract."""

    def __init__(self, group: Any, slot: int, size: int, message_bytes: int, device: torch.device) -> None:
        """This is rank `slot` of `size` in `group`. A longer message than `message_bytes` takes several frames."""
        self._group, self._slot = group, slot
        self._words = math.ceil(message_bytes / _WORD_BYTES)
        self._frame = torch.zeros(size, 1 + self._words, dtype=torch.int64, device=device)
        self._empty = torch.zeros_like(self._frame)
        self._empty[self._slot, 1:] = _FILLER
        self._views: dict[tuple[torch.dtype, tuple[Shape, ...]], _Views] = {}
        # Of the step's subjects so far, in their order.
        self._checksum = 0

    def _send(self) -> None:
        with communicating(), private.unobserved():
            dist.all_reduce(self._frame, group=self._group)

    def _views_of(self, dtype: torch.dtype, shapes: tuple[Shape, ...]) -> _Views:
        if (dtype, shapes) not in self._views:
            frame, empty = self._frame.view(dtype), self._empty.view(dtype).view(-1)
            header, length = _WORD_BYTES // dtype.itemsize, sum(map(math.prod, shapes))
            start = self._slot * frame.shape[1] + header
            pieces = _cut(frame[:, header : header + length], shapes)
            self._views[dtype, shapes] = _Views(frame.view(-1), empty[:start], empty[start + length :], pieces)
        return self._views[dtype, shapes]

    def gather(self, subject: str, parts: Sequence[Tensor], shapes: tuple[Shape, ...]) -> Sequence[Tensor]:
        dtype = parts[0].dtype
        capacity = self._words * _WORD_BYTES // dtype.itemsize
        if sum(map(math.prod, shapes)) > capacity:
            chunks = torch.cat(list(parts)).split(capacity)
            rows = [self.gather(subject, [chunk], ((len(chunk),),))[0].clone() for chunk in chunks]
            return _cut(torch.cat(rows, dim=1), shapes)
        self._checksum = zlib.crc32(f"{subject} {dtype} {shapes}".encode(), self._checksum)
        views = self._views_of(dtype, shapes)
        torch.cat([views.before, *parts, views.after], out=views.frame)
        self._send()
        return views.pieces

    def sum(self, subject: str, value: Tensor) -> Tensor:
        (rows,) = self.gather(subject, [value.flatten()], (tuple(value.shape),))
        return rows.sum(0)

    def leave(self) -> bool:
        """Answers with empty frames until all ranks have left. Returns whether all had the same subjects, in order."""
        frames, checksums = 0, [0]
        while not all(checksums):
            self._frame.copy_(self._empty)[self._slot, 0].fill_(self._checksum + 1)
            self._send()
            frames, checksums = frames + 1, self._frame[:, 0].tolist()
        self._checksum = 0
        return frames == 1 and len(set(checksums)) == 1
