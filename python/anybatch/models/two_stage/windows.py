"""Lets a 3×3 convolution run on only some cells of a feature map."""

from __future__ import annotations

import torch
from torch import Tensor


def windows(features: Tensor, images: Tensor, cells: Tensor) -> Tensor:
    """The zero-padded 3×3 window around each of `cells`, flattened as a convolution's weight is."""
    _, channels, height, width = features.shape
    reach = torch.arange(-1, 2, device=features.device)
    rows, columns = (cells // width)[:, None, None] + reach[:, None], (cells % width)[:, None, None] + reach
    inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
    planes = images[:, None] * channels + torch.arange(channels, device=features.device)
    places = planes[:, :, None, None] * (height * width) + ((rows * width + columns) * inside)[:, None]
    # Unlike indexing by brackets, `index_select` adds up its gradient in a fixed order on a CPU.
    values = features.flatten().index_select(0, places.flatten()).view(places.shape)
    return (values * inside[:, None]).flatten(1)
