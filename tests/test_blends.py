"""Mixup, copy-paste and perspective, against scenes whose pixels hold their truth."""

import anybatch
import oracle
import pytest
import torch

pytestmark = pytest.mark.filterwarnings("ignore:split-overlap")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return oracle.write(tmp_path_factory.mktemp("oracle"), range(8))


def batch_of(data, **augment):
    (batch,) = anybatch.Loader(data, batch=8, masks=True, shuffle=False, augment=augment, imgsz=(288, 288))
    return batch


def union_iou(pixels, masks, least_blue):
    shown, labelled = pixels[2] > least_blue, masks.dense().bool().any(0)
    return (shown & labelled).sum() / (shown | labelled).sum()


def test_pasted_objects_have_labels_and_masks(data):
    plain, pasted = batch_of(data), batch_of(data, copy_paste=1)
    assert sum(map(len, pasted.labels)) > 1.3 * sum(map(len, plain.labels))
    for pixels, masks in zip(pasted.images, pasted.masks, strict=True):
        assert union_iou(pixels, masks, 128) > 0.95


def test_mixup_has_the_objects_and_half_the_pixels_of_two_images(data):
    plain, mixed = batch_of(data), batch_of(data, mixup=1)
    for pixels, boxes, own, own_boxes in zip(mixed.images, mixed.boxes, plain.images, plain.boxes, strict=True):
        (other,) = [each for each in range(8) if boxes.equal(torch.cat([own_boxes, plain.boxes[each]]))]
        blends = [torch.lerp(own.float(), plain.images[other].float(), share) for share in torch.arange(64, 193) / 256]
        assert min((pixels - blend).abs().max() for blend in blends) <= 1


def test_masks_and_boxes_follow_a_perspective(data):
    plain, warped = batch_of(data), batch_of(data, perspective=0.001)
    for pixels, masks, boxes, before in zip(warped.images, warped.masks, warped.boxes, plain.masks, strict=True):
        assert union_iou(pixels, masks, 128) > 0.95 > union_iou(pixels, before, 128)
        for (left, top, right, bottom), mask in zip(boxes.round().long().tolist(), masks.dense(), strict=True):
            assert mask[top:bottom, left:right].sum() >= 0.9 * mask.sum()
