"""Small detectors, as users would write them. Workers import this file by its path."""

import random

import anybatch
import torch
from torch import nn
from torch.nn import functional as F


class Grid(anybatch.Detector):
    """One box per cell. Two of its layers share a weight."""

    stride = 8
    defaults = {"imgsz": 48, "batch": 4, "optimizer": "sgd", "lr": 0.1, "warmup": 0, "precision": "fp64"}  # noqa: RUF012

    def __init__(self, classes, width=6, dropout=0.0, loss_form="mean", activation=None):
        super().__init__()
        self.backbone = nn.Sequential(nn.Conv2d(3, width, 8, 8), nn.BatchNorm2d(width), nn.SiLU())
        self.first, self.second = nn.Conv2d(width, width, 1), nn.Conv2d(width, width, 1)
        self.second.weight = self.first.weight
        self.dropout, self.head = nn.Dropout(dropout), nn.Conv2d(width, classes, 1)
        self.activation = getattr(nn, activation or "Tanh")()
        self.register_buffer("bounds", torch.tensor([-torch.inf, torch.inf]))
        self.loss_form = loss_form

    def forward(self, images):
        features = self.second(self.activation(self.first(self.backbone(images))))
        return self.head(self.dropout(features)).clamp(self.bounds[0], self.bounds[1])

    def loss(self, images, targets):
        logits = self(images)
        wanted = torch.zeros_like(logits)
        for own, target in zip(wanted, targets, strict=True):
            x, y = ((target.boxes[:, :2] + target.boxes[:, 2:]) / 2 // self.stride).long().T
            own[target.labels, y, x] = 1
        errors, objects = F.binary_cross_entropy_with_logits(logits, wanted, reduction="none"), wanted.sum()
        match self.loss_form:
            case "mean":
                return {"cls_loss": anybatch.Mean(errors.sum() / 50, objects, min_count=1)}
            case "hardest":
                return errors.flatten().topk(20).values.mean()
            case "wrong-count":
                return anybatch.Mean(errors.sum() / 50 / objects.clamp(min=1) * len(images), len(images))
            case "random":
                return {"step": errors.mean() * random.random()}
            case "with-total":
                return {"loss": errors.mean(), "part": errors.mean()}

    def predict(self, images):
        scores, labels = self(images).sigmoid().max(dim=1)
        rows, columns = (torch.arange(side) for side in scores.shape[1:])
        corners = (
            torch.stack(torch.meshgrid(rows, columns, indexing="ij")[::-1], -1).flatten(0, 1).to(scores.dtype)
            * self.stride
        )
        boxes = torch.cat([corners - self.stride, corners + 2 * self.stride], dim=1)
        return [
            {"boxes": boxes, "scores": own.flatten(), "labels": classes.flatten()}
            for own, classes in zip(scores, labels, strict=True)
        ]


class FindsRed(Grid):
    """Finds the truth of `write_triangles` from the pixels, whatever its weights."""

    masks = True
    defaults = Grid.defaults | {"imgsz": "native"}

    def predict(self, images):
        found = []
        for red in images[:, 0] - images[:, 1] > 0.5:
            rows, columns = (red.nonzero() if red.any() else torch.zeros(1, 2)).T
            box = torch.stack([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
            found.append({"boxes": box[None], "scores": torch.ones(1), "labels": torch.zeros(1), "masks": red[None]})
        return found


class Fixed(Grid):
    """Works at one size only, and leaves NMS to anybatch."""

    resize, nms = "stretch", True
    defaults = Grid.defaults | {"imgsz": "160x136", "eval.iou": 0.1}

    def forward(self, images):
        assert images.shape[2:] == (136, 160)
        return super().forward(images)
