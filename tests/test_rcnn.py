"""Faster R-CNN's parts, against torchvision and against Detectron2's published layout."""

import sys

import pytest
import torch
from anybatch import RefusedError
from anybatch.models.rcnn import FasterRcnn
from anybatch.models.rcnn.anchors import anchors_of
from anybatch.models.rcnn.backbone import Bottleneck
from anybatch.models.rcnn.rpn import RpnHead
from anybatch.models.two_stage import boxes
from anybatch.models.two_stage.frozen_norm import NormedConv, freeze_norms
from anybatch.models.two_stage.sampling import Sampler
from support import randn
from test_exactness import RCNN
from torch import nn
from torchvision.models.detection._utils import BoxCoder, Matcher
from torchvision.ops import box_iou


def random_boxes(count, seed):
    corner, size = randn(2, count, 2, seed=seed).abs() * 40
    return torch.cat([corner, corner + size + 4], dim=1)


def test_matching_in_chunks_agrees_with_torchvision(monkeypatch):
    monkeypatch.setattr(boxes, "_PAIRS_AT_ONCE", 7000)
    objects, anchors = random_boxes(50, 1), random_boxes(1000, 2)
    wanted, found = (
        Matcher(0.7, 0.3, allow_low_quality_matches=True)(box_iou(objects, anchors)),
        boxes.match(objects, anchors),
    )
    positive = (found.iou >= 0.7) | found.closest
    assert torch.equal(wanted, torch.where(positive, found.owner, torch.where(found.iou < 0.3, -1, -2)))


def test_deltas_agree_with_torchvision():
    targets, references, ours, theirs = (
        random_boxes(9, 1),
        random_boxes(9, 2),
        boxes.Coder(10, 5),
        BoxCoder((10, 10, 5, 5)),
    )
    torch.testing.assert_close(ours.encode(targets, references), theirs.encode_single(targets, references))
    deltas = randn(9, 4) * 20
    torch.testing.assert_close(ours.decode(deltas, references), theirs.decode_single(deltas, references))


def test_the_head_at_sampled_anchors_is_the_dense_head():
    head, features = RpnHead().double(), randn(2, 256, 3, 4)
    images, anchors = torch.arange(72) // 36, torch.arange(72) % 36
    for sparse, dense in zip(head.at(features, images, anchors), head(features), strict=True):
        torch.testing.assert_close(sparse, dense.flatten(0, 1))


def test_anchors_are_unrounded_and_keep_their_identity_under_padding():
    narrow, wide = (anchors_of([torch.empty(1, 1, 2, columns)] * 5, 1.0, torch.float64) for columns in (2, 3))
    assert narrow.boxes[0].tolist() == pytest.approx([-22.627417, -11.313708, 22.627417, 11.313708])
    assert narrow.boxes[-2].tolist() == [64 - 256, 64 - 256, 64 + 256, 64 + 256]
    assert torch.equal(wide.boxes[torch.isin(wide.identities, narrow.identities)], narrow.boxes)


def test_sampling_is_even_and_depends_only_on_the_key():
    sampler, identities = Sampler("regions", 20, 0.25), torch.arange(100)
    positive = identities < 50
    draws = torch.stack([torch.cat(sampler.draw(positive, ~positive, identities, key)) for key in range(1000)])
    assert torch.equal(draws[7], torch.cat(sampler.draw(positive, ~positive, identities, 7)))
    times = draws.flatten().bincount()
    # Five standard deviations either side of 100 and of 300.
    assert ((times[:50] - 100).abs() < 48).all()
    assert ((times[50:] - 300).abs() < 73).all()


def test_frozen_norms_compute_as_batch_norm_in_evaluation():
    plain = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4)).double()
    for name, values in zip(("weight", "bias", "running_mean", "running_var"), randn(4, 4).abs(), strict=True):
        getattr(plain[1], name).data = values
    x, folded = randn(2, 3, 5, 5), NormedConv(3, 4, 3).double()
    wanted = plain.eval()(x)
    folded.load_state_dict({"weight": plain[0].weight} | plain[1].state_dict(prefix="norm."), strict=False)
    freeze_norms(plain)
    torch.testing.assert_close([folded(x), plain.train().double()(x)], [wanted, wanted], rtol=1e-6, atol=1e-6)


def test_state_has_detectron2s_names_and_shapes():
    network = FasterRcnn(80, "resnet50", False, **RCNN | {"freeze_at": 2}).network
    state = network.state_dict()
    for name, shape in {
        "backbone.bottom_up.stem.conv1.norm.running_var": (64,),
        "backbone.bottom_up.res3.0.shortcut.weight": (512, 256, 1, 1),
        "backbone.bottom_up.res4.5.conv3.norm.weight": (1024,),
        "backbone.fpn_lateral5.weight": (256, 2048, 1, 1),
        "backbone.fpn_output2.bias": (256,),
        "proposal_generator.rpn_head.anchor_deltas.weight": (12, 256, 1, 1),
        "roi_heads.box_head.fc1.weight": (1024, 12544),
        "roi_heads.box_predictor.cls_score.weight": (81, 1024),
        "roi_heads.box_predictor.bbox_pred.weight": (320, 1024),
    }.items():
        assert state[name].shape == shape, name
    frozen = {name.split(".")[2] for name, each in network.named_parameters() if not each.requires_grad}
    assert frozen == {"stem", "res2"}
    assert (Bottleneck(8, 16, 2).conv1.stride, Bottleneck(8, 16, 2).conv2.stride) == ((2, 2), (1, 1))


@pytest.mark.parametrize("name", ["resnet999", "vit_tiny_patch16_224"])
def test_an_unfit_backbone_is_refused(name):
    with pytest.raises(RefusedError, match="a convolutional timm model such as"):
        FasterRcnn(2, name, False, **RCNN)


@pytest.mark.parametrize("error", ["AttributeError", "ImportError"])
def test_a_timm_that_fails_to_import_is_not_blamed_on_the_backbone(tmp_path, monkeypatch, error):
    (tmp_path / "timm.py").write_text(f"raise {error}('torch.jit has no interface')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "timm", raising=False)
    with pytest.raises(RefusedError, match=r"cannot be imported with PyTorch .*no interface.*--upgrade timm"):
        FasterRcnn(2, "resnet18", False, **RCNN)
