"""One step across several processes."""
