"""Time and memory to index a COCO file of train2017's size, beside pycocotools.

    python benchmarks/coco_index.py FOLDER [--scales 1 10]

At scale 1 the file has 118,000 images and 860,000 polygons; at 10 it takes 4.5 GB of disk. anybatch parses the
polygons, finds every image, reads its header, and repairs the boxes. pycocotools only loads the file, at scale 1.
"""

from __future__ import annotations

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import time
from pathlib import Path

from PIL import Image

IMAGES, POLYGONS, VERTICES = 118_000, 860_000, (6, 48)
# ext4 allows 65,000 names for a file.
LINKS_A_FILE = 50_000
DISTINCT_SHAPES = 20_000
BUILD = "cargo build --release -p anybatch-dataset --example describe --message-format=json"


def shape(chance: random.Random) -> str:
    left, top, width, height = (round(chance.uniform(10, limit), 2) for limit in (400, 280, 230, 190))
    points = [
        (left + width * chance.random(), top + height * chance.random()) for _ in range(chance.randint(*VERTICES))
    ]
    entry = {"segmentation": [[round(each, 2) for point in points for each in point]], "area": width * height / 2}
    entry |= {"iscrowd": 0, "bbox": [left, top, width, height], "category_id": chance.randint(1, 80)}
    return json.dumps(entry, separators=(",", ": "))[:-1]


def generate(folder: Path, scale: int) -> Path:
    file, chance = folder / "instances.json", random.Random(0)
    if file.exists():
        return file
    (folder / "images").mkdir(parents=True, exist_ok=True)
    shapes, images = [shape(chance) for _ in range(DISTINCT_SHAPES)], IMAGES * scale
    with (partial := folder / "partial").open("w") as out:
        out.write('{"images": [')
        for image in range(images):
            path = folder / "images" / f"{image:012}.jpg"
            if image % LINKS_A_FILE == 0:
                Image.new("RGB", (640, 480)).save(original := path)
            else:
                os.link(original, path)
            entry = {"license": 1, "file_name": path.name, "height": 480, "width": 640, "id": image}
            urls = dict.fromkeys(("coco_url", "flickr_url"), f"http://example.org/train2017/{path.name}")
            out.write("," * bool(image) + json.dumps(entry | urls | {"date_captured": "2013-11-14 11:18:45"}))
        out.write('],"annotations": [')
        for number in range(POLYGONS * scale):
            out.write(
                f'{"," * bool(number)}{chance.choice(shapes)},"image_id": {chance.randrange(images)},"id": {number}}}'
            )
        out.write(f'],"categories": {json.dumps([{"id": each, "name": f"class {each}"} for each in range(1, 81)])}}}')
    return partial.rename(file)


def measure(command: list[str | Path], expected: str) -> tuple[float, float, float]:
    """Wall seconds, CPU seconds and peak MiB."""
    started, child = time.perf_counter(), subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    output = child.stdout.read().decode()
    usage = os.wait4(child.pid, 0)[2]
    assert expected in output, output
    return time.perf_counter() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def report(contenders: dict[str, tuple[list[str | Path], str]], count: int) -> None:
    """Prints each one's medians over `count` interleaved rounds. The values are `measure`'s arguments."""
    rounds = [[measure(*each) for each in contenders.values()] for _ in range(count)]
    for name, runs in zip(contenders, zip(*rounds, strict=True), strict=True):
        wall, cpu, peak = map(statistics.median, zip(*runs, strict=True))
        print(f"{name:26} {wall:.2f} s, {cpu:.2f} s of CPU, {peak:.0f} MiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--scales", type=int, nargs="+", default=[1, 10])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    messages = subprocess.run(BUILD.split(), cwd=Path(__file__).parent, check=True, stdout=subprocess.PIPE).stdout
    describe = next(path for line in messages.splitlines() if (path := json.loads(line).get("executable")))
    contenders = {}
    for scale in options.scales:
        file, count = generate(options.folder / str(scale), scale), POLYGONS * scale
        name = f"{scale}x, {file.stat().st_size / 1e6:.0f} MB"
        contenders[f"anybatch, {name}"] = [describe, file], f"{IMAGES * scale} images, {count} objects, {count} masks"
        if scale == 1:
            code = "import sys, pycocotools.coco as c; print(len(c.COCO(sys.argv[1]).anns))"
            contenders[f"pycocotools, {name}"] = [sys.executable, "-c", code, file], str(count)
    report(contenders, options.rounds)


if __name__ == "__main__":
    main()
