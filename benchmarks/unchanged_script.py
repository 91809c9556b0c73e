"""An unchanged Ultralytics script under `anybatch run`: its peak resident memory and its time.

    python benchmarks/unchanged_script.py football-yolo [--memory 4.5GiB] [--imgsz 1920] [--plain]

DATA is a folder with a data.yaml. The script trains yolov8n for one epoch, on a copy of the folder and offline. With
--plain it runs without anybatch, which needs about 17 GiB. The exit status is 1 if the budget was not kept.
"""

from __future__ import annotations

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import matplotlib

SCRIPT = """\
from ultralytics import YOLO

model = YOLO("yolov8n.yaml")
model.train(data={data!r}, project={runs!r}, imgsz={imgsz}, rect=True, batch=16, workers=0, epochs={epochs})
"""
GIB = 1 << 30


def offline_environment(folder: Path) -> dict[str, str]:
    # Offline or not, Ultralytics downloads this font unless it is there. Its plots need a real one.
    Path(folder, "Ultralytics").mkdir()
    font = Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf")
    shutil.copy(font, folder / "Ultralytics" / "Arial.ttf")
    switches = {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "YOLO_CONFIG_DIR": str(folder)}
    return os.environ | switches | {"CUDA_VISIBLE_DEVICES": ""}


def gibibytes(text: str) -> float:
    return float(text.removesuffix("GiB"))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--memory", type=gibibytes, default="4.5GiB", help="the budget, in GiB")
    parser.add_argument("--imgsz", type=int, default=1920)
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--plain", action="store_true", help="run the script without anybatch")
    options = parser.parse_args()
    launcher = [] if options.plain else ["-m", "anybatch", "run", f"--memory={options.memory}GiB"]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # Ultralytics writes its label cache beside the labels.
        data = shutil.copytree(options.data, folder / "data") / "data.yaml"
        (folder / "train.py").write_text(
            SCRIPT.format(data=str(data), runs=name, imgsz=options.imgsz, epochs=options.epochs)
        )
        command, started = [sys.executable, *launcher, "train.py"], time.perf_counter()
        child = subprocess.Popen(command, cwd=folder, env=offline_environment(folder), stdout=sys.stderr)
        _, status, usage = os.wait4(child.pid, 0)
        seconds, peak = time.perf_counter() - started, usage.ru_maxrss * 1024 / GIB
    budget = "without anybatch" if options.plain else f"in a budget of {options.memory} GiB"
    print(f"{'FAILED after' if status else 'took'} {seconds:.0f} s, with a peak RSS of {peak:.2f} GiB {budget}")
    return bool(status) or (not options.plain and peak > options.memory)


if __name__ == "__main__":
    sys.exit(main())
