"""What all of the step builds on: batches, loss terms, precision, and PyTorch's private names."""
