"""What a long run must survive.

    python benchmarks/endurance.py DATA kills placements memory

kills       A run that gets SIGKILL at 30 random moments, and is resumed each time, beside one that is left alone.
placements  Three steps after a checkpoint, in float64: as before, on two workers, and in the least memory.
memory      The resident set over 2,000 steps, with evaluations and checkpoints.
"""

from __future__ import annotations

import argparse
import json
import os
import random
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import anybatch

STEPS_A_KILL = 20
# With a weight average, Adam's state and mosaics, all of which a resumed run must get right.
RECIPE = {"model": "yolov8n", "weights": "none", "imgsz": 64, "batch": 4, "optimizer": "adamw"}


def command(data: str, out: Path, *flags: str) -> list[str]:
    recipe = [f"--{name}={value}" for name, value in RECIPE.items()]
    return [sys.executable, "-m", "anybatch", "train", data, *recipe, f"--out={out}", "--resume", *flags]


def results(run: Path) -> list[object]:
    return [(row["step"], row.get("loss"), row.get("eval")) for row in anybatch.load(run).metrics]


def kills(data: str, folder: Path, count: int) -> None:
    flags = [f"--steps={count * STEPS_A_KILL}", "--checkpoint-every=3step", "--eval-every=20step"]
    chance = random.Random(0)
    calm, killed = folder / "calm", folder / "killed"
    subprocess.run(command(data, calm, *flags), check=True, capture_output=True)
    seconds = sum(row.get("step_seconds", 0) for row in anybatch.load(calm).metrics)
    steps, in_a_save = [], 0
    for number in range(count):
        with subprocess.Popen(command(data, killed, *flags), stderr=subprocess.PIPE, text=True) as process:
            assert process.stderr
            # Starting takes longer than training, so only every fifth kill is aimed there.
            if number % 5:
                next(line for line in process.stderr if line.startswith("run "))
            time.sleep(chance.uniform(0, 2 * seconds / count if number % 5 else 6))
            assert process.poll() is None, "the run ended before its kill"
            process.kill()
        in_a_save += any(killed.glob("**/*partial*"))
        steps.append(max((int(each.name[5:]) for each in killed.glob("checkpoints/step-*")), default=0))
    subprocess.run(command(data, killed, *flags), check=True, capture_output=True)
    print(f"{count} kills, {in_a_save} with a half-written file, at checkpoints {steps}")
    for name in ("last.safetensors", "best.safetensors"):
        print(f"{name} is the same bit for bit: {(killed / name).read_bytes() == (calm / name).read_bytes()}")
    print(f"every loss and score is the same: {results(killed) == results(calm)}")


def placements(data: str, folder: Path) -> None:
    from safetensors.torch import load_file

    def stop(row: dict[str, object]) -> None:
        if row["step"] == 4:
            raise anybatch.StopTraining

    own = {"steps": 7, "precision": "fp64", "imgsz": 192, "batch": 5, "eval_every": "never"}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in own.items()]
    anybatch.train(data, out=folder / "start", callbacks=[stop], **RECIPE | own)
    refusal = subprocess.run(command(data, folder / "none", *flags, "--memory=1MiB"), capture_output=True, text=True)
    least, wanted = re.findall(r"--memory (\d+MiB)", refusal.stderr)[0], None
    for number, placement in enumerate(["--devices=cpu", "--devices=cpu:0,cpu:1", f"--memory={least}"]):
        run = shutil.copytree(folder / "start", folder / str(number))
        subprocess.run(command(data, run, *flags, placement), check=True, capture_output=True)
        rows = anybatch.load(run).metrics[4:]
        found = [row["loss"] for row in rows], load_file(run / "checkpoints" / "step-7" / "network.safetensors")
        wanted = wanted or found
        losses = max(abs(a / b - 1) for a, b in zip(found[0], wanted[0], strict=True))
        squares = [((found[1][name] - each).square().sum(), each.square().sum()) for name, each in wanted[1].items()]
        weights = (sum(difference for difference, _ in squares) / sum(size for _, size in squares)) ** 0.5
        print(f"{placement} ({rows[0]['strategy']}): losses within {losses:.1e}, weights within {weights:.1e}")


def memory(data: str, folder: Path, steps: int) -> None:
    resident: list[float] = []

    def measure(row: dict[str, object]) -> None:
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        resident.extend([pages * os.sysconf("SC_PAGE_SIZE") / (1 << 20)] * ("loss" in row))

    run = anybatch.train(data, out=folder, steps=steps, checkpoint_every="100step", callbacks=[measure], **RECIPE)
    tenth = steps // 10
    means = [statistics.fmean(resident[start : start + tenth]) for start in range(0, steps, tenth)]
    print(f"MiB, {tenth} steps at a time: {json.dumps([round(mean) for mean in means])}")
    for name, own in (("all", means), ("all but the first", means[1:])):
        print(f"{name}: {max(own) / min(own) - 1:.1%} from least to most")
    print(f"{sum('eval' in row for row in run.metrics)} evaluations")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("cases", nargs="+", choices=["memory", "kills", "placements"])
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--steps", type=int, default=2000, help="for memory")
    options = parser.parse_args()
    cases = {
        "memory": partial(memory, steps=options.steps),
        "kills": partial(kills, count=options.kills),
        "placements": placements,
    }
    # Memory goes first, in a process that has done nothing else.
    for name in (name for name in cases if name in options.cases):
        with tempfile.TemporaryDirectory() as folder:
            cases[name](options.data, Path(folder))


if __name__ == "__main__":
    main()
