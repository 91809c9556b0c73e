"""Models whose network and loss are Ultralytics' or transformers', and one step of each in float64.

As a script on two ranks, it takes each model's step on two workers.
"""

import copy
import functools
import json
import os
import sys
import tempfile
from pathlib import Path

import torch
from anybatch import models
from anybatch.models.hf import HubDetector
from anybatch.step.core.precision import computing_at
from anybatch.step.distributed.communicator import Communicator
from anybatch.step.distributed.distributed_step import DistributedStep
from anybatch.step.profiling.profile import has_live_norms
from anybatch.step.state.gradients import Gradients
from anybatch.step.strategies.runner import Runner
from hub_models import CLASSES, HUB_MODELS, write_hub_model
from support import assert_same_step, plan_of
from test_exactness import CPU, HEIGHT, WIDTH, batch_of

YOLOS = ["yolov5nu", "yolov8n-p2", "yolov9t", "yolov10n", "yolo11n", "yolo12n", "yolo26n", "yolo11n-seg", "yolo26n-seg"]
MODELS = [*YOLOS, *HUB_MODELS]
# The densest image has more objects than the DETRs have queries.
OBJECTS = (2, 0, 14, 1)


@functools.cache
def _built(name, draws):
    torch.manual_seed(0)
    if name in YOLOS:
        return models.build({"model": name, "classes": CLASSES, "loss": {"box": 7.5, "cls": 0.5, "dfl": 1.5}})
    with tempfile.TemporaryDirectory() as folder:
        source = f"hf:{write_hub_model(name, folder, draws)}"
        model = HubDetector(json.loads(json.dumps(HubDetector.read_source(source, None).config)), CLASSES)
        model.network.load_state_dict(model.fetch_published({"model": source}).tensors)
    return model


def detector_of(name, draws=True):
    return copy.deepcopy(_built(name, draws)).double().train()


def labelled(detector, objects=OBJECTS):
    images, targets = batch_of(objects)
    pads = isinstance(detector, HubDetector) and detector.kind.pads
    sizes = [(WIDTH - 17 * at * pads, HEIGHT - 9 * (at == 2) * pads) for at in range(len(objects))]
    return images / 255, [
        each._replace(size=size, group_objects=objects) for each, size in zip(targets, sizes, strict=True)
    ]


def plan_for(detector, group, micro_batch, is_shared=False, **strategies):
    syncs = has_live_norms(detector.network) and (is_shared or micro_batch < group)
    blocks = ["model.decoder"] if isinstance(detector, HubDetector) else ["model.2", "model.8"]
    return plan_of(group, micro_batch, syncs, blocks, **strategies)


def loss_of(detector, images, targets):
    return lambda start, stop: detector.loss(images[start:stop].clone(), targets[start:stop])


def step(detector, micro_batch=4, objects=OBJECTS, **strategies):
    """Returns the terms, and leaves the gradient in the detector."""
    loss, plan = loss_of(detector, *labelled(detector, objects)), plan_for(detector, 4, micro_batch, **strategies)
    with computing_at("fp64", CPU.torch):
        return Runner(detector.network, CPU).backward(loss, len(objects), plan, Gradients((), complete=False))


def _on_two_workers(name, communicator):
    """The first worker has the sparse image and the empty one."""
    whole, own, first = detector_of(name), detector_of(name), 2 * communicator.rank
    step(whole)
    loss = loss_of(own, *(each[first : first + 2] for each in labelled(own)))
    distributed = DistributedStep(communicator, Runner(own.network, CPU))
    assert distributed.divide([2, 2], 4)
    with computing_at("fp64", CPU.torch):
        gradients = Gradients([each for each in own.parameters() if each.requires_grad], complete=True)
        # The workers run the loss different numbers of times.
        distributed.backward(loss, plan_for(own, 2, 1 + communicator.rank, True), gradients)
    assert_same_step(own.network, whole.network)


if __name__ == "__main__":
    # Once there are ranks, transformers saves only on the first.
    for name in MODELS:
        _built(name, True)
    communicator = Communicator(CPU)
    for name in MODELS:
        print(name, flush=True)
        _on_two_workers(name, communicator)
    Path(sys.argv[1], os.environ["RANK"]).touch()
