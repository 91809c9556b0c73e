"""Starting from other tools' files, and from other classes."""

import os
import pickle
import sys
import types
from collections import OrderedDict, namedtuple

import anybatch
import dill
import numpy as np
import pytest
import torch
from anybatch import RefusedError, models
from anybatch._engine import pair_classes
from anybatch._ultralytics import ultralytics
from anybatch.models.loading import load
from anybatch.models.rcnn.weights import adapted
from anybatch.weights.files import WeightsFile, read
from safetensors.torch import load_file, save_file
from torch import nn
from torchvision.models.detection import MaskRCNN_ResNet50_FPN_Weights
from trained import CLASSES, caffe2_backbone, pictures, recipe_for, saved, trained

VOC_SIZED = [f"class {index}" for index in range(20)]


def assert_same(found, wanted):
    assert found.keys() == wanted.keys()
    for name, tensor in wanted.items():
        assert torch.equal(found[name], tensor.to(found[name])), name


def started_from(path, model, classes=CLASSES, **changes):
    fresh = models.build(recipe_for(model, classes, **changes))
    fresh.network.eval()
    return fresh, load(fresh, str(path), classes)


@pytest.fixture(scope="module")
def ssd():
    return trained(recipe_for("ssd-mobilenet"))


@pytest.mark.parametrize("is_archive", [True, False])
def test_tensors_are_those_that_pytorch_saved(tmp_path, is_archive):
    block = torch.randn(6, 8)
    state = {"whole": block, "view": block[2:5, 1::2].T, "count": torch.tensor(7), "empty": torch.empty(0, 3)}
    state |= {"half": block.half(), "brain": block.bfloat16(), "parameter": nn.Parameter(block.double())}
    checkpoint = {"model": {f"module.{name}": each for name, each in state.items()}, "iteration": np.int64(3)}
    # The name says nothing of the content.
    torch.save(checkpoint, tmp_path / "a.safetensors", _use_new_zipfile_serialization=is_archive)
    found = read(str(tmp_path / "a.safetensors")).tensors
    assert_same(found, state)
    assert [each.dtype for each in found.values()] == [each.dtype for each in state.values()]


@pytest.mark.parametrize("pickler", [pickle, dill])
@pytest.mark.parametrize("protocol", [0, 2, 4, 5])
def test_arrays_are_those_that_numpy_pickled(tmp_path, protocol, pickler):
    block = np.random.default_rng(0).normal(size=(3, 5)).astype(np.float32)
    arrays = {"rows": block, "columns": np.asfortranarray(block), "big-endian": block.astype(">f8")}
    others = {"words": np.array(["a"]), "empty": np.zeros(0)}
    (tmp_path / "a").write_bytes(pickler.dumps({"model": arrays | others}, protocol))
    wanted = dict.fromkeys(arrays, torch.from_numpy(block)) | {"empty": torch.empty(0)}
    assert_same(read(str(tmp_path / "a")).tensors, wanted)


@pytest.mark.parametrize("is_archive", [True, False])
def test_dill_may_store_a_class_by_value(tmp_path, is_archive):
    """Ultralytics has saved with dill wherever dill was installed."""
    marker = str(tmp_path / "ran")

    class Own(nn.Sequential):
        def __setstate__(self, state):
            os.mkdir(marker)
            super().__setstate__(state)

    network = Own(nn.Conv2d(1, 2, 1), nn.BatchNorm2d(2))
    network.names, network.schedule, network.size = {0: "ball"}, lambda x: x, namedtuple("Size", "width")(3)
    torch.save({"ema": network}, tmp_path / "best.pt", dill, _use_new_zipfile_serialization=is_archive)
    file = read(str(tmp_path / "best.pt"))
    assert_same(file.tensors, network.state_dict())
    assert file.classes == ["ball"]
    assert not os.path.exists(marker)


class _Outer:
    class Inner(nn.Linear):
        pass


def test_a_module_may_be_of_a_nested_class(tmp_path):
    torch.save(layer := _Outer.Inner(2, 3), tmp_path / "a.pt")
    assert_same(read(str(tmp_path / "a.pt")).tensors, layer.state_dict())


