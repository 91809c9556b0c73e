"""plain_loop.py FOLDER SIDE DEPTH: prints its peak bytes so far, makes three steps, and pickles the whole model."""

import resource
import sys
from pathlib import Path

import torch
from network import classifier, examples

folder, side, depth = Path(sys.argv[1]), *map(int, sys.argv[2:])
model = classifier(depth=depth)
optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
torch.save(model.state_dict(), folder / "before.pt")
loader = torch.utils.data.DataLoader(examples(24, side), 8)
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)
for images, labels in loader:
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(model(images), labels).backward()
    optimizer.step()
torch.save(model.state_dict(), folder / "after.pt")
torch.save({"model": model, "optimizer": optimizer.state_dict()}, folder / "checkpoint.pt")
