"""The planner's estimate of the plain step's memory for each model, at its default image size and batch 16.

    python benchmarks/model_memory.py bccd-voc [--only PATTERN]

The hub's models are built from transformers' default configs, so nothing is downloaded.
"""

from __future__ import annotations

import argparse
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import transformers

BUILT_IN = ["yolo26n", "yolo26n-p2", "yolo11n", "yolo12n", "yolov10n", "yolov8n", "ssd-mobilenet", "faster-rcnn"]
BUILT_IN += ["faster-rcnn-inception-v2"]
# By the start of the config's class name.
OF_THE_HUB = ["Detr", "ConditionalDetr", "DeformableDetr", "RTDetrV2", "DFine", "RfDetr"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--only", default="", metavar="PATTERN")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for name in filter(re.compile(options.only).search, BUILT_IN + OF_THE_HUB):
            if name in OF_THE_HUB:
                getattr(transformers, f"{name}Config")().save_pretrained(Path(folder, name))
            model = f"hf:{Path(folder, name)}" if name in OF_THE_HUB else name
            flags = [f"--model={model}", "--weights=none", "--batch=16", "--device=cpu", "--json"]
            plan = subprocess.check_output([sys.executable, "-m", "anybatch", "plan", options.data, *flags])
            print(f"{name}: {json.loads(plan)['whole_peak_bytes'] / 2**30:.1f} GiB", flush=True)


if __name__ == "__main__":
    main()