class _Reduced:
    def __init__(self, *reduction):
        self._reduction = reduction

    def __reduce__(self):
        return self._reduction


@pytest.mark.filterwarnings("ignore:TypedStorage", "ignore:Couldn't retrieve source")
def test_tdans_pickled_wrapper_loads_without_its_code_or_its_gpus(tmp_path, monkeypatch):
    """The file is laid out as PyTorch 0.3 wrote it, which today's PyTorch confirms by reading it."""
    network = trained(recipe_for("tdan", [])).network
    wanted = {name: each.clone() for name, each in network.state_dict().items()}
    for layer in network.modules():
        for name, each in layer._parameters.items():
            if each is not None:
                data = _Reduced(torch._utils._rebuild_tensor, (each.storage(), 0, tuple(each.shape), each.stride()))
                layer._parameters[name] = _Reduced(nn.Parameter, (), (data, None, OrderedDict(), True, False))
    network.__class__ = type("TDAN_VSR", (nn.Module,), {"__module__": "model"})
    wrapper = nn.DataParallel(nn.Identity())
    wrapper.module, wrapper.device_ids = network, list(range(8))
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "model", types.SimpleNamespace(TDAN_VSR=type(network)))
        patch.setattr(torch.serialization, "location_tag", lambda _: "cuda:7")
        torch.save(wrapper, tmp_path / "model.pt", _use_new_zipfile_serialization=False)
        assert_same(torch.load(tmp_path / "model.pt", "cpu", weights_only=False).module.state_dict(), wanted)
    model, loaded = started_from(tmp_path / "model.pt", "tdan", [])
    assert loaded == ([], [])
    assert_same(model.network.state_dict(), wanted)


@pytest.mark.parametrize("container", ["archive", "stream", "pickle"])
def test_a_pickle_runs_nothing(tmp_path, container):
    marker, path = tmp_path / "ran", tmp_path / "weights"
    content = {"model": {"weight": np.ones(2)}, "callback": _Reduced(os.mkdir, (str(marker),))}
    if container == "pickle":
        path.write_bytes(pickle.dumps(content))
    else:
        torch.save(content, path, _use_new_zipfile_serialization=container == "archive")
    assert list(read(str(path)).tensors) == ["weight"]
    assert not marker.exists()
    pickle.loads(path.read_bytes()) if container == "pickle" else torch.load(path, weights_only=False)
    assert marker.exists()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "it is empty"),
        (b"<!DOCTYPE html><html>Not found", "web page"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (pickle.dumps({"epoch": 3}), "no named tensors"),
        (b"PK\3\4 and no more", "not a zip file"),
    ],
)
def test_what_is_not_weights_is_refused(tmp_path, content, cause):
    (tmp_path / "best.pt").write_bytes(content)
    with pytest.raises(RefusedError, match=f"best.pt .*{cause}.*--weights takes"):
        read(str(tmp_path / "best.pt"))


@pytest.mark.parametrize("kind", ["safetensors", "archive", "stream"])
def test_a_file_cut_short_is_refused(tmp_path, kind):
    state, path = {"weight": torch.ones(1000)}, tmp_path / "weights"
    if kind == "safetensors":
        save_file(state, path)
    else:
        torch.save(state, path, _use_new_zipfile_serialization=kind == "archive")
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(RefusedError, match="cannot read"):
        read(str(path))


def test_another_models_or_a_diverged_file_is_refused(ssd, tmp_path):
    state = ssd.network.state_dict()
    torch.save(state, tmp_path / "ssd.pth")
    with pytest.raises(RefusedError, match=r"only 0 of .* looks like ssd-mobilenet"):
        started_from(tmp_path / "ssd.pth", "tdan", [])
    torch.save(models.build(recipe_for("yolov8n") | {"model": "yolov8s"}).network.state_dict(), tmp_path / "wider.pt")
    with pytest.raises(RefusedError, match="as wide as yolov8s"):
        started_from(tmp_path / "wider.pt", "yolov8n")
    torch.save(state | {"extras.0.0.bias": state["extras.0.0.bias"] / 0}, tmp_path / "ssd.pth")
    with pytest.raises(RefusedError, match=r"extras\.0\.0\.bias is not finite"):
        started_from(tmp_path / "ssd.pth", "ssd-mobilenet")


