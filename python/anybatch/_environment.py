"""Settings that PyTorch reads once, from the environment. The user's own values win."""

import os
import platform


def prepare() -> None:
    # Expandable segments keep CUDA's allocator from fragmenting. Windows' drivers lack them, and Jetson's fail.
    supported = "microsoft" not in platform.release().lower() and not os.path.exists("/etc/nv_tegra_release")
    if supported and "PYTORCH_ALLOC_CONF" not in os.environ:
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
