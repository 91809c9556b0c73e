"""Faster R-CNN with a feature pyramid, with the state names and conventions of Detectron2's R50-FPN."""

from .faster import FasterRcnn

__all__ = ["FasterRcnn"]
