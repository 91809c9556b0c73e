"""Instance masks that stay compact until they are asked for."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from . import _engine


class Masks:
    """One image's masks, in the order of its boxes. Each is still a polygon or runs of pixels, with its transform."""

    def __init__(self, compact: _engine.Masks) -> None:
        self._compact = compact

    def __len__(self) -> int:
        return len(self._compact)

    def __repr__(self) -> str:
        return f"Masks({len(self)} objects)"

    @property
    def present(self) -> Tensor:
        """Which objects have a mask. The rest come out as zeros."""
        return torch.from_numpy(self._compact.present)

    def dense(self, objects: Tensor | None = None) -> Tensor:
        """Objects × H × W of 0 and 1, uint8 on the CPU, at the size of the batch's images. `objects` picks by index."""
        return torch.from_numpy(self._compact.dense(self._indices(objects)))

    def crop(self, boxes: Tensor, size: int, objects: Tensor | None = None) -> Tensor:
        """A mask head's targets: boxes × `size` × `size` of 0 and 1, uint8 on the device of `boxes`.

        Each is the mask of one of `objects`, by default each object in turn, inside one of `boxes` (pixel xyxy).
        """
        cells = self._compact.cut(self._indices(objects), boxes.detach().cpu().double().numpy(), size)
        return torch.from_numpy(cells).to(boxes.device)

    def sample(self, columns: Tensor, rows: Tensor, objects: Tensor | None = None) -> Tensor:
        """Bilinear samples of `dense(objects)`, without making it: objects × rows × columns, float64 on the CPU.

        `columns` and `rows` have one row of positions for each of `objects`. A pixel's centre is at its index.
        """
        positions = (each.detach().cpu().double().numpy() for each in (columns, rows))
        return torch.from_numpy(self._compact.sample(self._indices(objects), *positions))

    def overlaid(self, extent: tuple[int, int], grid: tuple[int, int]) -> tuple[Tensor, list[int]]:
        """All masks on one int32 grid on the CPU, and the objects' indices from the largest mask to the smallest.

        The grid is stretched over `extent`. Both are a width and a height. A cell is 0, or else the place in that
        order, from 1, of the smallest mask that covers it.
        """
        cells, order = self._compact.overlaid(extent, grid)
        return torch.from_numpy(cells), order

    def polygons(self, index: int) -> list[Tensor] | None:
        """An object's rings, each points × 2, cut where the image is. `None` unless its mask is a polygon."""
        rings = self._compact.polygons(index)
        return None if rings is None else [torch.from_numpy(ring) for ring in rings]

    def _indices(self, objects: Tensor | None) -> np.typing.NDArray[np.int64]:
        every = np.arange(len(self))
        chosen = every if objects is None else torch.as_tensor(objects, device="cpu").numpy()
        # Indexing also takes a Boolean selection, and refuses fractions.
        return np.atleast_1d(every[chosen]) if chosen.size else every[:0]
