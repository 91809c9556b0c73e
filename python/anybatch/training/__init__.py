"""The tensor side of the engine's training loop."""
