"""The Inception v2 models: the published checkpoint's names, its download, and ONNX. See also test_tensorflow.py."""

import shlex
import tarfile
from functools import partial

import anybatch
import pytest
import torch
from anybatch import _engine, models
from anybatch.models.base.detector import Target
from anybatch.models.loading import load
from anybatch.step.core import private
from anybatch.step.devices import Device
from anybatch.step.profiling.tracer import Tracer
from families import FAMILIES, data_for
from inception_cases import edited, variable
from safetensors.numpy import save_file
from stored_values import STORED, read_toml
from support import ROOT, call, real_data
from test_export import session_of
from trained import detect, exported, pictures, recipe_for, saved

BOXES, MASKS = "faster-rcnn-inception-v2", "mask-rcnn-inception-v2"


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """Seeded values under the names of the model zoo's checkpoint, and their file."""
    entries = _engine.TensorFlowCheckpoint.open(real_data("tf-checkpoint-index") / "model.ckpt").entries
    variables = {name: variable(name, shape or [1]) for name, _, shape in entries}
    assert len(variables) == 357
    save_file(variables, path := tmp_path_factory.mktemp("published") / "variables.safetensors")
    return variables, str(path)


def recipe_of(name, **settings):
    spec = read_toml(ROOT / "python" / "anybatch" / "models" / "inception" / "spec.toml")
    shared, own = spec["defaults"], spec["models"][name]["defaults"]
    loss, rcnn = shared["loss"] | own.get("loss", {}), shared["rcnn"] | settings
    return recipe_for(name) | own | {"loss": loss, "rcnn": rcnn}


def built(name, classes, **settings):
    torch.manual_seed(0)
    return models.build(recipe_of(name, **settings) | {"classes": classes})


def test_every_published_tensor_is_one_of_ours_and_none_of_ours_is_left(published):
    (variables, path), classes = published, [f"class {number}" for number in range(90)]
    model = built(BOXES, classes)
    assert load(model, path, classes) == ([], [])
    sums = [each.sum(dtype="float64") for name, each in variables.items() if name != "global_step"]
    assert sorted(each.double().sum().item() for each in model.network.state_dict().values()) == pytest.approx(
        sorted(sums), abs=1e-9
    )


def test_cocos_classes_are_kept_by_name_and_the_mask_head_is_new(published):
    (variables, path), classes = published, ["toothbrush", "speaker", "cup"]
    model = built(MASKS, classes)
    fresh, notes = load(model, path, classes)
    # COCO's ids are 90 and 47, and the background is 0.
    bias = model.network.SecondStageBoxPredictor.ClassPredictor.bias
    assert bias[[0, 1, 3]].tolist() == variables["SecondStageBoxPredictor/ClassPredictor/biases"][[0, 90, 47]].tolist()
    convs = [f"SecondStageBoxPredictor.{conv}.{part}" for conv in ("Conv", "Conv_1") for part in ("weight", "bias")]
    assert fresh[:-1] == convs
    assert "`speaker`" in fresh[-1]
    assert "toothbrush, cup" in notes[0]


def test_a_trainers_checkpoint_with_90_classes_is_not_taken_for_cocos(published, tmp_path):
    biases = published[0][name := "SecondStageBoxPredictor/ClassPredictor/biases"]
    save_file(published[0] | {f"{name}/Momentum": biases * 2}, path := str(tmp_path / "trained.safetensors"))
    notes = load(built(BOXES, ["cat", "dog"]), path, ["cat", "dog"]).notes
    assert notes == [f"the 90 classes of {path} are not kept: there are no names to match, and the data has 2"]
    model = built(BOXES, ["cat", "dog"], checkpoint_classes=["dog", "", "cat"])
    assert load(model, path, ["cat", "dog"]).fresh == []
    assert model.network.SecondStageBoxPredictor.ClassPredictor.bias.tolist() == biases[[0, 3, 1]].tolist()
    with pytest.raises(anybatch.RefusedError, match=r"it has 90 classes, and `rcnn\.checkpoint_classes` has 91"):
        load(built(BOXES, ["cat"], checkpoint_classes=["cat"] * 91), path, ["cat"])


@pytest.mark.parametrize(("classes", "slots", "is_named"), [(3, False, True), (90, True, True), (90, False, False)])
def test_compat_names_a_checkpoints_classes_by_the_label_maps_ids(tmp_path, classes, slots, is_named):
    (tmp_path / "records").mkdir()
    (tmp_path / "records" / "labels.pbtxt").write_text("item { id: 3 name: 'cat' } item { id: 1 name: 'a dog' }")
    checkpoint = STORED / "tensorflow" / f"classes-{classes}{'-with-slots' * slots}"
    config = edited(("num_classes: 3", f"num_classes: {classes}"), ("model.ckpt", str(checkpoint)))
    (tmp_path / "pipeline.config").write_text(config)
    words = shlex.split(call("compat", "tf", "--print", tmp_path / "pipeline.config"))
    assert ('rcnn.checkpoint_classes=["a dog","","cat"]' in words) == is_named
    assert f"mask.channels={built(MASKS, ['a'] * classes).network.SecondStageBoxPredictor.Conv.out_channels}" in words


