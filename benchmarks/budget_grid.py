"""Predicted and measured peak memory, over models, sizes and budgets.

    python benchmarks/budget_grid.py football-yolo

Each run is two steps and an evaluation. Its budget lies between the least that fits (0) and what the plain step needs
(1). The measured peak is the process's resident set, as the kernel reports it.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile

MIB = 1 << 20
SHARES = (0.0, 0.4, 1.3)
RECIPES = [
    "--model yolov8n --imgsz 320 --batch 32",
    "--model yolov8s --imgsz 640 --batch 6",
    "--model ssd-mobilenet --imgsz 300 --batch 12",
    "--model faster-rcnn --backbone resnet18 --imgsz 320 --batch 6 --set rcnn.roi_regions=128",
    "--model faster-rcnn --backbone resnet50 --imgsz 512 --batch 3",
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--only", default="", help="the recipes that contain this text")
    options = parser.parse_args()
    for recipe in (recipe for recipe in RECIPES if options.only in recipe):

        def command(name: str, *more: str, recipe: str = recipe) -> list[str]:
            return [
                sys.executable,
                "-m",
                "anybatch",
                name,
                options.data,
                *recipe.split(),
                "--weights=none",
                "--steps=2",
                *more,
            ]

        def plan(*more: str) -> subprocess.CompletedProcess[str]:
            return subprocess.run(command("plan", "--json", *more), capture_output=True, text=True)

        whole = json.loads(plan().stdout)["whole_peak_bytes"]
        least = int(re.findall(r"--memory (\d+)MiB", plan("--memory=1MiB").stderr)[0]) * MIB
        print(recipe, flush=True)
        for share in SHARES:
            budget = int(least + share * max(whole - least, 400 * MIB))
            predicted = json.loads(plan(f"--memory={budget}B").stdout)
            with tempfile.TemporaryDirectory() as out, tempfile.TemporaryFile("w+") as log:
                run = subprocess.Popen(command("train", f"--memory={budget}B", f"--out={out}"), stdout=log, stderr=log)
                _, status, usage = os.wait4(run.pid, 0)
                log.seek(0)
                messages = log.read()
            if status:
                sys.exit(messages)
            peak = usage.ru_maxrss * 1024
            print(
                f"  budget {budget // MIB} MiB, {predicted['strategy']} in {predicted['micro_batch']}s: "
                f"measured {peak // MIB}{' OVER' * (peak > budget)}, predicted {predicted['peak_bytes'] // MIB} "
                f"({predicted['peak_bytes'] / peak - 1:+.0%}), {messages.count('memory ran out')} retries",
                flush=True,
            )


if __name__ == "__main__":
    main()
