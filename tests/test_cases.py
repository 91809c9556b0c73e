"""The small inputs of `shared/cases`, with the results of their `EXPECT.md`."""

import json

import anybatch
import pytest
from support import call, real_data

BOX = [20, 15, 40, 30]
CAT, SHIP = [("cat", BOX)], [("ship", BOX)]
# Each image's objects by split, and words of a warning.
READ = {
    "coco-images-in-two-places": ({"train": [CAT], "val": [CAT] * 2}, "images/b.png"),
    "createml": ({"train": [CAT], "val": [CAT]}, None),
    "csv-makesense": ({"train": [CAT, [("dog", BOX)]]}, None),
    "dota": ({"train": [SHIP] * 2}, "rotated box"),
    "jpeg-no-end-marker": ({"train": [CAT] * 2}, "end marker"),
    "kitti": ({"train": [[("Car", BOX)]] * 2}, "3D box"),
    "label-studio-encoded-path": ({"train": [CAT] * 2}, "images/a.png"),
    "label-studio-json": ({"train": [CAT]}, None),
    "labelme": ({"train": [[*CAT, ("dog", [5, 2, 10, 10])]] * 2}, None),
    "mask-folder": ({"train": [[("object", BOX)]] * 2}, None),
    "tiff-4band": ({"train": [CAT] * 2}, "2 images: this one has 4 bands, and only the first 3"),
    "tiff-5band": ({"train": [CAT] * 2}, "has 5 bands"),
    "tiff-bands-as-pages": ({"train": [CAT] * 2, "val": [CAT] * 2}, "`channels: 5`"),
    "tiff-float": ({"train": [CAT] * 2}, "with the levels 0:1"),
    "twelve-bit-png": ({"train": [CAT] * 2}, "none is above 4095"),
    "via": ({split: [[*CAT, ("dog", [5, 5, 10, 10])]] for split in ("train", "val")}, None),
    "visdrone": ({"train": [[("car", BOX)]], "val": [[("car", BOX)]]}, None),
    "voc-ampersand": ({"train": [CAT] * 2}, None),
    "voc-images-folder/data/JPEGImages": ({"train": [CAT] * 8}, "Annotations"),
    "voc-robndbox": ({"train": [SHIP] * 2}, "rotated box"),
    "yolo-conf-column": ({"train": [CAT], "val": [CAT]}, "score"),
    "yolo-masks-folder": ({"train": [CAT] * 2}, "left out"),
    "yolo-name-as-class": ({"train": [CAT], "val": [CAT]}, None),
    "yolo-names-with-gaps": ({split: [[*CAT, ("dog", [10, 7.5, 20, 15])]] for split in ("train", "val")}, None),
    "yolo-path-under-datasets": ({"train": [CAT], "val": [CAT]}, "datasets/pets"),
    "yolo-stray-image-folder": ({"train": [CAT], "val": [CAT]}, "2 images and no label files, so it is left out"),
    "yolo-yaml-no-valid-folder": ({"train": [CAT] * 2}, "../valid/images"),
}
REFUSED = {
    "avif": "AVIF.*mogrify",
    "heic": "HEIC.*mogrify",
    "yaml-name-null": "class 1 has no name.*quotes",
    "yaml-names-no-space": r"data\.yaml:4.*a space after each colon",
    "yolo-face-minus-one": "seems to be a box with keypoints",
    "yolo-pose-xy-undeclared": "seems to be a box with keypoints",
}


def case(name):
    return real_data(f"../cases/{name if '/' in name else f'{name}/data'}").resolve()


def objects_in(file):
    coco = json.loads(file.read_text())
    names, images = {each["id"]: each["name"] for each in coco["categories"]}, [[] for _ in coco["images"]]
    for each in (each for each in coco["annotations"] if not each["iscrowd"]):
        images[each["image_id"] - 1].append((names[each["category_id"]], [round(side, 2) for side in each["bbox"]]))
    return images


@pytest.mark.parametrize("name", READ)
def test_it_is_read(name, tmp_path):
    objects, words = READ[name]
    call("convert", case(name), "--out", tmp_path)
    assert {file.stem: objects_in(file) for file in tmp_path.glob("*.json")} == objects
    findings = json.loads(call("check", case(name), "--json"))["findings"]
    assert words is None or any(words in finding["message"] for finding in findings), findings


@pytest.mark.parametrize("name", REFUSED)
def test_it_is_refused_with_its_cause(name):
    with pytest.raises(anybatch.RefusedError, match=REFUSED[name]):
        call("check", case(name))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "options", "pixel", "tolerance"),
    [
        *((f"tiff-{name}", {}, [220, 180, 40], 0) for name in ("3band-minisblack", "5band", "bigtiff", "planar-tiled")),
        ("tiff-jpeg", {}, [220, 180, 40], 4),
        ("twelve-bit-png", {"levels": "auto"}, [219] * 3, 0),
        ("tiff-float", {"levels": (0, 74)}, [128] * 3, 0),
    ],
)
def test_the_object_has_its_colour(name, options, pixel, tolerance):
    batch = next(iter(anybatch.Loader(case(name), batch=1, **options)))
    assert batch.images[0, :, 30, 40].tolist() == pytest.approx(pixel, abs=tolerance)


def test_crowds_alone_are_refused_until_the_recipe_trains_on_them(tmp_path):
    data, recipe = case("coco-all-crowd"), {"model": "ssd-mobilenet", "weights": "none", "imgsz": 64, "batch": 2}
    assert "all 2 objects of train are marked as crowds" in call("check", data)
    with pytest.raises(anybatch.RefusedError, match="--train-on crowds"):
        anybatch.train(data, steps=1, out=tmp_path / "run", **recipe)
    run = anybatch.train(data, steps=1, out=tmp_path / "run", train_on="crowds", **recipe)
    assert run.metrics[0]["box_loss"] > 0
    assert json.loads(call("eval", run.path, "--json"))["box_ap"] is not None
    assert next(iter(anybatch.Loader(data, batch=1, train_on="crowds"))).boxes[0].tolist() == [[20, 15, 60, 45]]
