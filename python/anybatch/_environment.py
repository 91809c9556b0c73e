"""What must be done or known before PyTorch is imported."""

import importlib.util
import os
import platform
import runpy


def prepare() -> None:
    """Makes the settings that PyTorch reads once. The user's own values win."""
    # Otherwise MKL keeps some 16 MB for each thread that has multiplied matrices, and each micro-batch has a thread.
    os.environ.setdefault("MKL_DISABLE_FAST_MM", "1")
    # Expandable segments keep CUDA's allocator from fragmenting. Windows' drivers lack them, and Jetson's fail.
    supported = "microsoft" not in platform.release().lower() and not os.path.exists("/etc/nv_tegra_release")
    if supported and "PYTORCH_ALLOC_CONF" not in os.environ:
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")


def torch_build() -> tuple[str, str | None, bool] | None:
    """Its version, the CUDA that it is for, and whether it is for ROCm."""
    if (spec := importlib.util.find_spec("torch")) is None or spec.origin is None:
        return None
    facts = runpy.run_path(os.path.join(os.path.dirname(spec.origin), "version.py"))
    return facts["__version__"], facts.get("cuda"), bool(facts.get("hip"))
