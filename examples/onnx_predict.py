"""Finds objects with an ONNX file from `anybatch export`, and with nothing else of anybatch.

    python onnx_predict.py MODEL.onnx IMAGE

It needs NumPy, OpenCV and onnxruntime. All that it must know of the model is in the file's metadata.
"""

from __future__ import annotations

import json
import sys
from typing import Any

import cv2
import numpy as np
import onnxruntime


def preprocess(rgb: np.ndarray, canvas: np.ndarray, about: dict[str, Any]) -> tuple[np.ndarray, ...]:
    """The input tensor, and the scale and padding that lead there. `canvas` is the input's width and height."""
    source = np.array(rgb.shape[1::-1])
    fitted = np.floor(source * min(about["fit"] / source) + 0.5).clip(1).astype(int)
    size = canvas if about["resize"] == "stretch" else fitted
    left, top = padding = (canvas - size) // 2 if about["resize"] == "letterbox" else np.zeros(2, int)
    pixels = np.full((canvas[1], canvas[0], 3), about["pad_value"], np.float32)
    pixels[top : top + size[1], left : left + size[0]] = cv2.resize(rgb, size.tolist(), interpolation=cv2.INTER_LINEAR)
    return ((pixels - about["mean"]) / about["std"]).transpose(2, 0, 1)[None], size / source, padding


def decode(outputs: list[np.ndarray], canvas: np.ndarray, about: dict[str, Any]) -> tuple[np.ndarray, ...]:
    """The first image's corners in the input's pixels, with their scores and classes."""
    classes = len(about["classes"])
    if about["outputs"] == "detections":
        return outputs[0], outputs[1], outputs[2]
    if about["outputs"] == "yolo-nms-free":
        return outputs[0][0, :, :4], outputs[0][0, :, 4], outputs[0][0, :, 5].astype(int)
    if about["outputs"] == "yolo":
        centre, size, scores, _ = np.split(outputs[0][0].T, [2, 4, 4 + classes], axis=1)
        boxes = np.hstack([centre - size / 2, centre + size / 2])
    elif about["outputs"] == "ssd":
        boxes, scores = outputs[1][0] * np.tile(canvas, 2), outputs[0][0, :, 1:]
    else:
        boxes, scores = (each.reshape(-1, *each.shape[-2:])[0] for each in outputs[:2])
    if about["best_class_only"]:
        return boxes, scores.max(axis=1), scores.argmax(axis=1)
    return boxes.repeat(classes, axis=0), scores.flatten(), np.tile(np.arange(classes), len(boxes))


def detect(session: onnxruntime.InferenceSession, rgb: np.ndarray, conf: float | None = None) -> list[dict[str, Any]]:
    """Best first, in the image's own pixels."""
    about, (wanted,) = json.loads(session.get_modelmeta().custom_metadata_map["anybatch"]), session.get_inputs()
    canvas, conf = np.array(wanted.shape[:1:-1]), about["conf"] if conf is None else conf
    tensor, scale, padding = preprocess(rgb, canvas, about)
    # A file with a fixed batch takes no fewer images.
    tensor = tensor.repeat(wanted.shape[0] if isinstance(wanted.shape[0], int) else 1, axis=0)
    boxes, scores, labels = decode(session.run(None, {wanted.name: tensor}), canvas, about)
    kept = np.argsort(-scores)[: (scores > conf).sum()]
    if about["nms_iou"] is not None:
        xywh = np.hstack([boxes[kept, :2], boxes[kept, 2:] - boxes[kept, :2]])
        kept = kept[list(cv2.dnn.NMSBoxesBatched(xywh, scores[kept], labels[kept], conf, about["nms_iou"]))]
    boxes = ((boxes - np.tile(padding, 2)) / np.tile(scale, 2)).clip(0, np.tile(rgb.shape[1::-1], 2))
    # A box that lies in the padding has no area left.
    kept = kept[(boxes[kept, 2:] > boxes[kept, :2]).all(axis=1)]
    return [
        {"name": about["classes"][labels[each]], "score": float(scores[each]), "box": boxes[each].tolist()}
        for each in kept[: about["max_det"]]
    ]


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    if (bgr := cv2.imread(sys.argv[2])) is None:
        sys.exit(f"{sys.argv[2]} cannot be read as an image")
    for found in detect(onnxruntime.InferenceSession(sys.argv[1]), cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB)):
        print(json.dumps(found))
