"""A warm call of `Run.predictor()`, beside the model's forward pass and Ultralytics' `predict`, in turns.

    python benchmarks/predictor_time.py RUN FOLDER [--rounds 200]

RUN is a trained YOLO run. The folder's first image is decoded once, and each contender gets its pixels. A forward pass
gets a tensor of the resized image's size. `prepared` is the predictor's own copy of the model, with BatchNorm folded.
"""

from __future__ import annotations

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import anybatch
import numpy as np
import torch
from anybatch._ultralytics import ultralytics
from PIL import Image

WARM_UP = 10
STRIDE = 32


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=anybatch.load)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rounds", type=int, default=200)
    options, threads = parser.parse_args(), torch.get_num_threads()
    rgb, run = np.array(Image.open(min(options.folder.iterdir())).convert("RGB")), options.run
    bgr, predictor = rgb[..., ::-1].copy(), run.predictor(imgsz=640, device="cpu")
    with tempfile.TemporaryDirectory() as folder:
        theirs = ultralytics("models").YOLO(run.export("ultralytics", out=folder))
    width, height = (-(-round(side * 640 / max(rgb.shape)) // STRIDE) * STRIDE for side in rgb.shape[1::-1])
    tensor, prepared = torch.rand(1, 3, height, width), predictor._task._detector.network
    channels_last = tensor.to(memory_format=torch.channels_last)
    contenders = {
        "predictor": lambda: predictor(rgb),
        "forward pass of Run.model": torch.inference_mode()(lambda: run.model(tensor)),
        "forward pass, prepared": torch.inference_mode()(lambda: prepared(channels_last)),
        "Ultralytics' predict": lambda: theirs.predict(bgr, imgsz=640, device="cpu", verbose=False)[0].boxes,
    }
    counts = len(predictor(rgb)), len(contenders["Ultralytics' predict"]())
    # Ultralytics changes the number of threads.
    torch.set_num_threads(threads)
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(WARM_UP + options.rounds):
        for name, work in contenders.items():
            started = time.perf_counter()
            work()
            times[name].append(time.perf_counter() - started)
    print(f"input {width}x{height}, {threads} threads; {counts[0]} detections, and Ultralytics {counts[1]}")
    for name, own in times.items():
        print(f"{name:26} {1000 * statistics.median(own[WARM_UP:]):.1f} ms")


if __name__ == "__main__":
    main()
