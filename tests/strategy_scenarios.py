"""Run by `test_ranks.py` on two ranks: every family and strategy, against plain PyTorch on the whole batch."""

import copy
import os
import sys
from pathlib import Path

import anybatch
import torch
import torchvision
from anybatch.step.core.precision import computing_at
from anybatch.step.distributed.communicator import Communicator
from anybatch.step.distributed.distributed_step import DistributedStep
from anybatch.step.state.gradients import Gradients
from anybatch.step.strategies.runner import Runner
from support import MIXES, assert_same_step, plan_of, randn
from test_exactness import CPU, FAMILIES, batch_of, detector_of, reference
from test_step import LABELS, classify, tdan, value_of, vision_transformer
from trained import scaled

RANK = int(os.environ["RANK"])
OWN = slice(0, 2) if RANK == 0 else slice(2, 3)
OBJECTS = (2, 0, 3)


def check_family(family, communicator):
    """Between them, the ranks use every mix, and each with another than its own."""
    wanted, (images, targets) = reference(family, OBJECTS), batch_of(OBJECTS)
    images, targets = images[OWN], targets[OWN]
    for micro_batch, mix in [(2, each) for each in MIXES[RANK::2]] + [(1, {"page": True, "rebuild": RANK})]:
        detector = detector_of(family)

        def loss(start, stop, detector=detector):
            return detector.loss(scaled(detector, images[start:stop]), targets[start:stop])

        step = DistributedStep(communicator, Runner(detector.network, CPU))
        assert step.divide([2, 1], 3)
        plan = plan_of(len(images), micro_batch, "rcnn" not in family, FAMILIES[family][2], **mix)
        with computing_at("fp64", CPU.torch):
            step.backward(loss, plan, Gradients(detector.network.parameters(), complete=True))
        assert_same_step(detector.network, wanted)


def check_step(model, loss_fn, *batch):
    wanted = copy.deepcopy(model.double())
    value_of(loss_fn(wanted, *batch)).backward()
    for strategy in [("rebuild", "offload"), ("recompute", "page")][RANK]:
        own = copy.deepcopy(model)
        (step := anybatch.Step(own, loss_fn, strategy=strategy))(*(each[OWN] for each in batch))
        assert step.plan.strategy == strategy
        assert_same_step(own, wanted)


if __name__ == "__main__":
    communicator = Communicator(CPU)
    for name in FAMILIES:
        check_family(name, communicator)
    torch.manual_seed(0)
    check_step(*tdan(3))
    check_step(torchvision.models.resnet18(num_classes=3), classify, randn(3, 3, 64, 64), LABELS[:3])
    check_step(vision_transformer(), classify, randn(3, 3, 32, 32), LABELS[:3])
    Path(sys.argv[1], str(RANK)).touch()
