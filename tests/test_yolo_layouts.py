"""YOLO's layouts: the built-in names, a user's YAML and a checkpoint, from the command to the exports."""

import contextlib
import io
import re
from pathlib import Path

import anybatch
import numpy as np
import pytest
import tomllib
import torch
from anybatch import RefusedError, models
from anybatch._ultralytics import ultralytics
from anybatch.models.loading import load
from anybatch.models.yolo import layouts
from anybatch.step.core import private
from PIL import Image
from pycocotools import mask as coco_masks
from safetensors.torch import load_file
from stored_values import losses_of
from support import write_scenes
from test_export import session_of
from trained import pictures, recipe_for, trained

THEIRS = Path(ultralytics("cfg").__file__).parent / "models"
NAMES = [name for name, spec in models.built_in().items() if "yolo" in spec["entry"]]
SMALL = {"imgsz": 64, "batch": 2, "eval_every": "never"}
OWN = """# größer
activation: nn.LeakyReLU(0.1)
nc: 80
backbone:
  - [-1, 1, Conv, [8, 3, 2]]
  - [-1, 1, Conv, [8, 3, 2]]
  - [-1, 1, Conv, [16, 3, 2]]
  - [-1, 2, C2f, [16, True]]
head:
  - [-1, 1, nn.Upsample, [None, 2, "nearest"]]
  - [[4, 3], 1, Detect, [nc]]
"""


def yolo_recipe(name, **changes):
    return recipe_for("yolov8n", **changes) | {"model": name}


def test_every_detection_and_segmentation_layout_has_a_name():
    def sized(layout):
        return str(
            [layout["backbone"], layout["head"], layout.get("scale") if len(layout.get("scales", "")) > 1 else ""]
        )

    wanted = set()
    for file in THEIRS.glob("*/*.yaml"):
        layout = ultralytics("utils").YAML.load(file)
        if layout["head"][-1][2] in ("Detect", "v10Detect", "Segment", "Segment26"):
            wanted |= {sized(layout | {"scale": scale}) for scale in layout.get("scales", [""])}
        else:
            with pytest.raises(ValueError, match="anybatch trains YOLO's detectors and instance segmenters"):
                layouts.network(layout, 2)
    assert {sized(layouts.built_in(name)) for name in NAMES} == wanted


@pytest.mark.parametrize("name", [name for name in NAMES if re.search(r"\d[nt](?![a-tv-z])|tiny|9c-seg", name)])
def test_a_spec_describes_its_network(name):
    spec, model = models.built_in()[name], models.build(yolo_recipe(name))
    assert spec["input"]["stride"] == model.network.stride.max()
    assert (spec["task"] == "instance-segmentation") == hasattr(model.network.model[-1], "proto")
    assert (model._loss_fault, model.assumptions()) == (None, [])
    for weights in spec["weights"]:
        assert weights["url"].rpartition("/")[2] in ultralytics("utils.downloads").GITHUB_ASSETS_NAMES


@pytest.mark.parametrize("name", ["yolo11n", "yolo12n"])
def test_attention_makes_no_table_of_all_pairs_of_cells(name):
    network, largest = models.build(yolo_recipe(name)).network, []
    layer = next(each for each in network.modules() if hasattr(each, "qkv"))

    def note(operation, args, kwargs):
        result = operation(*args, **kwargs)
        largest.extend(each.numel() for each in private.flatten(result)[0] if isinstance(each, torch.Tensor))
        return result

    with private.Intercept(note):
        layer(torch.rand(1, layer.qkv.conv.in_channels, 64, 64)).sum().backward()
    assert max(largest) == layer.qkv.conv.out_channels * 64 * 64


