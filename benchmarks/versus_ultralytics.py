"""`anybatch train` beside `yolo train`, from the command's start to its end, on the same cores and recipe.

    python benchmarks/versus_ultralytics.py bccd-voc [--models yolo11n yolo26n] [--seeds 0 1 2]

Both train a model from scratch on one YOLO copy of the data, with all cores, and evaluate after every epoch.
Ultralytics makes one update a batch, draws no plots and caches the images. pycocotools scores each tool's best weights.
"""

from __future__ import annotations

import argparse
import contextlib
import io
import itertools
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

ANYBATCH = [sys.executable, "-m", "anybatch"]
# `yolo` itself, but with as many threads as anybatch takes: left alone, it leaves one core idle.
YOLO = """
import os, torch, ultralytics.cfg, ultralytics.utils, ultralytics.utils.torch_utils as tools
ultralytics.utils.NUM_THREADS = tools.NUM_THREADS = len(os.sched_getaffinity(0))
torch.set_num_threads(tools.NUM_THREADS)
ultralytics.cfg.entrypoint()
"""
SIDE, BATCH = 320, 16


def as_yolo(source: str, folder: Path) -> Path:
    subprocess.run([*ANYBATCH, "convert", source, f"--out={folder}"], check=True, capture_output=True)
    for split in ("train", "val"):
        truth = COCO(folder / f"{split}.json")
        (labels := folder / "labels" / split).mkdir(parents=True)
        for image in truth.imgs.values():
            rows = []
            for each in truth.imgToAnns[image["id"]]:
                (left, top, width, height), sides = each["bbox"], [image["width"], image["height"]] * 2
                box = [left + width / 2, top + height / 2, width, height]
                rows.append(
                    " ".join(map(str, [each["category_id"] - 1, *(a / b for a, b in zip(box, sides, strict=True))]))
                )
            (labels / Path(image["file_name"]).name).with_suffix(".txt").write_text("\n".join(rows))
    names = json.dumps([category["name"] for category in truth.cats.values()])
    (folder / "data.yaml").write_text(f"path: {folder}\ntrain: images/train\nval: images/val\nnames: {names}\n")
    return folder / "data.yaml"


def timed(command: list[str]) -> str:
    before, started = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return f"{time.perf_counter() - started:.0f} s, {sum(after[:2]) - sum(before[:2]):.0f} s of CPU"


def by_anybatch(model: str, data: Path, recipe: list[str], run: Path) -> tuple[str, Path]:
    flags = [f"--{each}" for each in (*recipe, f"model={model}", "weights=none", f"out={run}")]
    taken = timed([*ANYBATCH, "train", str(data), *flags])
    subprocess.run([*ANYBATCH, "export", run, "--format=ultralytics"], check=True, capture_output=True)
    return taken, run / f"{model}.pt"


def by_ultralytics(model: str, data: Path, recipe: list[str], run: Path) -> tuple[str, Path]:
    settings = [f"data={data}", f"model={model}.yaml", f"nbs={BATCH}", "amp=False", "plots=False", "cache=ram"]
    taken = timed(
        [sys.executable, "-c", YOLO, "train", *recipe, *settings, f"project={run.parent}", f"name={run.name}"]
    )
    return taken, run / "weights" / "best.pt"


TOOLS = {"anybatch": by_anybatch, "ultralytics": by_ultralytics}


def scores(checkpoint: Path, data: Path) -> str:
    from ultralytics import YOLO as Detector  # noqa: N811

    truth, detector, results = COCO(data.with_name("val.json")), Detector(checkpoint), []
    for image in truth.imgs.values():
        file = data.parent / "images" / "val" / Path(image["file_name"]).name
        for left, top, right, bottom, score, label in detector(file, imgsz=SIDE, conf=0.001)[0].boxes.data.tolist():
            box = [left, top, right - left, bottom - top]
            results.append({"image_id": image["id"], "category_id": int(label) + 1, "bbox": box, "score": score})
    return average_precisions(truth, results)


def average_precisions(truth: COCO, results: list[dict]) -> str:
    if not results:
        return "no detections"
    evaluation = COCOeval(truth, truth.loadRes(results), "bbox")
    for stage in (evaluation.evaluate, evaluation.accumulate, evaluation.summarize):
        stage()
    return f"AP {evaluation.stats[0]:.3f}, AP50 {evaluation.stats[1]:.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--models", nargs="+", default=["yolov8n"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=list(TOOLS))
    options, out = parser.parse_args(), sys.stdout
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_CONFIG_DIR=folder, YOLO_VERBOSE="false")
        os.environ.update(OMP_NUM_THREADS=str(len(os.sched_getaffinity(0))))
        # Offline or not, Ultralytics downloads this font unless it is there.
        Path(folder, "Ultralytics").mkdir()
        Path(folder, "Ultralytics", "Arial.ttf").touch()
        data = as_yolo(options.data, Path(folder, "data"))
        for model, seed, tool in itertools.product(options.models, options.seeds, options.tools):
            recipe = [f"imgsz={SIDE}", f"batch={BATCH}", f"epochs={options.epochs}", f"seed={seed}", "device=cpu"]
            taken, checkpoint = TOOLS[tool](model, data, recipe, Path(folder, f"{model}-{tool}-{seed}"))
            print(f"{model}, seed {seed}, {tool}: {taken}; {scores(checkpoint, data)}", file=out, flush=True)


if __name__ == "__main__":
    main()
