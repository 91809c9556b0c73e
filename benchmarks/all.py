"""Runs every benchmark of docs/benchmarks.md, one after another. On two cores that takes about nine hours.

    python benchmarks/all.py [--only PATTERN] [--quick] [--list]

Each prints its own figures. `two-hosts` needs root, and `tiles-football` needs SAHI.
`tensorflow-job` and the input pipeline's tf.data rows need --tensorflow.
With --quick, the long ones are cut short: that shows that they run, and its figures mean little.
"""

from __future__ import annotations

import argparse
import os
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
BCCD = "anybatch train {data}/bccd-voc --imgsz 320"
RCNN = "--backbone resnet18.a1_in1k --batch 2 --lr 0.005"
INCEPTION = (
    "--model mask-rcnn-inception-v2 --weights none --imgsz 256 --batch 2 --optimizer adamw --set rcnn.anchor_size=128"
    " --set rcnn.roi_regions=16 --set rcnn.proposals=100 --set eval.max_det=20"
)
FULL_HD_YOLO = "--model yolov8n --weights none --imgsz 1920x1080 --batch 16"
SCRATCH_YOLO = "--model yolov8n --weights none --eval-every never"
FOOTBALL = f"anybatch train {{data}}/football-yolo {SCRATCH_YOLO}"
# Commands. After a bar come the flags that --quick adds. The peers take anybatch's warm-up and milestones as steps.
BENCHMARKS = {
    "strategies": ["step_time.py whole split quarter operation deformable gpu | --rounds 1"],
    "batch-32": ["step_time.py batch32 batch32-bypassed --rounds 1 | --size 640 384"],
    "versus-ultralytics": ["versus_ultralytics.py {data}/bccd-voc --models yolov8n yolo11n yolo26n | --epochs 1"],
    "versus-transformers": ["versus_transformers.py {data}/bccd-voc | --epochs 1"],
    "published-detr": [
        "anybatch train {data}/coco-tiny --model hf:facebook/detr-resnet-50 --steps 0 --out detr",
        "anybatch eval detr",
    ],
    "yolo-masks": ["yolo_masks.py {data}/tfrecord-masks/train_data-00000-of-00001 | --steps 150"],
    "model-memory": ["model_memory.py {data}/bccd-voc | --only yolo26n$"],
    "ssd": [f"{BCCD} --model ssd-mobilenet --weights none --batch 16 --epochs 30 | --epochs 1"],
    "faster-rcnn": [
        f"{BCCD} --model faster-rcnn {RCNN} --steps 1000 --set rcnn.roi_regions=128 | --steps 4 --eval-every never",
        "torchvision_rcnn.py {data}/bccd-voc --batch 2 --steps 1000 --regions 128 --milestones 778 926"
        " | --steps 4 --val-images 2",
    ],
    "mask-rcnn": [
        "records.py {data}/tfrecord-masks/train_data-00000-of-00001 records",
        f"anybatch train records --model mask-rcnn {RCNN} --imgsz 320 --steps 400 --set rcnn.roi_regions=64"
        " | --steps 4 --eval-every never",
        "torchvision_rcnn.py records --batch 2 --steps 400 --regions 64 --warmup-steps 40 --milestones 311 370"
        " | --steps 4 --val-images 2",
    ],
    "inception": [
        "records.py {data}/tfrecord-masks/train_data-00000-of-00001 records",
        f"anybatch train records {INCEPTION} --steps 600 --eval-every 100step | --steps 4",
    ],
    "tensorflow-job": ["tensorflow_job.py job --photos {data}/coco-tiny {tensorflow} | --size 400x320 --steps 2"],
    "input-pipeline": [
        "input_pipeline/compare.py crowd --photos {data}/coco-tiny {tensorflow} | --masks 1 --rounds 1",
        "input_pipeline/compare.py crowd --photos {data}/coco-tiny --memory | --masks 1",
    ],
    "reading": ["coco_index.py coco | --scales 1 --rounds 1", "anybatch check {data}/bccd-voc"],
    "diagnosis": ["diagnosis.py results | --scales 1 --rounds 1"],
    "predictor": [
        "anybatch train {data}/football-yolo --model yolov8n --weights none --batch 4 --epochs 150 --eval-every 5ep"
        " --out football | --epochs 1",
        "predictor_time.py football {data}/football-yolo/test/images | --rounds 5",
    ],
    "tiles-4k": [
        "tiles.py scenes scenes",
        f"anybatch train scenes {SCRATCH_YOLO} --tile 320 --batch 8 --steps 600 --out tiled | --steps 2",
        "anybatch eval tiled",
        f"anybatch train scenes {SCRATCH_YOLO} --imgsz 640 --batch 4 --steps 600 --out resized | --steps 2",
        "anybatch eval resized",
    ],
    "tiles-football": [
        f"{FOOTBALL} --imgsz 640 --batch 4 --steps 900 --out resized | --steps 2",
        "anybatch eval resized",
        f"{FOOTBALL} --tile 640x384 --batch 4 --steps 900 --out tiled | --steps 2",
        "anybatch eval tiled",
        "tiles.py sahi tiled {data}/football-yolo | --rounds 1",
        "tiles.py tiff tiled | --sides 2000",
    ],
    "tiles-window": ["tiles.py window {data}/coco-tiny"],
    "two-workers": ["worker_scaling.py --rounds 7 | --rounds 1 --size 320 192"],
    "two-hosts": ["two_hosts.py {data}/bccd-voc"],
    "endurance": ["endurance.py {data}/bccd-voc memory kills placements | --kills 2 --steps 40"],
    "budget": [
        f"anybatch train {{data}}/football-yolo {FULL_HD_YOLO} --memory 4GiB --steps 2 --out in-4",
        f"anybatch train {{data}}/football-yolo {FULL_HD_YOLO} --memory 2GiB --steps 2 --out in-2",
        "anybatch train {data}/coco-tiny --model faster-rcnn --weights none --set rcnn.freeze_at=2 "
        "--batch 28 --memory 3GiB --steps 1",
        "anybatch train {data}/football-yolo --model yolo26n --weights none --imgsz 1920x1080 --memory 4GiB --steps 1",
        "anybatch train {data}/coco-tiny --model hf:facebook/detr-resnet-50 --memory 3GiB --steps 1 --eval-every never",
    ],
    "forecasts": [
        "budget_grid.py {data}/football-yolo | --only ssd",
        "budget_grid.py {data}/football-yolo --extremes | --only 512",
    ],
    "unchanged-script": ["unchanged_script.py {data}/football-yolo | --imgsz 640 --memory 2GiB"],
    "wrap": ["wrap_time.py | --rounds 1 --only resnet"],
    "gpu-model": ["gpu_model.py | --only yolov8n"],
    "demo": ["anybatch demo", "anybatch doctor"],
}


