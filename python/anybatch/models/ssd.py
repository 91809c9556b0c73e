"""SSD on MobileNetV1, with the layer names, priors and loss of pytorch-ssd's `mb1-ssd`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..step.core.terms import Mean, Terms
from .detector import Candidates, ClassLayer, Target

PUBLISHED_SIZE = (300, 300)
# Output channels and stride of each depthwise-separable block.
_BLOCKS = [(64, 1), (128, 2), (128, 1), (256, 2), (256, 1), (512, 2), *[(512, 1)] * 5, (1024, 2), (1024, 1)]
# The places in `base_net` of the blocks whose outputs are the first two levels.
_TAPS = (11, 13)
# Input, middle and output channels of the block that makes each further level.
_EXTRAS = [(1024, 256, 512), (512, 128, 256), (256, 128, 256), (256, 128, 256)]
_LEVELS = len(_TAPS) + len(_EXTRAS)
# The first level's stride in pixels, which each further one doubles.
_FIRST_STRIDE = 16
_PRIORS_A_CELL = 6
_PIXEL_MEAN, _PIXEL_STD = 127, 128
_CENTRE_VARIANCE, _SIZE_VARIANCE = 0.1, 0.2
# Each level's priors run from one of these sides to the next, as shares of the image. The published weights use the
# first set at 300×300; pytorch-ssd uses the second at every other size.
_SIDES_AT_300 = (0.2, 0.35, 0.5, 0.65, 0.8, 0.95, 1.1)
_STRIDES_AT_300 = (16, 32, 64, 100, 150, 300)
_SIDES = (0.1, 0.2, 0.37, 0.54, 0.71, 0.88, 1.05)
# For fresh weights: the extra weight of a depthwise kernel's centre; each norm's bias, which keeps three quarters of
# its values past the ReLU; and the scale of what the heads read, whose thousands of inputs would make them overshoot.
_PASS_THROUGH, _RELU_SHIFT, _TAP_GAIN = 0.2, 0.7, 0.2
# Objects matched at once, which bounds the objects × priors table.
_MATCH_CHUNK = 128


def _conv_norm(inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1) -> list[nn.Module]:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return [conv, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]


class _Halving(nn.Conv2d):
    """Pads by itself. On a CPU in bf16, PyTorch 2.16 leaves part of the weight's gradient uninitialised when a strided
    convolution pads a map that is one pixel wide."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(F.pad(x, [1] * 4))


class Network(nn.Module):
    def __init__(self, classes: int) -> None:
        """Class 0 is the background, which `classes` does not count."""
        super().__init__()
        self.base_net = nn.Sequential(nn.Sequential(*_conv_norm(3, 32, 3, stride=2)))
        width = 32
        for outputs, stride in _BLOCKS:
            self.base_net.append(
                nn.Sequential(*_conv_norm(width, width, 3, stride, width), *_conv_norm(width, outputs, 1))
            )
            width = outputs
        self.extras = nn.ModuleList(
            nn.Sequential(nn.Conv2d(inputs, middle, 1), nn.ReLU(), _Halving(middle, outputs, 3, 2), nn.ReLU())
            for inputs, middle, outputs in _EXTRAS
        )
        widths = [512, 1024, *(outputs for _, _, outputs in _EXTRAS)]
        self.classification_headers, self.regression_headers = (
            nn.ModuleList(nn.Conv2d(width, _PRIORS_A_CELL * values, 3, padding=1) for width in widths)
            for values in (classes + 1, 4)
        )
        self._initialise()

    @torch.no_grad()
    def _initialise(self) -> None:
        """pytorch-ssd always starts from trained weights. With PyTorch's usual random ones, 27 normalised layers with
        no shortcut scramble the gradient, and the model hardly learns. These start it close to a linear map."""
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d):
                nn.init.xavier_uniform_(layer.weight)
                if layer.groups > 1:
                    layer.weight[:, :, 1, 1] += _PASS_THROUGH
            elif isinstance(layer, nn.BatchNorm2d):
                layer.bias.fill_(_RELU_SHIFT)
        for tap in _TAPS:
            # Layer 4 is a block's last norm.
            for parameter in self.base_net.get_submodule(f"{tap}.4").parameters():
                parameter.mul_(_TAP_GAIN)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Class logits and box offsets, each N×priors×values."""
        levels = []
        for index, block in enumerate([*self.base_net, *self.extras]):
            x = block(x)
            if index in _TAPS or index >= len(self.base_net):
                levels.append(x)

        def by_prior(heads: nn.ModuleList) -> Tensor:
            maps = [head(level).permute(0, 2, 3, 1) for head, level in zip(heads, levels, strict=True)]
            # With plain numbers for sizes, an export has no operations on shapes, which TensorRT reads poorly.
            values = int(maps[0].shape[3]) // _PRIORS_A_CELL
            return torch.cat([each.reshape(len(x), -1, values) for each in maps], dim=1)

        return by_prior(self.classification_headers), by_prior(self.regression_headers)


def _prior_sizes(side: float, next_side: float) -> list[tuple[float, float]]:
    """Width and height of each of a cell's priors: two squares, and four oblongs of the smaller one's area."""
    between = math.sqrt(side * next_side)
    oblongs = [(side * aspect**0.5, side / aspect**0.5) for aspect in (2, 1 / 2, 3, 1 / 3)]
    return [(side, side), (between, between), *oblongs]


def _cell_centres(pixels: int, level: int, published: bool) -> list[float]:
    """Along a side of this many pixels, as shares of it."""
    cells = math.ceil(pixels / (_FIRST_STRIDE << level))
    stride = _STRIDES_AT_300[level] if published else math.ceil(pixels / cells)
    return [(cell + 0.5) * stride / pixels for cell in range(cells)]


@lru_cache(maxsize=4)
def priors(width: int, height: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Centre x, centre y, width and height of each prior, as shares of the image, row by row."""
    published = (width, height) == PUBLISHED_SIZE
    sides = _SIDES_AT_300 if published else _SIDES
    rows = []
    for level in range(_LEVELS):
        sizes = _prior_sizes(sides[level], sides[level + 1])
        across, down = _cell_centres(width, level, published), _cell_centres(height, level, published)
        rows += [(x, y, *size) for y in down for x in across for size in sizes]
    return torch.tensor(rows, dtype=dtype, device=device).clamp(0, 1)


