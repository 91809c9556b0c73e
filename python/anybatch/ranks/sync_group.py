"""Ranks that hold parts of one group, and meet.

Every message is a frame of one size. So a rank that has run out of memory can answer the others' meetings with empty
frames, without knowing which they are, and no rank need wait for its device to learn whether the others are well.
"""

from __future__ import annotations

import zlib
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist

from ..step import private
from .communicator import talking

# A frame begins with the ranks that brought a value, those that have left, and a tag of the subject with its square.
_BROUGHT, _LEFT, _HEADER = 0, 1, 4
# Sums of squares of tags this long are exact in float64.
_TAG_BITS = 20


@lru_cache(maxsize=4096)
def _header(subject: str, first_value: int, brought: bool, device: torch.device) -> Tensor:
    """Kept, since making it waits for a GPU."""
    tag = zlib.crc32(f"{subject} {first_value}".encode()) >> (32 - _TAG_BITS)
    return torch.tensor([brought, 0, tag, tag**2], dtype=torch.float64, device=device)


class SyncGroup:
    def __init__(self, group: Any, size: int, values_a_frame: int, device: torch.device) -> None:
        self._group, self._size = group, size
        self._frame = torch.zeros(_HEADER + values_a_frame, dtype=torch.float64, device=device)
        self._discord = self._frame.new_zeros(_HEADER - _LEFT)

    def _send(self) -> None:
        with talking():
            dist.all_reduce(self._frame, group=self._group)

    def sum(self, subject: str, value: Tensor, is_blank: bool = False) -> Tensor | None:
        """Over the sync_group. A blank `value` gives only the shape, and if all are blank the sum is `None`."""
        total = value.flatten().to(torch.float64, copy=True)
        heard, payload = self._frame[:_HEADER], self._frame[_HEADER:]
        for first in range(0, len(total), len(payload)):
            part = total[first : first + len(payload)]
            # Copied under the pager's eyes, which restores it if it is away.
            payload.zero_()[: len(part)].copy_(part)
            with private.unobserved():
                header = _header(subject, first, not is_blank, heard.device)
                heard.copy_(header)
                self._send()
                self._discord += heard[_LEFT:].sub(header[_LEFT:], alpha=self._size).abs_()
            part.copy_(payload[: len(part)])
        return None if is_blank and not heard[_BROUGHT] else total.view(value.shape).to(value.dtype)

    def leave(self) -> bool:
        """Answers with empty frames until all have left. Returns whether all were at the same meetings."""
        frames = left = 0
        while left < self._size:
            self._frame.zero_()[_LEFT] = 1
            self._send()
            frames, left = frames + 1, int(self._frame[_LEFT])
        agreed = frames == 1 and not self._discord.any()
        self._discord.zero_()
        return agreed
