"""YOLO's detectors and instance segmenters, through Ultralytics' own model and loss."""

from .model import Yolo

__all__ = ["Yolo"]
