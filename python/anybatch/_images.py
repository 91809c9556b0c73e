"""Images in memory, as users hold them."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from ._engine import RefusedError

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

# A path, an RGB array or a PIL image. Pillow is no dependency, so its type cannot be named.
Image = Any
_DEEP_MODES = ("I", "F")


def is_path(image: object) -> bool:
    return isinstance(image, (str, os.PathLike))


def is_one(given: object) -> bool:
    """Or else it is several images: a list, or an array with an axis for them."""
    is_several = isinstance(given, Iterable) and getattr(given, "ndim", 4) in (1, 4)
    return is_path(given) or isinstance(given, bytes) or not is_several


def size_text(size: str | int | Sequence[int] | None) -> str | None:
    """As a flag has it."""
    return "x".join(map(str, size)) if isinstance(size, (tuple, list)) else None if size is None else str(size)


def as_rgb(image: Image, bands: Sequence[int] = ()) -> NDArray[np.uint8]:
    """H×W×3, and contiguous. `bands` count from 1."""
    import numpy as np

    if hasattr(image, "getexif"):
        from PIL import ImageOps

        image = ImageOps.exif_transpose(image)
        image = image if image.mode.startswith(_DEEP_MODES) or bands else image.convert("RGB")
    pixels = np.asarray(image)
    if pixels.dtype != np.uint8 or pixels.ndim not in (2, 3) or not pixels.size:
        found = f"has the shape {pixels.shape} and the type {pixels.dtype}" if pixels.ndim else f"is {image!r:.40}"
        raise RefusedError(
            f"the image {found}; give a path, a PIL image, or a uint8 array of height × width × RGB. "
            "For more than 8 bits, give the file's path"
        )
    pixels = np.atleast_3d(pixels)
    channels = pixels.shape[2]
    if max(bands, default=0) > channels or (not bands and channels not in (1, 3, 4)):
        wanted = f"the run reads band {max(bands)}" if bands else "the last axis must be RGB"
        raise RefusedError(f"the image has the shape {pixels.shape}, and {wanted}; put the channels last")
    if bands or channels != 3:
        chosen = [band - 1 for band in bands] or range(min(channels, 3))
        pixels = np.broadcast_to(pixels[:, :, chosen], (*pixels.shape[:2], 3))
    return np.ascontiguousarray(pixels)
