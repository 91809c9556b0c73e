"""`anybatch train` beside a plain transformers loop, fine-tuning DETR on the same schedule.

    python benchmarks/versus_transformers.py bccd-voc [--tools anybatch transformers]

The plain loop has transformers' own image processor, loss and post-processing. pycocotools scores each tool's last
weights through that post-processing, so anybatch's run is first exported.
"""

from __future__ import annotations

import argparse
import contextlib
import io
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from PIL import Image, ImageOps
from pycocotools.coco import COCO
from transformers import AutoImageProcessor, AutoModelForObjectDetection
from versus_ultralytics import ANYBATCH, average_precisions, timed

REPOSITORY = "facebook/detr-resnet-50"
SHORT_SIDE, LONG_SIDE, BATCH = 256, 1333, 4
# The authors' recipe, which is anybatch's default: the learning rate falls tenfold after two thirds of the run.
LR, BACKBONE_LR, WEIGHT_DECAY, CLIP_NORM, DROP_AT = 1e-4, 1e-5, 1e-4, 0.1, 0.667


def picture(data: Path, split: str, image: dict) -> Image.Image:
    return Image.open(data / "images" / split / Path(image["file_name"]).name).convert("RGB")


def sample(data: Path, truth: COCO, image: dict) -> tuple[Image.Image, dict]:
    pixels, flips, objects = picture(data, "train", image), random.random() < 0.5, []
    for each in truth.imgToAnns[image["id"]]:
        left, top, width, height = each["bbox"]
        box = [image["width"] - left - width if flips else left, top, width, height]
        objects.append({"bbox": box, "category_id": each["category_id"] - 1, "area": width * height})
    return ImageOps.mirror(pixels) if flips else pixels, {"image_id": image["id"], "annotations": objects}


def by_transformers(data: Path, epochs: int, seed: int, out: Path) -> str:
    random.seed(seed)
    torch.manual_seed(seed)
    truth, started, cpu = COCO(data / "train.json"), time.perf_counter(), time.process_time()
    names = {index: category["name"] for index, category in enumerate(truth.cats.values())}
    size = {"shortest_edge": SHORT_SIDE, "longest_edge": LONG_SIDE}
    processor = AutoImageProcessor.from_pretrained(REPOSITORY, size=size)
    model = AutoModelForObjectDetection.from_pretrained(
        REPOSITORY, id2label=names, ignore_mismatched_sizes=True, use_kernels=False
    ).train()
    trained = [(name, each) for name, each in model.named_parameters() if each.requires_grad]
    groups = [
        {"params": [each for name, each in trained if ("backbone" in name) == is_backbone], "lr": lr}
        for is_backbone, lr in ((False, LR), (True, BACKBONE_LR))
    ]
    optimizer, images = torch.optim.AdamW(groups, weight_decay=WEIGHT_DECAY), list(truth.imgs.values())
    starts = range(0, len(images), BATCH)
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [round(DROP_AT * epochs * len(starts))])
    for epoch in range(epochs):
        random.shuffle(images)
        for start in starts:
            pixels, labels = zip(*(sample(data, truth, each) for each in images[start : start + BATCH]), strict=True)
            loss = model(**processor(images=list(pixels), annotations=list(labels), return_tensors="pt")).loss
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP_NORM)
            optimizer.step()
            schedule.step()
        print(f"epoch {epoch + 1}: loss {loss.item():.3f}, {time.process_time() - cpu:.0f} s of CPU", file=sys.stderr)
    model.save_pretrained(out)
    processor.save_pretrained(out)
    return f"{time.perf_counter() - started:.0f} s, {time.process_time() - cpu:.0f} s of CPU"


def by_anybatch(data: Path, epochs: int, seed: int, out: Path) -> str:
    run = out.with_suffix(".run")
    recipe = [f"model=hf:{REPOSITORY}", f"min-size={SHORT_SIDE}", f"batch={BATCH}", f"epochs={epochs}", f"seed={seed}"]
    flags = [f"--{each}" for each in (*recipe, "augment=flip", "eval-every=never", "device=cpu", f"out={run}")]
    taken = timed([*ANYBATCH, "train", str(data), *flags])
    subprocess.run([*ANYBATCH, "export", run, "--format=transformers", f"--out={out}"], check=True, capture_output=True)
    return taken


TOOLS = {"anybatch": by_anybatch, "transformers": by_transformers}


@torch.no_grad()
def scores(folder: Path, data: Path) -> str:
    model = AutoModelForObjectDetection.from_pretrained(folder, use_kernels=False)
    processor, truth, results = AutoImageProcessor.from_pretrained(folder), COCO(data / "val.json"), []
    for image in truth.imgs.values():
        outputs = model(**processor(images=picture(data, "val", image), return_tensors="pt"))
        (found,) = processor.post_process_object_detection(outputs, 0, [(image["height"], image["width"])])
        columns = (found[key].tolist() for key in ("boxes", "scores", "labels"))
        for (left, top, right, bottom), score, label in zip(*columns, strict=True):
            box = [left, top, right - left, bottom - top]
            results.append({"image_id": image["id"], "category_id": label + 1, "bbox": box, "score": score})
    return average_precisions(truth, results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--epochs", type=int, default=18)
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=list(TOOLS))
    options, out = parser.parse_args(), sys.stdout
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        data = Path(folder, "data")
        subprocess.run([*ANYBATCH, "convert", options.data, f"--out={data}"], check=True, capture_output=True)
        for tool in options.tools:
            taken = TOOLS[tool](data, options.epochs, options.seed, Path(folder, tool))
            print(f"{tool}: {taken}; {scores(Path(folder, tool), data)}", file=out, flush=True)


if __name__ == "__main__":
    main()
