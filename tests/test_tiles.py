"""Training windows, and sliced evaluation and prediction, against scenes whose pixels hold their truth."""

import json

import anybatch
import numpy as np
import oracle
import pytest
import tifffile
import torch
from PIL import Image
from pycocotools import mask as coco_masks
from support import call, command, write_scenes

pytestmark = pytest.mark.filterwarnings("ignore:split-overlap", "ignore:classes-unnamed")
UNTRAINED = {"steps": 0, "batch": 4, "tile": oracle.SIDE, "eval_every": "never"}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return oracle.write(tmp_path_factory.mktemp("oracle"), range(40))


@pytest.fixture(scope="module")
def runs(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    return {
        model: anybatch.train(data, model=getattr(oracle, model), out=folder / model, **UNTRAINED)
        for model in ("Boxes", "Masks")
    }


def scores(run, *flags):
    return json.loads(call("eval", run.path, "--trust-code", "--json", *flags))


@pytest.mark.parametrize("overlap", [0.2, 0.5])
@pytest.mark.parametrize("model", ["Boxes", "Masks"])
def test_the_truth_of_each_window_merges_to_the_truth_of_the_image(runs, model, overlap):
    found = scores(runs[model], "--tile-overlap", overlap)
    assert (found["box_ap"], found.get("mask_ap")) == (1, 1 if model == "Masks" else None)


def test_the_scenes_have_the_hard_cases():
    masks = [mask for seed in range(40) for _, mask in oracle.objects_of(seed)[1]]
    assert sum(mask.any(0).sum() > oracle.SIDE and mask.any(1).sum() > oracle.SIDE for mask in masks) > 10
    assert sum(mask[:, oracle.SIDE - 1].any() and mask[:, oracle.SIDE].any() for mask in masks) > 40
    pixels = oracle.objects_of(0)[0][..., 0]
    assert ((pixels[:, 1:] != pixels[:, :-1]) & (pixels[:, 1:] > 0) & (pixels[:, :-1] > 0)).any()


def test_predict_and_the_predictor_give_each_object_once_with_its_whole_mask(data, runs, tmp_path):
    pixels, objects = oracle.objects_of(7)
    wanted = sorted(mask.tobytes() for _, mask in objects)
    assert sorted(mask.tobytes() for mask in runs["Masks"].predictor()(pixels).masks) == wanted
    results = runs["Masks"].predict(data / "val" / "7.png", out=tmp_path).results
    assert sorted(coco_masks.decode(each["segmentation"]).astype(bool).tobytes() for each in results) == wanted


def test_any_run_is_sliced_on_request_and_a_tiled_run_need_not_be(data, runs, tmp_path):
    pixels, objects = oracle.objects_of(3)
    plain = anybatch.train(data, model=oracle.Boxes, out=tmp_path, **{**UNTRAINED, "tile": None, "imgsz": 64})
    wanted = sorted(oracle.read(torch.from_numpy(pixels).permute(2, 0, 1))[0].tolist())
    assert len(wanted) == len(objects)
    assert sorted(plain.predictor()(pixels).boxes.tolist()) != wanted
    assert sorted(plain.predictor(tile=(96, 64))(pixels).boxes.tolist()) == wanted
    assert sorted(runs["Boxes"].predictor(tile="none", imgsz="native")(pixels).boxes.tolist()) == wanted


def test_only_an_evaluation_without_tiles_advises_them(runs):
    for tile, advises in [(oracle.SIDE, False), ("none", True)]:
        printed = call("eval", runs["Boxes"].path, "--trust-code", "--imgsz=64", f"--tile={tile}")
        assert "this class needs --imgsz" in printed
        assert ("or tiles" in printed) == advises


def test_a_training_window_has_the_boxes_and_masks_of_what_it_shows(tmp_path):
    data = oracle.write(tmp_path, range(40), shapes=["rectangle"])
    loader, windows = anybatch.Loader(data, tile=oracle.SIDE, masks=True, augment="flip", batch=8), []
    for batch in loader:
        for pixels, boxes, labels, masks in zip(batch.images, batch.boxes, batch.labels, batch.masks, strict=True):
            shown, classes, shown_masks = oracle.read(pixels)
            dense = masks.dense().bool()
            # Each visible piece has a label: a sliver that has none was painted over.
            assert dense.any(0).equal(shown_masks.any(0))
            for box, label, mask in zip(shown, classes, shown_masks, strict=True):
                (own,) = [index for index, each in enumerate(dense) if each.equal(mask)]
                assert labels[own] == label
                assert boxes[own].equal(box)
            windows.append(pixels.numpy().tobytes())
    area = sum(-(-(own := oracle.objects_of(seed)[0]).size // (3 * min(len(own), 64) * 64)) for seed in range(40))
    assert len(loader) == -(-area // 8)
    again = {pixels.numpy().tobytes() for batch in loader for pixels in batch.images}
    assert len(again & set(windows)) < len(windows) / 4


@pytest.mark.parametrize("augment", ["flip", {"mosaic": 0.5, "mixup": 0.5, "copy_paste": 0.5, "perspective": 0.001}])
def test_windows_are_the_same_on_any_ranks_threads_and_cache(data, augment):
    def epoch(**placement):
        loader = anybatch.Loader(data, tile=(96, 64), masks=True, augment=augment, batch=6, **placement)
        return [(batch.images, torch.cat(batch.boxes)) for batch in loader]

    halves = [epoch(rank=rank, world_size=2, workers=1, cache=False) for rank in (0, 1)]
    for whole, *parts in zip(epoch(workers=3), *halves, strict=True):
        assert all(own.equal(torch.cat(pieces)) for own, *pieces in zip(whole, *parts, strict=True))


def test_a_turned_thin_mask_is_no_sliver(tmp_path):
    for kind in ("images", "labels"):
        (tmp_path / kind).mkdir()
    Image.new("RGB", (128, 128)).save(tmp_path / "images" / "a.png")
    (tmp_path / "labels" / "a.txt").write_text("0 0.3 0.33 0.33 0.3 0.7 0.67 0.67 0.7\n")
    (batch,) = anybatch.Loader(tmp_path, tile=128, masks=True, batch=100, augment={"degrees": 60})
    assert sum(map(len, batch.boxes)) == 100
    with pytest.raises(anybatch.RefusedError, match="shuffle=True"):
        anybatch.Loader(tmp_path, tile=64, shuffle=False)


def test_the_stated_share_of_windows_holds_an_object(tmp_path):
    for kind in ("images", "labels"):
        (tmp_path / kind).mkdir()
    Image.new("RGB", (2048, 2048)).save(tmp_path / "images" / "a.png")
    (tmp_path / "labels" / "a.txt").write_text("0 0.3 0.6 0.005 0.005\n")
    counts = [len(own) for batch in anybatch.Loader(tmp_path, tile=64) for own in batch.boxes]
    assert (len(counts), np.mean(counts)) == (1024, pytest.approx(0.8, abs=0.04))


@pytest.mark.parametrize("model", ["yolov8n-seg", "ssd-mobilenet", "mask-rcnn"])
def test_built_in_models_train_and_evaluate_on_windows(model, tmp_path):
    data = write_scenes(tmp_path / "data", polygons=True)
    own = {"backbone": "resnet18"} if "rcnn" in model else {}
    run = anybatch.train(data, model=model, weights="none", tile=96, batch=2, steps=2, out=tmp_path / "run", **own)
    assert np.isfinite(run.metrics[-1]["val_loss"])


def test_a_large_tiff_is_held_once(runs, tmp_path):
    def peak(side):
        file = tmp_path / f"{side}.tif"
        tifffile.imwrite(file, np.zeros((side, side, 3), np.uint8), tile=(256, 256), compression="zlib")
        done = command("predict", runs["Boxes"].path, file, "--trust-code", "--tile=512", "--out", tmp_path / str(side))
        assert done.status == 0, done.err
        return done.peak_bytes

    assert peak(8000) - peak(2000) < 1.6 * 3 * 8000**2
