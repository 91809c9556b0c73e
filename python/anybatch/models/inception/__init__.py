"""Faster and Mask R-CNN on Inception v2, with the names and conventions of the TensorFlow Object Detection API."""

from .model import InceptionRcnn

__all__ = ["InceptionRcnn"]
