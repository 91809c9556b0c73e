"""Tensors keep their values under a pager that has no room at all."""

import copy
import os
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
from anybatch import Mean, RefusedError
from anybatch._engine import PagerSettings
from anybatch.step.devices import Device
from anybatch.step.state.gradients import Gradients
from anybatch.step.strategies.paging import Paging
from anybatch.step.strategies.runner import Runner, paged
from support import ROOT, assert_same_step, plan_of, randn
from torch import nn

CPU = Device(torch.device("cpu"))
FOLDER = ROOT / "target"


def no_room(folder=FOLDER):
    return Paging(CPU, PagerSettings(0, 0, folder=folder))


def evict(tensor):
    torch.ones(1).neg().neg()
    with torch._C.DisableTorchFunction():
        assert tensor.untyped_storage().nbytes() == 0


@pytest.mark.parametrize(
    "read",
    [torch.Tensor.tolist, torch.Tensor.numpy, np.from_dlpack, copy.deepcopy, lambda each: each[:].clone()],
)
def test_a_paged_tensor_can_be_read_directly(read):
    source = randn(20_000)
    with paged(no_room()):
        doubled = source * 2
        evict(doubled)
        values = read(doubled)
        torch.ones(1).neg().neg()
    assert np.array_equal(np.asarray(values), source.numpy() * 2)


def test_views_and_changes_in_place_survive():
    source = randn(200, 100)
    with paged(paging := no_room()):
        whole = source.clone()
        row = whole[3]
        for _ in range(2):
            evict(whole)
            row.add_(1)
        grown = source.clone().resize_(300, 100)
        grown[200:] = 7
        evict(grown)
    assert paging.paged_bytes > 0
    assert torch.equal(whole[3], source[3] + 1 + 1)
    assert torch.equal(grown, torch.cat([source, torch.full((100, 100), 7.0)]))


class SquareInNumpy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return torch.from_numpy(2 * np.array(ctx.saved_tensors[0].tolist()) * grad.numpy())


@pytest.mark.parametrize("syncs", [False, True])
def test_later_steps_write_ahead_and_prefetch(syncs):
    model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 3)).double()
    reference, images = copy.deepcopy(model), randn(4, 3, 32, 32)
    runner, plan = Runner(model, CPU), plan_of(4, 2 if syncs else 4, syncs, page=True)

    def loss(start, stop):
        return {"loss": Mean(SquareInNumpy.apply(model(images[start:stop])).sin().sum(), stop - start)}

    for _ in range(3):
        (reference(images).square().sin().sum() / 4).backward()
        runner.backward(loss, 4, plan, gradients := Gradients(model.parameters(), complete=True))
        gradients.keep()
        assert runner.moved_bytes > 0
        assert_same_step(model, reference)


def test_pages_are_never_put_in_memory():
    with pytest.raises(RefusedError, match="is in RAM"), paged(no_room("/dev/shm")):
        evict(torch.ones(100_000))


def test_a_kill_leaves_nothing_behind():
    folder = FOLDER / f"pages-{os.getpid()}"
    program = f"""
import os, torch
from test_paging import evict, no_room, paged
with paged(no_room({str(folder)!r})):
    evict(kept := torch.ones(100_000))
    os.kill(os.getpid(), 9)
"""
    assert subprocess.run([sys.executable, "-c", program], cwd=ROOT / "tests").returncode == -signal.SIGKILL
    assert list(folder.iterdir()) == []
    folder.rmdir()
