"""Whether the installed PyTorch has kernels for a GPU."""

from __future__ import annotations

import re

import torch

from ..._engine import RefusedError

# Machine code or PTX, a compute capability, and `a` for that architecture alone or `f` for its family.
_ARCHITECTURE = re.compile(r"(sm|compute)_(\d+)(\d)([af]?)")
# What CUDA and HIP say when a kernel was not compiled for the device.
_NO_KERNEL = ("no kernel image is available", "invalid device function")
# CUDA 13 renamed Jetson Thor's compute capability.
_RENAMED = {(10, 1): (11, 0)}
# The compute capabilities that PyTorch's builds for CUDA 12.6 have, and those for CUDA 13 lack.
_MAXWELL, _TURING = (5, 0), (7, 5)


def _may_run(architecture: str, capability: tuple[int, int]) -> bool:
    """An architecture that is not understood is left for a launch to judge."""
    if (match := _ARCHITECTURE.fullmatch(architecture)) is None:
        return True
    kind, major, minor, suffix = match.groups()
    built = (int(major), int(minor))
    built, capability = _RENAMED.get(built, built), _RENAMED.get(capability, capability)
    if suffix == "a":
        return built == capability
    # The driver compiles PTX for any later GPU. Machine code runs only within its major version.
    return built <= capability and (built[0] == capability[0] or (kind == "compute" and not suffix))


def _launches(index: int) -> bool:
    try:
        torch.ones(1, device=torch.device("cuda", index)).item()
    except RuntimeError as error:
        if any(words in str(error) for words in _NO_KERNEL):
            return False
        raise
    return True


def _remedy(capability: tuple[int, int]) -> str:
    if torch.version.hip or capability >= _TURING:
        return "install a build that has it"
    if capability >= _MAXWELL:
        return "reinstall torch and torchvision from PyTorch's builds for CUDA 12.6 (cu126)"
    return "use a newer GPU"


def check_kernels(index: int) -> None:
    """Refuses a GPU that PyTorch cannot compute on. It launches one kernel there, which makes a CUDA context."""
    gpu, architectures = torch.cuda.get_device_properties(index), torch.cuda.get_arch_list()
    capability = (gpu.major, gpu.minor)
    # The list alone would pass ROCm's targets, and a Jetson under a build for discrete GPUs.
    if (not architectures or any(_may_run(each, capability) for each in architectures)) and _launches(index):
        return
    needed = gpu.gcnArchName if torch.version.hip else f"sm_{gpu.major}{gpu.minor}"
    built_for = f" (it has {', '.join(architectures)})" if architectures else ""
    raise RefusedError(
        f"PyTorch {torch.__version__} has no kernels for the {gpu.name}, which is {needed}{built_for}; "
        f"{_remedy(capability)}, or train on the CPU"
    )