def test_fine_tuning_a_run_keeps_its_anchors_and_heads(tmp_path):
    data, options = data_for("inception", tmp_path), FAMILIES["inception"].options | {"precision": "fp32", "steps": 0}
    first = anybatch.train(data, out=tmp_path / "first", **options)
    second = anybatch.train(data, weights=first.path, imgsz=64, steps=0, out=tmp_path / "second")
    recipe = read_toml(second.path / "recipe.toml")
    assert (recipe["rcnn"]["anchor_size"], recipe["mask"]["size"], recipe["rcnn"]["roi_regions"]) == (48, 5, 64)
    assert first.last.read_bytes() == second.last.read_bytes()


def test_another_model_names_the_one_that_the_checkpoint_is_for(published):
    with pytest.raises(anybatch.RefusedError, match=f"it looks like {BOXES} or {MASKS}"):
        load(models.build(recipe_for("ssd-mobilenet")), published[1], ["a"])


def test_pretrained_is_the_model_zoos_archive(scenes, tmp_path, monkeypatch):
    """The mirror's archive has a small checkpoint of no detector, so it is read and then refused."""
    folder = tmp_path / "storage.googleapis.com" / "download.tensorflow.org" / "models" / "object_detection"
    folder.mkdir(parents=True)
    with tarfile.open(folder / "faster_rcnn_inception_v2_coco_2018_01_28.tar.gz", "w:gz") as archive:
        archive.add(STORED / "tensorflow" / "plain", "faster_rcnn_inception_v2_coco_2018_01_28")
    monkeypatch.setenv("ANYBATCH_MIRROR", str(tmp_path))
    with pytest.raises(anybatch.RefusedError, match=r"2018_01_28\.tar\.gz has only 0 of this model's 356 tensors"):
        anybatch.train(scenes, model=BOXES, imgsz=64, out=tmp_path / "run")


@pytest.mark.parametrize("side", [48, 96])
def test_an_image_without_objects_or_whole_anchors_has_a_gradient(side):
    model, masks = built(MASKS, ["a"], roi_regions=4), anybatch.Masks(_engine.Masks([], side, side))
    target = Target(torch.zeros(0, 4), torch.zeros(0, dtype=torch.int64), (side, side), 0, masks)
    terms = model.loss(pictures(1, side, side, seed=0), [target])
    sum(term.total for term in terms.values()).backward()
    assert all(each.grad.isfinite().all() for each in model.parameters())
    assert [name for name, term in terms.items() if term.total > 0] == ["rpn_cls_loss", "cls_loss"] * (side > 64)


def test_the_planner_is_told_that_regions_do_not_grow_with_the_image():
    model = built(MASKS, ["a", "b", "c"]).eval()
    tracer = Tracer(model, Device(torch.device("cpu")))
    with torch.no_grad(), private.Intercept(partial(tracer.run, lambda call, args, kwargs: call(*args, **kwargs))):
        detect(model, pictures(1, 96, 96), [(96, 96)], {"conf": -1, "iou": 0.6, "max_det": 64})
    activations = [each for each in tracer.storages if not each["fixed"]]
    constant, growing = (max(each["bytes"] for each in activations if each["power"] == power) for power in (0, 1))
    # The mask head's input, and the stem's output.
    assert (constant, growing) == (64 * 1024 * 15 * 15 * 4, 64 * 48 * 48 * 4)


def test_dropout_follows_each_images_key_and_only_in_training():
    model = built(BOXES, ["a"], roi_regions=4, dropout=0.5).double()
    targets = [Target(torch.tensor([[16.0, 16, 80, 80]]).double(), torch.tensor([0]), (96, 96), key) for key in (1, 2)]

    def loss(chosen):
        return model.loss(pictures(2, 96, 96, seed=0).double()[chosen], targets[chosen])["cls_loss"].total.item()

    together = loss(slice(2))
    assert together == pytest.approx(loss(slice(1)) + loss(slice(1, 2)), rel=1e-12)
    model.eval()
    assert loss(slice(2)) != pytest.approx(together, rel=1e-3)


@pytest.mark.parametrize(("name", "conf", "count"), [(MASKS, 0.0, 9), (BOXES, 0.0, 9), (MASKS, 1.0, 0)])
def test_onnx_gives_our_detections(published, tmp_path, name, conf, count):
    recipe = recipe_of(name, proposals=20, max_per_class=4)
    recipe["eval"] |= {"conf": conf, "max_det": 9}
    torch.manual_seed(0)
    model = models.build(recipe).eval()
    load(model, published[1], recipe["classes"])
    run = session_of(exported(saved(model, recipe, tmp_path), "onnx", tmp_path / "model.onnx", (150, 101)))
    for seed in (1, 2):
        images = pictures(1, 150, 101, seed)
        boxes, scores, classes, masks = detect(model, images, [(150, 101)], recipe["eval"])[0]
        found = run(images=images)
        assert len(scores) == len(found["scores"]) == count
        assert torch.equal(found.pop("labels"), classes)
        torch.testing.assert_close(found.pop("boxes"), boxes, rtol=0, atol=0.01)
        if count:
            wanted = {"scores": scores} | ({"masks": masks} if name == MASKS else {})
            torch.testing.assert_close(found, wanted, rtol=0, atol=1e-4)
