"""data_parallel.py FOLDER, under torchrun: three steps of DistributedDataParallel."""

import sys
from pathlib import Path

import torch
from network import classifier, examples
from torch import distributed as dist

folder = Path(sys.argv[1])
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(classifier())
optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
# The last rank's weights show that the others' gradients arrived.
saves = dist.get_rank() == dist.get_world_size() - 1
if saves:
    torch.save(model.state_dict(), folder / "before.pt")
for images, labels in torch.utils.data.DataLoader(examples(24, seed=dist.get_rank()), 8):
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(model(images), labels).backward()
    optimizer.step()
if saves:
    torch.save(model.state_dict(), folder / "after.pt")
dist.barrier()
dist.destroy_process_group()
