"""The classifier and data of the scripts in this folder. None of the scripts knows of anybatch."""

import torch
from torch import nn


def classifier(width=8, depth=3):
    torch.manual_seed(0)
    blocks = [
        nn.Sequential(nn.Conv2d(channels, width, 3, padding=1), nn.BatchNorm2d(width), nn.SiLU())
        for channels in [3] + [width] * (depth - 1)
    ]
    return nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.2), nn.Linear(width, 4))


def examples(count, side=64, seed=0):
    generator = torch.Generator().manual_seed(seed)
    images = torch.rand(count, 3, side, side, generator=generator)
    return torch.utils.data.TensorDataset(images, torch.randint(4, (count,), generator=generator))
