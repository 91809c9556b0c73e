"""The Python state that a model or a loss can reach: containers, objects, closures and random generators."""

from __future__ import annotations

import math
import os
import random
import sys
import sysconfig
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache, partial
from itertools import islice
from types import CellType, CodeType, FunctionType, MethodType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..core import private

# Containers and objects are followed this many deep, from each module or function.
_DEEPEST = 5
# A longer container is a dataset or the like. Only its last entries are followed, and past a limit it is not copied.
_MOST_FOLLOWED, _MOST_NAMED, _MOST_COPIED = 64, 1024, 1 << 16
_LIBRARY_FOLDERS = tuple({sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")})
_NUMBERS = (bool, int, float)
_Container = list[Any] | deque[Any] | set[Any] | dict[Any, Any]


class Leaf(NamedTuple):
    """A tensor or a number, and the way to it."""

    path: tuple[object, ...]
    value: Tensor | float
    is_in_model: bool

    @property
    def name(self) -> str:
        return ".".join(step for step in self.path if isinstance(step, str) and step)


class _Kept(NamedTuple):
    restore: Callable[[], object]
    is_in_model: bool
    container: _Container | None = None
    entries: list[Any] | None = None


@cache
def _is_users(module: str | None, owner: str) -> bool:
    """Whether code in `module` is the user's own, or in the same package as that of `owner`."""
    package = (module or "").partition(".")[0]
    if package in ("torch", "anybatch", "builtins"):
        return False
    file = getattr(sys.modules.get(module or ""), "__file__", None)
    is_installed = package in sys.stdlib_module_names or (file or "").startswith(_LIBRARY_FOLDERS)
    return package == owner.partition(".")[0] or not is_installed


@cache
def _names_in(code: CodeType) -> set[str]:
    """Also those in its lambdas and comprehensions."""
    return set(code.co_names).union(*(_names_in(each) for each in code.co_consts if isinstance(each, CodeType)))


def magnitude(value: object) -> object:
    """Of a number, its order of magnitude. A check is blind to what is multiplied by 0, and nearly so for a while."""
    if isinstance(value, (int, float)) and not isinstance(value, bool):
        return math.floor(math.log10(abs(value))) if 0 < abs(value) < math.inf else str(value)
    return value


def _entries(container: Any) -> list[Any]:
    return [each for pair in container.items() for each in pair] if isinstance(container, dict) else list(container)


def _holds(container: Any, entries: list[Any]) -> bool:
    now = _entries(container)
    return len(now) == len(entries) and all(one is other for one, other in zip(now, entries, strict=True))


def _refill(container: Any, entries: list[Any]) -> None:
    if _holds(container, entries):
        return
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(entries[::2], entries[1::2], strict=True):
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(entries)


def _rewrite(array: np.ndarray[Any, Any], values: np.ndarray[Any, Any]) -> None:
    if array.tobytes() != values.tobytes():
        np.copyto(array, values)


def _position_of(generator: Any) -> object:
    """Differs after a draw."""
    if isinstance(generator, random.Random) or generator is random:
        return hash(generator.getstate())
    if isinstance(generator, np.random.Generator):
        return repr(generator.bit_generator.state)
    _, keys, *rest = generator.get_state()
    return keys.tobytes(), rest


def generator_positions(others: Iterable[object] = ()) -> object:
    """Differs after a draw from Python's or NumPy's global generator, or from one of `others`."""
    return [_position_of(generator) for generator in (random, np.random, *others)]


class Reachable:
    """As it is now. The values of tensors are not kept."""

    def __init__(self, model: nn.Module, loss: object = None) -> None:
        self.leaves: list[Leaf] = []
        self.modules: list[nn.Module] = []
        self._classes: set[type] = set()
        self.torch_generators: list[torch.Generator] = []
        self.python_generators: list[object] = []
        self._kept: list[_Kept] = []
        # By `id`. Holding them keeps that from passing to another.
        self._seen: dict[int, object] = {}
        self._is_in_model = True
        hooks = self._visit_model(model, ())
        self._is_in_model = False
        for function in (loss, *hooks):
            self._visit(function, (), getattr(function, "__module__", None) or "", _DEEPEST, is_wanted=True)
        while self._classes:
            for base in self._classes.pop().__mro__:
                if _is_users(base.__module__, "") and id(base) not in self._seen:
                    self._seen[id(base)] = base
                    for name, value in list(vars(base).items()):
                        if isinstance(value, FunctionType) or not name.startswith("__"):
                            self._visit(value, (base.__name__, name), base.__module__, _DEEPEST)
        self._positions = generator_positions(self.python_generators)

    def _keep(self, restore: Callable[[], object]) -> None:
        self._kept.append(_Kept(restore, self._is_in_model))

    def _keep_container(self, container: _Container) -> None:
        entries = _entries(container)
        self._kept.append(_Kept(partial(_refill, container, entries), self._is_in_model, container, entries))

    def _visit_model(self, model: nn.Module, path: tuple[object, ...]) -> list[object]:
        """Returns its hooks."""
        modules = [named for named in model.named_modules() if id(named[1]) not in self._seen or named[1] is model]
        self._seen.update((id(module), module) for _, module in modules)
        for prefix, module in modules:
            attributes = vars(module)
            self.modules.append(module)
            self._classes.add(type(module))
            for table in private.tables_of(module):
                self._keep_container(table)
            for name in attributes.keys() - private.MODULE_ATTRIBUTES:
                self._visit(attributes[name], (*path, prefix, name), type(module).__module__, _DEEPEST)
        return [hook for _, module in modules for hook in private.hooks_of(module)]

    def _visit(self, value: Any, path: tuple[object, ...], owner: str, depth: int, is_wanted: bool = False) -> None:
        """If it `is_wanted`, it is followed even if it is a library's."""
        if isinstance(value, (Tensor, *_NUMBERS)):
            self.leaves.append(Leaf(path, value, self._is_in_model))
        elif value is not None and not isinstance(value, str) and depth and id(value) not in self._seen:
            self._seen[id(value)] = value
            self._keep_generator(value)
            if isinstance(value, (MethodType, partial)):
                parts = (value.__self__, value.__func__) if isinstance(value, MethodType) else (value.func, *value.args)
                for part in (*parts, getattr(value, "keywords", None)):
                    self._visit(part, path, owner, depth, is_wanted)
            elif isinstance(value, nn.Module):
                self._visit_model(value, path)
            else:
                for step, inner in self._inside(value, owner, is_wanted):
                    self._visit(inner, (*path, step), owner, depth - 1)

    def _keep_generator(self, value: object) -> None:
        if isinstance(value, torch.Generator):
            self.torch_generators.append(value)
            self._keep(partial(value.set_state, value.get_state()))
            return
        if isinstance(value, np.random.Generator):
            self._keep(partial(setattr, value.bit_generator, "state", value.bit_generator.state))
        elif isinstance(value, np.random.RandomState):
            self._keep(partial(value.set_state, value.get_state()))
        elif isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
            self._keep(partial(value.setstate, value.getstate()))
        else:
            return
        self.python_generators.append(value)

    def _inside(self, value: Any, owner: str, is_wanted: bool) -> Iterable[tuple[object, Any]]:
        """Keeps what `value` holds, and returns those of its entries that are followed."""
        if isinstance(value, np.ndarray):
            if value.size <= _MOST_COPIED and value.flags.writeable:
                self._keep(partial(_rewrite, value, value.copy()))
            return ()
        if isinstance(value, FunctionType):
            return self._variables_of(value) if is_wanted or _is_users(value.__module__, owner) else ()
        if not isinstance(value, (tuple, list, deque, set, dict)):
            is_followed = is_wanted or isinstance(value, SimpleNamespace) or _is_users(type(value).__module__, owner)
            if not is_followed or type(getattr(value, "__dict__", None)) is not dict:
                return ()
            self._classes.add(type(value))
            value = vars(value)
        if not isinstance(value, tuple) and len(value) <= _MOST_COPIED:
            self._keep_container(value)
        if isinstance(value, dict):
            items = islice(reversed(value.items()), _MOST_NAMED if len(value) <= _MOST_NAMED else _MOST_FOLLOWED)
            return [(key if isinstance(key, str) else at, each) for at, (key, each) in enumerate(items)]
        return () if isinstance(value, set) else list(enumerate(islice(reversed(value), _MOST_FOLLOWED)))

    def _variables_of(self, function: FunctionType) -> Iterator[tuple[object, Any]]:
        """Those of its closure, its defaults, and the globals that it names."""
        yield "defaults", (function.__defaults__, function.__kwdefaults__)
        cells: Iterable[CellType] = function.__closure__ or ()
        for name, cell in zip(function.__code__.co_freevars, cells, strict=True):
            # A variable that has no value yet has an empty cell.
            with suppress(ValueError):
                self._keep(partial(setattr, cell, "cell_contents", value := cell.cell_contents))
                yield name, value
        if _is_users(function.__module__, ""):
            for name in function.__globals__.keys() & _names_in(function.__code__):
                self._keep(partial(function.__globals__.__setitem__, name, value := function.__globals__[name]))
                yield name, value

    def restore(self, tallies_too: bool = True) -> None:
        """Unless `tallies_too`, only containers with tensors are put back outside the model.

        A tally of calls or of failures is then true to what happened.
        """
        for restore, is_in_model, container, _ in self._kept:
            if tallies_too or is_in_model or any(isinstance(each, Tensor) for each in _entries(container or ())):
                restore()

    def has_drawn(self) -> bool:
        """From one of Python's or NumPy's generators."""
        return generator_positions(self.python_generators) != self._positions

    def has_changed(self) -> bool:
        containers = ((each.container, each.entries) for each in self._kept if each.entries is not None)
        return self.has_drawn() or not all(_holds(*each) for each in containers)

    def settings(self) -> frozenset[object]:
        """The model's numbers and switches, as far as a check has to be repeated when they change."""
        numbers = (leaf for leaf in self.leaves if leaf.is_in_model and not isinstance(leaf.value, Tensor))
        return frozenset((leaf.path, magnitude(leaf.value)) for leaf in numbers)

    def tensors(self) -> Iterator[Leaf]:
        """Those that could have a row for each image."""
        return (leaf for leaf in self.leaves if isinstance(leaf.value, Tensor) and leaf.value.dim())
