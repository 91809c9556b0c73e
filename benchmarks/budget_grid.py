"""Forecast and measured memory and time, over models, sizes and budgets.

    python benchmarks/budget_grid.py football-yolo [--only TEXT] [--extremes]

Each budget gets a `plan` with no cached measurements, and then a run of two steps and an evaluation. The budget lies
between the least that fits (0) and what the plain step needs (1). Peaks are the process's resident set, as the kernel
reports it. The measured time is the second step's.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

MIB = 1 << 20
SHARES = (0.0, 0.4, 1.3)
RECIPES = [
    "--model yolov8n --imgsz 320 --batch 32",
    "--model yolov8s --imgsz 640 --batch 6",
    "--model ssd-mobilenet --imgsz 300 --batch 12",
    "--model faster-rcnn --backbone resnet18 --imgsz 320 --batch 6 --set rcnn.roi_regions=128",
    "--model faster-rcnn --backbone resnet50 --imgsz 512 --batch 3",
]
# With their budgets in MiB.
EXTREMES = {
    "--model yolov8n --imgsz 64 --batch 512": 1400,
    "--model yolov8n --imgsz 8192x8192 --batch 1": 1024,
    "--model yolov8n --imgsz 7680x4320 --batch 4 --steps 1 --eval-every never": 4096,
}


class Finished(NamedTuple):
    status: int
    out: str
    err: str
    peak: int
    cpu_seconds: float


def anybatch(*arguments: str, cache: str) -> Finished:
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        command, environment = [sys.executable, "-m", "anybatch", *arguments], os.environ | {"XDG_CACHE_HOME": cache}
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=out, stderr=err, env=environment).pid, 0)
        out.seek(0)
        err.seek(0)
        return Finished(status, out.read(), err.read(), usage.ru_maxrss * 1024, usage.ru_utime + usage.ru_stime)


def new_cache() -> tempfile.TemporaryDirectory[str]:
    """On a disk, since the page file goes there too."""
    return tempfile.TemporaryDirectory(dir="/var/tmp")


def compare(arguments: list[str], budget: int) -> str:
    def peak_of(done: Finished) -> str:
        return f"{done.peak // MIB}{' OVER' * (done.peak > budget)}"

    with new_cache() as cache:
        planned = anybatch("plan", *arguments, f"--memory={budget}B", "--json", cache=cache)
        planning = f"budget {budget // MIB} MiB; planning {planned.cpu_seconds:.0f} CPU s, peak {peak_of(planned)}"
        if planned.status:
            return f"{planning}; {planned.err.splitlines()[-1]}"
        run = anybatch("train", *arguments, f"--memory={budget}B", f"--out={cache}/run", cache=cache)
        if run.status:
            sys.exit(run.err)
        rows = map(json.loads, Path(cache, "run", "metrics.jsonl").read_text().splitlines())
        plan, seconds = json.loads(planned.out), [row["step_seconds"] for row in rows if "loss" in row][-1]
    return (
        f"{planning}; {plan['strategy']} in {plan['micro_batch']}s: peak {peak_of(run)}, forecast "
        f"{plan['peak_bytes'] // MIB}; step {seconds:.2f} s, forecast {plan['step_seconds']:.2f} "
        f"({plan['step_seconds'] / seconds:.2f}x); {run.err.count('memory ran out')} retries"
    )


def budgets_for(arguments: list[str]) -> list[int]:
    with new_cache() as cache:
        whole = json.loads(anybatch("plan", *arguments, "--json", cache=cache).out)["whole_peak_bytes"]
        refusal = anybatch("plan", *arguments, "--memory=1MiB", cache=cache).err
    least = int(re.findall(r"--memory (\d+)MiB", refusal)[0]) * MIB
    return [int(least + share * max(whole - least, 400 * MIB)) for share in SHARES]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--only", default="", help="the recipes that contain this text")
    parser.add_argument("--extremes", action="store_true", help="tiny and huge images, instead of the grid")
    options = parser.parse_args()
    for recipe in (recipe for recipe in (EXTREMES if options.extremes else RECIPES) if options.only in recipe):
        arguments = [options.data, "--weights=none", *recipe.split(), *["--steps=2"] * ("--steps" not in recipe)]
        print(recipe, flush=True)
        for budget in [EXTREMES[recipe] * MIB] if options.extremes else budgets_for(arguments):
            print(f"  {compare(arguments, budget)}", flush=True)


if __name__ == "__main__":
    main()
