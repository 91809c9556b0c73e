"""Every Python under `anybatch run` imports this as it starts, because this folder is first on PYTHONPATH.

It waits for the script to import PyTorch, and then has every model wrapped. It is no part of the package: the Python
that runs it may be another one, which has neither anybatch nor PyTorch.
"""

from __future__ import annotations

import importlib
import os
import sys

# Importing `typing` would slow the start of every Python.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType


class _TorchWatcher:
    """An import finder that finds nothing itself, and learns when PyTorch has been imported.

    If one of anybatch's modules is what imports PyTorch, the watcher waits for that module too, since the wrapping
    may need it.
    """

    def __init__(self) -> None:
        self._memory = os.environ.get("ANYBATCH_RUN_MEMORY")
        self._host_memory = os.environ.get("ANYBATCH_RUN_HOST_MEMORY")
        self._page_dir = os.environ.get("ANYBATCH_RUN_PAGE_DIR")
        self._strategy = os.environ.get("ANYBATCH_RUN_STRATEGY", "auto")
        self._unfinished_imports = 0
        self._is_done = False

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if self._is_done or not (name == "torch" or name.startswith("anybatch.")):
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                self._watch(spec)
                return spec
        return None

    def _watch(self, spec: ModuleSpec) -> None:
        """Finding is not importing: libraries also ask for a spec to learn whether PyTorch is installed."""
        loader = spec.loader
        if loader is None:
            return
        execute = loader.exec_module

        def exec_module(module: ModuleType) -> None:
            vars(loader).pop("exec_module", None)
            self._unfinished_imports += 1
            try:
                execute(module)
            finally:
                self._unfinished_imports -= 1
            self.wrap_if_ready()

        vars(loader)["exec_module"] = exec_module

    def wrap_if_ready(self) -> None:
        if self._is_done or self._unfinished_imports or "torch" not in sys.modules:
            return
        self._is_done = True
        try:
            from anybatch.wrapping.everywhere import wrap_every_model
        except Exception as error:
            reason = " ".join(str(error).split())
            sys.stderr.write(
                f"anybatch: {sys.executable} cannot import anybatch ({reason}), so it runs with no memory budget; "
                "install anybatch for that Python\n"
            )
        else:
            wrap_every_model(
                memory=self._memory, host_memory=self._host_memory, page_dir=self._page_dir, strategy=self._strategy
            )


def _start() -> None:
    folder = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != folder]
    watcher = _TorchWatcher()
    sys.meta_path.insert(0, watcher)
    # A .pth file may have imported PyTorch already.
    watcher.wrap_if_ready()
    # The module that this one hid takes its place. If there is none, `site` expects the ImportError.
    del sys.modules[__name__]
    importlib.import_module(__name__)


if __name__ == "sitecustomize":
    _start()