@pytest.mark.parametrize(("name", "base"), [("yolo26n-p2", "yolo26n"), ("yolo12n-seg", "yolo12n")])
def test_a_variant_starts_from_its_base_models_weights(name, base, tmp_path):
    torch.save(stored := models.build(yolo_recipe(base)).network.state_dict(), tmp_path / "base.pt")
    load(model := models.build(yolo_recipe(name)), str(tmp_path / "base.pt"), list("abc"))
    assert model.network.model[8].cv1.conv.weight.equal(stored["model.8.cv1.conv.weight"])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_run_of_an_own_layout_outlives_the_file(encoding, scenes, tmp_path):
    (file := tmp_path / "own.yaml").write_text(OWN, encoding, newline="\r\n")
    run = anybatch.train(scenes, model=file, steps=1, out=tmp_path / "run", **SMALL)
    assert tomllib.loads((run.path / "recipe.toml").read_text())["architecture"]["stride"] == 8
    file.unlink()
    anybatch.train(run.path, resume=True, steps=2)
    assert isinstance(ultralytics("models").YOLO(run.export("ultralytics")).model.model[0].act, torch.nn.LeakyReLU)
    assert isinstance(ultralytics("nn.modules").Conv.default_act, torch.nn.SiLU)


def test_a_checkpoint_brings_its_layout_and_weights(scenes, tmp_path):
    (tmp_path / "own.yaml").write_text(OWN)
    theirs = ultralytics("nn.tasks").DetectionModel(str(tmp_path / "own.yaml"), nc=3, verbose=False)
    theirs.names = dict(enumerate(["blue", "green", "red"]))
    torch.save({"model": None, "ema": theirs}, tmp_path / "best.pt")
    ours = load_file(anybatch.train(scenes, model=tmp_path / "best.pt", steps=0, out=tmp_path / "run", **SMALL).last)
    for key, tensor in theirs.state_dict().items():
        assert ours[key].equal(tensor if tensor.shape == ours[key].shape else tensor[[2, 1]]), key


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("nn.LeakyReLU(0.1)", "open('RAN', 'w')", "`activation` is"),
        ("nn.LeakyReLU(0.1)", "nn.LeakyReLU(open('RAN', 'w'))", "`activation` is"),
        ("nn.LeakyReLU(0.1)", "!!python/object/apply:open [RAN, w]", "line 2: .*correct the YAML"),
        ('nn.Upsample, [None, 2, "nearest"]', "torch_safe_load, [RAN]", "layer 4 is `torch_safe_load`"),
        ('nn.Upsample, [None, 2, "nearest"]', "DetectionModel, [other.yaml]", "layer 4 is `DetectionModel`"),
        ("[16, True]", "[16, ast]", "the argument `ast`"),
        ("-1, 2, C2f", "-1, 1000000, C2f", "the limit is 100"),
        ("nc: 80", "depth_multiple: 1000000.0", "the limit is 100"),
        ("[[4, 3], 1", "[[4, 9], 1", "Ultralytics cannot build it"),
        ("Detect, [nc]", "Pose, [nc, [17, 3]]", "a pose model"),
        ("Detect, [nc]", "OBB, [nc, 1]", "oriented boxes"),
        ("backbone:", "train:", "describes a dataset"),
        ("backbone:", "backbone: &all\n  - *all", "contains itself"),
    ],
)
def test_a_layout_is_data(old, new, words, scenes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("own.yaml").write_text(OWN.replace(old, new))
    with pytest.raises(RefusedError, match=f"own.yaml: .*{words}"):
        anybatch.train(scenes, model="own.yaml", steps=1, **SMALL)
    assert [each.name for each in tmp_path.iterdir()] == ["own.yaml"]


def test_a_size_comes_from_the_files_name(tmp_path):
    (tmp_path / "yolo11-own.yaml").write_bytes((THEIRS / "11" / "yolo11.yaml").read_bytes())
    (tmp_path / "yolo11-1280x720.yaml").write_bytes((THEIRS / "11" / "yolo11.yaml").read_bytes())
    for name, width, warnings in [("yolo11s-own.yaml", 32, 0), ("yolo11-1280x720.yaml", 16, 1)]:
        model = models.yolo.Yolo(layouts.read(str(tmp_path / name))[1], 2, box=1, cls=1, dfl=1)
        assert (model.network.model[0].conv.out_channels, len(model.assumptions())) == (width, warnings)


def test_a_layer_that_nothing_reads_is_named(tmp_path):
    (file := tmp_path / "own.yaml").write_text(OWN.replace("[[4, 3]", "[[1, 3]"))
    assert "layer 4" in models.yolo.Yolo(layouts.read(str(file))[1], 2, box=1, cls=1, dfl=1).assumptions()[0]


def test_a_layout_causes_no_download(monkeypatch):
    monkeypatch.setattr("torchvision.models._api.load_state_dict_from_url", lambda *_, **__: pytest.fail("a download"))
    layout = {"backbone": [[-1, 1, "TorchVision", [512, "resnet18"]]], "head": [[[0], 1, "Detect", ["nc"]]]}
    assert "random weights" in models.yolo.Yolo(layout, 2, box=1, cls=1, dfl=1).assumptions()[0]


def test_dropout_in_a_layout_follows_the_seed(scenes, tmp_path):
    (file := tmp_path / "own.yaml").write_text(OWN.replace('nn.Upsample, [None, 2, "nearest"]', "nn.Dropout, [0.5]"))
    first, second = (anybatch.train(scenes, model=file, steps=1, out=tmp_path / name, **SMALL) for name in "ab")
    assert losses_of(first) == losses_of(second)


def test_the_end_to_end_schedule_follows_the_epoch_after_a_resume(scenes, tmp_path):
    (file := tmp_path / "own.yaml").write_text(OWN + "end2end: true\n")
    options = SMALL | {"model": file, "batch": 9, "epochs": 3, "lr": 0, "augment": "none"}
    whole = losses_of(anybatch.train(scenes, out=tmp_path / "whole", **options))
    # The weights and the images stay the same, so only the heads' weights change.
    for key, weights in [("cls_loss", [0.8, 0.45, 0.1]), ("one2one_cls_loss", [0.2, 0.55, 0.9])]:
        assert [row[key] / whole[0][key] * weights[0] for row in whole] == pytest.approx(weights, rel=1e-3)

    def stop(row):
        raise anybatch.StopTraining

    run = anybatch.train(scenes, out=tmp_path / "run", callbacks=[stop], **options)
    assert losses_of(anybatch.train(run.path, resume=True, eval_every="never")) == whole


@pytest.mark.parametrize(
    ("name", "nms_free"), [("yolo11n-seg", False), ("yolo26n-seg", True), ("yolo12n", False), ("yolov10n", True)]
)
def test_ultralytics_gets_our_predictions_from_each_export(name, nms_free, tmp_path):

    model = trained(yolo_recipe(name, classes=["red", "green"]))
    # With one bin per side, a distance may be negative.
    state = {
        key: each + 4 * key.endswith("2.bias") * ("one2one_cv2" in key)
        for key, each in model.network.state_dict().items()
    }
    torch.save(state, tmp_path / "start.pt")
    options = {"model": name, "weights": tmp_path / "start.pt", "set": {"options.nms_free": True} if nms_free else {}}
    data = write_scenes(tmp_path / "data", polygons=True)
    run = anybatch.train(data, steps=0, imgsz="128x96", batch=2, out=tmp_path / "run", **options)
    Image.fromarray(pictures(1, 128, 96, seed=1)[0].permute(1, 2, 0).byte().numpy()).save(file := tmp_path / "a.png")
    ours = run.predict(file, conf=0.05, out=tmp_path / "shown").results
    assert run.predictor(conf=0.05)(file).scores[:5] == pytest.approx([each["score"] for each in ours[:5]], abs=1e-4)
    for format in ("ultralytics", "onnx"):
        path, settings = (
            run.export(format),
            {"retina_masks": True, "device": "cpu"} | ({"nms": False} if nms_free else {}),
        )
        with contextlib.redirect_stdout(io.StringIO()):
            (theirs,) = ultralytics("models").YOLO(path).predict(file, conf=0.05, **settings)
        # Ultralytics leaves out detections whose masks are empty.
        own = [each for each in ours if "segmentation" not in each or coco_masks.area(each["segmentation"])][:5]
        assert len(own) == 5
        assert theirs.boxes.conf[:5].tolist() == pytest.approx([each["score"] for each in own], abs=1e-4)
        assert np.allclose(theirs.boxes.xyxy[:5, :2], [each["bbox"][:2] for each in own], atol=0.03)
        for mask, each in zip(theirs.masks.data.numpy() if theirs.masks else [], own, strict=False):
            assert (mask != coco_masks.decode(each["segmentation"])).sum() <= 1
    assert len(session_of(path)(images=torch.rand(1, 3, 96, 128))) == 1 + ("seg" in name)
