"""SSD on MobileNetV1, with the layer names, priors and loss of pytorch-ssd's `mb1-ssd`."""

from .model import Ssd

__all__ = ["Ssd"]
