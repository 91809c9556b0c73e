"""The time of a wrapped step, as a multiple of the plain step's, in one interleaved run.

    python benchmarks/wrap_time.py [--rounds N] [--only MODEL]

Each contender is a process of its own with one compute thread, and a step is forward, loss and backward. All use
anybatch's CPU allocator, which would otherwise favour the wrapped ones. `half` has a budget of half the plain step's
activations, beside what the process holds between steps. The first two rounds trace and plan, and are not counted.
"""

from __future__ import annotations

import argparse
import multiprocessing
import resource
import statistics
import time
from multiprocessing.connection import Connection

MIB = 1 << 20
# Batch and side.
MODELS = {"resnet50": (24, 224), "convnext_nano": (32, 224), "vit_tiny_patch16_224": (48, 224)}


def serve(name: str, memory: int | str | None, pipe: Connection) -> None:
    import anybatch
    import timm
    import torch
    from anybatch._engine import HostGauge, TensorPool

    torch.set_num_threads(1)
    (batch, side), model = MODELS[name], timm.create_model(name)
    images, labels = torch.randn(batch, 3, side, side), torch.arange(batch)
    if memory:
        anybatch.wrap(model, memory=None if memory == "free" else memory)
    gauge = HostGauge()
    with TensorPool():
        while pipe.recv():
            model.zero_grad()
            usage = gauge.usage()
            started, cpu = time.perf_counter(), time.process_time()
            torch.nn.functional.cross_entropy(model(images), labels).backward()
            seconds, plan = (time.perf_counter() - started, time.process_time() - cpu), anybatch.plan_of(model)
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
            pipe.send((seconds, peak, str(plan), plan and plan.whole_peak_bytes, usage))


class Contender:
    def __init__(self, name: str, memory: int | str | None) -> None:
        self._pipe, theirs = multiprocessing.Pipe()
        self._process = multiprocessing.get_context("spawn").Process(target=serve, args=(name, memory, theirs))
        self._process.start()
        self.times: list[tuple[float, float]] = []
        self.step()
        self.step()
        self.times.clear()

    def step(self) -> None:
        self._pipe.send(True)
        seconds, self.peak, self.plan, self.plain_peak, self.usage = self._pipe.recv()
        self.times.append(seconds)

    def end(self) -> None:
        self._pipe.send(False)
        self._process.join()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--only", default="")
    options = parser.parse_args()
    for name in (name for name in MODELS if options.only in name):
        plain, fits = Contender(name, None), Contender(name, "free")
        budget = (fits.usage + fits.plain_peak) // 2
        contenders = {"plain": plain, "fits": fits, "half": Contender(name, budget)}
        for _ in range(options.rounds):
            for contender in contenders.values():
                contender.step()
        seconds = statistics.median(wall for wall, _ in plain.times)
        print(f"{name}, batch {MODELS[name][0]}: plain {seconds:.2f} s; half is {budget // MIB} MiB")
        for label, contender in contenders.items():
            pairs = list(zip(contender.times, plain.times, strict=True))
            wall, cpu = (statistics.median(own[at] / other[at] for own, other in pairs) for at in range(2))
            print(
                f"  {label:5}  wall {wall:.3f}  CPU {cpu:.3f}  peak {contender.peak // MIB} MiB  {contender.plan}",
                flush=True,
            )
            contender.end()


if __name__ == "__main__":
    main()
