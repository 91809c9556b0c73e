"""Milliseconds an image for anybatch's loader and its peers, interleaved, on full-HD images with K masks each.

    python benchmarks/input_pipeline/compare.py FOLDER --photos coco-tiny --tensorflow OTHER_VENV/bin/python

FOLDER keeps the generated data. Each contender is a process of its own, whose outputs are checked first. They then
take turns, and the medians are compared. TensorFlow needs an environment of its own, and is left out without one.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from pipelines import BATCH, HEIGHT, PIPELINES, WIDTH

HERE = Path(__file__).parent
# Objects that others overlap may show the other's colour.
LEAST_ALIGNED = 0.9
RATIOS = [
    ("opencv", "ours"),
    ("ultralytics-flip", "ours"),
    ("torchvision", "ours"),
    ("ultralytics-640", "ours-640"),
    ("ultralytics-1920", "ours-1920"),
    ("tf.data", "ours-records-first"),
    ("tf.data", "ours-records-reopened"),
    ("tf.data", "ours-records"),
]


def generated(options: argparse.Namespace, masks: int) -> Path:
    data = options.folder / f"k{masks}"
    if not data.exists():
        photos = ["--photos", options.photos] if options.photos else []
        subprocess.run([sys.executable, HERE / "make_crowd.py", data, f"--masks={masks}", *photos], check=True)
    return data.resolve()


def start(name: str, masks: int, options: argparse.Namespace) -> subprocess.Popen[str]:
    python = options.tensorflow if name == "tf.data" else sys.executable
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(
            [python, HERE / "pipelines.py", name, generated(options, masks)],
            env=os.environ | {"OMP_NUM_THREADS": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
        )
        if not (line := process.stdout.readline()):
            log.seek(0)
            sys.exit(log.read())
    seen, is_mosaic = json.loads(line), name.endswith(("640", "1920"))
    is_whole = seen["objects"] > 0 if is_mosaic else seen["objects"] == masks * seen["images"]
    if not is_whole or seen["aligned"] < LEAST_ALIGNED * seen["objects"]:
        sys.exit(f"{name} at K={masks} gives wrong outputs: {seen}")
    return process


def compare(options: argparse.Namespace) -> None:
    names = [name for name in PIPELINES if re.search(options.only, name) and (name != "tf.data" or options.tensorflow)]
    processes = {(name, masks): start(name, masks, options) for masks in options.masks for name in names}
    turns: dict[tuple[str, int], list[dict[str, float]]] = {key: [] for key in processes}
    for _ in range(options.rounds):
        for key, process in processes.items():
            print(file=process.stdin, flush=True)
            turns[key].append(json.loads(process.stdout.readline()))
    for process in processes.values():
        process.communicate()

    def median(name: str, masks: int, kind: str = "cpu") -> float:
        return statistics.median(turn[kind] for turn in turns[name, masks])

    print(f"{'CPU (wall) ms an image':24}" + "".join(f"{f'K={masks}':>18}" for masks in options.masks))
    for name in names:
        cells = (f"{median(name, masks):.1f} ({median(name, masks, 'wall'):.1f})" for masks in options.masks)
        print(f"{name:24}" + "".join(f"{cell:>18}" for cell in cells))
    fewest, most = min(options.masks), max(options.masks)
    for peer, own in (pair for pair in RATIOS if set(pair) <= set(names)):
        print(f"{own} is {median(peer, most) / median(own, most):.2f} times as fast as {peer} at K={most}")
    for name in {"ours", "ours-records"} & set(names):
        print(f"{name} at K={most} costs {median(name, most) / median(name, fewest):.2f} of K={fewest}")
    if {"ours", "ours-one-thread"} <= set(names):
        print(f"two threads give {median('ours-one-thread', most, 'wall') / median('ours', most, 'wall'):.2f} of one")


def memory(options: argparse.Namespace) -> None:
    """What the process's resident set gains from the loader, its labels included."""
    from anybatch import Loader

    def resident(field: str) -> float:
        return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024

    data, before = generated(options, max(options.masks)), resident("VmRSS")
    loader = Loader(data / "tfrecord", batch=BATCH, imgsz=(WIDTH, HEIGHT), masks=True, augment="flip", cache=False)
    for epoch in range(1, 101):
        for _ in loader:
            pass
        if epoch in (1, 10, 50, 100):
            print(f"after epoch {epoch}: {resident('VmRSS') - before:.1f} MiB, peak {resident('VmHWM') - before:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--photos", help="a folder of JPEGs for backgrounds; without it they are noise")
    parser.add_argument("--tensorflow", metavar="PYTHON")
    parser.add_argument("--masks", type=int, nargs="+", default=[1, 20, 60], metavar="K")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="a regular expression for the contenders' names")
    parser.add_argument("--memory", action="store_true", help="instead, follow the loader's memory for 100 epochs")
    options = parser.parse_args()
    (memory if options.memory else compare)(options)


if __name__ == "__main__":
    main()
