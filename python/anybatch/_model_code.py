"""Between a user's model or transform and its name in a recipe: `file.py:Name` or `package.module:Name`."""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import reduce
from hashlib import sha256
from pathlib import Path
from types import ModuleType

from ._engine import RefusedError

# What `anybatch.train` was given. One from a notebook or from inside a function cannot be imported.
_given: dict[str, object] = {}
# The file or module that is being imported for its model.
being_imported: ContextVar[str | None] = ContextVar("being_imported", default=None)
_LIBRARIES = tuple(sysconfig.get_path(kind) + os.sep for kind in ("stdlib", "purelib", "platlib"))


def file_of(module: ModuleType | None) -> Path | None:
    """`None` unless it is the user's own source, outside the installed packages."""
    # A lazy module would import something for a missing attribute.
    source = vars(module).get("__file__") if isinstance(module, ModuleType) else None
    if not (isinstance(source, str) and source.endswith(".py")):
        return None
    return None if source.startswith(_LIBRARIES) else Path(source).resolve()


def name_of(model: type) -> str:
    """Until the process ends, this name gives the same class without an import."""
    place = file_of(sys.modules.get(model.__module__)) or model.__module__
    name = f"{place}:{model.__qualname__.replace('<locals>', 'locals')}"
    _given[name] = model
    return name


def name_of_transform(transform: object) -> str:
    """That of a top-level variable that holds it, which other processes can import. As for `name_of` otherwise."""
    own = {file: module for module in list(sys.modules.values()) if (file := file_of(module))}
    names = (f"{file}:{key}" for file in own for key, value in vars(own[file]).items() if value is transform)
    name = next(names, "__main__:locals.transform")
    _given[name] = transform
    return name


def absolute(name: str) -> str:
    """The name as a recipe stores it, which does not depend on the working directory."""
    place, _, attribute = name.rpartition(":")
    return f"{Path(place).expanduser().resolve()}:{attribute}" if place.endswith(".py") else name


def _import_file(file: Path) -> ModuleType:
    """As `python file.py` would, the file can import its neighbours. Inside a package it can import relatively."""
    root = file.parent
    while (root / "__init__.py").is_file():
        root = root.parent
    added = [folder for folder in dict.fromkeys([str(root), str(file.parent)]) if folder not in sys.path]
    # The neighbours come first for this import only, so that they hide no library that is imported later.
    sys.path[:0] = added
    try:
        return _load(file, root)
    finally:
        sys.path[:] = [folder for folder in sys.path if folder not in added] + added


def _load(file: Path, root: Path) -> ModuleType:
    if root != file.parent:
        parts = file.relative_to(root).with_suffix("").parts
        module = importlib.import_module(".".join(part for part in parts if part != "__init__"))
        if Path(module.__file__ or "").resolve() == file:
            return module
    # Not the file's own name, which may be a library's. An edited file is imported again.
    name = f"anybatch_model_{sha256(bytes(file) + file.read_bytes()).hexdigest()[:12]}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, file)
        assert spec is not None
        assert spec.loader is not None
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _import_module(place: str, key: str) -> ModuleType:
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        return importlib.import_module(place)
    except ModuleNotFoundError as error:
        if not f"{place}.".startswith(f"{error.name}."):
            raise
        raise RefusedError(
            f"the {key}'s module `{place}` cannot be found; install it, or name its file as file.py:Name"
        ) from None


@contextmanager
def _importing(place: str) -> Iterator[None]:
    token = being_imported.set(place)
    try:
        yield
    finally:
        being_imported.reset(token)


def find(name: str, key: str = "model") -> object:
    """What the name at this recipe key stands for. This runs the user's code, so it must be named or trusted."""
    if (name := absolute(name)) in _given:
        return _given[name]
    place, _, attribute = name.rpartition(":")
    if place == "__main__" or "locals" in attribute.split("."):
        raise RefusedError(
            f"the {key} {name} was defined in a notebook or inside a function{' or a call' * (key != 'model')}, so "
            "another process cannot import it; "
            f"move the {key} to the top level of a .py file"
        )
    if place.endswith(".py") and not os.path.isfile(place):
        raise RefusedError(f"the {key}'s file {place} does not exist; correct --{key}, or `{key}` in the recipe")
    with _importing(place):
        module = _import_file(Path(place)) if place.endswith(".py") else _import_module(place, key)
    try:
        return reduce(getattr, attribute.split("."), module)
    except AttributeError:
        homes = (module.__name__, "albumentations.core.composition")
        own = [each for each, value in vars(module).items() if getattr(value, "__module__", None) in homes]
        raise RefusedError(f"{place} has no `{attribute}`; it defines {', '.join(own) or 'no class'}") from None