@torch.no_grad()
def outputs_by_class(name, model):
    """What the network says of each class, with the classes along the first axis; and of the background."""
    network, images = model.network, pictures(1, 64, 64)
    if name == "ssd-mobilenet":
        background, *logits = network(images / 128 - 1)[0].unbind(2)
        return torch.stack(logits), background
    if name == "yolov8n":
        return network(images / 255)[0][0, 4:], torch.zeros(())
    generator, heads = torch.Generator().manual_seed(0), network.roi_heads
    logits, deltas = heads.box_predictor(torch.randn(1, 1024, generator=generator))
    crops = torch.randn(1, 256, 2, 2, generator=generator).expand(deltas.shape[1], -1, -1, -1)
    masks = heads.mask_head(crops, torch.arange(len(crops)))
    return torch.cat([logits[0, :-1, None], deltas[0], masks.flatten(1)], dim=1), logits[0, -1]


@pytest.mark.parametrize("name", ["ssd-mobilenet", "yolov8n", "mask-rcnn"])
def test_a_class_keeps_its_outputs_wherever_the_data_lists_it(tmp_path, name):
    source = trained(recipe := recipe_for(name))
    model, loaded = started_from(saved(source, recipe, tmp_path)["weights"], name, ["Referee", "goal", "net", "ball"])
    (before, background_before), (after, background) = outputs_by_class(name, source), outputs_by_class(name, model)
    torch.testing.assert_close([after[[0, 3]], background], [before[[2, 0]], background_before])
    assert not any(torch.allclose(after[new], old, atol=1e-3) for new in (1, 2) for old in before)
    assert [each.partition(" in ")[0] for each in loaded.fresh] == ["the rows for `goal`, `net`"]
    assert [each.rpartition("by name: ")[2] for each in loaded.notes] == ["Referee, ball"]


def test_as_many_classes_are_kept_only_if_no_names_disagree(ssd, tmp_path):
    others, state = ["cat", "dog", "bird"], ssd.network.state_dict()
    named = saved(ssd, recipe_for("ssd-mobilenet"), tmp_path)["weights"]
    fresh, notes = started_from(named, "ssd-mobilenet", others)[1]
    assert fresh == [name for name in state if name.startswith("classification_headers")]
    assert "the data has none: ball, player, referee" in notes[0]
    save_file(state, tmp_path / "earlier.safetensors")
    model, loaded = started_from(tmp_path / "earlier.safetensors", "ssd-mobilenet", others)
    assert loaded == ([], [])
    assert_same(model.network.state_dict(), state)
    model, loaded = started_from(named, "ssd-mobilenet", ["0", "1", "2"])
    assert "kept in order" in loaded.notes[0]
    assert_same(model.network.state_dict(), state)


def test_pytorch_ssds_classes_come_from_its_labels_or_are_vocs(tmp_path):
    state = models.build(recipe_for("ssd-mobilenet", VOC_SIZED)).network.state_dict()
    bias = state["classification_headers.0.bias"].view(6, 21)
    torch.save({name: each for name, each in state.items() if "num_batches" not in name}, path := tmp_path / "a.pth")

    def biases_for(classes):
        model, loaded = started_from(path, "ssd-mobilenet", classes)
        assert loaded.fresh == []
        return model.network.classification_headers[0].bias.view(6, -1), loaded.notes[0]

    found, note = biases_for(["person", "bicycle"])
    assert torch.equal(found, bias[:, [0, 15, 2]])
    assert "taken to be Pascal VOC's" in note
    assert torch.equal(biases_for(VOC_SIZED)[0], bias)
    (tmp_path / "labels.txt").write_bytes("\r\n".join(["BACKGROUND", *VOC_SIZED]).encode())
    assert torch.equal(biases_for(["class 7"])[0], bias[:, [0, 8]])


def test_pytorch_ssds_base_net_fills_the_backbone(ssd, tmp_path):
    torch.save(ssd.network.base_net.state_dict(), tmp_path / "mobilenet.pth")
    model, loaded = started_from(tmp_path / "mobilenet.pth", "ssd-mobilenet")
    assert_same(model.network.base_net.state_dict(), ssd.network.base_net.state_dict())
    assert {name.split(".")[0] for name in loaded.fresh} == {"extras", "classification_headers", "regression_headers"}


