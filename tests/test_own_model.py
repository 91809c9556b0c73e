"""`anybatch.Detector` and `--model file.py:Name`."""

import copy
import json
import shutil

import anybatch
import numpy as np
import onnxruntime
import pytest
import torch
from anybatch import RefusedError
from own_models import FindsRed, Fixed, Grid
from PIL import Image
from pycocotools import mask as coco_mask
from safetensors.torch import load_file
from stored_values import read_toml
from support import ROOT, command, python, real_data, relative_error
from torchvision.ops import box_iou

QUIET = {"eval_every": "never", "checkpoint_every": "never"}


def stop_after_one(row):
    raise anybatch.StopTraining


def losses(run):
    return [row["loss"] for row in run.metrics if "loss" in row]


def update_of(run, start):
    first, last = load_file(start.last), load_file(run.last)
    return {name: last[name] - first[name] for name in first if first[name].isfinite().all()}


def test_tied_weights_train_and_are_averaged_as_in_plain_pytorch(scenes, tmp_path):
    batches = []

    class Recorded(Grid):
        def loss(self, images, targets, record=batches.append):
            record((images.clone(), targets))
            return super().loss(images, targets)

    keys = {"ema_decay": 0.5, "ema_ramp": 1e-9, "lr_schedule": "constant", "weight_decay": 0, "momentum": 0}
    start = anybatch.train(scenes, model=Recorded, steps=0, set=keys, out=tmp_path / "start")
    # The last call before a step's row is the step itself. Earlier ones are probes.
    steps = []
    keep = [lambda _: steps.append(batches[-1])]
    run = anybatch.train(scenes, model=Recorded, steps=2, set=keys, out=tmp_path / "run", callbacks=keep, **QUIET)

    model = Grid(2).double()
    model.load_state_dict(load_file(start.last))
    average, optimizer = copy.deepcopy(model.state_dict()), torch.optim.SGD(model.parameters(), lr=0.1)
    for images, targets in steps:
        assert 0.5 < images.max() <= 1
        assert all(target.region[2] <= images.shape[3] and target.region[:2] == (0, 0) for target in targets)
        optimizer.zero_grad()
        term = model.loss(images, targets)["cls_loss"]
        (term.total / term.count).backward()
        optimizer.step()
        average = {name: (each + model.state_dict()[name]) / 2 for name, each in average.items()}
    saved = load_file(run.last)
    assert saved.pop("bounds").tolist() == [-np.inf, np.inf]
    del saved["backbone.1.num_batches_tracked"]
    assert relative_error(saved, {name: average[name] for name in saved}) < 1e-12


@pytest.mark.parametrize(
    ("options", "placement", "said"),
    [
        ({"dropout": 0.3}, {"micro_batch": 1}, ""),
        ({"loss_form": "hardest"}, {"micro_batch": 2}, ""),
        ({"loss_form": "wrong-count"}, {"micro_batch": 1}, ""),
        ({}, {"devices": ["cpu:0", "cpu:1"]}, "worker   1 on"),
    ],
    ids=["dropout", "plain-loss", "wrong-count", "two-workers"],
)
def test_the_placement_does_not_change_the_update(scenes, tmp_path, capfd, options, placement, said):
    recipe = {"model": Grid, "set": {f"options.{name}": value for name, value in options.items()}, **QUIET}
    start = anybatch.train(scenes, steps=0, out=tmp_path / "start", **recipe)
    whole = anybatch.train(scenes, steps=2, out=tmp_path / "whole", strategy="whole", **recipe)
    other = anybatch.train(scenes, steps=2, out=tmp_path / "other", **recipe, **placement)
    assert relative_error(update_of(other, start), update_of(whole, start)) < 1e-9
    assert other.metrics[-1]["micro_batch"] == placement.get("micro_batch", 2)
    assert said in capfd.readouterr().err


def test_a_resumed_run_draws_the_same_numbers(scenes, tmp_path):
    recipe = {"model": Grid, "steps": 3, "set": {"options.dropout": 0.3, "options.loss_form": "random"}}
    state = torch.get_rng_state()
    calm = anybatch.train(scenes, out=tmp_path / "calm", **recipe)
    assert torch.equal(torch.get_rng_state(), state)
    torch.rand(1)
    anybatch.train(scenes, out=tmp_path / "run", callbacks=[stop_after_one], **recipe)
    resumed = anybatch.train(tmp_path / "run", resume=True, trust_code=True)
    assert losses(resumed) == losses(calm)
    # The term's name is taken, so its key is another.
    assert [(row["step"], row["step_loss"]) for row in calm.metrics[:3]] == list(enumerate(losses(calm), 1))


