"""with_detectron2.py FOLDER COCO [KEY VALUE]...: DefaultTrainer on Faster R-CNN R50-FPN, from random weights."""

import sys

from detectron2 import model_zoo
from detectron2.config import get_cfg
from detectron2.data.datasets import register_coco_instances
from detectron2.engine import DefaultTrainer

folder, coco, *overrides = sys.argv[1:]
register_coco_instances("photos", {}, f"{coco}/annotations/instances_train2017.json", f"{coco}/train2017")
cfg = get_cfg()
cfg.merge_from_file(model_zoo.get_config_file("COCO-Detection/faster_rcnn_R_50_FPN_3x.yaml"))
cfg.DATASETS.TRAIN, cfg.DATASETS.TEST = ("photos",), ()
cfg.DATALOADER.NUM_WORKERS = 0
cfg.MODEL.DEVICE, cfg.MODEL.WEIGHTS = "cpu", ""
# The zoo's weights expect pixels that are not scaled. Random weights need them scaled.
cfg.MODEL.PIXEL_STD = [57.375, 57.12, 58.395]
cfg.MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE = 128
cfg.SOLVER.IMS_PER_BATCH, cfg.SOLVER.MAX_ITER, cfg.SOLVER.BASE_LR, cfg.SOLVER.STEPS = 28, 1, 0.00025, ()
cfg.OUTPUT_DIR, cfg.SEED = folder, 0
cfg.merge_from_list(overrides)
trainer = DefaultTrainer(cfg)
trainer.resume_or_load(resume=False)
trainer.train()
