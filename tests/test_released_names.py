"""Every name in stored/released_names.toml still works.

Most flags are tried on a command that is refused anyway, before PyTorch loads. A flag that is accepted leaves that
refusal as it was, whatever its wording, and one that is not replaces it.
"""

import functools
import inspect
import json
import operator
import os
import shutil
import subprocess
import sys
from unittest import mock

import anybatch
import anybatch.__main__
import pytest
import torch
from safetensors.torch import load_file, save_file
from stored_values import STORED, dotted, read_toml, recipe_in
from support import command, write_clips, write_scenes

NAMES = read_toml(STORED / "released_names.toml")
FLAGS, RECIPE_FLAGS, JSON = NAMES["flags"], NAMES["recipe_flags"], NAMES["json"]
TRAIN_FLAGS = FLAGS["train"] | {name: value for name, (value, _) in RECIPE_FLAGS.items()}
PIPELINE = """
model { faster_rcnn { num_classes: 2 image_resizer { identity_resizer {} } } }
train_config { batch_size: 2 num_steps: 9 optimizer { momentum_optimizer { learning_rate { constant_learning_rate {
  learning_rate: 0.01
} } } } }
train_input_reader { tf_record_input_reader { input_path: "train.record" } }
"""


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "given.toml").write_text(RECIPE_FLAGS["recipe"][1])


@pytest.fixture
def cli(capfd):
    """The command in this process, which spares each call the import of PyTorch. Returns what it printed."""

    def run(*arguments, status=0):
        capfd.readouterr()
        with mock.patch.object(sys, "argv", ["anybatch", *map(str, arguments)]):
            found = anybatch.__main__.main()
        out, err = capfd.readouterr()
        assert found == status, (arguments, err)
        return err.rpartition("error: ")[2] if status else out

    return run


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    return write_scenes(tmp_path_factory.mktemp("shapes"), polygons=True)


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    return write_clips(tmp_path_factory.mktemp("clips"), small_frames=True)


def keys_of(model):
    tables = (dotted(NAMES["keys"][name]) for name in NAMES["models"][model])
    return functools.reduce(operator.or_, tables, {"model": model})


@pytest.fixture(scope="module")
def runs(shapes, clips, tmp_path_factory):
    """Each model's run with all of its keys."""
    folder = tmp_path_factory.mktemp("runs")

    @functools.cache
    def run(model):
        return anybatch.train(clips if model == "tdan" else shapes, set=keys_of(model), out=folder / model)

    yield run
    shutil.rmtree(folder)


def words_of(flags):
    values = {name: [] if own is True else own if isinstance(own, list) else [own] for name, own in flags.items()}
    return [word for name, own in values.items() for word in (f"--{name}", *own)]


def keywords_of(flags):
    return {name.replace("-", "_"): value for name, value in flags.items()}


def refusal(function, *arguments, **keywords):
    with pytest.raises(anybatch.RefusedError) as refused:
        function(*arguments, **keywords)
    return str(refused.value)


def paths_in(value):
    if isinstance(value, list):
        return {path for each in value for path in paths_in(each)}
    members = value.items() if isinstance(value, dict) else ()
    return {path for key, each in members for path in (key, *(f"{key}.{rest}" for rest in paths_in(each)))}


def assert_has(value, *lists):
    assert {path for name in lists for path in JSON[name]} - paths_in(value) == set()


@pytest.mark.parametrize("name", FLAGS)
def test_a_command_takes_its_flags(cli, name):
    """Arguments are read in order, so help comes only if all before it are understood."""
    for flag, value in (FLAGS[name] | (TRAIN_FLAGS if name in ("train", "plan") else {})).items():
        cli(name, *words_of({flag: value}), "--help")
    cli(name, "-h")
    cli(name, "--no-such-flag", "--help", status=2)


def test_the_version_is_printed(cli):
    assert all(anybatch.__version__ in cli(flag) for flag in ("--version", "-V"))


@pytest.mark.parametrize(
    ("call", "flags"),
    [
        (lambda **own: anybatch.train("absent", **own), TRAIN_FLAGS),
        (lambda **own: anybatch.Run("absent").predict("absent.png", **own), FLAGS["predict"]),
        (lambda **own: anybatch.Run("absent").export(**{"format": "onnx"} | own), FLAGS["export"]),
    ],
    ids=["train", "predict", "export"],
)
def test_each_flag_is_a_keyword(call, flags):
    refusals = {name: refusal(call, **{name: value}) for name, value in keywords_of(flags).items()}
    assert refusals == dict.fromkeys(refusals, refusal(call))


