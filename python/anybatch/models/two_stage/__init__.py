"""What the families of two-stage detectors share."""
