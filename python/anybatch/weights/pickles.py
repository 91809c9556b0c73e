"""Reads pickles, bare or in PyTorch's two containers, without running them.

Nothing that a file names is imported or called. Each name becomes a class that only records its arguments and state,
and `tensor_of` later recognises the records that describe tensors. So a pickled model needs none of its own code.
"""

from __future__ import annotations

import os
import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Callable
from typing import IO, Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

# The first of the pickles in a file of PyTorch before 1.6.
_STREAM_MAGIC = 0x1950A86A20F9469CFC6C
_COUNT_BYTES = 8
_STORAGE_TYPES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
}
# Calls that may give a class: pickle's for a nested class, and dill's and cloudpickle's for a class stored by value.
_CLASS_MAKERS = {
    "getattr",
    "_get_attr",
    "_load_type",
    "_create_type",
    "_create_namedtuple",
    "new_class",
    "_make_skeleton_class",
}


class Record:
    """Stands for an object that the pickle would have made, or for the result of a call."""

    name: ClassVar[str]  # of the class or function, without its module
    arguments: tuple[Any, ...]
    state: Any = None

    def __new__(cls, *arguments: object, **_: object) -> Any:
        # A pickle makes instances only of real classes.
        if cls.name in _CLASS_MAKERS:
            return _record_class(next((each for each in arguments if isinstance(each, str)), ""))
        record = super().__new__(cls)
        record.arguments = arguments
        return record

    def __setstate__(self, state: object) -> None:
        self.state = state

    def __call__(self, *arguments: object) -> object:
        return type(self)(*arguments)

    def _ignore(self, *_: object) -> None:
        """A pickle fills the subclasses of `dict` and `list` through these."""

    __setitem__ = append = extend = _ignore


def _record_class(name: str) -> type:
    return type("Record", (Record,), {"name": name})


class _Storage(NamedTuple):
    """Read only when a tensor needs it, since most of a training checkpoint is its optimizer's."""

    read: Callable[[str], bytes]
    key: str
    dtype: torch.dtype
    first: int


class _Unpickler(pickle.Unpickler):
    def __init__(self, stream: IO[bytes], read_storage: Callable[[str], bytes] | None = None) -> None:
        # Python 2 pickled an array's bytes as text.
        super().__init__(stream, encoding="latin1")
        self._read_storage = read_storage
        self.storage_types: dict[str, torch.dtype] = {}

    def find_class(self, module: str, name: str) -> type:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        return _record_class(name)

    def persistent_load(self, identity: Any) -> object:
        # Beside a module's class, the older container stores its source text.
        if identity[0] == "module":
            return identity[1]
        _, kind, key, _device, _count, *view = identity
        if self._read_storage is None or kind.name not in _STORAGE_TYPES:
            raise ValueError(f"it has a {kind.name} that cannot be read")
        self.storage_types[key] = _STORAGE_TYPES[kind.name]
        return _Storage(self._read_storage, key, self.storage_types[key], view[0][1] if view and view[0] else 0)


def _from_archive(file: IO[bytes]) -> object:
    archive = zipfile.ZipFile(file)
    main = next((name for name in archive.namelist() if name.partition("/")[2] == "data.pkl"), None)
    if main is None:
        raise ValueError("it is a zip archive, but not PyTorch's")
    with archive.open(main) as stream:
        return _Unpickler(stream, lambda key: archive.read(f"{main.removesuffix('.pkl')}/{key}")).load()


def _from_stream(file: IO[bytes]) -> object:
    """After the magic number come a version, the writer's machine, the object, its storages' keys, and their bytes."""
    places: dict[str, tuple[int, int]] = {}

    def read_storage(key: str) -> bytes:
        start, length = places[key]
        file.seek(start)
        return file.read(length)

    for _ in ("version", "machine"):
        _Unpickler(file).load()
    content = (unpickler := _Unpickler(file, read_storage)).load()
    for key in _Unpickler(file).load():
        length = int.from_bytes(file.read(_COUNT_BYTES), "little") * unpickler.storage_types[key].itemsize
        places[key] = file.tell(), length
        if file.seek(length, os.SEEK_CUR) > os.fstat(file.fileno()).st_size:
            raise EOFError("it ends early")
    return content


def unpickle(file: IO[bytes]) -> object:
    """Plain values and `Record`s. The file must stay open for `tensor_of`."""
    is_archive = file.read(4) == b"PK\x03\x04"
    file.seek(0)
    if is_archive:
        return _from_archive(file)
    first = _Unpickler(file).load()
    return _from_stream(file) if first == _STREAM_MAGIC else first


def _from_storage(storage: _Storage, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> Tensor:
    values = bytearray(storage.read(storage.key))
    flat = torch.frombuffer(values, dtype=storage.dtype) if values else torch.empty(0, dtype=storage.dtype)
    return flat.as_strided(shape, strides, storage.first + offset)


def _from_array(values: Any, kind: Record, shape: tuple[int, ...], is_fortran: bool) -> Tensor | None:
    dtype = np.dtype(kind.state[1] + kind.arguments[0])
    if dtype.kind not in "biuf":
        return None
    # Before protocol 3, bytes are text, a call that encodes text, or `bytes()`.
    values = next(iter(values.arguments), b"") if isinstance(values, Record) else values
    flat = np.frombuffer(values.encode("latin1") if isinstance(values, str) else values, dtype)
    return torch.from_numpy(flat.reshape(shape, order="F" if is_fortran else "C").astype(dtype.newbyteorder("=")))


def tensor_of(value: object) -> Tensor | None:
    """On the CPU, wherever it was saved from. `None` unless `value` records a tensor or a NumPy array of numbers."""
    if not isinstance(value, Record):
        return None
    match value.name, value.arguments, value.state:
        case "_rebuild_tensor" | "_rebuild_tensor_v2", (storage, offset, shape, strides, *_), _:
            return _from_storage(storage, offset, shape, strides)
        case "_rebuild_parameter" | "_rebuild_parameter_with_state" | "Parameter", (data, *_), _:
            return tensor_of(data)
        # PyTorch 0.3.
        case "Parameter" | "Variable", (), (data, *_):
            return tensor_of(data)
        case "_reconstruct", _, (_, shape, kind, is_fortran, values):
            return _from_array(values, kind, shape, is_fortran)
        # dill.
        case "_create_array", (_, _, (_, shape, kind, is_fortran, values), *_), _:
            return _from_array(values, kind, shape, is_fortran)
        case "_frombuffer", (values, kind, shape, order), _:
            return _from_array(values, kind, shape, order == "F")
    return None
