"""Masks against pycocotools, from the file to a mask head's targets."""

import contextlib
import io
import json
import random

import anybatch
import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from support import real_data
from torch.nn import functional as F

pytestmark = pytest.mark.filterwarnings("ignore:(box-|mask-|__array__)")


def assert_as_pycocotools(json_file, **options):
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO(json_file)
    loader, compared = anybatch.Loader(json_file, batch=2, masks=True, shuffle=False, **options), 0
    for batch in loader:
        for index, masks, (width, height) in zip(batch.indices, batch.masks, batch.sizes, strict=True):
            objects = [each for each in truth.imgToAnns[truth.dataset["images"][index]["id"]] if not each["iscrowd"]]
            for found, wanted in zip(masks.dense().numpy(), map(truth.annToMask, objects), strict=True):
                assert np.array_equal(found[:height, :width], wanted[:, ::-1] if options else wanted)
                assert found.sum() == wanted.sum()
            compared += len(objects)
    return compared


def write_coco(folder, segmentations, size=(61, 47)):
    Image.new("RGB", size).save(folder / "a.png")
    objects = [
        {"id": number, "image_id": 1, "category_id": 1, "bbox": [0, 0, *size], "iscrowd": 0, "segmentation": each}
        for number, each in enumerate(segmentations, 1)
    ]
    images = [{"id": 1, "file_name": "a.png", "width": size[0], "height": size[1]}]
    contents = {"images": images, "categories": [{"id": 1, "name": "a"}], "annotations": objects}
    (folder / "labels.json").write_text(json.dumps(contents))
    return folder / "labels.json"


@pytest.mark.parametrize("options", [{}, {"augment": {"flip": 1.0}}])
def test_real_polygons(options):
    assert assert_as_pycocotools(real_data("coco-tiny") / "annotations" / "instances_train2017.json", **options) == 465


def test_random_polygons_with_ties_crossings_and_overhangs(tmp_path):
    chance = random.Random(0)

    def ring():
        digits, reach = chance.choice([0, 1, 1, 2, 9]), chance.choice([0, 0, 5, 300])
        return [round(chance.uniform(-reach, 61 + reach), digits) for _ in range(2 * chance.randint(3, 9))]

    polygons = [[ring() for _ in range(chance.randint(1, 3))] for _ in range(3000)]
    assert assert_as_pycocotools(write_coco(tmp_path, polygons)) == 3000


def test_both_forms_of_rle(tmp_path):
    generator, forms = np.random.default_rng(0), []
    for density in (0, 0.002, 0.05, 0.5, 0.99, 1):
        dense = generator.random((47, 61)) < density
        compressed = coco_mask.encode(np.asfortranarray(dense, np.uint8))
        changes = np.flatnonzero(np.diff(dense.T.ravel(), prepend=False))
        forms.append({"size": [47, 61], "counts": compressed["counts"].decode()})
        forms.append({"size": [47, 61], "counts": np.diff([0, *changes, dense.size]).tolist()})
    assert assert_as_pycocotools(write_coco(tmp_path, forms)) == 12


RINGS = [[5.0, 4, 50, 9, 30, 20, 44, 40, 8, 33], [52, 30, 58, 30, 58, 44]]
# No corner lands on a tie of the rasteriser, where the last bit of a product would decide.
REGIONS = torch.tensor([[4.9, 4.1, 58.3, 44.2], [10.3, 7.7, 33.1, 41.9], [25.5, 15.2, 36.0, 24.4]], dtype=torch.float64)


def test_polygon_targets_are_rasterised_in_their_regions(tmp_path):
    (batch,) = anybatch.Loader(write_coco(tmp_path, [RINGS]), batch=1, masks=True)
    for region, found in zip(REGIONS.numpy(), batch.masks[0].crop(REGIONS, 28, torch.zeros(3, dtype=int)), strict=True):
        rings = [((np.reshape(ring, (-1, 2)) - region[:2]) * 28 / (region[2:] - region[:2])).ravel() for ring in RINGS]
        assert np.array_equal(found, coco_mask.decode(coco_mask.merge(coco_mask.frPyObjects(rings, 28, 28))))
    assert [ring.flatten().tolist() for ring in batch.masks[0].polygons(0)] == RINGS


def test_pixel_targets_are_interpolated_in_their_regions(tmp_path):
    from torchvision.ops import roi_align

    rle = coco_mask.merge(coco_mask.frPyObjects(RINGS, 47, 61))
    (batch,) = anybatch.Loader(write_coco(tmp_path, [rle | {"counts": rle["counts"].decode()}]), batch=1, masks=True)
    dense = torch.from_numpy(coco_mask.decode(rle)).double()
    levels = roi_align(dense[None, None], F.pad(REGIONS, (1, 0)), 28, sampling_ratio=1, aligned=True)[:, 0]
    found, decided = batch.masks[0].crop(REGIONS, 28, torch.zeros(3, dtype=int)), (levels - 0.5).abs() > 1e-9
    assert torch.equal(found[decided].bool(), levels[decided] > 0.5)
    assert batch.masks[0].polygons(0) is None


def test_png_masks_of_real_records():
    """Each mask is found in the shard's bytes by PNG's own signature, and decoded by Pillow."""
    folder = real_data("tfrecord-masks")
    pngs = (folder / "train_data-00000-of-00001").read_bytes().split(b"\x89PNG")[1:]
    with pytest.warns(UserWarning, match="class-renamed"):
        loader = anybatch.Loader(folder, batch=1, masks=True, shuffle=False)
    found = [mask for batch in loader for mask in batch.masks[0].dense()]
    assert len(found) == 49
    for mask, png in zip(found, pngs, strict=True):
        assert np.array_equal(mask, np.asarray(Image.open(io.BytesIO(b"\x89PNG" + png))) > 0)


@pytest.mark.filterwarnings("ignore:class-")
@pytest.mark.parametrize("name", ["coco-tiny", "tfrecord-masks"])
@pytest.mark.parametrize("augment", [{"flip": 1.0}, {"mosaic": 1.0, "degrees": 30.0, "scale": 0.5}])
def test_samples_are_the_dense_masks_interpolated(name, augment):
    loader = anybatch.Loader(real_data(name), batch=4, imgsz=200, masks=True, augment=augment)
    torch.manual_seed(0)
    fractions = 0
    for masks in next(iter(loader)).masks:
        objects = torch.arange(len(masks)).flip(0)
        dense = masks.dense(objects).double()
        columns, rows = (torch.rand(len(masks), count, dtype=torch.float64) * 2.2 - 1.1 for count in (31, 23))
        grid = torch.stack(torch.broadcast_tensors(columns[:, None], rows[:, :, None]), dim=3)
        found = masks.sample((columns + 1) / 2 * (dense.shape[2] - 1), (rows + 1) / 2 * (dense.shape[1] - 1), objects)
        torch.testing.assert_close(found, F.grid_sample(dense[:, None], grid, align_corners=True)[:, 0])
        fractions += ((found > 0.01) & (found < 0.99)).sum()
    assert fractions > 10
