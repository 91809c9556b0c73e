"""Tiles: generated scenes to train on, the cost of a window, a very large TIFF, and sliced prediction beside SAHI.

    python benchmarks/tiles.py scenes FOLDER
    python benchmarks/tiles.py window PHOTOS
    python benchmarks/tiles.py tiff RUN [--sides 5000 10000 20000]
    python benchmarks/tiles.py sahi RUN DATA [--tile 640] [--rounds 3]

RUN is a trained YOLO run. `sahi` needs `pip install sahi`, and scores both tools with pycocotools on the val split.
"""

from __future__ import annotations

import argparse
import contextlib
import io
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import anybatch
import numpy as np
import tifffile
from PIL import Image, ImageDraw

UHD, STILL = (3840, 2160), (5472, 3648)


def write_split(folder: Path, split: str, count: int) -> list[tuple[Path, Path]]:
    for kind in ("images", "labels"):
        (folder / kind / split).mkdir(parents=True)
    return [(folder / "images" / split / f"{n}.jpg", folder / "labels" / split / f"{n}.txt") for n in range(count)]


def scenes(options: argparse.Namespace) -> None:
    """Discs and squares of 8 to 16 px in any light colour, on a mottled ground with unlabelled strokes."""
    draws = np.random.default_rng(0)
    for image_file, label_file in write_split(options.folder, "train", 16) + write_split(options.folder, "val", 4):
        ground = Image.fromarray(draws.integers(20, 130, (68, 120, 3), np.uint8)).resize(UHD, Image.Resampling.BICUBIC)
        pen, rows = ImageDraw.Draw(ground), []
        for start in draws.uniform(0, UHD, (300, 2)):
            pen.line([*start, *start + draws.uniform(-20, 20, 2)], tuple(draws.integers(130, 256, 3)), 2)
        for left, top in draws.integers(0, np.subtract(UHD, 16), (200, 2)):
            label, side = draws.integers(2), draws.integers(8, 17)
            draw = (pen.ellipse, pen.rectangle)[label]
            draw([left, top, left + side - 1, top + side - 1], tuple(draws.integers(130, 256, 3)))
            rows.append([label, *np.divide([left + side / 2, top + side / 2, side, side], UHD * 2)])
        ground.save(image_file, quality=92)
        np.savetxt(label_file, rows, ["%d", *["%.7f"] * 4])
    (options.folder / "data.yaml").write_text("train: images/train\nval: images/val\nnames: [disc, square]\n")


def window(options: argparse.Namespace) -> None:
    """Each still is a grid of real photos at their own size, so that it has a photo's detail."""
    photos, draws = sorted(options.photos.rglob("*.jpg")), np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as name:
        files = write_split(folder := Path(name), "train", 12)
        for image_file, label_file in files:
            still = Image.new("RGB", STILL)
            for corner in np.mgrid[0 : STILL[0] : 420, 0 : STILL[1] : 330].reshape(2, -1).T:
                still.paste(Image.open(draws.choice(photos)), tuple(corner))
            still.save(image_file, quality=92)
            label_file.write_text("".join(f"0 {x} {y} 0.004 0.006\n" for x, y in draws.uniform(0.1, 0.9, (50, 2))))
        (folder / "data.yaml").write_text("train: images/train\nnames: [thing]\n")
        print(f"{STILL[0]}x{STILL[1]}, {statistics.mean(each.stat().st_size for each, _ in files) / 1e6:.1f} MB a file")
        for augment in ("flip", "default"):
            loader = anybatch.Loader(folder, tile=640, cache=False, augment=augment)
            started = time.process_time()
            windows = sum(len(batch) for _ in range(3) for batch in loader)
            print(f"augment {augment}: {1000 * (time.process_time() - started) / windows:.1f} CPU ms a window")