@pytest.mark.parametrize("flag", RECIPE_FLAGS)
def test_a_recipe_flag_and_its_keyword_set_their_key(cli, shapes, runs, tmp_path, flag):
    """The refusal to resume with another recipe gives the values that differ, so it shows what a flag has set."""
    value, assignment = RECIPE_FLAGS[flag]
    (run := tmp_path / "run").mkdir()
    shutil.copy(runs("faster-rcnn").path / "recipe.toml", run)
    base = {"model": "faster-rcnn", "out": str(run), "resume": True}

    def refused(*words):
        return cli("train", shapes, *words_of(base), *words, status=2)

    assert refused(*words_of({flag: value})) == refused("--set", assignment) != refused()
    assert refusal(anybatch.train, shapes, **base | keywords_of({flag: value})) in refused("--set", assignment)


def test_flags_take_their_words(cli, shapes, clips, tmp_path):
    """A folder that is taken is the last thing to be refused, once the recipe is complete."""

    def refused(*words, data=shapes):
        return cli("train", data, "--out", tmp_path, *words, status=2)

    for flag, words in NAMES["words"].items():
        assert {word: refused(f"--{flag}", word) for word in words} == dict.fromkeys(words, refused())
        assert refused(f"--{flag}", "no-such-word") != refused()
    for model in ("ssd-mobilenet", "yolov8n", "mask-rcnn"):
        assert refused("--model", model, "--weights", "coco") == refused("--set", "weights=coco") == refused()
    for word in NAMES["other_words"]["degradation"]:
        assert refused("--model", "tdan", "--imgsz", 6, "--set", f"degradation={word}", data=clips) == refused()
    for name, flag in (("export", "format"), ("eval", "split")):
        for word in NAMES["other_words"][f"{name}-{flag}"]:
            cli(name, f"--{flag}", word, "--help")
        cli(name, f"--{flag}", "no-such-word", "--help", status=2)


@pytest.mark.parametrize("tool", NAMES["compat"])
def test_compat_stands_for_each_tool(cli, tmp_path, tool):
    (tmp_path / "pipeline.config").write_text(PIPELINE)
    assert cli("compat", tool, "--print", *NAMES["compat"][tool]).split()[:2] == ["anybatch", "train"]


@pytest.mark.parametrize("model", NAMES["models"])
def test_a_run_takes_its_keys_and_writes_its_files(runs, model):
    run, keys = runs(model), keys_of(model)
    written = recipe_in(run.path / "recipe.toml")
    assert {key: written.get(key) for key in keys} == keys
    assert {"format_version", "data", "classes"} <= written.keys()

    step, evaluation = run.metrics[0], run.metrics[-1]
    assert_has(step, "step_row")
    assert step["loss"] == pytest.approx(sum(step[term] for term in NAMES["terms"][model]))
    assert_has(evaluation, "eval_row")
    assert_has(evaluation["eval"], "frame_scores" if model == "tdan" else "box_scores")
    assert_has(evaluation["eval"], *["mask_scores"] * (model == "mask-rcnn"))
    progress = run.path / "checkpoints" / f"step-{evaluation['step']}" / "progress.json"
    assert_has(json.loads(progress.read_text()), "progress")
    assert all((run.path / name).is_file() for name in ("last.safetensors", "best.safetensors", "report.html"))


def test_a_step_that_overflows_is_marked(runs, clips, tmp_path):
    huge = {name: torch.full_like(each, 100) for name, each in load_file(runs("tdan").last).items()}
    save_file(huge, weights := tmp_path / "huge.safetensors")
    options = {"imgsz": 4, "batch": 1, "steps": 1, "eval_every": "never", "checkpoint_every": "never"}
    assert_has(anybatch.train(clips, weights=weights, precision="fp16", **options).metrics[0], "skipped_step_row")


def test_check_and_convert(cli, shapes, clips, tmp_path):
    data = shutil.copytree(shapes, tmp_path / "data")
    # A row that is there twice is a finding.
    (data / "labels" / "train" / "1.txt").write_text("0 .5 .5 .1 .1\n" * 2)
    assert_has(json.loads(cli("check", data, *words_of(FLAGS["check"]))), "check")
    assert_has(json.loads(cli("check", clips, "--json")), "check_of_clips")
    cli("convert", data, *words_of(FLAGS["convert"]))
    assert (tmp_path / FLAGS["convert"]["out"] / "train.json").is_file()


