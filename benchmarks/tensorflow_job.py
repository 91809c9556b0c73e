"""Runs `compat tf` on Mask R-CNN's sample config at batch 12, on ten shards with 60 masks an image.

    python benchmarks/tensorflow_job.py FOLDER --tensorflow PYTHON --photos coco-tiny

TensorFlow writes the checkpoint. The script prints the wait for data.
It then compares the float64 update of one worker with that of three.
"""

from __future__ import annotations

import argparse
import runpy
import subprocess
import sys
from pathlib import Path

import anybatch
import torch
from input_pipeline.make_crowd import dimensions, generate
from safetensors.torch import load_file

TESTS = Path(__file__).resolve().parents[1] / "tests"


def train(folder: Path, name: str, *flags: str) -> anybatch.Run:
    theirs = ["--pipeline_config_path=pipeline.config", "--num_clones=6", f"--train_dir={name}"]
    command = [sys.executable, "-m", "anybatch", "compat", "tf", *theirs, "--", "--eval-every=never", *flags]
    subprocess.run(command, cwd=folder, check=True)
    return anybatch.load(folder / name)


def weights_of(run: anybatch.Run) -> torch.Tensor:
    return torch.cat([tensor.flatten() for _, tensor in sorted(load_file(run.last).items())])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tensorflow", required=True, metavar="PYTHON", help="has the TF Object Detection API")
    parser.add_argument("--photos", type=Path, required=True, help="backgrounds")
    parser.add_argument("--size", type=dimensions, default="1920x1080")
    parser.add_argument("--steps", type=int, default=4)
    options = parser.parse_args()
    folder = options.folder
    generate(folder, 60, 60, options.size, 0, sorted(options.photos.rglob("*.jpg")), shards=10)
    (records := (folder / "tfrecord").rename(folder / "records")).joinpath("label_map.pbtxt").rename(
        records / "labels.pbtxt"
    )
    (folder / "pipeline.config").write_text(runpy.run_path(str(TESTS / "inception_cases.py"))["SAMPLE"])
    side = [options.tensorflow, TESTS / "tensorflow_side.py", folder / "pipeline.config", folder]
    subprocess.run(side, check=True, capture_output=True)

    steps = train(folder, "timed", "--devices=cpu", f"--steps={options.steps}").metrics
    waited, worked = (sum(row[key] for row in steps) for key in ("data_wait_seconds", "step_seconds"))
    print(f"waited {waited:.2f} s of {waited + worked:.1f} s for data: {waited / (waited + worked):.2%}", flush=True)

    start, one, three = (
        weights_of(train(folder, name, "--precision=fp64", f"--steps={count}", "--devices", *devices))
        for name, count, devices in [
            ("start", 0, ["cpu"]),
            ("one", 1, ["cpu"]),
            ("three", 1, ["cpu:0", "cpu:1", "cpu:2"]),
        ]
    )
    print(f"the update has a norm of {(one - start).norm():.3g}")
    print(f"three workers' differs from one's by {(three - one).norm() / (one - start).norm():.2g} of that")


if __name__ == "__main__":
    main()