def write_triangles(folder):
    images, annotations = [], []
    folder.mkdir()
    for index, (width, height) in enumerate([(200, 90), (70, 150), (123, 77)]):
        y, x = np.mgrid[:height, :width]
        inside = (x >= 5) & (y >= 7) & (x / width + y / height < 0.9) & (x % 7 != 3)
        Image.fromarray(np.uint8(inside[..., None] * [255, 0, 0])).save(folder / f"{index}.png")
        runs = coco_mask.encode(np.asfortranarray(inside))
        runs["counts"] = runs["counts"].decode()
        images.append({"id": index, "file_name": f"{index}.png", "width": width, "height": height})
        own = {"bbox": coco_mask.toBbox(runs).tolist(), "segmentation": runs, "area": int(inside.sum()), "iscrowd": 0}
        annotations.append({"id": index + 1, "image_id": index, "category_id": 1, **own})
    content = {"images": images, "annotations": annotations, "categories": [{"id": 1, "name": "red"}]}
    (folder / "labels.json").write_text(json.dumps(content))
    return annotations


def test_masks_at_the_images_size_lose_no_pixel(tmp_path):
    truth = write_triangles(tmp_path / "data")
    run = anybatch.train(tmp_path / "data", model=FindsRed, steps=1, batch=2, out=tmp_path / "run")
    assert (run.metrics[-1]["eval"]["box_ap"], run.metrics[-1]["eval"]["mask_ap"]) == pytest.approx((1, 1))
    found = sorted(run.predict(tmp_path / "data").results, key=lambda each: each["file_name"])
    assert [each["segmentation"] for each in found] == [each["segmentation"] for each in truth]


def test_a_model_of_a_fixed_size_is_probed_at_it_and_gets_nms(scenes, tmp_path):
    run = anybatch.train(scenes, model=Fixed, steps=1, micro_batch=1, out=tmp_path / "run")
    results = run.predict(scenes / "images" / "val" / "1.png", conf=0).results
    boxes = torch.tensor([each["bbox"] for each in results if each["category_id"] == results[0]["category_id"]])
    boxes[:, 2:] += boxes[:, :2]
    # Without NMS, neighbours have an IoU of 0.5. Clipping to the image raises an IoU a little.
    assert len(boxes) > 1
    assert box_iou(boxes, boxes).fill_diagonal_(0).max() < 0.3


def test_a_run_or_a_recipe_from_elsewhere_imports_nothing_until_it_is_trusted(scenes, tmp_path, monkeypatch):
    source, mark = tmp_path / "theirs.py", tmp_path / "imported"
    source.write_text((ROOT / "tests" / "own_models.py").read_text())
    monkeypatch.chdir(tmp_path)
    run = anybatch.train(scenes, model="theirs.py:Grid", steps=1, set={"options.width": 3}, out="run").path
    source.write_text(source.read_text() + f"\nopen({str(mark)!r}, 'w').close()\n")
    commands = [
        ["eval", run],
        ["predict", run, scenes / "images" / "val"],
        ["export", run, "--format=onnx"],
        ["train", run, "--resume"],
        ["plan", scenes, "--recipe", run / "recipe.toml"],
        ["train", scenes, "--weights", run, "--steps=0"],
    ]
    for words in commands:
        with pytest.raises(RefusedError, match=r"theirs\.py:Grid.*--trust-code"):
            anybatch._engine.call(list(map(str, words)))
    with pytest.raises(RefusedError, match="trust_code=True"):
        anybatch.load(run).export("onnx")
    assert not mark.exists()
    for words in commands:
        assert anybatch._engine.call([*map(str, words), "--trust-code"])
    assert mark.exists()
    assert anybatch.load(run, trust_code=True).export("onnx").name == "grid.onnx"
    # Naming the model is trust, and its file may have moved.
    moved = shutil.move(source, shutil.copytree(run, tmp_path / "moved") / "theirs.py")
    assert len(losses(anybatch.train(run, model=f"{moved}:Grid", resume=True, steps=2))) == 2


def changed(**members):
    return type("Changed", (Grid,), members)


