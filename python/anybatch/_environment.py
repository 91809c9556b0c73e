"""Settings that PyTorch reads once, from the environment. The user's own values win."""

import os
import platform


def prepare() -> None:
    # Under a budget, each tensor's memory comes fresh from the kernel. Huge pages make that several times cheaper.
    if os.path.exists("/sys/kernel/mm/transparent_hugepage"):
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # Expandable segments keep CUDA's allocator from fragmenting. Windows' drivers lack them, and Jetson's fail.
    supported = "microsoft" not in platform.release().lower() and not os.path.exists("/etc/nv_tegra_release")
    if supported and "PYTORCH_ALLOC_CONF" not in os.environ:
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
