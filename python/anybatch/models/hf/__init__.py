"""The DETR families, through transformers' own models and losses."""

from .model import HubDetector

__all__ = ["HubDetector"]
