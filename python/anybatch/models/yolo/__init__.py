"""YOLOv8, through Ultralytics' own model and loss."""

from .model import Yolo

__all__ = ["Yolo"]