def test_only_the_zoos_eighty_classes_are_cocos(tmp_path):
    state = models.build(recipe_for("mask-rcnn", map(str, range(80)))).network.state_dict()
    arrays = {name: each.numpy() for name, each in state.items()}
    arrays["proposal_generator.anchor_generator.cell_anchors.0"] = np.zeros((3, 4), np.float32)
    (tmp_path / "zoo.pkl").write_bytes(pickle.dumps({"model": arrays, "__author__": "Detectron2 Model Zoo"}))
    model, loaded = started_from(tmp_path / "zoo.pkl", "faster-rcnn", ["sports_ball", "person"])
    scorer = "roi_heads.box_predictor.cls_score.weight"
    assert torch.equal(model.network.state_dict()[scorer], state[scorer][[32, 0, 80]])
    assert loaded.fresh == []
    assert "does not use 12 of the tensors" in loaded.notes[1]
    # Many leave NUM_CLASSES at 80 for data of their own.
    torch.save({"model": state}, tmp_path / "model_final.pth")
    assert scorer in started_from(tmp_path / "model_final.pth", "faster-rcnn", ["sports_ball", "person"])[1].fresh


def test_cocos_names_are_torchvisions():
    names = [name for name in MaskRCNN_ResNet50_FPN_Weights.COCO_V1.meta["categories"][1:] if name != "N/A"]
    guesses = adapted(WeightsFile("zoo.pkl", False, {}, None, "Detectron2 Model Zoo")).guesses
    assert guesses[0].names == names
    assert pair_classes("zoo.pkl", False, 80, None, guesses, names[::-1])[0][0] in [(0, 79), (79, 0)]


def test_detectron2s_imagenet_file_fills_the_backbone(tmp_path):
    (tmp_path / "R-50.pkl").write_bytes(pickle.dumps(arrays := caffe2_backbone(has_statistics=False)))
    model, loaded = started_from(tmp_path / "R-50.pkl", "mask-rcnn", backbone="resnet50")
    assert loaded.fresh == [name for name in model.network.state_dict() if "bottom_up" not in name]
    assert loaded.notes[0].endswith(": fc1000_b")
    backbone = model.network.backbone.bottom_up
    assert np.array_equal(backbone.res4[5].conv2.norm.bias, arrays["res4_5_branch2b_bn_b"])
    assert (backbone.stem.conv1.norm.running_var == 1).all()


def test_ultralytics_weights_fine_tune_with_all_that_ultralytics_keeps(scenes, tmp_path, capfd):
    source = trained(recipe_for("yolov8n", map(str, range(80)))).network.half()
    source.names = {index: f"thing {index}" for index in range(80)} | {41: "green"}
    torch.save({"model": None, "ema": source, "train_args": {"imgsz": 64}}, tmp_path / "best.pt")
    options = {"model": "yolov8n", "weights": tmp_path / "best.pt", "imgsz": 64, "batch": 2, "eval_every": "never"}
    start = load_file(anybatch.train(scenes, out=tmp_path / "start", steps=0, **options).last)
    messages = capfd.readouterr().err
    assert "initial values: the rows for `red` in model.22.cv3.0.2" in messages
    assert "kept by name: green" in messages

    theirs = ultralytics("nn.tasks").DetectionModel("yolov8n.yaml", nc=2, verbose=False)
    theirs.names = {0: "red", 1: "green"}
    theirs.load(source, verbose=False)
    wanted = theirs.state_dict()
    for level in range(3):
        wanted[f"model.22.cv3.{level}.2.weight"][0] = start[f"model.22.cv3.{level}.2.weight"][0]
    assert_same(start, wanted)

    tuned = anybatch.train(scenes, out=tmp_path / "tuned", steps=2, warmup=0, **options)
    model, loaded = started_from(tuned.last, "yolov8n", ["red", "green"])
    assert loaded == ([], [])
    moved = model.network.state_dict()["model.22.cv3.0.0.conv.weight"] - start["model.22.cv3.0.0.conv.weight"]
    assert 0 < moved.abs().max() < 0.01
