"""What keeps micro-batches equal to a whole batch: synchronised BatchNorm and keyed random draws."""
