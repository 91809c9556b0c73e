"""Imports Ultralytics with its telemetry, downloads and automatic installs off."""

from __future__ import annotations

import importlib
import os
from types import ModuleType

import torch

from ._engine import RefusedError

# Ultralytics reads these once, on import. It also sets OMP_NUM_THREADS to 1 unless that is set already.
_SWITCHES = {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "YOLO_VERBOSE": "false"}
# The version that the tests run with.
TESTED_VERSION = "8.4.190"


def ultralytics(submodule: str) -> ModuleType:
    switches = {**_SWITCHES, "OMP_NUM_THREADS": str(torch.get_num_threads())}
    before = {name: os.environ.get(name) for name in switches}
    os.environ.update(switches)
    try:
        return importlib.import_module(f"ultralytics.{submodule}")
    except ImportError as error:
        raise RefusedError(
            f"this model or optimizer needs Ultralytics, which is licensed AGPL-3.0 ({error}); "
            "install it with `pip install 'anybatch[yolo]'`, or choose another --model or --optimizer"
        ) from error
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