def run(line: str, folder: str) -> bool:
    program, *arguments = shlex.split(line)
    start = ["-m", program] if program == "anybatch" else [str(HERE / program)]
    before = os.times().elapsed
    _, status, usage = os.wait4(subprocess.Popen([sys.executable, *start, *arguments], cwd=folder).pid, 0)
    outcome = "FAILED after" if status else "took"
    print(f"{outcome} {os.times().elapsed - before:.1f} s, with a peak of {usage.ru_maxrss:,} KiB\n", flush=True)
    return status == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, default=HERE.parents[1] / "shared" / "data", help="the datasets' folder")
    parser.add_argument("--only", default="", metavar="PATTERN", help="a regular expression for the names")
    parser.add_argument("--quick", action="store_true", help="cut the long ones short")
    parser.add_argument("--list", action="store_true", help="print the commands without running them")
    parser.add_argument("--tensorflow", metavar="PYTHON", help="an interpreter that has the TF Object Detection API")
    options, failed = parser.parse_args(), []
    places = {"data": shlex.quote(str(options.data.resolve())), "tensorflow": ""}
    if options.tensorflow:
        places["tensorflow"] = f"--tensorflow {shlex.quote(os.path.abspath(options.tensorflow))}"
    for name in (name for name in BENCHMARKS if re.search(options.only, name)):
        with tempfile.TemporaryDirectory() as folder:
            for line in BENCHMARKS[name]:
                whole, _, shortening = line.format_map(places).partition(" | ")
                command = f"{whole} {shortening}" if options.quick else whole
                print(f"[{name}] {command}", flush=True)
                if not options.list and not run(command, folder):
                    failed.append(name)
    print(f"failed: {', '.join(failed)}" if failed else "none failed")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