def test_devices(tmp_path, monkeypatch):
    from test_devices import NVML

    library = tmp_path / "libnvidia-ml.so.1"
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=NVML, text=True, check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert_has(json.loads(command("devices", "--json").out), "devices")


def test_plan(clips):
    """Alternatives are listed only beside a slow plan, and workers only if there are several."""
    slow = ["--imgsz=4", "--batch=2", "--strategy=page", "--devices", "cpu:0", "cpu:1"]
    assert_has(json.loads(command("plan", clips, "--json", *slow).out), "plan")


def test_predict_eval_and_export(cli, runs, shapes, tmp_path):
    run = runs("mask-rcnn").path
    cli("convert", shapes, "--out", "coco")
    cli("predict", run, shapes / "images" / "val", "--conf=0", "--ids=coco/val.json", "--out=shown")
    for name in ("results", "images"):
        assert_has(json.loads((tmp_path / "shown" / f"{name}.json").read_text()), name)
    for words in ([run, shapes], ["--truth=coco/val.json", "--results=shown/results.json", "--masks"]):
        assert_has(json.loads(cli("eval", *words, "--json")), "box_scores", "mask_scores")
    assert_has(json.loads(cli("eval", runs("tdan").path, "--json")), "frame_scores")
    cli("export", runs("ssd-mobilenet").path, "--format=pytorch-ssd", "--out=ssd.pth")
    assert (tmp_path / "ssd.pth").is_file()


@pytest.mark.skipif(not shutil.which("ffmpeg"), reason="ffmpeg is not installed")
def test_predict_in_a_video(runs):
    source = ["-f", "lavfi", "-i", "testsrc=size=64x48:rate=1:duration=1"]
    subprocess.run(["ffmpeg", "-v", "error", *source, "video.mp4"], check=True)
    found = runs("ssd-mobilenet").predict("video.mp4", conf=0, results_only=True)
    assert_has(found.results, "results_of_video")
    assert_has(json.loads((found.path / "images.json").read_text()), "images_of_video")


def test_python_objects_have_their_attributes(runs, shapes, tmp_path):
    options = {"split": "val", "batch": 3, "imgsz": (96, 64), "masks": True, "augment": {"flip": 1}, "shuffle": False}
    options |= {"seed": 1, "stride": 32, "workers": 1, "cache": "1MiB", "rank": 0, "world_size": 1, "pin_memory": False}
    loader = anybatch.Loader(shapes, **options)
    (batch,) = loader
    assert {"images", "batch", "seed", "shuffle", "step"} <= loader.state_dict().keys()
    loader.load_state_dict({"images": 3, "batch": 3, "seed": 1, "shuffle": False, "step": 2})
    assert loader.epoch == 2

    def loss(model, values):
        return 0.5 * anybatch.Mean(total=model(values).sum(), count=len(values), min_count=1)

    placement = {"memory": "16GiB", "strategy": "split", "micro_batch": 1, "host_memory": "1GiB", "page_dir": tmp_path}
    step = anybatch.Step(model=torch.nn.Linear(3, 1), loss_fn=loss, group=2, **placement)
    step(torch.ones(4, 3))
    assert (step.plan.strategy, step.plan.group, step.plan.micro_batch) == ("split", 2, 1)

    run = anybatch.load(runs("ssd-mobilenet").path)
    found = run.predict(shapes / "images" / "val" / "1.png", results_only=True)
    objects = [batch, loader, loader.report(), batch.masks[1], anybatch.Mean(torch.ones(()), 1), step.plan, found, run]
    attributes = dict(NAMES["attributes"])
    exported = attributes.pop("anybatch")
    assert [name for name in exported if name not in anybatch.__all__ or not hasattr(anybatch, name)] == []
    for kind, names in attributes.items():
        (instance,) = [each for each in (*objects, step) if isinstance(each, getattr(anybatch, kind))]
        assert [name for name in names if not hasattr(instance, name)] == [], kind
    assert all(issubclass(each, anybatch.AnybatchError) for each in (anybatch.RefusedError, anybatch.RunError))


@pytest.mark.parametrize("name", NAMES["parameters"])
def test_python_functions_take_their_parameters(name):
    signature, parameters = inspect.signature(operator.attrgetter(name)(anybatch)), NAMES["parameters"][name]
    in_order = parameters[: parameters.index("*")] if "*" in parameters else parameters
    by_name = {each: each for each in parameters if each != "*"}
    assert signature.bind(**by_name).arguments == by_name
    assert list(signature.bind(*in_order).arguments) == in_order
