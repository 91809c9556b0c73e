"""The network, under the names of TDAN's own checkpoint, and its two losses."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from itertools import count

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...step.core.terms import Mean, Terms
from ...weights.files import WeightsFile
from ..base.model import Recipe
from ..base.upscaler import CENTRE, FRAMES, Upscaler
from .deformable import TAPS, DeformableConv
from .weights import in_one_part

_WIDTH, _GROUPS = 64, 8
# Each stage of alignment: the layer that predicts offsets, and the one that follows them.
_STAGES = (("off2d_1", "dconv_1"), ("off2d_2", "deconv_2"), ("off2d_3", "deconv_3"), ("off2d", "dconv"))
# This stage samples the neighbour's own features. The others sample what the stage before them gave.
_STAGE_ON_NEIGHBOUR = 2


def _conv(inputs: int, outputs: int, bias: bool = True) -> nn.Conv2d:
    conv = nn.Conv2d(inputs, outputs, 3, padding=1, bias=bias)
    nn.init.kaiming_normal_(conv.weight, mode="fan_out", nonlinearity="relu")
    return conv


class _Residual(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.conv2 = _conv(_WIDTH, _WIDTH), _conv(_WIDTH, _WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        change: Tensor = self.conv2(self.conv1(x).relu_())
        return x + change


class _Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv_first = _conv(3, _WIDTH)
        self.residual_layer = nn.Sequential(*(_Residual() for _ in range(5)))
        self.cr = _conv(2 * _WIDTH, _WIDTH)
        for predictor, follower in _STAGES:
            self.add_module(predictor, _conv(_WIDTH, 2 * TAPS * _GROUPS))
            self.add_module(follower, DeformableConv(_WIDTH, _GROUPS))
        self.recon_lr = _conv(_WIDTH, 3)
        self.fea_ex = nn.Sequential(_conv(3 * FRAMES, _WIDTH), nn.ReLU(inplace=True))
        self.recon_layer = nn.Sequential(*(_Residual() for _ in range(10)))
        doublings = (layer for _ in range(2) for layer in (_conv(_WIDTH, 4 * _WIDTH), nn.PixelShuffle(2)))
        self.up = nn.Sequential(nn.Sequential(*doublings), _conv(_WIDTH, 3, bias=False))
        self.fuse: nn.Module | None = None

    def take_layers_of(self, names: Collection[str]) -> None:
        """A file may have another number of reconstruction blocks, and `TDAN_F`'s fusion of every frame's features."""
        like = next(self.parameters())
        blocks = next(index for index in count() if f"recon_layer.{index}.conv1.weight" not in names)
        if blocks not in (0, len(self.recon_layer)):
            self.recon_layer = nn.Sequential(*(_Residual() for _ in range(blocks))).to(like)
        if "fuse.weight" in names:
            self.fuse = _conv((FRAMES + 1) * _WIDTH, _WIDTH).to(like)

    def _aligned(self, centre: Tensor, neighbour: Tensor, to_fuse: list[Tensor]) -> Tensor:
        features = self.cr(torch.cat([centre, neighbour], dim=1))
        for stage, (predictor, follower) in enumerate(_STAGES):
            offsets = self.get_submodule(predictor)(features)
            features = self.get_submodule(follower)(neighbour if stage == _STAGE_ON_NEIGHBOUR else features, offsets)
            if stage == _STAGE_ON_NEIGHBOUR and self.fuse is not None:
                to_fuse.append(features)
        frame: Tensor = self.recon_lr(features)
        return frame

    def forward(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        """From N×5×3×H×W: the centre frame upscaled, and all five aligned with it."""
        features = self.residual_layer(self.conv_first(frames.flatten(0, 1)).relu_())
        features = features.unflatten(0, frames.shape[:2]).unbind(1)
        to_fuse: list[Tensor] = []
        each = [
            frames[:, CENTRE] if index == CENTRE else self._aligned(features[CENTRE], own, to_fuse).to(frames.dtype)
            for index, own in enumerate(features)
        ]
        aligned = torch.stack(each, dim=1)
        merged = self.fea_ex(aligned.flatten(1, 2))
        if self.fuse is not None:
            merged = self.fuse(torch.cat([*to_fuse[:CENTRE], features[CENTRE], *to_fuse[CENTRE:], merged], dim=1))
        merged = self.recon_layer(merged)
        return self.up(merged), aligned


def _centred(pixels: Tensor) -> Tensor:
    return pixels / 255 - 0.5


def _squared_error(found: Tensor, wanted: Tensor, gain: float) -> Mean:
    return Mean(gain * F.mse_loss(found.to(wanted.dtype), wanted, reduction="sum"), wanted.numel())


class Tdan(Upscaler):
    allows_channels_last = True

    def __init__(self, *, output: float, alignment: float) -> None:
        super().__init__()
        self.network = _Network()
        self._output_gain, self._alignment_gain = output, alignment

    @classmethod
    def from_recipe(cls, recipe: Recipe) -> Tdan:
        return cls(**recipe["loss"])

    def saved_module(self) -> nn.Module:
        return self.network

    def backbone_names(self) -> Sequence[str]:
        return ["conv_first", "residual_layer"]

    def adapt_weights(self, file: WeightsFile) -> WeightsFile:
        file = super().adapt_weights(file._replace(tensors=in_one_part(file)))
        self.network.take_layers_of(file.tensors)
        return file

    @classmethod
    def recognise_weights(cls, tensors: Mapping[str, Tensor]) -> str | None:
        return "tdan" if any("recon_layer." in name for name in tensors) else None

    def loss(self, low: Tensor, high: Tensor) -> Terms:
        upscaled, aligned = self.network(low := _centred(low))
        return {
            "output_loss": _squared_error(upscaled, _centred(high), self._output_gain),
            "alignment_loss": _squared_error(aligned, low[:, CENTRE, None].expand_as(low), self._alignment_gain),
        }

    def predict(self, low: Tensor) -> Tensor:
        upscaled: Tensor = self.network(_centred(low))[0]
        return (upscaled + 0.5) * 255
