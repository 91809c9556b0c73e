"""One training step's gradient, computed in pieces that fit."""
