"""BatchNorm with fixed statistics, which couples no images and stores no activation."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional as F

# The gain of each residual branch in a backbone with fresh weights. With no live norm, 1 would double the variance
# at every block, and the usual 0 would switch the branch off for good.
FRESH_BRANCH_GAIN = 0.25


class FrozenNorm(nn.Module):
    weight: Tensor
    bias: Tensor
    running_mean: Tensor
    running_var: Tensor

    def __init__(self, channels: int, eps: float = 1e-5, trains_affine: bool = False) -> None:
        super().__init__()
        self.eps = eps
        for name, values in (("weight", torch.ones(channels)), ("bias", torch.zeros(channels))):
            setattr(self, name, nn.Parameter(values) if trains_affine else nn.Buffer(values))
        self.register_buffer("running_mean", torch.zeros(channels))
        self.register_buffer("running_var", torch.ones(channels))

    def scale_and_shift(self) -> tuple[Tensor, Tensor]:
        scale = self.weight * (self.running_var + self.eps).rsqrt()
        return scale, self.bias - self.running_mean * scale

    def forward(self, x: Tensor) -> Tensor:
        scale, shift = (each.to(x.dtype)[:, None, None] for each in self.scale_and_shift())
        return (x * scale).add_(shift)


class NormedConv(nn.Conv2d):
    """A convolution with its frozen norm folded into the weight, which spares three passes over the output."""

    def __init__(self, inputs: int, outputs: int, kernel: int, stride: int = 1) -> None:
        super().__init__(inputs, outputs, kernel, stride, kernel // 2, bias=False)
        self.norm = FrozenNorm(outputs)
        nn.init.kaiming_normal_(self.weight, mode="fan_out", nonlinearity="relu")

    def forward(self, x: Tensor) -> Tensor:
        scale, shift = self.norm.scale_and_shift()
        return F.conv2d(x, self.weight * scale[:, None, None, None], shift, self.stride, self.padding)


class _FrozenNormWithActivation(FrozenNorm):
    def __init__(self, norm: nn.BatchNorm2d) -> None:
        super().__init__(norm.num_features, norm.eps)
        # timm's BatchNormAct2d holds its activation as a child.
        self.act = getattr(norm, "act", nn.Identity())

    def forward(self, x: Tensor) -> Tensor:
        activated: Tensor = self.act(super().forward(x))
        return activated


def freeze_norms(module: nn.Module) -> None:
    """Replaces every BatchNorm2d inside `module` by one that always computes as it now does in evaluation."""
    for name, child in module.named_children():
        if isinstance(child, nn.BatchNorm2d):
            frozen = _FrozenNormWithActivation(child)
            state = {key: value for key, value in child.state_dict().items() if key != "num_batches_tracked"}
            frozen.load_state_dict(frozen.state_dict() | state)
            module.add_module(name, frozen)
        else:
            freeze_norms(child)
