"""TDAN: video super-resolution by four, with temporally deformable alignment (Tian et al., CVPR 2020)."""

from .network import CENTRE, FRAMES, SCALE, Tdan

__all__ = ["CENTRE", "FRAMES", "SCALE", "Tdan"]
