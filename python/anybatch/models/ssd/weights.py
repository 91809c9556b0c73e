"""pytorch-ssd's checkpoints."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

from ...weights.files import Guess, WeightsFile

# pytorch-ssd's name for its class 0, which its labels.txt begins with.
_BACKGROUND = "BACKGROUND"
_VOC = (
    "aeroplane bicycle bird boat bottle bus car cat chair cow diningtable dog horse motorbike person pottedplant sheep "
    "sofa train tvmonitor"
)


def _labels_beside(path: str) -> list[Guess]:
    with suppress(OSError, ValueError):
        first, *names = Path(path).with_name("labels.txt").read_text("utf-8-sig").strip().splitlines()
        if first.strip() == _BACKGROUND:
            return [Guess(names, "those of the labels.txt beside it")]
    return []


def adapted(file: WeightsFile) -> WeightsFile:
    # Its `--base-net`, which is MobileNet alone.
    if "13.3.weight" in file.tensors:
        return file._replace(tensors={f"base_net.{name}": tensor for name, tensor in file.tensors.items()})
    if file.is_safetensors:
        return file
    return file._replace(guesses=[*_labels_beside(file.path), Guess(_VOC.split(), "Pascal VOC's", is_weak=True)])
