"""`--model hf:...` from the command to the exports, against transformers' own processors and post-processing."""

import json
import shutil

import anybatch
import numpy as np
import pytest
import torch
import transformers
from anybatch import RefusedError
from hub_models import HUB_MODELS, write_hub_model
from PIL import Image
from safetensors.torch import load_file
from stored_values import losses_of
from support import command, real_data, relative_error
from test_export import session_of
from trained import pictures

SIDE = 64
SMALL = {"imgsz": SIDE, "batch": 3, "eval_every": "never"}
STEP_KEYS = {"step", "epoch", "images", "loss", "lr", "peak_bytes", "strategy", "micro_batch"}
STEP_KEYS |= {"step_seconds", "data_wait_seconds"}


def edited(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))
    return f"hf:{folder}"


@pytest.mark.parametrize("name", HUB_MODELS)
def test_a_run_outlives_its_source_and_its_exports_give_its_predictions(name, scenes, tmp_path):
    source = write_hub_model(name, tmp_path / "source")
    run = anybatch.train(scenes, model=f"hf:{source}", steps=1, out=tmp_path / "run", **SMALL | {"eval_every": "1ep"})
    assert run.metrics[-1]["val_terms"].keys() == run.metrics[0].keys() - STEP_KEYS
    shutil.rmtree(source)
    pixels = pictures(1, SIDE, SIDE)
    (picture := Image.fromarray(pixels[0].permute(1, 2, 0).byte().numpy())).save(tmp_path / "picture.png")
    ours = run.predict(tmp_path / "picture.png", conf=0.001, out=tmp_path / "shown").results[:8]
    corners = torch.tensor([each["bbox"] for each in ours]).view(-1, 2, 2).cumsum(1).flatten(1)

    def assert_ours(boxes, scores, labels):
        best = scores.argsort(descending=True)[:8]
        assert [["red", "green"][each] for each in labels[best]] == [each["category_name"] for each in ours]
        assert scores[best].tolist() == pytest.approx([each["score"] for each in ours], abs=1e-4)
        torch.testing.assert_close(boxes[best].clamp(0, SIDE), corners, rtol=0, atol=0.03)

    folder = run.export("transformers")
    model, report = transformers.AutoModelForObjectDetection.from_pretrained(
        folder, use_kernels=False, output_loading_info=True
    )
    assert not any(report.values())
    assert list(model.config.id2label.values()) == ["red", "green"]
    processor = transformers.AutoImageProcessor.from_pretrained(folder)
    with torch.no_grad():
        outputs = model(**processor(images=picture, return_tensors="pt"))
    (theirs,) = processor.post_process_object_detection(outputs, 0, [(SIDE, SIDE)])
    assert_ours(theirs["boxes"], theirs["scores"], theirs["labels"])

    found = session_of(run.export("onnx"))(images=pixels / 255)
    places = torch.arange(found["scores"].numel())
    assert_ours(found["boxes"][places // 2], found["scores"].flatten(), places % 2)
    found = session_of(run.export("onnx", batch="dynamic"))(
        images=torch.cat([pictures(4, SIDE, SIDE, 1), pixels]) / 255
    )
    assert_ours(found["boxes"][4, places // 2], found["scores"][4].flatten(), places % 2)
    own = run.predictor(conf=0.001)(picture)
    assert_ours(*map(torch.from_numpy, (own.boxes, own.scores, own.labels)))


@pytest.mark.parametrize("name", ["detr", "d_fine", "rf_detr"])
def test_class_rows_are_kept_by_name(name, scenes, tmp_path):
    source = write_hub_model(name, tmp_path / "source")
    theirs = transformers.AutoModelForObjectDetection.from_pretrained(source, use_kernels=False).state_dict()
    model = edited(source, id2label={"0": "Green", "1": "blue", "2": "red"})
    ours = load_file(anybatch.train(scenes, model=model, steps=0, out=tmp_path / "run", **SMALL).last)
    assert ours.keys() == theirs.keys()
    for key, tensor in ours.items():
        rows = ... if tensor.shape == theirs[key].shape else [2, 0, 3][: len(tensor)]
        assert tensor.equal(theirs[key][rows]), key


@pytest.mark.parametrize("name", ["detr", "d_fine"])
def test_the_planner_and_two_workers_give_one_run(name, scenes, tmp_path):
    flags = [f"--model=hf:{write_hub_model(name, tmp_path / 'source')}", f"--imgsz={SIDE}", "--batch=4", "--steps=2"]
    flags += ["--precision=fp64", "--optimizer=sgd", "--lr=1", "--warmup=0", "--eval-every=never"]
    placements = {
        "whole": [],
        "cut": ["--micro-batch=1", "--strategy=recompute"],
        "two": ["--devices", "cpu:0", "cpu:1"],
    }
    for placement, own in placements.items():
        done = command("train", scenes, *flags, *own, "--out", tmp_path / placement)
        assert done.status == 0, done.err
    whole, *others = map(anybatch.load, map(tmp_path.joinpath, placements))
    assert others[0].metrics[-1]["micro_batch"] == 1
    for other in others:
        assert losses_of(other) == [pytest.approx(row, rel=1e-9) for row in losses_of(whole)]
        assert relative_error(load_file(other.last), load_file(whole.last)) < 1e-11


def test_a_run_resumes_without_its_source(scenes, tmp_path):
    options = SMALL | {"model": f"hf:{write_hub_model('detr', tmp_path / 'source')}", "lr_schedule": "constant"}
    wanted = anybatch.train(scenes, steps=2, out=tmp_path / "whole", **options)
    run = anybatch.train(scenes, steps=1, out=tmp_path / "run", **options)
    shutil.rmtree(tmp_path / "source")
    assert losses_of(anybatch.train(run.path, resume=True, steps=2, eval_every="never")) == losses_of(wanted)
    assert anybatch.train(scenes, weights=run.path, steps=0, out=tmp_path / "tuned", **SMALL).last.exists()


def test_no_code_and_no_kernel_is_taken_from_a_repository(scenes, tmp_path, monkeypatch):
    source = write_hub_model("deformable_detr", tmp_path / "source")
    (source / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    code = dict.fromkeys(("AutoConfig", "AutoModelForObjectDetection"), "own.Own")
    model = edited(source, auto_map=code, _attn_implementation="some/kernel", attn_implementation="some/kernel")
    asked = []
    monkeypatch.setattr(transformers.PreTrainedModel, "set_use_kernels", lambda _, use, *rest: asked.append(use))
    run = anybatch.train(scenes, model=model, steps=1, out=tmp_path / "run", **SMALL)
    assert asked == [False]
    assert not (tmp_path / "ran").exists()
    assert "own.Own" not in (run.path / "recipe.toml").read_text()


@pytest.mark.parametrize(
    ("name", "changes", "options", "words"),
    [
        ("detr", {"model_type": "yolos"}, {}, "`model_type` is 'yolos'.*anybatch.Detector"),
        ("detr", {"architectures": ["DetrForSegmentation"]}, {}, "segmentation model"),
        ("detr", {"d_model": "wide"}, {}, "cannot read its config.json.*d_model"),
        ("detr", {"decoder_layerdrop": 0.2}, {}, "`decoder_layerdrop` is 0.2"),
        ("rf_detr", {}, {"imgsz": 70}, "multiples of 16, such as 80x80"),
        ("rt_detr_v2", {"num_queries": 300}, {}, "300 queries.*raise --imgsz"),
        ("detr", {}, {"model": "hf:./absent"}, "no such folder"),
    ],
)
def test_what_cannot_be_trained_is_named(name, changes, options, words, scenes, tmp_path):
    model = edited(write_hub_model(name, tmp_path / "source"), **changes)
    with pytest.raises(RefusedError, match=words):
        anybatch.train(scenes, out=tmp_path / "run", **SMALL | {"model": model, "steps": 1} | options)
    assert not (tmp_path / "run").exists()


def test_a_folder_from_transformers_4_opens_offline(scenes, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    source = write_hub_model("detr", tmp_path / "source")
    (source / "preprocessor_config.json").write_text('{"image_mean": 0.5, "image_std": 0.5}')
    old = {"backbone": "test_resnet", "backbone_kwargs": {"in_chans": 3, "out_indices": [4]}, "backbone_config": None}
    model = edited(source, use_timm_backbone=True, **old)
    assert anybatch.train(scenes, model=model, steps=1, out=tmp_path / "run", **SMALL).last.exists()


def test_outputs_that_are_not_finite_end_the_run_as_divergence(scenes, tmp_path):
    model = f"hf:{write_hub_model('detr', tmp_path / 'source')}"
    options = {"optimizer": "sgd", "lr": 1e9, "set": {"clip_norm": 0}, "checkpoint_every": "never"}
    with pytest.raises(anybatch.DivergenceError, match="lower --lr"):
        anybatch.train(scenes, model=model, steps=3, out=tmp_path / "run", **SMALL, **options)


def test_published_detr_finds_what_transformers_finds(tmp_path):
    data, repository = real_data("coco-tiny"), "facebook/detr-resnet-50"
    try:
        theirs = transformers.AutoModelForObjectDetection.from_pretrained(repository, use_kernels=False)
    except OSError as error:
        pytest.skip(f"{repository} cannot be downloaded: {error!s:.100}")
    run = anybatch.train(data, model=f"hf:{repository}", steps=0, batch=1, min_size=320, out=tmp_path / "run")
    # At the run's size, so that no resizing differs.
    picture = Image.open(sorted((data / "val2017").iterdir())[0]).convert("RGB").resize((427, 320))
    picture.save(tmp_path / "picture.png")
    ours = run.predict(tmp_path / "picture.png", conf=0.7, out=tmp_path / "shown").results
    processor = transformers.AutoImageProcessor.from_pretrained(repository, do_resize=False)
    with torch.no_grad():
        outputs = theirs(**processor(images=picture, return_tensors="pt"))
    (wanted,) = processor.post_process_object_detection(outputs, 0.7, [(320, 427)])
    order = wanted["scores"].argsort(descending=True)
    assert len(order) > 0
    assert [each["category_name"] for each in ours] == [
        theirs.config.id2label[int(at)] for at in wanted["labels"][order]
    ]
    # The eleven unused classes of its softmax are gone.
    assert [each["score"] for each in ours] == pytest.approx(wanted["scores"][order].tolist(), abs=2e-3)
    assert np.allclose([each["bbox"][:2] for each in ours], wanted["boxes"][order, :2].clamp(min=0), atol=0.05)