def returning(**changes):
    return changed(predict=lambda self, images: [each | changes for each in Grid.predict(self, images)])


@pytest.mark.parametrize(
    ("model", "keys", "words"),
    [
        (torch.nn.Linear, {}, "not a subclass of anybatch.Detector"),
        (Grid(2), {}, "pass the class"),
        (changed(loss=anybatch.Detector.loss), {}, "has no `loss` method"),
        # It inherits the method, since torch.compile replaces that of nn.Module.
        (type("Bare", (anybatch.Detector,), {}), {}, "has no `__init__` method"),
        (Grid, {"options.width": "wide"}, 'is the text "wide"'),
        (Grid, ["lr=0.5"], "give a dict"),
        (returning(boxes=torch.ones(1, 4), scores=-torch.ones(1), labels=torch.tensor([0])), {}, "the score -1"),
        (changed(stride=0), {}, "`stride` is 0"),
        (changed(stride=[8, 16]), {}, r"`stride` is \[8, 16\]"),
        (changed(defaults={"lr_": 1}), {}, "did you mean `lr`"),
        (changed(__init__=lambda self, classes, depth: None), {}, "missing a required argument: 'depth'"),
        (Grid, {"options.widht": 3}, "did you mean `options.width`"),
        (Grid, {"weights": "pretrained"}, "none are published"),
        (Grid, {"eval.iou": 0.2}, "has no NMS"),
        (Grid, {"options.loss_form": "with-total"}, "all terms are summed"),
        (changed(predict=lambda self, images: {}), {}, "one dict per image"),
        (returning(scores=None), {}, "a dict with the tensors boxes, scores, labels"),
        (returning(boxes=torch.zeros(2, 5)), {}, r"`boxes` of shape \(2, 5\)"),
        (returning(boxes=torch.ones(1, 4), scores=torch.ones(1), labels=torch.tensor([2])), {}, "the label 2"),
        ("missing.py:Net", {}, "does not exist"),
        ("no_such.module:Net", {}, "cannot be found"),
        ("own_models:Gird", {}, "it defines Grid"),
    ],
)
def test_a_mistake_is_named_before_a_run_folder_is_made(scenes, tmp_path, model, keys, words):
    with pytest.raises(RefusedError, match=words):
        anybatch.train(scenes, model=model, steps=1, set=keys, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_loss_without_a_gradient_ends_the_run(scenes, tmp_path):
    detached = changed(loss=lambda self, images, targets: self(images).mean().detach())
    with pytest.raises(anybatch.AnybatchError, match="gives no gradient"):
        anybatch.train(scenes, model=detached, steps=1, out=tmp_path / "run")


def test_a_layer_named_module_and_a_tied_infinite_buffer_are_saved_and_loaded(scenes, tmp_path):
    class Nested(Grid):
        def __init__(self, classes):
            super().__init__(classes)
            self.module = self.twin = torch.nn.Linear(2, 2)
            self.module.register_buffer("mask", torch.tensor([0, -torch.inf]))

    run = anybatch.train(scenes, model=Nested, steps=1, out=tmp_path / "run", **QUIET)
    again = anybatch.train(scenes, model=Nested, weights=run.path, seed=1, steps=0, out=tmp_path / "again")
    torch.testing.assert_close(load_file(again.last), load_file(run.last))


def test_a_class_that_gained_a_layer_is_not_scored_with_it_untrained(scenes, tmp_path, monkeypatch):
    run = anybatch.train(scenes, model=Grid, steps=0, out=tmp_path / "run")

    def grown(self, classes, before=Grid.__init__, **options):
        before(self, classes, **options)
        self.extra = torch.nn.Linear(2, 2)

    monkeypatch.setattr(Grid, "__init__", grown)
    with pytest.raises(RefusedError, match=r"no weights for extra\.weight"):
        run.predict(next(scenes.rglob("*.png")))


def test_the_defaults_of_a_class_and_the_options_of_a_run_are_kept(scenes, tmp_path):
    class Tuned(Grid):
        defaults = Grid.defaults | {"augment.hue": 0.1, "group": 2}

        def __init__(self, classes, activation=None, extra=True):
            super().__init__(classes, activation=activation)

    def recipe_of(run):
        return read_toml(run.path / "recipe.toml")

    asked = {"augment": "default", "optimizer": "auto", "group": 4, "set": {"options.activation": "ReLU"}}
    run = anybatch.train(scenes, model=Tuned, steps=0, out=tmp_path / "run", **asked)
    assert (recipe_of(run)["augment"]["hue"], recipe_of(run)["optimizer"]) == (0.1, "sgd")
    words = ["train", scenes, "--recipe", run.path / "recipe.toml", "--trust-code", "--set", "options.extra=False"]
    copied = recipe_of(anybatch.load(anybatch._engine.call([*map(str, words), "--out", str(tmp_path / "copy")])))
    assert (copied["group"], copied["options"]["extra"]) == (4, False)
    tuned = anybatch.train(scenes, model=Tuned, weights=run.path, steps=0, out=tmp_path / "tuned")
    assert recipe_of(tuned)["options"]["activation"] == "ReLU"


def test_a_script_without_a_main_guard_is_told_so(scenes, tmp_path):
    script = tmp_path / "script.py"
    call = f"anybatch.train({str(scenes)!r}, model=Grid, devices='cpu:0 cpu:1', out={str(tmp_path / 'run')!r})"
    script.write_text((ROOT / "tests" / "own_models.py").read_text() + call)
    assert 'if __name__ == "__main__"' in python(script).err.splitlines()[-1]


def test_an_export_that_tracing_would_get_wrong_is_refused(scenes, tmp_path):
    branching = changed(predict=lambda self, images: Grid.predict(self, images if images.max() > 0 else images + 1))
    with pytest.raises(RefusedError, match="when it is traced"):
        anybatch.train(scenes, model=branching, steps=0, out=tmp_path / "run").export("onnx")


def test_the_retinanet_example(tmp_path, monkeypatch):
    example = shutil.copy(ROOT / "examples" / "retinanet.py", tmp_path)
    assert len(example_text := (tmp_path / "retinanet.py").read_text().splitlines()) < 40
    assert "\n".join(example_text) in (ROOT / "docs" / "models.md").read_text()
    monkeypatch.chdir(tmp_path)
    data, keys = real_data("bccd-voc"), {"options.width": 16, "options.imagenet": False, "eval.conf": 0}
    recipe = {"model": "retinanet.py:Retina", "imgsz": 128, "batch": 4, "precision": "fp64", "set": keys, **QUIET}
    recipe |= {"optimizer": "sgd", "lr": 0.01, "warmup": 0}
    start = anybatch.train(data, steps=0, out="start", **recipe)
    whole = anybatch.train(data, steps=2, out="whole", strategy="whole", **recipe)
    cut = anybatch.train(data, steps=2, out="cut", micro_batch=1, callbacks=[stop_after_one], **recipe)
    assert [row["micro_batch"] for row in cut.metrics] == [1]
    resume = ["train", "cut", "--resume", "--trust-code", "--eval-every=never", "--devices", "cpu:0", "cpu:1"]
    assert (done := command(*resume)).status == 0, done.err
    assert relative_error(update_of(cut, start), update_of(whole, start)) < 1e-9

    # An untrained RetinaNet scores every anchor 0.01, which is below its own threshold.
    torch.manual_seed(0)
    model = anybatch._model_code.find(f"{example}:Retina")(3, width=16, imagenet=False).eval()
    for weight in model.net.head.classification_head.parameters():
        if weight.dim() == 4:
            torch.nn.init.kaiming_normal_(weight)
    torch.save(model.net.state_dict(), "torchvision.pth")
    run = anybatch.train(data, steps=0, out="sure", weights="torchvision.pth", **recipe | {"precision": "fp32"})
    pixels = np.random.default_rng(0).integers(0, 256, (96, 128, 3), np.uint8)
    Image.fromarray(pixels).save("image.png")
    images = torch.from_numpy(pixels).permute(2, 0, 1)[None] / 255
    with torch.no_grad():
        (wanted,) = model.predict(images)
    assert len(wanted["scores"]) > 3
    found = run.predict("image.png", conf=0).results
    assert [each["score"] for each in found] == pytest.approx(wanted["scores"].tolist(), abs=1e-4)
    session = onnxruntime.InferenceSession(run.export("onnx", imgsz="128x96"))
    exported = dict(zip(["boxes", "scores", "labels"], session.run(None, {"images": images.numpy()}), strict=True))
    torch.testing.assert_close(
        {key: torch.from_numpy(each) for key, each in exported.items()}, wanted, rtol=0, atol=0.01
    )
