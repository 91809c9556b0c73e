"""Detectron2's half of test_detectron2.py and test_stored_detections.py, run by a Python that has it:
detectron2_side.py JOB FOLDER [ARGUMENT...].

FOLDER/inputs.pt has the images and their objects. The answer is FOLDER/answer.pt.
"""

import pickle
import sys
from pathlib import Path

import numpy as np
import torch
from detectron2 import model_zoo
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import get_cfg
from detectron2.data import MetadataCatalog
from detectron2.data.detection_utils import read_image
from detectron2.engine import DefaultPredictor
from detectron2.layers import FrozenBatchNorm2d
from detectron2.modeling import build_model
from detectron2.modeling.proposal_generator import rpn
from detectron2.modeling.roi_heads import roi_heads
from detectron2.structures import Boxes, Instances, PolygonMasks
from detectron2.utils.events import EventStorage
from pycocotools import mask as rle

ZOO = {
    "faster-rcnn": "COCO-Detection/faster_rcnn_R_50_FPN_3x.yaml",
    "mask-rcnn": "COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_3x.yaml",
}


def first_of_each_kind(labels, regions, positive_fraction, background):
    positives = ((labels != -1) & (labels != background)).nonzero()[:, 0][: int(regions * positive_fraction)]
    negatives = (labels == background).nonzero()[:, 0]
    return positives, negatives[:: max(len(negatives) // regions, 1)][: regions - len(positives)]


def example_of(image, objects):
    truth = Instances(tuple(image.shape[1:]), gt_boxes=Boxes(objects["boxes"]), gt_classes=objects["labels"])
    truth.gt_masks = PolygonMasks([[np.array(ring) for ring in rings] for rings in objects["polygons"]])
    return {"image": image.flip(0), "instances": truth}


def answer_of(model, inputs):
    batch = list(map(example_of, inputs["images"], inputs["objects"]))
    with torch.no_grad():
        found = model.eval().inference(batch, do_postprocess=False)
    rpn.subsample_labels = roi_heads.subsample_labels = first_of_each_kind
    with EventStorage():
        losses = model.train()(batch)
    sum(losses.values()).backward()
    return {
        "detections": [
            [
                each.pred_boxes.tensor,
                each.scores,
                each.pred_classes,
                each.pred_masks[:, 0] if each.has("pred_masks") else torch.empty(0, 0, 0),
            ]
            for each in found
        ],
        "losses": {name: each.item() for name, each in losses.items()},
        "gradients": {name: each.grad for name, each in model.named_parameters() if each.grad is not None},
    }


def config_of(path):
    config = get_cfg()
    config.merge_from_file(str(path))
    config.MODEL.DEVICE = "cpu"
    return config


def zoo_config(model, classes):
    config = config_of(model_zoo.get_config_file(ZOO[model]))
    config.MODEL.ROI_HEADS.NUM_CLASSES = int(classes)
    return config


def zoo_model():
    return build_model(zoo_config("mask-rcnn", 80))


def theirs(folder):
    """The zoo's Mask R-CNN with random weights, saved in both of Detectron2's ways."""
    model = zoo_model()
    with torch.no_grad():
        for name, layer in model.named_modules():
            if isinstance(layer, FrozenBatchNorm2d):
                layer.weight.uniform_(0.8, 1.2).mul_(0.25 if "conv3" in name else 1)
                layer.running_var.uniform_(0.5, 1.5).mul_(3000 if "stem" in name else 1)
                layer.bias.normal_(std=0.1)
                layer.running_mean.normal_(std=0.1)
            elif name.endswith(("cls_score", "bbox_pred", "mask_head.predictor")):
                layer.weight.normal_(std=0.05 if name.endswith("bbox_pred") else 0.15)
    DetectionCheckpointer(model, str(folder), optimizer=torch.optim.SGD(model.parameters(), 0.1)).save("model_final")
    arrays = {name: each.numpy() for name, each in model.state_dict().items()}
    (folder / "zoo.pkl").write_bytes(pickle.dumps({"model": arrays, "__author__": "Detectron2 Model Zoo"}, 2))
    classes = MetadataCatalog.get("coco_2017_train").thing_classes
    return answer_of(model, torch.load(folder / "inputs.pt")) | {"classes": classes}


def ours(folder, config):
    """An export, loaded by its own config."""
    model = DefaultPredictor(config_of(config)).model
    return answer_of(model, torch.load(folder / "inputs.pt"))


def backbone(folder):
    """What Detectron2 takes from a file with Caffe2's names."""
    DetectionCheckpointer(model := zoo_model()).load(str(folder / "R-50.pkl"))
    return dict(model.backbone.bottom_up.state_dict())


def layout(_, model, classes):
    """The names and shapes in a checkpoint."""
    return [[name, list(each.shape)] for name, each in build_model(zoo_config(model, classes)).state_dict().items()]


def detections(_, model, classes, weights, picture, proposals, most):
    """What its own predictor finds, in a picture that is not scaled."""
    config = zoo_config(model, classes)
    config.merge_from_list(["MODEL.WEIGHTS", weights, "INPUT.MIN_SIZE_TEST", 0])
    config.MODEL.RPN.POST_NMS_TOPK_TEST, config.TEST.DETECTIONS_PER_IMAGE = int(proposals), int(most)
    found = DefaultPredictor(config)(read_image(picture, "BGR"))["instances"]
    fields = found.pred_classes.tolist(), found.scores.tolist(), found.pred_boxes.tensor.tolist()
    rows = [{"class": label, "score": score, "box": box} for label, score, box in zip(*fields, strict=True)]
    for index, mask in enumerate(found.pred_masks if found.has("pred_masks") else []):
        rows[index]["mask"] = rle.encode(np.asfortranarray(mask.numpy(), np.uint8))["counts"].decode()
    return rows


if __name__ == "__main__":
    torch.manual_seed(0)
    job, folder, *rest = sys.argv[1:]
    jobs = {each.__name__: each for each in (theirs, ours, backbone, layout, detections)}
    answer = jobs[job](Path(folder), *rest)
    torch.save(answer, Path(folder) / "answer.pt")
