"""An export's files, and putting them on disk."""

from __future__ import annotations

import io
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch

from .._engine import RefusedError

LABELS = "labels.txt"


class Export(NamedTuple):
    content: bytes
    beside: Mapping[str, str]  # the names and the text of the files that go with it


def labels(classes: Iterable[str]) -> dict[str, str]:
    """A line a class, in the order of the model's outputs."""
    return {LABELS: "".join(f"{' '.join(name.splitlines())}\n" for name in classes)}


def saved_by_pytorch(checkpoint: object) -> bytes:
    torch.save(checkpoint, buffer := io.BytesIO())
    return buffer.getvalue()


def _replace(files: Mapping[Path, bytes]) -> None:
    """Nothing is replaced until all is written, so a full disk spoils no earlier export."""
    drafts = {path: path.with_name(f".{path.name}.{os.getpid()}") for path in files}
    try:
        for path, content in files.items():
            drafts[path].write_bytes(content)
        for path, draft in drafts.items():
            draft.replace(path)
    finally:
        for draft in drafts.values():
            with suppress(OSError):
                draft.unlink()


def save(export: Export, path: Path) -> list[str]:
    if path.is_dir() or path.name in export.beside:
        raise RefusedError(f"cannot write the model to {path}; give --out a file name of its own")
    beside = {path.with_name(name): text.encode() for name, text in export.beside.items()}
    try:
        for other, content in beside.items():
            # Unless this export replaces an earlier one, the file is a dataset's or another model's.
            if not path.exists() and other.exists() and other.read_bytes().splitlines() != content.splitlines():
                raise RefusedError(f"{other} exists and says something else; remove it, or put --out in another folder")
        path.parent.mkdir(parents=True, exist_ok=True)
        _replace({path: export.content} | beside)
    except OSError as error:
        raise RefusedError(f"cannot write {path} ({error}); choose another --out") from error
    return list(map(str, [path, *beside]))
