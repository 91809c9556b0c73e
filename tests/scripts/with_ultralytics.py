"""with_ultralytics.py FOLDER DATA: three steps of Ultralytics' trainer, on nine images."""

import sys
from pathlib import Path

import torch
from ultralytics import YOLO

folder, data = Path(sys.argv[1]), sys.argv[2]
model = YOLO("yolov8n.yaml")
# Its own checkpoints hold only an average of the weights, in half precision.
for event, name in (("on_train_start", "before.pt"), ("on_train_end", "after.pt")):
    model.add_callback(event, lambda trainer, name=name: torch.save(trainer.model.state_dict(), folder / name))
schedule = {"epochs": 1, "batch": 3, "nbs": 3, "optimizer": "SGD", "warmup_epochs": 0}
model.train(data=data, imgsz=128, workers=0, amp=False, plots=False, project=folder, name="run", **schedule)