def _corners(centred: Tensor) -> Tensor:
    centre, size = centred.split(2, dim=-1)
    return torch.cat([centre - size / 2, centre + size / 2], dim=-1)


def decode(offsets: Tensor, centred: Tensor) -> Tensor:
    """Each prior's box, as corners in shares of the image."""
    centre = offsets[..., :2] * _CENTRE_VARIANCE * centred[..., 2:] + centred[..., :2]
    half = (offsets[..., 2:] * _SIZE_VARIANCE).exp() * centred[..., 2:] / 2
    return torch.cat([centre - half, centre + half], dim=2)


def _overlaps(boxes: Tensor, others: Tensor) -> Tensor:
    """IoU, boxes × others, with pytorch-ssd's guard in the denominator."""
    sides = torch.minimum(boxes[:, None, 2:], others[:, 2:]) - torch.maximum(boxes[:, None, :2], others[:, :2])
    shared = sides.clamp_(min=0).prod(-1)
    areas, other_areas = ((corners[:, 2:] - corners[:, :2]).prod(-1) for corners in (boxes, others))
    return shared / (areas[:, None] + other_areas - shared + 1e-5)


def match(boxes: Tensor, labels: Tensor, centred: Tensor, threshold: float) -> tuple[Tensor, Tensor]:
    """Each prior's class, 0 for background, and its offsets to its object. `boxes` are shares of the image.

    A prior takes its best object if they overlap enough. Each object also claims its best prior; the last claim wins.
    """
    owner = torch.zeros(len(centred), dtype=torch.int64, device=centred.device)
    if len(boxes) == 0:
        return owner, torch.zeros_like(centred)
    corners = _corners(centred)
    best = torch.zeros_like(centred[:, 0])
    claimant = torch.full_like(owner, -1)
    for start in range(0, len(boxes), _MATCH_CHUNK):
        overlaps = _overlaps(boxes[start : start + _MATCH_CHUNK], corners)
        overlap, index = overlaps.max(dim=0)
        owner, best = torch.where(overlap > best, index + start, owner), torch.maximum(best, overlap)
        objects = torch.arange(start, start + len(overlaps), device=owner.device)
        claimant.scatter_reduce_(0, overlaps.argmax(dim=1), objects, "amax")
    owner = torch.where(claimant >= 0, claimant, owner)
    start_corner, end_corner = boxes[owner].split(2, dim=1)
    shift = ((start_corner + end_corner) / 2 - centred[:, :2]) / centred[:, 2:] / _CENTRE_VARIANCE
    stretch = ((end_corner - start_corner) / centred[:, 2:]).log() / _SIZE_VARIANCE
    positive = (claimant >= 0) | (best >= threshold)
    return (labels[owner] + 1) * positive, torch.cat([shift, stretch], dim=1)


class Ssd:
    backbone = ("base_net",)
    class_layers = tuple(
        ClassLayer(f"classification_headers.{level}", repeats=_PRIORS_A_CELL, background="first")
        for level in range(_LEVELS)
    )
    scales_with_batch = False
    freezes_statistics = False

    def __init__(self, classes: int, *, box: float, cls: float, match_iou: float, negatives_a_positive: float) -> None:
        self.network = Network(classes)
        self._box_gain, self._class_gain = box, cls
        self._match_iou, self._negatives_a_positive = match_iou, negatives_a_positive

    @staticmethod
    def _run(network: nn.Module, images: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Logits, offsets and priors in the images' type, whatever autocast does, and what scales shares to pixels."""
        height, width = images.shape[2:]
        logits, offsets = (output.to(images.dtype) for output in network(images.sub_(_PIXEL_MEAN).div_(_PIXEL_STD)))
        centred = priors(width, height, images.dtype, images.device)
        return logits, offsets, centred, images.new_tensor([width, height] * 2)

    def loss(self, images: Tensor, targets: Sequence[Target]) -> Terms:
        logits, offsets, centred, extent = self._run(self.network, images)
        matches = [match(each.boxes / extent, each.labels, centred, self._match_iou) for each in targets]
        labels, wanted = (torch.stack(each) for each in zip(*matches, strict=True))
        positive = labels > 0
        errors = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none").view_as(labels)
        # Hard negatives are mined image by image, so an image with no objects adds no loss.
        order = errors.detach().masked_fill(positive, -math.inf).argsort(dim=1, descending=True, stable=True)
        mined = order.argsort(dim=1) < positive.sum(dim=1, keepdim=True) * self._negatives_a_positive
        distance = F.smooth_l1_loss(offsets, wanted, reduction="none").sum(dim=2)
        count = positive.sum()
        return {
            "box_loss": Mean(self._box_gain * (distance * positive).sum(), count),
            "cls_loss": Mean(self._class_gain * (errors * (positive | mined)).sum(), count),
        }

    def predict(self, network: nn.Module, images: Tensor, sizes: Sequence[tuple[int, int]]) -> Candidates:
        logits, offsets, centred, extent = self._run(network, images)
        return Candidates(decode(offsets, centred) * extent, logits.softmax(dim=2)[..., 1:])
