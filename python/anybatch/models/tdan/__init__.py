"""TDAN: video super-resolution by four, with temporally deformable alignment (Tian et al., CVPR 2020)."""

from .network import Tdan

__all__ = ["Tdan"]
