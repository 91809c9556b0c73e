"""One step over several processes, on `torch.distributed`."""
