"""Trains torchvision's ResNet-18, with live BatchNorm, at a batch that plain PyTorch cannot fit in this budget."""

import argparse

import anybatch
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.models import resnet18


def loss_fn(model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(model(images), labels)


def next_batch(size: int) -> tuple[Tensor, Tensor]:
    """Noise, in which the label's channel is brighter."""
    labels = torch.randint(3, (size,))
    return torch.randn(size, 3, 160, 160).add_(F.one_hot(labels, 3)[:, :, None, None]), labels


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--memory", default="1.25GiB")
    parser.add_argument("--batch", type=int, default=48)
    parser.add_argument("--steps", type=int, default=8)
    options = parser.parse_args()

    torch.manual_seed(0)
    model = resnet18(num_classes=3)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.005, momentum=0.9)
    step = anybatch.Step(model, loss_fn, memory=options.memory)
    for number in range(1, options.steps + 1):
        optimizer.zero_grad()
        loss = step(*next_batch(options.batch))
        optimizer.step()
        print(f"step {number}  loss {loss:.3f}")
    print(step.plan)


if __name__ == "__main__":
    main()
