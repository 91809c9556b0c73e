"""The reference step of each model family: plain PyTorch on a whole group, with no code of anybatch's step."""

import torch
from anybatch.models.ssd import priors as ssd
from torch.nn import functional as F
from torchvision.ops import box_convert


def yolo_loss(detector, images, targets):
    """Ultralytics' own model and loss, which it multiplies by the number of images."""
    height, width = images.shape[2:]
    boxes = box_convert(torch.cat([each.boxes for each in targets]), "xyxy", "cxcywh")
    batch = {
        "img": images / 255,
        "batch_idx": torch.tensor([at for at, each in enumerate(targets) for _ in each.labels], dtype=images.dtype),
        "cls": torch.cat([each.labels for each in targets]).to(images.dtype)[:, None],
        "bboxes": boxes / boxes.new_tensor([width, height, width, height]),
    }
    return detector.network(batch)[0].sum() / len(images)


def _ssd_iou(box, corners):
    sides = (torch.minimum(box[2:], corners[:, 2:]) - torch.maximum(box[:2], corners[:, :2])).clamp(min=0)
    areas = (corners[:, 2:] - corners[:, :2]).prod(1) + (box[2:] - box[:2]).prod()
    return sides.prod(1) / (areas - sides.prod(1) + 1e-5)


NEGATIVES_PER_POSITIVE = 3


def ssd_loss(detector, images, targets):
    """The multibox loss as the SSD paper gives it, an image and an object at a time."""
    height, width = images.shape[2:]
    all_logits, all_offsets = (each.to(images.dtype) for each in detector.network((images - 127) / 128))
    priors = ssd.priors(width, height, images.dtype, images.device)
    total, positives = all_logits.sum() * 0 + all_offsets.sum() * 0, 0
    for logits, offsets, target in zip(all_logits, all_offsets, targets, strict=True):
        if len(target.boxes) == 0:
            continue
        boxes = target.boxes / target.boxes.new_tensor([width, height, width, height])
        overlaps = torch.stack([_ssd_iou(box, box_convert(priors, "cxcywh", "xyxy")) for box in boxes])
        best, owner = overlaps.max(0)
        for index, row in enumerate(overlaps):
            best[row.argmax()], owner[row.argmax()] = 2, index
        positive = best >= 0.5
        matched, own = box_convert(boxes[owner[positive]], "xyxy", "cxcywh"), priors[positive]
        wanted = torch.cat(
            [(matched[:, :2] - own[:, :2]) / own[:, 2:] * 10, (matched[:, 2:] / own[:, 2:]).log() * 5], 1
        )
        background = -logits[~positive].log_softmax(1)[:, 0]
        total = total + F.smooth_l1_loss(offsets[positive], wanted, reduction="sum")
        total = total + F.cross_entropy(logits[positive], target.labels[owner[positive]] + 1, reduction="sum")
        total = total + background.topk(min(NEGATIVES_PER_POSITIVE * int(positive.sum()), len(background))).values.sum()
        positives += int(positive.sum())
    return total / max(positives, 1)


def rcnn_loss(detector, images, targets):
    """The model's own loss. `test_rcnn.py` checks its parts against torchvision."""
    return sum(term.total / max(term.count, 1) for term in detector.loss(images.clone(), targets).values())