def tiff(options: argparse.Namespace) -> None:
    block = np.random.default_rng(0).integers(60, 70, (512, 512, 3), np.uint8)
    for side in options.sides:
        with tempfile.TemporaryDirectory(dir=".") as folder:
            blocks = (block for _ in range((-(-side // 512)) ** 2))
            shape, file = (side, side, 3), Path(folder, "large.tif")
            tifffile.imwrite(file, blocks, shape=shape, dtype="uint8", tile=(512, 512), compression="zlib")
            command = ["predict", options.run.path, file, "--tile", "640", "--out", Path(folder, "out")]
            started = time.perf_counter()
            child = subprocess.Popen([sys.executable, "-m", "anybatch", *command], stdout=subprocess.DEVNULL)
            _, status, usage = os.wait4(child.pid, 0)
            assert status == 0
            seconds = time.perf_counter() - started
        per_area = f"{1e9 * seconds / side**2:.0f} ms a megapixel"
        print(f"{side}x{side}: {seconds:.1f} s, {per_area}, peak {usage.ru_maxrss / 2**20:.2f} GiB")


def average_precision(truth_file: Path, results: list[dict]) -> str:
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO(truth_file)
        scoring = COCOeval(truth, truth.loadRes(results), "bbox")
        scoring.params.maxDets = [1000]
        scoring.evaluate()
        scoring.accumulate()
    precision = scoring.eval["precision"][:, :, :, 0, 0]
    return f"AP {precision[precision >= 0].mean():.3f}, AP50 {precision[0][precision[0] >= 0].mean():.3f}"


def sahi(options: argparse.Namespace) -> None:
    os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false")
    import torch
    from sahi import AutoDetectionModel
    from sahi.predict import get_sliced_prediction

    threads, side, conf = torch.get_num_threads(), options.tile, 0.01
    with tempfile.TemporaryDirectory() as name:
        subprocess.run(["anybatch", "convert", options.data, "--out", f"{name}/coco"], check=True)
        truth_file = next(Path(name).rglob("*val*.json"))
        truth, files = json.loads(truth_file.read_text()), {each.name: each for each in options.data.rglob("*.jpg")}
        files |= {
            each.name: each for each in options.data.rglob("*.jpg") if "val" in str(each.relative_to(options.data))
        }
        images = {each["id"]: np.array(Image.open(files[Path(each["file_name"]).name])) for each in truth["images"]}
        ours = options.run.predictor(tile=side, imgsz="native", conf=conf, max_det=1000, device="cpu")
        ids = [next(each["id"] for each in truth["categories"] if each["name"] == own) for own in ours.classes]
        weights = str(options.run.export("ultralytics", out=f"{name}/weights"))
        model = AutoDetectionModel.from_pretrained(
            "ultralytics", model_path=weights, confidence_threshold=conf, image_size=side, device="cpu"
        )

        def by_anybatch(rgb):
            found = ours(rgb)
            xywh = np.hstack([found.boxes[:, :2], found.boxes[:, 2:] - found.boxes[:, :2]])
            return zip(xywh.tolist(), found.scores.tolist(), found.labels, strict=True)

        def by_sahi(rgb):
            windows = {"slice_height": side, "slice_width": side, "perform_standard_pred": False, "verbose": 0}
            # SAHI itself chooses this merge at a low confidence threshold.
            merging = {"postprocess_type": "NMS", "postprocess_match_metric": "IOU"}
            found = get_sliced_prediction(rgb, model, **windows, **merging).object_prediction_list
            return [(each.bbox.to_xywh(), each.score.value, each.category.id) for each in found]

        contenders = {"anybatch": by_anybatch, "SAHI": by_sahi}
        times, results = {name: [] for name in contenders}, {}
        for _ in range(options.rounds):
            for contender, find in contenders.items():
                # Ultralytics changes the number of threads at its first call.
                find(next(iter(images.values()))[:side, :side])
                torch.set_num_threads(threads)
                started = time.perf_counter()
                results[contender] = [
                    {"image_id": image, "bbox": box, "score": score, "category_id": ids[label]}
                    for image, rgb in images.items()
                    for box, score, label in find(rgb)
                ]
                times[contender].append((time.perf_counter() - started) / len(images))
        for contender, own in times.items():
            scores = average_precision(truth_file, results[contender])
            print(f"{contender:18} {scores}, {statistics.median(own):.3f} s an image")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    parsers = {work: commands.add_parser(work.__name__) for work in (scenes, window, tiff, sahi)}
    for work, own in parsers.items():
        own.set_defaults(work=work)
    parsers[scenes].add_argument("folder", type=Path)
    parsers[window].add_argument("photos", type=Path)
    for work in (tiff, sahi):
        parsers[work].add_argument("run", type=anybatch.load)
    parsers[tiff].add_argument("--sides", type=int, nargs="+", default=[5000, 10000, 20000])
    parsers[sahi].add_argument("data", type=Path)
    parsers[sahi].add_argument("--tile", type=int, default=640)
    parsers[sahi].add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    options.work(options)


if __name__ == "__main__":
    main()
