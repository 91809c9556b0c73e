"""Wall time a step for one worker and for two, interleaved with DistributedDataParallel.

    python benchmarks/worker_scaling.py

Each worker is a process with one compute thread. A step is yolov8n's forward and backward pass on 16 images, with the
gradient summed over the workers. The contenders take turns, and each is compared with one worker in the same round.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import statistics
import tempfile
import time
from multiprocessing.connection import Connection
from typing import NamedTuple

from step_time import workload

BATCH, WARM_ROUNDS = 16, 2


class Contender(NamedTuple):
    name: str
    workers: int
    group: int
    way: str = "anybatch"


CONTENDERS = [
    Contender("one worker, --group 8", 1, 8),
    Contender("two workers, --group 8", 2, 8),
    Contender("DistributedDataParallel", 2, 8, "ddp"),
    # The most that this machine's cores can give.
    Contender("two that never talk", 2, 8, "plain"),
    Contender("one worker, whole batch", 1, BATCH),
    Contender("two workers, whole batch", 2, BATCH),
]


def work(contender: Contender, rank: int, store: str, size: tuple[int, int], turns: Connection) -> None:
    os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
    import anybatch
    import torch

    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=contender.workers)
    detector, loss_fn, plain, batch = workload("yolov8n", size, BATCH // contender.workers, "cpu")
    network = detector.network
    step = anybatch.Step(network, loss_fn, group=contender.group) if contender.way == "anybatch" else plain
    if contender.way == "ddp":
        # The loss is made on first use, from the bare network.
        plain(*batch)
        detector.network = torch.nn.parallel.DistributedDataParallel(network)
    while turns.recv():
        network.zero_grad()
        step(*batch)
        turns.send(None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--size", type=int, nargs=2, default=(640, 384))
    parser.add_argument("--rounds", type=int, default=9)
    options, context = parser.parse_args(), multiprocessing.get_context("spawn")
    pipes: dict[Contender, list[Connection]] = {contender: [] for contender in CONTENDERS}
    seconds: dict[Contender, list[float]] = {contender: [] for contender in CONTENDERS}
    with tempfile.TemporaryDirectory() as folder:
        for number, contender in enumerate(CONTENDERS):
            for rank in range(contender.workers):
                ours, theirs = context.Pipe()
                arguments = contender, rank, f"{folder}/{number}", tuple(options.size), theirs
                context.Process(target=work, args=arguments, daemon=True).start()
                theirs.close()
                pipes[contender].append(ours)
        for _ in range(WARM_ROUNDS + options.rounds):
            for contender, own in pipes.items():
                started = time.perf_counter()
                for pipe in own:
                    pipe.send(True)
                for pipe in own:
                    pipe.recv()
                seconds[contender].append(time.perf_counter() - started)
        for pipe in (pipe for own in pipes.values() for pipe in own):
            pipe.send(False)
    for contender, own in seconds.items():
        alone = next(seconds[each] for each in CONTENDERS if (each.workers, each.group) == (1, contender.group))
        ratios = [one / these for one, these in zip(alone, own, strict=True)][WARM_ROUNDS:]
        speed = f"{statistics.median(ratios):.2f} times as fast as one ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"{contender.name:26} {statistics.median(own[WARM_ROUNDS:]):.2f} s, {speed}")


if __name__ == "__main__":
    main()
