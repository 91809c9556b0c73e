"""What the tests of `anybatch run` share. A script of `scripts/` leaves before.pt and after.pt in its folder."""

import re
from pathlib import Path

import torch
from support import relative_error

SCRIPTS = Path(__file__).with_name("scripts")
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]


def plan_lines(stderr):
    """A progress bar may have left text before one."""
    return re.findall(r"anybatch: .*", stderr)


def changes_in(folder):
    """Weights and statistics apart. The weights themselves would hide an error in their small changes."""
    before, after = (torch.load(folder / name) for name in ("before.pt", "after.pt"))
    weights, statistics = {}, {}
    for name, each in after.items():
        is_statistic = name.endswith(("running_mean", "running_var", "num_batches_tracked"))
        (statistics if is_statistic else weights)[name] = each.double() - before[name].double()
    return weights, statistics


def assert_same_training(folder, reference, tolerance=1e-4):
    (weights, statistics), wanted = changes_in(folder), changes_in(reference)
    assert sum(bool(each.any()) for each in weights.values()) > len(weights) / 2
    errors = relative_error(weights, wanted[0]), relative_error(statistics, wanted[1])
    print("errors in the changes of weights and statistics:", *errors)
    assert all(error <= tolerance for error in errors)
