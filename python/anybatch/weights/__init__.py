"""Weights files: reading ours and other tools', without running any code, and writing ours."""
